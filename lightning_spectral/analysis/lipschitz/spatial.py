"""Rules for padding, pooling, interpolation, and other operations that repeat or average entries."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from lightning_spectral.analysis.lipschitz.layers import bound_dense_norm
from lightning_spectral.analysis.lipschitz.signals import Call, NoLipschitzBoundError, Signal, register_rule
from lightning_spectral.operators.geometry import expand_per_axis

_POWER_STEPS = 10
_DTYPES = (torch.float32, torch.float64)


def _format_per_dimension(*patterns: str) -> list[str]:
    return [pattern.format(axes) for pattern in patterns for axes in (1, 2, 3)]


@register_rule(
    *("expand", "repeat", "tile", "repeat_interleave", "index", "index_select", "gather", "unfold", "im2col", "col2im"),
    *("sum", "mean", "cumsum"),
    *_format_per_dimension("avg_pool{}d", "adaptive_avg_pool{}d", "reflection_pad{}d", "replication_pad{}d"),
)
def _bound_nonnegative_linear(call: Call) -> Signal:
    """For a matrix M without negative entries and any positive v, |M|^2 <= max (M^T M v) / v (Collatz-Wielandt).

    The operation itself supplies M, with all of its edge cases. v = 1 is exact where entries are only repeated, and
    steps of power iteration tighten the rest.
    """
    vector, squared_bound = torch.ones(call.source.shape, dtype=torch.float64, device="cpu"), math.inf
    for _ in range(_POWER_STEPS):
        with torch.enable_grad():
            image = call.run_on(vector.requires_grad_())
        (product,) = torch.autograd.grad(image, vector, image.detach())
        previous, squared_bound = squared_bound, float((product / vector).max()) if product.numel() else 0.0
        if not 0 < squared_bound < 0.999 * previous:
            break
        vector = (product / product.max()).clamp(min=1e-30)
    return call.apply_gain(math.sqrt(squared_bound))


@register_rule("pad")
def _bound_pad(call: Call) -> Signal:
    return call.apply_gain(1.0) if call["mode"] == "constant" else _bound_nonnegative_linear(call)


@register_rule(*_format_per_dimension("max_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d"))
def _bound_max_pool(call: Call) -> Signal:
    """A window's maximum changes by no more than one of its entries, so count the windows that share an entry."""
    axis_count = int(call.name.partition("max_pool")[2][0])
    window_count = 1
    for axis in range(-axis_count, 0):
        size = call.source.shape[axis]
        counts = Counter(index for window in _get_windows(call, axis, axis_count) for index in window)
        window_count *= max((count for index, count in counts.items() if 0 <= index < size), default=0)
    return call.apply_gain(math.sqrt(window_count))


def _get_windows(call: Call, axis: int, axis_count: int) -> list[range]:
    """The input indices that each output reads along ``axis``. Those of padding are out of range."""
    size, count = call.source.shape[axis], call.shape[axis]
    if call.name.startswith("adaptive"):
        return [range(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]
    settings = (call["kernel_size"], call["stride"] or call["kernel_size"], call["padding"], call["dilation"])
    kernel, stride, padding, dilation = (expand_per_axis(value, axis_count)[axis] for value in settings)
    starts = range(-padding, count * stride - padding, stride)
    return [range(start, start + kernel * dilation, dilation) for start in starts]


@register_rule(
    *(f"{kind}{axes}d.vec" for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3))
)
def _bound_nearest(call: Call) -> Signal:
    """Count the copies of a pixel. Kernels differ in their step size and its rounding, so try each variant."""
    copy_count = 1
    for axis, (size, output_size) in enumerate(zip(call.source.shape[2:], call.shape[2:], strict=True)):
        centres = torch.arange(output_size, dtype=torch.float64, device="cpu") + 0.5 * ("exact" in call.name)
        steps = [size / output_size, 1 / call["scale_factors"][axis]] if call["scale_factors"] else [size / output_size]
        sources = [
            (centres * torch.tensor(step, dtype=step_dtype, device="cpu")).to(product_dtype).long().clamp(max=size - 1)
            for step, step_dtype, product_dtype in itertools.product(steps, _DTYPES, _DTYPES)
        ]
        copy_count *= max(int(pixels.bincount().max()) for pixels in sources)
    return call.apply_gain(math.sqrt(copy_count))


@register_rule(
    *("upsample_linear1d.vec", "upsample_bilinear2d.vec", "upsample_trilinear3d.vec", "upsample_bicubic2d.vec"),
    *("_upsample_bilinear2d_aa.vec", "_upsample_bicubic2d_aa.vec"),
)
def _bound_interpolate(call: Call) -> Signal:
    """Interpolation is a Kronecker product of one matrix per axis, so its norm is the product of theirs."""
    norms = []
    # Source positions are rounded in the working precision, so float32 and float64 can read different pixels.
    for dtype in _DTYPES:
        matrices = [_compute_axis_matrix(call, axis, dtype) for axis in range(len(call.shape) - 2)]
        _check_axis_matrices(call, matrices)
        norms.append(math.prod(float(bound_dense_norm(matrix)) for matrix in matrices))
    return call.apply_gain(max(norms))


def _compute_axis_matrix(call: Call, axis: int, dtype: torch.dtype) -> Tensor:
    """Interpolate the unit vectors of one axis, each as a channel that is constant along the other axes."""
    sizes, output_sizes = call.source.shape[2:], call.shape[2:]
    # The other axes shrink to 2 entries. Those that were resized stay so: kernels take a fast path when none is.
    factors = [1 if size == output_size else 2 for size, output_size in zip(sizes, output_sizes, strict=True)]
    size_argument = "scale_factors" if call["output_size"] is None else "output_size"
    target = factors if size_argument == "scale_factors" else [2 * factor for factor in factors]
    target[axis] = call[size_argument][axis]
    other_axis_count = len(sizes) - 1
    unit_vectors = torch.eye(sizes[axis], dtype=dtype, device=call.device).view(
        1, sizes[axis], -1, *[1] * other_axis_count
    )
    unit_vectors = unit_vectors.expand(-1, -1, -1, *[2] * other_axis_count).movedim(2, 2 + axis).contiguous()
    images = replace(call, arguments=call.arguments | {size_argument: target}).run_on(unit_vectors)
    return images.movedim(2 + axis, 2).reshape(sizes[axis], output_sizes[axis], -1)[..., 0]


def _check_axis_matrices(call: Call, matrices: list[Tensor]) -> None:
    """Antialiasing to a width of 1, for example, is not the product that it should be in PyTorch's CPU kernel."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, *call.source.shape[2:], 4, generator=generator, device="cpu").to(matrices[0])
    channels_last = noise.movedim(-1, 1)
    expected = channels_last.double()
    for matrix in matrices:
        expected = torch.tensordot(expected, matrix.double(), dims=([2], [0]))
    for image in (channels_last, channels_last.contiguous()):  # Each layout has its own kernel.
        if not torch.allclose(call.run_on(image).double(), expected, rtol=0, atol=1e-3):
            raise NoLipschitzBoundError("at these sizes PyTorch's kernel does not interpolate each axis on its own")

"""Rules for operations with weights: dense layers, convolutions, Kronecker sums and BatchNorm."""

import math

import torch
from torch import Tensor, nn

from lightning_spectral.analysis.lipschitz.elementwise import bound_scaling
from lightning_spectral.analysis.lipschitz.kernels import Kernel, Window, create_kernel
from lightning_spectral.analysis.lipschitz.signals import (
    Call,
    DeferredLayer,
    NoLipschitzBoundError,
    Signal,
    register_rule,
)
from lightning_spectral.functional.bounds.matrix import bound_matrix_norm
from lightning_spectral.layers.bound import spectral_bound
from lightning_spectral.nn import KroneckerLinear
from lightning_spectral.operators import convolution_bound
from lightning_spectral.operators.geometry import Axis, create_operator, expand_per_axis

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


def _require_finite(weight: Tensor) -> Tensor:
    if not weight.isfinite().all():
        raise NoLipschitzBoundError("its weight holds infinity or NaN")
    return weight.detach()


def bound_dense_norm(weight: Tensor) -> Tensor:
    return bound_matrix_norm(weight[None])[0]


def _create_dense_signal(call: Call, source: Signal, weight: Tensor) -> Signal:
    """``source @ weight.T``, over whatever leading axes ``source`` has."""
    if weight.ndim == 1:
        return call.apply_gain(bound_dense_norm(_require_finite(weight)[None]), source)
    layer = DeferredLayer(
        _require_finite(weight),
        bound_dense_norm,
        len(call.shape) - 1,
        lambda weight, factors: weight * factors[:, None],
        create_kernel,
    )
    return call.apply_layer(layer, source)


@register_rule("linear")
def _bound_linear(call: Call) -> Signal:
    return _create_dense_signal(call, call.source, call["weight"])


@register_rule("matmul", "mm", "bmm", "mv", "dot")
def _bound_matrix_product(call: Call) -> Signal:
    return _bound_product(call, *call.arguments.values())


@register_rule("addmm")
def _bound_add_matrix_product(call: Call) -> Signal:
    depends_on_input = isinstance(call["mat1"], Signal) or isinstance(call["mat2"], Signal)
    if depends_on_input and not isinstance(call["self"], Signal):
        return _bound_product(call, call["mat1"], call["mat2"]).scale(float(call["alpha"]))
    product = _bound_product(call, call["mat1"], call["mat2"]).bound if depends_on_input else 0.0
    return call.create_signal(abs(call["beta"]) * call.broadcast_bound(call["self"]) + abs(call["alpha"]) * product)


def _bound_product(call: Call, left: Signal | Tensor, right: Signal | Tensor) -> Signal:
    if isinstance(left, Signal) and isinstance(right, Tensor):
        if right.ndim <= 2:
            return _create_dense_signal(call, left, right.t())
        source, matrices = left, right
    elif isinstance(left, Tensor) and isinstance(right, Signal):
        source, matrices = right, torch.atleast_2d(left)
    else:
        raise NoLipschitzBoundError("a product of two activations, as in attention, has no finite global bound")
    batch = source.shape[:-2]
    use_count = math.prod(torch.broadcast_shapes(batch, matrices.shape[:-2])) / math.prod(batch)
    norm = bound_matrix_norm(_require_finite(matrices).reshape(-1, *matrices.shape[-2:])).max()
    return call.apply_gain(norm * math.sqrt(use_count), source)


@register_rule("lightning_spectral.kronecker_linear")
def _bound_kronecker_sum(call: Call) -> Signal:
    source, A, B = call.source, _require_finite(call["A"]), _require_finite(call["B"])
    layer = KroneckerLinear(
        source.shape[-1], call.shape[-1], len(A), bias=False, factor_shapes=(A.shape[1:], B.shape[1:]), device="meta"
    )
    layer.A, layer.B = nn.Parameter(A), nn.Parameter(B)
    return call.apply_gain(spectral_bound(layer))


@register_rule(*_CONVOLUTIONS, "convolution")
def _bound_convolution(call: Call) -> Signal:
    source, weight, groups = call.source, _require_finite(call["weight"]), call["groups"]
    axis_count = weight.ndim - 2
    stride, dilation = expand_per_axis(call["stride"], axis_count), expand_per_axis(call["dilation"], axis_count)
    transposed = call.arguments.get("transposed", "transpose" in call.name)
    operator = create_operator(list(map(Axis, weight.shape[2:], stride, dilation, strict=True)), groups)
    if size_error := operator.get_size_error([weight.shape]):
        raise NoLipschitzBoundError(size_error)
    size: tuple[int, ...] | None = tuple(source.shape[-axis_count:])
    extents = [step * (tap_count - 1) + 1 for tap_count, step in zip(weight.shape[2:], dilation, strict=True)]
    if isinstance(call["padding"], str):
        padding = [(extent - 1) // 2 if call["padding"] == "same" else 0 for extent in extents]
    else:
        padding = list(expand_per_axis(call["padding"], axis_count))
    if not transposed and (pad := _get_periodic_pad(call, stride)):
        source, size, padding = pad.source, None, [*pad["pad"][::2], *[0] * axis_count][:axis_count][::-1]
    sizes = (source.shape[-axis_count:], call.shape[-axis_count:])
    windows = tuple(map(Window, *sizes, extents, stride, padding, strict=True))

    def fold(weight: Tensor, factors: Tensor) -> Tensor:
        shape = (groups, 1, -1) if transposed else (groups, -1, 1)
        return (weight.unflatten(0, (groups, -1)) * factors.view(*shape, *[1] * axis_count)).flatten(0, 1)

    def bound_norm(weight: Tensor) -> Tensor:
        return convolution_bound(weight, stride, dilation, groups, input_size=size, transposed=transposed)

    def expand_weight(weight: Tensor, norm: float) -> Kernel | None:
        return None if transposed else create_kernel(weight, norm, windows, dilation, groups, is_periodic=size is None)

    channel_axis = len(call.shape) - axis_count - 1
    return call.apply_layer(DeferredLayer(weight, bound_norm, channel_axis, fold, expand_weight), source)


def _get_periodic_pad(call: Call, stride: tuple[int, ...]) -> Call | None:
    """The circular pad before this convolution, if the two are together rows of a circular convolution.

    The bound for every input size covers those, so the entries that the pad repeats add no factor.
    """
    pad, axis_count = call.source.producer, len(stride)
    if pad is None or pad.name != "pad" or pad["mode"] != "circular" or len(pad["pad"]) > 2 * axis_count:
        return None
    if min(pad["pad"]) < 0 or (call["padding"] != "valid" and any(call["padding"])):
        return None
    sizes = zip(pad.source.shape[-axis_count:], call.shape[-axis_count:], stride, strict=True)
    return pad if all(size % step == 0 and out * step <= size for size, out, step in sizes) else None


@register_rule("_native_batch_norm_legit_no_training", "_native_batch_norm_legit", "instance_norm")
def _bound_batch_norm(call: Call) -> Signal:
    if call.arguments.get("training") or call.arguments.get("use_input_stats"):
        raise NoLipschitzBoundError(
            "it normalises by the statistics of its input even in eval mode: use track_running_stats=True"
        )
    source = call.source
    factors = (call["running_var"].double() + call["eps"]).rsqrt()
    if call["weight"] is not None:
        factors = factors * call["weight"]
    return bound_scaling(call, source, factors.view(-1, *[1] * (len(call.shape) - 2)))

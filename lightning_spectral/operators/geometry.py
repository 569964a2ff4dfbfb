"""How a convolution layer's stride, dilation and padding affect its norm."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from lightning_spectral.operators.circular import CircularConvolution, Seam
from lightning_spectral.operators.convolution import Convolution

_MAX_CHANNEL_FACTOR = 64
"""Memory and time grow by the seams' channel factor. Above this, a strided circular layer is bounded at stride 1."""


class Axis(NamedTuple):
    """One spatial axis of a convolution. ``before`` and ``after`` count the padding that copies inputs."""

    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1)

    @property
    def reduced_stride(self) -> int:
        """The stride of the undilated convolution with the same norm."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def has_excess_padding(self) -> bool:
        """Whether the padding gives more window positions than there are inputs."""
        return self.before + self.after > self.span


def get_axes(layer: Any) -> list[Axis]:
    """The geometry that ``forward`` uses, which holds even if the layer was edited after construction."""
    kernel = layer.kernel_size
    weight = layer._parameters.get("weight")
    if weight is not None and not is_lazy(weight):
        kernel = weight.shape[2:]
    sides = layer._reversed_padding_repeated_twice if layer.padding_mode != "zeros" else [0, 0] * len(kernel)
    strides, dilations = expand_per_axis(layer.stride, len(kernel)), expand_per_axis(layer.dilation, len(kernel))
    return list(map(Axis, kernel, strides, dilations, sides[-2::-2], sides[::-2], strict=True))


def expand_per_axis(value: Any, count: int) -> tuple[Any, ...]:
    """``value`` as PyTorch reads a stride: a single number applies to all axes."""
    values = tuple(value) if isinstance(value, Iterable) else (value,)
    return values * count if len(values) == 1 else values


def create_operator(axes: Sequence[Axis], groups: int, padding_mode: str = "zeros") -> Convolution:
    """An operator whose norm is at least the layer's at every input size, and their supremum under zero padding."""
    strides, copies = zip(*(_get_stride_and_copies(axis, padding_mode) for axis in axes), strict=True)
    applied_stride = tuple(axis.reduced_stride for axis in axes)
    if strides == applied_stride:
        return Convolution(strides, groups, math.prod(copies))
    applied = frozenset([applied_stride])
    seams = tuple(
        _find_seam(axis) if stride < axis.reduced_stride else None for axis, stride in zip(axes, strides, strict=True)
    )
    if 1 < math.prod(seam.channel_factor for seam in seams if seam) <= _MAX_CHANNEL_FACTOR:
        return CircularConvolution(strides, groups, math.prod(copies), applied_strides=applied, seams=seams)
    return Convolution(strides, groups, math.prod(copies), applied_strides=applied)


def parse_input_size(input_size: Any, count: int) -> list[int]:
    sizes = list(input_size) if isinstance(input_size, Iterable) else [input_size] * count
    if len(sizes) != count or not all(
        isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0 for n in sizes
    ):
        raise ValueError(
            f"input_size must be {count} positive integer{'s' * (count > 1)}, without batch and channels, "
            f"not {input_size!r}."
        )
    return [int(size) for size in sizes]


def get_embedding_period(axis: Axis, size: int, transposed: bool) -> int:
    """The length of a circular convolution that contains the layer as a submatrix, whatever its zero padding."""
    length = ((size - 1) * axis.stride + 1 if transposed else size) + axis.span
    return axis.stride * math.ceil(length / axis.stride)


def count_frequencies(axis: Axis, period: int) -> int:
    """How many frequencies the undilated convolution is sampled at, when the stride divides ``period``."""
    outputs = period // axis.stride
    # Dilation multiplies the frequencies, which merges some of them.
    return outputs // math.gcd(outputs, axis.dilation // math.gcd(axis.stride, axis.dilation))


def _find_seam(axis: Axis) -> Seam | None:
    """The seam of a strided axis with circular padding, unless the bound at stride 1 is usually the tighter one."""
    # At any size, the distance from the last window around to the first exceeds ``span - before - after``.
    overlap = math.ceil((axis.before + axis.after) / axis.dilation)
    stride = min(axis.reduced_stride, axis.kernel)
    # With an overlap of ``kernel - 1``, any two taps can read one input, as they do at stride 1.
    return Seam(stride, overlap) if overlap < axis.kernel - 1 and overlap <= max(stride, axis.kernel // 2) else None


def _get_stride_and_copies(axis: Axis, padding_mode: str) -> tuple[int, int]:
    """Padding that repeats an input up to ``copies`` times has a gain of at most ``sqrt(copies)``."""
    before, after, stride = axis.before, axis.after, axis.reduced_stride
    if before + after == 0:
        return stride, 1
    if padding_mode == "replicate":
        # Only an input of size 1 is copied to both sides. Each output is then the sum of the taps, whose square is
        # at most ``stride`` times the squared norm.
        output_count = max(0, before + after - axis.span) // axis.stride + 1
        return stride, min(1 + before + after, max(1 + before, 1 + after, output_count * stride))
    if padding_mode == "circular" and not axis.has_excess_padding:
        # The rows are a subset of those of the circular convolution with stride 1.
        return 1, 1
    if padding_mode == "reflect" and not axis.has_excess_padding and axis.stride <= 2:
        # The rows are a subset of those of a circular convolution of the mirrored input, whose period is even.
        return stride, 2
    return stride, 1 + bool(before) + bool(after)

"""Dense layers and convolutions as float64 kernels, which can be composed and added."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.matrix import bound_matrix_norm
from lightning_spectral.operators import convolution_bound

# Size limits. Past them, functions return None and the caller multiplies norms. docs/maths.md assumes _MAX_ENTRIES.
_MAX_ENTRIES = 1 << 20
_MAX_TAPS = 1 << 10
_MAX_OVERLAP = 25
"""The maximum number of windows that read one input."""
_MAX_MAGNITUDE = 1e50
"""Within this factor of 1, neither overflow nor underflow affects a product of two kernels."""


class Window(NamedTuple):
    """One spatial axis: output ``p`` reads ``extent`` inputs from index ``stride * p - padding``."""

    input_size: int
    output_size: int
    extent: int = 1
    stride: int = 1
    padding: int = 0

    @property
    def read_size(self) -> int:
        """The number of inputs that the windows cover, padding included."""
        return (self.output_size - 1) * self.stride + self.extent

    @property
    def reads_padding(self) -> bool:
        return self.padding > 0 or self.read_size > self.input_size


@dataclass(frozen=True, eq=False)
class Kernel:
    """``taps`` is ``(out, in, *extent)``. It acts on the last ``len(windows)`` axes and the channel axis before them.

    Indices outside the input read zero, or wrap around if ``is_periodic``.
    """

    taps: Tensor
    windows: tuple[Window, ...]
    is_periodic: bool = False
    known_norm: float | None = None

    @property
    def is_local(self) -> bool:
        """Whether it multiplies the channels at each position by one matrix, and keeps the positions."""
        return all(window == Window(window.input_size, window.input_size) for window in self.windows)

    @cached_property
    def magnitude(self) -> float:
        """The sum of the taps' Frobenius norms, which bounds the norm of the kernel ``abs(taps)``."""
        return float(torch.linalg.vector_norm(self.taps, dim=(0, 1)).sum())

    @cached_property
    def norm(self) -> float:
        """A bound on the norm at this input size, for any range of outputs."""
        return self.known_norm or self._bound_norm([window.input_size for window in self.windows])

    @cached_property
    def padded_norm(self) -> float:
        """A bound on the norm if the padding holds arbitrary values, and counts as input."""
        return self._bound_norm([window.read_size for window in self.windows])

    def _bound_norm(self, sizes: Sequence[int]) -> float:
        if all(window.extent == 1 for window in self.windows):
            return float(bound_matrix_norm(self.taps.flatten(1)[None])[0])
        strides = [window.stride for window in self.windows]
        return float(convolution_bound(self.taps, strides, [1] * len(sizes), 1, None if self.is_periodic else sizes))


def is_within_limits(out_channels: int, in_channels: int, windows: Sequence[Window] = ()) -> bool:
    tap_count = math.prod(window.extent for window in windows)
    overlap = math.prod(math.ceil(window.extent / window.stride) for window in windows)
    return (
        0 < out_channels * in_channels * tap_count <= _MAX_ENTRIES
        and tap_count <= _MAX_TAPS
        and overlap <= _MAX_OVERLAP
    )


def create_local_windows(sizes: Sequence[int]) -> tuple[Window, ...]:
    return tuple(Window(size, size) for size in sizes)


def create_kernel(
    weight: Tensor,
    norm: float,
    windows: tuple[Window, ...] = (),
    dilation: Sequence[int] = (),
    groups: int = 1,
    is_periodic: bool = False,
) -> Kernel | None:
    """The kernel of a layer whose norm is at most ``norm``, with ``groups`` and ``dilation`` expanded by zeros."""
    out_channels, in_channels = len(weight), weight.shape[1] * groups
    if not is_within_limits(out_channels, in_channels, windows):
        return None
    taps = weight.new_zeros(out_channels, in_channels, *(window.extent for window in windows), dtype=torch.float64)
    occupied = _index_taps(taps, [slice(None, None, step) for step in dilation])
    blocks = occupied.unflatten(1, (groups, -1)).unflatten(0, (groups, -1))
    blocks.diagonal(dim1=0, dim2=2).copy_(weight.unflatten(0, (groups, -1)).movedim(0, -1))
    return _filter_magnitude(
        Kernel(taps, windows, is_periodic and any(window.reads_padding for window in windows), norm)
    )


def create_identity(like: Kernel) -> Kernel:
    """The identity on the inputs of ``like``."""
    windows, channels = create_local_windows([window.input_size for window in like.windows]), like.taps.shape[1]
    taps = torch.eye(channels, dtype=torch.float64, device=like.taps.device)
    return Kernel(taps.view(channels, channels, *[1] * len(windows)), windows)


def compose_kernels(outer: Kernel, inner: Kernel) -> Kernel | None:
    """``outer`` after ``inner``, as if the outputs of ``inner`` continued past its ``output_size``."""
    is_periodic = outer.is_periodic or inner.is_periodic
    if len(outer.windows) != len(inner.windows) or (is_periodic and not (outer.is_local or inner.is_local)):
        return None
    windows = tuple(
        Window(
            first.input_size,
            second.output_size,
            first.extent + first.stride * (second.extent - 1),
            first.stride * second.stride,
            first.padding + first.stride * second.padding,
        )
        for first, second in zip(inner.windows, outer.windows, strict=True)
    )
    if not is_within_limits(len(outer.taps), inner.taps.shape[1], windows):
        return None
    taps = inner.taps.new_zeros(len(outer.taps), inner.taps.shape[1], *(window.extent for window in windows))
    for index in itertools.product(*map(range, outer.taps.shape[2:])):
        offsets = [tap * window.stride for tap, window in zip(index, inner.windows, strict=True)]
        _get_block(taps, offsets, inner).add_(torch.tensordot(_index_taps(outer.taps, index), inner.taps, dims=1))
    return _filter_magnitude(Kernel(taps, windows, is_periodic))


def add_kernels(left: Kernel, left_scale: float, right: Kernel, right_scale: float) -> Kernel | None:
    """``left_scale * left + right_scale * right``, for kernels with equal input and output shapes."""
    if [window.stride for window in left.windows] != [window.stride for window in right.windows]:
        return None
    if left.is_periodic != right.is_periodic and not (left.is_local or right.is_local):
        return None
    windows = []
    for first, second in zip(left.windows, right.windows, strict=True):
        padding = max(first.padding, second.padding)
        extent = padding + max(first.extent - first.padding, second.extent - second.padding)
        windows.append(first._replace(extent=extent, padding=padding))
    if not is_within_limits(left.taps.shape[0], left.taps.shape[1], windows):
        return None
    taps = left.taps.new_zeros(*left.taps.shape[:2], *(window.extent for window in windows))
    for kernel, scale in ((left, left_scale), (right, right_scale)):
        offsets = [total.padding - window.padding for total, window in zip(windows, kernel.windows, strict=True)]
        _get_block(taps, offsets, kernel).add_(kernel.taps, alpha=scale)
    return _filter_magnitude(Kernel(taps, tuple(windows), left.is_periodic or right.is_periodic))


def _get_block(taps: Tensor, offsets: Sequence[int], kernel: Kernel) -> Tensor:
    """The view of ``taps`` that starts at ``offsets`` and has the extent of ``kernel``."""
    extents = kernel.taps.shape[2:]
    return _index_taps(taps, [slice(offset, offset + extent) for offset, extent in zip(offsets, extents, strict=True)])


def _index_taps(taps: Tensor, spatial_index: Sequence[int | slice]) -> Tensor:
    index: tuple[Any, ...] = (..., *spatial_index)
    return taps[index]


def _filter_magnitude(kernel: Kernel) -> Kernel | None:
    return kernel if 1 / _MAX_MAGNITUDE < kernel.magnitude < _MAX_MAGNITUDE else None

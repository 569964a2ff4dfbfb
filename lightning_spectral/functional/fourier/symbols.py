"""A convolution as a family of matrices: its Fourier symbol.

*Taps* are the kernel of a stride-1 convolution, shaped ``(layers, groups, rows, columns, *extent)``. Its symbol at
the frequency ``w`` is the ``rows x columns`` matrix ``sum_j taps[..., j] * exp(-i <j, w>)``. The convolution's norm,
over all input sizes, is the supremum of the symbol's norm over groups and frequencies.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def split_phases(kernel: Tensor, stride: Sequence[int], groups: int) -> Tensor:
    """Taps with the same singular values as the strided kernels ``(layers, out, in / groups, *size)``.

    Every ``stride``-th input of an axis forms one phase, and the phases become input channels.
    """
    size = kernel.shape[3:]
    extent = [-(-k // s) for k, s in zip(size, stride, strict=True)]
    padding = [side for k, s in zip(size[::-1], stride[::-1], strict=True) for side in (0, -k % s)]
    padded = F.pad(kernel, padding) if any(padding) else kernel
    shape = (len(kernel), groups, kernel.shape[1] // groups, kernel.shape[2] * math.prod(stride), *extent)
    if not kernel.is_cpu or math.prod(stride) == 1 or math.prod(extent) == 1:
        return _move_phases_first(padded, extent, stride).reshape(shape)
    # On a CPU, a gather is about eight times as fast as a copy along such short axes.
    rows = padded.flatten(3)
    positions = _move_phases_first(torch.arange(rows.shape[3], device=rows.device).view(1, 1, 1, -1), extent, stride)
    return rows.gather(3, positions.flatten(3).expand_as(rows)).view(shape)


def _move_phases_first(kernel: Tensor, extent: Sequence[int], stride: Sequence[int]) -> Tensor:
    split = kernel.reshape(*kernel.shape[:3], *(n for pair in zip(extent, stride, strict=True) for n in pair))
    return split.permute(0, 1, 2, *range(4, split.ndim, 2), *range(3, split.ndim, 2))


def create_frequency_grid(points: Sequence[int], device: torch.device, *, halved: bool) -> Tensor:
    """Equally spaced frequencies, ``(count, axes)`` in float64.

    ``halved`` keeps one of each pair ``w, -w``, at which real taps have the same singular values.
    """
    index = _enumerate_indices(points)[select_frequencies(points, halved=halved)]
    return (2 * math.pi * index.double() / index.new_tensor(points)).to(device)


def select_frequencies(points: Sequence[int], *, halved: bool) -> Tensor:
    """The index of each frequency of ``create_frequency_grid`` in the flattened full grid, on the CPU."""
    index = torch.arange(math.prod(points), device="cpu")
    return index[index <= compute_mirror_indices(points)] if halved else index


def compute_mirror_indices(points: Sequence[int]) -> Tensor:
    """The index of ``-w`` for each frequency ``w`` of the flattened full grid, on the CPU."""
    axes = list(range(len(points)))
    return torch.arange(math.prod(points), device="cpu").view(*points).flip(axes).roll([1] * len(axes), axes).flatten()


def compute_tap_phases(extent: Sequence[int], frequencies: Tensor) -> Tensor:
    """``exp(-i <j, w>)`` for each frequency ``w`` and tap ``j``: ``(count, taps)`` in complex128."""
    return torch.exp(-1j * (frequencies @ _enumerate_indices(extent).T.to(frequencies)))


def _enumerate_indices(shape: Sequence[int]) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(n, device="cpu") for n in shape)).reshape(-1, len(shape))

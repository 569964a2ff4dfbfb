"""The symbols of long kernels on fine grids, by FFT, one coset of frequencies at a time.

A grid of ``size * count`` frequencies on an axis is ``count`` shifted grids of ``size``. With ``size`` near the number
of taps, memory is proportional to the kernel however fine the grid is.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.gram import CHUNK_ENTRIES, Grams
from lightning_spectral.functional.linalg.top_eigenvalue import estimate_norms

_BATCH_ENTRIES = CHUNK_ENTRIES // 8

_MAX_SHORT_TAPS = 400
"""Past this, interpolating each frequency from the taps costs more than an FFT of all frequencies."""

_MAX_TAPS = (2**21, 512**2, 32**3)
"""The maximum number of taps with one, two and three axes longer than 1. Clipping then samples 2^24 frequencies."""

type Coset = tuple[tuple[slice, ...], Tensor]
"""An index into the full grid, and the symbols there: ``(count, rows, columns, *sizes)``."""


def is_long(extent: Sequence[int]) -> bool:
    return math.prod(extent) > _MAX_SHORT_TAPS


def get_size_error(extent: Sequence[int]) -> str | None:
    """The reason why taps of this ``extent`` are too many to bound, or None."""
    taps, axes = math.prod(extent), sum(k > 1 for k in extent)
    if taps <= (limit := _MAX_TAPS[min(axes, 3) - 1]):
        return None
    return f"its kernel has {taps:,} taps per stride phase, over the limit of {limit:,} for a {axes}-D kernel"


def round_up_points(extent: Sequence[int], points: Sequence[int]) -> list[int]:
    """At least ``points`` frequencies on each axis, as a multiple of the axis's FFT size."""
    return [-(-n // size) * size for n, size in zip(points, map(_get_fft_size, extent), strict=True)]


def find_largest_samples(kernels: Tensor, points: Sequence[int], margins: Tensor) -> Tensor:
    """The largest norm on the grid for each of ``kernels (count, rows, columns, *extent)``, less at most its margin.

    A Cholesky factorisation rejects each symbol that is within ``margins`` of the largest so far.
    """
    largest = torch.zeros_like(margins)
    for selection in _split_kernels(kernels):
        for _, symbols in _iterate_cosets(kernels[selection], points, halved=not kernels.is_complex()):
            if kernels.shape[1] == 1:
                largest[selection] = largest[selection].maximum(_compute_vector_norms(symbols).amax(1))
                continue
            for kernel_index, grams in _iterate_grams(symbols):
                kernel_index = kernel_index + selection.start
                over = ~grams.is_below((largest + margins)[kernel_index].square())
                if over.any():
                    largest.scatter_reduce_(0, kernel_index[over], grams.select(over).compute_norms(), "amax")
    return largest


def estimate_grid_norms(kernels: Tensor, points: Sequence[int]) -> Tensor:
    """Each symbol's norm, from below, at every frequency of the grid: ``(count, *points)``."""
    norms = kernels.new_empty(len(kernels), *points, dtype=torch.float64)
    for index, symbols in _iterate_cosets(kernels, points, halved=False):
        if kernels.shape[1] == 1:
            values = _compute_vector_norms(symbols)
        else:
            values = torch.cat([estimate_norms(grams) for _, grams in _iterate_grams(symbols)])
        norms[:, *index] = values.view(len(kernels), *symbols.shape[3:])
    return norms


def _get_fft_size(taps: int) -> int:
    return 1 << (taps - 1).bit_length()


def _split_kernels(kernels: Tensor) -> list[slice]:
    step = max(1, _BATCH_ENTRIES // kernels[0].numel())
    return [slice(start, start + step) for start in range(0, len(kernels), step)]


def _iterate_cosets(values: Tensor, points: Sequence[int], halved: bool) -> Iterator[Coset]:
    """Transform the last ``len(points)`` axes. ``halved`` skips the cosets that mirror others, for real ``values``."""
    if not points:
        yield (), values
        return
    axis, total = -len(points), points[0]
    taps = values.shape[axis]
    # One FFT of the whole axis saves calls where its result is small.
    is_small = not halved and values.numel() // taps * total <= _BATCH_ENTRIES
    size = total if is_small or total % _get_fft_size(taps) else _get_fft_size(taps)
    count = total // size
    angles = torch.arange(taps, dtype=torch.float64, device=values.device) * (-2 * math.pi / total)
    for offset in range(count // 2 + 1 if halved else count):
        shifted = values * torch.exp(1j * offset * angles).view(-1, *[1] * (len(points) - 1))
        for index, symbols in _iterate_cosets(torch.fft.fft(shifted, size, axis), points[1:], halved=False):
            yield (slice(offset, None, count), *index), symbols


def _compute_vector_norms(symbols: Tensor) -> Tensor:
    return symbols.real.square().addcmul_(symbols.imag, symbols.imag).sum((1, 2)).flatten(1).sqrt_()


def _iterate_grams(symbols: Tensor) -> Iterator[tuple[Tensor, Grams]]:
    """The Gram matrices of ``symbols`` by kernel and then by frequency, in batches, with their kernel indices."""
    count, rows, columns = symbols.shape[:3]
    matrices = symbols.flatten(3).movedim(3, 1).flatten(0, 1)
    kernel_index = torch.arange(count, device=symbols.device).repeat_interleave(len(matrices) // count)
    step = max(1, _BATCH_ENTRIES // (rows * columns))
    for batch_index, batch in zip(kernel_index.split(step), matrices.split(step), strict=True):
        yield batch_index, Grams.from_matrices(batch.contiguous())

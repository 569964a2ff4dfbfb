"""Bounds from FFT samples of a symbol: for a single row, such as a depthwise layer's, and for long kernels."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_spectral.functional.bounds.lattice import compute_deficit, count_min_points
from lightning_spectral.functional.fourier.long_symbols import find_largest_samples, is_long, round_up_points
from lightning_spectral.functional.linalg.gram import get_chunk_entries, upcast
from lightning_spectral.functional.linalg.moments import EPS

# A grid finer than the last one is bounded through the supremum, which costs that deficit twice: still under 1%.
_DEFICITS = (0.2, 0.015, 0.0045)


def bound_sampled_symbols(taps: Tensor, cap: Tensor | None, grid: Sequence[int] | None) -> tuple[Tensor, Tensor]:
    """``sup ||S|| <= (largest sample + rounding margin) / (1 - deficit)`` for each group's symbol ``S``.

    ``taps (L, groups, rows, columns, *extent)`` must be finite, and have one row or be long. Only the groups that may
    contain their layer's maximum, and may exceed its cap, are sampled again on a finer grid. Returns these
    bounds, ``(L, groups)``, and each layer's largest sample.
    """
    _, _, rows, _, *extent = taps.shape
    kernels = upcast(taps)
    tap_norms = torch.linalg.vector_norm(kernels.flatten(2, 3), dim=2).flatten(2)
    upper = norm_sums = tap_norms.sum(2) * (1 + (kernels[0, 0].numel() + 8) * EPS)
    lower = upper.new_zeros(len(taps))
    # Each matrix costs a factorisation, so matrices use the finest grid only to decide a cap.
    tolerance = 1.0195 if rows > 1 and not grid else 1.0
    finest = count_min_points(extent, _DEFICITS[-1])
    fixed = [n if n <= limit else None for n, limit in zip(grid, finest, strict=True)] if grid else [None] * len(finest)
    for max_deficit in _DEFICITS if None in fixed else _DEFICITS[-1:]:
        target = lower * tolerance if cap is None else torch.where(lower < cap, cap, lower * tolerance)
        pending = upper > target[:, None]
        if not pending.any():
            break
        counts = count_min_points(extent, max_deficit)
        counts = round_up_points(extent, counts) if is_long(extent) else counts
        points = [given or n for given, n in zip(fixed, counts, strict=True)]
        deficit = compute_deficit(extent, [0.0 if given else 1 / n for given, n in zip(fixed, points, strict=True)])
        margin = norm_sums * _get_relative_rounding(taps.shape, math.prod(points))
        folded = _fold_taps(kernels if pending.all() else kernels[pending][None], points).flatten(0, 1)
        if is_long(extent):
            # Half of the margin covers the rounding, and half the symbols that a factorisation rejects.
            samples = find_largest_samples(folded, points, margin[pending] / 2)
        else:
            samples = _find_largest_row_samples(folded[:, 0], points)
        sampled = torch.zeros_like(upper).masked_scatter_(pending, samples)
        lower = lower.maximum(sampled.amax(1))
        upper = torch.where(pending, upper.minimum((sampled + margin) / (1 - deficit)), upper)
    return upper, lower


def _get_relative_rounding(shape: Sequence[int], frequency_count: int) -> float:
    """A bound on a sample's error, relative to the sum of the taps' Frobenius norms. See docs/maths.md."""
    _, _, rows, columns, *extent = shape
    if not is_long(extent):
        return 64 * EPS * columns * math.prod(extent) * math.sqrt(frequency_count)
    transform = math.sqrt(frequency_count) * frequency_count.bit_length()
    return 128 * EPS * (math.prod(extent) + transform + rows * (rows + columns + 8))


def _fold_taps(taps: Tensor, points: Sequence[int]) -> Tensor:
    """Taps with the same symbol on the grid, and with at most ``points`` of them on each axis."""
    for axis, n in enumerate(points, 4):
        if taps.shape[axis] > n:
            wrapped = F.pad(taps.movedim(axis, -1), (0, -taps.shape[axis] % n))
            taps = wrapped.unflatten(-1, (-1, n)).sum(-2).movedim(-1, axis)
    return taps


def _find_largest_row_samples(kernels: Tensor, points: Sequence[int]) -> Tensor:
    """The largest norm of the symbols of ``kernels (count, columns, *extent)`` on a grid."""
    transform = torch.fft.fftn if kernels.is_complex() else torch.fft.rfftn
    step = max(1, get_chunk_entries(kernels.device) // 2 // math.prod(points))
    peaks = []
    for chunk in kernels.split(max(1, step // kernels.shape[1])):
        spectra = (transform(columns, s=points) for columns in chunk.split(step, 1))
        power = sum(spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag).sum(1) for spectrum in spectra)
        peaks.append(torch.as_tensor(power, device=kernels.device).flatten(1).amax(1))
    return torch.cat(peaks).sqrt()

"""Proven bounds on the norms of convolutions, from their taps. docs/maths.md derives them."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.lattice import count_min_points
from lightning_spectral.functional.bounds.matrix import bound_matrix_norm, compute_singular_values
from lightning_spectral.functional.bounds.peaks import FINE_SEARCH, PeakSearch, update_peak_norms_
from lightning_spectral.functional.bounds.refinement import Refinement
from lightning_spectral.functional.bounds.sampled_symbols import bound_sampled_symbols
from lightning_spectral.functional.fourier.long_symbols import get_size_error, is_long
from lightning_spectral.functional.linalg.gram import compute_safe_scales, get_chunk_entries, restore_scale


def bound_convolution_norm(taps: Tensor, cap: Tensor | None = None, grid: Sequence[int] | None = None) -> Tensor:
    """Bounds ``(L,)`` in float64 with ``M <= bound <= 1.02 M``, where ``M = sup ||S(w)||`` over groups and frequencies.

    ``taps`` is ``(L, groups, rows, columns, *extent)``. With ``grid``, only that many equally spaced frequencies per
    axis count. With ``cap``, shaped ``(L,)``, a layer whose norm is under ``0.99 * cap`` gets the cheapest bound that
    is at most its cap. A non-finite layer gets NaN.
    """
    layer_count, groups, _, _, *extent = taps.shape
    if grid is not None and (len(grid) != len(extent) or min(grid) < 1):
        raise ValueError(f"grid needs a positive count for each of the {len(extent)} spatial axes, got {grid}.")
    if not taps.numel():
        return taps.new_zeros(layer_count, dtype=torch.float64)
    cap = None if cap is None else cap.detach().to(taps.device, torch.float64)
    if math.prod(extent) == 1:
        caps = None if cap is None else cap.repeat_interleave(groups)
        return bound_matrix_norm(taps.flatten(3).flatten(0, 1), caps).view(layer_count, groups).amax(1)

    taps, scales, zero_or_nan = _normalize_taps(taps)
    if cap is not None:
        # Clamping a huge cap keeps its square finite.
        cap = (cap if scales is None else cap / scales).clamp(max=1e100)
    if grid is not None:
        grid = [n if k > 1 else 1 for n, k in zip(grid, extent, strict=True)]
    if taps.shape[2] == 1 or is_long(extent):
        bounds = bound_sampled_symbols(taps, cap, grid)[0].amax(1)
    else:
        refinement = Refinement(taps, cap, grid)
        point_count = math.prod(map(len, refinement.levels[-1].lattice.nodes))
        for kernels, layer_index in _iterate_kernels(taps, point_count):
            refinement.prove(kernels, layer_index)
        bounds = refinement.compute_targets()
    return restore_scale(bounds, scales) + zero_or_nan


def estimate_convolution_norm(taps: Tensor, search: PeakSearch = FINE_SEARCH) -> Tensor:
    """The supremum of the symbol's norm, from below: ``(L,)`` in float64; NaN if non-finite.

    The relative error is usually under 1e-4 with ``FINE_SEARCH``, and under 1e-2 with ``COARSE_SEARCH``.
    """
    layer_count, _, _, _, *extent = taps.shape
    if not taps.numel():
        return taps.new_zeros(layer_count, dtype=torch.float64)
    if math.prod(extent) == 1:
        return compute_singular_values(taps.flatten(3).flatten(0, 1)).reshape(layer_count, -1).amax(1)

    taps, scales, zero_or_nan = _normalize_taps(taps)
    norms, candidates = taps.new_zeros(layer_count, dtype=torch.float64), None
    if taps.shape[2] == 1:
        upper, norms = bound_sampled_symbols(taps, None, None)
        candidates = upper > norms[:, None]
    point_count = 8 * math.prod(count_min_points(extent, search.scan_deficit))
    for kernels, layer_index in _iterate_kernels(taps, point_count, candidates):
        update_peak_norms_(norms, kernels, layer_index, search)
    return restore_scale(norms, scales) + zero_or_nan


def _normalize_taps(taps: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """Finite, scaled taps with rows <= columns; their scales; and NaN for each layer that was not finite."""
    if error := get_size_error(taps.shape[4:]):
        raise ValueError(f"The convolution cannot be bounded: {error}.")
    taps = taps.detach() if taps.shape[2] <= taps.shape[3] else taps.detach().transpose(2, 3)
    per_layer = (-1,) + (1,) * (taps.ndim - 1)
    zero_or_nan = taps.new_zeros(len(taps), dtype=torch.float64)
    # A finite sum rules out non-finite taps. One that overflows only costs the per-layer check.
    if not taps.sum().isfinite():
        zero_or_nan = (taps * 0).sum(tuple(range(1, taps.ndim))).real.double()
        taps = taps.masked_fill(zero_or_nan.isnan().view(per_layer), 0)
    scales = compute_safe_scales(taps)
    return taps if scales is None else taps / scales.view(per_layer), scales, zero_or_nan


def _iterate_kernels(taps: Tensor, points: int, mask: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """The groups of all layers, in batches, with their layer indices. Each group needs masks of ``points`` entries."""
    layer_count, groups, size = taps.shape[:3]
    kernels = taps.flatten(0, 1)
    layer_index = torch.arange(layer_count, device=taps.device).repeat_interleave(groups)
    if mask is not None:
        kernels, layer_index = kernels[mask.flatten()], layer_index[mask.flatten()]
    entries = max(4 * math.prod(taps.shape[2:]), 64 * size**2, points // 2)
    step = max(1, get_chunk_entries(taps.device) // entries)
    for start in range(0, len(kernels), step):
        yield kernels[start : start + step], layer_index[start : start + step]

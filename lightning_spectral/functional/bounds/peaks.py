"""Estimate a symbol's largest norm from below: scan a grid, then run a pattern search from its best local maxima."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.lattice import Lattice, compute_deficit, count_even_points
from lightning_spectral.functional.bounds.symbol_grams import SymbolGrams
from lightning_spectral.functional.fourier.long_symbols import estimate_grid_norms, is_long, round_up_points


class PeakSearch(NamedTuple):
    """The deficits of the first and last grids, and the number of each layer's local maxima that are refined."""

    scan_deficit: float
    final_deficit: float
    max_candidates: int


FINE_SEARCH, COARSE_SEARCH = PeakSearch(0.04, 2e-4, 16), PeakSearch(0.16, 2e-3, 4)


class LocalMaxima(NamedTuple):
    kernel_index: Tensor
    turns: Tensor
    norms: Tensor


def update_peak_norms_(peak_norms: Tensor, kernels: Tensor, layers: Tensor, search: PeakSearch) -> None:
    """Raise ``peak_norms[layers[i]]`` to the largest norm found for the symbol of each ``kernels[i]``."""
    # Single precision only selects the frequencies. The norms there are computed in double precision.
    grams = SymbolGrams(kernels, torch.float32)
    points = count_even_points(grams.extent, search.scan_deficit)
    if is_long(grams.extent):
        points = tuple(round_up_points(grams.extent, points))
        kernel_index, turns, norms = _find_maxima_by_fft(kernels, points, search.max_candidates)
    else:
        kernel_index, turns, norms = _find_maxima_on_lattice(grams, Lattice(points, 1, grams.is_real, grams.device))
    deficit = compute_deficit(grams.extent, [1 / n for n in points])
    offsets = [turns.new_tensor([-1 / n, 0, 1 / n] if n > 1 else [0]) for n in points]
    stencil = torch.cartesian_prod(*offsets).reshape(-1, len(points))
    stencil = stencil[stencil.any(1)]
    all_kernels = torch.arange(len(kernels), device=grams.device)[:, None]
    while True:
        layer, is_final = layers[kernel_index], deficit <= search.final_deficit
        keep = norms >= peak_norms.scatter_reduce(0, layer, norms, "amax")[layer] * (1 - deficit)
        keep &= _rank_within_groups(layer, norms) < (1 if is_final else search.max_candidates)
        kernel_index, turns, norms = kernel_index[keep], turns[keep], norms[keep]
        if is_final or not len(norms):
            break
        stencil, deficit = stencil / 2, deficit / 4
        neighbours, mask = turns[:, None] + stencil, all_kernels == kernel_index.repeat_interleave(len(stencil))
        estimates = grams.estimate_norms(neighbours.flatten(0, 1), mask, _count_lanczos_steps(grams))
        best_norms, best_index = estimates.amax(0).view(len(norms), -1).max(1)
        turns = torch.where((best_norms > norms)[:, None], turns + stencil[best_index], turns)
        norms = norms.maximum(best_norms)
    for index, _, batch in grams.evaluate(turns, all_kernels == kernel_index, is_direct=True):
        peak_norms.scatter_reduce_(0, layers[index], batch.compute_norms(), "amax")


def _count_lanczos_steps(grams: SymbolGrams) -> int:
    """The top eigenvalues of a larger matrix are closer together, so it needs more steps."""
    return min(max(grams.size // 4, 16), 32)


def _find_maxima_on_lattice(grams: SymbolGrams, lattice: Lattice) -> LocalMaxima:
    turns, node_index = lattice.frequencies
    norms = grams.estimate_norms(turns, steps=_count_lanczos_steps(grams))
    period = node_index[tuple(slice(n) for n in lattice.points)]
    is_peak = torch.zeros_like(norms, dtype=torch.bool)
    is_peak[:, period] = _is_local_maximum(norms[:, period])
    kernel_index, point_index = is_peak.nonzero().unbind(1)
    return LocalMaxima(kernel_index, turns[point_index], norms[kernel_index, point_index])


def _find_maxima_by_fft(kernels: Tensor, points: tuple[int, ...], count: int) -> LocalMaxima:
    """At most the ``count`` highest local maxima of each kernel."""
    norms = estimate_grid_norms(kernels, points)
    norms *= _is_local_maximum(norms)
    if not kernels.is_complex():
        # Each of these frequencies mirrors another one.
        norms[:, points[0] // 2 + 1 :] = 0
    highest, index = norms.flatten(1).topk(count)
    turns = torch.stack(torch.unravel_index(index.flatten(), points), 1) / norms.new_tensor(points)
    kernel_index = torch.arange(len(kernels), device=kernels.device).repeat_interleave(count)
    return LocalMaxima(kernel_index, turns, highest.flatten())


def _is_local_maximum(values: Tensor) -> Tensor:
    """Mask of the entries of the periodic grids ``values (count, *points)`` that no neighbour on an axis exceeds."""
    mask = torch.ones_like(values, dtype=torch.bool)
    for axis in range(1, values.ndim):
        mask &= (values >= values.roll(1, axis)) & (values >= values.roll(-1, axis))
    return mask


def _rank_within_groups(groups: Tensor, values: Tensor) -> Tensor:
    """For each value, how many of its group come before it in descending order."""
    order = values.argsort(descending=True, stable=True)
    sorted_groups, group_order = groups[order].sort(stable=True)
    ranks = torch.arange(len(groups), device=groups.device) - torch.searchsorted(sorted_groups, sorted_groups)
    return torch.empty_like(ranks).scatter_(0, order[group_order], ranks)

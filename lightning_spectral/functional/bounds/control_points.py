"""Prove a convolution's cap on a fixed grid, with few launches and reads. docs/maths.md derives it.

``G(w) = S(w) S(w)^H`` is at every frequency a convex combination of one control matrix for each grid point, so no
eigenvalue of ``G`` exceeds all of theirs.
"""

import functools
import math

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.lattice import count_even_points
from lightning_spectral.functional.bounds.symbol_grams import (
    SampleWeights,
    SymbolGrams,
    create_nodes,
    fold_weights,
)
from lightning_spectral.functional.fourier.symbols import select_frequencies
from lightning_spectral.functional.linalg import cholesky
from lightning_spectral.functional.linalg.gram import CHUNK_ENTRIES, get_chunk_entries

_COARSE_DEFICIT, _FINE_DEFICIT = 0.032, 0.01
_ROUNDING_FACTOR = 4
"""Control weights are under 1.5 where interpolation weights are at most 1, and are rounded more often."""


def find_unproven_kernels(grams: SymbolGrams, targets: Tensor) -> Tensor:
    """The indices of the kernels whose control matrices do not prove ``sup ||S|| <= targets``.

    ``grams`` must be in double precision. Each of at most two grids costs one host read.
    """
    limits = grams.compute_limits(targets, _ROUNDING_FACTOR * grams.bound_rounding_error())
    unproven = torch.arange(grams.kernel_count, device=grams.device)
    for points in _select_grids(grams):
        selection = unproven if len(unproven) < grams.kernel_count else slice(None)
        unproven = unproven[~_test_control_matrices(grams, points, selection, limits[selection])]
        if not len(unproven):
            break
    return unproven


def _select_grids(grams: SymbolGrams) -> list[tuple[int, ...]]:
    """The grids whose weights are small enough to cache. The fine one suffices if it takes a single batch."""
    if not grams.samples:
        return []
    grids = [count_even_points(grams.extent, deficit) for deficit in (_COARSE_DEFICIT, _FINE_DEFICIT)]
    grids = [points for points in grids if math.prod(points) * grams.lag_count <= 2 * CHUNK_ENTRIES]
    if grids and math.prod(grids[-1]) * grams.kernel_count * grams.size**2 <= get_chunk_entries(grams.device):
        return grids[-1:]
    return grids


def _test_control_matrices(
    grams: SymbolGrams, points: tuple[int, ...], selection: Tensor | slice, limits: Tensor
) -> Tensor:
    """For each selected kernel, whether ``limit * I - B`` has a Cholesky factor for every control matrix ``B``."""
    even, odd = _get_control_weights(tuple(grams.extent), points, grams.is_real, grams.device)
    chunk_count = min(len(even), math.ceil(len(even) * len(limits) * grams.size**2 / get_chunk_entries(grams.device)))
    passed = []
    for weights in map(SampleWeights, even.tensor_split(chunk_count), odd.tensor_split(chunk_count), strict=True):
        thresholds = limits[:, None].expand(-1, len(weights.even)).flatten()
        result = cholesky.is_positive_definite(grams.combine(weights, selection).panels, thresholds, overwrite=True)
        passed.append(result.view(len(limits), -1))
    return torch.cat(passed, 1).all(1)


@functools.lru_cache(maxsize=16)
def _get_control_weights(
    extent: tuple[int, ...], points: tuple[int, ...], is_real: bool, device: torch.device
) -> SampleWeights:
    """One row for each control matrix. For real kernels, it keeps one of each conjugate pair."""
    weights = functools.reduce(torch.kron, map(_compute_axis_weights, extent, points, strict=True))
    return fold_weights(weights[select_frequencies(points, halved=is_real)].to(device), is_real)


def _compute_axis_weights(tap_count: int, point_count: int) -> Tensor:
    """``(point_count, 2 * tap_count - 1)``: each lag is divided by its coefficient in the Fejér-Korovkin kernel."""
    index = torch.arange(point_count, dtype=torch.float64, device="cpu")
    length = point_count - tap_count + 1
    window = torch.sin((index[:length] + 1) * math.pi / (length + 1))
    lags = range(1 - tap_count, tap_count)
    coefficients = torch.stack([window[abs(lag) :] @ window[: length - abs(lag)] for lag in lags]) / (window @ window)
    offsets = index[:, None, None] / point_count - create_nodes(tap_count, index.device)[:, None]
    return (torch.cos(math.tau * offsets * index.new_tensor(lags)) / coefficients).mean(2)

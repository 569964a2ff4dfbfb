"""Other spectral norm algorithms, implemented from their formulas, in float32 and with no rounding margin."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_spectral.functional.fourier.symbols import compute_tap_phases, create_frequency_grid

_BATCH_ENTRIES = 2**20


def compute_svd_norm(matrices: Tensor) -> Tensor:
    return torch.linalg.svdvals(matrices)[..., 0]


def compute_gram_eigenvalue_norm(matrices: Tensor) -> Tensor:
    return torch.linalg.eigvalsh(_compute_gram(matrices))[..., -1].sqrt()


def iterate_gram_bounds(matrices: Tensor) -> Iterator[Tensor]:
    """Delattre et al. 2023: the Frobenius norm after 0, 1, 2, ... Gram products, to the power 1, 1/2, 1/4, ..."""
    bound = 1.0
    for product_count in itertools.count():
        parts = torch.view_as_real(matrices).flatten(-2) if matrices.is_complex() else matrices
        frobenius_norm = torch.linalg.vector_norm(parts, dim=(-2, -1))
        bound = bound * frobenius_norm ** (0.5**product_count)
        yield bound
        matrices = _compute_gram(matrices * frobenius_norm.reciprocal()[..., None, None])


def run_gram_iteration(matrices: Tensor, threshold: float) -> Tensor:
    """Gram iteration with an oracle stopping rule: it returns the first bound that is at most ``threshold``."""
    return next(bound for bound in iterate_gram_bounds(matrices) if bound.max() <= threshold)


def compute_fft_symbols(taps: Tensor, grid: Sequence[int]) -> Iterator[Tensor]:
    """Sedghi et al. 2019: the matrices of the real ``taps (rows, columns, *extent)`` on a circular grid."""
    yield torch.fft.rfftn(taps, s=list(grid)).flatten(2).permute(2, 0, 1)


def compute_direct_symbols(taps: Tensor, grid: Sequence[int]) -> Iterator[Tensor]:
    """The same matrices, optimized: one of each conjugate pair, from a matrix product, in cache-sized batches."""
    phases = compute_tap_phases(taps.shape[2:], create_frequency_grid(grid, taps.device, halved=True)).to(
        torch.complex64
    )
    by_tap = taps.flatten(2).flatten(0, 1).T.to(torch.complex64)
    for batch in phases.split(max(4, _BATCH_ENTRIES // math.prod(taps.shape[:2]))):
        yield (batch @ by_tap).view(-1, *taps.shape[:2])


def _compute_gram(matrices: Tensor) -> Tensor:
    return matrices @ matrices.mH if matrices.shape[-2] <= matrices.shape[-1] else matrices.mH @ matrices

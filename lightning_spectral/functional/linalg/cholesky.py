"""A Cholesky factorisation of ``threshold * I - G`` proves that no eigenvalue of ``G`` exceeds ``threshold``."""

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.single_precision import (
    RUN_LENGTH,
    bound_relative_error,
    count_roundings,
    matmul_pairwise,
)


def is_positive_definite(panels: list[Tensor], thresholds: Tensor, *, overwrite: bool = False) -> Tensor:
    """Whether the factorisation succeeds, for the block rows of ``G`` in double precision.

    With ``overwrite``, it saves memory by using ``panels`` as workspace.
    """
    return _compute_pivots(panels, thresholds, overwrite)[:, -1] > 0


def bound_in_single_precision(panels: list[Tensor], thresholds: Tensor, traces: Tensor) -> Tensor:
    """``lambda_max(G) <= u + g (u + (max r_ii + N)^2)`` if ``u I - G = R^H R`` succeeds in float32, and NaN otherwise.

    ``u`` is the threshold, ``g`` the factor's relative error and ``N`` the Frobenius norm of ``R`` off its diagonal.
    """
    _, height, size = panels[0].shape
    thresholds = thresholds.float()
    pivots = _compute_pivots(panels, thresholds)
    thresholds = thresholds.double()
    relative_error = _bound_factor_error(size, height, panels[0].is_complex())
    on_diagonal = relative_error * thresholds.abs()
    # The factor's squared entries add up to the trace of what it factorises.
    squared_norms = size * (thresholds + on_diagonal) - traces
    off_diagonal = (squared_norms - pivots.square().sum(1)).clamp_(min=0).sqrt_()
    return thresholds + on_diagonal + relative_error * (pivots.amax(1) + off_diagonal).square()


def get_allowance(size: int, is_complex: bool) -> float:
    """The fraction of a threshold to reserve for factorisation error in single precision. Most spectra need less."""
    return min(0.004, _bound_factor_error(size, RUN_LENGTH, is_complex) * (32 + size / 5))


def _bound_factor_error(size: int, height: int, is_complex: bool) -> float:
    return bound_relative_error(max(count_roundings(size, RUN_LENGTH), height) + 8, is_complex)


def _compute_pivots(panels: list[Tensor], thresholds: Tensor, overwrite: bool = False) -> Tensor:
    """The factor's diagonal, ``(count, size)`` in float64; NaN if there is no factor."""
    count, first_height, size = panels[0].shape
    # Only the blocks above the diagonal are kept, so the last block row and the first block column are left out.
    factor = panels[0].new_empty(count, size - panels[-1].shape[1], size - first_height)
    diagonal = thresholds.new_zeros(count, size, dtype=torch.float64)
    failed = torch.zeros_like(thresholds, dtype=torch.int32)
    for panel in panels:
        row, height = size - panel.shape[2], panel.shape[1]
        end = row + height
        if row:
            above = factor[:, :row, row - first_height :]
            complement = matmul_pairwise(above[:, :, :height].conj().resolve_conj().mT, above).add_(panel).neg_()
        else:
            complement = panel.neg_() if overwrite else -panel
        complement.diagonal(0, 1, 2).add_(thresholds[:, None])
        # The last block gives only its pivots, which its conjugate shares, and that needs no copy.
        block, info = torch.linalg.cholesky_ex(complement.mT if end == size else complement[:, :, :height].mH)
        diagonal[:, row:end] = block.diagonal(0, 1, 2).real
        failed |= info
        if end == size or failed.all():
            break
        # A block that is stored by rows gets a faster solver.
        solved = torch.linalg.solve_triangular(block.contiguous(), complement[:, :, height:], upper=False)
        factor[:, row:end, end - first_height :] = solved
    # A NaN reaches the last pivot, and not every backend reports it.
    return diagonal.masked_fill_(((failed != 0) | ~(diagonal[:, -1] > 0))[:, None], torch.nan)

"""The correction of one batch of matrices: at full rank, or inside the subspace that the state tracks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_spectral.control.polynomial_clip.state import PolynomialState
from lightning_spectral.functional.projection.contraction import Contraction
from lightning_spectral.functional.projection.polynomial import Correction, compute_correction, estimate_norms
from lightning_spectral.functional.projection.tracking import (
    compute_sketches,
    create_random_basis,
    insert_probes_,
    sort_rows,
    update_basis,
)

MIN_SHORTCUT_FLOPS = 5e9
"""A layer whose clip costs less takes no shortcut. A GPU does that much in about the time of ten launches."""

_RANK_ALIGNMENT = 16
_WARMUP_ITERATIONS = 12


def is_expensive(count: int, rows: int, columns: int) -> bool:
    """Whether a full-rank clip of ``count`` matrices is worth a shortcut."""
    return count * rows**2 * (12 * rows + 4 * columns) >= MIN_SHORTCUT_FLOPS


def suits_subspace(count: int, rows: int, columns: int) -> bool:
    return rows >= 4 * _RANK_ALIGNMENT and is_expensive(count, rows, columns)


def compute_tracked_correction(
    matrices: Tensor, contraction: Contraction, state: PolynomialState, position: Tensor | None
) -> Correction:
    """``compute_correction`` for the subgrid at ``position``, or the only one. Its basis takes a power step first."""
    if state.bases is None or state.sketches is None:
        return compute_correction(matrices, contraction)
    basis, sketches = get_basis(state.bases, position, matrices), compute_sketches(matrices, contraction)
    insert_probes_(basis, sketches - get_basis(state.sketches, position, matrices), contraction)
    basis = update_basis(basis, matrices, contraction)
    correction = compute_correction(image := torch.bmm(basis, matrices), contraction)
    _store_(state.bases, position, sort_rows(basis, image, contraction))
    _store_(state.sketches, position, sketches)
    return correction._replace(left=torch.bmm(basis.mT, correction.left))


def estimate_tracked_norms(
    matrices: Tensor, contraction: Contraction, state: PolynomialState, position: Tensor | None
) -> Tensor:
    """The ``norm_estimates`` of ``compute_tracked_correction``, with no power step."""
    if state.bases is not None:
        matrices = torch.bmm(get_basis(state.bases, position, matrices), matrices)
    return estimate_norms(matrices, contraction)


def resize_bases(subgrids: Iterable[Tensor], contraction: Contraction, state: PolynomialState) -> None:
    """Give the bases their requested rank, if there is one, by iterating on each subgrid from a random start."""
    fraction, state.requested_fraction = state.requested_fraction, None
    if fraction is None or state.peaks is None:
        return
    bases, sketches = [], []
    for matrices in subgrids if fraction < 1 else ():
        rank = _RANK_ALIGNMENT * max(1, math.ceil(fraction * matrices.shape[1] / _RANK_ALIGNMENT))
        if rank == state.shortcuts[0]:
            return
        basis = create_random_basis(rank, matrices, contraction)
        for _ in range(_WARMUP_ITERATIONS):
            basis = update_basis(basis, matrices, contraction)
        bases.append(sort_rows(basis, torch.bmm(basis, matrices), contraction))
        sketches.append(compute_sketches(matrices, contraction))
    state.bases, state.sketches = (
        torch.stack([x.unflatten(0, (len(state.peaks), -1)) for x in rows], 1) if rows else None
        for rows in (bases, sketches)
    )


def get_basis(bases: Tensor, position: Tensor | None, like: Tensor) -> Tensor:
    """A checkpoint from another device holds the bases in that device's operand dtype."""
    return (bases if position is None else bases.index_select(1, position)).flatten(0, 2).to(like.dtype)


def _store_(stack: Tensor, position: Tensor | None, rows: Tensor) -> None:
    """The inverse of ``get_basis``."""
    rows = rows.view_as(stack[:, :1]).to(stack.dtype)
    stack.copy_(rows) if position is None else stack.index_copy_(1, position, rows)

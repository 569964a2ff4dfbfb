"""The Ky Fan values of what adapters add to a weight, from their factors. DoRA's magnitudes are not part of that."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_spectral.functional.kronecker.ky_fan import can_decompose_factors, compute_ky_fan_step_values
from lightning_spectral.functional.linalg.constants import get_constant, get_prefix_masks
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.functional.linalg.small_grams import orthonormalize_rows
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from lightning_spectral.operators.adapted.terms import Update, join_low_rank
from lightning_spectral.operators.base import Factors, KyFanValues, Operator, track_gradients
from lightning_spectral.operators.kronecker import KroneckerSum


def is_low_rank_matrix(updates: Sequence[Update], shape: Sequence[int]) -> bool:
    return len(shape) == 2 and all(update.is_low_rank for update in updates)


def estimate_ky_fan_values(
    inner: Operator,
    shape: Sequence[int],
    get_updates: Callable[[Factors], list[Update]],
    factors: Factors,
    ks: Sequence[int],
    tracker: SubspaceTracker,
) -> KyFanValues:
    """The values of a small operator with the update's singular values, pulled back to ``factors``."""
    with track_gradients(factors) as leaves:
        operator, reduced = _reduce_updates(inner, shape, get_updates(leaves))
    detached = tuple(tensor.detach().contiguous() for tensor in reduced)
    values, pullback, _ = operator.compute_ky_fan_values(detached, ks, "majorization", tracker)

    def pull_back(grad_output: Tensor) -> Factors:
        gradients = pullback(grad_output)
        if isinstance(gradients, LowRankProduct):
            # A zero singular value has no direction.
            gradients = (LowRankProduct(gradients.left, gradients.right.nan_to_num(0)).materialize(),)
        gradients = tuple(gradient.nan_to_num(0) for gradient in gradients)
        return torch.autograd.grad(reduced, leaves, gradients, materialize_grads=True)

    return KyFanValues(values, pull_back)


def prove_ky_fan_values(
    updates: Sequence[Update], shape: Sequence[int], ks: Sequence[int], errors: Tensor
) -> Tensor | None:
    """Certificates from float64 ``updates``, whose singular values are computed to within ``errors (layers,)``."""
    if is_low_rank_matrix(updates, shape):
        B, A = join_low_rank(updates)
        core = (torch.linalg.qr(B, "r").R @ torch.linalg.qr(A.mT, "r").R.mT).nan_to_num(0, 0, 0)
        values = torch.linalg.svdvals(core) @ get_prefix_masks(min(core.shape[1:]), tuple(ks), core.device)
    elif (pair := _get_kronecker_pair(updates, shape)) and can_decompose_factors(*pair):
        values = compute_ky_fan_step_values(pair[0], pair[1], ks, "majorization")
    else:
        return None
    certificates: Tensor = values + errors[:, None] * get_constant(tuple(min(k, *shape) for k in ks), errors.device)
    return certificates


def _reduce_updates(inner: Operator, shape: Sequence[int], updates: Sequence[Update]) -> tuple[Operator, Factors]:
    if is_low_rank_matrix(updates, shape):
        # The right singular vectors lie in the row space of A, so a fixed basis of it also gives exact gradients.
        B, A = join_low_rank(updates)
        return inner, ((orthonormalize_rows(A.detach()) @ A.mT) @ B.mT,)
    if pair := _get_kronecker_pair(updates, shape):
        return KroneckerSum(), pair
    return inner, (functools.reduce(torch.add, (update.materialize(shape) for update in updates)),)


def _get_kronecker_pair(updates: Sequence[Update], shape: Sequence[int]) -> Factors | None:
    """The factors of a ``KroneckerSum`` with one summand, if the update is that."""
    if len(shape) > 2 or len(updates) > 1:
        return None
    return tuple(factor.unsqueeze(1) for factor in updates[0].get_kronecker_pair())

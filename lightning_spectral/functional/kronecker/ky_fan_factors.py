"""Ky Fan bounds that need only matrices of the factors' own size.

``U_k`` is the sum of the ``k`` largest singular values of ``W = sum_l A_l (x) B_l``. Every function here takes factors
from ``balance_factors``, and holds up to an error of ``k * bound_rounding_error(A, B)``, which the caller adds.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_spectral.functional.kronecker.factors import bound_rounding_error
from lightning_spectral.functional.linalg.constants import get_prefix_masks

type Estimator = Callable[[Sequence[Tensor], int], Sequence[Tensor]]
"""Maps stacks ``(..., n, rows, columns)`` and a ``count`` to at least that many top singular values, or to all.

With an estimator in place of a decomposition, a function here returns an estimate of its bound.
"""

_POWER_STEPS = 8


def bound_by_majorization(A: Tensor, B: Tensor, ks: Sequence[int], estimator: Estimator | None = None) -> Tensor:
    """``U_k <=`` the sum of the ``k`` largest entries of ``sum_l s(A_l) (x) s(B_l)``, each ``s`` descending.

    Wolf and Zhou, arXiv:2607.27116. It is exact for one summand, and the triangle inequality at ``k = 1``.
    """
    a, b = estimator([A, B], max(ks)) if estimator else map(torch.linalg.svdvals, (A, B))
    paired = (a[..., : max(ks)].mT @ b[..., : max(ks)]).flatten(-2)
    return _sum_largest(paired.topk(min(max(ks), paired.shape[-1])).values, ks)


def bound_by_row_column(A: Tensor, B: Tensor, ks: Sequence[int], estimator: Estimator | None = None) -> Tensor:
    """Horn's inequality for ``W = [A_1 (x) I, ..., A_m (x) I] [I (x) B_1; ...; I (x) B_m]``, in both orders.

    ``U_k`` is at most the sum of the first ``k`` products of the two terms' singular values. Those are the values of
    ``[A_1, ..., A_m]``, each ``r`` times, and of ``[B_1; ...; B_m]``, each ``q`` times.
    """
    m, (p, q), (r, s) = A.shape[-3], A.shape[-2:], B.shape[-2:]
    count, repeats = min(max(ks), p * r, q * s, m * q * r, m * p * s), (r, q, p, s)
    blocks = [factors.flatten(-3, -2) for factors in (A.mT, B, B.mT, A)]
    if estimator:
        estimates = estimator([block.unsqueeze(-3) for block in blocks], -(-count // min(repeats)))
        spectra = [values.squeeze(-2).square() for values in estimates]
    else:
        spectra = [torch.linalg.eigvalsh(x.mH @ x if x.shape[-1] <= x.shape[-2] else x @ x.mH).flip(-1) for x in blocks]
    squares = [
        spectrum[..., : -(-count // n), None].expand(*spectrum.shape[:-1], -1, n).flatten(-2)[..., :count]
        for spectrum, n in zip(spectra, repeats, strict=True)
    ]
    rows, columns = (torch.stack(squares, -2) + bound_rounding_error(A, B)).unflatten(-2, (2, 2)).unbind(-2)
    return _sum_largest((rows * columns).sqrt(), ks).amin(-2)


def bound_by_cauchy_schwarz(A: Tensor, B: Tensor) -> Tensor:
    """``U_1 <= (rho(T_A) rho(T_B))^(1/4)``, where ``T_A(X) = sum_kl A_k^H A_l X A_l^H A_k``.

    ``(W^H W)^n`` is a Kronecker sum over words, whose row-column bound is ``(||T_A^n(I)|| ||T_B^n(I)||)^(1/2)``.
    Take the ``2n``-th root and let ``n`` grow.
    """
    return (
        _bound_spectral_radius(A, bound_rounding_error(A, B)) * _bound_spectral_radius(B, bound_rounding_error(A, B))
    ) ** 0.25


def _bound_spectral_radius(factors: Tensor, error: float) -> Tensor:
    """``T`` is monotone, so ``T(X) <= c X`` for one positive definite ``matrix`` proves ``rho(T) <= c``."""

    def apply_transfer(matrix: Tensor) -> Tensor:
        half = (factors @ matrix.unsqueeze(-3) @ factors.mH).sum(-3, keepdim=True)
        return (factors.mH @ half @ factors).sum(-3)

    matrix = identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    for _ in range(_POWER_STEPS):
        matrix = apply_transfer(matrix)
        matrix = matrix / torch.linalg.matrix_norm(matrix, keepdim=True).clamp(min=error) + 1e-4 * identity
    root = torch.linalg.cholesky(matrix)
    whitened = torch.linalg.solve_triangular(root, apply_transfer(matrix), upper=False)
    whitened = torch.linalg.solve_triangular(root, whitened.mH, upper=False)
    margin = 4 * error / torch.linalg.eigvalsh(matrix)[..., 0]
    return torch.linalg.eigvalsh(whitened)[..., -1] * (1 + margin) + margin


def _sum_largest(values: Tensor, ks: Sequence[int]) -> Tensor:
    return values @ get_prefix_masks(values.shape[-1], tuple(ks), values.device)

"""The Kronecker sum ``W = sum_l A_l (x) B_l``, handled through its factors.

``A`` is ``(..., m, p, q)`` and ``B`` is ``(..., m, r, s)``, so ``W`` is ``(..., p * r, q * s)``. Leading axes stack
layers. The factors may be complex; those of the adjoint are ``A.mH`` and ``B.mH``.
"""

import torch
from torch import Tensor

from lightning_spectral.functional.kronecker import factors
from lightning_spectral.functional.kronecker.product import multiply
from lightning_spectral.functional.kronecker.traces import compute_traces
from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.functional.linalg.lanczos import find_top_eigenvectors


def materialize_kronecker(A: Tensor, B: Tensor) -> Tensor:
    """The dense matrix ``W``."""
    factors.check_factors(A, B)
    rearranged = (A.flatten(-2).mT @ B.flatten(-2)).view(*A.shape[:-3], *A.shape[-2:], *B.shape[-2:])
    return rearranged.transpose(-3, -2).reshape(*A.shape[:-3], *factors.get_dense_shape(A, B))


def apply_kronecker(A: Tensor, B: Tensor, x: Tensor) -> Tensor:
    """``x @ W.mT`` without forming ``W``.

    ``x`` is ``(..., n, q * s)`` with the factors' leading axes. If they have none, ``x`` may have any.
    """
    factors.check_factors(A, B)
    rows, columns = factors.get_dense_shape(A, B)
    if x.shape[-1:] != (columns,):
        raise ValueError(f"The input's last axis must have size {columns}, but its shape is {tuple(x.shape)}.")
    if A.ndim > 3 or x.ndim == 2:
        return multiply(A, B, x.expand(*A.shape[:-3], -1, -1))
    return multiply(A, B, x.reshape(-1, columns)).reshape(*x.shape[:-1], rows)


def compute_kronecker_moments(A: Tensor, B: Tensor, order: int) -> Tensor:
    """The exact ``tr (W^H W)^j`` for ``j = 1, ..., order``: ``(..., order)`` in float64, differentiable."""
    factors.check_factors(A, B)
    if order < 1:
        raise ValueError(f"`order` must be at least 1, but is {order}.")
    return compute_traces(*factors.orient_tall(*factors.upcast_factors(A, B)), order)


@torch.no_grad()
def estimate_kronecker_singular_values(A: Tensor, B: Tensor, k: int) -> Tensor:
    """Estimates, from below, of the ``k`` largest singular values, by block Lanczos without forming ``W``.

    The result is ``(..., min(k, p * r, q * s))`` in float64, descending, and NaN where a factor is not finite.
    """
    factors.check_factors(A, B)
    if k < 1:
        raise ValueError(f"`k` must be at least 1, but is {k}.")
    dtype = torch.promote_types(torch.promote_types(A.dtype, B.dtype), torch.float32)
    A, B, scale = factors.balance_factors(*factors.orient_tall(A, B))
    k = min(k, *factors.get_dense_shape(A, B))
    values = scale.new_empty(scale.numel(), k)
    with torch.autocast(A.device.type, enabled=False):
        for row, a, b in zip(values, *(X.reshape(-1, *X.shape[-3:]).to(dtype) for X in (A, B)), strict=True):
            row.copy_(_estimate_singular_values(a, b, k))
    return values.view(*scale.shape, k) * scale[..., None]


def _estimate_singular_values(A: Tensor, B: Tensor, k: int) -> Tensor:
    columns = factors.get_dense_shape(A, B)[1]
    vectors = find_top_eigenvectors(lambda x: multiply(A.mH, B.mH, multiply(A, B, x)), columns, k, A, 2e-4)
    return torch.linalg.svdvals(multiply(A, B, vectors).T)


@torch.no_grad()
def fit_kronecker_sum(matrix: Tensor, summands: int, shape_a: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Factors, in double precision, of the sum nearest to ``matrix`` in the Frobenius norm.

    Rearranged so that each ``r x s`` block is a row, a Kronecker product has rank one, so the answer is a truncated
    SVD (Van Loan and Pitsianis, 1993). A summand past the rank has a zero ``A_l`` but not a zero ``B_l``, since two
    zero factors would never get a gradient.
    """
    (p, q), r, s = shape_a, matrix.shape[0] // shape_a[0], matrix.shape[1] // shape_a[1]
    blocks = upcast(matrix.reshape(p, r, q, s).transpose(1, 2).reshape(p * q, r * s))
    rank = min(summands, r * s)
    directions = find_top_eigenvectors(lambda x: (x @ blocks.mH) @ blocks, r * s, rank, blocks, 1e-8)
    order = torch.arange(summands, device=matrix.device)
    directions = directions[order % rank]
    A = (directions.conj() @ blocks.T) * (order < rank)[:, None]
    values = torch.linalg.vector_norm(A, dim=-1, keepdim=True)
    scale = values.clamp(min=values.max() / 100).where(values.max() > 0, 1).sqrt()
    return (A / scale).view(summands, p, q), (directions * scale).view(summands, r, s)

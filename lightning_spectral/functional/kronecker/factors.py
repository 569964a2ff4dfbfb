"""Checking, sizing and scaling the factors ``A (..., m, p, q)`` and ``B (..., m, r, s)`` of a Kronecker sum."""

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.moments import EPS


def check_factors(A: Tensor, B: Tensor) -> None:
    """Raise unless ``A`` and ``B`` are the factors of one Kronecker sum, or of a stack of them."""
    if A.ndim < 3 or B.ndim < 3 or A.shape[:-2] != B.shape[:-2] or 0 in A.shape[-3:] + B.shape[-2:]:
        raise ValueError(
            "A and B must have shapes (..., m, p, q) and (..., m, r, s), with the same leading axes and every size "
            f"at least 1, but have {tuple(A.shape)} and {tuple(B.shape)}. A single product has m = 1."
        )


def get_dense_shape(A: Tensor, B: Tensor) -> tuple[int, int]:
    """The rows and columns of ``W``."""
    return A.shape[-2] * B.shape[-2], A.shape[-1] * B.shape[-1]


def orient_tall(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of ``W`` or of its adjoint, whichever has fewer columns."""
    rows, columns = get_dense_shape(A, B)
    return (A, B) if columns <= rows else (A.mH, B.mH)


def upcast_factors(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """The factors in double precision, which neither autocast nor TF32 touches."""
    dtype = torch.complex128 if A.is_complex() or B.is_complex() else torch.float64
    return A.to(dtype), B.to(dtype)


def balance_factors(A: Tensor, B: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Double-precision factors of ``W / scale``, and ``scale``, which is NaN where a factor is not finite.

    The two factors of a summand get one Frobenius norm, and these norms' squares sum to 1 (or all are 0).
    """
    A, B = upcast_factors(A, B)
    (A, norm_a, max_a), (B, norm_b, max_b) = _normalize_factors(A), _normalize_factors(B)
    max_products = max_a * max_b
    scale = (norm_a.detach() * norm_b.detach() * max_products).sum(-3, keepdim=True)
    # Zero for a summand with one zero factor: it is dropped whole, or its other factor would still count.
    weights = (max_products / scale).nan_to_num(0).sqrt()
    ratio = (norm_b / norm_a).sqrt()
    return A * (weights * ratio), B * (weights / ratio), scale.nan_to_num(torch.nan, torch.nan)[..., 0, 0, 0]


def _normalize_factors(factors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each factor divided by its largest modulus, so that squares stay in range; the quotient's norm; that modulus."""
    max_entry = factors.detach().abs().amax((-2, -1), keepdim=True)
    is_valid = (max_entry > 0) & (max_entry < torch.inf)
    quotient = factors.where(is_valid, 0) / max_entry.where(is_valid, 1)
    return quotient, torch.linalg.vector_norm(quotient, dim=(-2, -1), keepdim=True).clamp(min=0.5), max_entry


def bound_rounding_error(A: Tensor, B: Tensor) -> float:
    """A conservative bound on the relative float64 error of one product, Gram matrix or decomposition of the factors.

    It is relative to the operands' Frobenius norms, so after ``balance_factors`` it is an absolute error.
    """
    return 8 * EPS * (A.shape[-3] * sum(A.shape[-2:] + B.shape[-2:]) + 32)

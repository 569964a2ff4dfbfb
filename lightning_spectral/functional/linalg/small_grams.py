"""Functions of small Hermitian matrices in double precision, with fixed shapes and no read from the device."""

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.gram import upcast

_SHIFT = 1e-10
"""Added to a unit diagonal. It exceeds the float64 rounding of a Gram matrix, so the factorization exists."""
_SQUARING_COUNT = 10
_SIGN_GAINS = (1.6,) * 8 + (1.0,) * 6
"""Any gain under ``sqrt(3)`` preserves signs. These steps resolve eigenvalues of 1e-4 of the Frobenius norm."""
_FILTER_ROUND_COUNT, _FILTER_SQUARING_COUNT = 3, 4


def compute_gram(rows: Tensor) -> Tensor:
    rows = upcast(rows)
    return rows @ rows.mH


def create_identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def orthonormalize_rows(rows: Tensor) -> Tensor:
    """Gram-Schmidt by a Cholesky factor. The result has a norm of at most 1, and a dependent row shrinks towards 0."""
    double = upcast(rows)
    double = (double / torch.linalg.vector_norm(double, dim=-1, keepdim=True)).nan_to_num(0, 0, 0)
    gram = compute_gram(double)
    root = torch.linalg.cholesky_ex(gram + _SHIFT * create_identity(gram)).L
    return (torch.linalg.solve_triangular(root, create_identity(root), upper=False) @ double).to(rows.dtype)


def is_positive_definite(matrices: Tensor) -> Tensor:
    info: Tensor = torch.linalg.cholesky_ex(matrices).info
    return info == 0


def compute_top_projector(grams: Tensor) -> Tensor:
    """A power ``P`` of each ``G >= 0`` with trace 1, or 0. ``tr(P G)`` estimates the top eigenvalue from below."""
    power = _divide_by_trace(grams)
    for _ in range(_SQUARING_COUNT // 2):
        power = power @ power
        power = _divide_by_trace(power @ power)
    return power.nan_to_num(0, 0, 0)


def estimate_top_eigenvalues(grams: Tensor) -> Tensor:
    return (compute_top_projector(grams) * grams.conj()).real.sum((-2, -1))


def compute_positive_part(matrices: Tensor, *, decompose: bool) -> Tensor:
    """The finite ``matrices`` with their negative eigenvalues set to 0. ``decompose`` is exact, and synchronizes."""
    if decompose:
        values, vectors = torch.linalg.eigh(matrices)
        result: Tensor = (vectors * values.clamp(min=0).unsqueeze(-2)) @ vectors.mH
        return result
    flat = matrices.flatten(0, -3)
    sign = (flat / torch.linalg.matrix_norm(flat, keepdim=True)).nan_to_num(0)
    for gain in _SIGN_GAINS:
        sign = torch.baddbmm(sign, sign @ sign.mH, sign, beta=1.5 * gain, alpha=-0.5 * gain**3)
    return torch.baddbmm(flat, flat, sign, beta=0.5, alpha=0.5).view_as(matrices)


def find_top_subspace(grams: Tensor, count: int, *, decompose: bool) -> Tensor:
    """Rows near the top ``count`` eigenvectors of each finite ``G >= 0``, iterated from the first coordinates."""
    if decompose:
        vectors: Tensor = torch.linalg.eigh(grams).eigenvectors
        return vectors[..., -count:].flip(-1).mH
    # The shift limits the condition number of the power, so that no row is lost to rounding.
    shifts = grams.diagonal(0, -2, -1).real.amax(-1)[..., None, None]
    power = (grams / shifts).nan_to_num(0) + create_identity(grams)
    for _ in range(_FILTER_SQUARING_COUNT):
        power = power @ power
    rows = orthonormalize_rows(power[..., :count, :])
    for _ in range(_FILTER_ROUND_COUNT - 1):
        rows = orthonormalize_rows(rows @ power)
    return rows


def _divide_by_trace(matrices: Tensor) -> Tensor:
    return matrices / matrices.diagonal(0, -2, -1).real.sum(-1)[..., None, None]

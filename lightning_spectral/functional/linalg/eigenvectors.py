"""Refining approximate eigenvectors by matrix products, with no decomposition. docs/maths.md derives the steps.

Each ``basis (count, rank, size)`` has nearly orthonormal rows. So has each result, which is finite for any matrix.
"""

import torch
from torch import Tensor

_MAX_DOUBLE_ANGLE = 1.6
"""Just over ``pi / 2``, so that a single Jacobi rotation is never scaled down."""
_NEWTON_SCHULZ_STEPS = 3


def refine_complete_basis(basis: Tensor, matrices: Tensor, steps: int) -> Tensor:
    """Move the square ``basis`` towards the eigenvectors of the Hermitian ``matrices``, at a quadratic rate."""
    for _ in range(steps):
        basis = _apply_newton_schulz_step(_rotate_basis(basis, torch.bmm(torch.bmm(basis, matrices), basis.mH)))
    return basis


def refine_partial_basis(basis: Tensor, product: Tensor) -> Tensor:
    """Move ``basis`` towards top eigenvectors of ``G >= 0``, given a positive multiple of ``basis @ G``."""
    projected = torch.bmm(product, basis.mH)
    norms = torch.linalg.vector_norm(product, dim=2, keepdim=True)
    # The part of a power step that leaves the subspace.
    rows = torch.baddbmm(product, projected, basis, alpha=-1).div_(norms).nan_to_num_(0, 0, 0)
    rows.add_(_rotate_basis(basis, projected))
    # By Gershgorin's theorem, this scaling leaves a norm of at most 1, which the Newton-Schulz steps preserve.
    rows.mul_(torch.linalg.vector_norm(torch.bmm(rows, rows.mH), 1, dim=2, keepdim=True).rsqrt_())
    for _ in range(_NEWTON_SCHULZ_STEPS):
        rows = _apply_newton_schulz_step(rows)
    return rows


def _rotate_basis(basis: Tensor, projected: Tensor) -> Tensor:
    """Apply all Jacobi rotations of ``projected`` at once: ``(I + T + T^2 / 2) @ basis`` for their angles ``T``."""
    diagonal = projected.diagonal(0, 1, 2).real
    tangents = (projected + projected.mH).div_(diagonal.unsqueeze(2) - diagonal.unsqueeze(1)).nan_to_num_(0, 0, 0)
    double_angles = tangents.sgn() * tangents.abs().atan() if tangents.is_complex() else tangents.atan_()
    # Limiting the absolute row sums limits the norm of T, even where a cluster makes many angles large.
    sums = torch.linalg.vector_norm(double_angles, 1, dim=2, keepdim=True).clamp_min_(_MAX_DOUBLE_ANGLE)
    generator, scale = double_angles.div_(sums.maximum(sums.mT)), _MAX_DOUBLE_ANGLE / 2
    return torch.baddbmm(basis, generator, torch.baddbmm(basis, generator, basis, alpha=scale / 2), alpha=scale)


def _apply_newton_schulz_step(rows: Tensor) -> Tensor:
    return torch.baddbmm(rows, torch.bmm(rows, rows.mH), rows, beta=1.5, alpha=-0.5)

"""Subspace iteration and Rayleigh-Ritz projection. A *basis* is ``(..., rank, size)`` with orthonormal rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.functional.linalg.low_rank import matmul_row_blocked

type Matvec = Callable[[Tensor], Tensor]
"""Maps the row vectors ``x`` to a new tensor ``x @ M``."""

_PERTURBATION, _SHIFT = 1e-6, 1e-11


class LeftSVD(NamedTuple):
    """Descending singular values, and their left singular vectors as rows."""

    values: Tensor
    vectors: Tensor


class RitzTriplets(NamedTuple):
    """Descending singular value estimates, and their vectors as rows."""

    values: Tensor
    left: Tensor
    right: Tensor


def compute_row_norms(tensor: Tensor) -> Tensor:
    """Norms along the last axis in float64, where squares of float32 values neither overflow nor underflow."""
    return torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.promote_types(tensor.dtype, torch.float64))


def draw_random_rows(matrices: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """``count`` Gaussian rows that can multiply each of ``matrices`` from the left."""
    shape = (*matrices.shape[:-2], count, matrices.shape[-2])
    return torch.randn(shape, generator=generator, dtype=matrices.dtype, device="cpu").to(matrices.device)


def orthonormalize(rows: Tensor) -> Tensor:
    """A basis whose first ``j`` rows span the first ``j`` of ``rows``."""
    if math.prod(rows.shape[:-2]) > 1 and devices.is_launch_bound(rows.device):
        return _orthonormalize_by_cholesky(rows)
    return torch.linalg.qr(rows.mH).Q.mH


def _orthonormalize_by_cholesky(rows: Tensor) -> Tensor:
    """Cholesky QR, which is batched on CUDA, where ``qr`` loops over the matrices.

    A perturbation separates linearly dependent rows, and a shift makes the factorisation succeed for any rows. A row
    that is still dependent gets a norm below 1, so estimates stay below the singular values.
    """
    basis = upcast(rows) / compute_row_norms(rows).clamp_min(1e-300).unsqueeze(-1)
    basis.diagonal(dim1=-2, dim2=-1).add_(_PERTURBATION)
    for _ in range(2):
        gram = basis @ basis.mH
        gram.diagonal(dim1=-2, dim2=-1).add_(_SHIFT)
        basis = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, basis, upper=False)
    return basis.to(rows.dtype)


def iterate_subspace(matrices: Tensor, basis: Tensor, steps: int) -> Tensor:
    """Move ``basis`` towards the top left singular vectors of ``matrices``, by ``steps`` products with ``M @ M.mH``."""
    for _ in range(steps):
        right = matmul_row_blocked(basis, matrices)
        # Normalizing between the two products keeps the squared singular values from overflowing.
        right = right / compute_row_norms(right).clamp_min(1e-37).unsqueeze(-1).to(right.dtype)
        basis = orthonormalize(matmul_row_blocked(right, matrices.mH))
    return basis


def compute_ritz_triplets(matrices: Tensor, basis: Tensor, floor: Tensor) -> RitzTriplets:
    """The SVD of ``matrices`` projected on the left ``basis``, from one pass over ``matrices``.

    ``floor`` is a negligible shift that keeps the right vectors independent when a matrix has low rank.
    """
    image = matmul_row_blocked(basis, matrices)
    image.diagonal(dim1=-2, dim2=-1).add_(floor)
    double_image = upcast(image)
    values, rotation = decompose_gram(double_image @ double_image.mH)
    right = (rotation / torch.maximum(values, floor / 16).unsqueeze(-1)).to(image.dtype) @ image
    return RitzTriplets(values, rotation.to(basis.dtype) @ basis, right)


def compute_left_svd(matrices: Tensor) -> LeftSVD:
    """The full decomposition of wide ``matrices``, from their Gram matrices: only the large values are accurate."""
    scale = matrices.abs().amax((-2, -1), keepdim=True).clamp_min(torch.finfo(matrices.dtype).tiny)
    scaled = matrices / scale
    gram = scaled @ scaled.mH
    # CUDA's eigensolver is faster in double precision.
    values, vectors = decompose_gram(upcast(gram) if devices.is_launch_bound(gram.device) else gram)
    return LeftSVD(values.double() * scale[..., 0], vectors.to(gram.dtype))


def decompose_gram(gram: Tensor) -> LeftSVD:
    """The decomposition of ``M``, from ``gram = M @ M.mH``."""
    if gram.shape[-1] == 1:
        return LeftSVD(gram.real[..., 0].sqrt(), torch.ones_like(gram))
    squares, vectors = torch.linalg.eigh(-gram)
    return LeftSVD((-squares).clamp_min(0).sqrt(), vectors.mH)

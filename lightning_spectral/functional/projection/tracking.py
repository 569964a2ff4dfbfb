"""Subspace iteration with matrix products alone. A *basis* is ``(count, rank, rows)`` with orthonormal rows."""

import functools
import math

import torch
from torch import Tensor

from lightning_spectral.functional.projection.contraction import (
    Contraction,
    compute_frobenius_norms,
    symmetrize_blocks,
)

_SHIFT = 0.05
"""Added to the squared singular values, so that a basis outlasts a matrix that is zero or not finite."""
_MIN_NORMALIZED_GAIN = 0.15
"""A direction whose shifted, squared singular value is under this may get a short row, and be clipped less."""
_ROUNDING_MARGIN = 1.01
_PROBE_COUNT = 4


def update_basis(basis: Tensor, matrices: Tensor, contraction: Contraction) -> Tensor:
    """One power step towards the top left singular vectors of ``matrices``, whose norms are near 1 or under it."""
    image = contraction.multiply(torch.bmm(basis, matrices), matrices).nan_to_num_(0, 0, 0)
    return orthonormalize_rows_(image.add_(basis, alpha=_SHIFT))


def compute_sketches(matrices: Tensor, contraction: Contraction) -> Tensor:
    """A few fixed random combinations of the columns, as rows ``(count, _PROBE_COUNT, rows)``."""
    signs = _get_signs(matrices.shape[2], matrices.dtype, matrices.device)
    return contraction.multiply(signs.expand(len(matrices), -1, -1), matrices).nan_to_num_(0, 0, 0)


def insert_probes_(basis: Tensor, probes: Tensor, contraction: Contraction) -> None:
    """Replace the last rows of ``basis`` by the parts of ``probes`` that its other rows do not span.

    An update can lift a direction that is nearly orthogonal to the basis past the target, long before power steps find
    it. The change in the sketches points along that direction.
    """
    last_rows = _split_parts(basis, contraction)[:, :, -probes.shape[1] // (1 + contraction.is_complex) :].zero_()
    probes = _split_parts(torch.baddbmm(probes, torch.bmm(probes, basis.mT), basis, alpha=-1), contraction)
    torch.div(probes, torch.linalg.vector_norm(probes, dim=3, keepdim=True), out=last_rows).nan_to_num_(0, 0, 0)


def sort_rows(basis: Tensor, image: Tensor, contraction: Contraction) -> Tensor:
    """``basis`` in descending order of the norms of the rows of ``image``, so that probes replace the least useful."""
    parts, squares = _split_parts(basis, contraction), contraction.compute_squared_row_norms(image)
    order = _split_parts(squares, contraction).sum(1, keepdim=True).argsort(dim=2, descending=True, stable=True)
    return parts.gather(2, order.expand_as(parts)).flatten(1, 2)


def create_random_basis(rank: int, matrices: Tensor, contraction: Contraction) -> Tensor:
    """The same basis for each of ``matrices``, in every process and at every call."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(1, rank, matrices.shape[1], generator=generator, dtype=torch.float32, device="cpu")
    rows = symmetrize_blocks(rows) if contraction.is_complex else rows
    return orthonormalize_rows_(rows).to(matrices).expand(len(matrices), -1, -1)


def orthonormalize_rows_(rows: Tensor) -> Tensor:
    """The polar factor, by the scaled Newton-Schulz iteration of Chen and Chow (2014). It overwrites ``rows``.

    Each step applies the cubic that maps singular values in ``[lower, 1]`` to the narrowest interval under 1.
    """
    rows.div_(compute_frobenius_norms(rows))
    lower = _MIN_NORMALIZED_GAIN / math.sqrt(rows.shape[1])
    while lower < 0.999:
        # Far from convergence, a value that rounding lifts above 1 would be mapped to 0.
        scale = math.sqrt(3 / (1 + lower + lower**2)) / (_ROUNDING_MARGIN if lower < 0.5 else 1)
        rows = torch.baddbmm(rows, torch.bmm(rows, rows.mT), rows, beta=1.5 * scale, alpha=-0.5 * scale**3)
        lower = 1.5 * scale * lower - 0.5 * (scale * lower) ** 3
    return rows


def _split_parts(rows: Tensor, contraction: Contraction) -> Tensor:
    """A view ``(count, parts, rows, columns)``. A complex row is one row in each of two parts."""
    return rows.unflatten(1, (1 + contraction.is_complex, -1))


@functools.cache
def _get_signs(column_count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The cache is unbounded, because a CUDA graph may hold the address of any entry."""
    bits = torch.randint(2, (_PROBE_COUNT, column_count), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * bits - 1).to(device, dtype)

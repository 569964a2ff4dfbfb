"""Products of a few vectors with adapted layers. A base matrix is read where it is stored, in its own dtype."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.constants import get_random_vectors
from lightning_spectral.functional.linalg.small_grams import compute_gram, estimate_top_eigenvalues, orthonormalize_rows
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.adapted.terms import MAGNITUDE, Update, join_low_rank
from lightning_spectral.operators.base import Factors, MatrixIndices

FULL_RANK_BLOCK_SIZE = 16
"""The number of directions that stand for an update whose rank is not limited."""
_POWER_ITERATIONS = 4
"""For the norm of a change of LoKr or DoRA."""


class AdaptedProducts:
    """Valid for one step. Vectors are the rows of tensors ``(layers, frequencies, groups, count, size)``.

    A layer's matrices are ``frozen + trained``, where ``Adapted.scale_`` multiplies the second part. A product with
    ``adjoint=False`` maps inputs ``X`` to ``X M^H``, and one with ``adjoint=True`` maps outputs ``Y`` to ``Y M``.

    Args:
        frequencies: The indices ``(1, count)`` of the frequencies of a convolution to multiply at. The default is all.

    Attributes:
        rank: The maximum rank of the update, with ``FULL_RANK_BLOCK_SIZE`` for each LoKr or DoRA adapter.
    """

    def __init__(self, operator: Adapted, factors: Factors, frequencies: MatrixIndices = slice(None)) -> None:
        self._frequencies = frequencies
        self.operator, self._dtype, self._device = operator, factors[0].dtype, factors[0].device
        self.layout, self._bases = operator.get_layout(factors), operator.get_bases(self._device)
        self.rank = FULL_RANK_BLOCK_SIZE * operator.has_magnitudes + sum(
            x.factors["A"].shape[1] if x.is_low_rank else FULL_RANK_BLOCK_SIZE for x in operator.get_updates(factors)
        )

    def create_vectors(self, count: int | None, size: int) -> Tensor:
        """Fixed Gaussian vectors for each matrix; for a ``count`` of None, the coordinate vectors."""
        dtype = self._dtype if self.layout.matrix_count == 1 else self._dtype.to_complex()
        if count is None:
            vectors = torch.eye(size, dtype=dtype, device=self._device)
        else:
            vectors = get_random_vectors(count, size, dtype, self._device)
        frequency_count = (
            self._frequencies.numel() if isinstance(self._frequencies, Tensor) else self.layout.matrix_count
        )
        return vectors.expand(len(self._bases), frequency_count, self.layout.groups, -1, -1)

    def multiply_base(self, vectors: Tensor, adjoint: bool = False) -> Tensor:
        return _multiply_each(vectors, [x if adjoint else x.mH for x in self._base_matrices])

    def multiply_updates(
        self, factors: Factors, vectors: Tensor, adjoint: bool = False, indices: Iterable[int] | None = None
    ) -> Tensor:
        """The product with the sum of the terms at ``indices``, by default of all."""
        updates, products = self.operator.get_updates(factors), []
        for index in range(len(updates)) if indices is None else indices:
            chain = self._compute_chain(updates[index])
            chain = chain[::-1] if adjoint else [matrices.mH for matrices in chain]
            products.append(functools.reduce(torch.matmul, chain, vectors))
        return functools.reduce(torch.add, products)

    def multiply(self, factors: Factors, vectors: Tensor, adjoint: bool = False) -> Tensor:
        if not adjoint:
            return self.compute_images(factors, vectors, self.multiply_base(vectors))
        if self.operator.has_magnitudes:
            vectors = vectors * self._compute_gains(factors)
        return self.multiply_base(vectors, True) + self.multiply_updates(factors, vectors, True)

    def compute_images(self, factors: Factors, vectors: Tensor, base_images: Tensor) -> Tensor:
        """``multiply``, given ``multiply_base(vectors)``."""
        images = base_images + self.multiply_updates(factors, vectors)
        return images * self._compute_gains(factors) if self.operator.has_magnitudes else images

    def compute_frozen_images(self, factors: Factors, vectors: Tensor, base_images: Tensor) -> Tensor:
        """``compute_images`` after ``Adapted.scale_`` by 0."""
        if self.operator.has_magnitudes:
            return torch.zeros_like(base_images)
        indices = [index for index in range(len(self.operator.terms)) if index not in self.operator.scaled_factors]
        return base_images + self.multiply_updates(factors, vectors, indices=indices) if indices else base_images

    def estimate_change_norms(self, before: Factors, after: Factors) -> Tensor:
        """The norm of each layer's change: ``(layers, frequencies)``. Only DoRA's depends on the base."""
        compute_images = self._reduce_low_rank_change if self.operator.is_low_rank else self._compute_change_images
        return estimate_top_eigenvalues(compute_gram(compute_images(before, after))).amax(2).sqrt()

    def _reduce_low_rank_change(self, before: Factors, after: Factors) -> Tensor:
        """The change's matrices in an orthonormal basis of their range, which is the same at every frequency."""
        (old_left, old_right), (B, A) = (
            join_low_rank(self.operator.get_updates(factors)) for factors in (before, after)
        )
        left, right = torch.cat([B - old_left, old_left], 2), torch.cat([A, A - old_right], 1)
        return self._compute_matrices((orthonormalize_rows(left.mT) @ left @ right.flatten(2)).view(right.shape))

    def _compute_change_images(self, before: Factors, after: Factors) -> Tensor:
        multiply = self.multiply if self.operator.has_magnitudes else self.multiply_updates
        images = self.create_vectors(2 * self.rank, self.layout.rows)
        for _ in range(_POWER_ITERATIONS):
            vectors = orthonormalize_rows(multiply(after, images, True) - multiply(before, images, True))
            images = multiply(after, vectors) - multiply(before, vectors)
        return images

    @functools.cached_property
    def _base_matrices(self) -> list[Tensor]:
        if len(self.operator.shape) == 2:
            return self._bases
        return [self._compute_matrices(base[None].to(self._dtype))[0] for base in self._bases]

    @functools.cached_property
    def _squared_base_norms(self) -> Tensor:
        dtype = torch.promote_types(self._bases[0].dtype, self._dtype)
        norms = [torch.linalg.vector_norm(base.flatten(1), dim=1, dtype=dtype) for base in self._bases]
        return torch.stack(norms).to(self._dtype).square()

    def _compute_matrices(self, weights: Tensor) -> Tensor:
        return self.operator.inner.compute_matrices((weights,), self._frequencies)

    def _compute_chain(self, update: Update) -> list[Tensor]:
        """The matrices whose product is the update, in the order in which an input meets them."""
        if not update.is_low_rank:
            return [self._compute_matrices(update.materialize(self.operator.shape))]
        B, A = update.get_low_rank_pair()
        first = self._compute_matrices(A)
        return [first, B[:, None, None].to(first.dtype)]

    def _compute_gains(self, factors: Factors) -> Tensor:
        """DoRA's magnitudes over the row norms of ``W + B A``, from ``W A^T``."""
        (update,) = self.operator.get_updates(factors)
        B, A = update.get_low_rank_pair()
        A = A.flatten(2)
        cross = _multiply_each(A, [base.flatten(1).mT for base in self._bases]).mT
        squared_norms = self._squared_base_norms + (B * (2 * cross + B @ (A @ A.mT))).sum(2)
        return (update.factors[MAGNITUDE].flatten(1) * squared_norms.rsqrt())[:, None, None, None]


def _multiply_each(vectors: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """One product for each layer, since stacking ``matrices`` would copy them."""
    operands = vectors.to(matrices[0].dtype)
    products = [rows.to(matrix.dtype) @ matrix for rows, matrix in zip(operands, matrices, strict=True)]
    return torch.stack(products).to(vectors.dtype)

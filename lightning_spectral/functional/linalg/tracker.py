"""Following the top left singular vectors of matrices that change a little between calls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.eigenvectors import refine_complete_basis, refine_partial_basis
from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.functional.linalg.subspace import decompose_gram, draw_random_rows, iterate_subspace

Bases = dict[int, Tensor]
"""The basis of each stack of matrices, by the key that ``SubspaceTracker.project`` was given."""

_OVERSAMPLING = 8
_INITIAL_ITERATIONS = 20
_JACOBI_STEPS = {torch.float32: 4, torch.float64: 8}
"""Enough to follow a complete basis through one optimizer step, to about the precision of the weights."""


class SubspaceImage(NamedTuple):
    """``image = basis @ to_wide(matrices)``, differentiable in the matrices. Its row norms estimate singular values."""

    basis: Tensor
    image: Tensor


@dataclass(frozen=True)
class SubspaceTracker:
    """Updates ``bases`` in place. ``create_generator`` is called only to start a basis.

    On a launch-bound device, only that start decomposes a matrix or reads the device.
    """

    bases: Bases
    create_generator: Callable[[], torch.Generator]

    def project(self, matrices: Tensor, count: int, key: int) -> SubspaceImage:
        """Project on at least the top ``count`` singular vectors, or on all if that is as cheap. Rows are unordered."""
        wide, rank = to_wide(matrices), count + _OVERSAMPLING
        if wide.shape[-2] <= 2 * rank:
            return self._project_on_complete_basis(wide, key)
        detached, shape = wide.detach(), (*wide.shape[:-2], rank, wide.shape[-2])
        if not self._has_basis(key, shape):
            start = draw_random_rows(detached, rank, self.create_generator())
            self._store_basis(
                key, _iterate_with_ritz_vectors(detached.nan_to_num(0, 0, 0), start, _INITIAL_ITERATIONS).basis
            )
        if devices.is_launch_bound(wide.device):
            basis = _refine_subspace(detached, self.bases[key])
            result = SubspaceImage(basis, basis @ wide)
        else:
            result = _iterate_with_ritz_vectors(wide, self.bases[key].nan_to_num(0), 1)
        self.bases[key].copy_(result.basis)
        return result

    def _project_on_complete_basis(self, wide: Tensor, key: int) -> SubspaceImage:
        double = upcast(wide)
        gram = _compute_gram(double)
        if devices.is_launch_bound(wide.device):
            if not self._has_basis(key, gram.shape):
                self._store_basis(key, _compute_eigenvectors(gram))
            steps = _JACOBI_STEPS[wide.dtype.to_real()]
            basis = refine_complete_basis(self.bases[key].flatten(0, -3), gram.flatten(0, -3), steps).view_as(gram)
            self.bases[key].copy_(basis)
        else:
            basis = _compute_eigenvectors(gram)
        return SubspaceImage(basis, basis @ double)

    def _has_basis(self, key: int, shape: tuple[int, ...]) -> bool:
        return key in self.bases and self.bases[key].shape == shape

    def _store_basis(self, key: int, basis: Tensor) -> None:
        with torch.inference_mode(False):
            self.bases[key] = basis.clone(memory_format=torch.contiguous_format)


def to_wide(matrices: Tensor) -> Tensor:
    return matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT


def _compute_gram(matrices: Tensor) -> Tensor:
    return matrices.detach() @ matrices.detach().mH


def _compute_eigenvectors(gram: Tensor) -> Tensor:
    return decompose_gram(gram.nan_to_num(0, 0, 0)).vectors


def _iterate_with_ritz_vectors(wide: Tensor, basis: Tensor, steps: int) -> SubspaceImage:
    basis = iterate_subspace(wide.detach(), basis, steps)
    image = basis @ wide
    rotation = _compute_eigenvectors(_compute_gram(upcast(image))).to(basis.dtype)
    return SubspaceImage(rotation @ basis, rotation @ image)


def _refine_subspace(wide: Tensor, basis: Tensor) -> Tensor:
    image = basis @ wide
    # Normalizing between the two products keeps the squared singular values from overflowing.
    image.div_(torch.linalg.vector_norm(image, torch.inf, dim=(-2, -1), keepdim=True))
    product = (image @ wide.mH).flatten(0, -3)
    return refine_partial_basis(basis.flatten(0, -3), product).view_as(basis)

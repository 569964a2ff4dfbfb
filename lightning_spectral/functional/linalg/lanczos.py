"""The Lanczos iteration, which estimates the largest eigenvalues of a Hermitian matrix from below."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.subspace import Matvec, orthonormalize

_MAX_BASIS_ENTRIES = 2**26
_MAX_BLOCKS = 24
_MAX_STEPS = 200


class RitzPairs(NamedTuple):
    """Descending ``values (count, block_size)``, their ``vectors`` as rows, and each residual in the next block."""

    values: Tensor
    vectors: Tensor
    residuals: Tensor


class Lanczos:
    """Block Lanczos from the orthonormal rows ``start (count, block_size, size)``, for up to ``max_blocks`` steps.

    A single row must be real, and uses the three-term recurrence: lost orthogonality only duplicates converged Ritz
    values. A larger block is orthogonalized against the whole basis, so it finds an eigenvalue as often as it occurs.
    """

    def __init__(self, matvec: Matvec, start: Tensor, max_blocks: int) -> None:
        self._matvec = matvec
        self._basis = start.new_empty(max_blocks + 1, *start.shape)
        self._blocks = self._basis.unbind()
        self._blocks[0].copy_(start)
        self._diagonal: list[Tensor] = []
        self._superdiagonal: list[Tensor] = []

    def step(self) -> None:
        """Add one block to the Krylov basis, and restart first if the basis is full."""
        if len(self._diagonal) == len(self._blocks) - 1:
            self._restart()
        index = len(self._diagonal)
        block = self._blocks[index]
        image = self._matvec(block)
        if block.shape[1] == 1:
            if index:
                image.addcmul_(self._superdiagonal[-1], self._blocks[index - 1], value=-1)
            self._diagonal.append((image * block).sum(2, keepdim=True))
            image.addcmul_(self._diagonal[-1], block, value=-1)
            self._superdiagonal.append(torch.linalg.vector_norm(image, dim=2, keepdim=True).clamp_(min=1e-15))
            torch.div(image, self._superdiagonal[-1], out=self._blocks[index + 1])
        else:
            self._diagonal.append(image @ block.mH)
            self._superdiagonal.append(image @ self._blocks[index + 1].copy_(self._orthonormalize(image)).mH)

    def compute_ritz_values(self) -> Tensor:
        """All Ritz values, descending."""
        return torch.linalg.eigvalsh(self._materialize_projection(), "U").flip(1)

    def compute_ritz_pairs(self) -> RitzPairs:
        """The ``block_size`` largest Ritz pairs."""
        block_size = self._basis.shape[2]
        values, vectors = torch.linalg.eigh(self._materialize_projection(), "U")
        coefficients = vectors[:, :, -block_size:].flip(2).mH
        residuals = coefficients[:, :, -block_size:] @ self._superdiagonal[-1]
        return RitzPairs(values[:, -block_size:].flip(1), coefficients @ self._get_rows(), residuals)

    def _get_rows(self) -> Tensor:
        return self._basis[: len(self._diagonal)].transpose(0, 1).flatten(1, 2)

    def _materialize_projection(self) -> Tensor:
        """The upper triangle of the block tridiagonal matrix that represents ``matvec`` in the basis."""
        blocks = torch.stack(self._superdiagonal, -1)[..., :-1].diag_embed(1)
        blocks.diagonal(0, 3, 4).copy_(torch.stack(self._diagonal, -1))
        return blocks.permute(0, 3, 1, 4, 2).flatten(3).flatten(1, 2)

    def _orthonormalize(self, image: Tensor) -> Tensor:
        # Noise at the level of rounding lets QR find new directions after the Krylov space is exhausted.
        noise_scale = 16 * torch.finfo(image.dtype).eps * torch.stack(self._diagonal).abs().max()
        block, rows = image + noise_scale * self._blocks[0].roll(len(self._diagonal), 2), self._get_rows()
        for _ in range(2):
            block = orthonormalize(block - (block @ rows.mH) @ rows)
        return block

    def _restart(self) -> None:
        """Replace the basis by its top Ritz vectors (thick restart; Wu and Simon, 2000)."""
        values, vectors, residuals = self.compute_ritz_pairs()
        self._blocks[0].copy_(vectors)
        self._blocks[1].copy_(self._blocks[-1])
        self._diagonal, self._superdiagonal = [values.diag_embed().to(vectors.dtype)], [residuals]


def find_top_eigenvectors(matvec: Matvec, size: int, k: int, like: Tensor, tolerance: float) -> Tensor:
    """Orthonormal rows ``(k, size)`` that approach the top left eigenvectors of a positive semidefinite matrix.

    ``like`` gives the dtype and device. The iteration stops when none of the ``k`` Ritz values increases in one step by
    more than ``tolerance`` times itself.
    """
    block_size = max(k, 8)
    if size <= 8 * block_size:
        matrix = matvec(torch.eye(size, dtype=like.dtype, device=like.device))
        return torch.linalg.eigh(matrix.T).eigenvectors[:, -k:].flip(1).T
    start = torch.randn(block_size, size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    max_blocks = max(4, min(_MAX_BLOCKS, _MAX_BASIS_ENTRIES // start.numel(), size // (2 * block_size)))
    lanczos = Lanczos(lambda rows: matvec(rows[0])[None], orthonormalize(start.to(like))[None], max_blocks)
    previous = like.new_zeros(k).real
    for _ in range(_MAX_STEPS):
        lanczos.step()
        values = lanczos.compute_ritz_values()[0, :k]
        if (values * (1 - tolerance) - previous).max() <= 16 * torch.finfo(like.dtype).eps * values[0]:
            break
        previous = values
    return lanczos.compute_ritz_pairs().vectors[0, :k]

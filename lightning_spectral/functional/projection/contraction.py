"""Sums over the columns of a batch of matrices, which may be complex or divided among processes.

Tensor cores have no complex product, so a complex matrix ``A + iB`` is stored as the real ``[A; B]``. One that
multiplies it from the left is stored as ``[[A, -B], [B, A]]``, which has each of its singular values twice. Only
a sum over the columns differs from real arithmetic then, and only such a sum needs the other processes' columns.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Contraction:
    """How the columns of matrices ``(count, rows, columns)`` are summed over.

    Attributes:
        is_complex: Whether the upper half of the rows holds the real parts, and the lower half the imaginary parts.
        reduce: Returns the sum of a tensor over the processes that hold the other columns.
    """

    is_complex: bool = False
    reduce: Callable[[Tensor], Tensor] | None = None

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """``left @ right.mH``, in the form that multiplies from the left."""
        product = torch.bmm(left, right.mT)
        product = self.reduce(product) if self.reduce else product
        return symmetrize_blocks(product) if self.is_complex else product

    def compute_norms(self, matrices: Tensor) -> Tensor:
        """``compute_frobenius_norms`` of the whole matrices."""
        norms = compute_frobenius_norms(matrices)
        return self.reduce(norms.square()).sqrt() if self.reduce else norms

    def compute_squared_row_norms(self, matrices: Tensor) -> Tensor:
        """``(count, rows, 1)``, in float32 or wider."""
        dtype = torch.promote_types(matrices.dtype, torch.float32)
        squares = torch.linalg.vector_norm(matrices, dim=2, keepdim=True, dtype=dtype).square_()
        return self.reduce(squares) if self.reduce else squares


def compute_frobenius_norms(matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """``(count, 1, 1)``, in float32 or wider."""
    dtype = torch.promote_types(matrices.dtype, torch.float32)
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=dtype, out=out)


def symmetrize_blocks(matrices: Tensor) -> Tensor:
    """Map each ``[[P, Q], [R, S]]`` to ``[[P + S, Q - R], [R - Q, P + S]]``."""
    blocks = matrices.unflatten(2, (2, -1)).unflatten(1, (2, -1))
    signs = _get_block_signs(matrices.dtype, matrices.device)
    return blocks.addcmul(blocks.flip(1, 3), signs).reshape(matrices.shape)


@functools.cache
def _get_block_signs(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([[1, -1], [-1, 1]], dtype=dtype, device=device).view(2, 1, 2, 1)

"""Products of a few rows with a large matrix.

On a CPU, BLAS runs one such product on a single thread. A batch over blocks of the matrix's rows uses all threads.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import devices

_MAX_BLOCKS = 16
_MIN_BLOCKED_ENTRIES = 1 << 17


def matmul_row_blocked(rows: Tensor, matrices: Tensor) -> Tensor:
    """``rows @ matrices``, for operands with the same leading axes."""
    shape = (*rows.shape[:-1], matrices.shape[-1])
    if (blocks := _view_as_row_blocks(matrices)) is not None:
        parts = rows.reshape(-1, *blocks.shape[:2]).transpose(0, 1)
        return torch.bmm(parts, blocks).sum(0).view(shape)
    if (blocks := _view_as_row_blocks(matrices.mT)) is not None:
        return torch.bmm(rows.flatten(0, -2).expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).reshape(shape)
    return rows @ matrices


@dataclass(frozen=True)
class LowRankProduct:
    """The stack of matrices ``left.mH @ right``, stored as its factors ``(count, rank, size)``."""

    left: Tensor
    right: Tensor

    def transposed(self) -> LowRankProduct:
        return LowRankProduct(self.right.conj(), self.left.conj())

    def split(self, counts: list[int]) -> list[LowRankProduct]:
        return list(map(LowRankProduct, self.left.split(counts), self.right.split(counts), strict=True))

    def materialize(self) -> Tensor:
        if devices.is_launch_bound(self.left.device):
            return torch.bmm(self.left.mH, self.right)
        matrices = self.left.new_zeros(len(self.left), self.left.shape[2], self.right.shape[2])
        self.add_to(matrices, 1)
        return matrices

    def add_to(self, matrices: Tensor, scale: float) -> None:
        left, right = self.left.mH, self.right
        if (blocks := _view_as_row_blocks(matrices)) is not None:
            matrices, left, right = blocks, left.reshape(*blocks.shape[:2], -1), right.expand(len(blocks), -1, -1)
        matrices.baddbmm_(left, right, alpha=scale)


def _view_as_row_blocks(matrices: Tensor) -> Tensor | None:
    rows, columns = matrices.shape[-2:]
    if matrices.numel() == rows * columns >= _MIN_BLOCKED_ENTRIES and matrices.is_cpu and matrices.is_contiguous():
        # Each further block adds a partial sum, so their number is the next power of two from the thread count.
        block_count = math.gcd(rows, min(_MAX_BLOCKS, 1 << (torch.get_num_threads() - 1).bit_length()))
        return matrices.view(block_count, -1, columns) if block_count > 1 else None
    return None

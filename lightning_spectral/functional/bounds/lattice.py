"""Nested grids of frequencies, and the amount by which a symbol's norm can exceed its samples on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


def compute_deficit(extent: Sequence[int], widths: Sequence[float]) -> float:
    """A ``D`` with ``max_corner ||S|| >= (1 - D) sup ||S||`` in the cell that contains the supremum.

    The symbol ``S`` has ``extent`` taps, and the cell has ``widths``, in turns. It follows from Bernstein's inequality.
    """
    return sum((math.pi * (k - 1) * width) ** 2 for k, width in zip(extent, widths, strict=True)) / 8


def count_min_points(extent: Sequence[int], max_deficit: float) -> list[int]:
    """Frequencies per axis for a deficit of at most ``max_deficit``."""
    density = math.pi * math.sqrt(sum(k > 1 for k in extent) / (8 * max_deficit))
    return [max(1, math.ceil(density * (k - 1))) for k in extent]


def count_even_points(extent: Sequence[int], max_deficit: float) -> tuple[int, ...]:
    """``count_min_points``, rounded up so that the grid contains the Nyquist frequency."""
    return tuple(n + n % 2 if n > 1 else 1 for n in count_min_points(extent, max_deficit))


@dataclass(frozen=True)
class Lattice:
    """Every ``stride``-th of ``points`` equally spaced frequencies per axis, counted both ways from zero.

    With ``mirrored``, ``w`` and ``-w`` count as one frequency.
    """

    points: tuple[int, ...]
    stride: int
    mirrored: bool
    device: torch.device

    @cached_property
    def nodes(self) -> list[Tensor]:
        """For each axis, ascending indices up to ``points // 2`` either way. The outer cells may be narrower."""
        limits = [(n // 2, math.ceil(n // 2 / self.stride)) for n in self.points]
        return [(torch.arange(-r, r + 1, device=self.device) * self.stride).clamp(-half, half) for half, r in limits]

    @cached_property
    def frequencies(self) -> tuple[Tensor, Tensor]:
        """The distinct frequencies, ``(count, axes)`` in turns, and each node's index into them."""
        keys = opposite = torch.zeros((), dtype=torch.long, device=self.device)
        for n, nodes in zip(self.points, self.nodes, strict=True):
            keys, opposite = keys[..., None] * n + nodes % n, opposite[..., None] * n + -nodes % n
        keys, node_index = (keys.minimum(opposite) if self.mirrored else keys).unique(return_inverse=True)
        turns = []
        for n in reversed(self.points):
            turns.append((keys % n).double() / n)
            keys = keys // n
        return torch.stack(turns[::-1], 1), node_index

    def refine_mask(self, coarse: Lattice, marked: Tensor) -> Tensor:
        """Each kernel's mask of the ``frequencies`` in the cells of ``coarse`` that have a ``marked`` corner."""
        mask = marked[:, coarse.frequencies[1]]
        for axis, (fine_nodes, coarse_nodes) in enumerate(zip(self.nodes, coarse.nodes, strict=True), 1):
            cell_count = len(coarse_nodes) - 1
            if cell_count:
                mask = mask.narrow(axis, 0, cell_count) | mask.narrow(axis, 1, cell_count)
                left, right = (
                    torch.searchsorted(coarse_nodes, fine_nodes, side=side) - 1 for side in ("left", "right")
                )
                left, right = left.clamp(0, cell_count - 1), right.clamp(0, cell_count - 1)
                mask = mask.index_select(axis, left) | mask.index_select(axis, right)
        turns, node_index = self.frequencies
        kernel_index, node = mask.flatten(1).nonzero().unbind(1)
        refined = marked.new_zeros(len(marked), len(turns))
        refined[kernel_index, node_index.flatten()[node]] = True
        return refined

"""What one adapter adds to a weight, from its stacked factors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.subspace import compute_row_norms

LOKR_FACTORS = ("w1", "w1_a", "w1_b", "w2", "w2_a", "w2_b", "t2")
MAGNITUDE = "magnitude"
"""The name of DoRA's factor that sets the norm of each output's weights."""


class Term(NamedTuple):
    """One adapter: ``scaling * B A`` for LoRA and DoRA, or ``scaling * w1 (x) w2`` for LoKr.

    Attributes:
        names: Its factors, in the order of preference for scaling it. LoKr's are named as in peft, without the prefix.
    """

    scaling: float
    names: tuple[str, ...]


class Update(NamedTuple):
    """A ``Term`` with its factors, each of which has a leading axis over layers."""

    scaling: float
    factors: Mapping[str, Tensor]

    @property
    def is_low_rank(self) -> bool:
        return "A" in self.factors

    def get_low_rank_pair(self) -> tuple[Tensor, Tensor]:
        """The scaled ``B (layers, outputs, rank)``, and ``A (layers, rank, inputs, *kernel size)``."""
        return self.scaling * self.factors["B"].flatten(2), self.factors["A"]

    def get_kronecker_pair(self) -> tuple[Tensor, Tensor]:
        """The scaled ``w1``, and ``w2``."""
        factors = self.factors
        first = factors["w1"] if "w1" in factors else factors["w1_a"] @ factors["w1_b"]
        if "t2" in factors:
            second = torch.einsum("nijkl,nip,njr->nprkl", factors["t2"], factors["w2_a"], factors["w2_b"])
        else:
            second = factors["w2"] if "w2" in factors else factors["w2_a"] @ factors["w2_b"]
        return self.scaling * first, second

    def materialize(self, shape: Sequence[int]) -> Tensor:
        """``(layers, *shape)``, where ``shape`` is that of the base weight with its outputs first."""
        if self.is_low_rank:
            B, A = self.get_low_rank_pair()
            return (B @ A.flatten(2)).view(-1, *shape)
        first, second = self.get_kronecker_pair()
        # peft aligns w1 with the channels of a 2-D kernel, and with the last two axes of any other w2.
        first = first[..., None, None] if second.ndim == 5 else first
        products: Tensor = torch.vmap(torch.kron)(first, second.contiguous())
        return products.reshape(-1, *shape)

    def bound_frobenius_norm(self) -> Tensor:
        """A bound that still holds if each entry of each factor is replaced by its absolute value: ``(layers,)``."""
        norms = [compute_row_norms(x.flatten(1)) for name, x in self.factors.items() if name != MAGNITUDE]
        return abs(self.scaling) * torch.stack(norms).prod(0)


def join_low_rank(updates: Sequence[Update]) -> tuple[Tensor, Tensor]:
    """``get_low_rank_pair`` for the sum of ``updates``."""
    lefts, rights = zip(*(update.get_low_rank_pair() for update in updates), strict=True)
    return torch.cat(lefts, 2), torch.cat(rights, 1)

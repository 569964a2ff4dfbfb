"""The state of the clip between steps. Checkpoints store these field names."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_spectral.control.subspace_clip.selection import Array

_create_empty = functools.partial(torch.empty, 0, device="cpu")


@dataclass
class Subspace:
    """The tracked directions. Each tensor starts with the axes ``(layers, matrices, groups)``, or is empty.

    Attributes:
        bases: Orthonormal rows on each matrix's long side.
        sketches: A few sums of columns, whose change reveals a direction that has started to grow.
    """

    bases: Tensor = field(default_factory=_create_empty)
    sketches: Tensor = field(default_factory=_create_empty)

    @property
    def rank(self) -> int:
        """The number of rows in each basis; 0 if the subspace is empty."""
        return self.bases.shape[-2] if self.bases.ndim > 1 else 0


@dataclass
class ClipState:
    """The first three tensors are ``(layers, matrices)``, or empty before the first clip.

    Each group of a convolution counts as a layer, if ``split_groups`` separates them.

    Attributes:
        max_singular_values: The last estimate of each matrix's norm.
        near_cap_counts: How many of its singular values have recently exceeded the threshold. It sets the rank.
        accumulated_update_norms: The estimated norm of its updates that no pass has compensated yet.
        subspace: Empty while the matrices are decomposed in full.
        snapshot: A sketch or copy of the weights as the last clip left them. If empty, the next clip resets the state.
    """

    max_singular_values: Tensor = field(default_factory=_create_empty)
    near_cap_counts: Tensor = field(default_factory=_create_empty)
    accumulated_update_norms: Tensor = field(default_factory=_create_empty)
    subspace: Subspace = field(default_factory=Subspace)
    snapshot: list[tuple[Tensor, ...]] = field(default_factory=list)

    def get_arrays(self) -> tuple[Array, Array, Array]:
        """Move the first three tensors to host memory, and return arrays that share it."""
        tensors = [self.max_singular_values.cpu(), self.near_cap_counts.cpu(), self.accumulated_update_norms.cpu()]
        self.max_singular_values, self.near_cap_counts, self.accumulated_update_norms = tensors
        return tensors[0].numpy(), tensors[1].numpy(), tensors[2].numpy()

"""Which entries of a sharded tensor a rank holds."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
lazy from torch.distributed.tensor import Replicate, distribute_tensor


@dataclass(frozen=True)
class Region:
    """The indices along each axis, in the shard's order. A strided shard holds several chunks of an axis."""

    indices: tuple[range | tuple[int, ...], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    @functools.cached_property
    def index(self) -> tuple[slice | Tensor, ...]:
        """What selects the shard from the whole tensor."""
        slices = [slice(axis.start, axis.stop) for axis in self.indices if isinstance(axis, range)]
        if len(slices) == len(self.indices):
            return tuple(slices)
        axes = [torch.tensor(list(axis), dtype=torch.long, device="cpu") for axis in self.indices]
        return tuple(axis.view(-1, *[1] * (len(axes) - 1 - position)) for position, axis in enumerate(axes))


def find_local_region(tensor: Any) -> Region:
    """This rank's region of a DTensor, found by sharding each axis's indices in the same way. Nothing is sent."""
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"A weight must be sharded or replicated, but has the placements {tensor.placements}.")
    indices: list[range | tuple[int, ...]] = []
    for axis, size in enumerate(tensor.shape):
        placements = [
            placement if hasattr(placement, "dim") and placement.dim % tensor.ndim == axis else Replicate()
            for placement in tensor.placements
        ]
        shape = [size if other == axis else 1 for other in range(tensor.ndim)]
        positions = torch.arange(size, device="cpu").view(shape)
        shard = distribute_tensor(positions, tensor.device_mesh, placements, src_data_rank=None).to_local()
        held = tuple(shard.flatten().tolist())
        contiguous = range(held[0], held[0] + len(held)) if held else range(0)
        indices.append(contiguous if held == tuple(contiguous) else held)
    return Region(tuple(indices))

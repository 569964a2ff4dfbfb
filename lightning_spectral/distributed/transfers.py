"""Gathering sharded layers on their owners, and scattering the results. The transfers of a round run concurrently."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_spectral.distributed.communicator import Communicator
from lightning_spectral.distributed.regions import Region, find_local_region
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.shards import get_local_tensor, is_sharded
from lightning_spectral.operators.base import Factors


class ShardTransfers:
    """Each method takes buckets of one sharded layer each, with the ranks that own them. Every rank must call it."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._regions: dict[Any, list[Region]] = {}

    def gather(self, owners: Mapping[Bucket, int]) -> dict[Bucket, list[Tensor]]:
        """The full tensors of each layer that this rank owns."""
        own_rank, sends, receives, destinations = self._communicator.rank, [], [], []
        gathered: dict[Bucket, list[Tensor]] = {}
        for bucket, owner in owners.items():
            for tensor in bucket.layers[0].get_tensors():
                regions, shard = self.get_regions(tensor), get_local_tensor(tensor)
                # Of the ranks that hold the same region, one sends it.
                senders = [r for r, region in enumerate(regions) if region not in (regions[owner], *regions[:r])]
                if own_rank in senders:
                    sends.append((shard, owner))
                elif own_rank == owner:
                    gathered.setdefault(bucket, []).append(full := shard.new_empty(tensor.shape))
                    full[regions[owner].index] = shard
                    receives += [(self._create_buffer(regions[rank].shape, shard.dtype), rank) for rank in senders]
                    destinations += [(full, regions[rank].index) for rank in senders]
        self._communicator.exchange(sends, receives)
        for (full, index), (buffer, _) in zip(destinations, receives, strict=True):
            full[index] = buffer
        return gathered

    def scatter(
        self, owners: Mapping[Bucket, int], results: Mapping[Bucket, Factors], are_weights: bool
    ) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, with this rank's shard of its owner's result. ``results`` are those that this rank owns.

        A part that a layer omits is zero, or keeps its value if the results ``are_weights``.
        """
        sends, receives, shards = [], [], []
        partial = {id(x.parameters[0]): x for x in owners if are_weights and x.layers[0].grid.omitted}
        for bucket, owner in owners.items():
            full_tensors: Any = bucket.unstack(results[bucket])[0] if bucket in results else None
            for index, parameter in enumerate(bucket.layers[0].parameters):
                regions, shape = self.get_regions(parameter), get_local_tensor(parameter).shape
                if full_tensors is None:
                    receives.append((shard := self._create_buffer(shape, bucket.working_dtype), owner))
                else:
                    full = full_tensors[index]
                    sends += [(full[region.index], rank) for rank, region in enumerate(regions) if rank != owner]
                    # A view would keep the whole layer alive.
                    shard = full[regions[owner].index].reshape(shape).clone()
                shards.append((parameter, shard))
        self._communicator.exchange(sends, receives)
        for parameter, shard in shards:
            if partial_bucket := partial.get(id(parameter)):
                is_part = shard.new_ones(len(partial_bucket.names), dtype=torch.bool)
                shard.copy_(shard.where(self.expand_to_shard(partial_bucket, is_part), get_local_tensor(parameter)))
        return shards

    def expand_to_shard(self, bucket: Bucket, values: Tensor) -> Tensor:
        """For each entry of this rank's shard of the bucket's one weight, its part's entry of ``values``, or zero."""
        (weight,), (shape,) = bucket.parameters, bucket.shapes
        entries = values.view(-1, *[1] * len(shape)).expand(-1, *shape).flatten(0, 1)
        return bucket.layers[0].grid.from_row_blocks(entries)[self.get_regions(weight)[self._communicator.rank].index]

    def get_regions(self, tensor: Any) -> list[Region]:
        """Where each rank's shard lies in the full tensor. Only the first call for a layout sends anything."""
        if not is_sharded(tensor):
            return [Region(tuple(map(range, tensor.shape)))] * self._communicator.world_size
        if (layout := (tensor.device_mesh, tensor.placements, tensor.shape)) not in self._regions:
            self._regions[layout] = self._communicator.all_gather(find_local_region(tensor))
        return self._regions[layout]

    def _create_buffer(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._communicator.device)

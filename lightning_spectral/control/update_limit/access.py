"""Reading, measuring and writing a bucket's weights on this rank, whether they are whole or sharded."""

from typing import Any, override

import torch
from torch import Tensor
lazy from torch.distributed.tensor import DTensor

from lightning_spectral.control.update_limit.scales import compute_block_scales, compute_scales
from lightning_spectral.distributed.executor import Executor, has_shards, write_bucket
from lightning_spectral.distributed.matrix_shards import ShardBucket
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.shards import get_local_tensor, is_sharded, write_weights
from lightning_spectral.operators.base import Factors, broadcast_per_layer


class LocalAccess:
    """Unsharded layers. Every rank does the same work, and sends nothing."""

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def read_factors(self) -> Factors:
        return self.bucket.stack()

    def write_factors(self, factors: Factors) -> None:
        write_bucket(self.bucket, factors, write_weights)

    def compute_scales(self, weights: Factors, changes: Factors, limits: Tensor) -> Tensor:
        return compute_scales(self.bucket.operator, weights, changes, limits)

    def broadcast_scales(self, scales: Tensor, factor: Tensor) -> Tensor:
        """Each entry's scale, in a shape that broadcasts to ``factor``."""
        return broadcast_per_layer(scales, factor)


class MatrixShardAccess(LocalAccess):
    """Sharded matrices, measured by all-reducing their Gram matrices."""

    bucket: ShardBucket

    @override
    def read_factors(self) -> Factors:
        return (torch.stack(self.bucket.get_matrices()).to(self.bucket.working_dtype),)

    @override
    def write_factors(self, factors: Factors) -> None:
        write_weights(self.bucket.parameters, factors[0].unbind())

    @override
    def compute_scales(self, weights: Factors, changes: Factors, limits: Tensor) -> Tensor:
        shards = self.bucket.shards
        return compute_block_scales(shards.read_blocks(changes[0].unbind()), limits, shards.reduce)


class GatheredAccess(LocalAccess):
    """Any other sharded layer, alone in its bucket. Every rank gathers its change, and measures that."""

    def __init__(self, bucket: Bucket, executor: Executor) -> None:
        super().__init__(bucket)
        self._executor = executor

    @override
    def read_factors(self) -> Factors:
        bucket = self.bucket
        return tuple(get_local_tensor(x).to(bucket.working_dtype).contiguous()[None] for x in bucket.parameters)

    @override
    def write_factors(self, factors: Factors) -> None:
        write_weights(self.bucket.parameters, [factor[0] for factor in factors])

    @override
    def compute_scales(self, weights: Factors, changes: Factors, limits: Tensor) -> Tensor:
        parameters = tuple(self.bucket.parameters)
        changes = self._gather(changes, self.bucket.operator.drop_frozen(parameters))
        if variance := self.bucket.layers[0].variance:
            return super().compute_scales((*changes, variance.read().unsqueeze(0)), changes, limits)
        # A linear operator's change does not depend on its weights.
        return super().compute_scales(
            self._gather(weights, parameters) if len(weights) > 1 else changes, changes, limits
        )

    @override
    def broadcast_scales(self, scales: Tensor, factor: Tensor) -> Tensor:
        if len(scales) == 1 and not self.bucket.layers[0].grid.omitted:
            return super().broadcast_scales(scales, factor)
        entries = self._executor.transfers.expand_to_shard(self.bucket, scales)
        return entries.where(entries > 0, 1)  # A part that the layer omits keeps its step.

    def _gather(self, factors: Factors, parameters: Factors) -> Factors:
        return self.bucket.stack([map(_gather_like, [factor[0] for factor in factors], parameters, strict=True)])


def create_access(bucket: Bucket, executor: Executor) -> LocalAccess:
    if isinstance(bucket, ShardBucket):
        return MatrixShardAccess(bucket)
    return GatheredAccess(bucket, executor) if has_shards(bucket.layers[0]) else LocalAccess(bucket)


def _gather_like(shard: Tensor, parameter: Any) -> Tensor:
    """The whole tensor, of which ``shard`` is this rank's part in the layout of ``parameter``."""
    if not is_sharded(parameter):
        return shard
    mesh, placements = parameter.device_mesh, parameter.placements
    return DTensor.from_local(shard, mesh, placements, shape=parameter.shape, stride=parameter.stride()).full_tensor()

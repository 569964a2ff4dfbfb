"""Sharded matrices as blocks of their longer axis, so that a product over that axis is a sum over the ranks."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_spectral.distributed.executor import Executor
from lightning_spectral.distributed.regions import Region
from lightning_spectral.layers.bucket import Bucket, create_buckets
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.parts import PartGrid
from lightning_spectral.layers.shards import is_sharded
from lightning_spectral.operators.dense import Dense


class MatrixShards:
    """The layout of the DTensor ``weight``, and of every other with the same mesh, placements and shape.

    Attributes:
        is_transposed: Whether the longer axis is the first. Of a square matrix, a sharded axis counts as the longer.
    """

    def __init__(self, executor: Executor, weight: Any) -> None:
        mesh, (row_count, column_count) = weight.device_mesh, weight.shape
        axes = {index: x.dim % 2 for index, x in enumerate(weight.placements) if not x.is_replicate()}
        self.is_transposed = row_count > column_count or (row_count == column_count and 1 not in axes.values())
        self._executor, self._groups = executor, [mesh.get_group(index) for index in axes]
        short_axis, regions = int(self.is_transposed), executor.transfers.get_regions(weight)
        selection = [slice(None) if axes.get(i) == short_axis else x for i, x in enumerate(mesh.get_coordinate())]
        ranks = dist.get_process_group_ranks(executor.group) if executor.group else [dist.get_rank()]
        # These ranks hold the same range of the longer axis, and divide the shorter one.
        peers = [ranks.index(rank) for rank in mesh.mesh[tuple(selection)].flatten().tolist()]
        self._peer_regions = {rank: Region((regions[rank].indices[short_axis],)) for rank in peers}

    def reduce(self, tensor: Tensor) -> Tensor:
        """The sum of ``tensor`` over the ranks that hold the other blocks. It may overwrite ``tensor``."""
        tensor = tensor.contiguous()
        for group in self._groups:
            dist.all_reduce(tensor, group=group)
        return tensor

    @contextlib.contextmanager
    def edit_blocks(self, shards: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
        """Yield this rank's block of each matrix, and leave the changes to them in ``shards``.

        If only the longer axis is sharded, the blocks are ``shards``. Otherwise the ranks trade parts of their shards
        before and after, because the Gram matrix of the longer side could be far larger than the weight.
        """
        regions = self._peer_regions
        if len(regions) == 1:
            yield shards
            return
        oriented = [shard.mT if self.is_transposed else shard for shard in shards]
        blocks, part_shapes = self._assemble_blocks(oriented)
        yield [block.mT if self.is_transposed else block for block in blocks.unbind(1)]
        edited = {rank: blocks[region.index] for rank, region in regions.items()}
        returned = self._trade(edited, part_shapes)
        torch._foreach_copy_(oriented, torch.cat(list(returned.values()), 2).unbind(1))

    def read_blocks(self, shards: Sequence[Tensor]) -> Tensor:
        """A copy of the blocks that ``edit_blocks`` yields, as ``(layers, shorter axis, part of the longer axis)``."""
        oriented = [shard.mT if self.is_transposed else shard for shard in shards]
        if len(self._peer_regions) == 1:
            return torch.stack(oriented)
        return self._assemble_blocks(oriented)[0].transpose(0, 1).contiguous()

    def _assemble_blocks(self, oriented: Sequence[Tensor]) -> tuple[Tensor, dict[int, tuple[int, ...]]]:
        """The blocks, stacked along the second axis, and the shape of the part that each peer was sent."""
        regions, stack = self._peer_regions, torch.stack(list(oriented), 1)
        parts = dict(zip(regions, stack.tensor_split(len(regions), 2), strict=True))
        blocks = stack.new_empty(sum(x.shape[0] for x in regions.values()), *parts[self._executor.rank].shape[1:])
        shapes = {rank: (*region.shape, *blocks.shape[1:]) for rank, region in regions.items()}
        for rank, part in self._trade(parts, shapes).items():
            blocks[regions[rank].index] = part
        return blocks, {rank: part.shape for rank, part in parts.items()}

    def _trade(self, parts: dict[int, Tensor], shapes: dict[int, tuple[int, ...]]) -> dict[int, Tensor]:
        """An all-to-all: send each peer its entry of ``parts``, and return what each has sent."""
        own_rank = self._executor.rank
        received = {x: part if x == own_rank else part.new_empty(shapes[x]) for x, part in parts.items()}
        peers = [rank for rank in parts if rank != own_rank]
        self._executor.exchange([(parts[x], x) for x in peers], [(received[x], x) for x in peers])
        return received


@dataclass(eq=False)
class ShardBucket(Bucket):
    """Dense layers with one layout, which every rank steps on its own shards."""

    shards: MatrixShards

    @functools.cached_property
    @override
    def signature(self) -> str:
        """The state of the same layers in another layout may belong to the other side of their matrices."""
        return f"{super().signature} sharded on axis {int(not self.shards.is_transposed)}"


def create_shard_buckets(layers: Sequence[Layer], executor: Executor) -> list[ShardBucket]:
    """Group those of ``layers`` that are one real matrix, sharded over all of the executor's ranks."""
    layouts: dict[Any, list[Layer]] = {}
    for layer in layers:
        weight: Any = layer.parameters[0]
        is_matrix = isinstance(layer.operator, Dense) and layer.grid == PartGrid() and not weight.dtype.is_complex
        if is_matrix and is_sharded(weight) and weight.device_mesh.size() == executor.world_size:
            layouts.setdefault((weight.device_mesh, weight.placements), []).append(layer)
    return [
        ShardBucket(
            x.layers, x.operator, x.shapes, x.dtype, x.device, MatrixShards(executor, x.layers[0].parameters[0])
        )
        for members in layouts.values()
        for x in create_buckets(members)
    ]

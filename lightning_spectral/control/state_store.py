"""Where each bucket's state is kept, and how that of a sharded layer moves between ranks."""

import copy
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple, override

import torch

from lightning_spectral.control.bucket_state import BucketState, LayerState
from lightning_spectral.distributed.executor import Executor
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.layer import Layer


class _Stack(NamedTuple):
    state: BucketState
    signature: str
    is_replicated: bool


class StateStore:
    """Holds the stacked state of each bucket that this rank computes, and the rows of all other layers that it knows.

    Every rank keeps its own state of a replicated bucket. Any other state is on the bucket's owner alone.
    """

    def __init__(self, rows: Mapping[str, LayerState] | None = None) -> None:
        self._rows = dict(rows or {})
        self._stacks: dict[tuple[str, torch.device], _Stack] = {}
        self._assignments: dict[frozenset[tuple[str, str, int]], frozenset[str]] = {}

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.get_rows(),)

    def get_state(self, bucket: Bucket, *, is_replicated: bool = True) -> BucketState:
        """The state of a bucket that every rank computes, or that the last ``assign_owners`` gave to this rank."""
        if (key := (bucket.key, bucket.device)) not in self._stacks:
            self._rows |= self._unstack(set(bucket.names))
            rows = [self._rows.pop(name) if name in self._rows else LayerState() for name in bucket.names]
            self._stacks[key] = _Stack(BucketState.stack(bucket, rows), bucket.signature, is_replicated)
        return self._stacks[key].state

    def assign_owners(self, layers: Sequence[Layer], executor: Executor) -> None:
        """Send the state of the sharded ``layers`` to their new owners, if they have any. Every rank must call this."""
        plan = executor.get_plan(layers)
        assignment = frozenset((x.key, x.device.type, owner) for owners in plan for x, owner in owners.items())
        if assignment in self._assignments:
            return
        names = frozenset(name for layer in layers for name in layer.names)
        replaced = [self._assignments.pop(key) for key, earlier in list(self._assignments.items()) if earlier & names]
        self._assignments[assignment] = names
        self._rows |= (rows := self._unstack(names.union(*replaced)))
        # Until a layer's first assignment, every rank has its row.
        if replaced:
            self._share_rows(rows, executor)

    def synchronize(self, names: Set[str], executor: Executor) -> None:
        """Replace each rank's state of the buckets that hold ``names`` by the first rank's. All must call this."""
        rows = self._unstack(names)
        self._rows |= rows
        self._share_rows(rows if executor.rank == 0 else {}, executor)

    def consolidate(self, executor: Executor) -> None:
        """Give every rank the current row of every sharded layer. Every rank must call this."""
        if executor.world_size > 1 and self._assignments:
            self._share_rows(_split(x for x in self._stacks.values() if not x.is_replicated), executor)

    def release_buckets(self) -> None:
        """Keep only rows, which hold no device memory and suit any later assignment."""
        self._rows, self._stacks, self._assignments = self._rows | _split(self._stacks.values()), {}, {}

    def get_rows(self) -> dict[str, LayerState]:
        """A copy of every row. Those that other ranks own are as of the last ``consolidate``."""
        own = _split(self._stacks.values())
        return copy.deepcopy({name: row for name, row in self._rows.items() if name not in own}) | own

    def _unstack(self, names: Set[str]) -> dict[str, LayerState]:
        """Remove the stacks that hold one of ``names``, and return all their rows."""
        keys = [key for key, stack in self._stacks.items() if not names.isdisjoint(stack.state.names)]
        return _split(map(self._stacks.pop, keys))

    def _share_rows(self, own: dict[str, LayerState], executor: Executor) -> None:
        for rows in executor.all_gather(own):
            self._rows |= rows


def _split(stacks: Iterable[_Stack]) -> dict[str, LayerState]:
    return {name: row for stack in stacks for name, row in stack.state.split(stack.signature).items()}

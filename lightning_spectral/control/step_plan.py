"""Which layers a step handles in which buckets, and on which ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.state_store import StateStore
from lightning_spectral.distributed.executor import Executor, has_shards
from lightning_spectral.distributed.matrix_shards import ShardBucket, create_shard_buckets
from lightning_spectral.layers.bucket import Bucket, create_buckets
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.tracker import LayerTracker


@dataclass
class StepPlan:
    """Each layer is in one of the first three attributes.

    Attributes:
        local_buckets: The unsharded layers, which every rank steps by itself.
        shard_buckets: The sharded layers that are stepped on their shards.
        gathered_groups: The other sharded layers, by optimizer, which are stepped on their owners.
        shard_support: Each candidate for ``shard_buckets``, and whether the options allowed it.
    """

    local_buckets: list[tuple[Bucket, BucketState]] = field(default_factory=list)
    shard_buckets: list[tuple[ShardBucket, BucketState]] = field(default_factory=list)
    gathered_groups: list[tuple[Layer, ...]] = field(default_factory=list)
    shard_support: dict[ShardBucket, bool] = field(default_factory=dict)


class StepPlanner:
    """Plans each optimizer's layers separately, so that buckets stay the same in whatever order optimizers step."""

    def __init__(
        self, tracker: LayerTracker, executor: Executor, store: StateStore, supports: Callable[[ShardBucket], bool]
    ) -> None:
        self._tracker, self._executor, self._store, self._supports = tracker, executor, store, supports
        self._plans: dict[tuple[Layer, ...], StepPlan] = {}

    def get_plan(self, layers: Sequence[Layer]) -> StepPlan:
        """The plans of the optimizers, joined. Toggling an optimizer's ``requires_grad`` keeps the others' buckets."""
        plans = list(map(self._get_optimizer_plan, self._tracker.group_by_optimizer(layers)))
        if len(plans) == 1:
            return plans[0]
        return StepPlan(
            [pair for plan in plans for pair in plan.local_buckets],
            [pair for plan in plans for pair in plan.shard_buckets],
            [group for plan in plans for group in plan.gathered_groups],
        )

    def clear(self) -> None:
        self._plans = {}

    def _get_optimizer_plan(self, layers: tuple[Layer, ...]) -> StepPlan:
        """It is cached until one of ``layers`` is part of another plan, which takes over its state."""
        plan = self._plans.get(layers)
        if plan is None or any(self._supports(bucket) != earlier for bucket, earlier in plan.shard_support.items()):
            names = {name for layer in layers for name in layer.names}
            self._plans = {x: y for x, y in self._plans.items() if all(names.isdisjoint(layer.names) for layer in x)}
            self._plans[layers] = plan = StepPlan()
            # A tensor that is created in inference mode could not be used in the next step.
            with torch.inference_mode(False):
                self._add_layers(plan, layers)
        return plan

    def _add_layers(self, plan: StepPlan, layers: Sequence[Layer]) -> None:
        support = {bucket: self._supports(bucket) for bucket in create_shard_buckets(layers, self._executor)}
        on_shards = {layer for bucket in support if support[bucket] for layer in bucket.layers}
        if gathered := tuple(layer for layer in layers if has_shards(layer) and layer not in on_shards):
            self._store.assign_owners(gathered, self._executor)
            plan.gathered_groups.append(gathered)
        plan.shard_support |= support
        plan.shard_buckets += [(bucket, self._store.get_state(bucket)) for bucket in support if support[bucket]]
        local_buckets = create_buckets(layer for layer in layers if not has_shards(layer))
        plan.local_buckets += [(bucket, self._store.get_state(bucket)) for bucket in local_buckets]

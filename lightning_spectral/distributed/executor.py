"""Distributing the computation on buckets over the ranks of a process group.

One rank owns each bucket, computes its result and sends it, so replicas stay bit-identical however each rank rounds.
A sharded layer is assembled on its owner alone, which holds one at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_spectral.distributed.communicator import Communicator
from lightning_spectral.distributed.replicas import share_running_variances
from lightning_spectral.distributed.transfers import ShardTransfers
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.layers.bucket import (
    Bucket,
    create_buckets,
    disable_grad_inference_and_autocast,
)
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import is_sharded, write_weights
from lightning_spectral.operators.base import Factors


@dataclass
class BucketResult:
    """What a ``ComputeFunction`` returns.

    Attributes:
        report: Small picklable values by layer name, which every rank gets.
        tensors: Stacked like the factors; every rank gets its own shard of each layer's.
    """

    report: dict[str, Any] = field(default_factory=dict)
    tensors: Factors | LowRankProduct | None = None


ComputeFunction = Callable[[Bucket, Factors], BucketResult]
WriteFunction = Callable[[Sequence[Tensor], Sequence[Any]], None]
"""Takes a bucket's parameters, and this rank's shard of the tensor that was computed for each."""

CommunicationRound = dict[Bucket, int]
"""Buckets whose results are exchanged together, each with the rank that owns it."""


class Executor(Communicator):
    """Runs functions on buckets. Every rank of ``group`` must make the same calls; with no group nothing is sent."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(device, group)
        self._plans: dict[tuple[Layer, ...], list[CommunicationRound]] = {}
        self.transfers = ShardTransfers(self)

    def leave_group(self) -> None:
        """Continue without the other ranks, which may have failed."""
        if self.world_size > 1:
            self.group, self.world_size, self.rank, self._plans = None, 1, 0, {}

    def get_plan(self, layers: Sequence[Layer]) -> list[CommunicationRound]:
        """``layers`` in buckets, with their owners. The plan is cached until one of them is part of another."""
        if (plan := self._plans.get(key := tuple(layers))) is None:
            members = set(key)
            self._plans = {other: plan for other, plan in self._plans.items() if members.isdisjoint(other)}
            self._plans[key] = plan = self._create_plan(key)
        return plan

    def run(
        self,
        layers: Sequence[Layer],
        compute_fn: ComputeFunction,
        write_fn: WriteFunction | None = None,
        is_due: Callable[[Bucket], bool] = lambda bucket: True,
    ) -> dict[str, Any]:
        """Call ``compute_fn`` once for each due bucket of ``layers``, and return all the reports."""
        share_running_variances(self, layers)
        reports: dict[str, Any] = {}
        for owners in self._get_due_rounds(layers, is_due):
            reports |= self._run_round(owners, compute_fn, write_fn)
        return reports

    def run_unchecked(
        self,
        layers: Sequence[Layer],
        compute_fn: ComputeFunction,
        write_fn: WriteFunction,
        is_due: Callable[[Bucket], bool],
    ) -> list[Bucket]:
        """As ``run``, but only tensors are sent: ``compute_fn`` must return them, and must not raise.

        Returns the due buckets.
        """
        rounds = list(self._get_due_rounds(layers, is_due))
        for owners in rounds:
            self._distribute(owners, {x: y.tensors for x, y in self._compute(owners, compute_fn)}, write_fn)
        return [bucket for owners in rounds for bucket in owners]

    def _get_due_rounds(
        self, layers: Sequence[Layer], is_due: Callable[[Bucket], bool]
    ) -> Iterator[CommunicationRound]:
        rounds = ({x: owner for x, owner in owners.items() if is_due(x)} for owners in self.get_plan(layers))
        return filter(None, rounds)

    def _create_plan(self, layers: Sequence[Layer]) -> list[CommunicationRound]:
        def get_cost(bucket: Bucket) -> int:
            return len(bucket.names) * bucket.operator.count_materialized_entries(bucket.shapes)

        size = self.world_size
        replicated = create_buckets((layer for layer in layers if not has_shards(layer)), size)
        sharded = sorted(create_buckets(filter(has_shards, layers), max_entries=0), key=get_cost, reverse=True)
        if size == 1:
            return [{bucket: 0} for bucket in replicated + sharded]
        owners, loads = {}, [0] * size
        for bucket in sorted(replicated, key=get_cost, reverse=True):
            owners[bucket] = owner = loads.index(min(loads))
            loads[owner] += get_cost(bucket)
        rounds = (sharded[start : start + size] for start in range(0, len(sharded), size))
        return [owners, *({bucket: rank for rank, bucket in enumerate(buckets)} for buckets in rounds)]

    def _run_round(
        self, owners: CommunicationRound, compute_fn: ComputeFunction, write_fn: WriteFunction | None
    ) -> dict[str, Any]:
        reports: dict[str, Any] = {}
        tensors: dict[Bucket, Any] = {}
        results, own_error = self._compute(owners, compute_fn), None
        try:
            for bucket, result in results:
                reports |= result.report
                if result.tensors is not None:
                    tensors[bucket] = materialize_tensors(result.tensors)
        except Exception as error:
            # The other ranks are blocked in the collective below, so the error is raised there.
            own_error = error
        all_reports, keys = zip(*self.all_gather_or_raise((reports, {x.key for x in tensors}), own_error), strict=True)
        if write_fn is not None:
            self._distribute({x: owner for x, owner in owners.items() if x.key in keys[owner]}, tensors, write_fn)
        return {name: value for report in all_reports for name, value in report.items()}

    def _compute(
        self, owners: CommunicationRound, compute_fn: ComputeFunction
    ) -> Iterator[tuple[Bucket, BucketResult]]:
        """Gather the shards now. Iterating computes the results of the buckets that this rank owns."""
        gathered = self.transfers.gather(_select_sharded(owners))
        return (
            (bucket, compute_bucket(bucket, compute_fn, [gathered.pop(bucket)] if bucket in gathered else None))
            for bucket, owner in owners.items()
            if owner == self.rank
        )

    def _distribute(self, owners: CommunicationRound, tensors: dict[Bucket, Any], write_fn: WriteFunction) -> None:
        for parameter, shard in self.transfers.scatter(
            sharded := _select_sharded(owners), tensors, write_fn is write_weights
        ):
            write_fn([parameter], [shard])
        for bucket in (bucket for bucket in owners if bucket not in sharded):
            factors = tensors.pop(bucket, None) or tuple(
                torch.empty(len(bucket.names), *shape, dtype=bucket.working_dtype, device=self.device)
                for shape in bucket.shapes
            )
            for factor in factors:
                self.broadcast_(factor, owners[bucket])
            write_bucket(bucket, factors, write_fn)


def compute_bucket[Result](
    bucket: Bucket, compute_fn: Callable[[Bucket, Factors], Result], assembled: list[list[Tensor]] | None = None
) -> Result:
    """Call ``compute_fn`` on this rank, with the bucket's own weights unless they have been ``assembled``."""
    with disable_grad_inference_and_autocast(bucket.device):
        return compute_fn(bucket, bucket.stack(assembled))


def write_bucket(bucket: Bucket, tensors: Factors | LowRankProduct, write_fn: WriteFunction) -> None:
    """Pass each parameter of an unsharded bucket, and its part of ``tensors``, to ``write_fn``."""
    if bucket.layers[0].parameters[0].device != bucket.device:
        tensors = materialize_tensors(tensors)
    if write_fn is write_weights and any(layer.grid.omitted for layer in bucket.layers):
        write_weights(bucket.get_matrices(), materialize_tensors(tensors)[0].unbind())
        return
    write_fn(bucket.parameters, [value for values in bucket.unstack(tensors) for value in values])


def materialize_tensors(tensors: Factors | LowRankProduct) -> Factors:
    return (tensors.materialize(),) if isinstance(tensors, LowRankProduct) else tensors


def _select_sharded(owners: CommunicationRound) -> CommunicationRound:
    return {bucket: owner for bucket, owner in owners.items() if has_shards(bucket.layers[0])}


def has_shards(layer: Layer) -> bool:
    return any(map(is_sharded, layer.parameters))

"""The work on each bucket before and after an optimizer's step."""

from collections.abc import Hashable, Iterator
from typing import override

import torch
from torch import Tensor

from lightning_spectral.control import cuda_graph
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.step import BucketStep, StepResult
from lightning_spectral.control.update_limit.access import create_access
from lightning_spectral.control.update_limit.snapshot import Snapshot
from lightning_spectral.distributed.executor import Executor
from lightning_spectral.functional.linalg import devices
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.base import Factors


class UpdateState:
    """One bucket's tensors. No checkpoint holds them.

    Attributes:
        max_update: The option's value on the device, so that assigning it needs no new graph.
        counts: For each layer the number of steps that were scaled down, and then the number of all steps.
    """

    @torch.inference_mode(False)
    def __init__(self, bucket: Bucket) -> None:
        self.names, self.snapshot = bucket.names, Snapshot(bucket.names, bucket.dtype)
        self.max_update = torch.zeros((), dtype=bucket.working_dtype.to_real(), device=bucket.device)
        self.counts = torch.zeros(len(bucket.names) + 1, dtype=torch.int64, device=bucket.device)
        self._host_max_update = 0.0

    def set_max_update(self, value: float) -> None:
        if value != self._host_max_update:
            self.max_update.fill_(value)
            self._host_max_update = value


class UpdateStates:
    """The ``UpdateState`` of each bucket. A new bucket replaces those that held its layers.

    A state that a user's graph has recorded is never freed, since the graph holds its addresses.
    """

    def __init__(self) -> None:
        self._states: dict[tuple[str, torch.device], UpdateState] = {}
        self._in_user_graphs: set[UpdateState] = set()

    def __iter__(self) -> Iterator[UpdateState]:
        return iter(self._states.values())

    def clear(self) -> None:
        self._states = {}

    def get_state(self, bucket: Bucket) -> UpdateState:
        if (key := (bucket.key, bucket.device)) not in self._states:
            names = set(bucket.names)
            self._states = {x: y for x, y in self._states.items() if names.isdisjoint(y.names)}
            self._states[key] = UpdateState(bucket)
        if cuda_graph.is_capturing_user_graph():
            self._in_user_graphs.add(self._states[key])
        return self._states[key]


class _UpdateStep(BucketStep):
    """``run`` also takes a sharded bucket. Every rank must then make the same calls."""

    def __init__(self, states: UpdateStates, executor: Executor) -> None:
        self._states, self._executor = states, executor

    @override
    def prepare(self, bucket: Bucket, state: BucketState) -> Hashable | None:
        return self._states.get_state(bucket)

    @override
    def run(self, bucket: Bucket, state: BucketState) -> StepResult:
        access = create_access(bucket, self._executor)
        if isinstance(factors := self.compute(bucket, access.read_factors(), state)[1], tuple):
            access.write_factors(factors)
        return StepResult({}, [])


class SnapshotStep(_UpdateStep):
    """Copies the weights."""

    @override
    def compute(self, bucket: Bucket, factors: Factors, state: BucketState) -> tuple[dict[str, Tensor], None]:
        self._states.get_state(bucket).snapshot.store(bucket.operator.drop_frozen(factors))
        return {}, None


class LimitStep(_UpdateStep):
    """Scales down the change since the copy. A layer whose scale is 1 keeps its bits.

    Attributes:
        max_update: The limit of the next step, as a fraction of each cap.
    """

    def __init__(self, states: UpdateStates, executor: Executor, caps: CapTable) -> None:
        super().__init__(states, executor)
        self._caps, self.max_update = caps, 0.0

    @override
    def prepare(self, bucket: Bucket, state: BucketState) -> Hashable | None:
        self._states.get_state(bucket).set_max_update(self.max_update)
        return super().prepare(bucket, state)

    @override
    def compute(self, bucket: Bucket, factors: Factors, state: BucketState) -> tuple[dict[str, Tensor], Factors | None]:
        update, access = self._states.get_state(bucket), create_access(bucket, self._executor)
        trained, previous = bucket.operator.drop_frozen(factors), update.snapshot.restore()
        changes = tuple(map(torch.sub, trained, previous, strict=True))
        limits = self._caps.get_tensor(bucket).to(update.max_update.dtype) * update.max_update
        starts = dict(zip(map(id, trained), previous, strict=True))
        scales = access.compute_scales(tuple(starts.get(id(factor), factor) for factor in factors), changes, limits)
        update.counts[:-1].add_(is_limited := scales < 1)
        update.counts[-1:].add_(1)
        if not (devices.is_launch_bound(bucket.device) or is_limited.any()):
            return {}, None
        for factor, start, change in zip(trained, previous, changes, strict=True):
            entry_scales = access.broadcast_scales(scales, factor)
            torch.where(entry_scales < 1, start.addcmul_(change, entry_scales), factor, out=factor)
        update.snapshot.round_to_parameter_dtype_(trained)
        return {}, factors

"""When the weights are copied, and when a step is limited."""

from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.closures import StepArguments, extend_closure, get_closure
from lightning_spectral.control.gathered_step import Reports
from lightning_spectral.control.options import CapOptions
from lightning_spectral.control.runner import BucketRunner
from lightning_spectral.control.step import BucketStep
from lightning_spectral.control.step_runner import StepRunner
from lightning_spectral.control.update_limit.steps import LimitStep, SnapshotStep, UpdateStates
from lightning_spectral.distributed.executor import has_shards
from lightning_spectral.distributed.matrix_shards import create_shard_buckets
from lightning_spectral.distributed.replicas import share_running_variances
from lightning_spectral.layers.bucket import (
    Bucket,
    create_buckets,
    disable_grad_inference_and_autocast,
)
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.optimizers import is_schedule_free
from lightning_spectral.layers.tracker import LayerTracker


class _OpenStep(NamedTuple):
    """The controlled layers at the start of an optimizer's step, and those of them that it may change."""

    layers: tuple[Layer, ...]
    due_ids: frozenset[str]


class UpdateLimiter:
    """Only what happens between ``begin_step`` and ``end_step`` is limited. Every rank must make the same calls."""

    def __init__(
        self,
        tracker: LayerTracker,
        runner: BucketRunner,
        options: CapOptions,
        caps: CapTable,
        warn: Callable[[str], None],
    ) -> None:
        self._tracker, self._executor, self._options = tracker, runner.executor, options
        self._states = UpdateStates()
        self._snapshot_step = SnapshotStep(self._states, runner.executor)
        self._limit_step = LimitStep(self._states, runner.executor, caps)
        self._runners: dict[BucketStep, StepRunner] = {
            step: StepRunner(step, runner, options, caps, warn) for step in (self._snapshot_step, self._limit_step)
        }
        self._open_steps: dict[Optimizer, _OpenStep] = {}
        self._warn, self._has_warned = warn, False

    def find_errors(self, optimizers: Sequence[Optimizer]) -> list[str]:
        """Why ``max_update``, if it is set, cannot limit the steps of these optimizers."""
        return [
            f"`max_update` cannot limit the schedule-free {type(optimizer).__name__}, whose second iterate would keep "
            "the whole step. Pass max_update=None, or use another optimizer."
            for optimizer in optimizers
            if self._options.max_update is not None and is_schedule_free(optimizer)
        ]

    def begin_step(
        self,
        optimizer: Optimizer,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        admit_layers: Callable[[Set[str]], tuple[Layer, ...]],
    ) -> StepArguments | None:
        """Copy the weights: now or, since a closure may write to them, when the step's closure first returns.

        Args:
            admit_layers: Takes the ``id`` of each layer to be stepped, and returns all the controlled layers.
        """
        if self._options.max_update is None:
            if any(self._states):
                self.release_memory()
            return None
        # ZeroRedundancyOptimizer's inner optimizer holds other layers on each rank, so the outer step is limited.
        if any(getattr(outer, "optim", None) is optimizer for outer in self._tracker.get_optimizers()):
            return None
        self._open_steps.pop(optimizer, None)

        def store_once() -> None:
            if optimizer not in self._open_steps and (due_ids := self._tracker.find_stepped_ids(optimizer)):
                self._tracker.raise_errors(self.find_errors([optimizer]))
                self._store_weights(optimizer, _OpenStep(admit_layers(due_ids), due_ids))

        if get_closure(args, kwargs):
            return extend_closure(args, kwargs, store_once)
        store_once()
        return None

    def end_step(self, optimizer: Optimizer) -> None:
        if open_step := self._open_steps.pop(optimizer, None):
            share_running_variances(self._executor, open_step.layers)
            self._run_step(self._limit_step, *open_step)

    def warn_of_unreported_updates(self) -> None:
        """A replay of the user's graph runs no hook, but holds the limit if the captured step did."""
        is_in_user_graph = self._runners[self._limit_step].is_in_user_graph
        if self._options.max_update is not None and not (self._has_warned or is_in_user_graph):
            self._has_warned = True
            self._warn(
                "cannot apply `max_update` to an update that runs no optimizer hook, such as one that training_step "
                "writes to the weights. The cap still holds. Make the update in the step of a torch.optim.Optimizer."
            )

    def add_limited_fractions(self, reports: Reports) -> None:
        """Report the fraction of each layer's steps since the last call that were limited. It waits for the device."""
        for state in self._states:
            *limited_counts, step_count = state.counts.tolist()
            state.counts.zero_()
            for name, count in zip(state.names, limited_counts, strict=True) if step_count else ():
                reports.setdefault(name, {})["limited_fraction"] = count / step_count

    def release_memory(self) -> None:
        self._open_steps = {}
        self._states.clear()
        for runner in self._runners.values():
            runner.release_graphs()

    def _store_weights(self, optimizer: Optimizer, open_step: _OpenStep) -> None:
        """If one optimizer's step calls another's on the same layers, as SAM's does, the inner one is limited."""
        if self._options.max_update is not None:
            self._limit_step.max_update = self._options.max_update
            self._open_steps = {x: y for x, y in self._open_steps.items() if open_step.due_ids.isdisjoint(y.due_ids)}
            self._open_steps[optimizer] = open_step
            self._run_step(self._snapshot_step, *open_step)

    def _run_step(self, step: BucketStep, layers: tuple[Layer, ...], due_ids: Set[str]) -> None:
        self._runners[step].run_unsharded(layers, due_ids)
        if not self._tracker.is_sharded:
            return
        for bucket in self._tracker.get_or_compute(("update limit", layers), lambda: self._create_sharded(layers)):
            if not due_ids.isdisjoint(bucket.names):
                with disable_grad_inference_and_autocast(bucket.device):
                    step.prepare(bucket, state := BucketState(bucket.names))
                    step.run(bucket, state)

    def _create_sharded(self, layers: Sequence[Layer]) -> list[Bucket]:
        buckets: list[Bucket] = []
        for group in self._tracker.group_by_optimizer(layers):
            # Offloaded shards cannot be reduced where they are stored.
            resident = [x for x in group if x.parameters[0].device.type == self._executor.device.type]
            buckets += create_shard_buckets(resident, self._executor)
        matrices = {layer for bucket in buckets for layer in bucket.layers}
        return buckets + create_buckets((x for x in layers if has_shards(x) and x not in matrices), max_entries=0)

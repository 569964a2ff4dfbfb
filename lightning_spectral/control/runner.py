"""Calling the executor with each bucket's state, and with the layers' names in numerical errors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.gathered_step import GatheredResult, GatheredStep, Reports
from lightning_spectral.control.sharded_clip import ShardedClip
from lightning_spectral.control.state_store import StateStore
from lightning_spectral.control.step_plan import StepPlanner
from lightning_spectral.distributed.executor import (
    BucketResult,
    ComputeFunction,
    Executor,
    WriteFunction,
    compute_bucket,
    has_shards,
    write_bucket,
)
from lightning_spectral.distributed.matrix_shards import ShardBucket
from lightning_spectral.distributed.replicas import share_running_variances, synchronize_replicas
from lightning_spectral.layers.bucket import Bucket, create_buckets, find_finite_layers
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.operators.base import Factors

StatefulFunction = Callable[[Bucket, Factors, BucketState], BucketResult]
StepFunction = Callable[[Bucket, Factors, BucketState], GatheredResult]


class NonFiniteWeightError(FloatingPointError):
    """A controlled weight holds NaN or infinity."""


class BucketRunner:
    """Every rank must make the same calls.

    Attributes:
        sharded_clip: If it is set, it replaces ``compute_fn`` in the step of the sharded matrices that it supports.
    """

    def __init__(
        self,
        tracker: LayerTracker,
        executor: Executor,
        store: StateStore,
        get_penalty_strengths: Callable[[], Mapping[str, float]] = dict,
    ) -> None:
        self.executor, self._tracker, self._store = executor, tracker, store
        self._get_penalty_strengths = get_penalty_strengths
        self.sharded_clip: ShardedClip | None = None
        self._planner = StepPlanner(
            tracker, executor, store, lambda x: bool(self.sharded_clip and self.sharded_clip.supports(x))
        )
        self._gathered_step = GatheredStep(executor)

    def run(
        self,
        layers: Sequence[Layer],
        compute_fn: ComputeFunction,
        write_fn: WriteFunction | None = None,
        is_due: Callable[[Bucket], bool] = lambda bucket: True,
    ) -> dict[str, Any]:
        """As ``Executor.run``."""
        reports: dict[str, Any] = {}
        for group in self._tracker.group_by_optimizer(layers):
            reports |= self.executor.run(group, self.add_layer_names_to_errors(compute_fn), write_fn, is_due)
        return reports

    def get_local_buckets(self, layers: Sequence[Layer]) -> list[tuple[Bucket, BucketState]]:
        """The buckets of the unsharded ``layers``, which every rank steps by itself, each with its state.

        The list and its members are the same objects until the layers change or diverged replicas are overwritten.
        """
        return self._planner.get_plan(layers).local_buckets

    def get_shard_buckets(self, layers: Sequence[Layer]) -> list[tuple[ShardBucket, BucketState]]:
        """The same for the sharded ``layers`` that every rank steps on its own shards."""
        return self._planner.get_plan(layers).shard_buckets

    def run_sharded_step(
        self,
        layers: Sequence[Layer],
        compute_fn: StepFunction,
        write_fn: WriteFunction,
        due_names: Set[str],
        is_logged: bool,
    ) -> Reports:
        """Step the sharded buckets of ``layers`` that hold one of ``due_names``. Returns values if ``is_logged``."""

        def project(bucket: Bucket, factors: Factors) -> BucketResult:
            return BucketResult(tensors=compute_fn(bucket, factors, BucketState(bucket.names))[1])

        plan, reports = self._planner.get_plan(layers), Reports()
        for bucket, state in plan.shard_buckets:
            if self.sharded_clip and not due_names.isdisjoint(bucket.names):
                estimates = self.sharded_clip.run(
                    bucket, state, functools.partial(self.run, bucket.layers, project, write_fn)
                )
                reports |= create_report(bucket, {"estimate": estimates}) if is_logged else {}
        for group in plan.gathered_groups:
            compute = self.add_layer_names_to_errors(self._bind_state(compute_fn))
            reports |= self._gathered_step.run(group, compute, write_fn, due_names, is_logged)
        return reports

    def run_with_state(
        self, layers: Sequence[Layer], compute_fn: StatefulFunction, write_fn: WriteFunction, due_names: Set[str]
    ) -> dict[str, Any]:
        """Call ``compute_fn`` on the buckets that hold one of ``due_names``, with the state that their steps use.

        Every rank computes each unsharded bucket, and ends with the first rank's weights, state and reports. A matrix
        that is stepped on its shards is gathered, and gets a temporary state.
        """

        def is_due(bucket: Bucket) -> bool:
            return not due_names.isdisjoint(bucket.names)

        share_running_variances(self.executor, layers)
        plan = self._planner.get_plan(layers)
        buckets = [bucket for bucket, _ in plan.local_buckets if is_due(bucket)]
        reports = self._run_on_every_rank(buckets, self._bind_state(compute_fn, is_replicated=True), write_fn)
        self.synchronize_replicas([layer for bucket in buckets for layer in bucket.layers])
        for group in plan.gathered_groups:
            reports |= self.run(group, self._bind_state(compute_fn), write_fn, is_due)
        on_shards = [layer for bucket, _ in plan.shard_buckets if is_due(bucket) for layer in bucket.layers]
        return reports | self.run(on_shards, lambda x, y: compute_fn(x, y, BucketState(x.names)), write_fn)

    def raise_if_non_finite(self, layers: Sequence[Layer]) -> None:
        """Raise, on every rank, if any rank's weights of ``layers`` hold NaN or infinity."""
        self._run_on_every_rank(create_buckets(layer for layer in layers if not has_shards(layer)), _check_finite)
        self.run(list(filter(has_shards, layers)), _check_finite)

    def synchronize_replicas(self, layers: Sequence[Layer]) -> None:
        """Where the ranks' weights of the unsharded ``layers`` differ, give all the first rank's weights and state.

        An error that a step of sharded layers has deferred is raised first.
        """
        self._gathered_step.raise_deferred_error()
        if diverged := synchronize_replicas(self.executor, [layer for layer in layers if not has_shards(layer)]):
            self._store.synchronize({layer.id for layer in diverged}, self.executor)
            self._planner.clear()

    def add_layer_names_to_errors[Result](
        self, compute_fn: Callable[[Bucket, Factors], Result]
    ) -> Callable[[Bucket, Factors], Result]:
        def compute(bucket: Bucket, factors: Factors) -> Result:
            with self.name_errors(bucket, factors):
                return compute_fn(bucket, factors)

        return compute

    @contextlib.contextmanager
    def name_errors(self, bucket: Bucket, factors: Factors | None = None) -> Iterator[None]:
        """Replace a numerical error by one that names the layers. ``factors`` default to the bucket's weights."""
        try:
            yield
        except (FloatingPointError, torch.linalg.LinAlgError) as error:
            raise self._create_non_finite_error(bucket, factors or bucket.stack()) from error
        except OverflowError as error:
            raise ValueError(f"{self._tracker.owner}: {_quote(bucket.names)} {error}.") from None

    def _run_on_every_rank(
        self, buckets: Sequence[Bucket], compute_fn: ComputeFunction, write_fn: WriteFunction | None = None
    ) -> dict[str, Any]:
        """Returns the first rank's reports. An error on any rank is raised on all."""
        reports: dict[str, Any] = {}
        own_error = None
        try:
            for bucket in buckets:
                result = compute_bucket(bucket, self.add_layer_names_to_errors(compute_fn))
                reports |= result.report
                if write_fn and result.tensors is not None:
                    write_bucket(bucket, result.tensors, write_fn)
        except Exception as error:
            own_error = error
        return self.executor.all_gather_or_raise(reports, own_error)[0]

    def _bind_state[Result](
        self, compute_fn: Callable[[Bucket, Factors, BucketState], Result], *, is_replicated: bool = False
    ) -> Callable[[Bucket, Factors], Result]:
        get_state = self._store.get_state
        return lambda bucket, factors: compute_fn(bucket, factors, get_state(bucket, is_replicated=is_replicated))

    def _create_non_finite_error(self, bucket: Bucket, factors: Factors) -> Exception:
        owner, is_finite = self._tracker.owner, find_finite_layers(factors).tolist()
        advice = "".join(
            f" A penalty too strong for the learning rate diverges: lower `alpha` of {name}, which is {alpha:g}."
            for name, alpha in self._get_penalty_strengths().items()
        )
        if all(is_finite):
            return ValueError(f"{owner}: the norm of {_quote(bucket.names)} is too large to compute with.{advice}")
        names = [name for name, finite in zip(bucket.names, is_finite, strict=True) if not finite]
        return NonFiniteWeightError(
            f"{owner}: the weight of {_quote(names)} holds NaN or infinity.{advice} "
            f"{'Otherwise lower' if advice else 'Lower'} the learning rate or check the data, "
            "and resume from an earlier checkpoint."
        )


def create_report(bucket: Bucket, scalars: Mapping[str, Tensor]) -> Reports:
    """Read one value for each layer and tag. It waits for the device, so only logged steps call it."""
    rows = torch.stack(list(scalars.values()), -1).tolist()
    return {name: dict(zip(scalars, row, strict=True)) for name, row in zip(bucket.names, rows, strict=True)}


def _check_finite(bucket: Bucket, factors: Factors) -> BucketResult:
    if not find_finite_layers(factors).all():
        raise FloatingPointError
    return BucketResult()


def _quote(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))

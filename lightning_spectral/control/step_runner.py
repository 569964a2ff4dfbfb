"""Running a projector's or a penalty's step on all due buckets: eagerly, from a graph, or into the user's graph."""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from torch import Tensor

from lightning_spectral.control import cuda_graph
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.graph_cache import GraphCache
from lightning_spectral.control.options import CapOptions, KyFanOptions
from lightning_spectral.control.penalty_gradients import PenaltyStep
from lightning_spectral.control.projectors import Projector
from lightning_spectral.control.runner import BucketRunner, Reports, create_report
from lightning_spectral.control.step import BucketStep, Gradients, StepResult
from lightning_spectral.distributed.executor import has_shards
from lightning_spectral.distributed.replicas import share_running_variances
from lightning_spectral.layers.bucket import Bucket, disable_grad_and_autocast, disable_grad_inference_and_autocast
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import write_weights
from lightning_spectral.operators.base import Factors

_Buckets = Sequence[tuple[Bucket, BucketState]]

_USER_GRAPH_STATES: list[object] = []
"""A user's graph holds the addresses of these tensors, and may be replayed at any later time."""


class StepRunner:
    """Only a logged step waits for the device, so only that one can raise for weights that are not finite.

    Attributes:
        is_in_user_graph: Whether a step has been recorded in a graph that the user captured.
    """

    def __init__(
        self,
        step: BucketStep,
        runner: BucketRunner,
        options: CapOptions | KyFanOptions,
        caps: CapTable | None,
        warn: Callable[[str], None],
    ) -> None:
        self._step, self._runner, self._options, self._caps = step, runner, options, caps
        self._graphs = GraphCache(warn)
        self._settings: dict[str, Any] = {}
        self._stepped_keys: set[str] = set()
        self.is_in_user_graph = False

    def run(self, layers: Sequence[Layer], due_names: Set[str], is_logged: bool) -> tuple[Reports, Gradients]:
        """Step the buckets of ``layers`` that hold one of ``due_names``. The next call may overwrite the gradients."""
        share_running_variances(self._runner.executor, layers)
        buckets = self._get_due_buckets(layers, due_names)
        if cuda_graph.is_capturing_user_graph():
            return {}, self._record_in_user_graph(layers, buckets)
        reports: Reports = {}
        gradients: Gradients = []
        for bucket, result in self._run_local(buckets).items():
            gradients += result.gradients
            if is_logged:
                reports |= create_report(bucket, self._get_logged_scalars(bucket, None, result.scalars))

        def collect(*columns: Sequence[Any]) -> None:
            gradients.extend(zip(*columns, strict=True))

        def compute(bucket: Bucket, factors: Factors, state: BucketState) -> Any:
            scalars, tensors = self._step.compute(bucket, factors, state)
            return self._get_logged_scalars(bucket, factors, scalars) if is_logged else scalars, tensors

        write_fn = write_weights if isinstance(self._step, Projector) else collect
        reports |= self._runner.run_sharded_step(layers, compute, write_fn, due_names, is_logged)
        if is_logged:
            is_finite = all(math.isfinite(value) for report in reports.values() for value in report.values())
            if self._runner.executor.all_reduce_any([not is_finite])[0]:
                self._runner.raise_if_non_finite(layers)
        return reports, gradients

    def run_unsharded(self, layers: Sequence[Layer], due_names: Set[str]) -> Gradients:
        """``run`` for a step that logs nothing, and that leaves the sharded ``layers`` to the caller."""
        buckets = self._get_due_buckets(layers, due_names)
        if cuda_graph.is_capturing_user_graph():
            return self._record_in_user_graph(layers, buckets)
        return [pair for result in self._run_local(buckets).values() for pair in result.gradients]

    def release_graphs(self) -> None:
        self._graphs.clear()
        self._stepped_keys.clear()

    def _get_due_buckets(self, layers: Sequence[Layer], due_names: Set[str]) -> _Buckets:
        return [pair for pair in self._runner.get_local_buckets(layers) if not due_names.isdisjoint(pair[0].names)]

    def _run_local(self, buckets: _Buckets) -> dict[Bucket, StepResult]:
        step, results = self._step, {}
        tokens = [step.prepare(*pair) for pair in buckets]
        steady = [pair for pair, token in zip(buckets, tokens, strict=True) if token is not None]
        if steady and self._options.cuda_graph:
            replayed = self._graphs.replay(
                tuple([bucket for bucket, _ in buckets]),
                (tokens, self._get_settings(), self._caps and self._caps.initial_names),
                lambda: [functools.partial(self._run_bucket, *pair) for pair in steady],
            )
            results = {bucket: result for (bucket, _), result in zip(steady, replayed or (), strict=bool(replayed))}
        for bucket, state in buckets:
            if bucket not in results:
                with self._runner.name_errors(bucket):
                    results[bucket] = self._run_bucket(bucket, state)
                self._stepped_keys.add(bucket.key)
            step.finish(bucket, state)
        return results

    def _run_bucket(self, bucket: Bucket, state: BucketState) -> StepResult:
        with disable_grad_inference_and_autocast(bucket.device):
            return self._step.run(bucket, state)

    def _get_logged_scalars(
        self, bucket: Bucket, factors: Factors | None, scalars: Mapping[str, Tensor]
    ) -> Mapping[str, Tensor]:
        if not isinstance(self._step, PenaltyStep):
            return scalars
        with disable_grad_and_autocast(bucket.device):
            return self._step.penalty.compute_logged_scalars(bucket, factors or bucket.stack(), dict(scalars))

    def _get_settings(self) -> dict[str, Any]:
        """A copy of the options that a graph freezes. It reads the caps and ``max_update`` from the device."""
        if (settings := vars(self._options) | {"max_norm": None, "max_update": None}) != self._settings:
            self._settings = copy.deepcopy(settings)
        return self._settings

    def _record_in_user_graph(self, layers: Sequence[Layer], buckets: _Buckets) -> Gradients:
        names = [name for layer in filter(has_shards, layers) for name in layer.names]
        for bucket, _ in buckets:
            if not (self._step.is_capturable(bucket) and bucket.key in self._stepped_keys):
                names += bucket.names
        if names:
            raise RuntimeError(
                f"The step of {names} cannot be captured in a CUDA graph. A layer must have taken an eager step under "
                "its present cap, must not be sharded, and in `clip` mode needs algorithm='polynomial' and a matrix "
                "small enough to materialize. Capture only the forward and backward passes, or use `exclude`."
            )
        self.is_in_user_graph = True
        _USER_GRAPH_STATES.append((self._step, [state for _, state in buckets]))
        return [pair for bucket, state in buckets for pair in self._run_bucket(bucket, state).gradients]

"""Which gradients are projected, and when."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.clip import Clip
from lightning_spectral.control.closures import StepArguments, extend_closure, get_closure
from lightning_spectral.control.gradient_projection import sharded
from lightning_spectral.control.gradient_projection.step import OutwardStep
from lightning_spectral.control.options import CapOptions
from lightning_spectral.control.penalty_gradients import get_local_gradient
from lightning_spectral.control.runner import BucketRunner
from lightning_spectral.control.step import Gradients
from lightning_spectral.control.step_runner import StepRunner
from lightning_spectral.distributed.executor import has_shards
from lightning_spectral.layers.bucket import create_buckets, disable_grad_inference_and_autocast
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.optimizers import get_optimizer_layout, get_parameter_ids
from lightning_spectral.layers.tracker import LayerTracker


class GradientProjection:
    """Projects the gradients that an optimizer is about to use: accumulated, reduced, penalized and clipped.

    The projection is homogeneous in the gradient, so it needs no loss scale.

    Args:
        get_layers: Returns the layers that are capped now.
    """

    def __init__(
        self,
        options: CapOptions,
        clip: Clip,
        caps: CapTable,
        tracker: LayerTracker,
        runner: BucketRunner,
        get_layers: Callable[[], Sequence[Layer]],
        warn: Callable[[str], None],
    ) -> None:
        self._options, self._caps, self._tracker, self._runner = options, caps, tracker, runner
        self._get_layers, self._step = get_layers, OutwardStep(clip, caps)
        self.steps = StepRunner(self._step, runner, options, caps, warn)
        self._claimed_ids: set[int] = set()

    def find_errors(self) -> list[str]:
        optimizers = [x for x in self._tracker.get_optimizers() if isinstance(x, LBFGS)]
        if self._options.project_gradients and any(map(self._tracker.find_stepped_ids, optimizers)):
            return ["LBFGS estimates curvature from the loss's exact gradients. Pass project_gradients=False."]
        return []

    def begin_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments | None:
        """A step pre-hook. Of nested steps, as with a wrapped optimizer, only the first projects a gradient."""
        if not (ids := self._get_parameter_ids(optimizer)):
            return None
        claimed_ids: set[int] = set()

        def project() -> None:
            claimed_ids.update(ids - self._claimed_ids)
            self._claimed_ids |= claimed_ids
            if claimed_ids:
                self._project(claimed_ids)

        if get_closure(args, kwargs):
            return extend_closure(args, kwargs, project)
        project()
        return None

    def end_step(self, optimizer: Optimizer) -> None:
        if self._claimed_ids:
            self._claimed_ids -= get_parameter_ids(optimizer)

    def _get_parameter_ids(self, optimizer: Optimizer) -> frozenset[int]:
        """Those of the parameters of ``optimizer`` whose gradients are projected while their layers are capped."""
        tracker = self._tracker
        if not self._options.project_gradients or isinstance(optimizer, LBFGS):
            return frozenset()

        def find() -> frozenset[int]:
            layers = [x for x in tracker.selection.layers if x in tracker.readable and not x.unsupported_reason]
            buckets = [x for x in create_buckets(layers) if x.can_materialize]
            return frozenset(id(p) for bucket in buckets for p in bucket.parameters) & get_parameter_ids(optimizer)

        return tracker.get_or_compute(("projected", get_optimizer_layout([optimizer])), find)

    def _project(self, parameter_ids: set[int]) -> None:
        layers, step = self._get_layers(), self._step
        step.gradients = gradients = {
            id(p): get_local_gradient(p)
            for layer in layers
            for p in layer.parameters
            if id(p) in parameter_ids and p.requires_grad and p.grad is not None and not p.grad.is_sparse
        }
        due = {x.id: x for x in layers if any(id(p) in gradients for p in x.parameters)}
        try:
            _subtract(self.steps.run_unsharded(layers, due.keys()), gradients)
            if self._tracker.is_sharded:
                with disable_grad_inference_and_autocast(self._runner.executor.device):
                    self._project_sharded(layers, {name: x for name, x in due.items() if has_shards(x)})
        finally:
            step.gradients = {}

    def _project_sharded(self, layers: Sequence[Layer], due: dict[str, Layer]) -> None:
        gradients = self._step.gradients
        for bucket, state in self._runner.get_shard_buckets(layers):
            if [due.pop(name) for name in bucket.names if name in due]:
                _subtract(sharded.compute_on_shards(bucket, state, self._caps.get_tensor(bucket), gradients), gradients)
        for layer in due.values():
            _subtract(sharded.compute_gathered(layer, self._step), gradients)


def _subtract(components: Gradients, gradients: Mapping[int, Tensor]) -> None:
    """The tensors are grouped by dtype, because one mismatch would make the whole call launch a kernel for each."""
    groups: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for parameter, component in components:
        if (gradient := gradients.get(id(parameter))) is not None:
            assert isinstance(component, Tensor)
            targets, values = groups.setdefault((gradient.dtype, component.dtype), ([], []))
            targets.append(gradient)
            values.append(component.to(gradient.device))
    for targets, values in groups.values():
        torch._foreach_sub_(targets, values)

"""Giving a penalty the strength that it would have in the loss.

Adding to the loss in a hook goes wrong under accumulation, loss scaling and DDP. So the penalty's gradient is taken
apart from the loss's and added to ``.grad`` straight after the backward pass, where unscaling, clipping and fused
optimizers treat it like the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.penalties import Penalty, PenaltyResult
from lightning_spectral.control.step import BucketStep, Gradients, StepResult
from lightning_spectral.distributed.executor import write_bucket
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.optimizers import get_parameter_ids, get_parameters
from lightning_spectral.layers.shards import get_local_tensor, is_sharded
from lightning_spectral.operators.base import Factors

LossScale = float | Tensor

_MAX_MATERIALIZED_ENTRIES = 2**22
"""On an accelerator, a bucket up to this size forms its gradients, so that one launch adds them all."""


class PenaltyStep(BucketStep):
    """Computes a penalty's gradients, and changes no weight."""

    def __init__(self, penalty: Penalty) -> None:
        self.penalty = penalty

    @override
    def compute(self, bucket: Bucket, factors: Factors, state: BucketState) -> PenaltyResult:
        return self.penalty.compute_gradients(bucket, factors, state)

    @override
    def run(self, bucket: Bucket, state: BucketState) -> StepResult:
        scalars, gradients = self.compute(bucket, factors := bucket.stack(), state)
        is_small = devices.is_launch_bound(bucket.device) and factors[0].numel() <= _MAX_MATERIALIZED_ENTRIES
        if is_small and isinstance(gradients, LowRankProduct):
            gradients = (gradients.materialize(),)
        pairs: Gradients = []
        write_bucket(bucket, gradients, lambda *columns: pairs.extend(zip(*columns, strict=True)))
        return StepResult(scalars, pairs)


class PenaltyGradients:
    """Adds the penalty to ``.grad`` once for each optimizer step. ``scale`` is the factor that the loss carries.

    Args:
        get_layers: Returns the layers that have a penalty now.
        compute_fn: Returns the nonzero gradients of the parameters whose ids it is given.
    """

    def __init__(self, get_layers: Callable[[], Sequence[Layer]], compute_fn: Callable[[set[int]], Gradients]) -> None:
        self._get_layers, self._compute_fn = get_layers, compute_fn
        self._window_gradients: Gradients | None = None
        self._penalized: dict[int, tuple[Tensor, int]] = {}
        self._added: Gradients = []
        self._is_zeroed: dict[int, Tensor] = {}

    def add_fraction(self, scale: LossScale) -> None:
        """After each backward pass of an accumulation window of known length. The gradients are computed once."""
        if self._window_gradients is None:
            self._window_gradients = self._compute_fn(set(self._get_parameters()))
        _add(self._window_gradients, scale)

    def add_to_reached(self, scale: LossScale) -> None:
        """After any other backward pass. A layer that it did not reach may belong to another optimizer."""
        for pair in self._added:
            if (is_zeroed := self._is_zeroed.pop(id(pair[0]), None)) is not None:
                _add([pair], is_zeroed * scale)
        self._add_once(lambda parameter: parameter.grad is not None, scale)

    def add_to_remaining(self, optimizer: Optimizer, scale: LossScale) -> None:
        """Before a step, for the parameters of ``optimizer`` that do not have their penalty yet."""
        if any(parameter.grad is not None for parameter in get_parameters(optimizer)):
            ids = get_parameter_ids(optimizer)
            self._add_once(lambda parameter: id(parameter) in ids, scale)

    def is_applied_to(self, layer: Layer) -> bool:
        """Whether the gradient of ``layer`` has received its penalty since the last ``reset``."""
        return self._window_gradients is not None or any(id(p) in self._penalized for p in layer.parameters)

    def detect_zeroed(self) -> None:
        """Before a further backward pass. ``zero_grad`` removes the penalty with the rest of the gradient.

        Only the device knows whether a gradient that still exists is zero, so ``add_to_reached`` multiplies by that.
        """
        self._keep({key for key, entry in self._penalized.items() if _may_keep_penalty(*entry)})
        self._is_zeroed = {id(p): get_local_gradient(p).any().logical_not().float() for p, _ in self._added}

    def reset(self, optimizer: Optimizer) -> None:
        """The gradients of ``optimizer`` have been used, so the next ones need a new penalty."""
        self._window_gradients = None
        if self._penalized:
            self._keep(self._penalized.keys() - get_parameter_ids(optimizer))

    def _keep(self, parameter_ids: set[int]) -> None:
        self._penalized = {key: self._penalized[key] for key in parameter_ids}
        self._added = [pair for pair in self._added if id(pair[0]) in parameter_ids]

    def _get_parameters(self) -> dict[int, Tensor]:
        return {id(p): p for layer in self._get_layers() for p in layer.parameters if p.requires_grad}

    def _add_once(self, is_due: Callable[[Tensor], bool], scale: LossScale) -> None:
        if due := {key: p for key, p in self._get_parameters().items() if key not in self._penalized and is_due(p)}:
            _add(gradients := self._compute_fn(set(due)), scale)
            self._penalized |= {key: (parameter, parameter._version) for key, parameter in due.items()}
            self._added += gradients


def get_loss_scale(scaler: Any, device: torch.device) -> LossScale:
    """The scale of a ``GradScaler``, or 1 for None. Its own ``get_scale`` would wait for the device."""
    return 1.0 if scaler is None else scaler.scale(torch.ones((), dtype=torch.float32, device=device))


def _add(gradients: Gradients, scale: LossScale) -> None:
    targets, dense = [], []
    for parameter, gradient in gradients:
        target = get_local_gradient(parameter)
        if isinstance(gradient, LowRankProduct) and target.dtype == gradient.left.dtype:
            if isinstance(scale, Tensor):
                gradient = LowRankProduct(gradient.left * scale.to(target.device), gradient.right)
            gradient.add_to(target.unflatten(0, (len(gradient.left), -1)), 1 if isinstance(scale, Tensor) else scale)
            continue
        gradient = gradient if isinstance(gradient, Tensor) else gradient.materialize().flatten(0, 1)
        if isinstance(scale, Tensor) or target.dtype == torch.float16 or gradient.device != target.device:
            target.add_(gradient.to(target.device) * (scale.to(target.device) if isinstance(scale, Tensor) else scale))
        else:
            targets.append(target)
            dense.append(gradient)
        if target.dtype == torch.float16:
            # No scaler would catch this overflow, and the optimizer would turn it into NaN.
            target.clamp_(-torch.finfo(target.dtype).max, torch.finfo(target.dtype).max)
    if targets and not isinstance(scale, Tensor):
        torch._foreach_add_(targets, dense, alpha=scale)


def get_local_gradient(parameter: Any) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif is_sharded(parameter) and parameter.grad.placements != parameter.placements:
        # Tensor parallelism can leave a sum over the ranks undone, which would count the penalty on each.
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return get_local_tensor(parameter.grad)


def _may_keep_penalty(parameter: Any, version: int) -> bool:
    """A closure may move the weights, and then a zeroed gradient needs a new penalty. Only that case reads."""
    if parameter.grad is None or parameter._version == version:
        return parameter.grad is not None
    found = parameter.grad.any()
    return bool(found.full_tensor() if is_sharded(found) else found)

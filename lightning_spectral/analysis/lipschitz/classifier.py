"""A frozen copy of a classifier that bounds the distance from an input to the decision boundary."""

import math
from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor, fx, nn

from lightning_spectral.analysis.lipschitz.enclosures import ROUND_UP
from lightning_spectral.analysis.lipschitz.layers import bound_dense_norm
from lightning_spectral.analysis.lipschitz.propagation import propagate_bounds
from lightning_spectral.analysis.lipschitz.rearranging import compute_joint_bound
from lightning_spectral.analysis.lipschitz.relations import get_enclosure
from lightning_spectral.analysis.lipschitz.signals import Signal
from lightning_spectral.analysis.lipschitz.tracing import ReshapingInterpreter
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.layers.bucket import disable_grad_and_autocast

_LOGIT_ROUNDING = 1e-10
_MIN_DISTANCE = 1e-140


class ProvenClassifier:
    """Takes logits and bounds from one copy of the graph and its weights, so the two stay consistent.

    The logits are computed in float64: in the model's precision, rounding error could be counted as margin.
    """

    def __init__(self, model: nn.Module, example: Tensor) -> None:
        self._trace, values = propagate_bounds(model, (example,))
        shapes = [tuple(node.meta["val"].shape) for node in self._trace.outputs]
        if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != len(example) or shapes[0][1] < 2:
            raise ValueError(
                f"The model must return one tensor of logits, ({len(example)}, classes) with at least 2 classes, "
                f"got {', '.join(map(str, shapes))}. For a single logit z, return cat([zeros_like(z), z], 1)."
            )
        self.class_count = shapes[0][1]
        device = get_work_device(example.device)
        with disable_grad_and_autocast(device):
            self._margin_bounds = _compute_margin_bounds(values[self._trace.outputs[0]], self.class_count).to(device)
            constants = {node: value for node, value in values.items() if not isinstance(value, Signal)}
            self._constants = {node: fx.node.map_aggregate(value, _upcast) for node, value in constants.items()}

    def certify(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The predicted class of each input, and an l2 distance below which no perturbation changes it."""
        device = get_work_device(inputs.device)
        with disable_grad_and_autocast(device):
            values = self._constants | {self._trace.inputs[0]: _upcast(inputs.to(device))}
            (logits,) = self._trace.run(values, _Float64Interpreter)
            max_logits, predicted = logits.max(1, keepdim=True)
            margins = max_logits - logits - _LOGIT_ROUNDING * logits.abs().amax(1, keepdim=True)
            radii = (margins / self._margin_bounds[predicted[:, 0]]).scatter(1, predicted, math.inf)
            radii = radii.nan_to_num(nan=0.0, posinf=math.inf).amin(1).clamp(min=0)
            if device != inputs.device:
                nearest = radii.float()
                radii = nearest.where(nearest <= radii, nearest.nextafter(torch.zeros_like(nearest)))
            return predicted[:, 0].to(inputs.device), radii.to(inputs.device)


def _compute_margin_bounds(logits: Signal | Tensor, class_count: int) -> Tensor:
    """Lipschitz bounds on logit i minus logit j. After a dense layer, that is a row of its weight minus another."""
    producer = logits.producer if isinstance(logits, Signal) else None
    if producer and producer.name in ("log_softmax", "_log_softmax") and producer["dim"] in (1, -1):
        logits = producer.source  # It shifts all of an input's logits equally.
    joint_bound = math.sqrt(2) * compute_joint_bound([logits])
    bounds = torch.full((class_count, class_count), joint_bound, dtype=torch.float64, device="cpu")
    if not isinstance(logits, Signal):
        return bounds
    enclosure = get_enclosure(logits)
    if enclosure.kernel and not enclosure.kernel.windows:
        distances = _bound_row_distances(enclosure.kernel.taps)
        bounds = bounds.fmin((abs(enclosure.scale) * distances + math.sqrt(2) * enclosure.remainder) * ROUND_UP)
    if logits.relation and logits.layer and logits.layer.norm is bound_dense_norm:
        ((factor, features),) = logits.relation.terms
        rows, enclosure = logits.layer.weight.double(), get_enclosure(features)
        distances = _bound_row_distances(rows)
        bounds = bounds.fmin(logits.gain * distances)
        if enclosure.kernel and not enclosure.kernel.windows:
            # Unlike the enclosure of the logits, this multiplies the remainder by each pair's own distance.
            linear_bounds = abs(enclosure.scale) * _bound_row_distances(rows @ enclosure.kernel.taps)
            rounding = 2 * (ROUND_UP - 1) * enclosure.magnitude * float(rows.norm(dim=1).max())
            bounds = bounds.fmin(abs(factor) * (linear_bounds + enclosure.remainder * distances + rounding) * ROUND_UP)
    return bounds


def _bound_row_distances(rows: Tensor) -> Tensor:
    distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")
    # The second term covers the rounding in rows that were rescaled and then nearly cancel, and the third underflow.
    return (distances * ROUND_UP + (ROUND_UP - 1) * rows.norm(dim=1).max() + _MIN_DISTANCE).cpu()


def _upcast(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)


class _Float64Interpreter(ReshapingInterpreter):
    @override
    def call_function(self, target: Callable[..., Any] | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda x: torch.float64 if isinstance(x, torch.dtype) else x
        )
        return super().call_function(target, args, kwargs)

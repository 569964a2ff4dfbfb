"""The norm of each parameter and of its gradient at each optimizer step, under any loss scaling and sharding."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype

from lightning_spectral.distributed.communicator import Communicator
from lightning_spectral.layers.optimizers import get_parameters
from lightning_spectral.layers.shards import get_local_tensor, is_sharded

_GRADIENT, _WEIGHT = 0, 1
_BLAS_SIZE = 2**16
"""On a CPU, BLAS reaches memory bandwidth and torch's norm does not. Up to this size, the calls cost more than that."""
_MIN_SQUARED_NORM = 1e-60
"""Added to each squared norm that was read, so that 0 means that there was no reading."""


class NormReadings(NamedTuple):
    """Readings on the host: one row for each optimizer step, and one column for each of ``parameters``.

    Attributes:
        steps: The step of each row's batch.
        optimizer_indices: The optimizer of each row; -1 where only the weights were read.
        has_stepped: False where the step was skipped.
        losses: The loss of each row's batch, averaged over the ranks; 0 if there was none.
        gradient_norms: l2 norms; 0 where there was no reading.
        weight_norms: The same for the parameters, before the step.
    """

    parameters: list[Tensor]
    steps: np.ndarray
    optimizer_indices: np.ndarray
    has_stepped: np.ndarray
    losses: np.ndarray
    gradient_norms: np.ndarray
    weight_norms: np.ndarray

    def get_optimizer_norms(self) -> dict[int, list[float]]:
        """The norm of each optimizer's whole gradient, at the steps that it took or that overflowed."""
        norms: dict[int, list[float]] = {}
        totals = np.linalg.norm(self.gradient_norms, axis=1).tolist()
        for index, has_stepped, total in zip(self.optimizer_indices.tolist(), self.has_stepped, totals, strict=True):
            if has_stepped or not math.isfinite(total):
                norms.setdefault(index, []).append(total)
        return norms


@dataclass
class _Reading:
    """This rank's norms, on the device.

    Attributes:
        parameters: Those whose gradients were read, and then those whose weights were.
        gradient_count: The number of the former.
        groups: Indices into ``parameters``, with their norms.
        scale: The loss scale that the gradients carried, if any.
    """

    optimizer_index: int
    parameters: list[Tensor]
    gradient_count: int
    groups: list[tuple[list[int], Tensor]]
    scale: Tensor | None = None
    has_stepped: bool = False
    step: int = 0
    loss: Tensor | None = None


class GradientMonitor:
    """Keeps the readings on the device, until ``collect_readings`` transfers them all at once.

    Attributes:
        is_active: Whether the next steps are measured.
    """

    def __init__(self, get_optimizers: Callable[[], Sequence[Optimizer]], communicator: Communicator) -> None:
        self._get_optimizers, self._communicator = get_optimizers, communicator
        self.is_active = True
        self._pending: dict[int, _Reading] = {}
        self._batch_readings: list[_Reading] = []
        self._readings: list[_Reading] = []

    def before_step(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        """Read the accumulated, unclipped gradient, which still carries the scale of ``scaler`` if one is given.

        LBFGS calls this many times in a step, and the first call counts.
        """
        if self.is_active and (index := self._find_index(optimizer)) is not None and index not in self._pending:
            self._pending[index] = reading = _read_norms(index, optimizer)
            if scaler is not None:
                # `get_scale` would synchronize with the host.
                reading.scale = scaler.scale(torch.ones(1, dtype=torch.float32, device=self._communicator.device))

    def after_step(self, optimizer: Optimizer) -> None:
        """A raw optimizer has had no ``before_step``, so it is read here."""
        if self.is_active and (index := self._find_index(optimizer)) is not None:
            reading = self._pending.pop(index, None) or _read_norms(index, optimizer)
            reading.has_stepped = True
            self._batch_readings.append(reading)

    def after_batch(self, step: int, loss: object = None) -> None:
        """A step that is still pending was skipped by the scaler, or interrupted."""
        for reading in (*self._batch_readings, *self._pending.values()):
            reading.step = step
            if isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point():
                reading.loss = get_local_tensor(loss).clone()
            if reading.parameters:
                self._readings.append(reading)
        self._pending, self._batch_readings = {}, []

    def read_weights(self, step: int) -> None:
        """Add a reading of the weights alone, where no step follows or a step is read only afterwards."""
        parameters = [p for optimizer in self._get_optimizers() for p in get_parameters(optimizer) if p.requires_grad]
        self._batch_readings.append(_compute_reading(-1, [], [], parameters))
        self.after_batch(step)

    def collect_readings(self, is_local: bool = False) -> NormReadings | None:
        """The readings since the last call, if there are any.

        Every rank must call this, and gets the same result. With ``is_local`` nothing is sent, and the norms of a
        sharded parameter are extrapolated from this rank's shard.
        """
        readings, self._readings = self._readings, []
        if not readings:
            return None
        held = [p for optimizer in self._get_optimizers() for p in get_parameters(optimizer)]
        parameters = list({id(p): p for p in (*held, *(p for x in readings for p in x.parameters))}.values())
        with np.errstate(all="ignore"):
            table = self._create_table(readings, parameters)
            if is_local:
                table[..., :-1] *= list(map(_get_shard_ratio, parameters))
            elif (world_size := self._communicator.world_size) > 1:
                # An entry that several ranks hold is divided among them, so that the terms add up to the squared norm.
                table *= np.array([*map(_count_shards, parameters), 1]) / world_size
                table = self._communicator.all_reduce_sum(torch.from_numpy(table)).numpy(force=True)
        labels = np.array([(x.step, x.optimizer_index, x.has_stepped) for x in readings]).T
        norms = np.sqrt(table[..., :-1])
        return NormReadings(parameters, labels[0], labels[1], labels[2], table[0, :, -1], *norms)

    def _create_table(self, readings: Sequence[_Reading], parameters: Sequence[Tensor]) -> np.ndarray:
        """Squared norms ``(2, readings, parameters + 1)``, with the loss in the last column."""
        device, columns = self._communicator.device, {id(p): column for column, p in enumerate(parameters)}
        tensors = [x for own in readings for x in (*(x for _, x in own.groups), own.scale, own.loss) if x is not None]
        values = iter(torch.cat([tensor.to(device).flatten() for tensor in tensors]).tolist())
        table = np.zeros((2, len(readings), len(parameters) + 1))
        for row, reading in enumerate(readings):
            order = np.concatenate([indices for indices, _ in reading.groups])
            kinds = np.where(order < reading.gradient_count, _GRADIENT, _WEIGHT)
            indices = np.array([columns[id(p)] for p in reading.parameters])[order]
            table[kinds, row, indices] = np.fromiter(values, float, len(order)) ** 2 + _MIN_SQUARED_NORM
            if reading.scale is not None:
                table[_GRADIENT, row, :-1] /= next(values) ** 2
            if reading.loss is not None:
                table[0, row, -1] = next(values)
        return table

    def _find_index(self, optimizer: Optimizer) -> int | None:
        return next((index for index, own in enumerate(self._get_optimizers()) if own is optimizer), None)


def _read_norms(index: int, optimizer: Optimizer) -> _Reading:
    parameters = [p for p in get_parameters(optimizer) if p.grad is not None]
    gradients: list[Any] = [p.grad for p in parameters]
    if all(type(x) is Tensor and not x.is_sparse for x in gradients):
        return _compute_reading(index, parameters, gradients, parameters)
    # A pass over a whole embedding table would cost far more than its sparse step.
    weights = [p for p, gradient in zip(parameters, gradients, strict=True) if not gradient.is_sparse]
    return _compute_reading(
        index, parameters, list(map(_get_local_gradient, parameters, gradients, strict=True)), weights
    )


def _compute_reading(index: int, parameters: list[Tensor], gradients: list[Tensor], weights: list[Tensor]) -> _Reading:
    """Read the local ``gradients`` of ``parameters``, and this rank's shards of ``weights``."""
    shards = weights
    if not all(type(weight) is nn.Parameter for weight in weights):
        # Lazy and quantized weights have no norm.
        weights = [x for x in weights if not is_lazy(x) and type(get_local_tensor(x)) is Tensor]
        shards = list(map(get_local_tensor, weights))
    tensors: list[Any] = gradients + shards
    grouped: Any = _group_tensors_by_device_and_dtype([tensors], with_indices=True) if tensors else {}
    with torch.no_grad():
        groups = [(indices, _compute_norms(group)) for (group,), indices in grouped.values()]
    return _Reading(index, parameters + weights, len(parameters), groups)


def _compute_norms(tensors: list[Tensor]) -> Tensor:
    """One value for each of ``tensors``, which have the same device and dtype."""
    first = tensors[0]
    if first.is_cpu and first.dtype in (torch.float32, torch.float64) and max(map(Tensor.numel, tensors)) > _BLAS_SIZE:
        return torch.stack([entries.dot(entries) for entries in map(torch.flatten, tensors)]).sqrt_()
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.promote_types(first.dtype, torch.float32)))


def _get_local_gradient(parameter: Any, gradient: Any) -> Tensor:
    """This rank's part of ``gradient``, which is sharded like ``parameter``."""
    if gradient.is_sparse:
        return gradient.coalesce().values()
    if is_sharded(gradient) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    return get_local_tensor(gradient)


def _count_shards(parameter: Any) -> int:
    """The number of distinct shards of ``parameter``."""
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True) if is_sharded(parameter) else ()
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def _get_shard_ratio(parameter: Tensor) -> float:
    """The entries of ``parameter`` over those of this rank's shard; 0 if the shard is empty."""
    if not is_sharded(parameter):
        return 1.0
    local_count = get_local_tensor(parameter).numel()
    return parameter.numel() / local_count if local_count else 0.0

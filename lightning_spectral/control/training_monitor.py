"""Which layers training updates, judged from their gradients and values.

``requires_grad`` and an optimizer's parameter list do not tell: a teacher that runs under ``no_grad`` has both, and a
replayed CUDA graph steps an optimizer without calling its hooks.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Set

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_spectral.control.cuda_graph import is_capturing_user_graph
from lightning_spectral.control.summary import describe_unsupported
from lightning_spectral.control.update_schedule import UpdateSchedule
from lightning_spectral.distributed.executor import Executor
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import get_local_tensor
from lightning_spectral.layers.tracker import LayerTracker

_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def compute_checksum(layer: Layer) -> Tensor:
    """The wrapping sum of the bit patterns of this rank's weights, on their device.

    It costs one pass and no host read. Unlike a digest it can collide, so no bound depends on it.
    """
    tensors = [get_local_tensor(parameter) for parameter in layer.parameters]
    reals = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
    bits = [real.view(_INTEGER_DTYPES[real.element_size()]) for real in reals]
    sums = [patterns.sum(dtype=patterns.dtype) for patterns in bits]
    return sums[0] if len(sums) == 1 else torch.stack(sums)


def _record_gradient(ids: set[str], layer_id: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        ids.add(layer_id)


class TrainingMonitor:
    """Collects the evidence by each layer's ``id``. Every rank holds the same sets.

    Comparing checksums, and telling other ranks of an unreduced gradient, both wait for the device. So the first
    batches of an epoch establish each layer's pattern, and later ones rely on it until a batch verifies it.

    Args:
        trained: ``ControlState.trained``, which this updates.
        get_unsupported_reason: Why a layer cannot be controlled, if it cannot.

    Attributes:
        in_first_batch: Whether the first batch has yet to end. Until then, a layer with no entry in ``trained`` is
            presumed to be trained.
    """

    def __init__(
        self,
        tracker: LayerTracker,
        executor: Executor,
        trained: dict[str, bool],
        get_unsupported_reason: Callable[[Layer], str | None],
    ) -> None:
        self._tracker, self._executor, self._trained = tracker, executor, trained
        self._get_unsupported_reason = get_unsupported_reason
        self.in_first_batch = True
        self._with_gradient: set[str] = set()
        self._updated: set[str] = set()
        self._hooked: set[str] = set()
        self._differentiated: set[str] = set()
        self._gradient_hooks: dict[str, list[RemovableHandle]] = {}
        self._checksums: dict[Layer, Tensor | None] = {}
        self._schedules: dict[str, UpdateSchedule] = collections.defaultdict(UpdateSchedule)
        self._without_gradient_on_all_ranks: set[str] = set()
        self._idle: set[str] = set()
        self._epoch, self._verifies, self._has_stepped = 0, False, False

    def is_trained(self, layer: Layer) -> bool:
        """Whether ``layer`` has had a gradient, or a gradient-free method has changed it."""
        return layer.id in self._updated or self._trained.get(layer.id, False)

    def find_unsupported_errors(self, layers: Iterable[Layer]) -> list[str]:
        return describe_unsupported((x, reason) for x in layers if (reason := self._get_unsupported_reason(x)))

    def get_candidate_layers(self) -> tuple[Layer, ...]:
        """The layers that an optimizer can change now. An unsupported one raises when it is unfrozen."""
        tracker = self._tracker
        unreadable = tracker.get_or_compute("unreadable", lambda: set(tracker.selection.layers) - tracker.readable)
        if any(layer.readable for layer in unreadable):
            tracker.refresh()
        layers = tracker.get_optimized_layers()

        def find() -> tuple[Layer, ...]:
            tracker.raise_errors(self.find_unsupported_errors(layers))
            return tuple(layer for layer in layers if layer in tracker.readable)

        return tracker.get_or_compute(("candidates", layers), find)

    def get_trained_layers(self) -> tuple[Layer, ...]:
        """The candidates that are known to be trained. Only these are projected or penalized."""
        candidates = self.get_candidate_layers()

        def find() -> tuple[Layer, ...]:
            layers = tuple(filter(self.is_trained, candidates))
            self._trained.update((layer.id, True) for layer in layers)
            return layers

        return self._tracker.get_or_compute(("trained", candidates, len(self._updated)), find)

    def detect_gradients(self, ids: Set[str] | None = None, *, on_any_rank: bool = False) -> bool:
        """Record which of these layers, by default all, have a gradient. Returns whether one has its first.

        ``on_any_rank`` allows for unreduced gradients. If all the layers in question are idle, which means that an
        earlier step of this epoch gave them none on any rank, it leaves them to a call with reduced gradients.
        """
        if not (without_gradient := self._get_layers_without_gradient()):
            return False
        pending = [layer for layer in without_gradient if ids is None or layer.id in ids]
        pending = [layer for layer in pending if any(p.requires_grad for p in layer.parameters)]
        exchanges = on_any_rank and self._executor.world_size > 1
        exchanges = exchanges and any(self._verifies or layer.id not in self._idle for layer in pending)
        # A gradient that never reaches ``.grad`` is not reduced, so an idle layer's has to wait for an exchange.
        differentiated = self._differentiated if exchanges else self._differentiated - self._idle
        flags = [x.id in differentiated or any(p.grad is not None for p in x.parameters) for x in pending]
        if exchanges:
            flags = self._executor.all_reduce_any(flags)
            self._without_gradient_on_all_ranks = {x.id for x, flag in zip(pending, flags, strict=True) if not flag}
        elif on_any_rank and self._executor.world_size > 1:
            return False
        found = {layer.id for layer, flag in zip(pending, flags, strict=True) if flag}
        self._with_gradient |= found
        self._updated |= found
        self.remove_gradient_hooks(found)
        return bool(found)

    def register_gradient_hooks(self) -> None:
        """Notice a gradient that never reaches ``.grad``, as one from ``torch.autograd.grad`` does not."""
        for layer in self._get_layers_without_gradient():
            parameters = [p for p in layer.parameters if p.requires_grad]
            if parameters and layer.id not in self._gradient_hooks and layer in self._tracker.readable:
                record = functools.partial(_record_gradient, self._differentiated, layer.id)
                self._gradient_hooks[layer.id] = [parameter.register_hook(record) for parameter in parameters]

    def remove_gradient_hooks(self, ids: Iterable[str] | None = None) -> None:
        for layer_id in list(self._gradient_hooks) if ids is None else ids:
            for handle in self._gradient_hooks.pop(layer_id, ()):
                handle.remove()

    def begin_batch(self, epoch: int, *, calls_step_hooks: bool, verifies: bool) -> None:
        """Checksum the layers that the batch may update with no optimizer hook.

        Args:
            epoch: A new one discards the patterns, which no checkpoint holds, so that a resume is exact.
            calls_step_hooks: Whether a layer whose step has run a hook once will always run it.
            verifies: Whether this batch checks every layer, whatever its pattern.
        """
        if epoch != self._epoch:
            self._schedules.clear()
            self._idle.clear()
        elif self._has_stepped:
            self._idle |= self._without_gradient_on_all_ranks
        self._epoch, self._verifies, self._has_stepped = epoch, verifies, False
        self._without_gradient_on_all_ranks = set()
        tracker = self._tracker
        hooked = self._hooked if calls_step_hooks else ()
        layers = tracker.get_or_compute(
            ("unhooked", len(hooked)), lambda: [x for x in tracker.selection.layers if x.id not in hooked]
        )
        layers = [x for x in layers if any(p.requires_grad for p in x.parameters) and x in tracker.readable]
        if layers and not self.in_first_batch:
            layers = list(filter(self._get_trainable_layers().__contains__, layers))
        self._checksums = {
            layer: compute_checksum(layer) if verifies or self._schedules[layer.id].predict_update() is None else None
            for layer in layers
            if not layer.unsupported_reason
        }

    def refresh_checksum(self, layer: Layer) -> None:
        """Call this after a write to ``layer`` that is not training's."""
        if self._checksums.get(layer) is not None:
            self._checksums[layer] = compute_checksum(layer)

    def record_step(self, ids: frozenset[str]) -> frozenset[str]:
        """An optimizer's hook has reported a step of these layers. Returns those of them that are trained."""
        self.detect_gradients(ids)

        def find() -> frozenset[str]:
            trained = frozenset(x.id for x in self._tracker.selection.layers if x.id in ids and self.is_trained(x))
            self._hooked |= trained
            return trained

        trained = self._tracker.get_or_compute(("stepped", ids, len(self._updated)), find)
        for layer in [layer for layer in self._checksums if layer.id in trained]:
            del self._checksums[layer]
            self._schedules[layer.id].record_hook()
            if is_capturing_user_graph():
                # Any later batch may replay this step.
                del self._schedules[layer.id]
        self._has_stepped |= bool(trained)
        return trained

    def find_unreported_updates(self) -> list[Layer]:
        """The layers that have changed since ``begin_batch`` with no ``record_step``, on any rank."""
        checksums, self._checksums = self._checksums, {}
        if not (pending := list(filter(self._get_trainable_layers().__contains__, checksums)) if checksums else []):
            return []
        flags = {x: (y != compute_checksum(x)).any() for x in pending if (y := checksums[x]) is not None}
        has_changed = {}
        if flags:
            stacked = torch.stack([flag.to(self._executor.device) for flag in flags.values()])
            has_changed = dict(zip(flags, self._executor.all_reduce_any(stacked), strict=True))
        updated = [x for x in pending if has_changed.get(x, self._schedules[x.id].predict_update())]
        for layer in pending:
            self._schedules[layer.id].record_batch_without_hook(has_changed.get(layer))
        self._has_stepped |= bool(updated)
        return updated

    def mark_trained(self, layers: Iterable[Layer]) -> None:
        self._updated.update(layer.id for layer in layers)

    def end_first_batch(self) -> list[Layer]:
        """End the presumption. Returns the candidates that were not trained."""
        self.in_first_batch = False
        self.get_trained_layers()
        for layer in self._tracker.selection.layers:
            self._trained.setdefault(layer.id, False)
        return [layer for layer in self.get_candidate_layers() if not self.is_trained(layer)]

    def _get_layers_without_gradient(self) -> list[Layer]:
        tracker, ids = self._tracker, self._with_gradient
        return tracker.get_or_compute(
            ("no gradient", len(ids)), lambda: [x for x in tracker.selection.layers if x.id not in ids]
        )

    def _get_trainable_layers(self) -> set[Layer]:
        """The layers whose change counts as training. Beside layers that get gradients, a moving average's does not."""
        tracker, layers = self._tracker, self._tracker.get_optimized_layers()

        def find() -> set[Layer]:
            groups = [x for x in tracker.group_by_optimizer(layers) if self._with_gradient.isdisjoint(y.id for y in x)]
            return set(filter(self.is_trained, tracker.selection.layers)).union(*groups)

        return tracker.get_or_compute(("trainable", layers, len(self._with_gradient), len(self._updated)), find)

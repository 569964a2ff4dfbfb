"""Keeping the selection of layers up to date while the model and its optimizers change."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_spectral.layers.adapter_history import AdapterHistory
from lightning_spectral.layers.adapters import get_adapter_state
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.layer_options import DEFAULT_LAYER_OPTIONS, LayerOptions
from lightning_spectral.layers.optimizers import get_optimized_ids, get_optimizer_layout, get_parameters, is_optimized
from lightning_spectral.layers.selection import LayerSelection, raise_if_errors, select_layers
from lightning_spectral.layers.shards import is_sharded, reshard
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Operator

_MAX_CACHE_SIZE = 32


class LayerTracker:
    """The layers of ``model`` that the patterns select, and which of them an optimizer can change.

    Args:
        owner: The class name that error messages start with.
        stepped: The ``id`` of each layer that an optimizer has changed. The owner of the set updates it.

    Attributes:
        selection: The selected layers and the weights left out. It is empty until the first ``refresh``.
        readable: The selected layers that had values at that time.
        adapters: The adapters that an optimizer has held while they were active.
        filter_selection: Removes further layers from a new selection.
    """

    def __init__(
        self,
        owner: str,
        model: nn.Module,
        get_optimizers: Callable[[], Sequence[Optimizer]],
        include: Sequence[str],
        exclude: Sequence[str],
        stepped: set[str],
        options: LayerOptions = DEFAULT_LAYER_OPTIONS,
    ) -> None:
        self.owner, self.model, self.get_optimizers = owner, model, get_optimizers
        self.include, self.exclude, self.stepped, self.options = include, exclude, stepped, options
        self.filter_selection: Callable[[LayerSelection], LayerSelection] = lambda selection: selection
        self.selection = LayerSelection()
        self.readable: set[Layer] = set()
        self.adapters = AdapterHistory()
        reshard(model)
        self.is_sharded = any(map(is_sharded, model.parameters()))
        self._parameters: list[Tensor] = []
        self._structure: list[tuple[str, int, type]] | None = None
        self._cache: dict[Hashable, Any] = {}

    def refresh(self) -> None:
        """Select the layers again if the model's parameters have changed."""
        if self._get_structure() != self._structure or self.has_new_frozen_factors() or self._has_new_adapter_states():
            self.reselect()

    def refresh_adapters(self) -> None:
        """Select the layers again if an adapter has been switched, merged, unmerged or given another scaling."""
        if self._has_new_adapter_states():
            self.reselect()

    def refresh_and_trace(self) -> None:
        """``refresh``, and trace each layer that has its own ``forward`` again."""
        self.refresh()
        if not all(layer.matches_traced_forward() for layer in self.selection.layers):
            self.reselect()

    def reselect(self) -> None:
        self._structure, self._cache = self._get_structure(), {}
        self.selection = self.filter_selection(select_layers(self.model, self.include, self.exclude, self.options))
        for layer, operator in self._get_factored_operators():
            layer.operator = operator
        self._parameters = [parameter for layer in self.selection.layers for parameter in layer.parameters]
        self.readable = {layer for layer in self.selection.layers if layer.readable}
        self.adapters.remove_deleted(self.model)

    def has_new_frozen_factors(self) -> bool:
        """Whether one factor of a layer has been frozen or unfrozen without the other, since the selection."""
        return any(layer.operator != operator for layer, operator in self._get_factored_operators())

    def get_optimized_layers(self) -> tuple[Layer, ...]:
        """The selected layers that an optimizer can change now, or that are in ``stepped``."""

        def find_layers() -> tuple[Layer, ...]:
            optimized = get_optimized_ids(optimizers)
            return tuple(
                layer
                for layer in self.selection.layers
                if layer.id in self.stepped or any(is_optimized(parameter, optimized) for parameter in layer.parameters)
            )

        optimizers, unfrozen = self.get_optimizers(), bytes([p.requires_grad for p in self._parameters])
        return self.get_or_compute((unfrozen, frozenset(self.stepped), get_optimizer_layout(optimizers)), find_layers)

    def find_stepped_ids(self, optimizer: Optimizer) -> frozenset[str]:
        """The ``id`` of each selected layer that the last step of ``optimizer`` may have changed."""
        parameters = get_parameters(optimizer)
        # Some optimizers clear the gradients in their step, or need none.
        stepped = [p for p in parameters if p.grad is not None] or [p for p in parameters if p.requires_grad]
        return self.find_layer_ids(frozenset(map(id, stepped)))

    def find_layer_ids(self, parameter_ids: frozenset[int]) -> frozenset[str]:
        """The ``id`` of each selected layer that holds one of these parameters."""
        layers = (x for x in self.selection.layers if not parameter_ids.isdisjoint(map(id, x.parameters)))
        return self.get_or_compute(parameter_ids, lambda: frozenset(layer.id for layer in layers))

    def group_by_optimizer(self, layers: Sequence[Layer]) -> list[tuple[Layer, ...]]:
        def find_groups() -> list[tuple[Layer, ...]]:
            indices = {id(p): index for index, own in enumerate(self.get_optimizers()) for p in get_parameters(own)}
            groups: dict[int | None, list[Layer]] = {}
            for layer in layers:
                groups.setdefault(indices.get(id(layer.parameters[0])) if layer.parameters else None, []).append(layer)
            return list(map(tuple, groups.values()))

        return self.get_or_compute(("groups", tuple(layers)), find_groups)

    def find_shared_layers(self, others: Sequence[LayerTracker]) -> list[str]:
        """The ``id`` of each selected layer that has a parameter in the selection of one of ``others``."""
        ids = {id(parameter) for other in others for parameter in other._parameters}
        return [layer.id for layer in self.selection.layers if not ids.isdisjoint(map(id, layer.parameters))]

    def find_empty_selection_errors(self) -> list[str]:
        if not self.selection.layers:
            return [
                "it has no supported layer that is selected. Check `include` and `exclude`, or see `register_layer`."
            ]
        if not self.include and not self.get_optimized_layers():
            return ["none of its supported layers is being trained. Name those to be unfrozen later in `include`."]
        return []

    def raise_errors(self, errors: Sequence[str]) -> None:
        """Raise one ``ValueError`` that lists ``errors``, if there are any."""
        raise_if_errors(f"{self.owner} cannot act on this {type(self.model).__name__}", errors)

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """The cached result of ``compute`` for ``key``. A new selection clears the cache."""
        if (value := self._cache.get(key)) is None:
            if len(self._cache) >= _MAX_CACHE_SIZE:
                self._cache.clear()
            self._cache[key] = value = compute()
        return value

    def _get_adapted_layers(self) -> list[Layer]:
        return self.get_or_compute("adapted", lambda: [x for x in self.selection.layers if x.adapter_state])

    def _has_new_adapter_states(self) -> bool:
        return any(layer.adapter_state != get_adapter_state(layer.module) for layer in self._get_adapted_layers())

    def _get_structure(self) -> list[tuple[str, int, type]]:
        if self.is_sharded:
            reshard(self.model)
        return [(name, id(parameter), type(parameter)) for name, parameter in self.model.named_parameters()]

    def _get_factored_operators(self) -> list[tuple[Layer, Operator]]:
        layers = self.get_or_compute("factored", lambda: [x for x in self.selection.layers if len(x.parameters) > 1])
        optimized = get_optimized_ids(self.get_optimizers()) if layers else set()
        return [(layer, self._freeze_untrained_factors(layer, optimized)) for layer in layers]

    def _freeze_untrained_factors(self, layer: Layer, optimized: set[int]) -> Operator:
        trained = [is_optimized(parameter, optimized) for parameter in layer.parameters]
        operator = layer.operator.with_trained_factors(trained)
        if isinstance(operator, Adapted) and any(trained):
            self.adapters.add(layer)
        elif isinstance(operator, Adapted) and optimized and not self.adapters.has_trained(layer):
            # Such as a reference policy's adapter, in a layer that is trained through another one.
            return dataclasses.replace(operator, frozen=frozenset(range(len(trained))))
        return operator

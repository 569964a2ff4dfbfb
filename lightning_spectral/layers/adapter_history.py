"""The adapters that have been trained. One that is switched off is still saved, averaged and moved by momentum."""

from collections.abc import Sequence

from torch import nn

from lightning_spectral.layers.layer import Layer


class AdapterHistory:
    """Holds one ``Layer`` for each combination of adapters that was active while an optimizer held it."""

    def __init__(self) -> None:
        self._layers: dict[tuple[int, ...], Layer] = {}

    def add(self, layer: Layer) -> None:
        self._layers[tuple(map(id, layer.parameters))] = layer

    def has_trained(self, layer: Layer) -> bool:
        return tuple(map(id, layer.parameters)) in self._layers

    def remove_deleted(self, model: nn.Module) -> None:
        ids = set(map(id, model.parameters())) if self._layers else set()
        self._layers = {key: layer for key, layer in self._layers.items() if ids.issuperset(key)}

    def remove_superseded(self, active: Sequence[Layer]) -> None:
        """Remove each inactive combination that shares a trained factor with ``active``, which it must not limit."""
        trained = {id(x) for layer in active for x in layer.operator.drop_frozen(layer.parameters)}
        for layer in self.find_inactive(active):
            if not trained.isdisjoint(map(id, layer.operator.drop_frozen(layer.parameters))):
                del self._layers[tuple(map(id, layer.parameters))]

    def find_inactive(self, active: Sequence[Layer]) -> list[Layer]:
        """The other combinations of the layers in ``active`` that can be written."""
        keys = {layer.id: tuple(map(id, layer.parameters)) for layer in active}
        layers = [x for key, x in self._layers.items() if keys.get(x.id, key) != key and not x.unsupported_reason]
        # A merged adapter is subtracted from the base again, so it has to keep its values until then.
        return [layer for layer in layers if not layer.module.merged]

"""Undoing the first projection of a layer that turns out not to be trained.

The first validation and the first forward pass need projected weights before any gradient shows which layers are
trained. So a layer that starts over its cap is projected provisionally, and its original weights stay in host memory
until the first batch ends.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.training_monitor import TrainingMonitor, compute_checksum
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import get_local_tensor


def copy_weights(layer: Layer) -> list[Tensor]:
    """This rank's part of the layer's parameters, in host memory."""
    return [get_local_tensor(parameter).to("cpu", copy=True) for parameter in layer.parameters]


class ProvisionalLayer:
    """A layer that has just got a cap, before it is known to be trained. Its methods involve no other rank.

    Args:
        original_weights: Its weights before the projection, or None if it was under its cap.
    """

    def __init__(self, layer: Layer, original_weights: list[Tensor] | None) -> None:
        self.layer, self._checksum = layer, compute_checksum(layer).cpu()
        self._original_weights, self._projected_weights = (
            original_weights or [],
            copy_weights(layer) if original_weights else [],
        )

    def is_overwritten(self) -> bool:
        """Whether other code has loaded, updated or cast the weights since."""
        return not torch.equal(self._checksum, compute_checksum(self.layer).cpu())

    def restore(self) -> None:
        """Write the original weights, unless that would discard another write. A cast is none."""
        for index, (original, projected) in enumerate(
            zip(self._original_weights, self._projected_weights, strict=True)
        ):
            current = get_local_tensor(self.layer.parameters[index])
            if torch.equal(current, projected.to(current)):
                current.copy_(original)


class ProvisionalLayers:
    """The layers that have a cap on presumption, by ``id``.

    Attributes:
        has_batch_started: Whether the first batch has started.
    """

    def __init__(self, caps: CapTable, monitor: TrainingMonitor) -> None:
        self._caps, self._monitor = caps, monitor
        self.has_batch_started = False
        self._entries: dict[str, ProvisionalLayer] = {}

    @property
    def ids(self) -> set[str]:
        return set(self._entries)

    def add(self, layer: Layer, original_weights: list[Tensor] | None) -> None:
        self._entries[layer.id] = ProvisionalLayer(layer, original_weights)

    def find_overwritten_ids(self) -> set[str]:
        return {layer_id for layer_id, entry in self._entries.items() if entry.is_overwritten()}

    def release(self, ids: Iterable[str]) -> list[Layer]:
        """Give these layers their original weights, and remove their caps."""
        entries = [self._entries.pop(layer_id) for layer_id in ids]
        for entry in entries:
            entry.restore()
            self._caps.remove_caps(entry.layer.names)
        return [entry.layer for entry in entries]

    def release_untrained(self) -> None:
        """``release`` the layers that are not known to be trained, and make the others' caps final."""
        self.release([x for x, entry in self._entries.items() if not self._monitor.is_trained(entry.layer)])
        self._entries = {}

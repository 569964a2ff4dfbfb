"""The cap that is enforced on each layer."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from lightning_spectral.control.caps import ZERO_LAYER_CAP, Cap, CapRules
from lightning_spectral.control.state import ControlState
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.optimizers import ITERATE_SUFFIX

_LARGE_DROP = 0.95
"""A cap that falls below this fraction of its last value has *dropped*."""


class CapTable:
    """Fills ``state.caps`` from ``rules``. A layer's second iterate in an optimizer has the layer's cap.

    Attributes:
        initial_names: The layers whose cap is their ``"initial"`` one.
    """

    def __init__(self, rules: CapRules, state: ControlState) -> None:
        self.rules, self._state = rules, state
        state.caps, state.bounds = {}, {}
        self.initial_names: frozenset[str] = frozenset()
        self._tensors: dict[tuple[str, torch.device], tuple[list[str], Tensor]] = {}
        self._dropped: set[str] = set()

    def get_rules(self, layers: Iterable[Layer]) -> dict[str, list[Cap]]:
        return {name: caps for x in layers for name, caps in zip(x.names, self.rules.get_caps(x), strict=True)}

    def set_caps(self, layers: Iterable[Layer]) -> None:
        """Give each layer the least of its caps. An ``"initial"`` one has to wait for its ``initial_norms`` entry."""
        enforced, initial_norms, changed = self._state.caps, self._state.initial_norms, set()
        scaled = [pair for x in layers for pair in zip(x.names, self.rules.get_scaled_caps(x), strict=True)]
        for name, caps in scaled:
            if "initial" not in caps or name in initial_norms:
                initial, previous = initial_norms.get(name) or ZERO_LAYER_CAP, enforced.get(name)
                enforced[name] = min(initial if cap == "initial" else cap for cap in caps)
                if enforced[name] != previous:
                    changed.add(name)
                if previous and enforced[name] < _LARGE_DROP * previous:
                    self._dropped.add(name)
        self.initial_names = frozenset(name for name, cap in enforced.items() if cap == initial_norms.get(name))
        # In place, because a CUDA graph may hold the addresses.
        for names, tensor in self._tensors.values():
            if not changed.isdisjoint(names):
                tensor.copy_(self._list_caps(names), non_blocking=True)

    def remove_caps(self, names: Iterable[str]) -> None:
        for name in names:
            self._state.caps.pop(name, None)
            self._state.bounds.pop(name, None)

    def get_initial_mask(self, bucket: Bucket) -> list[bool]:
        """Whether each layer's cap is its ``"initial"`` one."""
        return [name in self.initial_names for name in _get_layer_names(bucket)]

    def get_tensor(self, bucket: Bucket) -> Tensor:
        if (key := (bucket.key, bucket.device)) not in self._tensors:
            with torch.inference_mode(False):
                self._tensors[key] = (names := _get_layer_names(bucket)), self._list_caps(names).to(bucket.device)
        return self._tensors[key][1]

    def has_dropped(self, bucket: Bucket) -> bool:
        """Whether a cap of the bucket's layers has dropped since ``clear_drops``."""
        return bool(self._dropped) and not self._dropped.isdisjoint(bucket.names)

    def clear_drops(self, bucket: Bucket) -> None:
        self._dropped.difference_update(bucket.names)

    def _list_caps(self, names: Iterable[str]) -> Tensor:
        """A layer that has lost its cap gets a new one before its tensor is next used."""
        return torch.tensor([self._state.caps.get(name, math.inf) for name in names], dtype=torch.float64, device="cpu")


def _get_layer_names(bucket: Bucket) -> list[str]:
    return [name.removesuffix(ITERATE_SUFFIX) for name in bucket.names]

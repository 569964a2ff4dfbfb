"""All that a run has to remember, and its stored format."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_spectral.control.bucket_state import LayerState
from lightning_spectral.control.caps import CapRules, MaxNorm
from lightning_spectral.control.migration import migrate_to_format_3
from lightning_spectral.control.options import CapOptions, KyFanOptions
from lightning_spectral.control.state_store import StateStore

FORMAT_VERSION = 3


@dataclass
class ControlState:
    """By layer name, and apart from ``layers`` the same on every rank. It holds no reference to the model.

    Attributes:
        step_count: The number of steps taken, for ``certify_every``.
        trained: Whether this run has trained each layer. One with no entry has not been through a batch.
        unproven: The layers that have been stepped since their last proof.
        initial_norms: What ``"initial"`` stands for in each layer: just above the norm that it started with, or 0.
        proofs: Each layer's latest bounds, by the digest of the weights.
        starting_max_norm: The value of ``max_norm`` when the run started.
        layers: The state of the projector or the penalty.
        caps: The cap that is enforced on each layer. It is not stored.
        bounds: The last proven bound on each layer's own weights. It is not stored.
        attention_bounds: The last proven bound on each limited attention's logits. It is not stored.
    """

    step_count: int = 0
    trained: dict[str, bool] = field(default_factory=dict)
    unproven: set[str] = field(default_factory=set)
    initial_norms: dict[str, float] = field(default_factory=dict)
    proofs: dict[str, dict[str, float]] = field(default_factory=dict)
    starting_max_norm: MaxNorm | None = None
    layers: StateStore = field(default_factory=StateStore)
    caps: dict[str, float] = field(default_factory=dict)
    bounds: dict[str, float] = field(default_factory=dict)
    attention_bounds: dict[str, float] = field(default_factory=dict)

    def to_dict(self, options: CapOptions | KyFanOptions) -> dict[str, Any]:
        """A copy in tensors and primitives, which ``torch.load(weights_only=True)`` accepts."""
        stored: dict[str, Any] = {"steps": self.step_count, "trained": self.trained, "unproven": sorted(self.unproven)}
        if isinstance(options, CapOptions):
            max_norm = {"start": self.starting_max_norm, "current": CapRules(options.max_norm).max_norm}
            stored |= {"initial_norms": self.initial_norms, "proofs": self.proofs, "max_norm": max_norm}
        layers = {name: vars(row) for name, row in self.layers.get_rows().items()}
        return {"version": FORMAT_VERSION, **copy.deepcopy(stored), "layers": layers}

    def load_dict(self, stored: Mapping[str, Any], options: CapOptions | KyFanOptions, owner: str) -> None:
        """Continue from ``stored``. An assignment to ``max_norm`` that it holds is applied to ``options``."""
        if (version := stored.get("version")) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"The checkpoint's {owner} state has format {version!r}, and this release reads formats 1 to "
                f"{FORMAT_VERSION}. Use the release of lightning_spectral that wrote it, or load only the weights."
            )
        stored = copy.deepcopy(stored if version == FORMAT_VERSION else migrate_to_format_3(stored))
        self.step_count, self.trained, self.unproven = stored["steps"], stored["trained"], set(stored["unproven"])
        self.layers = StateStore({name: LayerState(**row) for name, row in stored["layers"].items()})
        if isinstance(options, CapOptions):
            self.proofs, self.initial_norms = stored["proofs"], self.initial_norms | stored["initial_norms"]
            # The same program continues its schedule. Any other value is a deliberate change, and takes precedence.
            self.starting_max_norm, max_norm = CapRules(options.max_norm).max_norm, stored.get("max_norm", {})
            if self.starting_max_norm in max_norm.values():
                self.starting_max_norm, options.max_norm = max_norm["start"], max_norm["current"]

"""The settings of one training run."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Trial:
    """One training run. A result is cached under the settings that differ from these defaults.

    Attributes:
        norm: The scale of ``spectral_norm`` or the cap of ``clip``. A tuple has one cap per controlled layer.
        other_lr: The learning rate of the parameters that are not controlled. The default is ``lr``.
        starts_at_cap: Scale each controlled matrix to ``norm`` before training, as ``spectral_norm`` does.
    """

    task: str
    steps: int
    lr: float
    optimizer: str = "adamw"
    control: Literal["none", "spectral_norm", "clip"] = "none"
    norm: float | tuple[float, ...] | None = None
    project_gradients: bool = False
    max_update: float | None = None
    other_lr: float | None = None
    starts_at_cap: bool = False
    seed: int = 0

    def get_settings(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}

    def scale_lr(self, factor: float) -> Trial:
        return replace(self, lr=float(f"{factor * self.lr:.6g}"))

    def describe_arm(self) -> str:
        parts = [{"none": "no cap"}.get(self.control, f"`{self.control}`")]
        if self.project_gradients:
            parts.append("projected")
        if self.max_update:
            parts.append(f"`max_update={self.max_update:g}`")
        if self.other_lr:
            parts.append("other rates fixed")
        if self.starts_at_cap:
            parts.append("started at the cap")
        return ", ".join(parts)

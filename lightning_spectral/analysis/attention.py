"""Bounding the logits of every attention layer of a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from lightning_spectral.layers.attention.bucket import create_attention_buckets
from lightning_spectral.layers.attention.selection import select_attention

BOUND_TAG = "attention_logit_bound"


@dataclass(frozen=True)
class AttentionReport:
    """Proven bounds on the absolute attention logits, for any input. A bound is NaN if a weight is not finite.

    Attributes:
        head_bounds: The bound of each query head, by the attention's name.
        left_out: Each attention that has no bound, with the reason.
    """

    head_bounds: dict[str, list[float]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def bounds(self) -> dict[str, float]:
        """The largest bound among each attention's heads."""
        return {name: _find_max(bounds) for name, bounds in self.head_bounds.items()}

    def scalars(self) -> dict[str, float]:
        """Each attention's bound by its tag, and the model's largest if no attention is left out."""
        scalars = {f"{name}/{BOUND_TAG}": bound for name, bound in self.bounds.items()}
        return scalars | ({f"max_{BOUND_TAG}": _find_max([*scalars.values()])} if scalars and not self.left_out else {})


def audit_attention(
    model: nn.Module, include: Sequence[str], exclude: Sequence[str], device: torch.device | None = None
) -> AttentionReport:
    """If ``model`` is sharded, every rank must call this."""
    selection = select_attention(model, include, exclude)
    bounds: dict[str, list[float]] = {}
    for bucket in create_attention_buckets(selection.layers):
        bounds |= zip(bucket.names, bucket.bound_logits(device).flatten(1).tolist(), strict=True)
    left_out = {name: reason for name, (_, reason) in selection.unsupported.items()}
    return AttentionReport({layer.name: bounds[layer.name] for layer in selection.layers}, left_out)


def _find_max(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else max(values)

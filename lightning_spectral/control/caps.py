"""Reading ``max_norm``: which cap each layer gets."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from lightning_spectral.layers.selection import Layer, LayerSelection, is_within
from lightning_spectral.layers.split import omit_parts
from lightning_spectral.nn import checks
from lightning_spectral.nn.patterns import describe_unmatched
from lightning_spectral.operators.base import Factors, Operator

Cap = float | Literal["initial"]

MaxNorm = Cap | dict[str, Cap | None]

SCALINGS = ("none", "rms")

ZERO_LAYER_CAP = 1.0
"""The ``"initial"`` cap of a layer that starts at zero, which could learn nothing under a cap of zero."""

_ESTIMATE_ERROR = 1e-3
"""The maximum overestimate from rounding and the shift in ``compute_ritz_triplets``, as a fraction of the cap."""

_WILDCARDS = re.compile(r"\*|\?|\[.+?\]")


class CapRules:
    """``max_norm`` as patterns. Of those that match a layer, the one with the most literal characters wins.

    Attributes:
        max_norm: A copy of the argument, in built-in types that a checkpoint can hold.
        scaling: ``"rms"`` multiplies each numeric cap by ``sqrt(fan_out / fan_in)``.
    """

    max_norm: MaxNorm

    def __init__(self, max_norm: Any, scaling: str = "none") -> None:
        checks.require_one_of(scaling, "scaling", SCALINGS)
        self.scaling = scaling
        if isinstance(max_norm, Mapping):
            if not max_norm or not all(isinstance(pattern, str) for pattern in max_norm):
                raise ValueError(f"`max_norm` must map patterns to caps, as {{'*': 2.0}} does, not {max_norm!r}.")
            self.max_norm = rules = {
                str(pattern): None if cap is None else _validate_cap(cap, f"max_norm[{pattern!r}]")
                for pattern, cap in max_norm.items()
            }
        else:
            self.max_norm = _validate_cap(max_norm, "max_norm")
            rules = {"*": self.max_norm}
        self._rules = {pattern: rules[pattern] for pattern in sorted(rules, key=_get_specificity, reverse=True)}

    @property
    def capped_patterns(self) -> dict[str, bool]:
        """Whether each pattern gives a cap. Rules that agree in this select the same layers."""
        return {pattern: cap is not None for pattern, cap in self._rules.items()}

    def get_caps(self, layer: Layer, scales: Sequence[float] = ()) -> list[list[Cap]]:
        """For each of the layer's names, the caps that hold: several where it is tied to other modules.

        ``scales`` multiplies the numeric caps, with one entry for each of ``layer.uses``.
        """
        return [
            [
                cap * scales[use_index] if scales and cap != "initial" else cap
                for use_index, pattern in patterns.items()
                if (cap := self._rules[pattern])
            ]
            for patterns in self._get_patterns(layer)
        ]

    def get_scaled_caps(self, layer: Layer) -> list[list[Cap]]:
        """``get_caps`` in plain operator norms. The layer's weight must have its shape."""
        if self.scaling == "none" or all(cap == "initial" for caps in self.get_caps(layer) for cap in caps):
            return self.get_caps(layer)
        fans = [use.compute_fans(layer.operator.get_constant_weights() or layer.parameters) for use in layer.uses]
        return self.get_caps(layer, [math.sqrt(fan_out / fan_in) for fan_in, fan_out in fans])

    def narrow(self, selection: LayerSelection) -> LayerSelection:
        """Leave out the layers that get no cap, and note the patterns that cap no layer."""
        patterns_by_layer = {layer: self._get_patterns(layer) for layer in selection.layers}
        used = {
            pattern for by_name in patterns_by_layer.values() for patterns in by_name for pattern in patterns.values()
        }
        for pattern in self._rules if selection.layers else ():
            if pattern not in used and pattern != "*":
                _report_unused_pattern(pattern, selection)
        selection.layers = []
        for layer, by_name in patterns_by_layer.items():
            missing = [name for name, caps in zip(layer.names, self.get_caps(layer), strict=True) if not caps]
            if len(missing) < len(layer.names):
                selection.layers.append(omit_parts(layer, missing) if missing else layer)
                if unmatched := [name for name, found in zip(layer.names, by_name, strict=True) if not found]:
                    selection.errors.append(
                        f"`max_norm` caps only part of one packed weight. Add a cap for {unmatched}, or None."
                    )
            if missing and layer.parameters:
                parameter = max(layer.parameters, key=lambda tensor: tensor.requires_grad)
                reason = "its `max_norm` is None" if any(by_name) else "no pattern of `max_norm` matches"
                selection.left_out |= dict.fromkeys(missing, (parameter, reason))
        return selection

    def _get_patterns(self, layer: Layer) -> list[dict[int, str]]:
        return [self._find_best_patterns(aliases) for aliases in zip(layer.names, *layer.aliases, strict=True)]

    def _find_best_patterns(self, aliases: Sequence[str]) -> dict[int, str]:
        """Each alias's pattern, by its index. The catch-all gives way if another alias has a pattern of its own."""
        matches = (next((pattern for pattern in self._rules if is_within(name, [pattern])), None) for name in aliases)
        best = {index: pattern for index, pattern in enumerate(matches) if pattern is not None}
        specific = {index: pattern for index, pattern in best.items() if pattern != "*"}
        return specific or best


def compute_initial_cap(layer: Layer, bound: float) -> float:
    """The least cap under which ``clip`` leaves weights with this ``bound`` unchanged. It aims below the cap."""
    factors = tuple(torch.empty(1, *layer.grid.get_part_shape(x), device="meta") for x in layer.parameters)
    return bound / get_initial_ratio(layer.operator, factors)


def get_initial_ratio(operator: Operator, factors: Factors) -> float:
    """The largest norm, as a fraction of the cap, that ``clip`` is sure to leave unchanged."""
    return operator.get_clip_settings(factors).threshold - _ESTIMATE_ERROR


def _get_specificity(pattern: str) -> tuple[int, bool]:
    return len(_WILDCARDS.sub("", pattern)), "*" not in pattern


def _report_unused_pattern(pattern: str, selection: LayerSelection) -> None:
    names = [name for layer in selection.layers for group in (layer.names, *layer.aliases) for name in group]
    if any(is_within(name, [pattern]) for name in names):
        selection.notes.setdefault("`max_norm` patterns that longer ones overrule everywhere", []).append(repr(pattern))
        return
    reasons = {name: reason for name, (_, reason) in selection.left_out.items()}
    reasons |= {path: f"it is tied to {layer.names[0]!r}" for layer in selection.layers for path in layer.tied_to}
    if name := next((name for name in reasons if is_within(name, [pattern])), None):
        selection.errors.append(
            f"`max_norm` pattern {pattern!r} matches no selected layer. It matches {name!r}, which is left out "
            f"({reasons[name]})."
        )
    else:
        selection.errors += describe_unmatched([pattern], names, "max_norm")


def _validate_cap(cap: Any, argument: str) -> Cap:
    if isinstance(cap, str):
        if cap != "initial":
            raise ValueError(f"`{argument}` must be a number above 0 or 'initial', not {cap!r}.")
        return "initial"
    return checks.require_positive(cap, argument)

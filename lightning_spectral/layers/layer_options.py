"""The arguments that decide which operators a module holds: ``split`` and ``include_normalization``."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from lightning_spectral.layers.ensembles import find_ensemble_rule
from lightning_spectral.layers.normalization import find_gain_rule
from lightning_spectral.nn import checks
from lightning_spectral.nn.patterns import join_names, matches
from lightning_spectral.operators.diagonal import Diagonal
from lightning_spectral.operators.registry import Registration, Weight, find_rule

Split = dict[str, list[str | None]]


@dataclass(frozen=True)
class LayerOptions:
    split: Split = field(default_factory=dict)
    include_normalization: bool = False

    @classmethod
    def parse(cls, split: Any, include_normalization: Any) -> Self:
        return cls(parse_split(split) or {}, checks.require_flag(include_normalization, "include_normalization"))

    def find_rule(self, module: nn.Module, parent: nn.Module | None = None) -> Registration | None:
        """The rule for ``module``, which is a child of ``parent``."""
        registration = find_rule(type(module)) or find_ensemble_rule(module, parent, self.find_rule)
        return registration or (find_gain_rule(module) if self.include_normalization else None)

    def apply_split(self, path: str, weights: Sequence[Weight]) -> list[Weight]:
        """``weights`` with the parts that ``split`` names. A pattern matches a weight, or a module that has one."""
        result = []
        for weight in weights:
            if found := {tuple(self.split[x]): x for x in self.find_split_patterns(path, weight, len(weights))}:
                subject = f"`split` cannot divide {join_names(path, weight.attributes[0])!r}"
                if len(found) > 1:
                    raise ValueError(f"{subject}: the patterns {list(found.values())} give it different parts.")
                if isinstance(weight.operator, Diagonal) or len(weight.attributes) > 1:
                    raise ValueError(f"{subject}, which is not one matrix or kernel. Narrow {[*found.values()]}.")
                prefix = weight.attributes[0] if len(weights) > 1 and not weight.stack_size else ""
                weight = dataclasses.replace(
                    weight, parts=tuple(x and join_names(prefix, x) for x in next(iter(found)))
                )
            result.append(weight)
        return result

    def find_split_patterns(self, path: str, weight: Weight, weight_count: int) -> list[str]:
        names = [join_names(path, weight.attributes[0]), *([path] if weight_count == 1 else [])]
        return [pattern for pattern in self.split if any(matches(name, [pattern]) for name in names)]


DEFAULT_LAYER_OPTIONS = LayerOptions()


def parse_split(value: Any, argument: str = "split") -> Split | None:
    """A validated copy of ``split``, in built-in types."""
    if value is None:
        return None
    example = "{'*.c_attn': ['query', 'key', 'value']}"
    if not isinstance(value, Mapping) or not all(isinstance(pattern, str) for pattern in value):
        raise TypeError(f"`{argument}` must map patterns to part names, as {example} does, not {value!r}.")
    for pattern, parts in value.items():
        is_list = isinstance(parts, Sequence) and not isinstance(parts, str)
        names = [part for part in parts if part is not None] if is_list else []
        if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
            raise ValueError(
                f"`{argument}[{pattern!r}]` must be a list of different names, with None for a part to leave out, as "
                f"in {example}, not {parts!r}."
            )
    return {str(pattern): list(parts) for pattern, parts in value.items()}

"""The mixture-of-experts layers of transformers, which hold their matrices as bare parameters.

Every family names its classes and parameters alike, so one rule covers them with no import of transformers.
"""

from collections.abc import Sequence
from typing import Any

from lightning_spectral.operators.dense import Dense
from lightning_spectral.operators.weight import Rule, Weight

FUSED_PARTS = ("gate", "up")
_STACKED_ATTRIBUTES = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "weight")


def find_expert_rule(layer_type: type) -> Rule | None:
    """The rule for this very class, if transformers defines it as experts or as a router."""
    if not layer_type.__module__.startswith("transformers.models."):
        return None
    return next((rule for suffix, rule in _RULES_BY_SUFFIX.items() if layer_type.__name__.endswith(suffix)), None)


def infer_is_transposed(gate_up_shape: Sequence[int], down_shape: Sequence[int]) -> bool | None:
    """Whether fused experts are stored as ``(experts, in, out)``. None if the shapes fit neither orientation."""
    expert_count, rows, columns = down_shape
    orientations = {(expert_count, 2 * columns, rows): False, (expert_count, columns, 2 * rows): True}
    return orientations.get(tuple(gate_up_shape))  # type: ignore[arg-type]


def _describe_experts(layer: Any) -> list[Weight]:
    parameters = {name: layer._parameters.get(name) for name in _STACKED_ATTRIBUTES}
    shapes = {name: x.shape for name, x in parameters.items() if x is not None and x.ndim == 3}
    # The decorator `use_experts_implementation` declares the layout. The shapes show it in the other classes.
    transposed = getattr(layer, "is_transposed", None)
    if transposed is None and {"gate_up_proj", "down_proj"} <= shapes.keys():
        transposed = infer_is_transposed(shapes["gate_up_proj"], shapes["down_proj"])
    if transposed is None and "gate_up_proj" in shapes:
        return []
    interleaved = not getattr(layer, "is_concatenated", True)
    return [
        Weight(name, Dense(), FUSED_PARTS, transposed, shape[0], interleaved)
        if name == "gate_up_proj"
        else Weight(name, Dense(), transposed=bool(transposed), stack_size=shape[0])
        for name, shape in shapes.items()
    ]


def _describe_router(layer: Any) -> list[Weight]:
    """The operator is the map to the logits. A router with no ``weight`` has a ``Linear`` submodule instead."""
    weight = layer._parameters.get("weight")
    has_matrix = hasattr(layer, "in_features") or (weight is not None and weight.ndim == 2)
    return [Weight("weight", Dense(), transposed=False)] if has_matrix else []


def _describe_dbrx_experts(layer: Any) -> list[Weight]:
    count = layer.moe_num_experts
    return [Weight(name, Dense(), transposed=name == "w2", stack_size=count) for name in ("w1", "v1", "w2")]


_RULES_BY_SUFFIX: dict[str, Rule] = {
    "Experts": _describe_experts,
    "Router": _describe_router,
    "DbrxExpertGLU": _describe_dbrx_experts,
    "DeepseekV4GroupedLinear": lambda layer: [Weight("weight", Dense(), transposed=False, stack_size=layer.n_groups)],
}

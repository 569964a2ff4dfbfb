"""Telling stacked matrices, such as experts, from convolutions in a ``state_dict``."""

import re
from collections.abc import Mapping
from typing import Any

from lightning_spectral.layers.computed import is_bias
from lightning_spectral.operators import Convolution, Dense, Weight
from lightning_spectral.operators.experts import FUSED_PARTS, infer_is_transposed

_EXPERT_KEY = re.compile(
    r"(^|[._])experts\.(\w+|(fc\d|\w+_proj)\.weight)$|(^|\.)((gate_up|gate|up|down)_proj|(in|out)put_linear\.weight)$"
)
_DOWN_PROJECTIONS = {
    "gate_up_proj": "down_proj",
    "input_linear.weight": "output_linear.weight",
    "fc1.weight": "fc2.weight",
}
"""The ends of the keys of a fused gate and up projection, and of the projection that follows it."""


def describe_stack(key: str, weights: Mapping[str, Any]) -> Weight | None:
    """The ``Weight`` for ``weights[key]``, if its name or its bias shows that its first axis indexes layers."""
    shape, name = weights[key].shape, key.rpartition(".")[2]
    if len(shape) < 3 or is_bias(name) or name in ("A", "B"):
        return None
    bias_shape = _get_shape(weights, get_bias_name(key))
    if "weight" in name and bias_shape == shape[:2]:
        operator = Dense() if len(shape) == 3 else Convolution((1,) * (len(shape) - 3))
        return Weight(name, operator, transposed=False, stack_size=shape[0])
    if len(shape) > 3:
        return None
    if "weight" in name and shape[2] > 1 and bias_shape in ((shape[0], shape[2]), (shape[0], 1, shape[2])):
        return Weight(name, Dense(), transposed=True, stack_size=shape[0])
    if len(bias_shape) == 1 or not _EXPERT_KEY.search(key):
        return None
    transposed = _infer_fused_orientation(key, weights)
    # Fused experts that are transposed and have a bias may be interleaved, as in gpt-oss. The whole bounds each half.
    is_divided = transposed is False or (transposed and not bias_shape)
    return Weight(name, Dense(), FUSED_PARTS if is_divided else ("",), bool(transposed), shape[0])


def get_bias_name(name: str) -> str:
    return f"{name.removesuffix('weight')}bias" if name.endswith("weight") else f"{name}_bias"


def _infer_fused_orientation(key: str, weights: Mapping[str, Any]) -> bool | None:
    for fused, down in _DOWN_PROJECTIONS.items():
        if key.endswith(fused) and len(down_shape := _get_shape(weights, key.removesuffix(fused) + down)) == 3:
            return infer_is_transposed(weights[key].shape, down_shape)
    return None


def _get_shape(weights: Mapping[str, Any], key: str) -> tuple[int, ...]:
    return tuple(getattr(weights.get(key), "shape", ()))

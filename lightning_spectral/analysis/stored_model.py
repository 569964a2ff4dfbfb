"""A placeholder for the model that a ``state_dict`` came from, guessed from its names and shapes."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lightning_spectral.analysis.checkpoint.deferred import is_plain_tensor
from lightning_spectral.analysis.checkpoint.pickles import PickledObject
from lightning_spectral.analysis.stored_stacks import describe_stack, get_bias_name
from lightning_spectral.analysis.stored_tensors import FLAT_PARAMETER, requires_measurement
from lightning_spectral.layers.layer import DTYPES
from lightning_spectral.operators import Convolution, Dense, KroneckerSum, Weight, register_attention, register_layer
from lightning_spectral.operators.registry import GRU_GATES, LSTM_GATES, PROJECTIONS

ASSUMPTIONS = {
    "dense": "A 2-D weight is a dense layer, though it may be an embedding table.",
    "convolution": (
        "A 3-D to 5-D weight is a convolution with stride 1, one group and zero padding. Strides and groups can only "
        "lower its norm; padding that copies inputs can raise it."
    ),
    "adapted": "An adapter of a 3-D to 5-D weight is on a convolution with stride 1, one group and zero padding.",
    "kronecker": "3-D tensors named A and B are the factors of a KroneckerLinear.",
    "stack": (
        "A 3-D tensor named like stacked experts, or a weight whose bias is stacked too, holds one layer for each "
        "index of its first axis."
    ),
    "split": "The first axis of a weight that --split divides indexes its outputs, unless its bias shows otherwise.",
}

_COMPUTED = re.compile(r"(^|\.)parametrizations\..*\.original\d*$|weight\w*_(orig|g)$")


class Model(nn.Module):
    """Holds stored weights under their own names. It can be audited, and has no ``forward``."""

    def __init__(self) -> None:
        super().__init__()
        self.stored_weights: list[Weight] = []


register_layer(Model, lambda module: module.stored_weights)
register_attention(Model, lambda _: [])  # Names and shapes do not show a head size or a normalization.


def guess_model(weights: Mapping[str, Any]) -> tuple[Model, dict[str, str]]:
    """Read each tensor with "weight" in its name as a layer, under the ``ASSUMPTIONS``.

    Returns:
        The model, and by key the reason why each other weight is not in it.
    """
    model = Model()
    unmeasured: dict[str, str] = {}
    by_module: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in weights.items():
        path, dot, name = key.rpartition(".")
        by_module[path + dot][name] = value
    for prefix, siblings in by_module.items():
        plain = (name for name, value in siblings.items() if _is_supported(value))
        stacks = {name: stack for name in plain if (stack := describe_stack(prefix + name, weights))}
        used = set(map(get_bias_name, stacks))
        for name, value in siblings.items():
            if reason := _get_unsupported_reason(prefix + name, value, siblings):
                unmeasured[prefix + name] = reason
            elif name in used or not requires_measurement(name, value):
                continue
            elif weight := stacks.get(name) or _describe_weight(name, value, siblings):
                add_weight(model, prefix, weight, siblings)
                used.update(weight.attributes)
            else:
                unmeasured[prefix + name] = "not named like a weight"
    return model, unmeasured


def add_weight(model: Model, prefix: str, weight: Weight, tensors: Mapping[str, Tensor]) -> None:
    """Give ``weight`` to the module whose keys start with ``prefix``. ``tensors`` holds its attributes."""
    module = _get_or_create_module(model, prefix.split(".")[:-1])
    module.stored_weights.append(weight)
    module._parameters |= {name: nn.Parameter(tensors[name].detach()) for name in weight.attributes}


def _is_computed_weight_input(name: str, siblings: Mapping[str, Any]) -> bool:
    stem, _, suffix = name.rpartition("_")
    return suffix in ("u", "v", "mask") and any(f"{stem}_{end}" in siblings for end in ("orig", "g"))


def _get_unsupported_reason(key: str, value: Any, siblings: Mapping[str, Any]) -> str | None:
    name = key.rpartition(".")[2]
    is_weight = "weight" in name or name in ("A", "B")
    is_matrix = requires_measurement(key, value)
    if _COMPUTED.search(key) or (is_weight and is_matrix and _is_computed_weight_input(name, siblings)):
        return "the layer computes its weight from this (a parametrization, weight_norm, spectral_norm or pruning)"
    if name == "_packed_params":
        return "it is quantized"
    if FLAT_PARAMETER.search(name):
        return "FSDP flattened several weights into it"
    if is_weight and isinstance(value, PickledObject):
        return "it is not a plain tensor"
    if is_weight and is_matrix:
        if value.dtype not in DTYPES:
            return f"it is stored as {value.dtype}, which needs a scale"
        if not _is_supported(value) or value.ndim > 5:
            return "it is not a plain matrix or kernel"
    return None


def _is_supported(value: Any) -> bool:
    return is_plain_tensor(value) and value.dtype in DTYPES


def _describe_weight(name: str, tensor: Tensor, siblings: Mapping[str, Any]) -> Weight | None:
    if name in ("A", "B"):
        first, second = siblings.get("A", ()), siblings.get("B", ())
        is_paired = all(_is_supported(x) and x.ndim == 3 for x in (first, second)) and len(first) == len(second)
        return Weight(("A", "B"), KroneckerSum()) if is_paired else None
    if "weight" not in name:
        return None
    bias_shape = getattr(siblings.get(get_bias_name(name)), "shape", None)
    transposed = bias_shape == tensor.shape[1:2] != tensor.shape[:1]
    if tensor.ndim > 2:
        # This also bounds stacked matrices: no slice over two axes of a kernel has a larger norm than the convolution.
        return Weight(name, Convolution((1,) * (tensor.ndim - 2)), ("" if name == "weight" else name,), transposed)
    return Weight(name, Dense(), _get_part_names(name, len(tensor), siblings), transposed)


def _get_part_names(name: str, row_count: int, siblings: Mapping[str, Any]) -> tuple[str, ...]:
    """The matrices that PyTorch's attention and recurrent layers pack into one weight, named as in the real model."""
    if name == "in_proj_weight" and row_count % len(PROJECTIONS) == 0:
        return PROJECTIONS
    if recurrent := re.fullmatch(r"weight_[ih]h(.*)", name):
        hidden_weight = siblings.get(f"weight_hr{recurrent[1]}", siblings.get(f"weight_hh{recurrent[1]}"))
        shape = getattr(hidden_weight, "shape", ())
        for gates in (GRU_GATES, LSTM_GATES):
            if shape and row_count == len(gates) * shape[-1]:
                return tuple(f"{name}.{gate}" for gate in gates)
    return ("" if name == "weight" else name.removesuffix("_weight"),)


def _get_or_create_module(module: Any, path: list[str]) -> Any:
    for name in path:
        if name not in module._modules:
            module._modules[name] = Model()  # add_module rejects names such as "train" and "eval".
        module = module._modules[name]
    return module

"""Finding the weights that an audit does not cover: outside any layer, adapted, or in another file."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from torch import Tensor, nn

from lightning_spectral.analysis.checkpoint.deferred import get_tensor_id
from lightning_spectral.analysis.checkpoint.shards import read_weight_map
from lightning_spectral.analysis.stored_tensors import StoredTensors, requires_measurement
from lightning_spectral.layers.computed import is_bias
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.selection import select_layers
from lightning_spectral.nn.patterns import format_list, strip_wrapper_names
from lightning_spectral.operators.adapted.operator import Adapted

ADAPTED = "an adapter is applied together with its base weight; merge them to measure the layer"
UPDATE_PART = "update"
"""The last part of the name of what a saved adapter adds to a base weight that was not read."""

# The layer's path, then peft's `base_layer` or the name that an adapter library gives to its factors.
_ADAPTER_KEY = re.compile(
    r"(.*\.)?(base_layer(\..+)?|([^.]*_)?(lora[ab]?|dora|lokr|loha|hada|ia3)\d*(_(?!model)[^.]*)?(\.[^.]+){0,2})",
    re.IGNORECASE,
)
_SHARD_COUNT = re.compile(r"\d+[-_]of[-_](\d+)")
_SHARD_INDEX = re.compile(r"(?<![a-z])(consolidated|rank|shard|part)[-_.]?\d+")


def get_named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Every parameter, buffer and extra state tensor of ``module``, under each of its names."""
    extra = [(name, value) for name, value in module.state_dict().items() if name.endswith("_extra_state")]
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False), *extra]
    return [(strip_wrapper_names(name), value) for name, value in tensors if isinstance(value, Tensor)]


def find_uncovered(model: nn.Module, layers: Sequence[Layer]) -> dict[str, str]:
    """Map each weight of ``model`` that has no valid measurement in an audit of ``layers`` to the reason.

    A layer that is not among ``layers`` and could be measured is omitted.
    """
    default = select_layers(model)
    owned = {(path, id(tensor)) for layer in default.layers for path in layer.paths for tensor in layer.parameters}
    covered = {get_tensor_id(tensor) for layer in layers for tensor in _get_sources(layer)}
    uncovered = {name: layer.unreadable_reason for layer in layers if not layer.readable for name in layer.names}
    name_counts = Counter(name for layer in layers for name in layer.names)
    uncovered |= {name: "two layers have this name" for name, count in name_counts.items() if count > 1}
    stacks = [layer for layer in default.layers if layer.grid.has_stack_axis]
    biases = [x for layer in stacks for name, x in layer.module.named_parameters(recurse=False) if is_bias(name)]
    covered |= {get_tensor_id(bias) for bias in biases if bias.ndim == 2}
    for name, tensor in get_named_tensors(model):
        is_covered = get_tensor_id(tensor) in covered or (name.rpartition(".")[0], id(tensor)) in owned
        if requires_measurement(name, tensor) and not is_covered:
            reason = "not part of a measured layer" if isinstance(tensor, nn.Parameter) else "it is a buffer"
            uncovered[name] = default.left_out[name][1] if name in default.left_out else reason
    return uncovered


def find_adapted(model: nn.Module, layers: Sequence[Layer], other_names: Collection[str]) -> list[str]:
    """The names of adapters and their base weights, among the tensors of ``model`` and ``other_names``."""
    tensors = get_named_tensors(model)
    # A weight that a layer's own forward or a parametrization computes from several tensors includes its adapter.
    combined = [layer for layer in layers if layer.compute and len(layer.parameters) > 1]
    computed = {id(tensor) for layer in combined for tensor in layer.parameters}
    computed |= {id(x) for layer in layers if _includes_base(layer) for x in _get_sources(layer)}
    names = [name for name, tensor in tensors if requires_measurement(name, tensor) and id(tensor) not in computed]
    names += other_names
    prefixes = {name: match[1] or "" for name in names if (match := _ADAPTER_KEY.fullmatch(name))}
    weights = {name for name in names if name.rpartition(".")[2] == "weight"}
    for name in names:
        # A module with one of these names is usually a layer of its own, unless it is inside a layer.
        if (match := re.match(r"(.+\.)(adapters?|down|up)\.", name)) and f"{match[1]}weight" in weights:
            prefixes[name] = match[1]
    base_weights = weights.intersection(f"{prefix}weight" for prefix in prefixes.values())
    return [name for name in names if name in prefixes or name in base_weights]


def _includes_base(layer: Layer) -> bool:
    """Whether ``layer`` is an adapter with its base, as opposed to a saved adapter's update alone."""
    return isinstance(layer.operator, Adapted) and layer.id != f"{layer.paths[0]}.{UPDATE_PART}"


def _get_sources(layer: Layer) -> list[Tensor]:
    """The tensors that the measured weight depends on. A computed weight may use buffers, such as a pruning mask."""
    constants = layer.operator.get_constant_weights()
    return [*layer.parameters, *constants, *(layer.module.buffers() if layer.compute else ())]


def find_missing_parts(stored: StoredTensors) -> dict[str, str]:
    """Map a name that ``--exclude`` accepts to the reason, for each part of the model that ``stored`` lacks."""
    missing, path, keys = {}, stored.paths[0], stored.weights
    if stored.other_models:
        names = [str(other.relative_to(path.parent)) for other in stored.other_models]
        missing["other-models"] = f"only {path.name} was read, and the directory also holds {format_list(names)}"
    if evidence := _detect_shard(path) or _detect_shard(path.resolve()):
        missing["other-shards"] = f"the file is one shard of several, according to {evidence}"
    # peft prefixes every key, and keeps the weights that it adapts under `base_layer`.
    is_peft = bool(keys) and all(".base_model.model." in f".{key}" for key in keys)
    if path.stem == "adapter_model" or (is_peft and not any(".base_layer." in key for key in keys)):
        missing["missing-base"] = "the file holds an adapter without its base model"
    return missing


def _detect_shard(path: Path) -> str | None:
    if any(int(count) > 1 for count in _SHARD_COUNT.findall(path.name)):
        return "its name"
    for index_path in path.parent.glob("*.index.json"):
        if _lists_as_shard(index_path, path.name):
            return index_path.name
    template = _SHARD_INDEX.sub(r"\1#", path.name)
    siblings = sorted(other.name for other in path.parent.glob("*") if other.name != path.name)
    return next((f"its sibling {name}" for name in siblings if _SHARD_INDEX.sub(r"\1#", name) == template), None)


def _lists_as_shard(index_path: Path, file_name: str) -> bool:
    try:
        shards = {Path(name).name for name in read_weight_map(index_path).values()}
    except ValueError:
        return file_name.encode() in index_path.read_bytes()  # A damaged index does not show that the file is complete.
    return file_name in shards and len(shards) > 1

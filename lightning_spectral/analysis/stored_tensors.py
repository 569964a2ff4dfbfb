"""Finding every tensor in a checkpoint that belongs to a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_spectral.analysis.checkpoint import read_checkpoint
from lightning_spectral.analysis.checkpoint.deferred import get_tensor_id
from lightning_spectral.analysis.checkpoint.pickles import PickledObject
from lightning_spectral.nn.patterns import strip_wrapper_names

_PRIMARY_PREFIX = "state_dict."
_TRAVERSED_TYPES = (dict, list, tuple, set, Tensor, PickledObject)
_MODULE_ATTRIBUTES = ("_modules", "_parameters", "_buffers")
_OPTIMIZER_KEYS = ("state", "param_groups")
_METADATA_PREFIXES = ("hyper_parameters.", "datamodule_hyper_parameters.", "loops.", "lr_schedulers.")
_CONTROL_STATE_KEYS = ({"version", "memories"}, {"version", "steps", "trained", "unproven", "layers"})
FLAT_PARAMETER = re.compile(r"(^|\.)_?flat_param(_\d+)?$")
_OFFSET_OR_STATISTIC = re.compile(r"(^|[._])(bias(_[kv])?|mean|std|var)$")


@dataclass
class StoredTensors:
    """The models in a checkpoint.

    Attributes:
        weights: The entries of every ``state_dict``. If there are several, each one's path prefixes its keys. Most
            are ``DeferredTensor``s, so any operation on one reads it from its file.
        primary_keys: The keys in ``weights`` that come from the entry named ``state_dict``.
        copy_prefixes: The prefixes of a Lightning checkpoint's other copies of that entry, such as averages.
        unreadable: For each other tensor that requires measurement, by path, why it cannot be read as a layer.
        paths: The file that holds or indexes the checkpoint, then its shards.
        other_models: The files of further models in the checkpoint's directory, which were not read.
    """

    weights: dict[str, Any] = field(default_factory=dict)
    primary_keys: set[str] = field(default_factory=set)
    copy_prefixes: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)
    other_models: list[Path] = field(default_factory=list)


class _Node(NamedTuple):
    prefix: str
    value: Any
    is_pickled: bool = False
    is_metadata: bool = False


def read_tensors(path: str | Path) -> StoredTensors:
    """Find the models in any checkpoint that ``read_checkpoint`` accepts.

    Raises:
        ValueError: If the file is empty, damaged, of another kind, or holds no ``state_dict``.
    """
    content, paths, other_models = read_checkpoint(Path(path))
    if isinstance(content, PickledObject | Tensor):
        raise ValueError(f"{path} holds an object and not a state_dict. Save `model.state_dict()` instead.")
    is_lightning = isinstance(content, Mapping) and "pytorch-lightning_version" in content
    nodes = [node for node in _traverse(_Node("", content), is_lightning, set()) if not node.is_metadata]
    state_dicts = [node for node in nodes if _is_state_dict(node)]
    if not state_dicts:
        raise ValueError(f"{path} holds no state_dict: there are no named tensors in it outside pickled objects.")

    stored = _merge_state_dicts(state_dicts, is_lightning)
    stored.paths, stored.other_models = paths, other_models
    merged = {get_tensor_id(value) for value in stored.weights.values()}
    for prefix, value, is_pickled, _ in nodes:
        name = _format_prefix(prefix)[:-1]
        if _is_numpy_matrix(value):
            stored.unreadable[name] = "it is a NumPy array"
        elif requires_measurement(name, value) and get_tensor_id(value) not in merged:
            stored.unreadable[name] = "inside a pickled object" if is_pickled else "not in a state_dict"
    return stored


def requires_measurement(name: str, value: Any) -> bool:
    """Whether ``value`` can hold a weight matrix: a real, complex or quantized tensor, flattened or with 2+ axes."""
    if not isinstance(value, Tensor) or is_lazy(value) or value.numel() == 0:
        return False
    if value.ndim < 2:
        is_packed = f".{name}".endswith(".weight") and value.dtype in (torch.uint8, torch.int8)
        return is_packed or FLAT_PARAMETER.search(name) is not None
    if "weight" in name.rpartition(".")[2]:
        return True
    if _OFFSET_OR_STATISTIC.search(name) and value.numel() in value.shape:
        return False  # A vector with singleton axes for broadcasting.
    return value.dtype not in (torch.bool, torch.int16, torch.int32, torch.int64)


def _merge_state_dicts(state_dicts: list[_Node], is_lightning: bool) -> StoredTensors:
    stored = StoredTensors()
    primary: Mapping[Any, Any] = next((node.value for node in state_dicts if node.prefix == _PRIMARY_PREFIX), {})
    primary_ids = set(map(get_tensor_id, primary.values()))
    for node in sorted(state_dicts, key=lambda node: node.prefix != _PRIMARY_PREFIX):
        prefix = _format_prefix(node.prefix) if len(state_dicts) > 1 else ""
        entries = [
            (strip_wrapper_names(prefix + key), value) for key, value in node.value.items() if isinstance(key, str)
        ]
        if node.prefix == _PRIMARY_PREFIX:
            stored.primary_keys.update(key for key, _ in entries)
        elif primary_ids.issuperset(get_tensor_id(value) for _, value in entries):
            continue
        elif is_lightning and node.value.keys() <= primary.keys():
            stored.copy_prefixes.append(prefix)
        for key, value in entries:
            existing = stored.weights.setdefault(key, value)
            if get_tensor_id(existing) != get_tensor_id(value) and requires_measurement(key, value):
                stored.unreadable[key] = "two entries of the file have this name"
    return stored


def _format_prefix(prefix: str) -> str:
    return strip_wrapper_names(re.sub(r"\bstate_dict\.", "", prefix))


def _is_state_dict(node: _Node) -> bool:
    if node.is_pickled or not isinstance(node.value, Mapping):
        return False
    values = (value for key, value in node.value.items() if isinstance(key, str))
    return node.prefix == _PRIMARY_PREFIX or any(isinstance(value, Tensor) and value.ndim > 1 for value in values)


def _is_numpy_matrix(value: Any) -> bool:
    match value:
        case PickledObject(state=(int(), (_, _, *_), PickledObject(arguments=(str(dtype), *_)), *_)):
            return dtype.startswith(("f", "c"))
        case PickledObject(arguments=(bytes(), PickledObject(arguments=(str(dtype), *_)), (_, _, *_), *_)):
            return dtype.startswith(("f", "c"))  # Pickle protocol 5.
    return False


def _is_control_state(value: Any) -> bool:
    """Whether ``value`` is the ``state_dict()`` of ``SpectralController`` or of our callbacks, in any format."""
    return isinstance(value, Mapping) and any(value.keys() >= keys for keys in _CONTROL_STATE_KEYS)


def _holds_weights(value: Any) -> bool:
    """Whether ``value`` is a module's attributes or a ``state_dict``, which are a model's even inside metadata."""
    return isinstance(value, Mapping) and any(
        key == "_parameters" or (isinstance(child, Tensor) and f".{key}".endswith(".weight"))
        for key, child in value.items()
    )


def _traverse(node: _Node, is_lightning: bool, visited: set[int]) -> Iterator[_Node]:
    """``node`` and every container, object and tensor under it, except optimizer state."""
    prefix, value, is_pickled, is_metadata = node
    if id(value) in visited or not isinstance(value, _TRAVERSED_TYPES):
        return
    # Objects refer to each other densely, so each is visited once. A plain container is skipped only in a cycle.
    visited = visited if is_pickled else set(visited)
    visited.add(id(value))
    is_metadata = is_metadata or (is_lightning and prefix in _METADATA_PREFIXES) or _is_control_state(value)
    is_metadata = is_metadata and not _holds_weights(value)
    yield _Node(prefix, value, is_pickled, is_metadata)

    for key, child in _get_items(prefix, value):
        path = prefix if is_pickled and key in _MODULE_ATTRIBUTES else f"{prefix}{key}."
        yield from _traverse(_Node(path, child, is_pickled, is_metadata), is_lightning, visited)
    attributes = getattr(value, "__dict__", None)
    for child in (value.state, value.arguments) if isinstance(value, PickledObject) else (attributes,):
        yield from _traverse(_Node(prefix, child, True, is_metadata), is_lightning, visited)


def _get_items(prefix: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | set):
        return [(str(index), child) for index, child in enumerate(value) if isinstance(child, _TRAVERSED_TYPES)]
    if not isinstance(value, Mapping):
        return []
    is_indexed = all(isinstance(key, int) and isinstance(child, Mapping) for key, child in value.items())
    if is_indexed and re.search(r"(^|\.)optim(izer)?(_state)?\.$", prefix):
        return []  # The "state" entry of an optimizer, saved alone.
    is_optimizer = all(key in value for key in _OPTIMIZER_KEYS)
    return [
        (str(key if isinstance(key, str | int | float) else index), child)
        for index, (key, child) in enumerate(value.items())
        if not (is_optimizer and key in _OPTIMIZER_KEYS)
    ]

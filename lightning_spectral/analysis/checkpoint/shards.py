"""Reading a model that an index file, such as ``model.safetensors.index.json``, spreads over several files."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from lightning_spectral.analysis.checkpoint.files import read_file
from lightning_spectral.nn.patterns import format_list


def read_shards(index_path: Path) -> tuple[dict[str, Any], list[Path]]:
    """Every entry of every shard, whether the index lists it or not, and the shards' paths."""
    weight_map = read_weight_map(index_path)
    paths = locate_shards(index_path, sorted(set(weight_map.values())))
    weights: dict[str, Any] = {}
    for path in dict.fromkeys(paths.values()):
        shard = read_file(path)
        if not isinstance(shard, Mapping):
            raise ValueError(f"{path} is not a state_dict, so it cannot be a shard of {index_path.name}.")
        if missing := [key for key, name in weight_map.items() if paths[name] == path and key not in shard]:
            raise ValueError(f"{path} lacks {format_list(missing)}, which {index_path.name} assigns to it.")
        if repeated := [str(key) for key in shard if key in weights]:
            raise ValueError(f"{path} and another shard of {index_path.name} both hold {format_list(repeated)}.")
        weights |= shard
    return weights, list(paths.values())


def read_weight_map(index_path: Path) -> dict[str, str]:
    """The name of the shard that holds each key."""
    try:
        index = json.loads(index_path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{index_path} is not valid JSON: {error}.") from error
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index_path} needs a `weight_map` object that gives each tensor's file name.")
    for key, name in weight_map.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"{index_path}: `weight_map` has {reprlib.repr(name)} for {key!r}, not a file name.")
    return weight_map


def locate_shards(index_path: Path, names: Iterable[str]) -> dict[str, Path]:
    """The path of each shard that ``index_path`` names. All must exist, and be inside its directory."""
    directory = index_path.parent
    roots = [directory.resolve()]
    # In the Hugging Face cache, each file of `models--*/snapshots/*` is a link to a blob elsewhere in the cache.
    roots += [parent.parent for parent in roots[0].parents if parent.match("models--*/snapshots")]
    paths = {name: directory / name for name in names}
    for name, path in paths.items():
        parsed = PureWindowsPath(name)  # It recognizes the separators and roots of every system.
        if parsed.anchor or ".." in parsed.parts or not any(map(path.resolve().is_relative_to, roots)):
            raise ValueError(f"{index_path} names the shard {name!r}, which leads outside its directory.")
    if missing := [name for name, path in paths.items() if not path.is_file()]:
        raise FileNotFoundError(f"{index_path} names shards that are missing: {format_list(missing)}.")
    return paths

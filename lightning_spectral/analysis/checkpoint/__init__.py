"""Reading a checkpoint of one file or several, without running code from it and without loading its weights."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_spectral.analysis.checkpoint.distributed import METADATA_NAME, read_distributed
from lightning_spectral.analysis.checkpoint.files import read_file
from lightning_spectral.analysis.checkpoint.shards import read_shards
from lightning_spectral.nn.patterns import format_list

# The names that transformers, diffusers and peft save a model under, each in the order in which its library looks.
_MODEL_FILE_NAMES = (
    ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    tuple(
        f"diffusion_pytorch_model.{suffix}"
        for suffix in ("safetensors.index.json", "safetensors", "bin.index.json", "bin")
    ),
    ("adapter_model.safetensors", "adapter_model.bin"),
    (METADATA_NAME,),
)
_WEIGHT_FILE = re.compile(r".+\.(index\.json|safetensors|bin|pt|pth|ckpt|distcp)")
_TRAINER_STATE_FILE = re.compile(r"(optimizer|scheduler|scaler|training_args|rng_state(_\d+)?)\.(bin|pt|pth)")
_BIN_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+\.bin$")


class Checkpoint(NamedTuple):
    """What was saved.

    Attributes:
        content: The saved object. See ``read_file``.
        paths: The file that holds or indexes it, then its shards.
        other_models: The files of weights that were not read, in the directory that was given or under it.
    """

    content: Any
    paths: list[Path]
    other_models: list[Path]


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a file, an index of shards, a Hugging Face directory or a ``torch.distributed.checkpoint`` directory."""
    is_directory = path.is_dir()
    path, format_names = _find_model_file(path) if is_directory else (path, ())
    if path.is_file() and path.name == METADATA_NAME:
        content, shard_paths = read_distributed(path)
    elif path.is_file() and path.suffix == ".json":
        content, shard_paths = read_shards(path)
    else:
        content, shard_paths = read_file(path), []
    paths = [path, *shard_paths]
    return Checkpoint(content, paths, _find_unread_files(paths, format_names) if is_directory else [])


def _find_model_file(directory: Path) -> tuple[Path, Sequence[str]]:
    """The file that holds or indexes the model in ``directory``, and the names of all formats of that model."""
    entries = sorted(entry.name for entry in directory.iterdir())
    for names in _MODEL_FILE_NAMES:
        if available := [name for name in names if name in entries]:
            return directory / available[0], names
    candidates = [*filter(_WEIGHT_FILE.fullmatch, entries)] or [name for name in entries if (directory / name).is_dir()]
    advice = f" Give one of {format_list(candidates)}." if candidates else ""
    raise ValueError(
        f"{directory} is a directory, but not that of a Hugging Face model or a distributed checkpoint.{advice}"
    )


def _find_unread_files(read_paths: Sequence[Path], format_names: Sequence[str]) -> list[Path]:
    """The files of weights beside or under ``read_paths[0]``, except those in ``read_paths`` or ``format_names``."""
    directory = read_paths[0].parent
    return [
        path
        for path in sorted(set(directory.rglob("*")).difference(read_paths))
        if _WEIGHT_FILE.fullmatch(path.name) and not _TRAINER_STATE_FILE.fullmatch(path.name)
        if _BIN_SHARD_SUFFIX.sub(".bin", str(path.relative_to(directory))) not in format_names
    ]

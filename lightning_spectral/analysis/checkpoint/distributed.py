"""Reading a ``torch.distributed.checkpoint`` directory. PyTorch's own reader runs code from its ``.metadata``."""

import functools
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_spectral.analysis.checkpoint.deferred import DeferredTensor
from lightning_spectral.analysis.checkpoint.files import load_archive, read_file
from lightning_spectral.analysis.checkpoint.pickles import Unpickler
from lightning_spectral.analysis.checkpoint.shards import locate_shards

METADATA_NAME = ".metadata"
_LIGHTNING_NAME = "meta.pt"


class _Record(NamedTuple):
    """The output of one ``torch.save`` inside a shard."""

    path: Path
    offset: int
    length: int


class _Chunk(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    record: _Record


def read_distributed(metadata_path: Path) -> tuple[dict[Any, Any], list[Path]]:
    """The nested dictionary that was saved, with Lightning's further entries, and the paths of their files."""
    try:
        with metadata_path.open("rb") as file:
            metadata = Unpickler(file).load().state
        locations = {index: location.state for index, location in metadata["storage_data"].items()}
        paths = locate_shards(metadata_path, sorted({location["relative_path"] for location in locations.values()}))
        records: dict[str, dict[tuple[int, ...], _Record]] = defaultdict(dict)
        for index, location in locations.items():
            if extensions := location.get("transform_descriptors"):
                raise ValueError(f"it was saved through the extensions {extensions}, which are not supported")
            record = _Record(paths[location["relative_path"]], location["offset"], location["length"])
            records[index.state["fqn"]][tuple(index.state.get("offset") or ())] = record
        content: dict[Any, Any] = {}
        for key, entry in metadata["state_dict_metadata"].items():
            *parents, name = (metadata.get("planner_data") or {}).get(key, (key,))
            container = functools.reduce(lambda outer, parent: outer.setdefault(parent, {}), parents, content)
            container[name] = _read_entry(key, entry.state, records[key])
    except OSError:
        raise
    except Exception as error:  # Damaged bytes can raise nearly anything.
        cause = error if isinstance(error, ValueError) else "it is truncated or damaged"
        raise ValueError(f"Cannot read the distributed checkpoint {metadata_path}: {cause}") from error

    lightning_path = metadata_path.with_name(_LIGHTNING_NAME)
    extra = read_file(lightning_path) if lightning_path.is_file() else {}
    is_mergeable = isinstance(extra, dict) and content.keys().isdisjoint(extra)
    return content | (extra if is_mergeable else {"meta": extra}), [*paths.values(), lightning_path]


def _read_entry(key: str, entry: dict[str, Any] | None, records: dict[tuple[int, ...], _Record]) -> Any:
    if not entry:  # Any value that is not a tensor.
        return _read_record(records[()])
    shape, dtype = entry["size"], entry["properties"].state[0]
    boxes = [(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])) for chunk in entry["chunks"]]
    chunks = [_Chunk(offsets, sizes, records[offsets]) for offsets, sizes in boxes if math.prod(sizes)]
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        raise ValueError(f"the chunks of {key!r} do not add up to its shape {tuple(shape)}")
    return DeferredTensor(shape, dtype, functools.partial(_join_chunks, key, shape, dtype, chunks), tuple(chunks))


def _join_chunks(key: str, shape: Sequence[int], dtype: torch.dtype, chunks: Sequence[_Chunk]) -> Tensor:
    tensor, is_written = torch.empty(shape, dtype=dtype), torch.zeros(shape, dtype=torch.bool)
    for chunk in chunks:
        index = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.shape, strict=True))
        values = _read_record(chunk.record)
        if not isinstance(values, Tensor) or (values.shape, values.dtype) != (tensor[index].shape, dtype):
            raise ValueError(f"{chunk.record.path} does not hold the chunk of {key!r} that {METADATA_NAME} describes.")
        tensor[index], is_written[index] = values.detach(), True
    if not is_written.all():
        raise ValueError(f"The chunks of {key!r} in {METADATA_NAME} overlap, and do not cover it.")
    return tensor


def _read_record(record: _Record) -> Any:
    with record.path.open("rb") as file:
        file.seek(record.offset)
        try:
            return load_archive(io.BytesIO(file.read(record.length)))
        except Exception as error:  # Damaged bytes can raise nearly anything.
            raise ValueError(f"{record.path} is truncated, damaged, or not in the format of torch.save.") from error

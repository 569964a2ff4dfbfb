"""Reading one safetensors or ``torch.save`` file, and leaving its weights on disk."""

import functools
import mmap
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from lightning_spectral.analysis.checkpoint import pickles
from lightning_spectral.analysis.checkpoint.deferred import DeferredTensor, get_tensor_id, is_plain_tensor

_LEGACY_MAGIC_NUMBER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:9]


def read_file(path: str | Path) -> Any:
    """Everything in a file. Weights are ``DeferredTensor``s, and what only code could rebuild a ``PickledObject``."""
    path = Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is a directory, not a file." if path.is_dir() else f"No file {path}.")
    with path.open("rb") as file:
        header = file.read(64)
    if not header:
        raise ValueError(f"{path} is empty.")
    try:
        return _read_safetensors(path) if header[8:9] == b"{" else _read_archive(path)
    except Exception as error:  # Damaged bytes can make these readers raise nearly anything.
        raise ValueError(f"{path} {_describe_error(error, header)}") from error


def load_archive(file: IO[bytes], mapping: torch.UntypedStorage | None = None) -> Any:
    """``torch.load(file, weights_only=True)`` with our ``Unpickler``. Tensors are views of ``mapping``, if given."""
    reader: Any = torch.PyTorchFileReader(file)
    if reader.has_record("byteorder") and reader.get_record("byteorder") == b"big":
        raise NotImplementedError("was saved on a big-endian machine")
    with warnings.catch_warnings(action="ignore"):
        return torch.serialization._load(reader, "cpu", pickles, overall_storage=mapping, weights_only=True)


def _describe_error(error: Exception, header: bytes) -> str:
    if _LEGACY_MAGIC_NUMBER in header:
        return (
            "has the format of PyTorch before 1.6, which cannot be read safely. If you trust it, load it "
            "with weights_only=False and save the state_dict again, with torch.save's default settings."
        )
    if header.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer and holds no weights. Run `git lfs pull`."
    if isinstance(error, TypeError) and "Tensor subclass" in str(error):
        return (
            "holds tensor subclasses, such as quantized or sharded weights, which cannot be read safely. "
            "Save a state_dict of plain tensors."
        )
    if isinstance(error, pickle.UnpicklingError):
        error = NotImplementedError(f"holds an object that PyTorch's safe unpickler rejects ({str(error).rstrip('.')})")
    if isinstance(error, NotImplementedError):
        return f"{error}. Save the state_dict alone, with torch.save's default settings."
    return "is truncated, damaged, or not a Lightning, PyTorch or safetensors file."


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    file = safetensors.safe_open(path, "pt", backend="pread")
    tensors = {}
    for key in file.offset_keys():
        header, read = file.get_slice(key), functools.partial(file.get_tensor, key)
        dtype = safetensors.torch._TYPES.get(header.get_dtype())  # It lacks the packed dtypes.
        tensors[key] = DeferredTensor(header.get_shape(), dtype, read, (path, key)) if dtype else read()
    return tensors


def _read_archive(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        is_compressed = any(entry.compress_type and "/data/" in entry.filename for entry in archive.infolist())
    with path.open("rb") as file:
        if is_compressed:
            return load_archive(file)
        # The writable mapping of `torch.load(mmap=True)` fails for a file larger than the machine's memory.
        mapping = _map_bytes(path, 0, path.stat().st_size, mmap.ACCESS_READ).untyped_storage()
        content = load_archive(file, mapping)
    pending, visited = [content], set()
    while pending:
        container = pending.pop()
        if isinstance(container, dict | list | tuple) and id(container) not in visited:
            visited.add(id(container))
            if isinstance(container, dict):
                for key in [key for key, value in container.items() if _can_defer(value, mapping)]:
                    container[key] = _defer_view(container[key], path, mapping.data_ptr())
            pending += container.values() if isinstance(container, dict) else container
    return content


def _can_defer(value: Any, mapping: torch.UntypedStorage) -> bool:
    """Whether the bytes of ``value`` in the mapped file are all there is to it."""
    if not is_plain_tensor(value) or value.is_quantized or value.is_nested or value.is_conj() or value.is_neg():
        return False
    return not vars(value) and value.numel() > 0 and 0 <= value.data_ptr() - mapping.data_ptr() < mapping.nbytes()


def _defer_view(view: Tensor, path: Path, file_address: int) -> DeferredTensor:
    """Read ``view`` through a mapping of its own, whose pages leave memory when the result is deleted."""

    def read() -> Tensor:
        entry_count = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        data = _map_bytes(path, view.data_ptr() - file_address, entry_count * view.itemsize, mmap.ACCESS_COPY)
        return data.view(view.dtype).as_strided(view.shape, view.stride())

    return DeferredTensor(view.shape, view.dtype, read, get_tensor_id(view))


def _map_bytes(path: Path, offset: int, length: int, access: int) -> Tensor:
    padding = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # PyTorch warns of a read-only buffer.
        mapping = mmap.mmap(file.fileno(), padding + length, access=access, offset=offset - padding, trackfd=False)
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=padding)

"""Read a ``<class>/<image>`` tree into one tensor, through a cache that is checked against every file."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_CACHE_FORMAT = 1


def list_class_names(directory: Path) -> list[str]:
    """The class directories in ``directory``, in label order."""
    return [entry.name for entry in _list_visible_entries(directory) if entry.is_dir()]


def read_image_directory(directory: Path, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """All images under ``directory`` as uint8 ``(N, 3, *size)``, and their labels. ``size`` is (height, width)."""
    files: list[os.DirEntry[str]] = []
    labels: list[int] = []
    for label, name in enumerate(list_class_names(directory)):
        class_files = list(_find_image_files(directory / name))
        if not class_files:
            raise ValueError(f"{directory / name} holds no image ({', '.join(IMAGE_SUFFIXES)}).")
        files += class_files
        labels += [label] * len(class_files)

    # One cache file per directory, so an edited directory replaces its entry instead of adding one.
    cache_path = Path(torch.hub.get_dir(), "lightning_spectral", f"{_compute_digest(directory.resolve())}.safetensors")
    fingerprint = _compute_digest((_CACHE_FORMAT, size, [_get_file_identity(file) for file in files]))
    images = _read_cache(cache_path, fingerprint)
    if images is None:
        images = _decode_images([file.path for file in files], size)
        _write_cache(cache_path, fingerprint, images)
    return images, torch.tensor(labels)


def _list_visible_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    return sorted(visible, key=lambda entry: entry.name)


def _find_image_files(directory: Path | str) -> Iterator[os.DirEntry[str]]:
    for entry in _list_visible_entries(directory):
        if entry.is_dir():
            yield from _find_image_files(entry.path)
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry


def _get_file_identity(file: os.DirEntry[str]) -> tuple[str, int, int, int, int]:
    # The change time catches a replacement that keeps the size and the modification time.
    stat = file.stat()
    return file.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _read_cache(cache_path: Path, fingerprint: str) -> Tensor | None:
    try:
        return safetensors.torch.load_file(cache_path).get(fingerprint)
    except OSError, safetensors.SafetensorError:
        return None


def _write_cache(cache_path: Path, fingerprint: str, images: Tensor) -> None:
    with contextlib.suppress(OSError, safetensors.SafetensorError):  # The disk may be read-only or full.
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_path.parent) as temporary_directory:
            safetensors.torch.save_file({fingerprint: images}, Path(temporary_directory, cache_path.name))
            Path(temporary_directory, cache_path.name).replace(cache_path)


def _decode_images(paths: Sequence[str], size: tuple[int, int]) -> Tensor:
    images = np.empty((len(paths), 3, *size), dtype=np.uint8)
    for index, path in enumerate(paths):
        try:
            images[index] = _read_rgb(path, size).transpose(2, 0, 1)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"Cannot use {path}: {error}. Replace or remove it.") from error
    return torch.from_numpy(images)


def _read_rgb(path: str, size: tuple[int, int]) -> np.ndarray:
    with Image.open(path) as image:
        if (image.height, image.width) != size:
            raise ValueError(f"it is {image.width}x{image.height} pixels, not {size[1]}x{size[0]}")
        if image.mode.startswith(("I", "F")):  # Conversion to RGB would clip these to 255.
            raise ValueError("it has more than 8 bits a channel")
        if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
            raise ValueError("it has transparent pixels, whose colour depends on a background")
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

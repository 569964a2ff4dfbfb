"""Data modules that hold their images in memory and yield pixels in [0, 1]."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any, override

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_spectral.recipes.image_directory import list_class_names, read_image_directory

CROP_PADDING = 4


class ImageBatches(Dataset):
    """Integer images ``(N, C, H, W)`` and their labels, indexed a batch at a time to avoid a Python call per image."""

    def __init__(self, images: Tensor, labels: Tensor, max_pixel: int = 255, augment: bool = False) -> None:
        self.images, self.labels, self.max_pixel, self.augment = images, labels, max_pixel, augment
        self._batch_count = 0

    def __len__(self) -> int:
        return len(self.labels)

    @override
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        pixels, labels = self.__getitems__([index])
        return pixels[0], labels[0]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        rows = torch.tensor(indices)
        images = self.images.index_select(0, rows)
        if self.augment:
            # Seeded by the batch itself: ranks and epochs differ, and the global RNG state is unchanged.
            self._batch_count += 1
            images = crop_and_flip(images, torch.Generator().manual_seed(hash((self._batch_count, *indices))))
        return images.to(torch.get_default_dtype()).div_(self.max_pixel), self.labels[rows]


def collate_batch(batch: Any) -> Any:
    """The ``collate_fn`` for a dataset whose ``__getitems__`` already returns a batch."""
    return batch


def create_evaluation_loader(split: Dataset, batch_size: int, trainer: Trainer | None) -> DataLoader:
    sampler = None
    if trainer is not None and trainer.world_size > 1:
        # Lightning's own sampler repeats examples to equalize the ranks, which would bias the metrics.
        sampler = UnrepeatedDistributedSampler(split, shuffle=False, **trainer.distributed_sampler_kwargs or {})
    return DataLoader(split, batch_size, sampler=sampler, collate_fn=collate_batch)


def crop_and_flip(images: Tensor, generator: torch.Generator) -> Tensor:
    """Shift each image by up to ``CROP_PADDING`` pixels, filling with black, and flip it with probability 1/2."""
    count, _, height, width = images.shape
    top, left = torch.randint(2 * CROP_PADDING + 1, (2, count), generator=generator)
    is_flipped = torch.rand(count, generator=generator) < 0.5
    windows = F.pad(images, [CROP_PADDING] * 4).unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(count), :, top, left]
    crops[is_flipped] = crops[is_flipped].flip(-1)
    return crops


def _import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This data needs {error.name}: install lightning-spectral with its [{extra}] extra."
        ) from error


class InMemoryImages(LightningDataModule):
    """Splits and batches the images that a subclass's ``read_split`` returns."""

    max_pixel = 255

    def __init__(self, batch_size: int, val_size: int, split_seed: int, augment: bool = False) -> None:
        super().__init__()
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}.")
        if val_size < 0:
            raise ValueError(f"val_size must be 0 or more, got {val_size}.")
        self.batch_size, self.val_size, self.split_seed, self.augment = batch_size, val_size, split_seed, augment
        self.splits: dict[str, ImageBatches] = {}

    def read_split(self, train: bool) -> tuple[Tensor, Tensor]:
        """The training or test images, ``(N, C, H, W)`` from 0 to ``max_pixel``, and their labels."""
        raise NotImplementedError

    @override
    def setup(self, stage: str | None = None) -> None:
        if stage == "validate" and self.val_size == 0:
            raise ValueError("There is nothing to validate on with val_size=0: raise it, or run `test`.")
        if stage in ("fit", "validate", None) and "train" not in self.splits:
            images, labels = self.read_split(train=True)
            if self.val_size >= len(labels):
                raise ValueError(f"val_size={self.val_size} leaves none of the {len(labels)} images to train on.")
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(self.split_seed))
            val, train = order[: self.val_size], order[self.val_size :]
            self.splits["train"] = ImageBatches(images[train], labels[train], self.max_pixel, self.augment)
            self.splits["val"] = ImageBatches(images[val], labels[val], self.max_pixel)
        if stage in ("test", None) and "test" not in self.splits:
            self.splits["test"] = ImageBatches(*self.read_split(train=False), self.max_pixel)

    @override
    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["train"], self.batch_size, shuffle=True, collate_fn=collate_batch)

    @override
    def val_dataloader(self) -> DataLoader | list[DataLoader]:
        return create_evaluation_loader(self.splits["val"], self.batch_size, self.trainer) if self.val_size else []

    @override
    def test_dataloader(self) -> DataLoader:
        return create_evaluation_loader(self.splits["test"], self.batch_size, self.trainer)


class CIFAR10Data(InMemoryImages):
    """CIFAR-10, from torchvision's files or from a ``{train,test}/<class>/<image>`` tree.

    Args:
        root: The directory that holds ``train`` and ``test``, or torchvision's ``cifar-10-batches-py``.
        download: Have torchvision download the data into ``root`` if it is not there.
        batch_size: Images per batch, on each device.
        val_size: Training images held out for validation. With 0, all are trained on and nothing is validated.
        split_seed: Seed that selects the validation images.
        augment: Shift training images by up to 4 pixels and flip half of them.
    """

    def __init__(
        self,
        root: str | Path = "data",
        download: bool = False,
        batch_size: int = 128,
        val_size: int = 5000,
        split_seed: int = 0,
        augment: bool = False,
    ) -> None:
        super().__init__(batch_size, val_size, split_seed, augment)
        self.root = Path(root).expanduser()
        self.is_tree = (self.root / "train").is_dir()
        self.download = download and not self.is_tree
        if self.is_tree:
            self._check_classes()
        elif not download and not (self.root / "cifar-10-batches-py").is_dir():
            is_directory = self.root.is_dir()
            reason = "holds neither train/<class>/ nor cifar-10-batches-py/" if is_directory else "is not a directory"
            raise FileNotFoundError(
                f"No CIFAR-10 data: {self.root.absolute()} {reason}. "
                "Point --data.root at the data, or fetch it with --data.download true."
            )

    def _check_classes(self) -> None:
        if not (self.root / "test").is_dir():
            raise FileNotFoundError(f"{self.root} has a train directory but no test directory.")
        train, test = list_class_names(self.root / "train"), list_class_names(self.root / "test")
        if train != test:
            unmatched = [f"train/{name}" for name in train if name not in test]
            unmatched += [f"test/{name}" for name in test if name not in train]
            raise ValueError(f"In {self.root}, these class directories are in one split only: {', '.join(unmatched)}.")
        if len(train) != 10:
            raise ValueError(
                f"CIFAR-10 has 10 classes, but {self.root / 'train'} has {len(train)} directories: {train}."
            )

    @override
    def prepare_data(self) -> None:
        if self.download:
            _import_extra("torchvision.datasets", "recipes").CIFAR10(self.root, download=True)

    @override
    def read_split(self, train: bool) -> tuple[Tensor, Tensor]:
        if self.is_tree:
            return read_image_directory(self.root / ("train" if train else "test"), size=(32, 32))
        dataset = _import_extra("torchvision.datasets", "recipes").CIFAR10(self.root, train=train)
        return torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(dataset.targets)


class DigitsData(InMemoryImages):
    """scikit-learn's 1,797 handwritten digits, 1x8x8 each. Every sixth one is a test image. Needs no download.

    Args:
        batch_size: Images per batch, on each device.
        val_size: Training images held out for validation. With 0, all are trained on and nothing is validated.
        split_seed: Seed that selects the validation images.
    """

    max_pixel = 16

    def __init__(self, batch_size: int = 64, val_size: int = 217, split_seed: int = 0) -> None:
        super().__init__(batch_size, val_size, split_seed)

    @override
    def read_split(self, train: bool) -> tuple[Tensor, Tensor]:
        digits = _import_extra("sklearn.datasets", "demo").load_digits()
        images, labels = torch.tensor(digits.images, dtype=torch.uint8).unsqueeze(1), torch.tensor(digits.target).long()
        mask = (torch.arange(len(labels)) % 6 != 0) == train
        return images[mask], labels[mask]

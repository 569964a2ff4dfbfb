"""The data of the studies, as tensors in memory."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_spectral.recipes import CIFAR10Data, DigitsData
from lightning_spectral.recipes.text import TokenWindows, read_tokens

IMAGE_SHAPE = (3, 16, 16)
CONTEXT = 32
_EVALUATION_WINDOW_COUNT = 600

Examples = tuple[Tensor, Tensor]
"""Inputs and their targets."""


def sample_batch(examples: Examples, batch_size: int, generator: torch.Generator) -> Examples:
    indices = torch.randint(len(examples[0]), (batch_size,), generator=generator)
    return examples[0][indices], examples[1][indices]


@dataclass(frozen=True)
class Datasets:
    """The splits "train", "validation" and "test". With no ``image_directory``, images are scikit-learn's digits."""

    text_path: Path | None
    image_directory: Path | None

    @cached_property
    def text(self) -> dict[str, Examples]:
        """The first 90% of the text, and evenly spaced windows from each half of the rest."""
        tokens = read_tokens(self.text_path).unique(return_inverse=True)[1]
        parts = tokens.tensor_split([int(fraction * len(tokens)) for fraction in (0.9, 0.95)])
        splits = {}
        for name, part in zip(("train", "validation", "test"), parts, strict=True):
            windows = TokenWindows(part, CONTEXT)
            stride = 1 if name == "train" else max(1, len(windows) // _EVALUATION_WINDOW_COUNT)
            splits[name] = windows.__getitems__(list(range(0, len(windows), stride)))
        return splits

    @cached_property
    def images(self) -> dict[str, Examples]:
        """Pixels in [0, 1], resized to ``IMAGE_SHAPE``."""
        data = DigitsData() if self.image_directory is None else CIFAR10Data(self.image_directory)
        data.setup()
        splits = {}
        for name, split in zip(
            ("train", "validation", "test"), map(data.splits.get, ("train", "val", "test")), strict=True
        ):
            parts = [
                F.adaptive_avg_pool2d(part / split.max_pixel, IMAGE_SHAPE[1:]) for part in split.images.split(1000)
            ]
            splits[name] = torch.cat(parts).expand(-1, *IMAGE_SHAPE), split.labels
        return splits

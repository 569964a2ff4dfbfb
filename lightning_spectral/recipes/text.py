"""A text file as windows of tokens. A token is one byte of the text in UTF-8, so an ASCII character is one token."""

import unicodedata
from pathlib import Path
from typing import override

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_spectral.nn import checks
from lightning_spectral.recipes.data import collate_batch, create_evaluation_loader

VOCABULARY_SIZE = 256
MAX_FILE_BYTES = 2**30


def read_tokens(path: str | Path, encoding: str = "utf-8") -> Tensor:
    """The tokens of a text file as ``uint8``: in NFC, without a byte order mark, and with every line ending as LF."""
    path = Path(path).expanduser()
    if not path.is_file():
        reason = "is a directory" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path.absolute()} {reason}. Set --data.path to a text file.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, above the limit of {MAX_FILE_BYTES:,}. Use a part of it.")
    advice = "If it is text in another encoding, set --data.encoding, for example to utf-16 or cp1252."
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise ValueError(f"`encoding` must name a text encoding, such as utf-16, not {encoding!r}.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {encoding} text: {error.reason} at byte {error.start}. {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path} is not {encoding} text: it contains NUL characters. {advice}")
    if not text:
        raise ValueError(f"{path} is empty.")
    return torch.frombuffer(bytearray(unicodedata.normalize("NFC", text), "utf-8"), dtype=torch.uint8)


class TokenWindows(Dataset):
    """Consecutive windows of ``context`` tokens, each paired with the same window one token later."""

    def __init__(self, tokens: Tensor, context: int) -> None:
        self.tokens = tokens
        self._windows = tokens.unfold(0, context + 1, context)

    def __len__(self) -> int:
        return len(self._windows)

    @override
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        inputs, targets = self.__getitems__([index])
        return inputs[0], targets[0]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        windows = self._windows[indices].long()
        return windows[:, :-1], windows[:, 1:]


class TextData(LightningDataModule):
    """One text file: its start is the training split, and its end the validation split.

    Args:
        path: The file, of at most 1 GiB.
        encoding: Its encoding, by Python's name for it.
        context: Tokens per window. At most the network's ``context``.
        batch_size: Windows per batch, on each device.
        val_fraction: The fraction of the tokens that is held out for validation.
    """

    def __init__(
        self,
        path: str | Path = "input.txt",
        encoding: str = "utf-8",
        context: int = 64,
        batch_size: int = 32,
        val_fraction: float = 0.1,
    ) -> None:
        super().__init__()
        self.batch_size = checks.require_count(batch_size, "batch_size")
        checks.require_count(context, "context")
        if not 0 < val_fraction < 1:
            raise ValueError(f"`val_fraction` must be above 0 and below 1, not {val_fraction!r}.")
        tokens = read_tokens(path, encoding)
        val_count = round(val_fraction * len(tokens))
        train_count = len(tokens) - val_count
        if min(train_count, val_count) <= context:
            raise ValueError(
                f"{path} is too short: val_fraction={val_fraction} gives {train_count} training and {val_count} "
                f"validation tokens, and each split needs context + 1 = {context + 1}. Use a longer file, or lower "
                "--data.context."
            )
        train, val = tokens.split([train_count, val_count])
        self.splits = {"train": TokenWindows(train, context), "val": TokenWindows(val, context)}

    @override
    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["train"], self.batch_size, shuffle=True, collate_fn=collate_batch)

    @override
    def val_dataloader(self) -> DataLoader:
        return create_evaluation_loader(self.splits["val"], self.batch_size, self.trainer)

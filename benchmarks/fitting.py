"""Utilities of the training benchmarks: CIFAR-10, a silent Trainer, timers and reference norms."""

import argparse
import contextlib
import logging
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_spectral.recipes import CIFAR10Data

_FREQUENCY_COUNT = 48


def create_data_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--data", required=True, help="a CIFAR-10 directory, as for `lightning-spectral fit --data.root`"
    )
    return parser


def load_cifar(root: str, batch_size: int = 128) -> CIFAR10Data:
    data = CIFAR10Data(root, batch_size=batch_size, val_size=0)
    data.setup()
    return data


def create_quiet_trainer(device: torch.device, callbacks: Iterable[pl.Callback], **settings) -> pl.Trainer:
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(f"{package}.utilities.rank_zero").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    disabled = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator=device.type, callbacks=list(callbacks), **disabled, **{"devices": 1} | settings)
    trainer.print = lambda *_, **__: None
    return trainer


def compute_reference_matrices(module: nn.Module, use_min_grid: bool = False) -> Tensor | None:
    """Matrices whose largest singular value is the layer's norm, computed without this package.

    With ``use_min_grid``, a convolution's are those of the smallest circular grid that contains its kernel.
    """
    if isinstance(module, nn.MultiheadAttention):
        return module.in_proj_weight.detach().unflatten(0, (3, -1))
    if isinstance(module, nn.Linear):
        return module.weight.detach()[None]
    if not isinstance(module, nn.Conv2d):
        return None
    kernel, stride = module.weight.detach(), min(module.stride[0], module.kernel_size[0])
    padded_size = math.ceil(kernel.shape[-1] / stride) * stride
    phases = nn.functional.pixel_unshuffle(nn.functional.pad(kernel, [0, padded_size - kernel.shape[-1]] * 2), stride)
    spectrum = (
        torch.fft.fft2(phases) if use_min_grid else torch.fft.rfft2(phases, s=(_FREQUENCY_COUNT, _FREQUENCY_COUNT))
    )
    return spectrum.flatten(2).permute(2, 0, 1)


def compute_max_norm(modules: Iterable[nn.Module], lower_bound: float = 0.0, upcast: bool = False) -> float:
    """The maximum of the layers' norms and ``lower_bound``. A Cholesky test skips the matrices below it."""
    for module in modules:
        if (matrices := compute_reference_matrices(module)) is not None:
            matrices = matrices.to(torch.promote_types(matrices.dtype, torch.float64 if upcast else torch.float32))
            gram = matrices @ matrices.mH if matrices.shape[1] <= matrices.shape[2] else matrices.mH @ matrices
            threshold = lower_bound**2 * torch.eye(gram.shape[-1], device=gram.device)
            if len(violating_grams := gram[torch.linalg.cholesky_ex(threshold - gram).info > 0]):
                lower_bound = max(lower_bound, torch.linalg.eigvalsh(violating_grams).max().sqrt().item())
    return lower_bound


class FitTimer(pl.Callback):
    """Times a fit, excluding the time to compute the maximum norm of ``modules`` every ``every_n_steps``."""

    def __init__(self, modules: Iterable[nn.Module] = (), every_n_steps: int = 1) -> None:
        self.modules, self.every_n_steps = list(modules), every_n_steps
        self.max_observed_norm = self.seconds = 0.0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.seconds -= get_synchronized_time(trainer.strategy.root_device)

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.seconds += get_synchronized_time(trainer.strategy.root_device)

    def on_train_batch_end(self, trainer: pl.Trainer, *_) -> None:
        if self.modules and trainer.global_step % self.every_n_steps == 0:
            with self.pause_timer(trainer):
                self.max_observed_norm = compute_max_norm(self.modules, self.max_observed_norm)

    @contextlib.contextmanager
    def pause_timer(self, trainer: pl.Trainer) -> Iterator[None]:
        self.seconds += get_synchronized_time(trainer.strategy.root_device)
        yield
        self.seconds -= get_synchronized_time(trainer.strategy.root_device)


def time_hooks(callback: pl.Callback, device: torch.device) -> dict[str, float]:
    """Wrap ``callback``'s hooks, and return a dictionary that accumulates the seconds spent in each."""
    hook_seconds: dict[str, float] = defaultdict(float)

    def call_timed(name: str, hook: Callable[..., None], *args, **kwargs) -> None:
        hook_seconds[name] -= get_synchronized_time(device)
        hook(*args, **kwargs)
        hook_seconds[name] += get_synchronized_time(device)

    for name in dir(callback):
        is_hook = name == "after_step" or name.startswith("on_")
        if is_hook and getattr(type(callback), name) is not getattr(pl.Callback, name, None):
            setattr(callback, name, partial(call_timed, name, getattr(callback, name)))
    return hook_seconds


def get_synchronized_time(device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()

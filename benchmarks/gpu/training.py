"""Training on a workload, through ``Trainer.fit`` or a plain loop, under the control of a schedule.

A *schedule* is a generator. Each of its ``yield`` statements runs one training step, and training ends when it returns.
"""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Generator, Sequence
from typing import Self

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from benchmarks.fitting import create_quiet_trainer, get_synchronized_time
from benchmarks.gpu.reference import get_layers
from benchmarks.gpu.workloads import CAP, Batches
from lightning_spectral import SpectralController
from lightning_spectral.callbacks.base import ControlCallback

type Schedule[Result] = Generator[None, None, Result]


def time_steps(step_count: int, device: torch.device) -> Schedule[float]:
    """The mean seconds of the next ``step_count`` steps."""
    start = get_synchronized_time(device)
    yield from itertools.repeat(None, step_count)
    return (get_synchronized_time(device) - start) / step_count


class Classification(pl.LightningModule):
    """Trains a copy of ``network`` with fused AdamW, in bf16-mixed on a GPU. A batch is an index into ``batches``."""

    def __init__(self, network: nn.Module, batches: Batches, learning_rate: float) -> None:
        super().__init__()
        self.network, self.batches, self.learning_rate = copy.deepcopy(network), batches, learning_rate
        self.data_device = batches[0][0].device
        self.is_mixed_precision = self.data_device.type == "cuda"

    def apply_spectral_norm(self) -> Self:
        for layer in get_layers(self):
            parametrizations.spectral_norm(layer)
        return self

    def get_cap_arguments(self, **overrides: object) -> dict:
        """The arguments that cap the same layers as ``apply_spectral_norm``."""
        layers = get_layers(self)
        include = [name for name, module in self.named_modules() if module in layers]
        return {"max_norm": CAP, "include": include, "algorithm": "polynomial", "cuda_graph": True} | overrides

    def create_controller(self, optimizers: Sequence[torch.optim.Optimizer], **overrides: object) -> SpectralController:
        with contextlib.redirect_stdout(None):
            return SpectralController(self, list(optimizers), **self.get_cap_arguments(**overrides))

    def training_step(self, index: int) -> Tensor:
        inputs, labels = self.batches[index % len(self.batches)]
        return F.cross_entropy(self.network(inputs), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, fused=True)

    def on_train_end(self) -> None:
        # Lightning's teardown would copy the optimizer's state, the gradients and the weights to the host.
        self.trainer.optimizers[0].state.clear()
        self.zero_grad()

    def cpu(self) -> Self:
        return self

    def fit[Result](self, callbacks: Sequence[pl.Callback], schedule: Schedule[Result]) -> Result:
        """The first step includes the start-up of the fit. ``callbacks`` are removed when ``schedule`` returns."""
        runner, precision = _ScheduleRunner(schedule), "bf16-mixed" if self.is_mixed_precision else "32-true"
        trainer = create_quiet_trainer(self.data_device, [*callbacks, runner], precision=precision, max_epochs=1)
        _raise_on_failed_capture()
        next(schedule)
        trainer.fit(self, range(2**30))
        return runner.result

    def remove_callbacks(self) -> None:
        """Continue the fit with only its schedule, and without the proofs and audits that end a fit."""
        callbacks = self.trainer.callbacks
        self.trainer.callbacks = [callback for callback in callbacks if isinstance(callback, _ScheduleRunner)]
        for callback in callbacks:
            base = ControlCallback if isinstance(callback, ControlCallback) else type(callback)
            base.teardown(callback, self.trainer, self, "fit")

    def run_loop[Result](self, optimizers: Sequence[torch.optim.Optimizer], schedule: Schedule[Result]) -> Result:
        """Train with no Trainer. The loss of each step is appended to ``losses``."""
        _raise_on_failed_capture()
        self.losses: list[Tensor] = []
        while True:
            try:
                next(schedule)
            except StopIteration as stop:
                return stop.value
            with torch.autocast(self.data_device.type, torch.bfloat16, enabled=self.is_mixed_precision):
                loss = self.training_step(len(self.losses))
            self.losses.append(loss.detach())
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()


class _ScheduleRunner(pl.Callback):
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Classification, *_: object) -> None:
        try:
            next(self.schedule)
        except StopIteration as stop:
            self.result, trainer.should_stop = stop.value, True
            pl_module.remove_callbacks()


def _raise_on_failed_capture() -> None:
    """The fallback to an eager step must not be reported as the time of a graph."""
    warnings.filterwarnings("error", ".*without a CUDA graph")

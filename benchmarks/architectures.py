"""Fits with default arguments and a cap that binds, beside torch's `spectral_norm`, on synthetic data."""

import argparse
import contextlib
import functools
import io
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.fitting import create_quiet_trainer, get_synchronized_time
from benchmarks.gpu.workloads import Batches, create_discriminator, create_images
from benchmarks.interfaces import fit_in_loop, fit_in_transformers
from benchmarks.interleaving import InterleavedFitTimer, run_interleaved
from benchmarks.overhead import apply_torch_spectral_norm
from benchmarks.timing import Ratio, Row, add_devices_argument, print_report
from lightning_spectral import MomentSharpCallback

BATCH_SIZE = 128
# inputs, hidden width, hidden layers, steps
MLP_SHAPES = ((700, 384, 4, 400), (100, 64, 3, 400), (256, 128, 6, 400), (1200, 768, 3, 200), (512, 2048, 2, 100))


@dataclass(frozen=True)
class Workload:
    """``compute_loss`` takes the network's outputs and the labels."""

    name: str
    create_network: Callable[[], nn.Module]
    create_batches: Callable[[], Batches]
    learning_rate: float
    cap: float
    compute_loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy

    def build_network(self, seed: int, device: torch.device, *, has_spectral_norm: bool) -> nn.Module:
        torch.manual_seed(seed)
        network = self.create_network().to(device)
        return apply_torch_spectral_norm(network) if has_spectral_norm else network

    def build_batches(self, seed: int, device: torch.device) -> Batches:
        torch.manual_seed(seed)
        return [(inputs.to(device), labels.to(device)) for inputs, labels in self.create_batches()]


def define_mlp(input_size: int, width: int, depth: int, step_count: int) -> Workload:
    def create_network() -> nn.Module:
        hidden = [
            module for size in (input_size, *[width] * (depth - 1)) for module in (nn.Linear(size, width), nn.ReLU())
        ]
        return nn.Sequential(*hidden, nn.Linear(width, 10))

    def create_batches() -> Batches:
        pixels = torch.randperm(3 * 32 * 32)[:input_size]
        return [(images.flatten(1)[:, pixels], labels) for images, labels in create_images(step_count, BATCH_SIZE)]

    return Workload(f"MLP {input_size}-{width}x{depth}-10", create_network, create_batches, 1e-3, 2.0)


def define_discriminator(width: int, step_count: int) -> Workload:
    """Hinge loss on 64 images and 64 generated ones. Those have the same distribution but for a fixed blur."""

    def create_batches() -> Batches:
        signs = torch.tensor([1.0, -1.0]).repeat_interleave(BATCH_SIZE // 2)
        halves = (images.tanh().chunk(2) for images, _ in create_images(step_count, BATCH_SIZE))
        return [(torch.cat([real, F.avg_pool2d(other, 3, 1, 1)]), signs) for real, other in halves]

    def compute_loss(scores: Tensor, signs: Tensor) -> Tensor:
        return F.relu(1 - signs * scores[:, 0]).mean()

    network = functools.partial(create_discriminator, width)
    return Workload(f"Miyato's discriminator, width {width}", network, create_batches, 2e-4, 1.0, compute_loss)


def define_vocoder(step_count: int) -> Workload:
    """HiFi-GAN's scale discriminator (Kong et al., 2020) at a quarter of its width, with a least-squares loss."""

    def create_network() -> nn.Module:
        channels, strides, groups = (32, 32, 64, 128, 256, 256), (2, 2, 4, 4, 1), (4, 16, 16, 16, 16)
        layers = [nn.Conv1d(1, 32, 15, padding=7)]
        for sizes, stride, group_count in zip(itertools.pairwise(channels), strides, groups, strict=True):
            layers.append(nn.Conv1d(*sizes, 41, stride, 20, groups=group_count))
        layers.append(nn.Conv1d(256, 256, 5, padding=2))
        body = [module for layer in layers for module in (layer, nn.LeakyReLU(0.1))]
        return nn.Sequential(*body, nn.Conv1d(256, 1, 3, padding=1))

    def create_batches() -> Batches:
        waveforms, targets = torch.randn(step_count, 4, 1, 8192), torch.tensor([1.0, 1.0, 0.0, 0.0])
        waveforms[:, :2] = waveforms[:, :2].cumsum(-1).sin()
        return [(waveform, targets) for waveform in waveforms]

    def compute_loss(scores: Tensor, targets: Tensor) -> Tensor:
        return (scores - targets[:, None, None]).square().mean()

    return Workload("vocoder discriminator", create_network, create_batches, 2e-4, 1.0, compute_loss)


class _Model(pl.LightningModule):
    def __init__(self, network: nn.Module, workload: Workload) -> None:
        super().__init__()
        self.network, self.workload = network, workload

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.workload.compute_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.workload.learning_rate, fused=True)


class _StartupTimer(InterleavedFitTimer):
    """Also records the time up to the end of the first step."""

    def on_train_batch_end(self, trainer: pl.Trainer, *arguments) -> None:
        if trainer.global_step == 1:
            self.startup_seconds = self.seconds + get_synchronized_time(trainer.strategy.root_device)
        super().on_train_batch_end(trainer, *arguments)


class _Times(NamedTuple):
    """Seconds in each round."""

    fit: list[float]
    after_first_step: list[float]


def _fit_interleaved(
    workload: Workload, device: torch.device, rounds: int, arms: Sequence[str], *, monitors_norms: bool
) -> tuple[Mapping[str, _Times], int, float]:
    """Each arm's times, the step count, and the largest norm over the cap. An arm is a peer or an ``algorithm``."""
    times, max_norm = {arm: _Times([], []) for arm in arms}, 0.0

    def fit(arm: str, network: nn.Module, batches: Batches) -> None:
        nonlocal max_norm
        is_capped = arm not in ("plain", "torch")
        timer = _StartupTimer(network.modules() if is_capped and monitors_norms else (), every_n_steps=37)
        callbacks = [MomentSharpCallback(workload.cap, algorithm=arm), timer] if is_capped else [timer]
        trainer = create_quiet_trainer(device, callbacks, max_steps=len(batches))
        trainer.fit(_Model(network, workload), iter(batches))
        times[arm].fit.append(timer.seconds)
        times[arm].after_first_step.append(timer.seconds - timer.startup_seconds)
        max_norm = max(max_norm, timer.max_observed_norm)

    for seed in range(rounds):
        batches = workload.build_batches(seed, device)
        networks = [workload.build_network(seed, device, has_spectral_norm=arm == "torch") for arm in arms]
        run_interleaved([functools.partial(fit, *pair, batches) for pair in zip(arms, networks, strict=True)])
    return times, len(batches), max_norm / workload.cap


def _create_added_time_row(name: str, step_count: int, *seconds: Sequence[float], note: str = "") -> Row:
    """``seconds`` are those of the plain fit, of torch's and of ours."""
    plain, *others = seconds
    peer, ours = ([(x - y) / step_count for x, y in zip(each, plain, strict=True)] for each in others)
    note = f"adds {1e3 * statistics.median(ours):.2f} ms, torch {1e3 * statistics.median(peer):.2f} ms{note}"
    return Row(f"{name}, {step_count} steps", "added time / torch's", Ratio.of(ours, peer), max_ratio=1, note=note)


def measure_convolution_rows(workload: Workload, device: torch.device, rounds: int) -> Iterator[Row]:
    """The start includes the exact projection of the layers that are initialized over the cap."""
    times, step_count, _ = _fit_interleaved(workload, device, rounds, ("torch", "auto"), monitors_norms=False)
    name, peer, ours = f"{workload.name}, {step_count} steps", times["torch"], times["auto"]
    note = f"{1e3 * statistics.median(peer.after_first_step) / (step_count - 1):.0f} ms a step with torch's"
    ratio = Ratio.of(ours.after_first_step, peer.after_first_step)
    yield Row(name, "time after the first step / torch's", ratio, max_ratio=1.25, note=note)
    note = f"the start takes {statistics.median(ours.fit) - statistics.median(ours.after_first_step):.1f} s"
    yield Row(name, "time of the fit / torch's", Ratio.of(ours.fit, peer.fit), max_ratio=1.25, note=note)


def measure_mlp_rows(device: torch.device, rounds: int) -> Iterator[Row]:
    arms = ("plain", "torch", "auto")
    # The first fit of a process pays for imports.
    _fit_interleaved(define_mlp(64, 64, 2, 2), device, 1, arms, monitors_norms=False)
    for workload in itertools.starmap(define_mlp, MLP_SHAPES):
        times, step_count, max_ratio = _fit_interleaved(workload, device, rounds, arms, monitors_norms=True)
        note = f"; worst norm / cap {max_ratio:.3f}"
        yield _create_added_time_row(workload.name, step_count, *(times[arm].fit for arm in arms), note=note)


def measure_polynomial_rows(device: torch.device, rounds: int) -> Iterator[Row]:
    arms = ("plain", "subspace", "polynomial")
    _fit_interleaved(define_mlp(64, 64, 2, 2), device, 1, arms, monitors_norms=False)
    for *shape, _ in MLP_SHAPES[:4]:
        workload = define_mlp(*shape, 100)
        times, step_count, _ = _fit_interleaved(workload, device, rounds, arms, monitors_norms=False)
        subspace, polynomial = (
            [x - y for x, y in zip(times[arm].fit, times["plain"].fit, strict=True)] for arm in arms[1:]
        )
        yield Row(
            f"{workload.name}, {step_count} steps", "added time: polynomial / subspace", Ratio.of(polynomial, subspace)
        )


def measure_interface_rows(device: torch.device, rounds: int) -> Iterator[Row]:
    workload = define_mlp(*MLP_SHAPES[0])
    for name, fit in {"SpectralController": fit_in_loop, "SpectralTrainerCallback": fit_in_transformers}.items():
        seconds = []
        # The first round only pays for the imports.
        for seed, step_count in enumerate([1, *[None] * rounds]):
            batches, fits = workload.build_batches(seed, device)[:step_count], []
            for arm in ("plain", "torch", "auto"):
                network = workload.build_network(seed, device, has_spectral_norm=arm == "torch")
                cap = workload.cap if arm == "auto" else None
                fits.append(functools.partial(fit, network, batches, workload.learning_rate, cap))
            with contextlib.redirect_stdout(io.StringIO()):
                seconds.append(run_interleaved(fits))
        yield _create_added_time_row(f"`{name}`, {workload.name}", len(batches), *zip(*seconds[1:], strict=True))


# Each group's rows, and its default number of rounds.
GROUPS: dict[str, tuple[Callable[[torch.device, int], Iterator[Row]], int]] = {
    "discriminator": (functools.partial(measure_convolution_rows, define_discriminator(64, 50)), 1),
    "narrow-discriminator": (functools.partial(measure_convolution_rows, define_discriminator(32, 100)), 1),
    "vocoder": (functools.partial(measure_convolution_rows, define_vocoder(100)), 2),
    "mlp": (measure_mlp_rows, 2),
    "interfaces": (measure_interface_rows, 3),
    "polynomial": (measure_polynomial_rows, 2),
}


def measure_rows(
    device: torch.device, groups: Sequence[str] = tuple(GROUPS), rounds: int | None = None
) -> Iterator[Row]:
    for group in groups:
        measure_group, default_rounds = GROUPS[group]
        yield from measure_group(device, rounds or default_rounds)


if __name__ == "__main__":
    parser = add_devices_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--rounds", type=int, help="by default, as many as fit in about two minutes a group")
    arguments = parser.parse_args()
    print_report(lambda device: measure_rows(device, arguments.groups, arguments.rounds), arguments.devices)

"""Memory use, checkpoints and resumption after SIGKILL in a long run: ``python -m benchmarks.soak``."""

import argparse
import gc
import logging
import multiprocessing
import os
import signal
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback

CAP = 1.0
STEPS_PER_EPOCH = 500
SAMPLE_COUNT = 5


class SaturatingModel(pl.LightningModule):
    """Its targets are unreachable under the cap, so the cap is active in every layer."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24))

    def training_step(self, x: Tensor) -> Tensor:
        return (self.net(x) - 4 * x.flip(1) * torch.linspace(0, 1, 24) ** 8).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


class MemoryMonitor(pl.Callback):
    """Samples memory use ``SAMPLE_COUNT`` times, and kills its own process at step ``kill_at``."""

    def __init__(self, steps: int, kill_at: int | None) -> None:
        self.period, self.kill_at = steps // SAMPLE_COUNT, kill_at
        self.samples: list[tuple[int, float, int]] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if trainer.global_step % self.period == 0:
            gc.collect()
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            tensor_count = sum(type(item) is Tensor for item in gc.get_objects())
            self.samples.append((trainer.global_step, resident / 2**20, tensor_count))


def train_model(
    directory: Path, steps: int, kill_at: int | None = None, resume: Path | None = None
) -> tuple[SaturatingModel, MemoryMonitor]:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    batches, model, monitor = torch.randn(STEPS_PER_EPOCH, 16, 24), SaturatingModel(), MemoryMonitor(steps, kill_at)
    callbacks = [
        MomentSharpCallback(CAP, exclude="net.4"),
        MomentSharpCallback(CAP, "rescale", include="net.4"),
        KyFanCertificateCallback((1,), include="net.2"),
        ModelCheckpoint(directory, "{epoch:04}", save_top_k=-1),
        ModelCheckpoint(directory, "{step}", every_n_train_steps=137, save_top_k=-1, save_weights_only=True),
        monitor,
    ]
    quiet_settings: dict[str, Any] = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    # With max_steps alone, Lightning repeats a batch when it resumes.
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=steps // STEPS_PER_EPOCH, accelerator="cpu", **quiet_settings)
    trainer.fit(model, DataLoader(batches, batch_size=None), ckpt_path=resume, weights_only=True)
    return model, monitor


def compute_max_norm(path: Path) -> float:
    weights = torch.load(path, weights_only=True)["state_dict"].values()
    return max(torch.linalg.matrix_norm(weight.double(), 2).item() for weight in weights if weight.ndim == 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help=f"a multiple of {STEPS_PER_EPOCH}")
    steps = parser.parse_args().steps
    if steps < 2 * STEPS_PER_EPOCH or steps % STEPS_PER_EPOCH:
        parser.error(f"--steps must make two or more whole epochs of {STEPS_PER_EPOCH}")
    kill_at = steps - STEPS_PER_EPOCH // 3
    with tempfile.TemporaryDirectory() as name:
        uninterrupted_directory, killed_directory = Path(name, "whole"), Path(name, "killed")
        model, monitor = train_model(uninterrupted_directory, steps)
        process = multiprocessing.get_context("spawn").Process(
            target=train_model, args=(killed_directory, steps, kill_at)
        )
        process.start()
        process.join()
        resumed, _ = train_model(killed_directory, steps, resume=max(killed_directory.glob("epoch=*.ckpt")))
        norms = [compute_max_norm(path) for path in uninterrupted_directory.glob("*.ckpt")]
    is_identical = all(map(torch.equal, model.parameters(), resumed.parameters(), strict=True))

    print("| step | resident memory (MiB) | live tensors |\n| --- | --- | --- |")
    for step, resident, tensor_count in monitor.samples:
        print(f"| {step:,} | {resident:.1f} | {tensor_count} |")
    violation_count = sum(norm > CAP for norm in norms)
    print(f"{len(norms)} checkpoints, {violation_count} over the cap; the largest norm is {max(norms) / CAP:.6f} of it")
    print(
        f"killed at step {kill_at:,} (exit code {process.exitcode}) and resumed: "
        f"same weights to the bit: {is_identical}"
    )
    if violation_count or not is_identical or process.exitcode != -signal.SIGKILL:
        raise SystemExit(1)


if __name__ == "__main__":
    main()

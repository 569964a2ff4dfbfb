"""The time that the audit callback adds to whole, healthy fits, with default settings and a TensorBoard logger."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pydoc_data import topics

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from benchmarks.fitting import create_quiet_trainer, get_synchronized_time, load_cifar, time_hooks
from benchmarks.timing import Ratio, Row
from lightning_spectral import TrueNormAuditCallback
from lightning_spectral.recipes import CifarResNet, Classifier
from lightning_spectral.recipes.language_model import CharTransformer, LanguageModel
from lightning_spectral.recipes.text import TextData


def time_fit(name: str, module: pl.LightningModule, batches: Iterable, step_count: int, device: torch.device) -> Row:
    """The hooks are timed inside one fit, since noise would dominate a difference of two."""
    callback, reports = TrueNormAuditCallback(), []
    hook_seconds = time_hooks(callback, device)
    recorder = pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: reports.append(callback.report))
    with tempfile.TemporaryDirectory() as directory:
        trainer = create_quiet_trainer(device, [callback, recorder], max_steps=step_count)
        trainer.logger = TensorBoardLogger(directory)
        start = get_synchronized_time(device)
        trainer.fit(module, itertools.cycle(batches))
        baseline_seconds = get_synchronized_time(device) - start - sum(hook_seconds.values())
    assert callback.divergence is None
    spike_count = trainer.callback_metrics["audit/optimizer/gradient_spikes"]
    note = (
        f"{1e3 * baseline_seconds / step_count:.3g} ms a step; "
        f"{spike_count:.0f} spikes, {len(set(map(id, reports)))} audits; "
    )
    note += ", ".join(f"{hook} {x:.2f} s" for hook, x in hook_seconds.items() if x >= 0.01)
    ratio = Ratio.of([100 * sum(hook_seconds.values())], [baseline_seconds])
    return Row(f"{name}, {step_count} steps", "% added to the fit", ratio, max_ratio=2, note=note)


def measure_rows(device: torch.device, network: str, data_root: str | None, step_count: int) -> Iterator[Row]:
    torch.manual_seed(0)
    batches = list(itertools.islice(TextData(topics.__file__).train_dataloader(), step_count))
    # The first fit of a process imports matplotlib and TensorBoard, which is no cost of a step.
    time_fit("", LanguageModel(CharTransformer(16, 1)), batches, 20, device)
    if network == "transformer":
        module = LanguageModel(CharTransformer())
        yield time_fit("transformer of width 96 and depth 2", module, batches, step_count, device)
    elif network == "wide-transformer":
        module = LanguageModel(CharTransformer(192, 2), lr=3e-3)
        yield time_fit("transformer of width 192 and depth 2", module, batches, step_count, device)
    else:
        batches = list(itertools.islice(load_cifar(data_root, 32).train_dataloader(), step_count))
        yield time_fit("ResNet-20, batches of 32", Classifier(CifarResNet()), batches, step_count, device)

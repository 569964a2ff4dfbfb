"""Audit cost: against weightwatcher, inside a fit, and by model size. Needs the `benchmarks` extra."""

import argparse
import functools
import itertools
import logging
import tempfile
import warnings
from collections.abc import Iterator

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
lazy from transformers import AutoModel
lazy from weightwatcher import WeightWatcher
lazy from weightwatcher.constants import DEFAULT_PARAMS, LAYER_TYPE

from benchmarks.fitting import get_synchronized_time, time_hooks
from benchmarks.timing import Ratio, Row, add_devices_argument, format_milliseconds, print_report, time_interleaved
from lightning_spectral import TrueNormAuditCallback, audit
from lightning_spectral.recipes import CifarResNet, Classifier, ImageMLP

STEPS_PER_EPOCH = 391  # CIFAR-10 in batches of 128.


def compare_with_weightwatcher(device: torch.device) -> Iterator[Row]:
    """weightwatcher only computes the spectra of the same layers; its `analyze` would also fit power laws."""
    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased").to(device)
    norms = {}

    def run_audit() -> None:
        norms["ours"] = [layer.norm for layer in audit(model)]

    def run_weightwatcher() -> None:
        watcher, params = WeightWatcher(model=model), DEFAULT_PARAMS.copy()
        layers = watcher.make_layer_iterator(model, params=params)
        dense = (layer for layer in layers if layer.the_type == LAYER_TYPE.DENSE)
        norms["peer"] = [float(watcher.apply_esd(layer, params).evals.max()) ** 0.5 for layer in dense]

    times = time_interleaved({"ours": run_audit, "peer": run_weightwatcher}, device, rounds=3)
    torch.testing.assert_close(norms["ours"], norms["peer"], rtol=1e-3, atol=0)
    note = (
        f"{len(norms['ours'])} layers, "
        f"{format_milliseconds(times['ours'])} against {format_milliseconds(times['peer'])}"
    )
    yield Row(
        "`audit` of DistilBERT", "weightwatcher's spectra / ours", Ratio.of(times["peer"], times["ours"]), 2, note=note
    )


def time_fit(network: nn.Module, steps: int, device: torch.device, **arguments) -> tuple[float, dict[str, float]]:
    """Fit seconds excluding the callback, and seconds per hook. Noise would dominate a difference of two fits."""
    callback = TrueNormAuditCallback(**arguments)
    hook_seconds = time_hooks(callback, device)
    batches = [(torch.rand(128, 3, 32, 32), torch.randint(10, (128,))) for _ in range(16)]
    disabled = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with tempfile.TemporaryDirectory() as directory:
        trainer = pl.Trainer(
            accelerator=device.type,
            devices=1,
            max_steps=steps,
            callbacks=callback,
            logger=TensorBoardLogger(directory),
            **disabled,
        )
        start = get_synchronized_time(device)
        trainer.fit(Classifier(network), itertools.islice(itertools.cycle(batches), steps))
        return get_synchronized_time(device) - start - sum(hook_seconds.values()), hook_seconds


def measure_fit_overhead(device: torch.device) -> Iterator[Row]:
    """Uses a TensorBoard logger and preloaded batches."""
    time_fit(ImageMLP([8]), 2, device)
    period = TrueNormAuditCallback().every_n_steps
    for name, network, epochs, steps, arguments in (
        ("6-layer MLP", ImageMLP, 3, 3 * STEPS_PER_EPOCH, {}),
        ("6-layer MLP, gradient_every_n_steps=25", ImageMLP, 3, 3 * STEPS_PER_EPOCH, {"gradient_every_n_steps": 25}),
        ("ResNet-20", CifarResNet, 10, 20, {}),
    ):
        baseline_seconds, hook_seconds = time_fit(network(), steps, device, **arguments)
        boundary_seconds = {
            hook: hook_seconds.pop(hook) for hook in ("on_fit_start", "on_train_start", "on_train_end", "on_fit_end")
        }
        # A truncated run is extrapolated to its recipe's length, including the additional audits and figures.
        scale, missing_audit_count = (
            epochs * STEPS_PER_EPOCH / steps,
            epochs * STEPS_PER_EPOCH // period - steps // period,
        )
        total = (
            scale * sum(hook_seconds.values())
            + missing_audit_count * (boundary_seconds["on_train_end"] + boundary_seconds["on_fit_end"])
            + sum(boundary_seconds.values())
        )
        note = (
            f"one run; {1e3 * baseline_seconds / steps:.3g} ms a step, "
            f"{1e3 * boundary_seconds['on_train_end']:.0f} ms an audit, "
            f"{1e3 * boundary_seconds['on_fit_end']:.0f} ms a figure; "
            f"reading gradients is {100 * hook_seconds['on_before_optimizer_step'] / baseline_seconds:.2g}%"
        )
        workload = f"audit callback, {name}, {epochs} epochs" + (f", scaled from {steps} steps" if scale > 1 else "")
        yield Row(
            workload, "% of the plain fit", Ratio.of([100 * total], [scale * baseline_seconds]), max_ratio=2, note=note
        )


def measure_peak_megabytes(function) -> float:
    """The peak memory that torch allocates during ``function``, above the initial allocation."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def measure_scaling(device: torch.device, widths=(256, 512, 1024, 2048)) -> Iterator[Row]:
    depths = (2, 4, 8, 16)
    for width in widths:
        deepest = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(depths[-1])))
        audits = {depth: functools.partial(audit, deepest[:depth]) for depth in depths}
        peaks = [measure_peak_megabytes(function) for function in audits.values()]
        times = time_interleaved(audits, device, rounds=1 if width == 2048 else 3)
        per_layer = {depth: [seconds / depth for seconds in times[depth]] for depth in depths}
        note = (
            f"at depths {depths}: {', '.join(format_milliseconds(times[depth]) for depth in depths)}; "
            f"peak {', '.join(f'{peak:.1f}' for peak in peaks)} MB"
        )
        yield Row(
            f"`audit`, width {width}",
            "time a layer, depth 16 / depth 2",
            Ratio.of(per_layer[16], per_layer[2]),
            note=note,
        )


PARTS = {"peer": compare_with_weightwatcher, "fit": measure_fit_overhead, "grid": measure_scaling}


def measure_rows(device: torch.device, parts=tuple(PARTS)) -> Iterator[Row]:
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    torch.manual_seed(0)
    for part in parts:
        yield from PARTS[part](device)


if __name__ == "__main__":
    parser = add_devices_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    print_report(functools.partial(measure_rows, parts=arguments.only), arguments.devices)

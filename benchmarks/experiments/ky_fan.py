"""Does the Ky Fan penalty lower norms, or stabilize training, at equal accuracy? And is the certificate useful?"""

from dataclasses import replace
from functools import partial

import lightning.pytorch as pl
import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from benchmarks.experiments.arms import KY_FAN_ARMS
from benchmarks.experiments.protocol import report_stability, tune_learning_rates
from benchmarks.experiments.report import (
    Report,
    compute_half_width,
    compute_mean,
    create_interval_column,
    create_setting_column,
    format_interval,
)
from benchmarks.experiments.runner import Result, Runner, Trial, Workspace
from benchmarks.experiments.training import create_network, train_network
from benchmarks.fitting import compute_max_norm
from lightning_spectral import KroneckerLinear
from lightning_spectral.functional import ky_fan_certificate
from lightning_spectral.functional.kronecker.ky_fan import METHODS

KS = (1, 8, 32)
_SAMPLE_INTERVAL_COUNT = 4


def compute_exact_ky_fan(weight: Tensor) -> Tensor:
    float64_weight = weight.detach().double()
    return (
        torch.linalg.eigvalsh(float64_weight @ float64_weight.T)
        .flip(0)
        .clamp_min(0)
        .sqrt()
        .cumsum(0)[[k - 1 for k in KS]]
    )


class _LoosenessRecorder(pl.Callback):
    """Records certificate / exact value for each method, from the start of training to its end."""

    def __init__(self) -> None:
        self.ratios: dict[str, list[list[float]]] = {method: [] for method in METHODS}

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.on_train_batch_end(trainer, pl_module)

    @torch.no_grad()
    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_) -> None:
        layer = pl_module.network.kron
        if (
            isinstance(layer, KroneckerLinear)
            and trainer.global_step % (trainer.max_steps // _SAMPLE_INTERVAL_COUNT) == 0
        ):
            exact_value = compute_exact_ky_fan(layer.to_dense())
            for method, ratios in self.ratios.items():
                ratios.append((ky_fan_certificate(layer.A, layer.B, KS, method) / exact_value).tolist())


def measured(workspace: Workspace, trial: Trial) -> Result:
    network, looseness = create_network(workspace, trial), _LoosenessRecorder()
    result = train_network(workspace, trial, network, [looseness])
    sums = compute_exact_ky_fan(network.kron.weight).tolist()
    return result | {
        **{f"top {k}": value for k, value in zip(KS, sums, strict=True)},
        "product": sums[0] * compute_max_norm([network.fc1]) * compute_max_norm([network.head]),
        "parameters": sum(
            parameter.numel() for name, parameter in network.kron.named_parameters() if "bias" not in name
        ),
        "looseness": looseness.ratios,
    }


def run_study(runner: Runner, report: Report) -> None:
    report.add("## Ky Fan certificates")
    tuned = tune_learning_rates(
        runner, measured, "kronecker", {name: arm.strengths[0] for name, arm in KY_FAN_ARMS.items()}
    )
    trials = {
        f"{name}, alpha {strength:g}" if arm.control else name: replace(tuned[name], strength=strength)
        for name, arm in KY_FAN_ARMS.items()
        for strength in arm.strengths[runner.size.sweep]
    }
    groups = {name: trial.expand_seeds(runner.size.seed_count) for name, trial in trials.items()}
    results = runner.run("kronecker: arms", measured, groups)
    columns = {
        "weights": lambda runs: f"{runs[0]['parameters']:,}",
        "rate": create_setting_column("lr"),
        "validation": create_interval_column("validation"),
        "test": create_interval_column("test"),
        **{f"top {k}": create_interval_column(f"top {k}", 2 if k == 1 else 1) for k in KS},
        "product of the three norms": create_interval_column("product"),
        "gradient-norm variance": create_interval_column("gradient_variance", 3),
    }
    report.add_table("Accuracy and true norms", results, columns)

    def format_final_looseness(method: str, k_index: int, runs: list[Result]) -> str:
        return format_interval((run["looseness"][method][-1][k_index] for run in runs), 2)

    ranked = sorted(trials, key=lambda label: compute_mean(results[label], "validation"))
    best = {name: [label for label in ranked if trials[label].arm == name][-1] for name in KY_FAN_ARMS}
    selected = {label: results[label] for label in best.values()}
    sums = {name: runs for name, runs in selected.items() if runs[0]["looseness"]["tightest"]}
    columns = {
        f"{method}, k = {k}": partial(format_final_looseness, method, k_index)
        for method in METHODS
        for k_index, k in enumerate(KS)
    }
    report.add_table("Certificate / truth after training", sums, columns)
    compared = list(selected)[:4]
    curves = {name: selected[name] for name in compared}
    report.add_figure(
        "looseness", {f"k = {k}": partial(_draw_looseness, curves, k_index) for k_index, k in enumerate(KS)}
    )
    report_stability(runner, report, {name: trials[name] for name in compared}, extra_factors=(2,))


def _draw_looseness(arms: dict[str, list[Result]], k_index: int, axes: Axes) -> None:
    for colour, (name, runs) in enumerate(arms.items()):
        for method, style in zip(METHODS, ("-", "--"), strict=True):
            ratios = np.array([run["looseness"][method] for run in runs])[:, :, k_index]
            progress, errors = np.linspace(0, 1, ratios.shape[1]), [compute_half_width(column) for column in ratios.T]
            label = name if style == "-" else None
            axes.errorbar(progress, ratios.mean(0), errors, fmt=f"C{colour}{style}", label=label)
    axes.set(xlabel="share of training", ylabel="tightest (solid), majorization (dashed) / truth", ylim=(1, None))

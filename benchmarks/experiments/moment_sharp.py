"""Is moment-sharp control less biased, more stable or cheaper than other methods of norm control?"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from benchmarks.experiments import frozen
from benchmarks.experiments.arms import MOMENT_ARMS, SHARED_CAP, WEIGHT_DECAY_ONLY
from benchmarks.experiments.protocol import report_stability, tune_learning_rates
from benchmarks.experiments.report import (
    Report,
    compute_half_width,
    compute_mean,
    create_interval_column,
    create_setting_column,
    format_interval,
)
from benchmarks.experiments.runner import Job, Result, Runner, Trial
from benchmarks.experiments.training import counted, timed

TITLES = {"mlp": "6-layer MLP", "resnet": "ResNet-8 without BatchNorm"}
_EQUAL_NORMS = (2.0, 3.0)
_PENALTY_ALPHAS = (1e-3, 1e-2, 1e-1, 1.0)


@dataclass
class Sweep:
    """Every arm at each of its strengths, on one network and with one setting of AdamW."""

    runner: Runner
    results: Mapping[Trial, list[Result]]

    @classmethod
    def create(cls, runner: Runner, network: str) -> Sweep:
        default_strengths = {WEIGHT_DECAY_ONLY: MOMENT_ARMS[WEIGHT_DECAY_ONLY].strengths[0]}
        baseline = tune_learning_rates(runner, frozen.kept, network, default_strengths)[WEIGHT_DECAY_ONLY]
        trials = [
            replace(baseline, arm=name, strength=strength)
            for name, arm in MOMENT_ARMS.items()
            for strength in arm.strengths[runner.size.sweep]
        ]
        groups = {trial: trial.expand_seeds(runner.size.seed_count) for trial in trials}
        return cls(runner, runner.run(f"{network}: caps", frozen.kept, groups))

    def get_arm_trials(self, name: str) -> list[Trial]:
        return [trial for trial in self.results if trial.arm == name]

    @property
    def baseline(self) -> Trial:
        return self.get_arm_trials(WEIGHT_DECAY_ONLY)[0]

    def find_best(self) -> dict[str, Trial]:
        return {
            name: max(self.get_arm_trials(name), key=lambda t: compute_mean(self.results[t], "validation"))
            for name in MOMENT_ARMS
        }

    def find_nearest(self, norm: float) -> dict[str, Trial]:
        """The baseline, and each control at the strength that brings its true norm nearest to ``norm``."""

        def compute_distance(trial: Trial) -> float:
            return np.nan_to_num(abs(math.log(compute_mean(self.results[trial], "norm") / norm)), nan=math.inf)

        return {name: min(self.get_arm_trials(name), key=compute_distance) for name in MOMENT_ARMS} | {
            WEIGHT_DECAY_ONLY: self.baseline
        }

    def run(
        self, title: str, job: Job, trials: Mapping[str, Trial], is_serial: bool = False
    ) -> dict[str, list[Result]]:
        groups = {name: trial.expand_seeds(self.runner.size.seed_count) for name, trial in trials.items()}
        return self.runner.run(f"{self.baseline.network}: {title}", job, groups, is_serial)


def run_study(runner: Runner, report: Report) -> None:
    sweeps = {}
    for network, title in TITLES.items():
        report.add(f"## Moment-sharp control: {title}")
        sweeps[title] = sweep = Sweep.create(runner, network)
        for part in PARTS:
            part(sweep, report)
    report.add("## Moment-sharp control: figures")
    report.add_figure("accuracy-by-norm", {title: partial(_draw_frontier, sweep) for title, sweep in sweeps.items()})
    report.add_figure("descent", {title: partial(_draw_descent, sweep) for title, sweep in sweeps.items()})


def report_equal_steps(sweep: Sweep, report: Report) -> None:
    columns = {
        "cap or decay": create_setting_column("strength"),
        "validation": create_interval_column("validation"),
        "test": create_interval_column("test"),
        "last training loss": create_interval_column("last_loss", 2),
        "gradient spikes": create_interval_column("spikes"),
        "largest norm": create_interval_column("norm", 2),
        "by 20 power iterations": create_interval_column("power_norm", 2),
    }
    title = f"{sweep.baseline.steps} steps at a rate of {sweep.baseline.lr:g}"
    report.add_table(
        f"Every run: {title}", {f"{t.arm}, {t.strength:g}": runs for t, runs in sweep.results.items()}, columns
    )
    report.add_table(
        "The best on validation", {name: sweep.results[t] for name, t in sweep.find_best().items()}, columns
    )


def report_equal_norm(sweep: Sweep, report: Report) -> None:
    """Each seed's test accuracy is interpolated along its sweep, in the logarithm of the largest layer norm."""

    def format_accuracy_at_norm(norm: float, runs: list[Result]) -> str:
        def interpolate_seed(seed: int) -> float:
            points = sorted((math.log(run["norm"]), run["test"]) for run in runs if run["trial"]["seed"] == seed)
            return np.interp(math.log(norm), *zip(*points, strict=True), left=math.nan, right=math.nan)

        return format_interval(map(interpolate_seed, range(sweep.runner.size.seed_count)))

    rows = {name: [run for trial in sweep.get_arm_trials(name) for run in sweep.results[trial]] for name in MOMENT_ARMS}
    report.add_table(
        "Test accuracy at equal true norm",
        rows,
        {f"norm {n:g}": partial(format_accuracy_at_norm, n) for n in _EQUAL_NORMS},
    )


def report_equal_cost(sweep: Sweep, report: Report) -> None:
    """Short fits measure the cost per step. Each arm then runs as many steps as fit in the baseline's budget."""
    best_trials = sweep.find_best()
    short = {name: replace(trial, steps=max(8, trial.steps // 6)) for name, trial in best_trials.items()}
    counts = sweep.runner.run("FLOPs a step", counted, {name: [trial] for name, trial in short.items()})
    for budget, costs in {"FLOPs": counts, "time": sweep.run("time a step", timed, short, is_serial=True)}.items():
        ratios = {
            name: [run["cost"] / baseline["cost"] for run, baseline in zip(runs, costs[WEIGHT_DECAY_ONLY], strict=True)]
            for name, runs in costs.items()
        }
        steps = {name: max(8, round(sweep.baseline.steps / statistics.median(ratios[name]))) for name in best_trials}
        results = sweep.run(
            f"equal {budget}", frozen.kept, {n: replace(t, steps=steps[n]) for n, t in best_trials.items()}
        )
        columns = {
            f"{budget} a step / free": lambda runs, ratios=ratios: format_interval(ratios[runs[0]["trial"]["arm"]], 2),
            "steps": create_setting_column("steps"),
            "test": create_interval_column("test"),
        }
        report.add_table(f"Equal {budget}", results, columns)


def report_bias(sweep: Sweep, report: Report) -> None:
    models = {"free": sweep.baseline, "clipped": sweep.find_nearest(_EQUAL_NORMS[0])["clip"]}
    results = sweep.run("bias", frozen.biases, models)
    rows = {
        estimator: [
            {
                f"{key} {model}": run["ratios"][estimator][key]
                for model, run in zip(models, runs, strict=True)
                for key in statistics_by_key
            }
            for runs in zip(*results.values(), strict=True)
        ]
        for estimator, statistics_by_key in results["free"][0]["ratios"].items()
    }
    columns = {f"{model} network": create_interval_column(f"median {model}", 2) for model in models}
    report.add_table(
        "Each value / the true norm",
        rows,
        columns | {"% under the truth, free": create_interval_column("under free", 0)},
    )


def report_hyperparameters(sweep: Sweep, report: Report) -> None:
    """Hyperparameter values near the defaults, at an active cap."""
    if not sweep.runner.size.settings[sweep.baseline.network].sweeps_hyperparameters:
        return
    rescale, penalty = (sweep.get_arm_trials(f"{mode}, K = 3")[0] for mode in ("rescale", "penalty"))
    trials = {f"rescale, {n} probes": replace(rescale, options=(("probes", n),)) for n in frozen.PROBES}
    trials |= {f"penalty, alpha {a:g}": replace(penalty, options=(("alpha", a),)) for a in _PENALTY_ALPHAS}
    selected = dict(list(trials.items())[sweep.runner.size.sweep])
    columns = {
        "validation": create_interval_column("validation"),
        "test": create_interval_column("test"),
        "largest norm": create_interval_column("norm", 2),
    }
    report.add_table(f"K = 3 under a cap of {rescale.strength:g}", sweep.run("knobs", frozen.kept, selected), columns)


def report_control_stability(sweep: Sweep, report: Report) -> None:
    capped = {name: replace(sweep.baseline, arm=name, strength=SHARED_CAP) for name in MOMENT_ARMS}
    # Power iteration sets each norm rather than limit it, so the shared cap would start it far too high.
    overrides = {WEIGHT_DECAY_ONLY: sweep.baseline, "power iteration": sweep.find_best()["power iteration"]}
    tighter = {f"clip, cap {cap:g}": replace(sweep.baseline, arm="clip", strength=cap) for cap in (2.0, 1.0)}
    report_stability(sweep.runner, report, capped | overrides | tighter)


def report_frozen_networks(sweep: Sweep, report: Report) -> None:
    models = sweep.find_nearest(_EQUAL_NORMS[0])
    results = sweep.run("robustness", frozen.robustness, models)
    rows = {n: [a | b for a, b in zip(sweep.results[t], results[n], strict=True)] for n, t in models.items()}
    columns = {
        "largest norm": create_interval_column("norm", 2),
        "clean": create_interval_column("clean"),
        f"noise {frozen.NOISE:g}": create_interval_column("noise"),
        f"attack {frozen.RADIUS:g}": create_interval_column("attack"),
        "log2 of the input scale that overflows": create_interval_column("overflow"),
    }
    report.add_table("Frozen networks", rows, columns)
    runs = sweep.run("capping afterwards", frozen.capped_afterwards, {"free": sweep.baseline})["free"]
    rows = {name: [run["costs"][name] for run in runs] for name in runs[0]["costs"]}
    report.add_table(
        "Capping the trained free network",
        rows,
        {"share of the norm left": create_interval_column("share", 2), "test": create_interval_column("test")},
    )


PARTS = (
    report_equal_steps,
    report_equal_norm,
    report_bias,
    report_hyperparameters,
    report_control_stability,
    report_frozen_networks,
    report_equal_cost,
)


def _draw_frontier(sweep: Sweep, axes: Axes) -> None:
    for name in MOMENT_ARMS:
        groups = sorted(
            (sweep.results[trial] for trial in sweep.get_arm_trials(name)), key=partial(compute_mean, key="norm")
        )
        norms, accuracies = ([compute_mean(runs, key) for runs in groups] for key in ("norm", "test"))
        errors = [compute_half_width([run["test"] for run in runs]) for runs in groups]
        axes.errorbar(
            norms, accuracies, errors, label=name, **_get_line_style(name), marker="o", markersize=3, elinewidth=0.6
        )
    axes.set(xlabel="largest true layer norm", ylabel="test accuracy, %")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")


def _draw_descent(sweep: Sweep, axes: Axes) -> None:
    for name, trial in sweep.find_best().items():
        losses = np.mean([run["losses"] for run in sweep.results[trial] if "losses" in run], 0)
        axes.plot(np.linspace(0, trial.steps, len(losses) + 1)[1:], losses, label=name, **_get_line_style(name))
    axes.set(xlabel="step", ylabel="training loss")


def _get_line_style(name: str) -> dict:
    return {"color": "black", "linewidth": 2.2} if name == "clip" else {"linewidth": 1.1}

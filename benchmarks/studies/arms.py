"""The arms that the studies share, and the procedure that turns an arm into a table row."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.experiments.runner import Result
from benchmarks.studies.runner import MissingResultError, Runner
from benchmarks.studies.tasks import TASKS
from benchmarks.studies.trial import Trial

MAX_UPDATE = 0.03


class Row(NamedTuple):
    """``results`` has one entry per seed, or none if the arm was not run."""

    name: str
    results: Sequence[Result]


def tune_uncapped(runner: Runner, task: str, optimizer: str = "adamw") -> Trial:
    """The uncapped trial at its best rate, from which the other arms start their search."""
    return runner.tune_trial(runner.create_trial(task, optimizer=optimizer))


def create_spectral_norm_arm(uncapped: Trial, scale: float | None = None) -> Trial:
    return replace(uncapped, control="spectral_norm", norm=scale or TASKS[uncapped.task].initial_scale)


def create_clip_arms(uncapped: Trial, cap: float | tuple[float, ...]) -> list[Trial]:
    """With neither option, with ``project_gradients``, with ``max_update``, and with both."""
    return [
        replace(uncapped, control="clip", norm=cap, project_gradients=is_projected, max_update=max_update)
        for max_update in (None, MAX_UPDATE)
        for is_projected in (False, True)
    ]


def compute_mean_max_norm(results: Sequence[Result]) -> float:
    return statistics.fmean(max(result["norms"]) for result in results)


def run_rates(runner: Runner, trial: Trial, rates: Sequence[float]) -> list[Row]:
    """Every seed of ``trial`` at each of ``rates``, with no tuning."""

    def run_rate(lr: float) -> list[Result]:
        try:
            return runner.run_seeds(replace(trial, lr=lr))
        except MissingResultError:
            return []

    return [Row(trial.describe_arm(), run_rate(lr)) for lr in rates]


def run_arm(
    runner: Runner, trial: Trial, tunes_scale: bool = False, transform: Callable[[Trial], Trial] = lambda trial: trial
) -> Row:
    """Tune ``trial``, apply ``transform`` to the best one, and run every seed."""
    try:
        trial = transform(runner.tune_trial(trial, tunes_scale))
        return Row(trial.describe_arm(), runner.run_seeds(trial))
    except MissingResultError:
        return Row(transform(trial).describe_arm(), [])

"""Trains, tunes and repeats trials, through the result cache."""

import contextlib
import io
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from benchmarks.experiments.runner import Result
from benchmarks.studies.cache import ResultCache
from benchmarks.studies.tasks import TASKS
from benchmarks.studies.tasks.datasets import Datasets
from benchmarks.studies.trial import Trial

_SCALES = (0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, 8.0)
_SEED_COUNT, _QUICK_STEPS = 3, 2
_MIN_IMPROVEMENT = 1e-3


class MissingResultError(LookupError):
    """The trial is not in the cache, and its arm is not selected for training."""


def _iterate_neighbors(trial: Trial, tunes_scale: bool) -> Iterator[Trial]:
    yield from (trial.scale_lr(2), trial.scale_lr(0.5))
    if tunes_scale:
        index = _SCALES.index(trial.norm)
        yield from (replace(trial, norm=scale) for scale in _SCALES[max(0, index - 1) : index + 2])


@dataclass(frozen=True)
class Runner:
    """Trains the arms whose description matches ``arm_pattern``, if any. ``is_quick``: 2 steps, 1 seed, no tuning."""

    cache: ResultCache
    datasets: Datasets
    arm_pattern: str | None = ""
    is_quick: bool = False

    def create_trial(self, task: str, **settings) -> Trial:
        return Trial(task, _QUICK_STEPS if self.is_quick else TASKS[task].steps, TASKS[task].initial_lr, **settings)

    def run_trial(self, trial: Trial) -> Result:
        if result := self.cache.load_result(trial):
            return result
        if self.arm_pattern is None or not re.search(self.arm_pattern, trial.describe_arm()):
            raise MissingResultError(trial)
        torch.manual_seed(trial.seed)
        start_time = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            metrics = TASKS[trial.task].train(self.datasets, trial)
        self.cache.save_result(trial, metrics | {"cpu_seconds": round(time.process_time() - start_time, 1)})
        print(result := self.cache.load_result(trial), file=sys.stderr)
        return result

    def run_seeds(self, trial: Trial) -> list[Result]:
        return [self.run_trial(replace(trial, seed=seed)) for seed in range(1 if self.is_quick else _SEED_COUNT)]

    def tune_trial(self, trial: Trial, tunes_scale: bool = False) -> Trial:
        """Double or halve the rate, or step through ``_SCALES``, while the validation metric improves by 0.1%."""
        if self.is_quick:
            return trial
        sign = -1 if TASKS[trial.task].is_maximized else 1
        cost = sign * self.run_trial(trial)["validation"]
        for neighbor in _iterate_neighbors(trial, tunes_scale):
            if (neighbor_cost := sign * self.run_trial(neighbor)["validation"]) + _MIN_IMPROVEMENT * abs(
                neighbor_cost
            ) < cost:
                return self.tune_trial(neighbor, tunes_scale)
        return trial

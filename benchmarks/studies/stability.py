"""Does training survive 10 and 100 times each arm's best learning rate?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.studies import arms
from benchmarks.studies.runner import Runner
from benchmarks.studies.tables import format_rates, format_stability
from benchmarks.studies.transformer_loss import compute_cap
from benchmarks.studies.trial import Trial

_FACTORS = (1, 10, 100)
_MLP_RATES = (0.001, 0.004, 0.01, 0.04)
_CLASSIFIER_CAP = 2.0
_LOOSE_MAX_UPDATE = 0.1


def _scale_controlled_lr(trial: Trial, factor: int) -> Trial:
    return trial if factor == 1 else replace(trial.scale_lr(factor), other_lr=trial.lr)


def _run_factors(runner: Runner, trial: Trial, scale_lr=Trial.scale_lr) -> list[arms.Row]:
    tunes_scale = trial.control == "spectral_norm"
    return [arms.run_arm(runner, trial, tunes_scale, partial(scale_lr, factor=factor)) for factor in _FACTORS]


def run_study(runner: Runner, task: str, optimizer: str = "adamw") -> Iterator[str]:
    uncapped = arms.tune_uncapped(runner, task, optimizer)
    cap = compute_cap(runner, uncapped) if task == "transformer" else _CLASSIFIER_CAP
    plain, projected, limited, both = arms.create_clip_arms(uncapped, cap)
    trials = [uncapped, arms.create_spectral_norm_arm(uncapped), plain, projected, limited, both]
    trials.append(replace(limited, max_update=_LOOSE_MAX_UPDATE))
    rows = [_run_factors(runner, trial) for trial in trials]
    rows.append(_run_factors(runner, limited, _scale_controlled_lr))
    yield format_stability(f"Stability, {task}, {optimizer}", task, _FACTORS, rows)


def run_mlp_rate_study(runner: Runner) -> Iterator[str]:
    """The MLP at equal rates, and with the starting norms of ``spectral_norm``."""
    uncapped = runner.create_trial("mlp")
    plain, _, limited, _ = arms.create_clip_arms(uncapped, _CLASSIFIER_CAP)
    trials = [arms.create_spectral_norm_arm(uncapped, _CLASSIFIER_CAP), plain, limited]
    trials.append(replace(limited, starts_at_cap=True))
    yield format_rates("MLP at equal rates", "mlp", _MLP_RATES, [arms.run_rates(runner, x, _MLP_RATES) for x in trials])

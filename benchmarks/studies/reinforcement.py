"""Does a cap on a Q-network cost return, and does it widen the range of learning rates that work?"""

from collections.abc import Iterator

from benchmarks.studies import arms
from benchmarks.studies.runner import Runner
from benchmarks.studies.tables import format_comparison, format_rates

CAP = 2.0
_RATES = (0.064,)


def run_study(runner: Runner) -> Iterator[str]:
    uncapped = runner.create_trial("pendulum")
    plain, _, limited, _ = arms.create_clip_arms(uncapped, CAP)
    trials = [uncapped, arms.create_spectral_norm_arm(uncapped), plain, limited]
    rows = [arms.run_arm(runner, trial, tunes_scale=trial.control == "spectral_norm") for trial in trials]
    yield format_comparison("Pendulum", "pendulum", rows, rows[0])
    yield format_rates("Pendulum by rate", "pendulum", _RATES, [arms.run_rates(runner, x, _RATES) for x in trials])

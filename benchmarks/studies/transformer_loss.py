"""Does a cap at a quarter of the uncapped norm cost a transformer any loss?"""

from collections.abc import Iterator

from benchmarks.studies import arms
from benchmarks.studies.runner import Runner
from benchmarks.studies.tables import format_comparison
from benchmarks.studies.trial import Trial

_CONSTRAINED_CAP = 0.75


def compute_cap(runner: Runner, uncapped: Trial, norm_divisor: int = 4) -> float:
    return round(arms.compute_mean_max_norm(runner.run_seeds(uncapped)) / norm_divisor, 2)


def run_study(runner: Runner, optimizer: str) -> Iterator[str]:
    uncapped = arms.tune_uncapped(runner, "transformer", optimizer)
    clip_arms = arms.create_clip_arms(uncapped, compute_cap(runner, uncapped))
    rows = [
        arms.run_arm(runner, uncapped),
        arms.run_arm(runner, arms.create_spectral_norm_arm(uncapped), tunes_scale=True),
        *(arms.run_arm(runner, trial) for trial in clip_arms),
    ]
    yield format_comparison(f"Transformer loss, {optimizer}", "transformer", rows, rows[0])


def run_tight_cap_study(runner: Runner, optimizer: str) -> Iterator[str]:
    """The effect of ``project_gradients`` at an eighth of the uncapped norm."""
    uncapped = arms.tune_uncapped(runner, "transformer", optimizer)
    clip_arms = arms.create_clip_arms(uncapped, compute_cap(runner, uncapped, norm_divisor=8))[:2]
    rows = [arms.run_arm(runner, trial) for trial in clip_arms]
    yield format_comparison(f"Transformer loss under a tight cap, {optimizer}", "transformer", rows, rows[0])


def run_constrained_study(runner: Runner) -> Iterator[str]:
    """The effect of ``project_gradients`` where no uncontrolled gain can offset the cap."""
    uncapped = arms.tune_uncapped(runner, "constrained")
    rows = [arms.run_arm(runner, trial) for trial in (uncapped, *arms.create_clip_arms(uncapped, _CONSTRAINED_CAP)[:2])]
    yield format_comparison("Transformer loss with a capped head and frozen gains", "constrained", rows, rows[1])

"""Is a clipped convolutional network as accurate as one under ``spectral_norm``, at equal largest true norm?"""

from collections.abc import Iterator

from benchmarks.studies import arms
from benchmarks.studies.runner import Runner
from benchmarks.studies.tables import format_comparison
from benchmarks.studies.trial import Trial

_SCALES = (0.75, 1.0, 2.0)


def _compare_at_fraction(runner: Runner, reference: arms.Row, uncapped: Trial, fraction: float) -> list[arms.Row]:
    """``reference``, and ``clip`` with and without projection at ``fraction`` of its largest true norm."""
    if not reference.results:
        return [reference]
    cap = round(fraction * arms.compute_mean_max_norm(reference.results), 2)
    return [reference, *(arms.run_arm(runner, trial) for trial in arms.create_clip_arms(uncapped, cap)[:2])]


def run_study(runner: Runner) -> Iterator[str]:
    uncapped = arms.tune_uncapped(runner, "convnet")
    comparisons = {"half the uncapped norm": (uncapped, 0.5)} | {
        f"the true norm of scale {scale:g}": (arms.create_spectral_norm_arm(uncapped, scale), 1.0) for scale in _SCALES
    }
    for title, (reference, fraction) in comparisons.items():
        rows = _compare_at_fraction(runner, arms.run_arm(runner, reference), uncapped, fraction)
        yield format_comparison(f"Convolutional network at {title}", "convnet", rows, rows[0])

"""The procedures that both experiments share."""

from collections.abc import Mapping
from dataclasses import replace

from benchmarks.experiments.report import Report, create_interval_column, create_setting_column
from benchmarks.experiments.runner import Job, Result, Runner, Trial
from benchmarks.experiments.training import trained

_MAX_DOUBLINGS = 10


def tune_learning_rates(runner: Runner, job: Job, network: str, strengths: Mapping[str, float]) -> dict[str, Trial]:
    """Each arm at the learning rate that does best on the validation split, with one seed."""
    size = runner.size.settings[network]
    candidates = {
        arm: [Trial(network, arm, strengths[arm], lr, size.steps) for lr in size.learning_rates] for arm in strengths
    }
    results = runner.run(f"{network}: learning rates", job, candidates)
    return {
        arm: max(zip(candidates[arm], results[arm], strict=True), key=lambda pair: pair[1]["validation"])[0]
        for arm in candidates
    }


def _has_exploded(result: Result) -> bool:
    """Under Adam, a loss spike often lasts only a step or two, but leaves dead units and chance-level accuracy."""
    return result["exploded"] or result["validation"] < 15


def report_stability(
    runner: Runner, report: Report, arms: Mapping[str, Trial], extra_factors: tuple[int, ...] = ()
) -> None:
    """Double the first arm's rate until most of its runs explode, then run every arm at that rate. Half-length runs."""
    baseline_name, baseline = next(iter(arms.items()))

    def run_at_factor(factor: int, names: list[str]) -> dict:
        scaled_trials = {
            name: replace(arms[name], lr=factor * baseline.lr, steps=baseline.steps // 2 + 4) for name in names
        }
        groups = {
            f"{name}, {factor} x": t.expand_seeds(runner.size.stability_seed_count) for name, t in scaled_trials.items()
        }
        return runner.run(f"{baseline.network}: {factor} times the rate", trained, groups)

    rows = {}
    for factor in (2**doublings for doublings in range(1, _MAX_DOUBLINGS + 1)):
        rows |= run_at_factor(factor, list(arms) if factor in extra_factors else [baseline_name])
        if 2 * sum(map(_has_exploded, rows[f"{baseline_name}, {factor} x"])) > runner.size.stability_seed_count:
            break
    rows |= run_at_factor(factor, list(arms))
    columns = {
        "rate": create_setting_column("lr"),
        "exploded": lambda results: f"{sum(map(_has_exploded, results))} of {len(results)}",
        "test": create_interval_column("test"),
        "gradient spikes": create_interval_column("spikes"),
    }
    report.add_table("Stability as the learning rate doubles", rows, columns)

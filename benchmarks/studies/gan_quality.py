"""Which caps give a GAN samples as good as ``spectral_norm`` does?"""

import statistics
from collections.abc import Iterator

from benchmarks.experiments.report import create_interval_column
from benchmarks.studies import arms
from benchmarks.studies.runner import Runner
from benchmarks.studies.tables import format_comparison


def run_study(runner: Runner) -> Iterator[str]:
    uncapped = runner.create_trial("gan")
    normalized = arms.create_spectral_norm_arm(uncapped, 1.0)
    reference = arms.run_arm(runner, normalized)
    rows = [arms.run_arm(runner, uncapped), reference, arms.run_arm(runner, normalized, tunes_scale=True)]
    trials = arms.create_clip_arms(uncapped, 1.0)[:1]
    if reference.results:
        layer_norms = zip(*(result["norms"] for result in reference.results), strict=True)
        trials += arms.create_clip_arms(uncapped, tuple(round(statistics.fmean(norms), 1) for norms in layer_norms))
    rows += [arms.run_arm(runner, trial) for trial in trials]
    yield format_comparison("GAN", "gan", rows, reference, hinge_loss=create_interval_column("hinge_loss", 2))

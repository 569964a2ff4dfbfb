"""Both methods' experiments. Results go to DIR/results.md; run it again with the same DIR to resume."""

import argparse
import os
from pathlib import Path

from benchmarks.experiments import ky_fan, moment_sharp
from benchmarks.experiments.report import Report
from benchmarks.experiments.runner import Runner, Workspace
from lightning_spectral.recipes import CIFAR10Data


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.experiments", description=__doc__)
    parser.add_argument("--out", required=True, type=Path, metavar="DIR")
    parser.add_argument(
        "--data", default="data", help="a CIFAR-10 directory, as for `lightning-spectral fit --data.root`"
    )
    parser.add_argument("--quick", action="store_true", help="tiny runs on scikit-learn's digits, to try the command")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="each holds a copy of the data")
    arguments = parser.parse_args()
    if not arguments.quick:
        try:
            CIFAR10Data(arguments.data)
        except FileNotFoundError:
            parser.error(f"{arguments.data!r} holds no CIFAR-10. Give its directory with --data, or try --quick.")
    runner, report = (
        Runner(Workspace(arguments.out, None if arguments.quick else arguments.data), arguments.workers),
        Report(arguments.out),
    )
    try:
        ky_fan.run_study(runner, report)
        moment_sharp.run_study(runner, report)
    finally:
        runner.pool.shutdown(cancel_futures=True)
    print(f"Wrote {arguments.out / 'results.md'}")


if __name__ == "__main__":
    main()

"""How much `project_gradients` raises the clip's overhead on a CPU, in real fits on CIFAR-10 with an active cap."""

import itertools
import statistics
import time
from collections.abc import Iterator, Sequence
from unittest import mock

import torch

from benchmarks.fitting import create_data_parser, load_cifar
from benchmarks.overhead import Arm, PatchTransformer, create_callback_factory, train_interleaved
from benchmarks.timing import Ratio, Row, format_milliseconds, print_report
from lightning_spectral.control.gradient_projection.stage import GradientProjection
from lightning_spectral.recipes import CifarResNet, ImageMLP

WORKLOADS = {
    "MLP": (ImageMLP, 2.0, 200, 128),
    "transformer": (PatchTransformer, 1.7, 50, 16),
    "ResNet-20": (CifarResNet, 1.0, 50, 16),
}
"""The network, its cap, the number of steps and the batch size."""


def measure_rows(device: torch.device, root: str, names: Sequence[str], rounds: int) -> Iterator[Row]:
    data, project, durations = load_cifar(root), GradientProjection._project, []

    def project_timed(*arguments) -> None:
        """It runs in an optimizer hook, which ``times_hooks`` does not cover."""
        start = time.perf_counter()
        project(*arguments)
        durations.append(time.perf_counter() - start)

    for name in names:
        network, cap, steps, batch_size = WORKLOADS[name]
        plain, projected = (
            Arm(callback=create_callback_factory(cap, project_gradients=x), times_hooks=True) for x in (False, True)
        )
        durations.clear()
        with mock.patch.object(GradientProjection, "_project", project_timed):
            train_interleaved({"plain": plain, "on": projected}, network, data, device, steps, rounds, batch_size)
        added = list(map(statistics.fmean, itertools.batched(durations, steps, strict=True)))
        totals = list(map(sum, zip(added, projected.callback_seconds, strict=True)))
        note = f"clip alone {format_milliseconds(plain.callback_seconds)}, projection {format_milliseconds(added)}"
        ratio = Ratio.of(totals, plain.callback_seconds)
        yield Row(f"{name}, cap {cap:g}", "overhead with / without", ratio, max_ratio=1.5, note=note)


if __name__ == "__main__":
    parser = create_data_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_report(lambda device: measure_rows(device, arguments.data, arguments.workloads, arguments.rounds), ["cpu"])

"""Time added to a step that is bound by kernel launches: batch 128, over 100 steps, which include one proof.

The arms run in turn, for several rounds. Each is compared with the baselines of its own loop and round.
"""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import lightning.pytorch as pl
import torch

from benchmarks.gpu.reference import compute_reference_norms
from benchmarks.gpu.runner import Row, Section, create_error_row
from benchmarks.gpu.training import Classification, Schedule, time_steps
from benchmarks.gpu.workloads import CAP, DISCRIMINATOR, MLP, Workload
from benchmarks.timing import Ratio
from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, TrueNormAuditCallback
from lightning_spectral.control import cuda_graph

_PLAIN, _TORCH = "no cap", "torch `spectral_norm`"
_FIT, _LOOP = "`Trainer.fit`", "plain loop"
_WARMUP_STEP_COUNT, _MAX_ROUND_COUNT = 8, 5


class Arm(NamedTuple):
    """``run`` trains the model under the schedule. An arm that clips needs a warm-up until its shortcuts have begun."""

    loop: str
    name: str
    run: Callable[[Classification, Schedule[float]], float]
    is_clip: bool = False


def _fit_with(*create_callbacks: Callable[[], pl.Callback]) -> Callable[[Classification, Schedule[float]], float]:
    return lambda model, schedule: model.fit([create() for create in create_callbacks], schedule)


def _fit_with_cap(model: Classification, schedule: Schedule[float], stream_count: int = 0, **options: object) -> float:
    with mock.patch.object(cuda_graph, "STREAM_COUNT", stream_count or cuda_graph.STREAM_COUNT):
        return model.fit([MomentSharpCallback(**model.get_cap_arguments(**options))], schedule)


def _run_loop(model: Classification, schedule: Schedule[float]) -> float:
    return model.run_loop([model.configure_optimizers()], schedule)


def _run_loop_with_cap(model: Classification, schedule: Schedule[float]) -> float:
    with model.create_controller(optimizers := [model.configure_optimizers()]):
        return model.run_loop(optimizers, schedule)


ARMS = (
    Arm(_FIT, _PLAIN, _fit_with()),
    Arm(_FIT, _TORCH, _fit_with()),
    Arm(_FIT, "`clip`", _fit_with_cap, True),
    Arm(_FIT, "`rescale`", functools.partial(_fit_with_cap, mode="rescale")),
    Arm(_FIT, "`penalty`", functools.partial(_fit_with_cap, mode="penalty")),
    Arm(_FIT, "Ky Fan penalty", _fit_with(functools.partial(KyFanCertificateCallback, cuda_graph=True))),
    Arm(_FIT, "`clip`, no graph", functools.partial(_fit_with_cap, cuda_graph=False), True),
    Arm(_FIT, "`clip`, 1 stream", functools.partial(_fit_with_cap, stream_count=1), True),
    Arm(_FIT, "`clip`, 8 streams", functools.partial(_fit_with_cap, stream_count=8), True),
    Arm(_FIT, "audit callback, between audits", _fit_with(TrueNormAuditCallback)),
    Arm(_LOOP, _PLAIN, _run_loop),
    Arm(_LOOP, _TORCH, _run_loop),
    Arm(_LOOP, "`SpectralController`", _run_loop_with_cap, True),
)


def measure_overhead(
    workload: Workload, clip_warmup: int, time_limit: float, device: torch.device, step_count: int = 100
) -> Iterator[Row]:
    """A further round starts only if it should end within ``time_limit`` seconds. An arm that fails is dropped."""
    deadline = time.monotonic() + time_limit
    network, batches = workload.build(device)
    arms, step_seconds, norms = list(ARMS), defaultdict(list), {}

    def schedule(arm: Arm) -> Schedule[float]:
        yield from time_steps(clip_warmup if arm.is_clip else _WARMUP_STEP_COUNT, device)
        return (yield from time_steps(step_count, device))

    for _ in range(_MAX_ROUND_COUNT):
        round_start = time.monotonic()
        for arm in tuple(arms):
            model = Classification(network, batches, workload.learning_rate)
            try:
                seconds = arm.run(model.apply_spectral_norm() if arm.name == _TORCH else model, schedule(arm))
            except Exception:
                arms.remove(arm)
                yield {"arm": arm.name} | create_error_row()
                continue
            step_seconds[arm.loop, arm.name].append(seconds)
            if arm not in norms:
                norms[arm] = max(compute_reference_norms(model)) / CAP
        if 2 * time.monotonic() - round_start > deadline:
            break

    def compute_added(loop: str, name: str) -> list[float]:
        return [x - plain for x, plain in zip(step_seconds[loop, name], step_seconds[loop, _PLAIN], strict=True)]

    for arm in arms:
        added = compute_added(arm.loop, arm.name)
        yield {
            "model": workload.name,
            "loop": arm.loop,
            "arm": arm.name,
            "rounds": len(added),
            "step (ms)": f"{1e3 * statistics.median(step_seconds[arm.loop, arm.name]):.2f}",
            "added (ms)": f"{1e3 * statistics.median(added):.2f}",
            "added / torch's (target <= 0.25)": Ratio.of(added, compute_added(arm.loop, _TORCH)),
            "last norm / cap": f"{norms[arm]:.3f}",
        }


# No layer of the MLP is large enough for a shortcut.
_CASES = [
    functools.partial(measure_overhead, MLP, _WARMUP_STEP_COUNT, 13),
    functools.partial(measure_overhead, DISCRIMINATOR, 70, 27),
]
SECTIONS = {"cuda": Section(_CASES)}

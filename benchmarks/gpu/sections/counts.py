"""Work in a step between proofs, with a GPU's methods and no graph. A delayed read waits only for an earlier step.

The first table counts `clip` on the meta device, at the ranks chosen for the starting weights; training can raise them.
The second counts what each callback adds to a step of a real fit.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import torch

from benchmarks.gpu.counting import count_calls
from benchmarks.gpu.meta_step import count_clip
from benchmarks.gpu.runner import Row, Section
from benchmarks.gpu.training import Classification, Schedule, time_steps
from benchmarks.gpu.workloads import COMPUTE_BOUND, DISCRIMINATOR, LAUNCH_BOUND, MLP, Workload
from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, TrueNormAuditCallback
from lightning_spectral.functional.linalg import devices

_WARMUP_STEP_COUNT = 3


def count_meta_steps(workloads: tuple[Workload, ...], _: torch.device) -> Iterator[Row]:
    for workload in workloads:
        full_rank, steady, projection, training_flops, shortcuts = count_clip(workload)
        yield {
            "model": workload.name,
            **_format_calls(steady),
            "FLOPs / step's (target <= 3% if compute-bound)": f"{steady['flops'] / training_flops:.2%}",
            "with `project_gradients`: FLOPs / step's": f"{(steady + projection)['flops'] / training_flops:.2%}",
            "with `project_gradients`: kernels": (steady + projection)["kernels"],
            "first steps: FLOPs / step's": f"{full_rank['flops'] / training_flops:.1%}",
            "first steps: kernels": full_rank["kernels"],
            "shortcuts": shortcuts,
        }


def count_fit_steps(workload: Workload, modes: tuple[str, ...], device: torch.device) -> Iterator[Row]:
    """The counts depend on neither the weights' scale nor the batch size."""
    network, ((inputs, labels), *_) = workload.build(device, is_scaled=False)
    batches = [(inputs[:2], labels[:2])]
    create_model = functools.partial(Classification, network, batches, workload.learning_rate)

    def count_step() -> Schedule[Counter[str]]:
        yield from time_steps(_WARMUP_STEP_COUNT, device)
        with count_calls() as counts:
            yield
        return counts

    arguments = create_model().get_cap_arguments(cuda_graph=False)
    callbacks = {f"`{mode}`": MomentSharpCallback(mode=mode, **arguments) for mode in modes}
    callbacks |= {"Ky Fan penalty": KyFanCertificateCallback(cuda_graph=False), "audit": TrueNormAuditCallback()}
    plain = create_model().fit([], count_step())
    added = create_model().apply_spectral_norm().fit([], count_step()) - plain
    yield {"model": workload.name, "arm": "torch `spectral_norm`", **_format_calls(added)}
    for name, callback in callbacks.items():
        with mock.patch.object(devices, "is_launch_bound", lambda _: True):
            added = create_model().fit([callback], count_step()) - plain
        yield {"model": workload.name, "arm": name, **_format_calls(added)}


def _format_calls(counts: Counter[str]) -> Row:
    return {"host reads (target 0)": counts["reads"]} | {name: counts[name] for name in ("delayed reads", "kernels")}


_CASES = [
    functools.partial(count_meta_steps, LAUNCH_BOUND + COMPUTE_BOUND),
    functools.partial(count_fit_steps, MLP, ("clip", "rescale", "penalty")),
    # Its full-rank clip takes a CPU many seconds, and the first table has its counts.
    functools.partial(count_fit_steps, DISCRIMINATOR, ("rescale", "penalty")),
]
SECTIONS = {"cuda": Section(_CASES, process_count=len(_CASES)), "cpu": Section(_CASES)}

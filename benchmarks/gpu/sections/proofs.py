"""Start-up, a full-rank step, proofs, digests and `audit`, in a plain loop. Each is one call, in milliseconds."""

import functools
from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.gpu.runner import Row, Section
from benchmarks.gpu.training import Classification, Schedule, time_steps
from benchmarks.gpu.workloads import (
    DISCRIMINATOR,
    MLP,
    RESNET_18,
    SMALL_GPT,
    Batches,
    Workload,
    create_discriminator,
    create_images,
)
from benchmarks.timing import measure_seconds
from lightning_spectral import audit

_WARMUP_STEP_COUNT = 3


def create_head_batches() -> Batches:
    return [(torch.randn(128, 512), torch.randint(128_000, (128,)))]


HEAD = Workload("128,000 x 512 head", functools.partial(nn.Linear, 512, 128_000), create_head_batches, 1e-5)
_WARMUP = Workload("", functools.partial(create_discriminator, 4), functools.partial(create_images, 1, 2))


def measure_proofs(workloads: tuple[Workload, ...], device: torch.device) -> Iterator[Row]:
    # This loads the libraries' kernels.
    measure_workload(_WARMUP, device)
    for workload in workloads:
        yield measure_workload(workload, device)


def measure_workload(workload: Workload, device: torch.device) -> Row:
    network, batches = workload.build(device)
    create_model = functools.partial(Classification, network, batches, workload.learning_rate)

    def time_first_steps() -> Schedule[tuple[float, float]]:
        """The total of the warm-up steps, and the next step."""
        warmup_step = yield from time_steps(_WARMUP_STEP_COUNT, device)
        return warmup_step * _WARMUP_STEP_COUNT, (yield from time_steps(1, device))

    def time_step(model: Classification) -> float:
        return model.run_loop([model.configure_optimizers()], time_first_steps())[1]

    times = {"plain step": time_step(create_model())}
    model = create_model()
    times["torch: start-up"] = measure_seconds(model.apply_spectral_norm, device)
    times["torch: step"] = time_step(model)

    model, controllers = create_model(), []
    optimizers = [model.configure_optimizers()]
    create_controller = functools.partial(model.create_controller, optimizers, certify_every=_WARMUP_STEP_COUNT + 2)
    times["start-up"] = measure_seconds(lambda: controllers.append(create_controller()), device)
    with controllers[0] as controller:
        times[f"first {_WARMUP_STEP_COUNT} steps"], times["step"] = model.run_loop(optimizers, time_first_steps())
        times["periodic proof"] = model.run_loop(optimizers, time_steps(1, device)) - times["step"]
        model.run_loop(optimizers, time_steps(1, device))
        times["`certify_weights`: proof and digest"] = measure_seconds(controller.certify_weights, device)
        times["repeated: digest"] = measure_seconds(controller.certify_weights, device)
    times["`audit`"] = measure_seconds(lambda: audit(network), device)
    return {"model": workload.name} | {name: f"{1e3 * seconds:.1f}" for name, seconds in times.items()}


SECTIONS = {
    "cuda": Section([functools.partial(measure_proofs, (MLP, HEAD, SMALL_GPT, DISCRIMINATOR, RESNET_18))]),
    "cpu": Section([functools.partial(measure_proofs, (MLP, HEAD))]),
}

"""The largest norm / cap after a step of `algorithm="polynomial"`, against float64 references, with no proof.

The narrow models take the shortcuts of large layers, because `MIN_SHORTCUT_FLOPS` is 0 for them.
"""

import functools
import itertools
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.gpu import workloads
from benchmarks.gpu.newton_schulz import compute_matrix_sign
from benchmarks.gpu.reference import compute_reference_norms, get_layers
from benchmarks.gpu.runner import Case, Row, Section
from benchmarks.gpu.shortcuts import describe_shortcuts
from benchmarks.gpu.training import Classification, Schedule, time_steps
from benchmarks.gpu.workloads import CAP, DISCRIMINATOR, MLP, Workload
from lightning_spectral.control.polynomial_clip import correction
from lightning_spectral.functional.linalg.devices import get_operand_dtype

SCENARIOS = _ADAMW, _MUON, _ORTHOGONAL = "AdamW", "Muon", "AdamW, orthogonal start"


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalized. torch's takes no kernels, and its bfloat16 products are slow on most CPUs."""

    def __init__(self, weights: list[Tensor], learning_rate: float = 0.02, momentum: float = 0.95) -> None:
        super().__init__(weights, {"lr": learning_rate, "momentum": momentum})
        self._averages = {weight: torch.zeros_like(weight) for weight in weights}

    @torch.no_grad()
    def step(self) -> None:
        learning_rate, momentum = self.defaults["lr"], self.defaults["momentum"]
        for weight, average in self._averages.items():
            direction = weight.grad.lerp(average.lerp_(weight.grad, 1 - momentum), momentum).flatten(1)
            rows, columns = direction.shape
            sign = compute_matrix_sign(direction.mT if rows > columns else direction, get_operand_dtype(weight))
            update = (sign.mT if rows > columns else sign).reshape(weight.shape)
            weight.sub_(update, alpha=learning_rate * max(1, rows / columns) ** 0.5)


def measure_norms(
    workload: Workload,
    scenario: str,
    device: torch.device,
    step_count: int = 150,
    sample_every: int = 1,
    min_shortcut_flops: float = correction.MIN_SHORTCUT_FLOPS,
    compares_loss: bool = True,
) -> Iterator[Row]:
    """``sample_every`` must be odd, so that the samples meet every subgrid of an interleaved grid."""
    network, batches = workload.build(device)
    if scenario == _ORTHOGONAL:
        _initialize_orthogonally(network)
    samples = []

    def sample_norms(model: Classification) -> Schedule[None]:
        for step in range(step_count):
            yield
            if step % sample_every == 0:
                samples.append(compute_reference_norms(model))

    def train(algorithm: str) -> tuple[str, str]:
        model = Classification(network, batches, workload.learning_rate)
        optimizers = _create_optimizers(model, scenario)
        with model.create_controller(optimizers, algorithm=algorithm, certify_every=2**30) as controller:
            is_sampled = algorithm == "polynomial"
            model.run_loop(optimizers, sample_norms(model) if is_sampled else time_steps(step_count, device))
        return f"{torch.stack(model.losses[-20:]).mean():.3f}", describe_shortcuts(model, controller.state_dict())

    def format_max_norm(layer_type: type[nn.Module]) -> str:
        norms = torch.tensor(samples)[:, [isinstance(layer, layer_type) for layer in get_layers(network)]]
        return f"{norms.max() / CAP:.4f}" if norms.numel() else ""

    with mock.patch.object(correction, "MIN_SHORTCUT_FLOPS", min_shortcut_flops):
        loss, shortcuts = train("polynomial")
    yield {
        "model": workload.name,
        "training": scenario,
        "steps sampled": f"{len(samples)} of {step_count}",
        "matrices (target <= 1.005)": format_max_norm(nn.Linear),
        "convolutions (target <= 1.02)": format_max_norm(nn.Conv2d),
        "final loss": loss,
        'with `"subspace"`': train("subspace")[0] if compares_loss else "",
        "final shortcuts": shortcuts,
    }


@torch.no_grad()
def _initialize_orthogonally(network: nn.Module) -> None:
    """Every singular value is at the cap, at every frequency: a kernel has only its central tap."""
    for layer in get_layers(network):
        weight = layer.weight.zero_()
        center = (..., *(size // 2 for size in weight.shape[2:]))
        weight[center] = nn.init.orthogonal_(weight.new_empty(weight.shape[:2]), CAP)


def _create_optimizers(model: Classification, scenario: str) -> list[torch.optim.Optimizer]:
    if scenario != _MUON:
        return [model.configure_optimizers()]
    hidden = [layer.weight for layer in get_layers(model)[:-1]]
    others = [parameter for parameter in model.parameters() if parameter not in set(hidden)]
    return [Muon(hidden), torch.optim.AdamW(others, model.learning_rate, fused=True)]


def _define_cases(workload: Workload, scenarios: tuple[str, ...] = SCENARIOS, **settings: object) -> list[Case]:
    return [functools.partial(measure_norms, workload, scenario, **settings) for scenario in scenarios]


_BATCHES = functools.partial(workloads.create_images, 150, 32)
_NARROW_MLP = Workload("MLP, width 128", functools.partial(workloads.create_mlp, 128), _BATCHES)
_NARROW_CNN = Workload("discriminator, width 8", functools.partial(workloads.create_discriminator, 8), _BATCHES)
_GPT = workloads.define_gpt(2, 768, batch_size=4, batch_count=150)

# The subspace clip decomposes every symbol of a flat spectrum at each step, which is slow for wide convolutions.
_CUDA_CASES = [
    *itertools.chain.from_iterable(map(_define_cases, (MLP, _GPT))),
    *_define_cases(_NARROW_CNN, (_ADAMW,), min_shortcut_flops=0),
    *_define_cases(DISCRIMINATOR, (_ADAMW,), sample_every=5),
    *_define_cases(DISCRIMINATOR, (_MUON, _ORTHOGONAL), sample_every=7, compares_loss=False),
]
_CPU_CASES = [
    *_define_cases(_NARROW_MLP, step_count=70, min_shortcut_flops=0),
    *_define_cases(_NARROW_CNN, step_count=70, sample_every=5, min_shortcut_flops=0),
]
SECTIONS = {"cuda": Section(_CUDA_CASES, process_count=len(_CUDA_CASES)), "cpu": Section(_CPU_CASES)}

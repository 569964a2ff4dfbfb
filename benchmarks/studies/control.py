"""Applies a trial's norm control to a network, and measures the true norms without the package."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.experiments.baselines import apply_spectral_norm, remove_spectral_norm
from benchmarks.fitting import compute_max_norm
from benchmarks.studies.trial import Trial
from lightning_spectral import SpectralController

OptimizerFactory = Callable[[list[Tensor], list[Tensor]], Optimizer]


@contextlib.contextmanager
def control_layers(
    trial: Trial, network: nn.Module, layers: Mapping[str, nn.Module], create_optimizer: OptimizerFactory
) -> Iterator[Optimizer]:
    """Yield ``create_optimizer(controlled weights, other parameters)``. On exit, ``layers`` hold plain weights."""
    weights = [layer.weight for layer in layers.values()]
    others = [parameter for parameter in network.parameters() if all(parameter is not weight for weight in weights)]
    optimizer = create_optimizer(weights, others)
    match trial.control:
        case "none":
            yield optimizer
        case "spectral_norm":
            apply_spectral_norm(layers.values(), trial.norm)
            yield optimizer
            remove_spectral_norm(layers.values())
        case "clip":
            for weight in weights if trial.starts_at_cap else ():
                weight.data *= trial.norm / torch.linalg.matrix_norm(weight.data, 2)
            with SpectralController(
                network,
                optimizer,
                dict(zip(layers, trial.norm, strict=True)) if isinstance(trial.norm, tuple) else trial.norm,
                include=list(layers),
                algorithm="polynomial",
                project_gradients=trial.project_gradients,
                max_update=trial.max_update,
            ) as controller:
                yield optimizer
                controller.certify_weights()


def compute_true_norms(layers: Mapping[str, nn.Module]) -> list[float]:
    return [round(compute_max_norm([layer], upcast=True), 3) for layer in layers.values()]

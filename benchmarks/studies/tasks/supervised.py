"""The training loop of the transformer and the classifiers."""

import contextlib
import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.experiments.runner import Result
from benchmarks.studies.control import compute_true_norms, control_layers
from benchmarks.studies.tasks.datasets import Examples, sample_batch
from benchmarks.studies.trial import Trial
from lightning_spectral.recipes.optimization import OPTIMIZERS, compute_lr_factor


def compute_loss(network: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(network(inputs).flatten(0, -2), targets.flatten())


def fit_network(
    trial: Trial, network: nn.Module, layers: Mapping[str, nn.Module], examples: Examples, batch_size: int
) -> bool:
    """Train with ``layers`` controlled, and return whether every loss was finite."""
    generator = torch.Generator().manual_seed(trial.seed)
    create_optimizer = partial(OPTIMIZERS[trial.optimizer], lr=trial.lr, weight_decay=0.0)
    with contextlib.suppress(FloatingPointError), control_layers(trial, network, layers, create_optimizer) as optimizer:
        for step in range(trial.steps):
            for group, lr in zip(optimizer.param_groups, (trial.lr, trial.other_lr or trial.lr), strict=True):
                group["lr"] = lr * compute_lr_factor(step, trial.steps)
            optimizer.zero_grad()
            if not (loss := compute_loss(network, *sample_batch(examples, batch_size, generator))).isfinite():
                raise FloatingPointError
            loss.backward()
            optimizer.step()
    return math.isfinite(loss.item())


@torch.no_grad()
def evaluate_network(
    network: nn.Module, layers: Mapping[str, nn.Module], splits: Mapping[str, Examples], metric: Callable[..., float]
) -> Result:
    scores = {name: round(float(metric(network, *splits[name])), 4) for name in ("validation", "test")}
    return scores | {"norms": compute_true_norms(layers)}

"""The controls that the callbacks are compared with."""

import math
from collections.abc import Iterable

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from benchmarks.fitting import compute_reference_matrices


def get_weighted_layers(network: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, weight: Tensor) -> Tensor:
        return self.factor * weight


def apply_spectral_norm(layers: Iterable[nn.Module], scale: float) -> None:
    for layer in layers:
        parametrize.register_parametrization(parametrizations.spectral_norm(layer), "weight", _Scale(scale))


def remove_spectral_norm(layers: Iterable[nn.Module]) -> None:
    """Each layer keeps its normalized weight."""
    for layer in layers:
        parametrize.remove_parametrizations(layer.eval(), "weight")


class PowerNormalization(pl.Callback):
    """torch's ``spectral_norm`` with one power iteration per step, scaled by ``norm``. Removed after training."""

    def __init__(self, norm: float) -> None:
        self.norm = norm

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        apply_spectral_norm(get_weighted_layers(pl_module).values(), self.norm)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        remove_spectral_norm(get_weighted_layers(pl_module).values())


def compute_mean_and_am_gm(layer: nn.Module) -> tuple[float, float]:
    """Of ``A = W^T W``: the mean eigenvalue, and the largest ``z`` with ``z ((m1 - z) / (d - 1))^(d - 1) >= det A``.

    A convolution is evaluated on the smallest circular grid that contains its kernel, as in trace control.
    """
    matrices = compute_reference_matrices(layer, use_min_grid=True)
    matrices = matrices.to(torch.promote_types(matrices.dtype, torch.float64))
    gram = matrices @ matrices.mH if matrices.shape[1] <= matrices.shape[2] else matrices.mH @ matrices
    eigenvalue_count = gram.shape[0] * gram.shape[1]
    mean = gram.diagonal(dim1=1, dim2=2).real.mean().item()
    log_det = torch.linalg.slogdet(gram / mean).logabsdet.sum().item()

    def compute_residual(eigenvalue: float) -> float:
        return (
            math.log(eigenvalue)
            + (eigenvalue_count - 1) * math.log((eigenvalue_count - eigenvalue) / (eigenvalue_count - 1))
            - log_det
        )

    if eigenvalue_count == 1 or log_det >= 0:
        return mean, mean
    upper_bound = eigenvalue_count * (1 - 1e-12)
    return mean, mean * (
        brentq(compute_residual, 1, upper_bound) if compute_residual(upper_bound) < 0 else eigenvalue_count
    )


class AmGmRescale(pl.Callback):
    """The rescaling rule, with the AM-GM bound in place of the moment bound."""

    def __init__(self, cap: float) -> None:
        self.cap = cap

    @torch.no_grad()
    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_) -> None:
        for layer in get_weighted_layers(pl_module).values():
            layer.weight.mul_(min(1.0, self.cap / math.sqrt(compute_mean_and_am_gm(layer)[1])))


class DenseSpectralPenalty(pl.Callback):
    """``alpha * |W|^2`` on the materialized Kronecker sum, by three warm-started power iterations per step."""

    def __init__(self, alpha: float) -> None:
        self.alpha = alpha
        self.right_vector: Tensor | None = None

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        weight = pl_module.network.kron.to_dense()
        right_vector = weight.new_ones(weight.shape[1]) if self.right_vector is None else self.right_vector
        with torch.no_grad():
            for _ in range(3):
                right_vector = F.normalize(weight @ right_vector @ weight, dim=0)
        self.right_vector = right_vector
        (self.alpha * (weight @ right_vector).square().sum()).backward()


class LowRankLinear(nn.Sequential):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
        # The product then starts with the variance that a dense layer and a Kronecker sum start with.
        nn.init.normal_(self[0].weight, std=width**-0.5)

    @property
    def weight(self) -> Tensor:
        return self[1].weight @ self[0].weight

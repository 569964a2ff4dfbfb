"""Small training runs on synthetic data, healthy or made to diverge in one chosen layer."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_spectral.recipes import CifarResNet
from lightning_spectral.recipes.language_model import CharTransformer

CLASS_COUNT, BATCH_SIZE, IMAGE_SHAPE, CONTEXT = 8, 16, (3, 8, 8), 8
FAULT_STEP = 30


def create_mlp(width: int = 48, depth: int = 4) -> nn.Module:
    sizes = [math.prod(IMAGE_SHAPE), *[width] * (depth - 1)]
    hidden = [layer for size in sizes[:-1] for layer in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, CLASS_COUNT))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "mlp": create_mlp,
    "resnet": functools.partial(CifarResNet, 8, 4, num_classes=CLASS_COUNT, input_shape=IMAGE_SHAPE),
    "transformer": functools.partial(CharTransformer, 32, 2, 2, CONTEXT, CLASS_COUNT),
}
OPTIMIZERS = {"adam": (torch.optim.AdamW, 3e-3), "sgd": (functools.partial(torch.optim.SGD, momentum=0.9), 0.03)}
FAULTS = ("learning rate", "weight decay sign", "rank-one growth", "weight jump", "NaN weight", "NaN gradient")


def generate_batches(network: str, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Noisy class prototypes, or tokens that depend on the two before them. Neither can be fitted exactly."""
    generator = torch.Generator().manual_seed(seed)
    prototypes = torch.randn(CLASS_COUNT, IMAGE_SHAPE[0], 2, 2, generator=generator)
    prototypes = F.interpolate(prototypes, IMAGE_SHAPE[1:])
    while True:
        if network == "transformer":
            tokens = torch.randint(CLASS_COUNT, (BATCH_SIZE, CONTEXT), generator=generator)
            noise = torch.rand(tokens.shape, generator=generator) < 0.1
            yield tokens, (tokens + F.pad(tokens, (1, -1)) // 4 + noise) % CLASS_COUNT
        else:
            labels = torch.randint(CLASS_COUNT, (BATCH_SIZE,), generator=generator)
            yield 0.2 * prototypes[labels] + 0.6 * torch.randn(BATCH_SIZE, *IMAGE_SHAPE, generator=generator), labels


@dataclass(frozen=True)
class Run:
    """A run's settings. With a ``fault``, it acts from ``fault_step`` on ``layer_index`` of the weight layers."""

    network: str
    optimizer: str = "adam"
    seed: int = 0
    fault: str | None = None
    layer_index: int = 0
    fault_step: int = FAULT_STEP
    lr_factor: float = 1.0
    warmup_steps: int = 1
    init_scale: float = 1.0
    outlier_period: int | None = None


class RunModule(pl.LightningModule):
    """Trains as ``run`` says. The fault acts on the layer ``layer_name``."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        torch.manual_seed(run.seed)
        self.run, self.network = run, NETWORKS[run.network]()
        self.losses: list[Tensor] = []
        layers = {name: x for name, x in self.named_modules() if isinstance(x, nn.Linear | nn.Conv2d)}
        for layer in layers.values():
            layer.weight.data *= run.init_scale
        self.layer_name = list(layers)[run.layer_index % len(layers)]

    def train_dataloader(self) -> Iterator[tuple[Tensor, Tensor]]:
        return generate_batches(self.run.network, self.run.seed)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, labels = batch
        loss = F.cross_entropy(self.network(inputs).flatten(0, -2), labels.flatten())
        self.losses.append(loss.detach())
        is_outlier = self.run.outlier_period and (self.global_step + 1) % self.run.outlier_period == 0
        return 10 * loss if is_outlier else loss

    @torch.no_grad()
    def on_train_batch_start(self, *_) -> None:
        weight, fault = self._get_weight(), self._get_active_fault()
        if fault == "weight decay sign":
            weight *= 1.1
        elif fault == "rank-one growth":
            weight[0] *= 1.2
        elif fault == "weight jump" and self.global_step == self.run.fault_step:
            weight *= 1000
        elif fault == "NaN weight":
            weight[0] = math.nan

    def on_after_backward(self) -> None:
        if self._get_active_fault() == "NaN gradient":
            self._get_weight().grad[0] = math.nan

    def configure_optimizers(self):
        run, weight = self.run, self._get_weight()
        optimizer_type, lr = OPTIMIZERS[run.optimizer]
        groups = [{"params": [weight]}, {"params": [p for p in self.parameters() if p is not weight]}]
        optimizer = optimizer_type(groups, lr=lr * run.lr_factor)

        def compute_factor(step: int, is_faulty: bool) -> float:
            warmup_factor = min(1, (step + 1) / run.warmup_steps)
            return warmup_factor * (3000 if is_faulty and step >= run.fault_step else 1)

        factors = [functools.partial(compute_factor, is_faulty=x) for x in (run.fault == "learning rate", False)]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _get_weight(self) -> Tensor:
        return self.get_submodule(self.layer_name).weight

    def _get_active_fault(self) -> str | None:
        return self.run.fault if self.global_step >= self.run.fault_step else None

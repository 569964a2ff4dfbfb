"""Tightness and time of ``lipschitz_bound``, beside the product of norms, on models with default initialisation.

python -m benchmarks.lipschitz
"""

import time
from collections.abc import Callable
from typing import override
from unittest import mock

import torch
from torch import Tensor, nn
from torchvision.models import resnet18, resnet50

from lightning_spectral import lipschitz_bound
from lightning_spectral.analysis.lipschitz.relations import Relation


class Residual(nn.Sequential):
    @override
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def create_chain(depth: int, create_layer: Callable[[], nn.Module], activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(*(module for _ in range(depth) for module in (create_layer(), activation())))[:-1]


def create_mlp(depth: int, width: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    return create_chain(depth, lambda: nn.Linear(width, width), activation)


def create_convolution() -> nn.Module:
    return nn.Conv2d(32, 32, 3, padding=1)


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "10 dense layers of 48, ReLU": (lambda: create_mlp(10, 48), (48,)),
    "10 dense layers of 48, GELU": (lambda: create_mlp(10, 48, nn.GELU), (48,)),
    "6 dense layers of 1,024, ReLU": (lambda: create_mlp(6, 1024), (1024,)),
    "4 dense layers of 4,096, ReLU": (lambda: create_mlp(4, 4096), (4096,)),
    "8 residual blocks of 2 dense layers of 128": (
        lambda: nn.Sequential(*(Residual(create_mlp(2, 128)) for _ in range(8))),
        (128,),
    ),
    "8 convolutions, 3x3 on 32 channels, ReLU": (lambda: create_chain(8, create_convolution), (32, 32, 32)),
    "8 blocks `x + conv(x)`, ReLU": (lambda: create_chain(8, lambda: Residual(create_convolution())), (32, 32, 32)),
    "ResNet-18": (resnet18, (3, 224, 224)),
    "ResNet-50": (resnet50, (3, 224, 224)),
}


def measure_bound(model: nn.Module, example: Tensor) -> tuple[float, float]:
    start = time.perf_counter()
    return float(lipschitz_bound(model, example)), time.perf_counter() - start


def estimate_jacobian_norm(model: nn.Module, example: Tensor, step_count: int = 10) -> float:
    """A lower bound on the Lipschitz constant: power iteration on the Jacobian at ``example``."""
    output, pull_back = torch.func.vjp(model, example)
    _, push_forward = torch.func.vjp(pull_back, output)
    vector = torch.randn_like(output)
    for _ in range(step_count):
        (gradient,) = pull_back(vector / vector.norm())
        (vector,) = push_forward((gradient / gradient.norm(),))
    return float(vector.norm())


def main() -> None:
    lipschitz_bound(create_mlp(2, 2), torch.zeros(1, 2))  # The first export imports its modules.
    print(f"Threads: {torch.get_num_threads()}\n")
    print("| Model | Jacobian norm at one input | Bound | Product / bound | Time (s) | Time of product (s) |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, (create_model, shape) in MODELS.items():
        torch.manual_seed(0)
        model, example = create_model().eval().requires_grad_(False), torch.randn(1, *shape)
        bound, seconds = measure_bound(model, example)
        with mock.patch.object(Relation, "enclosure", None):
            product, product_seconds = measure_bound(model, example)
        lower = estimate_jacobian_norm(model, example)
        figures = f"{lower:.3g} | {bound:.3g} | {product / bound:.2f} | {seconds:.1f} | {product_seconds:.1f}"
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

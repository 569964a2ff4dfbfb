"""Small peft models, and the norm of an adapted layer from its own ``forward``."""

import copy
from typing import NamedTuple

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_spectral import SpectralController
from tests.training import compute_jacobian_norm, compute_matrix_norm

ADAPTED = "base_model.model.0"


class Case(NamedTuple):
    create_base: object
    input_shape: tuple
    config_class: type = peft.LoraConfig
    options: tuple = ()


def create_linear():
    return nn.Linear(96, 80)


def create_convolution(**options):
    return lambda: nn.Conv2d(4, 6, 3, padding=1, **options)


DORA = (("use_dora", True),)
CASES = {
    "lora": Case(create_linear, (96,)),
    "rslora": Case(lambda: nn.Linear(12, 20), (12,), options=(("use_rslora", True), ("lora_bias", True))),
    "dropout": Case(create_linear, (96,), options=(("lora_dropout", 0.2),)),
    "fan_in_fan_out": Case(lambda: Conv1D(80, 96), (96,), options=(("fan_in_fan_out", True),)),
    "conv1d": Case(lambda: nn.Conv1d(24, 6, 3, padding=1), (24, 24)),
    "conv2d": Case(create_convolution(stride=2), (4, 12, 12)),
    "conv3d": Case(lambda: nn.Conv3d(3, 4, 2, stride=2), (3, 4, 4, 4)),
    "dora": Case(create_linear, (96,), options=DORA),
    "dora_transposed": Case(lambda: Conv1D(20, 12), (12,), options=(*DORA, ("fan_in_fan_out", True))),
    "dora_conv": Case(create_convolution(), (4, 10, 10), options=DORA),
    "lokr": Case(create_linear, (96,), peft.LoKrConfig),
    "lokr_both": Case(create_linear, (96,), peft.LoKrConfig, (("decompose_both", True),)),
    "lokr_conv1d": Case(lambda: nn.Conv1d(4, 6, 3, padding=1), (4, 32), peft.LoKrConfig),
    "lokr_tucker": Case(
        lambda: nn.Conv2d(6, 30, 3, stride=3), (6, 3, 3), peft.LoKrConfig, (("use_effective_conv2d", True),)
    ),
}


def create_config(name, **options):
    case = CASES[name]
    strength = {"lora_alpha" if case.config_class is peft.LoraConfig else "alpha": 8}
    return case.config_class(**{"r": 2, "target_modules": ["0"], **strength, **dict(case.options), **options})


def create_model(name="lora", base=None, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(nn.Sequential(base or CASES[name].create_base()), create_config(name, **options))


@torch.no_grad()
def perturb_adapters(model, size=0.2):
    for name, parameter in model.named_parameters():
        if "lora_" in name or "lokr_" in name:
            parameter.add_(size * torch.randn_like(parameter))
    return model


def compute_norm(model, name="lora"):
    return compute_jacobian_norm(model.get_submodule(ADAPTED), CASES[name].input_shape)


def compute_applied_matrix(model, name="lora"):
    layer, shape = copy.deepcopy(model.get_submodule(ADAPTED)).double().eval(), CASES[name].input_shape
    basis = torch.eye(torch.Size(shape).numel(), dtype=torch.float64).view(-1, *shape)
    with torch.no_grad():
        return (layer(basis) - layer(0 * basis[:1])).flatten(1)


def compute_distance(first, second):
    return compute_matrix_norm(first - second)


def create_optimizer(model, lr=1e-2):
    return torch.optim.Adam([parameter for key, parameter in model.named_parameters() if ".lo" in key], lr)


def take_step(model, optimizer, name="lora"):
    """Increase the outputs, which drives the layer to its cap."""
    optimizer.zero_grad()
    inputs = torch.randn(16, *CASES[name].input_shape, dtype=next(model.parameters()).dtype)
    model(inputs).float().square().mean().neg().backward()
    optimizer.step()


def create_controller(model, max_norm="initial", lr=1e-2, **options):
    optimizer = create_optimizer(model, lr)
    return SpectralController(model, optimizer, max_norm, **options), optimizer

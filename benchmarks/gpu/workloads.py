"""Networks, and synthetic but learnable batches that stay on the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from benchmarks.gpu.reference import compute_reference_norm, get_layers

CAP = 2.0
STARTING_NORM = 0.96 * CAP
"""So that the cap binds from the first steps."""
VOCABULARY_SIZE = 8192

Batches = list[tuple[Tensor, Tensor]]


def create_mlp(width: int = 512) -> nn.Module:
    hidden = [module for size in (3072, *[width] * 4) for module in (nn.Linear(size, width), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def create_discriminator(width: int = 64) -> nn.Module:
    """The seven convolutions of Miyato et al. (2018) for CIFAR-10, with ten outputs so that it can classify."""
    layers = [nn.Conv2d(3, width, 3, 1, 1)]
    for channels in (width, 2 * width, 4 * width):
        layers += [nn.Conv2d(channels, channels, 4, 2, 1), nn.Conv2d(channels, 2 * channels, 3, 1, 1)]
    body = [module for layer in layers for module in (layer, nn.LeakyReLU(0.1))]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(8 * width * 16, 10))


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.projection = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.projection(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def create_gpt(depth: int, width: int) -> nn.Module:
    blocks = [TransformerBlock(width) for _ in range(depth)]
    head = nn.Linear(width, VOCABULARY_SIZE, bias=False)
    return nn.Sequential(nn.Embedding(VOCABULARY_SIZE, width), *blocks, nn.LayerNorm(width), head, nn.Flatten(0, 1))


def create_images(batch_count: int, batch_size: int, side: int = 32, class_count: int = 10) -> Batches:
    """Noise at three scales, labelled by a random network of one hidden layer on its coarsest scale."""
    first, second, batches = torch.randn(48, 256) / 7, torch.randn(256, class_count), []
    for _ in range(batch_count):
        scales = [torch.randn(batch_size, 3, size, size) for size in (4, 16, side)]
        images = sum(F.interpolate(scale, side) / 2**index for index, scale in enumerate(scales))
        batches.append((images, ((scales[0].flatten(1) @ first).tanh() @ second).argmax(1)))
    return batches


def create_tokens(batch_count: int, batch_size: int, length: int = 1024) -> Batches:
    """Tokens with Zipf frequencies. Each label is a random function of its token or, at random, of the one before."""
    shape = (batch_count, batch_size, length)
    tokens, label_table = ((VOCABULARY_SIZE ** torch.rand(size)).long() - 1 for size in (shape, (VOCABULARY_SIZE,)))
    labels = label_table[tokens.where(torch.rand(shape) < 0.7, tokens.roll(1, 2))]
    return list(zip(tokens, labels.flatten(1), strict=True))


@dataclass(frozen=True)
class Workload:
    name: str
    create_network: Callable[[], nn.Module]
    create_batches: Callable[[], Batches]
    learning_rate: float = 1e-3

    def build(self, device: torch.device, is_scaled: bool = True) -> tuple[nn.Module, Batches]:
        """The network and its data. If ``is_scaled``, every layer has ``STARTING_NORM``."""
        torch.manual_seed(0)
        with device:
            network, batches = self.create_network(), self.create_batches()
        for layer in get_layers(network) if is_scaled else ():
            layer.weight.data.mul_(STARTING_NORM / compute_reference_norm(layer))
        if any(isinstance(layer, nn.Conv2d) for layer in network.modules()):
            network.to(memory_format=torch.channels_last)
            batches = [(images.contiguous(memory_format=torch.channels_last), labels) for images, labels in batches]
        return network, batches


def define_gpt(depth: int, width: int, batch_size: int = 16, batch_count: int = 32) -> Workload:
    network, batches = (
        functools.partial(create_gpt, depth, width),
        functools.partial(create_tokens, batch_count, batch_size),
    )
    return Workload(f"GPT {depth} x {width}", network, batches, 0.25 / width)


_CIFAR_BATCHES = functools.partial(create_images, 256, 128)
_IMAGENET_BATCHES = functools.partial(create_images, 8, 256, 224, 1000)

MLP = Workload("MLP", create_mlp, _CIFAR_BATCHES)
DISCRIMINATOR = Workload("discriminator", create_discriminator, _CIFAR_BATCHES, 2e-4)
SMALL_GPT, LARGE_GPT = define_gpt(12, 768), define_gpt(16, 2048)
RESNET_18 = Workload("ResNet-18", torchvision.models.resnet18, _IMAGENET_BATCHES, 3e-4)
RESNET_50 = Workload("ResNet-50", torchvision.models.resnet50, _IMAGENET_BATCHES, 3e-4)
LAUNCH_BOUND, COMPUTE_BOUND = (MLP, DISCRIMINATOR), (SMALL_GPT, LARGE_GPT, RESNET_18, RESNET_50)

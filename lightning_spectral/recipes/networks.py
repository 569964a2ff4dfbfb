"""Small image classifiers. Each takes pixels in [0, 1], so a Lipschitz bound on it is in pixel units."""

import math
from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn

from lightning_spectral.nn import KroneckerLinear

CIFAR10_SHAPE = (3, 32, 32)
CIFAR10_MEAN = (0.4914, 0.4822, 0.4465)
CIFAR10_STD = (0.2470, 0.2435, 0.2616)


def _require_positive(**arguments: Sequence[float]) -> None:
    for name, values in arguments.items():
        if not all(0 < value < math.inf for value in values):
            raise ValueError(f"{name} must be positive, got {', '.join(map(str, values))}.")


class NormalizePixels(nn.Module):
    """``(x - mean) / std`` per channel. It is part of the network, so that bounds on the network include it."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], channels: int) -> None:
        super().__init__()
        _require_positive(std=std)
        for name, values in {"mean": mean, "std": std}.items():
            if len(values) not in (1, channels):
                raise ValueError(f"{name} needs one value, or one per channel ({channels}), got {list(values)}.")
            self.register_buffer(name, torch.tensor([float(value) for value in values]).view(-1, 1, 1))

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std


class ImageNetwork(nn.Module):
    """Normalizes its input, and then runs its layers in the order in which they were added."""

    def __init__(self, input_shape: tuple[int, int, int], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        _require_positive(input_shape=input_shape)
        self.input_shape = tuple(input_shape)
        self.normalize = NormalizePixels(mean, std, channels=input_shape[0])

    @override
    def forward(self, x: Tensor) -> Tensor:
        for layer in self.children():
            x = layer(x)
        return x


class ImageMLP(ImageNetwork):
    """Dense layers ``fc1``, ``fc2``, ... and ``head``, with ReLU between them. By default, six layers for CIFAR-10.

    Args:
        hidden: Width of each hidden layer.
        orthogonal: Initialize every weight with all its singular values at 1.
        num_classes: Number of outputs.
        input_shape: Channels, height and width of an image.
        mean: Pixel mean, for all channels or per channel.
        std: Pixel standard deviation, for all channels or per channel.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (512, 512, 512, 512, 512),
        orthogonal: bool = False,
        num_classes: int = 10,
        input_shape: tuple[int, int, int] = CIFAR10_SHAPE,
        mean: Sequence[float] = CIFAR10_MEAN,
        std: Sequence[float] = CIFAR10_STD,
    ) -> None:
        super().__init__(input_shape, mean, std)
        _require_positive(hidden=hidden, num_classes=[num_classes])
        self.flatten = nn.Flatten()
        features = math.prod(input_shape)
        for index, width in enumerate(hidden, start=1):
            self.add_module(f"fc{index}", nn.Linear(features, width))
            self.add_module(f"relu{index}", nn.ReLU())
            features = width
        self.head = nn.Linear(features, num_classes)
        if orthogonal:
            for layer in self.children():
                if isinstance(layer, nn.Linear):
                    nn.init.orthogonal_(layer.weight)


class KroneckerMLP(ImageNetwork):
    """Two hidden layers, a dense ``fc1`` and a square Kronecker sum ``kron``, then a dense ``head``.

    Args:
        width: Width of both hidden layers.
        summands: Number of Kronecker products in ``kron``.
        num_classes: Number of outputs.
        input_shape: Channels, height and width of an image.
        mean: Pixel mean, for all channels or per channel.
        std: Pixel standard deviation, for all channels or per channel.
    """

    def __init__(
        self,
        width: int = 1024,
        summands: int = 4,
        num_classes: int = 10,
        input_shape: tuple[int, int, int] = CIFAR10_SHAPE,
        mean: Sequence[float] = CIFAR10_MEAN,
        std: Sequence[float] = CIFAR10_STD,
    ) -> None:
        super().__init__(input_shape, mean, std)
        _require_positive(width=[width], num_classes=[num_classes])
        self.flatten = nn.Flatten()
        self.fc1 = nn.Linear(math.prod(input_shape), width)
        self.relu1 = nn.ReLU()
        self.kron = KroneckerLinear(width, width, summands=summands)
        self.relu2 = nn.ReLU()
        self.head = nn.Linear(width, num_classes)


class ConvNet(ImageNetwork):
    """3x3 convolutions ``conv1``, ``conv2``, ... with ReLU, max pooling after every second one, and a dense ``head``.

    Args:
        channels: Output channels of each convolution.
        num_classes: Number of outputs.
        input_shape: Channels, height and width of an image.
        mean: Pixel mean, for all channels or per channel.
        std: Pixel standard deviation, for all channels or per channel.
    """

    def __init__(
        self,
        channels: Sequence[int] = (32, 32, 48, 48),
        num_classes: int = 10,
        input_shape: tuple[int, int, int] = CIFAR10_SHAPE,
        mean: Sequence[float] = CIFAR10_MEAN,
        std: Sequence[float] = CIFAR10_STD,
    ) -> None:
        super().__init__(input_shape, mean, std)
        _require_positive(channels=channels, num_classes=[num_classes])
        in_channels, height, width = input_shape
        for index, out_channels in enumerate(channels, start=1):
            self.add_module(f"conv{index}", nn.Conv2d(in_channels, out_channels, 3, padding=1))
            if index % 2 == 0:  # Pooling commutes with ReLU, and leaves it a quarter of the work.
                self.add_module(f"pool{index}", nn.MaxPool2d(2))
                height, width = height // 2, width // 2
            self.add_module(f"relu{index}", nn.ReLU())
            in_channels = out_channels
        if height * width == 0:
            raise ValueError(f"{len(channels)} convolutions pool {input_shape} to size 0. Give fewer `channels`.")
        self.flatten = nn.Flatten()
        self.head = nn.Linear(in_channels * height * width, num_classes)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, batch_norm: bool) -> None:
        super().__init__()
        norm = nn.BatchNorm2d if batch_norm else nn.Identity
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=not batch_norm)
        self.norm1 = norm(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=not batch_norm)
        self.norm2 = norm(out_channels)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)

    @override
    def forward(self, x: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu()))
        return (self.shortcut(x) + residual).relu()


class CifarResNet(ImageNetwork):
    """A ``stem`` convolution, residual blocks in ``stage1`` to ``stage3``, average pooling and a dense ``head``.

    Args:
        depth: Number of layers, 6n + 2 for n blocks a stage: 8, 14, 20, ...
        width: Channels of the first stage. Each later stage doubles them and halves the image.
        batch_norm: Put BatchNorm after every 3x3 convolution.
        num_classes: Number of outputs.
        input_shape: Channels, height and width of an image.
        mean: Pixel mean, for all channels or per channel.
        std: Pixel standard deviation, for all channels or per channel.
    """

    def __init__(
        self,
        depth: int = 20,
        width: int = 16,
        batch_norm: bool = True,
        num_classes: int = 10,
        input_shape: tuple[int, int, int] = CIFAR10_SHAPE,
        mean: Sequence[float] = CIFAR10_MEAN,
        std: Sequence[float] = CIFAR10_STD,
    ) -> None:
        super().__init__(input_shape, mean, std)
        _require_positive(width=[width], num_classes=[num_classes])
        block_count, remainder = divmod(depth - 2, 6)
        if block_count < 1 or remainder:
            raise ValueError(f"depth must be 6n + 2 (8, 14, 20, ...), got {depth}.")
        self.stem = nn.Conv2d(input_shape[0], width, 3, padding=1, bias=not batch_norm)
        self.norm = nn.BatchNorm2d(width) if batch_norm else nn.Identity()
        self.relu = nn.ReLU()
        for index, stride in enumerate((1, 2, 2), start=1):
            first = _ResidualBlock(width, width * stride, stride, batch_norm)
            width *= stride
            rest = (_ResidualBlock(width, width, 1, batch_norm) for _ in range(block_count - 1))
            self.add_module(f"stage{index}", nn.Sequential(first, *rest))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
        self.head = nn.Linear(width, num_classes)

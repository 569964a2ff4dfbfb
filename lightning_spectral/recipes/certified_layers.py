"""Activations, centring and residual blocks for networks whose Lipschitz constant is certified."""

from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CENTRING_MOMENTUM = 0.1


class HalfAbs(nn.Module):
    """Takes the absolute value of half of the channels.

    It is MaxMin rotated by 45 degrees, and cheaper. Unlike ReLU it preserves the gradient's norm, which capped layers
    cannot restore.
    """

    @override
    def forward(self, x: Tensor) -> Tensor:
        first_half, second_half = x.chunk(2, dim=1)
        return torch.cat([first_half.abs(), second_half], dim=1)


class MaxMin(nn.Module):
    """Sorts each channel of the first half with its partner in the second half."""

    @override
    def forward(self, x: Tensor) -> Tensor:
        first_half, second_half = x.chunk(2, dim=1)
        # Its backward pass is cheaper than that of `maximum` and `minimum`, which look for ties.
        excess = F.relu(first_half - second_half)
        return torch.cat([second_half + excess, first_half - excess], dim=1)


class BatchCentring(nn.Module):
    """BatchNorm without the variance or the gain. In eval mode it adds a constant, so it is 1-Lipschitz."""

    running_mean: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))

    @override
    def forward(self, x: Tensor) -> Tensor:
        mean = self.running_mean
        if self.training:
            mean = x.mean([0, *range(2, x.ndim)]).to(mean.dtype)
            self.running_mean.lerp_(mean.detach(), _CENTRING_MOMENTUM)
        return x + (self.bias - mean).to(x.dtype).view(-1, *[1] * (x.ndim - 2))


class ResidualConv(nn.Module):
    """``x + scale * conv(x)`` with a 3x3 kernel, which ``lipschitz_bound`` bounds as one convolution."""

    singular_vector: Tensor

    def __init__(self, channels: int, size: tuple[int, int], scale: float) -> None:
        super().__init__()
        self.conv, self.scale = nn.Conv2d(channels, channels, 3, padding=1), scale
        self.register_buffer("singular_vector", torch.randn(1, channels, *size))

    @override
    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.conv(x), alpha=self.scale)

    def estimate_norm(self) -> Tensor:
        """A differentiable estimate of the block's norm, from below. In training, each call is one power iteration."""
        weight, vector = self.scale * self.conv.weight, self.singular_vector
        vector = vector / vector.norm()
        image = vector + F.conv2d(vector, weight, padding=1)
        if self.training:
            with torch.no_grad():
                self.singular_vector.copy_(image + F.conv_transpose2d(image, weight, padding=1))
        return torch.linalg.vector_norm(image)

"""Seeded random models of dense layers, convolutions, activations and skip connections, with their product of norms."""

import random

import torch
import torch.nn.functional as F
from torch import nn

# Each activation and its Lipschitz constant.
ACTIVATIONS = [
    *[(F.relu, 1.0)] * 4,
    (lambda x: x.clone().relu_(), 1.0),
    (torch.tanh, 1.0),
    (torch.abs, 1.0),
    (torch.sin, 1.0),
    (F.gelu, 1.129),
    (F.silu, 1.1),
    (F.hardswish, 1.5),
    (torch.sigmoid, 0.25),
    (lambda x: F.leaky_relu(x, 0.7), 1.0),
    (lambda x: F.leaky_relu(x, -0.4), 1.0),
    (lambda x: F.leaky_relu(x, 2.5), 2.5),
    (lambda x: F.elu(x, -0.5), 1.0),
]


def sort_halves(x):
    first, second = x.chunk(2, 1)
    return torch.cat([torch.maximum(first, second), torch.minimum(first, second)], 1)


class RandomGraph(nn.Module):
    """``step_count`` operations on float64 inputs with ``axis_count`` spatial axes. Any earlier result may be reused.

    Sizes are small and some weights have one sign, so that bounds are nearly attained and padding matters.
    """

    def __init__(self, seed, axis_count, step_count):
        super().__init__()
        self.rng, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.input_shape = (2 if axis_count == 0 else 1, self.rng.randint(1, 3))
        self.input_shape += tuple(self.rng.randint(2, 5) for _ in range(axis_count))
        self.layers, self.steps = nn.ModuleList(), []
        values = [torch.zeros(self.input_shape, dtype=torch.float64)]
        for _ in range(step_count):
            function, gains = self._draw_step(values)
            self.steps.append((function, gains))
            values.append(function(*(values[index] for index, _ in gains)).detach())

    def forward(self, x):
        values = [x]
        for function, gains in self.steps:
            values.append(function(*(values[index] for index, _ in gains)))
        return values[-1]

    def compute_norm_product(self, bound_layer):
        """The bound from one constant per operation, given ``bound_layer(layer, input_shape)``."""
        bounds = [1.0]
        for function, gains in self.steps:
            factor = bound_layer(function, function.input_shape) if isinstance(function, nn.Module) else 1.0
            bounds.append(factor * sum(gain * bounds[index] for index, gain in gains))
        return bounds[-1]

    def _draw_noise(self, *shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def _draw_step(self, values):
        """A function, and the index and Lipschitz constant of each operand."""
        rng, last, shape = self.rng, len(values) - 1, values[-1].shape
        kind = rng.choices(["layer", "activation", "sum", "scale", "centre", "sort", "branch"], [7, 5, 6, 2, 1, 1, 1])[
            0
        ]
        if kind == "sum":
            other = rng.choice([index for index, value in enumerate(values) if value.shape == shape])
            alpha = rng.choice([1.0, -1.0, 0.5, -2.0])
            operation = rng.choice([torch.add, torch.sub, lambda x, y, alpha: x.clone().add_(y, alpha=alpha)])
            return (lambda x, y: operation(x, y, alpha=alpha)), [(last, 1.0), (other, abs(alpha))]
        if kind == "activation":
            function, gain = rng.choice(ACTIVATIONS)
            return function, [(last, gain)]
        if kind == "scale":
            axis = rng.choice([1, 1, len(shape) - 1, None])
            factors = self._draw_noise(*(size if index == axis else 1 for index, size in enumerate(shape)))
            return (lambda x: 0.3 - x * factors), [(last, factors.abs().max().item())]
        if kind == "centre":
            axes = rng.sample(range(len(shape)), rng.randint(1, len(shape)))
            return (lambda x: x - x.mean(axes, keepdim=True)), [(last, 2.0)]
        if kind == "sort" and shape[1] % 2 == 0:
            return sort_halves, [(last, 1.0)]
        operand = rng.randint(max(0, last - 3), last) if kind == "branch" else last
        return self._draw_layer(values[operand].shape), [(operand, 1.0)]

    def _draw_layer(self, shape):
        rng, axis_count = self.rng, len(shape) - 2
        channels = shape[1] if rng.random() < 0.7 else rng.randint(1, 4)
        if axis_count == 0 or rng.random() < 0.1:
            layer = nn.Linear(shape[-1], shape[-1] if axis_count else channels, dtype=torch.float64)
        else:
            kernel = [rng.choice([1, 1, 2, 3, 3]) for _ in range(axis_count)]
            dilation, stride = rng.choice([1, 1, 1, 2]), rng.choice([1, 1, 1, 1, 2])
            spans = [dilation * (size - 1) for size in kernel]
            padding = "same" if stride == 1 and rng.random() < 0.7 else [rng.randint(0, span + 1) for span in spans]
            if padding != "same":
                padding = [
                    max(pad, (span + 2 - size) // 2) for pad, span, size in zip(padding, spans, shape[2:], strict=True)
                ]
            can_wrap = padding == "same" and all(span <= size for span, size in zip(spans, shape[2:], strict=True))
            mode = "circular" if can_wrap and rng.random() < 0.25 else "zeros"
            groups = channels if channels == shape[1] and rng.random() < 0.2 else 1
            convolution = (nn.Conv1d, nn.Conv2d)[axis_count - 1]
            layer = convolution(shape[1], channels, kernel, stride, padding, dilation, groups, True, mode).double()
        weight = self._draw_noise(*layer.weight.shape) / layer.weight[0].numel() ** 0.5
        layer.weight.data = rng.choice([weight, weight, weight.abs(), -weight.abs()])
        layer.bias.data = self._draw_noise(len(layer.bias)) / 2
        layer.input_shape = shape
        self.layers.append(layer)
        return layer


def search_jacobian_norm(model, shape, point_count=64):
    """The largest spectral norm of the Jacobian at seeded random points of several magnitudes."""
    noise = torch.randn(point_count, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    points = noise * torch.logspace(-1, 1, point_count, dtype=torch.float64).view(-1, *[1] * len(shape))
    with torch.no_grad():
        jacobians = torch.func.vmap(torch.func.jacrev(lambda x: model(x).flatten()))(points)
    return torch.linalg.matrix_norm(jacobians.flatten(2), 2).max().item()

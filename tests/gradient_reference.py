"""The projection of ``project_gradients``, from singular value decompositions in double precision."""

import torch
from torch import nn

from lightning_spectral import KroneckerLinear

TARGETS = {"polynomial": (0.995, 0.97), "subspace": (0.98, 0.97)}
"""The fractions of the cap that a matrix and a convolution's symbol are clipped to."""


def compute_outward_component(matrix, gradient):
    """For a matrix that is capped at 1. The estimate of a complex one's norm counts each singular value twice."""
    if len(matrix) > matrix.shape[1]:
        return compute_outward_component(matrix.mT, gradient.mT).mT
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / max(1, ((1 + matrix.is_complex()) * values.pow(256).sum()) ** (1 / 256))
    weights = values**16
    block = weights[:, None] * (left.mH @ gradient @ right.mH) * (values * weights)
    return 0.9 * left @ ((block + block.mH) / 2 * values) @ right


def compute_matrices(layer, *weights):
    """``(count, rows, columns)``: a ``Conv1d`` of 3 taps has a symbol for each group at each of 9 frequencies."""
    if isinstance(layer, KroneckerLinear):
        return sum(map(torch.kron, *weights, strict=True))[None]
    if isinstance(layer, nn.Conv1d):
        return torch.fft.rfft(weights[0], 16).movedim(2, 0).unflatten(1, (layer.groups, -1)).flatten(0, 1)
    return weights[0][None]


def get_weights(layer):
    return [layer.A, layer.B] if isinstance(layer, KroneckerLinear) else [layer.weight]


def compute_projected_gradients(layer, cap, algorithm):
    """The expected gradient of each of the layer's trained weights."""
    weights = get_weights(layer)
    trained = [weight for weight in weights if weight.grad is not None]
    dtype = torch.promote_types(weights[0].dtype, torch.float64)

    def compute(*values):
        remaining = iter(values)
        return compute_matrices(layer, *(x.detach().to(dtype) if x.grad is None else next(remaining) for x in weights))

    points, gradients = (tuple(x.detach().to(dtype) for x in each) for each in (trained, [x.grad for x in trained]))
    matrices, tangents = torch.autograd.functional.jvp(compute, points, gradients)
    target = cap * TARGETS[algorithm][isinstance(layer, nn.Conv1d)]
    components = torch.stack(
        [compute_outward_component(x / target, y) for x, y in zip(matrices, tangents, strict=True)]
    )
    directions = torch.func.vjp(compute, *points)[1](components)
    step_size = (components.norm() ** 2 / sum(x.norm() ** 2 for x in directions)).nan_to_num(0)
    return [(x - step_size * y).to(weights[0].dtype) for x, y in zip(gradients, directions, strict=True)]


def project_gradients_(model, cap, algorithm):
    for layer in model.modules():
        weights = get_weights(layer) if isinstance(layer, nn.Linear | nn.Conv1d | KroneckerLinear) else []
        if gradients := [weight.grad for weight in weights if weight.grad is not None]:
            torch._foreach_copy_(gradients, compute_projected_gradients(layer, cap, algorithm))

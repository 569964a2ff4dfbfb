"""Taking a gradient of the factors to an operator's matrices, and a component of it back."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_spectral.operators.base import Factors, SupportsClip, broadcast_per_layer, compute_polyak_step_sizes


def compute_tangent(
    operator: SupportsClip, function: Callable[..., Tensor], factors: Factors, gradients: Factors
) -> Tensor:
    """The derivative of the multilinear ``function(*factors)`` along the ``gradients`` of the unfrozen factors."""
    terms = (
        function(*(gradient if own is gradient else factor for factor, own in zip(factors, gradients, strict=True)))
        for gradient in operator.drop_frozen(gradients)
    )
    return functools.reduce(torch.add, terms)


def scale_directions(operator: SupportsClip, directions: Factors, norms: Tensor, scales: Tensor | int = 1) -> Factors:
    """``directions``, the pullback of components with these ``norms``, times Polyak's step size and ``scales``.

    That is less than the gradient's projection on them, and 0 far under the cap.
    """
    step_sizes = compute_polyak_step_sizes(operator.drop_frozen(directions), norms).mul_(scales)
    return tuple((x * broadcast_per_layer(step_sizes, x)).nan_to_num_(0, 0, 0) for x in directions)

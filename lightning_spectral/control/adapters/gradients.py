"""The ``penalty`` mode and ``project_gradients`` for adapted layers."""

import torch
from torch import Tensor

from lightning_spectral.control.adapters.subspace import AdapterSubspace
from lightning_spectral.control.gradient_projection.linearization import scale_directions
from lightning_spectral.control.gradient_projection.subspace import compute_components
from lightning_spectral.functional.linalg.small_grams import compute_gram, compute_top_projector
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import Bases
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.adapted.products import AdaptedProducts
from lightning_spectral.operators.base import Factors, Vjp, broadcast_per_layer, compute_vjp


def estimate_squared_norms(operator: Adapted, factors: Factors, bases: Bases) -> Vjp[Factors]:
    """Each layer's largest squared singular value in its tracked subspace. Moments would mostly measure the base."""
    subspace = AdapterSubspace(AdaptedProducts(operator, factors), factors, bases, decompose=False)
    subspace.advance()
    images, pullback = compute_vjp(subspace.compute_images, factors)
    directions = compute_top_projector(compute_gram(images)).to(images.dtype) @ images
    values = (directions * images.conj()).real.sum((-2, -1), dtype=torch.float64)
    squared_norms = values.flatten(1).amax(1)

    def pull_back(grad_output: Tensor) -> Factors:
        is_max = values == squared_norms[:, None, None]
        weights = is_max * (2 * grad_output / is_max.flatten(1).sum(1))[:, None, None]
        return pullback(directions * weights[..., None, None].to(factors[0].dtype))

    return Vjp(squared_norms, pull_back)


def compute_outward_components(
    operator: Adapted, factors: Factors, gradients: Factors, caps: Tensor, bases: Bases
) -> Factors:
    """What to subtract from ``gradients``, so that they do not raise the tracked singular values near the cap."""
    subspace = AdapterSubspace(AdaptedProducts(operator, factors), factors, bases, decompose=False)
    subspace.use_tracked_vectors()
    images, tangents = torch.autograd.functional.jvp(subspace.compute_images, factors, gradients)
    targets = broadcast_per_layer(operator.get_clip_settings(factors).threshold * caps, images)
    components = compute_components(images / targets, tangents)
    directions = compute_vjp(subspace.compute_images, factors).pullback(components)
    return scale_directions(operator, directions, compute_row_norms(components.flatten(1)))

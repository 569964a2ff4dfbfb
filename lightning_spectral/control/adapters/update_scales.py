"""``max_update`` for adapted layers."""

import math

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import devices
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.adapted.products import AdaptedProducts
from lightning_spectral.operators.base import Factors, broadcast_per_layer

_ROUND_COUNT = 3
"""The layer is not linear in its factors, so the scaled step is measured again."""


def compute_adapter_scales(operator: Adapted, weights: Factors, changes: Factors, limits: Tensor) -> Tensor:
    """As ``compute_scales``."""
    products, scales = AdaptedProducts(operator, weights), torch.ones_like(limits)
    by_factor = dict(zip(map(id, operator.drop_frozen(weights)), changes, strict=True))
    for _ in range(_ROUND_COUNT):
        stepped = tuple(
            x.addcmul(by_factor[id(x)], broadcast_per_layer(scales, x)) if id(x) in by_factor else x for x in weights
        )
        norms = products.estimate_change_norms(weights, stepped).amax(1).to(limits.dtype)
        is_over = (norms > limits) & (norms < math.inf)
        if not (devices.is_launch_bound(limits.device) or is_over.any()):
            break
        scales = scales * (limits / norms).where(is_over, 1)
    return scales

"""Scaling whole layers, which is the last step of every proof."""

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.functional.linalg.moments import get_exponents
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.base import Factors

_SCALING_MARGINS = (1e-4, 4e-3, 1e-2, 3e-2, 0.1, 0.5)
"""How far under the cap each attempt aims. Later ones leave room for rounding to half precision."""


def scale_under_caps_(bucket: Bucket, factors: Factors, caps: Tensor, bounds: Tensor, state: BucketState) -> Tensor:
    """Scale each layer whose bound exceeds its cap until its rounded weights are proven. Returns the new bounds."""
    for margin in _SCALING_MARGINS:
        if not (is_over := bounds > caps).any():
            break
        scale_layers_(bucket, factors, torch.where(is_over, (1 - margin) * caps / bounds, 1), state)
        bounds = round_and_bound_(bucket, factors, caps)
    if (bounds > caps).any():
        raise OverflowError(
            f"cannot be brought under the cap in {bucket.dtype}. Increase `max_norm`, or store the weight in float32"
        )
    return bounds


def scale_layers_(bucket: Bucket, factors: Factors, scales: Tensor, state: BucketState) -> None:
    bucket.operator.scale_(factors, scales)
    if state.moments is not None:
        state.moments.mul_(scales[:, None, None] ** get_exponents(state.moments.shape[-1], scales.device))


def round_and_bound_(bucket: Bucket, factors: Factors, caps: Tensor) -> Tensor:
    for factor in factors:
        if factor.dtype != bucket.dtype:
            factor.copy_(factor.to(bucket.dtype))
    return bucket.operator.bound(factors, caps)

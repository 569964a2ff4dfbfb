"""Scaling one bucket's heads under a limit: by an estimate after each step, or with a proof."""

import torch
from torch import Tensor

from lightning_spectral.distributed.communicator import Communicator
from lightning_spectral.layers.attention.bucket import AttentionBucket
from lightning_spectral.layers.bucket import disable_grad_inference_and_autocast
from lightning_spectral.nn.patterns import format_list

_MARGIN = 2**-9
"""Heads are scaled to this fraction below the limit, so that a later proof seldom has to change them."""


def project_heads_(bucket: AttentionBucket, limit: float) -> Tensor:
    """Returns each layer's largest estimate before the scaling. It meets the capture contract of ``BucketStep``."""
    with disable_grad_inference_and_autocast(bucket.device):
        estimates = bucket.estimate_logits()
        # A head whose estimate is not finite is left for the next proof to report.
        bucket.scale_logits_((limit * (1 - _MARGIN) / estimates.nan_to_num(0, 0)).clamp_(max=1))
        return estimates.amax((1, 2))


def bound_heads(bucket: AttentionBucket, communicator: Communicator) -> Tensor:
    """Each head's bound, which holds for every rank's replica. Raises ``FloatingPointError`` if one is not finite."""
    bounds = communicator.all_reduce_max(bucket.bound_logits().nan_to_num(torch.inf, torch.inf)).cpu()
    if names := [name for name, row in zip(bucket.names, bounds, strict=True) if not row.isfinite().all()]:
        raise FloatingPointError(
            f"The weights that give the attention logits of {format_list(names)} hold NaN or infinity. Lower the "
            "learning rate or check the data, and resume from an earlier checkpoint."
        )
    return bounds


def lower_heads_(bucket: AttentionBucket, bounds: Tensor, limit: float, communicator: Communicator) -> Tensor:
    """Scale the heads whose ``bounds`` exceed ``limit``. Returns the bounds of the weights as they are stored."""
    margin = _MARGIN
    while (is_over := bounds > limit).any():
        if margin >= 1:
            raise ValueError(
                f"The attention of {format_list(bucket.names)} has the logit bound {bounds.max():.3g} after scaling "
                f"and rounding, above max_attention_logit={limit:g}. Increase it, or store the weights in float32."
            )
        with disable_grad_inference_and_autocast(bucket.device):
            bucket.scale_logits_(torch.where(is_over, limit * (1 - margin) / bounds, 1.0))
        # Rounding to half precision can undo a small factor.
        bounds, margin = bound_heads(bucket, communicator), 2 * margin
    return bounds

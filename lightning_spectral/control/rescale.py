"""The ``rescale`` mode."""

from dataclasses import replace
from typing import override

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.moment_rule import MomentRule
from lightning_spectral.control.options import CapOptions
from lightning_spectral.control.projectors import Projection, Projector, clamp_gains_
from lightning_spectral.control.rounding import round_stochastically_
from lightning_spectral.control.scaling import scale_layers_, scale_under_caps_
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.constants import get_constant
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.base import Factors, require_finite
from lightning_spectral.operators.diagonal import Diagonal

_DELTA = 1e-12


class MomentRescale(Projector):
    """``W <- W sqrt(q / (U + delta))`` where the moment estimate ``U`` exceeds the squared cap ``q``."""

    def __init__(self, caps: CapTable, options: CapOptions) -> None:
        self._caps, self._options = caps, options

    @override
    def project_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        """A layer that is under its threshold, or is not finite, is multiplied by exactly 1."""
        if isinstance(bucket.operator, Diagonal):
            return clamp_gains_(bucket, factors, self._caps.get_tensor(bucket))
        rule, operator = MomentRule.from_options(self._options), bucket.operator
        is_initial = self._caps.get_initial_mask(bucket)
        # An "initial" layer starts within the probes' noise of its threshold, and noise alone must not shrink it.
        # So exact moments confirm each excess, or replace the probes where finding an excess would synchronize.
        if any(is_initial) and devices.is_launch_bound(bucket.device):
            rule = replace(rule, probes=None)
        limits = rule.compute_thresholds(operator, factors, state, self._caps.get_tensor(bucket), is_initial).square()
        squared_norms = rule.estimate_squared_norms(operator, factors, state)
        if rule.probes and any(is_initial):
            unconfirmed = (squared_norms > limits) & limits.new_tensor(is_initial).bool()
            if unconfirmed.any():
                squared_norms = rule.replace_with_exact(operator, factors, state, unconfirmed)
        ratios = torch.addcdiv(get_constant(_DELTA, limits.device), squared_norms, limits).nan_to_num_(1, 1)
        scale_layers_(bucket, factors, torch.threshold_(ratios, 1 + _DELTA, 1).rsqrt_(), state)
        round_stochastically_(factors, bucket.dtype, state)
        return Projection(squared_norms.sqrt(), True)

    @override
    def prove_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        caps = self._caps.get_tensor(bucket)
        require_finite(bounds := bucket.operator.bound(factors, caps))
        if (bounds <= caps).all():
            return Projection(bounds, False)
        if isinstance(bucket.operator, Diagonal):
            return clamp_gains_(bucket, factors, caps, bounds)
        return Projection(scale_under_caps_(bucket, factors, caps, bounds, state), True)

    @override
    def lower_(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        if isinstance(bucket.operator, Diagonal):
            return clamp_gains_(bucket, factors, self._caps.get_tensor(bucket), bounds).norms
        return scale_under_caps_(bucket, factors, self._caps.get_tensor(bucket), bounds, BucketState(bucket.names))

"""The two penalties on stacked layers, and their gradients."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lightning_spectral.control.adapters.gradients import estimate_squared_norms
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.moment_rule import MomentRule
from lightning_spectral.control.options import CapOptions, KyFanOptions
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.constants import get_constant
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Factors, Pullback

Scalars = dict[str, Tensor]
"""One value for each layer under each tag."""


class PenaltyResult(NamedTuple):
    """A layer that is not finite has ``scalars`` that are not finite, and a zero gradient."""

    scalars: Scalars
    gradients: Factors | LowRankProduct


class Penalty(Protocol):
    def compute_gradients(self, bucket: Bucket, factors: Factors, state: BucketState) -> PenaltyResult:
        """After its first call for ``state``, it can be captured in a CUDA graph."""

    def compute_logged_scalars(self, bucket: Bucket, factors: Factors, scalars: Scalars) -> Scalars:
        """What to log for the ``scalars`` that ``compute_gradients`` gave for ``factors``. It may read the device."""


class MomentPenalty:
    """``alpha * max(0, U - q)^2`` for the moment estimate ``U`` and the squared cap ``q``."""

    def __init__(self, caps: CapTable, options: CapOptions) -> None:
        self._caps, self._options = caps, options

    def compute_gradients(self, bucket: Bucket, factors: Factors, state: BucketState) -> PenaltyResult:
        rule, alpha, operator = MomentRule.from_options(self._options), self._options.alpha, bucket.operator
        caps, is_initial = self._caps.get_tensor(bucket), self._caps.get_initial_mask(bucket)
        pullback: Pullback
        if isinstance(operator, Adapted):
            thresholds, (squared_norms, pullback) = caps, estimate_squared_norms(operator, factors, state.ky_fan_bases)
        else:
            thresholds = rule.compute_thresholds(operator, factors, state, caps, is_initial)
            squared_norms, pullback = rule.estimate_with_pullback(operator, factors, state)
        excess = torch.addcmul(squared_norms, thresholds, thresholds, value=-1).clamp_min_(0)
        weighted = alpha * excess
        scalars = {"estimate": squared_norms.sqrt(), "penalty": weighted * excess}
        if not devices.is_launch_bound(bucket.device) and not excess.any():
            return PenaltyResult(scalars, tuple(factor.new_zeros(()).expand_as(factor) for factor in factors))
        return PenaltyResult(scalars, _pull_back(squared_norms, weighted + weighted, pullback, factors[0].dtype))

    def compute_logged_scalars(self, bucket: Bucket, factors: Factors, scalars: Scalars) -> Scalars:
        return scalars


class KyFanPenalty:
    """``alpha * sum_k weights[k] * (U_k / targets[k])^2`` for the Ky Fan values ``U_k``."""

    def __init__(self, options: KyFanOptions) -> None:
        self._options = options

    def compute_gradients(self, bucket: Bucket, factors: Factors, state: BucketState) -> PenaltyResult:
        options, rank = self._options, bucket.operator.get_max_rank(factors)
        tracker = SubspaceTracker(state.ky_fan_bases, state.create_generator)
        values, pullback, is_proven = bucket.operator.compute_ky_fan_values(
            factors, options.ks, options.certificate, tracker
        )
        strengths = tuple(options.weights.get(k, 1.0) / options.targets.get(k, min(k, rank)) ** 2 for k in options.ks)
        weighted = (values * get_constant(strengths, values.device)).mul_(options.alpha)
        scalars = self._tag_values(values, is_proven) | {"penalty": (weighted * values).sum(-1)}
        return PenaltyResult(scalars, _pull_back(values, weighted + weighted, pullback, factors[0].dtype))

    def compute_logged_scalars(self, bucket: Bucket, factors: Factors, scalars: Scalars) -> Scalars:
        """Certificates in place of their estimates, where the operator has them."""
        ks = self._options.ks
        if f"estimate_{ks[0]}" not in scalars:
            return scalars
        values = bucket.operator.prove_ky_fan_values(factors, ks, self._options.certificate)
        return scalars if values is None else self._tag_values(values, True) | {"penalty": scalars["penalty"]}

    def _tag_values(self, values: Tensor, is_proven: bool) -> Scalars:
        tags = [f"{'certificate' if is_proven else 'estimate'}_{k}" for k in self._options.ks]
        return dict(zip(tags, values.unbind(-1), strict=True))


def _pull_back(values: Tensor, grad_output: Tensor, pullback: Pullback, dtype: torch.dtype) -> Factors | LowRankProduct:
    """The gradient of ``sum(grad_output * values)``. It saturates in ``dtype``, and is zero for non-finite values."""
    gradients = pullback(grad_output.minimum(get_constant(torch.finfo(dtype).max, values.device) / values))

    def remove_non_finite_(gradient: Tensor) -> Tensor:
        return gradient.contiguous().nan_to_num_(0)

    if isinstance(gradients, LowRankProduct):
        return LowRankProduct(remove_non_finite_(gradients.left), remove_non_finite_(gradients.right))
    return tuple(map(remove_non_finite_, gradients))

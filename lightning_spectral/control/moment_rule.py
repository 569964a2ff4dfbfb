"""Estimating each layer's squared norm from its first moments, at every step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.options import CapOptions
from lightning_spectral.functional.linalg.constants import get_constant
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.functional.linalg.moments import MomentSolution, solve_moment_problem
from lightning_spectral.operators.base import Factors, Pullback, SupportsMoments


@dataclass(frozen=True)
class MomentRule:
    """Computes ``U_K`` with ``K = order``. No ``probes`` means exact moments, which need no averaging."""

    order: int
    probes: int | None
    ema: float

    @classmethod
    def from_options(cls, options: CapOptions) -> MomentRule:
        return cls(options.order, options.probes if options.moments == "hutchinson" else None, options.ema)

    def estimate_squared_norms(self, operator: SupportsMoments, factors: Factors, state: BucketState) -> Tensor:
        """``U_K`` of each layer, from the averaged moments. It is not finite for a layer that is not."""
        if self.probes is None:
            moments = operator.compute_moments(factors, self.order)
        else:
            moments = operator.estimate_moments(factors, self.order, self.probes, state.get_rng(factors[0].device))
            moments = self._update_average(moments, state)
        return _get_max_over_blocks(self._solve(operator, factors, moments).bound)

    def estimate_with_pullback(
        self, operator: SupportsMoments, factors: Factors, state: BucketState
    ) -> tuple[Tensor, Pullback]:
        """``estimate_squared_norms``, whose gradient goes through this step's moments."""
        pullback: Pullback
        if self.probes is None:
            moments, pullback = operator.compute_moments_with_pullback(factors, self.order)
        else:
            rng = state.get_rng(factors[0].device)
            moments, pullback = operator.estimate_moments_with_pullback(factors, self.order, self.probes, rng)
            moments = self._update_average(moments, state)
        bounds, compute_gradient = self._solve(operator, factors, moments)
        squared_norms = _get_max_over_blocks(bounds)

        def pull_back_through_max(grad_output: Tensor) -> Factors | LowRankProduct:
            weights = grad_output[:, None]
            if bounds.shape[1] > 1:
                is_max = bounds == squared_norms[:, None]
                weights = is_max * (weights / is_max.sum(1, keepdim=True))
            return pullback(compute_gradient() * weights[..., None])

        return squared_norms, pull_back_through_max

    def replace_with_exact(
        self, operator: SupportsMoments, factors: Factors, state: BucketState, mask: Tensor
    ) -> Tensor:
        """``U_K`` after the averages of the layers in ``mask`` have restarted from their exact moments."""
        assert state.moments is not None
        state.moments[mask] = operator.compute_moments(tuple(factor[mask] for factor in factors), self.order)
        return _get_max_over_blocks(self._solve(operator, factors, state.moments).bound)

    def compute_thresholds(
        self, operator: SupportsMoments, factors: Factors, state: BucketState, caps: Tensor, is_initial: list[bool]
    ) -> Tensor:
        """What ``sqrt(U_K)`` is held under. It lies above the norm, so an ``"initial"`` cap grows by that ratio."""
        if not any(is_initial):
            return caps
        known = [
            looseness if flag else {self.order: 1.0}
            for looseness, flag in zip(state.looseness, is_initial, strict=True)
        ]
        if any(self.order not in looseness for looseness in known):
            moments = operator.compute_moments(factors, self.order)
            if self.probes:
                _restart_average(moments, state)
            ratios = operator.bound_squared_norm(moments, factors).sqrt() / operator.bound(factors)
            for looseness, ratio in zip(known, ratios.nan_to_num(1, 1).tolist(), strict=True):
                looseness.setdefault(self.order, ratio)
        return caps * get_constant(tuple(looseness[self.order] for looseness in known), caps.device)

    def _solve(self, operator: SupportsMoments, factors: Factors, moments: Tensor) -> MomentSolution:
        return solve_moment_problem(moments, operator.count_eigenvalues(factors, self.order))

    def _update_average(self, moments: Tensor, state: BucketState) -> Tensor:
        if state.moments is None or state.moments.shape != moments.shape:
            return _restart_average(moments, state)
        # The average must not stay NaN once the weights are finite again.
        return state.moments.nan_to_num_(0, 0, 0).lerp_(moments, 1 - self.ema)


def _restart_average(moments: Tensor, state: BucketState) -> Tensor:
    with torch.inference_mode(False):
        state.moments = moments.clone()
    return state.moments


def _get_max_over_blocks(bounds: Tensor) -> Tensor:
    return bounds[:, 0] if bounds.shape[1] == 1 else bounds.amax(1)

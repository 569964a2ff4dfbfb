"""A product with a vector of gains, entry by entry, as in a normalization layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.constants import get_prefix_masks
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.functional.linalg.hutchinson import ProbeProducts, multiply_probes
from lightning_spectral.functional.linalg.moments import EPS, get_exponents
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from lightning_spectral.operators.base import (
    Excess,
    Factors,
    KyFanValues,
    MatrixIndices,
    MatrixLayout,
    Operator,
    Spectrum,
    compute_vjp,
)

_CLAMP_MARGIN = 1e-6
"""A clamped gain is this fraction under its cap, which covers the rounding of a forward pass in float32."""


@dataclass(frozen=True)
class Diagonal(Operator):
    """The gains ``offset + weight``, whose absolute values are the singular values.

    Args:
        offset: 1 for a layer that multiplies by ``1 + weight``.
        eps: If it is given, the gains are divided by ``sqrt(running_var + eps)``, for the layer's buffer of that name.
        ndim: The number of axes of the weight.
    """

    offset: float = 0.0
    eps: float | None = None
    ndim: int = 1

    kind = "diagonal"

    @property
    @override
    def key(self) -> str:
        return f"Diagonal({self.offset:g}, {self.eps})"

    @override
    def get_factor_ndims(self) -> tuple[int, ...]:
        """The running variance is a second factor that is not among the layer's parameters, and is never written."""
        return (self.ndim,)

    @override
    def drop_frozen(self, factors: Factors) -> Factors:
        return factors[:1]

    def compute_gains(self, factors: Factors) -> Tensor:
        """``(layers, entries)`` in float64."""
        gains = factors[0].double() + self.offset
        return (gains if self.eps is None else gains / self._compute_deviations(factors)).flatten(1)

    def clamp_(self, factors: Factors, caps: Tensor, dtype: torch.dtype) -> None:
        """The exact projection under ``caps``. The limits are rounded inwards, so the result holds in ``dtype``."""
        limits = caps.view(-1, *[1] * self.ndim) * (1 - _CLAMP_MARGIN)
        if self.eps is not None:
            limits = limits * self._compute_deviations(factors)
        upper = _round_down(limits - self.offset, dtype).to(factors[0].dtype)
        lower = _round_down(limits + self.offset, dtype).to(factors[0].dtype) if self.offset else upper
        # Unlike a clamp, this leaves the weight as it is where the variance is NaN, and keeps an infinite weight.
        factors[0].copy_(factors[0].fmin(upper).fmax(-lower).where(factors[0].isfinite(), factors[0]))

    @override
    def bound(self, factors: Factors, cap: Tensor | None = None) -> Tensor:
        norms = self.compute_gains(factors).abs().amax(1)
        # Each gain takes at most four correctly rounded operations, and a plain weight none.
        return norms if self.eps is None and not self.offset else norms * (1 + 8 * EPS)

    @override
    def compute_spectrum(self, factors: Factors, min_count: int) -> Spectrum:
        values = self.compute_gains(factors).abs().sort(descending=True).values
        return Spectrum(values[:, 0], values, values.square().sum(1), bound=self.bound(factors))

    @override
    def count_eigenvalues(self, factors: Factors, order: int) -> int:
        return math.prod(factors[0].shape[1:])

    @override
    def compute_moments(self, factors: Factors, order: int) -> Tensor:
        gains = self.compute_gains(factors)
        return (gains[:, None, :, None] ** get_exponents(order, gains.device)).sum(2)

    @override
    def multiply_probes(self, factors: Factors, order: int, probes: int, rng: CounterRng) -> ProbeProducts:
        """Every Rademacher probe gives the exact moments, so one is enough."""
        gains = self.compute_gains(factors).to(factors[0].dtype).unsqueeze(1)
        return multiply_probes(gains.mul, gains.mul, torch.ones_like(gains), order)

    @override
    def compute_ky_fan_values(
        self, factors: Factors, ks: Sequence[int], method: str, tracker: SubspaceTracker
    ) -> KyFanValues:
        def compute_sums(*leaves: Tensor) -> Tensor:
            values = self.compute_gains(leaves).abs().sort(descending=True, stable=True).values
            return values @ get_prefix_masks(values.shape[1], tuple(ks), values.device)

        return KyFanValues(*compute_vjp(compute_sums, factors))

    @override
    def get_layout(self, factors: Factors) -> MatrixLayout:
        return MatrixLayout(1, self.count_eigenvalues(factors, 1), 1, 1)

    @override
    def can_materialize(self, factors: Factors) -> bool:
        """``clamp_`` replaces the clip of matrices, and the three methods below with it."""
        return False

    @override
    def compute_matrices(self, factors: Factors, indices: MatrixIndices) -> Tensor:
        raise NotImplementedError

    @override
    def compute_equivalent_taps(self, *factors: Tensor) -> Tensor:
        raise NotImplementedError

    @override
    def subtract_excess_(self, factors: Factors, excess: Sequence[Excess]) -> None:
        raise NotImplementedError

    def _compute_deviations(self, factors: Factors) -> Tensor:
        return (factors[1].double() + (self.eps or 0)).sqrt()


def _round_down(values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to(dtype)
    return torch.where(rounded > values, rounded.nextafter(torch.full_like(rounded, -math.inf)), rounded)

"""A matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.matrix import (
    bound_matrix_norm,
    compute_singular_values,
    estimate_matrix_norm,
)
from lightning_spectral.functional.linalg.constants import get_prefix_masks
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.functional.linalg.hutchinson import ProbeProducts, multiply_probes
from lightning_spectral.functional.linalg.low_rank import LowRankProduct, matmul_row_blocked
from lightning_spectral.functional.linalg.moments import EPS, compute_power_sums, compute_power_sums_with_pullback
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import SubspaceTracker, to_wide
from lightning_spectral.operators.base import (
    Excess,
    Factors,
    KyFanValues,
    MatrixIndices,
    MatrixLayout,
    Operator,
    Spectrum,
    Vjp,
)


@dataclass(frozen=True)
class Dense(Operator):
    """A product with a weight matrix or with its transpose, which has the same singular values."""

    kind = "dense"

    @property
    @override
    def key(self) -> str:
        return "Dense()"

    @override
    def get_factor_ndims(self) -> tuple[int, ...]:
        return (2,)

    @override
    def bound(self, factors: Factors, cap: Tensor | None = None) -> Tensor:
        return bound_matrix_norm(factors[0], cap)

    @override
    def compute_spectrum(self, factors: Factors, min_count: int) -> Spectrum:
        values = compute_singular_values(factors[0])
        # In float64, the Gram matrix and its eigenvalues have a relative error of at most about EPS per entry.
        margin = 1 + 8 * (factors[0][0].numel() + 16) * EPS
        return Spectrum(values[:, 0], values, values.square().sum(-1), bound=values[:, 0] * margin)

    @override
    def estimate_norms(self, factors: Factors) -> Tensor:
        return estimate_matrix_norm(factors[0])

    @override
    def count_eigenvalues(self, factors: Factors, order: int) -> int:
        return min(factors[0].shape[1:])

    @override
    def compute_moments(self, factors: Factors, order: int) -> Tensor:
        return compute_power_sums(factors[0], order).unsqueeze(1)

    @override
    def compute_moments_with_pullback(self, factors: Factors, order: int) -> Vjp[Factors]:
        moments, pull_back = compute_power_sums_with_pullback(factors[0], order)
        return Vjp(moments.unsqueeze(1), lambda grad_output: (pull_back(grad_output[:, 0]),))

    @override
    def multiply_probes(self, factors: Factors, order: int, probes: int, rng: CounterRng) -> ProbeProducts:
        wide = to_wide(factors[0])
        signs = rng.draw_signs((len(wide), probes, wide.shape[1]), wide.dtype)
        return multiply_probes(
            lambda x: matmul_row_blocked(x, wide), lambda y: matmul_row_blocked(y, wide.mH), signs, order
        )

    @override
    def estimate_moments_with_pullback(
        self, factors: Factors, order: int, probes: int, rng: CounterRng
    ) -> Vjp[Factors | LowRankProduct]:
        products = self.multiply_probes(factors, order, probes, rng)

        def pull_back(grad_output: Tensor) -> LowRankProduct:
            pairs = zip(products.inputs, products.compute_grad_outputs(grad_output), strict=True)
            lefts, rights = zip(*(pair[::-1] if power % 2 else pair for power, pair in enumerate(pairs)), strict=True)
            return _create_product(torch.cat(lefts, 1), torch.cat(rights, 1), factors[0])

        return Vjp(products.moments.unsqueeze(1), pull_back)

    @override
    def compute_ky_fan_values(
        self, factors: Factors, ks: Sequence[int], method: str, tracker: SubspaceTracker
    ) -> KyFanValues:
        basis, image = tracker.project(factors[0], max(ks), 0)
        norms = compute_row_norms(image)
        values, indices = norms.sort(descending=True)
        masks = get_prefix_masks(values.shape[1], tuple(ks), values.device)

        def pull_back(grad_output: Tensor) -> LowRankProduct:
            weights = torch.empty_like(norms).scatter_(1, indices, grad_output @ masks.T).div_(norms)
            right = image * weights.unsqueeze(-1).to(image.dtype.to_real())
            return _create_product(basis.to(factors[0].dtype), right.to(factors[0].dtype), factors[0])

        return KyFanValues(values @ masks, pull_back)

    @override
    def get_layout(self, factors: Factors) -> MatrixLayout:
        return MatrixLayout(1, 1, factors[0].shape[1], factors[0].shape[2])

    @override
    def compute_matrices(self, factors: Factors, indices: MatrixIndices) -> Tensor:
        return factors[0][:, None, None]

    @override
    def compute_equivalent_taps(self, *factors: Tensor) -> Tensor:
        return factors[0][:, None, :, :, None]

    @override
    def subtract_excess_(self, factors: Factors, excess: Sequence[Excess]) -> None:
        ((_, left, right),) = excess
        LowRankProduct(left[:, 0, 0], right[:, 0, 0]).add_to(factors[0], -1)


def _create_product(left: Tensor, right: Tensor, matrices: Tensor) -> LowRankProduct:
    """The gradient of ``matrices``, from the factors of that of ``to_wide(matrices)``."""
    product = LowRankProduct(left, right)
    return product if to_wide(matrices) is matrices else product.transposed()

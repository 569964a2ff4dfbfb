"""A sum of Kronecker products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

from torch import Tensor

from lightning_spectral.functional.kronecker.factors import get_dense_shape
from lightning_spectral.functional.kronecker.ky_fan import (
    METHODS,
    can_decompose_factors,
    compute_ky_fan_step_values,
    ky_fan_certificate,
)
from lightning_spectral.functional.kronecker.sums import (
    apply_kronecker,
    compute_kronecker_moments,
    estimate_kronecker_singular_values,
    materialize_kronecker,
)
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.functional.linalg.hutchinson import ProbeProducts, multiply_probes
from lightning_spectral.functional.linalg.moments import EPS
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from lightning_spectral.operators.base import (
    ClipSettings,
    Excess,
    Factors,
    KyFanValues,
    MatrixIndices,
    MatrixLayout,
    Operator,
    Spectrum,
    apply_polyak_step_,
    compute_vjp,
)
from lightning_spectral.operators.dense import Dense

MAX_MATERIALIZED_ENTRIES = 4096 * 4096
"""A larger matrix is never materialized: its bound is the Ky Fan certificate, and its singular values are estimates."""


@dataclass(frozen=True)
class KroneckerSum(Operator):
    """``W = sum_l A[l] (x) B[l]``, from the factors ``A`` and ``B``.

    Args:
        frozen: The index of a factor that must not change, if there is one.
    """

    frozen: int | None = None

    kind = "kronecker"

    @property
    @override
    def key(self) -> str:
        return f"KroneckerSum(frozen={self.frozen})"

    @override
    def get_factor_ndims(self) -> tuple[int, ...]:
        return (3, 3)

    @override
    def can_materialize(self, factors: Factors) -> bool:
        rows, columns = get_dense_shape(*factors)
        return rows * columns <= MAX_MATERIALIZED_ENTRIES

    @override
    def get_weight_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        (_, p, q), (_, r, s) = shapes
        return p * r, q * s

    @override
    def bound(self, factors: Factors, cap: Tensor | None = None) -> Tensor:
        A, B = map(upcast, factors)
        if not self.can_materialize(factors):
            return ky_fan_certificate(A, B, (1,))[:, 0]
        error = _bound_materialization_error(A, B)
        return Dense().bound((materialize_kronecker(A, B),), None if cap is None else cap - 2 * error) + error

    @override
    def compute_spectrum(self, factors: Factors, min_count: int) -> Spectrum:
        A, B = factors
        if self.can_materialize(factors):
            dense = Dense().compute_spectrum((materialize_kronecker(upcast(A), upcast(B)),), min_count)
            assert dense.bound is not None
            return replace(dense, bound=_bound_materialization_error(A, B) + dense.bound)
        values = estimate_kronecker_singular_values(A, B, min_count).double()
        return Spectrum(values[:, 0], values, compute_kronecker_moments(A, B, 1)[:, 0], exact=False)

    @override
    def count_eigenvalues(self, factors: Factors, order: int) -> int:
        return min(get_dense_shape(*factors))

    @override
    def compute_moments(self, factors: Factors, order: int) -> Tensor:
        A, B = factors
        return compute_kronecker_moments(A, B, order).unsqueeze(1)

    @override
    def multiply_probes(self, factors: Factors, order: int, probes: int, rng: CounterRng) -> ProbeProducts:
        rows, columns = get_dense_shape(*factors)
        A, B = factors if columns <= rows else (factor.mT for factor in factors)
        signs = rng.draw_signs((len(A), probes, min(rows, columns)), A.dtype)
        return multiply_probes(
            lambda x: apply_kronecker(A, B, x), lambda y: apply_kronecker(A.mH, B.mH, y), signs, order
        )

    @override
    def compute_ky_fan_values(
        self, factors: Factors, ks: Sequence[int], method: str, tracker: SubspaceTracker
    ) -> KyFanValues:
        is_proven = can_decompose_factors(*factors) and not devices.is_launch_bound(factors[0].device)
        values, pullback = compute_vjp(
            lambda A, B: compute_ky_fan_step_values(A, B, ks, method, None if is_proven else tracker), factors
        )
        return KyFanValues(values, pullback, is_proven)

    @override
    def prove_ky_fan_values(self, factors: Factors, ks: Sequence[int], method: str) -> Tensor | None:
        A, B = factors
        return compute_ky_fan_step_values(A, B, ks, method) if can_decompose_factors(A, B) else None

    @override
    def compute_ky_fan_bounds(self, factors: Factors, ks: Sequence[int]) -> dict[str, Tensor]:
        A, B = map(upcast, factors)
        return {method: ky_fan_certificate(A, B, ks, method) for method in METHODS}

    @override
    def get_layout(self, factors: Factors) -> MatrixLayout:
        return MatrixLayout(1, 1, *get_dense_shape(*factors))

    @override
    def compute_matrices(self, factors: Factors, indices: MatrixIndices) -> Tensor:
        return materialize_kronecker(*factors)[:, None, None]

    @override
    def compute_equivalent_taps(self, *factors: Tensor) -> Tensor:
        return materialize_kronecker(*factors)[:, None, :, :, None]

    @override
    def subtract_excess_(self, factors: Factors, excess: Sequence[Excess]) -> None:
        ((_, left, right),) = excess
        gradients = compute_vjp(materialize_kronecker, factors).pullback((left.mH @ right)[:, 0, 0])
        apply_polyak_step_(self.drop_frozen(factors), self.drop_frozen(gradients), excess)

    @override
    def get_clip_settings(self, factors: Factors) -> ClipSettings:
        # With factors of very unequal size a step can overshoot many times over, so each one is checked.
        return ClipSettings(tolerance=1.005, is_exact=False, max_unchecked_excess=0.01)

    @override
    def with_trained_factors(self, trained: Sequence[bool]) -> Operator:
        return KroneckerSum(trained.index(False) if any(trained) and not all(trained) else None)

    @override
    def scale_(self, factors: Factors, scales: Tensor) -> None:
        super().scale_(self.drop_frozen(factors), scales)

    @override
    def compute_lipschitz_constants(self, factors: Factors) -> Sequence[Tensor | float]:
        # The square root of the sum of the other factors' squared spectral norms, each bounded by its second moment.
        return [compute_row_norms((other.mH @ other).flatten(2)).sum(-1).sqrt() for other in map(upcast, factors[::-1])]

    @override
    def drop_frozen(self, factors: Factors) -> Factors:
        return tuple(factor for index, factor in enumerate(factors) if index != self.frozen)


def _bound_materialization_error(A: Tensor, B: Tensor) -> Tensor:
    norm_sums = (compute_row_norms(A.flatten(2)) * compute_row_norms(B.flatten(2))).sum(-1)
    return 4 * (A.shape[1] + 2) * EPS * norm_sums

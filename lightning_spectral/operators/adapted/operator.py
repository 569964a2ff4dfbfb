"""The operator of an adapted layer. Its factors are the adapters' alone, so nothing can write to the base."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, override

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.functional.linalg.moments import EPS
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from lightning_spectral.operators.adapted import update_spectrum
from lightning_spectral.operators.adapted.terms import MAGNITUDE, Term, Update
from lightning_spectral.operators.base import (
    ClipSettings,
    Factors,
    KyFanValues,
    MatrixLayout,
    Operator,
    Spectrum,
    broadcast_per_layer,
)

_MATRIX_SETTINGS = ClipSettings(threshold=0.99, tolerance=1.005, is_exact=False)
"""The threshold is nearer the cap than a dense layer's, because the margin between them is unusable by the adapter."""


@dataclass(frozen=True)
class Adapted(Operator):
    """``W + sum of the terms``. DoRA then gives the weights of each output the norm in its magnitude vector.

    Args:
        inner: What the layer does with that weight.
        shape: That of ``W``, with its outputs first.
        is_transposed: Whether ``W`` is stored with its inputs first.
        terms: The adapters that the layer applies. With none, the only factor is ``W``, and it is frozen.
        factor_ndims: The number of axes of each factor, in the order of ``terms``.
        frozen: The indices of the factors that must not change.
        is_disabled: Whether the layer applies ``W`` alone for now.
        bases: For each stacked layer, a function that returns ``(W,)``.
    """

    inner: Operator
    shape: tuple[int, ...]
    is_transposed: bool
    terms: tuple[Term, ...]
    factor_ndims: tuple[int, ...]
    frozen: frozenset[int] = frozenset()
    is_disabled: bool = False
    bases: tuple[Callable[[], tuple[Tensor, ...]], ...] = field(default=(), compare=False, repr=False)

    kind = "adapted"

    @property
    @override
    def key(self) -> str:
        terms = [tuple(term) for term in self.terms]
        return f"Adapted({self.inner.key}, {self.shape}, {self.is_transposed}, {terms}, {self.is_disabled})"

    @functools.cached_property
    def factor_keys(self) -> list[tuple[int, str]]:
        """For each factor, the index of its term and its name."""
        return [(index, name) for index, term in enumerate(self.terms) for name in term.names]

    @functools.cached_property
    def scaled_factors(self) -> dict[int, int]:
        """The factor that ``scale_`` multiplies, by the index of each term that is trained."""
        trained = [(term, index) for index, (term, _) in enumerate(self.factor_keys) if index not in self.frozen]
        return dict(reversed(trained))

    @property
    def has_magnitudes(self) -> bool:
        return (0, MAGNITUDE) in self.factor_keys

    @property
    def is_low_rank(self) -> bool:
        """Whether every term is plain LoRA."""
        return all(name in ("A", "B") for _, name in self.factor_keys)

    def get_updates(self, factors: Factors) -> list[Update]:
        remaining = iter(factors)
        return [Update(term.scaling, {name: next(remaining) for name in term.names}) for term in self.terms]

    def get_bases(self, device: torch.device) -> list[Tensor]:
        """A view of each layer's ``W``, with its outputs first. Do not write to it."""
        bases = [base.detach().to(device) for base in self.get_constant_weights()]
        return [base.mT for base in bases] if self.is_transposed else bases

    def select_layer(self, index: int) -> Adapted:
        return replace(self, bases=self.bases[index : index + 1])

    def with_base(self, base: Tensor) -> Adapted:
        """The operator of one layer whose ``W`` is ``base``."""
        return replace(self, bases=(lambda: (base,),))

    def materialize(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """The weights ``(layers, *shape)`` in float64, and a bound on the operator norm of their rounding error."""
        weights = upcast(torch.stack(self.get_bases(factors[0].device)))
        if self.is_disabled or not self.terms:
            return weights, weights.new_zeros(len(weights))
        updates, base_norms = self.get_updates(tuple(map(upcast, factors))), compute_row_norms(weights.flatten(1))
        errors = self._bound_rounding_errors(updates, base_norms)
        for update in updates:
            weights += update.materialize(self.shape)
        if self.has_magnitudes:
            gains = updates[0].factors[MAGNITUDE].flatten(1) / compute_row_norms(weights.flatten(2))
            weights *= gains.view(*gains.shape, *[1] * (weights.ndim - 2))
            # Normalizing a row at most doubles its relative error.
            errors = 4 * errors * gains.abs().amax(1)
        # A convolution's norm is at most that of its kernel times the number of times that one input is read.
        reads = self.inner.count_materialized_entries([self.shape]) // math.prod(self.shape[:2])
        return weights, errors * reads * getattr(self.inner, "copies", 1)

    def bound_frozen_part(self, factors: Factors, cap: Tensor | None = None) -> Tensor:
        """``bound`` with the trained adapters left out: the base, and any frozen adapter."""
        if self.has_magnitudes and self.scaled_factors:
            return replace(self, is_disabled=True).bound(factors, cap)
        zeroed = self.scaled_factors.values()
        return self.bound(tuple(torch.zeros_like(x) if i in zeroed else x for i, x in enumerate(factors)), cap)

    @override
    def get_constant_weights(self) -> list[Tensor]:
        return [get_base()[0] for get_base in self.bases]

    @override
    def stack_operators(self, operators: Sequence[Any]) -> Operator:
        return replace(self, bases=tuple(base for operator in operators for base in operator.bases))

    @override
    def with_trained_factors(self, trained: Sequence[bool]) -> Operator:
        # A disabled adapter is still saved and will be applied again, so it stays under control.
        frozen = frozenset(index for index, flag in enumerate(trained) if not flag) if any(trained) else self.frozen
        return replace(self, frozen=frozen, is_disabled=False) if self.is_disabled or frozen != self.frozen else self

    @override
    def find_dominating_operator(self, other: Operator) -> Operator | None:
        return self if self == other and self.get_constant_weights()[0] is other.get_constant_weights()[0] else None

    @override
    def get_factor_ndims(self) -> tuple[int, ...]:
        return self.factor_ndims

    @override
    def get_weight_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape

    @override
    def count_materialized_entries(self, shapes: Sequence[Sequence[int]]) -> int:
        return self.inner.count_materialized_entries([self.shape])

    @override
    def drop_frozen(self, factors: Factors) -> Factors:
        return tuple(factor for index, factor in enumerate(factors) if index not in self.frozen)

    @override
    def scale_(self, factors: Factors, scales: Tensor) -> None:
        """Multiply the trained adapters; with DoRA, the whole layer. The norm is a convex function of the scale."""
        for index in self.scaled_factors.values():
            factors[index].mul_(broadcast_per_layer(scales, factors[index]))

    @override
    def bound(self, factors: Factors, cap: Tensor | None = None) -> Tensor:
        weights, errors = self.materialize(factors)
        if len(self.shape) == 2 and factors[0].dtype == torch.float32:
            # A proof in single precision is faster. The difference is exact, and doubling covers its norm's rounding.
            rounded = weights.float()
            weights, errors = rounded, errors + 2 * compute_row_norms(weights.sub_(rounded).flatten(1))
        return self.inner.bound((weights,), None if cap is None else cap - 2 * errors) + errors

    @override
    def compute_spectrum(self, factors: Factors, min_count: int) -> Spectrum:
        weights, errors = self.materialize(factors)
        is_finite = weights.isfinite().flatten(1).all(1)
        spectrum = self.inner.compute_spectrum((weights.nan_to_num_(0, 0, 0),), min_count)
        bound = None if spectrum.bound is None else (spectrum.bound + errors).where(is_finite, math.nan)
        return replace(spectrum, norm=spectrum.norm.where(is_finite, math.nan), bound=bound)

    @override
    def count_eigenvalues(self, factors: Factors, order: int) -> int:
        return self.inner.count_eigenvalues(self._create_placeholder(), order)

    @override
    def compute_moments(self, factors: Factors, order: int) -> Tensor:
        return self.inner.compute_moments(self.materialize(factors)[:1], order)

    @override
    def get_max_rank(self, factors: Factors) -> float:
        """That of the update, which the Ky Fan penalty acts on."""
        max_rank, updates = self.inner.get_max_rank(self._create_placeholder()), self.get_updates(factors)
        if update_spectrum.is_low_rank_matrix(updates, self.shape):
            return min(max_rank, sum(update.factors["A"].shape[1] for update in updates))
        return max_rank

    @override
    def compute_ky_fan_values(
        self, factors: Factors, ks: Sequence[int], method: str, tracker: SubspaceTracker
    ) -> KyFanValues:
        return update_spectrum.estimate_ky_fan_values(self.inner, self.shape, self.get_updates, factors, ks, tracker)

    @override
    def prove_ky_fan_values(self, factors: Factors, ks: Sequence[int], method: str) -> Tensor | None:
        updates = self.get_updates(tuple(map(upcast, factors)))
        return update_spectrum.prove_ky_fan_values(updates, self.shape, ks, self._bound_rounding_errors(updates, 0))

    @override
    def get_layout(self, factors: Factors) -> MatrixLayout:
        return self.inner.get_layout(self._create_placeholder())

    @override
    def get_clip_settings(self, factors: Factors) -> ClipSettings:
        settings = self.inner.get_clip_settings(self._create_placeholder())
        return _MATRIX_SETTINGS if settings.is_exact else settings

    def _raise_not_implemented(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("A step multiplies by an adapted layer through AdaptedProducts.")

    multiply_probes = compute_matrices = compute_equivalent_taps = subtract_excess_ = _raise_not_implemented

    def _create_placeholder(self) -> Factors:
        return (torch.empty(1, *self.shape, device="meta"),)

    def _bound_rounding_errors(self, updates: Sequence[Update], base_norms: Tensor | int) -> Tensor:
        """The Frobenius norm of the float64 error in the sum. No sum of products has more terms than the count here."""
        term_count = math.prod(self.shape[1:]) + sum(x[0].numel() for u in updates for x in u.factors.values())
        norms = torch.stack([update.bound_frobenius_norm() for update in updates]).sum(0)
        return 8 * EPS * term_count * (base_norms + norms)

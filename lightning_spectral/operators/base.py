"""The interface of a layer's linear operator, in one part for each consumer.

| part | consumer |
| --- | --- |
| ``SupportsBound`` | proofs, and scaling a layer under its cap |
| ``SupportsMoments`` | the ``rescale`` and ``penalty`` modes |
| ``SupportsKyFan`` | the Ky Fan penalty |
| ``SupportsClip`` | the ``clip`` mode |
| ``Operator`` | all of these, and what layer selection, buckets and the audit add |
"""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, override

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.functional.linalg.hutchinson import ProbeProducts
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.functional.linalg.moments import moment_bound
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import SubspaceTracker

Factors = tuple[Tensor, ...]
"""The tensors that define an operator, in float32 or wider, each with a leading axis over layers of one shape."""

Pullback = Callable[[Tensor], Factors | LowRankProduct]
"""Maps ``grad_output`` to the gradient of ``Re <grad_output, values>`` with respect to the factors."""

MatrixIndices = Tensor | slice
"""Selects matrices of each layer: indices ``(layers, count)`` or ``(1, count)``, or one slice for all layers."""


class Vjp[Gradient](NamedTuple):
    """A function's detached values, and its vector-Jacobian product."""

    values: Tensor
    pullback: Callable[[Tensor], Gradient]


class KyFanValues(NamedTuple):
    """Ky Fan values ``(layers, len(ks))`` in float64: certificates if ``is_proven``, else estimates."""

    values: Tensor
    pullback: Pullback
    is_proven: bool = False


class ClipSettings(NamedTuple):
    """How an operator's matrices are clipped, in fractions of the cap. The defaults suit a dense layer.

    Attributes:
        threshold: The value that singular values are clipped to, low enough for ``bound`` to prove the cap.
        tolerance: The value that they may reach with the operator norm still within 2% of the cap.
        is_exact: Whether one ``subtract_excess_`` removes exactly the excess that it is given.
        max_unchecked_excess: The largest excess over ``threshold`` whose subtraction needs no further pass.
    """

    threshold: float = 0.98
    tolerance: float = 1.015
    is_exact: bool = True
    max_unchecked_excess: float = 0.06


class MatrixLayout(NamedTuple):
    """The shape of one layer's matrices. A convolution has one matrix for each sampled frequency and group.

    ``min_chunk_size`` is the fewest matrix indices for which one call of ``compute_matrices`` is efficient.
    """

    matrix_count: int
    groups: int
    rows: int
    columns: int
    min_chunk_size: int = 1

    @property
    def max_rank(self) -> int:
        return min(self.rows, self.columns)

    @property
    def is_tall(self) -> bool:
        return self.rows > self.columns


class Excess(NamedTuple):
    """The term ``left.mH @ right`` to subtract from the matrices at ``indices``. ``left`` has orthonormal rows."""

    indices: MatrixIndices
    left: Tensor
    right: Tensor


@dataclass(frozen=True)
class Spectrum:
    """The singular values of a stack of layers, in float64.

    Attributes:
        norm: The operator norm, ``(layers,)``.
        values: Descending singular values, ``(layers, count)``. A convolution's count grows with its input size, so
            it gives a sample of their distribution.
        energy: The sum of all squared singular values, ``(layers,)``; per output position for a convolution.
        exact: Whether ``norm`` and ``values`` are exact, rather than estimates from below.
        ordered: Whether ``values`` starts with the layer's largest values, so that partial sums are Ky Fan norms.
        bound: A proven bound on the norm, where the values give one with no further work.
    """

    norm: Tensor
    values: Tensor
    energy: Tensor
    exact: bool = True
    ordered: bool = True
    bound: Tensor | None = None


class SupportsBound(ABC):
    @abstractmethod
    def bound(self, factors: Factors, cap: Tensor | None = None) -> Tensor:
        """A proven bound on each layer's norm, in float64. With ``cap``, refinement may stop once it is under that."""

    def scale_(self, factors: Factors, scales: Tensor) -> None:
        """Multiply each layer by its entry of ``scales``."""
        roots = scales if len(factors) == 1 else scales ** (1 / len(factors))
        for factor in factors:
            factor.mul_(broadcast_per_layer(roots, factor))


class SupportsMoments(SupportsBound):
    @abstractmethod
    def count_eigenvalues(self, factors: Factors, order: int) -> int:
        """The number of eigenvalues that each block's moments sum over."""

    @abstractmethod
    def compute_moments(self, factors: Factors, order: int) -> Tensor:
        """``tr (W^H W)^k`` for ``k = 1..order`` of each independent block: ``(layers, blocks, order)``."""

    def compute_moments_with_pullback(self, factors: Factors, order: int) -> Vjp[Factors]:
        return compute_vjp(lambda *leaves: self.compute_moments(leaves, order), factors)

    @abstractmethod
    def multiply_probes(self, factors: Factors, order: int, probes: int, rng: CounterRng) -> ProbeProducts:
        """``order`` alternating products of each block with ``probes`` new Rademacher vectors."""

    def estimate_moments(self, factors: Factors, order: int, probes: int, rng: CounterRng) -> Tensor:
        """Hutchinson's unbiased estimate of ``compute_moments``."""
        return self.multiply_probes(factors, order, probes, rng).moments.view(len(factors[0]), -1, order)

    def estimate_moments_with_pullback(
        self, factors: Factors, order: int, probes: int, rng: CounterRng
    ) -> Vjp[Factors | LowRankProduct]:
        """``estimate_moments``, with a pullback that gives an unbiased estimate of the moments' gradient."""
        with track_gradients(factors) as leaves:
            products = self.multiply_probes(leaves, order, probes, rng)
        return Vjp(
            products.moments.view(len(factors[0]), -1, order),
            lambda grad: torch.autograd.grad(products.outputs, leaves, products.compute_grad_outputs(grad)),
        )

    def bound_squared_norm(self, moments: Tensor, factors: Factors) -> Tensor:
        """The largest squared norm of each layer that ``moments`` allow. It is a bound only if they are exact."""
        return moment_bound(moments, self.count_eigenvalues(factors, moments.shape[-1])).amax(-1)


class SupportsKyFan(ABC):
    @abstractmethod
    def get_max_rank(self, factors: Factors) -> float:
        """The maximum number of singular values of a layer."""

    @abstractmethod
    def compute_ky_fan_values(
        self, factors: Factors, ks: Sequence[int], method: str, tracker: SubspaceTracker
    ) -> KyFanValues:
        """The values that the penalty differentiates, cheap enough for every step."""

    def prove_ky_fan_values(self, factors: Factors, ks: Sequence[int], method: str) -> Tensor | None:
        """The certificates that ``compute_ky_fan_values`` estimates, if it has any. This may read the device."""
        return None

    def compute_ky_fan_bounds(self, factors: Factors, ks: Sequence[int]) -> dict[str, Tensor]:
        """Proven Ky Fan certificates ``(layers, len(ks))`` by method, where the operator's structure gives some."""
        return {}


class SupportsClip(SupportsBound):
    @abstractmethod
    def get_layout(self, factors: Factors) -> MatrixLayout: ...

    @abstractmethod
    def compute_matrices(self, factors: Factors, indices: MatrixIndices) -> Tensor:
        """Matrices whose singular values are the operator's: ``(layers, count, groups, rows, columns)``."""

    @abstractmethod
    def subtract_excess_(self, factors: Factors, excess: Sequence[Excess]) -> None:
        """Change ``factors`` so that their matrices decrease by ``excess``, exactly or approximately."""

    @abstractmethod
    def compute_equivalent_taps(self, *factors: Tensor) -> Tensor:
        """Differentiable taps ``(layers, groups, rows, columns, *extent)`` of a convolution with the same norm."""

    def drop_frozen(self, factors: Factors) -> Factors:
        """Those of ``factors``, or of their gradients, that may be changed."""
        return factors

    def iterate_matrices(self, factors: Factors, chunks: Iterable[MatrixIndices]) -> Iterator[Tensor]:
        """``compute_matrices`` for each of ``chunks``, which may share some of the work."""
        return (self.compute_matrices(factors, indices) for indices in chunks)

    def can_materialize(self, factors: Factors) -> bool:
        """Whether the operator is small enough for ``compute_matrices``."""
        return True

    def split_groups(self, factors: Factors) -> tuple[SupportsClip, Factors]:
        """An operator and views of ``factors`` in which each group is a layer, where that makes the clip cheaper."""
        return self, factors

    def get_clip_settings(self, factors: Factors) -> ClipSettings:
        return ClipSettings()

    def compute_lipschitz_constants(self, factors: Factors) -> Sequence[Tensor | float]:
        """For each factor, the largest change of the norm per unit spectral norm of a change to that factor."""
        return (1.0,)

    def compute_change_norms(self, change: Factors) -> Tensor:
        """The Frobenius norm ``(layers, matrices)`` of each matrix of ``change``, if a layer has several matrices."""
        raise NotImplementedError


class Operator(SupportsMoments, SupportsKyFan, SupportsClip):
    """One kind of linear map. An instance holds geometry only, so layers with equal operators share a bucket."""

    kind: ClassVar[str]

    @property
    @abstractmethod
    def key(self) -> str:
        """Identifies the operator in stored state and in digests. Checkpoints hold it, so its text never changes."""

    @abstractmethod
    def get_factor_ndims(self) -> tuple[int, ...]:
        """The number of axes of each of one layer's tensors."""

    @abstractmethod
    def compute_spectrum(self, factors: Factors, min_count: int) -> Spectrum:
        """The singular values, or at least the ``min_count`` largest."""

    def estimate_norms(self, factors: Factors) -> Tensor:
        """The norm of each finite layer from below, in float64: faster than ``compute_spectrum``, and less accurate."""
        return self.compute_spectrum(factors, 1).norm

    @override
    def get_max_rank(self, factors: Factors) -> float:
        return self.count_eigenvalues(factors, 1)

    def get_size_error(self, shapes: Sequence[Sequence[int]]) -> str | None:
        """Why a layer with tensors of these shapes is too large to bound, if it is."""
        return None

    def get_weight_shape(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """The shape of the weight that tensors of these shapes represent."""
        return tuple(shapes[0])

    def count_materialized_entries(self, shapes: Sequence[Sequence[int]]) -> int:
        """The working size, in entries, of one layer with tensors of these shapes."""
        return math.prod(self.get_weight_shape(shapes))

    def find_dominating_operator(self, other: Operator) -> Operator | None:
        """An operator whose norm is at least that of both, for a weight that two layers share."""
        return self if self == other else None

    def with_trained_factors(self, trained: Sequence[bool]) -> Operator:
        """A variant that writes only to the ``trained`` factors, provided that there is one."""
        return self

    def get_constant_weights(self) -> list[Tensor]:
        """For each stacked layer, the weight that it applies besides its factors, if any: an adapter's base."""
        return []

    def stack_operators(self, operators: Sequence[Operator]) -> Operator:
        """The operator of a bucket, given those of its layers. They differ at most in ``get_constant_weights``."""
        return self


def require_finite(*tensors: Tensor) -> None:
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise FloatingPointError


def stack_weights(tensors: Sequence[Tensor], count: int, device: torch.device | None = None) -> Tensor:
    """The rows of ``tensors`` as ``count`` equal blocks along a new first axis, in float32 or wider.

    The result is on ``device``, by default the tensors' work device.
    """
    joined = tensors[0].data if len(tensors) == 1 else torch.cat([tensor.data for tensor in tensors])
    if joined.device != device:
        joined = joined.to(device or get_work_device(joined.device))
    if joined.dtype is not torch.float32:
        joined = joined.to(torch.promote_types(joined.dtype, torch.float32))
    return joined.contiguous().unsqueeze(0) if count == 1 else joined.contiguous().unflatten(0, (count, -1))


def broadcast_per_layer(values: Tensor, like: Tensor) -> Tensor:
    """``values (layers,)``, with the shape and dtype to multiply the stack ``like``."""
    return values.to(like.real.dtype).view(-1, *[1] * (like.ndim - 1))


def compute_polyak_step_sizes(gradients: Factors, residual_norms: Tensor) -> Tensor:
    """For each layer, the squared ratio of its entry of ``residual_norms`` to the norm of its ``gradients``."""
    gradient_norms = compute_row_norms(torch.stack([compute_row_norms(x.flatten(1)) for x in gradients], 1))
    return (residual_norms / gradient_norms).square_()


def apply_polyak_step_(factors: Factors, gradients: Factors, excess: Sequence[Excess]) -> None:
    """A gradient step on half the squared excess, of the size at which the linearized excess norm reaches zero."""

    def sum_squares(tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack([compute_row_norms(tensor.flatten(1)) for tensor in tensors]).square().sum(0)

    step_size = (sum_squares([term.right for term in excess]) / sum_squares(gradients)).nan_to_num(0, 0)
    for factor, gradient in zip(factors, gradients, strict=True):
        factor.addcmul_(gradient, broadcast_per_layer(step_size, factor), value=-1)


@contextlib.contextmanager
def track_gradients(factors: Factors) -> Iterator[Factors]:
    """Enable autograd, and yield ``factors`` as its leaves."""
    with torch.enable_grad():
        yield tuple(factor.detach().requires_grad_() for factor in factors)


def compute_vjp(function: Callable[..., Tensor], factors: Factors) -> Vjp[Factors]:
    """``torch.func.vjp(function, *factors)`` by plain autograd, which has less overhead per call."""
    with track_gradients(factors) as leaves:
        values = function(*leaves)
    return Vjp(values.detach(), functools.partial(torch.autograd.grad, values, leaves))

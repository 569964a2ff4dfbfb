"""One polynomial clip of a bucket's layers. Every value here is an estimate, not a bound.

After the first call, and unless the state requests a new rank, a call reads nothing from the device, copies nothing to
it, and changes only tensors, in place.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_spectral.control.polynomial_clip.correction import (
    compute_tracked_correction,
    estimate_tracked_norms,
    is_expensive,
    resize_bases,
    suits_subspace,
)
from lightning_spectral.control.polynomial_clip.state import PolynomialState
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.projection.contraction import Contraction, compute_frobenius_norms
from lightning_spectral.functional.projection.polynomial import ScaledProduct
from lightning_spectral.functional.projection.sampling import Sampler, get_sampler
from lightning_spectral.operators.base import (
    Factors,
    SupportsClip,
    broadcast_per_layer,
    compute_polyak_step_sizes,
    compute_vjp,
)

MATRIX_TARGET, SYMBOL_TARGET = 0.995, 0.97
"""The fractions of the cap that a matrix and a sampled symbol are clipped to. A peak can lie between the samples."""
_SYMBOL_LIMIT, _INTERLEAVED_SYMBOL_LIMIT = 0.99, 1.02
"""A convolution is scaled down if a sample is over the first after its clip or, if interleaved, the second before."""
_GRID_DENSITY = 8
_ROUNDING_FACTOR = 1.001
"""Two estimates of one norm from float16 operands differ by less."""


def clip_matrices_(
    weights: Sequence[Tensor],
    caps: Tensor,
    state: PolynomialState,
    is_transposed: bool,
    reduce: Callable[[Tensor], Tensor] | None = None,
    column_count: int | None = None,
) -> Tensor:
    """``clip_factors_`` for real matrices of one shape, in float32 or wider, with no stacked copy in their dtype.

    Args:
        weights: Matrices, or stacks of them along leading axes.
        is_transposed: Whether the Gram matrices are those of the columns. The shorter side is the cheaper one.
        reduce: As for ``Contraction``, if the other side is sharded.
        column_count: The full size of that side. Its shards differ in size, and all must take the same shortcuts.
    """
    # In float64, because a cap may overflow the weights' dtype, and zero times infinity would write NaN.
    targets = caps * MATRIX_TARGET
    stack = stack_operands(weights, targets)
    matrices = stack.mT if is_transposed else stack
    contraction, (_, rows, columns) = Contraction(reduce=reduce), matrices.shape
    if suits_subspace(1, rows, column_count or columns):
        state.count_step(caps)
    resize_bases([matrices], contraction, state)
    correction = compute_tracked_correction(matrices, contraction, state, None)
    state.record_peaks(correction, rows)
    torch.bmm(correction.left, correction.right, out=matrices)
    for weight, step_size, matrix in _align_rows(weights, correction.coefficients.view(-1) * targets, stack):
        weight.addcmul_(matrix, step_size, value=-1)
    return _limit_finite(correction.norm_estimates.view(-1), 1) * targets


def stack_operands(weights: Sequence[Tensor], divisors: Tensor) -> Tensor:
    """Each of ``weights`` over its entry of ``divisors``, in the dtype of the products."""
    stack = weights[0].new_empty(len(divisors), *weights[0].shape[-2:], dtype=devices.get_operand_dtype(weights[0]))
    for weight, divisor, matrix in _align_rows(weights, divisors, stack):
        torch.div(weight, divisor, out=matrix)
    return stack


def _align_rows(weights: Sequence[Tensor], scalars: Tensor, stack: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each of ``weights`` with its entries of ``scalars`` and its rows of ``stack``, in shapes that broadcast."""
    start = 0
    for weight in weights:
        rows = slice(start, start := start + weight.shape[:-2].numel())
        if weight.ndim == 2:
            yield weight, scalars[rows.start], stack[rows.start]
        else:
            # Unlike a 0-d tensor, one with axes would promote the operation to its own dtype.
            yield weight, scalars[rows].to(weight.dtype).view(*weight.shape[:-2], 1, 1), stack[rows].view(weight.shape)


def clip_factors_(operator: SupportsClip, factors: Factors, caps: Tensor, state: PolynomialState) -> Tensor:
    """Clip ``factors`` in place, and return each layer's norm. A layer that is not finite gets NaN, and no write.

    The matrices' corrections return to the factors by Polyak's step. That is exact only for a single matrix that is
    linear in the factors. Any other layer is measured again, and scaled down if it is still too large.
    """
    taps, pullback = compute_vjp(operator.compute_equivalent_taps, factors)
    grid = Grid(taps, caps, state)
    grid.advance(taps, caps)
    gradient, excess_norms, estimates = grid.compute_gradient(taps)
    gradients = operator.drop_frozen(pullback(gradient))
    step_sizes = compute_polyak_step_sizes(gradients, excess_norms).mul_(grid.targets).nan_to_num_(0, 0, 0)
    step_sizes = step_sizes.where(estimates < math.inf, 0)
    for factor, each in zip(operator.drop_frozen(factors), gradients, strict=True):
        factor.addcmul_(each.nan_to_num_(0, 0, 0), broadcast_per_layer(step_sizes, factor), value=-1)

    limit = 1.0
    if not grid.is_single_matrix or len(factors) > 1:
        if not grid.is_single_matrix:
            limit = (_INTERLEAVED_SYMBOL_LIMIT if grid.is_interleaved else _SYMBOL_LIMIT) / SYMBOL_TARGET
        if not grid.is_interleaved:
            estimates = grid.estimate_norms(operator.compute_equivalent_taps(*factors))
        operator.scale_(factors, (limit / estimates.nan_to_num(0, 0)).clamp_(max=1))
    return _limit_finite(estimates, limit) * grid.targets


def find_min_idle_caps(operator: SupportsClip, factors: Factors, bounds: Tensor) -> Tensor:
    """The least caps under which the clip changes nothing. It overestimates a norm that many singular values share."""
    taps = operator.compute_equivalent_taps(*factors)
    return (Grid(taps, bounds, PolynomialState()).estimate_norms(taps) * bounds * _ROUNDING_FACTOR).nan_to_num_(0, 0)


class Grid:
    """The matrices that one clip takes from a bucket's taps, a subgrid at a time."""

    def __init__(self, taps: Tensor, caps: Tensor, state: PolynomialState) -> None:
        dtype, (_, groups, rows, columns, *_) = devices.get_operand_dtype(taps), _to_wide(taps).shape
        sampler = get_sampler(taps, _GRID_DENSITY, False, dtype)
        self.is_single_matrix, rows = sampler.count == 1, rows * (1 + sampler.is_complex)
        # Without interleaving, every matrix is measured twice.
        if is_expensive(2 * groups * sampler.count, rows, columns):
            sampler = get_sampler(taps, _GRID_DENSITY, True, dtype)
        self._row_count = rows if suits_subspace(groups * sampler.count, rows, columns) else None
        self._sampler, self._state, self.contraction = sampler, state, Contraction(sampler.is_complex)
        self.targets = (caps * (MATRIX_TARGET if self.is_single_matrix else _get_symbol_target(taps))).to(
            taps.real.dtype
        )
        self._position = None if state.positions is None else state.positions[:1]
        self.is_interleaved = self._position is not None

    def advance(self, taps: Tensor, caps: Tensor) -> None:
        """Start a clip: count it, give the bases their requested rank, and move to the next subgrid."""
        state, period = self._state, self._sampler.period
        if period > 1 or self._row_count:
            state.count_step(caps, period)
        resize_bases((matrices for *_, matrices in self._evaluate(taps, None)), self.contraction, state)
        if state.positions is not None:
            state.positions.add_(1).remainder_(period)

    def compute_gradient(self, taps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The corrections taken back to the taps; and for each layer their norm, and its largest norm estimate."""
        estimates = []

        def compute(position: Tensor | None, matrices: Tensor) -> ScaledProduct:
            correction = compute_tracked_correction(matrices, self.contraction, self._state, position)
            self._state.record_peaks(correction, self._row_count)
            estimates.append(correction.norm_estimates)
            return ScaledProduct(correction.left, correction.right, correction.coefficients)

        return *self.apply_adjoint(taps, compute), _join_by_layer(estimates, taps).amax(1)

    def apply_adjoint(
        self, taps: Tensor, compute_fn: Callable[[Tensor | None, Tensor], ScaledProduct]
    ) -> tuple[Tensor, Tensor]:
        """What ``compute_fn`` returns for each current position and its matrices, taken back to the taps; its norm."""
        gradients, norms = [], []
        for position, sampler, matrices in self._evaluate(taps, self._position):
            left, right, coefficients = compute_fn(position, matrices)
            _multiply_(left, right, matrices)
            norms.append(compute_frobenius_norms(matrices).mul_(coefficients))
            gradients.append(torch.empty_like(taps, memory_format=torch.contiguous_format))
            sampler.apply_adjoint(matrices, coefficients, _to_wide(gradients[-1]))
            if len(gradients) > 1:
                gradients[0] += gradients.pop()
        return gradients[0], compute_row_norms(_join_by_layer(norms, taps))

    def estimate_norms(self, taps: Tensor) -> Tensor:
        estimates = [
            estimate_tracked_norms(matrices, self.contraction, self._state, position)
            for position, _, matrices in self._evaluate(taps, None)
        ]
        return _join_by_layer(estimates, taps).amax(1)

    def evaluate(self, taps: Tensor, divisors: Tensor, position: Tensor | None) -> Tensor:
        """The matrices of any ``taps`` of this shape, on the subgrid at ``position`` or on the only one."""
        return self._get_sampler(position).evaluate(_to_wide(taps), divisors)

    def _evaluate(self, taps: Tensor, position: Tensor | None) -> Iterator[tuple[Tensor | None, Sampler, Tensor]]:
        """The subgrid at ``position``, or each one, with its position, its sampler and its matrices."""
        period = self._sampler.period
        for each in (
            torch.arange(period, device=taps.device).split(1) if position is None and period > 1 else [position]
        ):
            sampler = self._get_sampler(each)
            yield each, sampler, sampler.evaluate(_to_wide(taps), self.targets)

    def _get_sampler(self, position: Tensor | None) -> Sampler:
        return self._sampler if position is None else self._sampler.at(position)


def _get_symbol_target(taps: Tensor) -> float:
    """Each axis past the second lets a peak rise further above the samples. The limits fall with the target."""
    axis_count = sum(size > 1 for size in taps.shape[4:])
    return SYMBOL_TARGET * math.cos(math.pi / (2 * _GRID_DENSITY)) ** max(0, axis_count - 2)


def _multiply_(left: Tensor, right: Tensor, out: Tensor) -> None:
    """On a GPU, a batched product spends a whole tile on each matrix, however small."""
    if left.shape[2] > 2:
        torch.bmm(left, right, out=out)
        return
    torch.mul(left[:, :, :1], right[:, :1], out=out)
    if left.shape[2] == 2:
        out.addcmul_(left[:, :, 1:], right[:, 1:])


def _join_by_layer(values: list[Tensor], taps: Tensor) -> Tensor:
    rows = [each.view(len(taps), -1) for each in values]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def _to_wide(taps: Tensor) -> Tensor:
    return taps if taps.shape[2] <= taps.shape[3] else taps.transpose(2, 3)


def _limit_finite(estimates: Tensor, limit: float) -> Tensor:
    """The norms after an exact clip to ``limit``; NaN where ``estimates`` are not finite."""
    return estimates.nan_to_num(math.nan, math.nan).clamp_(max=limit)

"""The factor by which each layer's step is scaled. It is 1 for a step that is under its limit or is not finite."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_spectral.control.adapters.update_scales import compute_adapter_scales
from lightning_spectral.control.update_limit.snapshot import compute_max_magnitudes
from lightning_spectral.functional.kronecker.factors import get_dense_shape
from lightning_spectral.functional.kronecker.sums import apply_kronecker
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.constants import get_random_vectors
from lightning_spectral.functional.projection.contraction import Contraction
from lightning_spectral.functional.projection.peak_norms import estimate_peak_norms
from lightning_spectral.functional.projection.sampling import get_sampler
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Factors, Operator
from lightning_spectral.operators.diagonal import Diagonal

_GRID_DENSITY = 4
"""Frequencies per axis for each tap after the first. The norm can exceed the largest sample by 8.2% per axis."""
_PROBE_COUNT, _POWER_ITERATION_COUNT = 4, 16


def compute_scales(operator: Operator, weights: Factors, changes: Factors, limits: Tensor) -> Tensor:
    """The ``s (layers,)`` for which ``weights + s * changes`` is an operator within ``limits`` of ``weights``.

    ``changes`` has no entry for a frozen factor.
    """
    if isinstance(operator, Adapted):
        return compute_adapter_scales(operator, weights, changes, limits)
    if len(changes) == 2:
        return _compute_bilinear_scales(operator, weights, changes, limits)
    replacements = {id(factor): change for factor, change in zip(operator.drop_frozen(weights), changes, strict=True)}
    difference = tuple(replacements.get(id(factor), factor) for factor in weights)
    return _divide_limits(limits, _estimate_operator_norms(operator, difference, limits))


def compute_block_scales(blocks: Tensor, limits: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """``compute_scales`` for real matrices, from this rank's columns ``(layers, rows, columns)`` of their changes."""
    return _divide_limits(limits, _estimate_tap_norms(blocks[:, None, :, :, None], limits, reduce))


def _compute_bilinear_scales(operator: Operator, weights: Factors, changes: Factors, limits: Tensor) -> Tensor:
    """A Kronecker sum changes by ``s L + s^2 Q``. Where ``L + Q`` is too large, solve ``s |L| + s^2 |Q| = limit``."""
    (A, B), (left_change, right_change) = weights, changes
    left = torch.cat([left_change, A], 1)
    total = _estimate_operator_norms(operator, (left, torch.cat([B + right_change, right_change], 1)), limits)
    if not (devices.is_launch_bound(limits.device) or (total > limits).any()):
        return torch.ones_like(limits)
    linear = _estimate_operator_norms(operator, (left, torch.cat([B, right_change], 1)), limits * 0) / 2
    quadratic = _estimate_operator_norms(operator, changes, limits * 0)
    norms = linear + torch.hypot(linear, quadratic.sqrt() * limits.sqrt())
    return _divide_limits(limits, norms.where(total > limits, 0))


def _divide_limits(limits: Tensor, norms: Tensor) -> Tensor:
    return (limits / norms).where((norms > limits) & (norms < math.inf), 1)


def _estimate_operator_norms(operator: Operator, factors: Factors, thresholds: Tensor) -> Tensor:
    if isinstance(operator, Diagonal):
        # The offset is no part of a change.
        return dataclasses.replace(operator, offset=0.0).bound(factors).to(thresholds.dtype)
    if not operator.can_materialize(factors):
        return _estimate_kronecker_norms(*factors)
    taps = operator.compute_equivalent_taps(*factors)
    return _estimate_tap_norms(taps if taps.shape[2] <= taps.shape[3] else taps.transpose(2, 3), thresholds)


def _estimate_tap_norms(taps: Tensor, thresholds: Tensor, reduce: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    # A step may be any number of times larger than its limit, so its own size brings it into float16's range.
    divisors = compute_max_magnitudes(taps)
    divisors = (reduce(divisors) if reduce else divisors).clamp_(min=torch.finfo(divisors.dtype).tiny)
    sampler = get_sampler(taps, _GRID_DENSITY, False, devices.get_operand_dtype(taps))
    contraction = Contraction(sampler.is_complex, reduce)
    return estimate_peak_norms(sampler.evaluate(taps, divisors), contraction, thresholds / divisors) * divisors


def _estimate_kronecker_norms(A: Tensor, B: Tensor) -> Tensor:
    """From below, by power iteration, for a sum that is too large to materialize."""
    vectors = get_random_vectors(_PROBE_COUNT, get_dense_shape(A, B)[1], A.dtype, A.device)
    for left, right in [(A, B), (A.mH, B.mH)] * _POWER_ITERATION_COUNT:
        vectors = apply_kronecker(left, right, vectors)
        norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
        vectors = vectors / norms.clamp(min=torch.finfo(norms.dtype).tiny)
    return norms.amax((1, 2))

"""Certificates for the Ky Fan norm ``U_k`` of a Kronecker sum: the sum of its ``k`` largest singular values."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_spectral.functional.kronecker import factors
from lightning_spectral.functional.kronecker.ky_fan_factors import (
    bound_by_cauchy_schwarz,
    bound_by_majorization,
    bound_by_row_column,
)
from lightning_spectral.functional.kronecker.ky_fan_moments import bound_ky_fan_by_moments
from lightning_spectral.functional.kronecker.traces import bound_trace_errors, compute_traces, get_trace_cost
from lightning_spectral.functional.linalg.constants import get_constant
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import SubspaceTracker, to_wide

METHODS = ("tightest", "majorization")
MAX_EXACT_FACTOR_SIZE = 256

_MAX_ORDER = 8
_MAX_TRACE_COST = 2**31
_MAX_CAUCHY_SCHWARZ_SIZE = 2048


def ky_fan_certificate(A: Tensor, B: Tensor, ks: Sequence[int], method: str = "tightest") -> Tensor:
    """Proven upper bounds on the sum of the ``k`` largest singular values of ``sum_l A_l (x) B_l``.

    Args:
        A: Factors ``(..., m, p, q)``, real or complex. Leading axes stack layers.
        B: Factors ``(..., m, r, s)``.
        ks: The values of ``k``. Any that exceeds the rank counts as the rank.
        method: ``"majorization"`` pairs the factors' singular values. ``"tightest"`` is the least of that, the
            row-column bound, a bound from exact moments of as high an order as a fixed budget allows (at most 8),
            and, where that order is lower, a Cauchy-Schwarz bound.

    Returns:
        ``(..., len(ks))`` in float64, rounded up and differentiable. It is NaN where a factor is not finite.

    Example:
        >>> A, B = torch.eye(3)[None], torch.diag(torch.tensor([2.0, 1.0]))[None]
        >>> ky_fan_certificate(A, B, ks=(1, 4)).round(decimals=6).tolist()
        [2.0, 7.0]
    """
    ks = _validate_ks(A, B, ks, method)
    A, B, scale = factors.balance_factors(*factors.orient_tall(A, B))
    counts = scale.new_tensor(ks)
    if method == "majorization" or A.shape[-3] == 1:
        return _round_up(bound_by_majorization(A, B, ks), A, B, counts, scale)
    factor_bounds = torch.minimum(bound_by_majorization(A, B, [1, *ks]), bound_by_row_column(A, B, [1, *ks]))
    norm, bounds = factor_bounds[..., :1] + factors.bound_rounding_error(A, B), factor_bounds[..., 1:]
    order = max(j for j in range(1, _MAX_ORDER + 1) if j == 1 or get_trace_cost(A, B, j) <= _MAX_TRACE_COST)
    if order < _MAX_ORDER and max(A.shape[-2:] + B.shape[-2:]) <= _MAX_CAUCHY_SCHWARZ_SIZE:
        bounds = torch.minimum(bounds, counts * bound_by_cauchy_schwarz(A, B)[..., None])
    unit = norm.detach()
    contraction = A / unit[..., None, None]
    moments = compute_traces(contraction, B, order)
    errors = bound_trace_errors(contraction, B, moments)
    moment_bounds = bound_ky_fan_by_moments(moments, errors, factors.get_dense_shape(A, B)[1], counts)
    return _round_up(torch.minimum(bounds, unit * moment_bounds), A, B, counts, scale)


def can_decompose_factors(A: Tensor, B: Tensor) -> bool:
    """Whether the factors are small enough for ``compute_ky_fan_step_values`` with no ``tracker``."""
    return max(min(A.shape[-2:]), min(B.shape[-2:])) <= MAX_EXACT_FACTOR_SIZE


def compute_ky_fan_step_values(
    A: Tensor, B: Tensor, ks: Sequence[int], method: str, tracker: SubspaceTracker | None = None
) -> Tensor:
    """The part of ``ky_fan_certificate`` that is cheap enough for every step.

    That is majorization and, for ``"tightest"``, the row-column bound. With a ``tracker``, it takes the singular values
    from that in place of decompositions, so the result is an estimate.
    """
    ks, dtype = _validate_ks(A, B, ks, method), torch.promote_types(torch.result_type(A, B), torch.float32)
    A, B, scale = factors.balance_factors(A, B)
    by_summand, by_block = (
        partial(_estimate_singular_values, tracker, key, dtype) if tracker else None for key in range(2)
    )
    if method == "majorization" or A.shape[-3] == 1:
        values = bound_by_majorization(A, B, ks, by_summand)
    else:
        values = bound_by_row_column(A, B, ks, by_block)
        # Majorization is seldom tighter, and its gradient needs singular vectors, which would double a step's cost.
        if tracker or (bound_by_majorization(A.detach(), B.detach(), ks) < values).any():
            values = torch.minimum(values, bound_by_majorization(A, B, ks, by_summand))
    return _round_up(values, A, B, get_constant(tuple(ks), A.device), scale)


def _validate_ks(A: Tensor, B: Tensor, ks: Sequence[int], method: str) -> list[int]:
    factors.check_factors(A, B)
    if method not in METHODS:
        raise ValueError(f"`method` must be one of {METHODS}, but is {method!r}.")
    if isinstance(ks, Integral) or len(ks) == 0 or not all(isinstance(k, Integral) and int(k) > 0 for k in ks):
        raise ValueError(f"`ks` must be a sequence of positive integers, such as (1, 8, 32), but is {ks!r}.")
    return [min(int(k), *factors.get_dense_shape(A, B)) for k in ks]


def _round_up(bounds: Tensor, A: Tensor, B: Tensor, counts: Tensor, scale: Tensor) -> Tensor:
    return (bounds + counts * factors.bound_rounding_error(A, B)) * scale[..., None]


def _estimate_singular_values(
    tracker: SubspaceTracker, key: int, dtype: torch.dtype, stacks: Sequence[Tensor], count: int
) -> Sequence[Tensor]:
    """An ``Estimator``. Zero padding, which adds only zero singular values, lets one call handle all ``stacks``."""
    stacks = list(map(to_wide, stacks))
    rows, columns = (max(stack.shape[axis] for stack in stacks) for axis in (-2, -1))
    padded = [
        x if x.shape[-2:] == (rows, columns) else F.pad(x, (0, columns - x.shape[-1], 0, rows - x.shape[-2]))
        for x in stacks
    ]
    norms = compute_row_norms(tracker.project(torch.cat(padded, -3).to(dtype), count, key).image)
    return norms.sort(descending=True).values.chunk(len(stacks), -2)

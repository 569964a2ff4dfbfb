"""Proven bounds on the spectral norms of matrices. docs/maths.md derives them, and times each route."""

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import top_eigenvalue
from lightning_spectral.functional.linalg.gram import Grams, compute_safe_scales, get_chunk_entries, restore_scale
from lightning_spectral.functional.linalg.moments import EPS
from lightning_spectral.functional.linalg.single_precision import (
    RUN_LENGTH,
    bound_relative_error,
    count_roundings,
    has_ieee_products,
    is_in_range,
    is_single,
)

_TOLERANCE = 1.0097**2
_MAX_ROUNDING = 0.016
"""The largest rounding margin that a proof in single precision may use, as a fraction of the top eigenvalue."""


def bound_matrix_norm(matrices: Tensor, cap: Tensor | None = None) -> Tensor:
    """Bounds ``(L,)`` in float64 with ``||W|| <= bound <= 1.01 ||W||``, for the matrices ``(L, n, m)``.

    With ``cap``, shaped ``(L,)``, a matrix whose norm is under ``cap * (1 - 1e-6)`` instead gets the cheapest bound
    that is at most its cap. A non-finite matrix gets NaN.
    """
    if not matrices.numel():
        return matrices.new_zeros(len(matrices), dtype=torch.float64)
    batches = _split_wide(matrices)
    caps = [None] * len(batches) if cap is None else cap.to(matrices.device, torch.float64).split(len(batches[0]))
    bounds = list(map(_bound_batch, batches, caps, strict=True))
    return bounds[0] if len(bounds) == 1 else torch.cat(bounds)


def compute_singular_values(matrices: Tensor) -> Tensor:
    """Singular values of the matrices ``(L, n, m)``, descending: ``(L, min(n, m))`` in float64; NaN if non-finite.

    They come from the Gram matrix, so values under about 1e-7 of the largest are noise.
    """
    if not matrices.numel():
        return matrices.new_zeros(len(matrices), min(matrices.shape[1:]), dtype=torch.float64)
    spectra = []
    for batch in _split_wide(matrices):
        scales = compute_safe_scales(batch)
        values = _compute_eigenvalues_or_nan(Grams.from_matrices(batch, scales)).flip(1).clamp_(min=0).sqrt_()
        spectra.append(values if scales is None else values * scales[:, None])
    return torch.cat(spectra)


def estimate_matrix_norm(matrices: Tensor) -> Tensor:
    """The norms of the finite, non-empty matrices ``(L, n, m)`` from below, usually to 1%: ``(L,)`` in float64."""
    norms = []
    for batch in _split_wide(matrices):
        scales = compute_safe_scales(batch)
        norms.append(restore_scale(top_eigenvalue.estimate_norms(Grams.from_matrices(batch, scales)), scales))
    return torch.cat(norms)


def _split_wide(matrices: Tensor) -> tuple[Tensor, ...]:
    """The matrices with their smaller side first, in batches of at most ``get_chunk_entries``."""
    count, rows, columns = matrices.shape
    wide = (matrices if rows <= columns else matrices.mT).detach()
    step = max(1, get_chunk_entries(matrices.device) // (rows * columns))
    return (wide,) if count <= step else wide.split(step)


def _bound_batch(batch: Tensor, cap: Tensor | None) -> Tensor:
    bounds = _bound_in_single_precision(batch, cap) if _should_try_single_precision(batch) else None
    if bounds is None:
        return _bound_in_double_precision(batch, cap)
    if (failed := bounds.isinf()).any():
        bounds[failed] = _bound_in_double_precision(batch[failed], None if cap is None else cap[failed])
    return bounds


def _should_try_single_precision(batch: Tensor) -> bool:
    """Whether single precision is faster, and its rounding margin would be small enough for Gaussian matrices."""
    _, size, length = batch.shape
    if size < 192 or not is_single(batch):
        return False
    stable_rank = size * length / (size**0.5 + length**0.5) ** 2
    relative_error = bound_relative_error(count_roundings(length, RUN_LENGTH), batch.is_complex())
    return relative_error * stable_rank < 0.01 and has_ieee_products(batch.device)


def _bound_in_single_precision(batch: Tensor, cap: Tensor | None) -> Tensor | None:
    """Infinity for each matrix that needs double precision, or None if the batch is out of float32's safe range."""
    # Longer runs are faster. Without a cap, their rounding error loosens the bound.
    error_budget, run_length = _MAX_ROUNDING / 4 if cap is None else _MAX_ROUNDING, RUN_LENGTH
    while batch.shape[1] * bound_relative_error(2 * run_length, batch.is_complex()) < error_budget:
        run_length *= 2
    grams = Grams.from_single_precision(batch, run_length)
    return _bound_norms(grams, batch.shape[2], cap) if is_in_range(grams.compute_traces()) else None


def _bound_in_double_precision(batch: Tensor, cap: Tensor | None) -> Tensor:
    scales = compute_safe_scales(batch)
    scaled_cap = cap if cap is None or scales is None else cap / scales
    return restore_scale(_bound_norms(Grams.from_matrices(batch, scales), batch.shape[2], scaled_cap), scales)


def _bound_norms(grams: Grams, length: int, cap: Tensor | None) -> Tensor:
    """Bound ``||W||`` from ``G = W W^H``, where ``W`` has ``length`` columns."""
    rounding = 1 + grams.size * (grams.size + length + 8) * EPS
    limit = None if cap is None else (cap / (rounding + 8 * EPS)).clamp(min=0).square()
    if top_eigenvalue.should_square(grams):
        upper = top_eigenvalue.bound_by_squaring(grams) if limit is None else _decide_by_squaring(grams, limit)
    elif limit is not None:
        upper = _decide_limit(grams, limit)
    elif grams.error is None and top_eigenvalue.should_decompose(grams):
        upper = _compute_eigenvalues_or_nan(grams)[:, -1]
    else:
        upper = _tighten(grams, grams.bound_by_moments() if grams.error is None else 2 * grams.compute_traces())
    return upper.sqrt_().mul_(rounding)


def _compute_eigenvalues_or_nan(grams: Grams) -> Tensor:
    zero_or_nan = grams.compute_traces().mul_(0)
    for panel in grams.panels:
        panel.nan_to_num_(0.0, 0.0, 0.0)
    return grams.compute_eigenvalues().add_(zero_or_nan[:, None])


def _try_candidates(grams: Grams, candidates: Tensor, upper: Tensor) -> Tensor:
    """The bounds ``upper`` on the top eigenvalues, or ``candidates`` where those are lower and Cholesky proves them."""
    over = (upper > candidates) & upper.isfinite()
    if not over.any():
        return upper
    return torch.where(over.masked_scatter(over, grams.select(over).is_below(candidates[over])), candidates, upper)


def _decide_by_squaring(grams: Grams, limit: Tensor) -> Tensor:
    """``_decide_limit`` by matrix products. It reads once, unless a norm is within about 0.3% of its cap or over it."""
    upper = top_eigenvalue.bound_by_chebyshev(grams, limit).nan_to_num(torch.nan, torch.nan)
    if not (passed := upper <= limit).all():
        remaining = grams.select(~passed)
        upper[~passed] = _try_candidates(remaining, limit[~passed], top_eigenvalue.bound_by_squaring(remaining))
    return upper


def _decide_limit(grams: Grams, limit: Tensor) -> Tensor:
    """A bound on each top eigenvalue: at most ``limit`` if that can be proven, otherwise a tight one."""
    upper = _try_candidates(grams, limit, grams.bound_by_moments().nan_to_num(torch.nan, torch.nan))
    if (over := upper > limit).any():
        remaining = grams.select(over)
        if grams.error is None and top_eigenvalue.should_decompose(remaining):
            upper[over] = remaining.compute_eigenvalues()[:, -1]
        else:
            # In single precision, only an estimate above `limit` shows that double precision could not prove it.
            upper[over] = _tighten(remaining, upper[over], None if grams.error is None else limit[over] * 1.0001)
    return upper


def _tighten(grams: Grams, upper: Tensor, min_estimates: Tensor | None = None) -> Tensor:
    """Reduce the bounds ``upper`` to at most ``_TOLERANCE`` times the top eigenvalues.

    All are infinite if a rounding margin exceeds ``_MAX_ROUNDING``, or an estimate is not above ``min_estimates``.
    """
    if not (finite := upper.isfinite()).all():
        tight = torch.full_like(upper, torch.nan)
        return tight.masked_scatter(finite, _tighten(grams.select(finite), upper[finite])) if finite.any() else tight
    lower, residuals = top_eigenvalue.estimate_top_eigenvalues(grams)
    margin = lower - grams.subtract_margin(lower)
    if (margin > _MAX_ROUNDING * lower).any() or (min_estimates is not None and not (lower > min_estimates).all()):
        return torch.full_like(upper, torch.inf)
    # A smaller residual allows a closer first candidate.
    candidates = torch.minimum(lower * _TOLERANCE, lower * (1 + 10 * residuals).clamp(min=1.0001) + 1.01 * margin)
    growth = _TOLERANCE
    while True:
        upper = _try_candidates(grams, candidates, upper)
        lower = torch.where(upper > candidates, grams.subtract_margin(candidates), lower)
        tight = lower * _TOLERANCE
        if not (upper > tight).any():
            return upper
        # Exponential search upwards from a failed candidate, then bisection.
        candidates = torch.minimum(lower * growth, torch.maximum(tight, lower.sqrt() * upper.sqrt()))
        growth *= growth

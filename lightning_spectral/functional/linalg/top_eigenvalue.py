"""The largest eigenvalue of each Gram matrix: an estimate from below, and bounds by repeated squaring."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.gram import Grams
from lightning_spectral.functional.linalg.lanczos import Lanczos
from lightning_spectral.functional.linalg.moments import EPS
from lightning_spectral.functional.linalg.single_precision import is_single

_MAX_SQUARING_SIZE = 2048
_CHEBYSHEV_SQUARINGS, _CHEBYSHEV_FRACTION = 5, 0.997**2
"""The polynomial is at most 2 up to this fraction of the limit, and 143 at the limit: over ``2 sqrt(2048)``."""


class EigenvalueEstimate(NamedTuple):
    """Rayleigh quotients in float64, and each vector's residual norm over its quotient: 1 where it is unknown."""

    values: Tensor
    residuals: Tensor


def should_decompose(grams: Grams) -> bool:
    """Whether a full eigendecomposition is faster than an iteration."""
    return grams.size <= 32 or len(grams) * grams.size**2 <= 144**2


def should_square(grams: Grams) -> bool:
    """Whether squaring is faster than Lanczos and Cholesky: it needs more arithmetic, but few kernel launches."""
    return grams.size <= _MAX_SQUARING_SIZE and devices.is_launch_bound(grams.panels[0].device)


def estimate_top_eigenvalues(grams: Grams, steps: int = 20) -> EigenvalueEstimate:
    """Estimate each finite matrix's largest eigenvalue from below, with the accuracy of ``steps`` Lanczos steps.

    The vector is computed in single precision. Its Rayleigh quotient is computed in the precision of ``grams``, so an
    inaccurate vector can only lower the estimate.
    """
    if should_decompose(grams):
        values = grams.compute_eigenvalues()[:, -1].double()
        return EigenvalueEstimate(values, torch.zeros_like(values))
    panel, traces = grams.panels[0], grams.compute_traces()
    dtype = torch.complex64 if panel.is_complex() else torch.float32
    matrices = grams.materialize() if is_single(panel) else grams.materialize(dtype, (1 / traces).nan_to_num(0, 0, 0))
    start = torch.randn(grams.size, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    start = (start / start.norm()).to(panel.device).expand(len(grams), 1, -1)
    with torch.autocast(panel.device.type, enabled=False):
        if should_square(grams):
            # The power `steps ** 2` converges about as far as `steps` Lanczos steps.
            for _ in range((steps**2).bit_length()):
                matrices = matrices / _compute_frobenius_norms(matrices)
                matrices = torch.bmm(matrices, matrices)
            vectors, residuals = torch.bmm(start, matrices), torch.ones_like(traces)
        else:
            # The recurrence has real coefficients, so it runs on the real view of complex vectors.
            real = torch.float32
            lanczos = Lanczos(lambda rows: torch.bmm(rows.view(dtype), matrices).view(real), start.view(real), steps)
            for _ in range(steps):
                lanczos.step()
            pairs = lanczos.compute_ritz_pairs()
            vectors, residuals = pairs.vectors.view(dtype), (pairs.residuals[:, 0, 0] / pairs.values[:, 0]).abs()
        values = grams.compute_rayleigh_quotients(vectors.to(panel.dtype)).double().nan_to_num(0.0)
    return EigenvalueEstimate(values.maximum(traces / grams.size), residuals.double().nan_to_num(1.0))


def estimate_norms(grams: Grams, steps: int = 20) -> Tensor:
    """Estimate ``||W||`` from below for each ``G = W W^H``."""
    return estimate_top_eigenvalues(grams, steps).values.clamp(min=0).sqrt()


def bound_by_squaring(grams: Grams) -> Tensor:
    """``lambda_max(G) <= min(||G^256||_F^(1/256), mu + ||G - mu I||_F)`` for Hermitian ``G``, with ``mu = tr G / n``.

    ``grams`` must be in double precision. The result includes rounding, is at most about ``n^(1/512)`` times
    the eigenvalue, and is NaN for a non-finite matrix.
    """
    power, norms = grams.materialize(), []
    # A flat spectrum is the worst case for powers, and lies closest to its mean.
    centred, mean = power.clone(), power.diagonal(0, 1, 2).real.mean(1, keepdim=True)
    centred.diagonal(0, 1, 2).sub_(mean)
    centred_bound = _compute_frobenius_norms(centred) + mean[..., None]
    del centred
    for _ in range(2):
        norms.append(_compute_frobenius_norms(power))
        power = power / norms[-1].clamp(min=torch.finfo(torch.float64).tiny)
        for _ in range(4):
            power = torch.bmm(power, power.mH)
    power_bound = norms[0] * (norms[1] * _compute_frobenius_norms(power) ** (1 / 16)) ** (1 / 16)
    return power_bound.minimum(centred_bound).flatten() * _get_rounding_factor(grams.size)


def bound_by_chebyshev(grams: Grams, limits: Tensor) -> Tensor:
    """``lambda_max(G) <= ||G||_F``, or ``limits`` where those are lower and a Chebyshev polynomial proves them.

    ``||X||^2 <= ||X X^H - 2 I|| + 2`` for any ``X``, so a norm above ``x`` becomes one above ``x^2 - 2``, while
    eigenvalues in ``[-2, 2]`` stay there. ``grams`` must be in double precision. The result includes rounding.
    """
    matrices, rounding, threshold = grams.materialize(), _get_rounding_factor(grams.size), 4 / _CHEBYSHEV_FRACTION
    upper, power = (
        _compute_frobenius_norms(matrices).flatten() * rounding,
        matrices * (threshold / limits)[:, None, None],
    )
    for _ in range(_CHEBYSHEV_SQUARINGS):
        power.diagonal(0, 1, 2).sub_(2)
        power, threshold = torch.bmm(power, power.mH), (threshold / rounding - 2) ** 2
    power.diagonal(0, 1, 2).sub_(2)
    is_proven = _compute_frobenius_norms(power).flatten() <= (threshold / rounding - 2) / rounding
    return torch.where(is_proven, upper.minimum(limits), upper)


def _get_rounding_factor(size: int) -> float:
    """Covers the effect on a norm of one product ``X X^H``, with a scaling, a shift and a Frobenius norm."""
    return 1 + 2 * (size + 4) ** 2 * EPS


def _compute_frobenius_norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)

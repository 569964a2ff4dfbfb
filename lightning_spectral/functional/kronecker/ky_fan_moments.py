"""Ky Fan bounds from the power sums ``m_j = sum_i s_i^(2j)`` of the singular values.

Take ``f(s) = s^(2e) prod_t (s^2 - z_t)^2``, with ``e`` 0 or 1 and any real ``z_t >= 0``. The moments give
``S = sum_i f(s_i)``. Past its last root ``f`` is convex and increasing, and before it ``f >= 0``, so the tangent at any
``u`` past the roots lies under ``f``. Summing that tangent over the ``k`` largest values gives

    U_k <= k u + (S - k f(u)) / f'(u).

This holds for any ``z`` and ``u``, so errors in choosing them cost tightness only. The best are those of the
Christoffel function: ``u^2`` is the last point at which a spectrum with these moments can hold ``k`` values.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_spectral.functional.linalg.moments import EPS


def bound_ky_fan_by_moments(moments: Tensor, errors: Tensor, size: int, ks: Tensor) -> Tensor:
    """Bounds ``(..., len(ks))`` on ``U_k`` for ``size`` values, from ``m_1, m_2, ...`` within ``errors > 0``."""
    order = moments.shape[-1]
    unit = (moments + errors)[..., -1:].detach() ** (1 / order)
    powers = unit ** torch.arange(1, order + 1, device=ks.device)
    moments = torch.cat([torch.full_like(unit, size), moments / powers], -1)
    errors = torch.cat([torch.zeros_like(unit), errors / powers], -1) + 1024 * EPS * moments.detach()
    bound = (ks * (moments + errors)[..., 1:2]).sqrt()
    # The highest order is tightest for small k. For large k a lower one can be tighter.
    for used_order in range(2, order + 1):
        bound = torch.minimum(bound, _bound_by_tangent(moments[..., : used_order + 1], errors, ks))
    return bound * unit.sqrt() * (1 + 1e-8)


def _bound_by_tangent(moments: Tensor, errors: Tensor, ks: Tensor) -> Tensor:
    degree, odd = divmod(moments.shape[-1] - 1, 2)
    steps = torch.arange(degree + 1, device=ks.device)
    index = steps[:, None] + steps + odd
    # By diagonal dominance, this quadratic form is at least the true one.
    hankel = (moments[..., index] + errors[..., index].sum(-1).diag_embed()).unsqueeze(-3)
    roots, point = (values.to(ks.device) for values in _find_best_tangent(hankel.detach().cpu(), odd, ks.cpu()))
    coefficients = torch.ones_like(point)[..., None]
    for root in roots.unsqueeze(-1).unbind(-2):
        coefficients = F.pad(coefficients, (1, 0)) - root * F.pad(coefficients, (0, 1))
    total = (coefficients[..., :, None] * hankel * coefficients[..., None, :]).sum((-2, -1))
    gaps = point[..., None] - roots
    value = point**odd * gaps.square().prod(-1)
    log_slope = 2 * point.sqrt() * (odd / point + (2 / gaps).sum(-1))
    return ks * point.sqrt() + (total / value - ks) / log_slope


def _find_best_tangent(hankel: Tensor, odd: int, ks: Tensor) -> tuple[Tensor, Tensor]:
    """The roots ``z`` and the point ``u^2`` for each ``k``. The bound is stationary in both: they need no gradient."""
    inverse = torch.linalg.inv_ex(hankel).inverse
    degree = inverse.shape[-1] - 1
    kernel = torch.stack([F.pad(inverse[..., i, :], (i + odd, degree - i)) for i in range(degree + 1)]).sum(0)
    crossings = _find_roots(kernel - F.pad(1 / ks[:, None], (0, 2 * degree + odd)))
    point = crossings.real.where(crossings.imag == 0, 0).amax(-1).clamp(1e-6, 1e6)
    roots = _find_roots((inverse * point[..., None, None] ** torch.arange(degree + 1, device="cpu")).sum(-1))
    roots = roots.real.clamp(0, 1e6)
    return roots, torch.maximum(point, roots.amax(-1) * (1 + 1e-6))


def _find_roots(coefficients: Tensor) -> Tensor:
    """The roots of polynomials, constant term first, as the eigenvalues of their companion matrices."""
    last = (-coefficients[..., :-1] / coefficients[..., -1:]).nan_to_num(0, 0, 0)
    companion = torch.ones_like(last[..., 1:]).diag_embed(-1)
    companion[..., -1] = last
    return torch.linalg.eigvals(companion)

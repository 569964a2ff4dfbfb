"""The component of a gradient along the singular values near 1. docs/maths.md derives it.

With ``s = max(1, u)`` and the soft projector ``P = (W W^H / s^2)^N``, it is ``P sym(g W^H) P W / s^2``. That is a
self-adjoint map of ``g`` with eigenvalues in ``[0, 1]``, so subtracting it never increases the gradient's norm. It is
subtracted whatever its sign: a test of the sign would keep the inward half of the noise, and so shrink the layer.
"""

import torch
from torch import Tensor

from lightning_spectral.functional.projection.contraction import Contraction
from lightning_spectral.functional.projection.polynomial import (
    Powers,
    ScaledProduct,
    iterate_powers,
    normalize_matrices,
)

_SQUARING_COUNT = 3
"""``N`` is 2 to this power."""
_REMOVED_FRACTION = 0.9
"""Below 1, so that a singular value at the cap can still follow an inward gradient."""


def compute_outward_component(matrices: Tensor, gradients: Tensor, contraction: Contraction) -> ScaledProduct:
    """What to subtract from the ``gradients`` of real ``matrices (count, rows, columns)`` that are capped at 1.

    It is zero where an operand is not finite.
    """
    normalized, scales = normalize_matrices(matrices, contraction)
    directions, gradient_scales = normalize_matrices(gradients, contraction)
    chunks, end = [], 0
    for powers, estimates, chunk_scales in iterate_powers(normalized, scales, contraction):
        start, end = end, end + len(estimates)
        products = contraction.multiply(directions[start:end], normalized[start:end])
        chunks.append(_compute_multipliers(powers, estimates, chunk_scales, products))
    multipliers, ratios = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
    return ScaledProduct(multipliers, normalized, gradient_scales.mul_(ratios).nan_to_num_(0, 0, 0))


def _compute_multipliers(powers: Powers, estimates: Tensor, scales: Tensor, products: Tensor) -> tuple[Tensor, Tensor]:
    """The removed fraction of ``P sym(g W^H) P / s`` of the normalized ``g``, and ``scales / s``."""
    attenuations = estimates.clamp(max=1).pow_(2 ** (_SQUARING_COUNT + 1))
    projectors = powers.matrices[_SQUARING_COUNT].mul_(attenuations.div_(powers.upper_bounds[_SQUARING_COUNT]))
    blocks = torch.bmm(torch.bmm(projectors, products), projectors)
    ratios = scales / estimates.clamp(min=1)
    return (blocks + blocks.mT).mul_(ratios * (_REMOVED_FRACTION / 2)).nan_to_num_(0, 0, 0), ratios

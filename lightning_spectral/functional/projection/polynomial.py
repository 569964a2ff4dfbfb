"""The polynomial clip. docs/maths.md derives it.

With ``G = W W^H``, ``u = ||G^64||_F^(1/128)`` is at least the norm of ``W``. For ``e = max(0, 1 - 1/u)`` and the
largest ``N`` in 1, 2, 4, ..., 64 with ``e (2N + 1) <= 1``, the step ``W <- W - e (G / u^2)^N W`` maps each singular
value ``s`` to ``s (1 - e (s/u)^(2N))``. That increases on ``[0, u]``, so it is at most 1 in exact arithmetic.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.projection.contraction import Contraction, compute_frobenius_norms

_ROUND_COUNT = 3
"""Each round normalizes a power of ``G`` and squares it twice."""
_POWER_COUNT = 2 * _ROUND_COUNT + 1
GAIN = 128.0
"""No operand has a Frobenius norm above this, so no product overflows float16, whose largest value is 4 * 128^2."""
_MAX_WORKSPACE_ENTRIES = 2**26


class ScaledProduct(NamedTuple):
    """``coefficients * (left @ right)``, as in ``Correction``."""

    left: Tensor
    right: Tensor
    coefficients: Tensor


class Correction(NamedTuple):
    """``coefficients * (left @ right)`` is to be subtracted from the matrices. All three are always finite.

    Attributes:
        coefficients: ``(count, 1, 1)`` in float32 or wider; 0 for a matrix that is not finite, or has ``u <= 1``.
        norm_estimates: ``u`` before the correction, ``(count, 1, 1)``; not finite if the matrix is not.
        near_cap_counts: The sum of the singular values' 16th powers, a soft count of those near 1 or above.
    """

    left: Tensor
    right: Tensor
    coefficients: Tensor
    norm_estimates: Tensor
    near_cap_counts: Tensor


class Powers(NamedTuple):
    """``matrices (_POWER_COUNT, count, size, size)`` are multiples of ``G``, ``G^2``, ``G^4``, ... ``G^64``.

    The other fields are ``(..., count, 1, 1)``. ``upper_bounds`` is ``u^(2N)`` on the scale of each power.
    """

    matrices: Tensor
    upper_bounds: Tensor
    norm_estimates: Tensor
    count_roots: Tensor


def compute_correction(matrices: Tensor, contraction: Contraction) -> Correction:
    """The correction that brings real ``matrices (count, rows, columns)`` to a norm of at most 1.

    It costs ``4 rows^2 columns + 12 rows^3`` FLOPs with the product of its factors. Above ``u = 1.5`` no power
    suffices, so it also scales the whole matrix by ``1.5 / u``. That is far from the nearest point.
    """
    normalized, scales = normalize_matrices(matrices, contraction)
    if _is_single_row(matrices, contraction):
        identity = torch.eye(matrices.shape[1], dtype=matrices.dtype, device=matrices.device)
        chunks = [(identity.expand(len(matrices), -1, -1), scales * GAIN, (scales * GAIN).pow_(16))]
    else:
        chunks = [_compute_multipliers(*chunk) for chunk in iterate_powers(normalized, scales, contraction)]
    multipliers, estimates, counts = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
    coefficients = scales.addcdiv(scales, estimates, value=-1).clamp_(min=0).nan_to_num_(0, 0, 0)
    return Correction(multipliers, normalized, coefficients, estimates, counts)


def estimate_norms(matrices: Tensor, contraction: Contraction) -> Tensor:
    """The ``norm_estimates`` of ``compute_correction``."""
    if _is_single_row(matrices, contraction):
        return contraction.compute_norms(matrices)
    chunks = [estimates for _, estimates, _ in iterate_powers(*normalize_matrices(matrices, contraction), contraction)]
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def normalize_matrices(
    matrices: Tensor, contraction: Contraction, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Finite matrices of Frobenius norm ``GAIN`` or 0, and the scales that restore them."""
    scales = contraction.compute_norms(matrices).div_(GAIN)
    return torch.div(matrices, scales, out=torch.empty_like(matrices, dtype=dtype)).nan_to_num_(0, 0, 0), scales


def iterate_powers(
    normalized: Tensor, scales: Tensor, contraction: Contraction
) -> Iterator[tuple[Powers, Tensor, Tensor]]:
    """The powers of a few matrices at a time, with their norm estimates and their scales."""
    chunk_size = max(1, _MAX_WORKSPACE_ENTRIES // (_POWER_COUNT * normalized.shape[1] ** 2))
    for chunk, chunk_scales in zip(normalized.split(chunk_size), scales.split(chunk_size), strict=True):
        powers = _compute_powers(contraction.multiply(chunk, chunk))
        yield powers, powers.norm_estimates.nan_to_num(1, 1) * chunk_scales, chunk_scales


def _is_single_row(matrices: Tensor, contraction: Contraction) -> bool:
    """Such a matrix, as a depthwise convolution has by the million, has one singular value: its Frobenius norm."""
    return matrices.shape[1] == 1 + contraction.is_complex


def _compute_multipliers(powers: Powers, estimates: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices ``M`` of the step ``W <- W - e M W``, then ``estimates``, and the near-cap counts."""
    count = len(scales)
    indices = torch.bucketize(estimates.neg(), _get_constants(scales.dtype, scales.device).thresholds, right=True)
    rows = torch.arange(count, device=scales.device).add_(indices.view(-1), alpha=count)
    # The power's fraction of M is 1 up to u = 1.5, and the identity has the rest.
    fractions = estimates.clamp(min=1.5).sub_(1).reciprocal_().mul_(0.5)
    multipliers = powers.matrices.flatten(0, 1).index_select(0, rows)
    multipliers.mul_(fractions / powers.upper_bounds.flatten(0, 1).index_select(0, rows))
    multipliers.diagonal(0, 1, 2).add_(1 - fractions[:, 0])
    return multipliers.nan_to_num_(0, 0, 0), estimates, (powers.count_roots.nan_to_num(1, 1) * scales).pow_(16)


def _compute_powers(grams: Tensor) -> Powers:
    """Everything is NaN for a zero matrix."""
    powers = grams.new_empty(_POWER_COUNT, *grams.shape)
    norms = grams.new_empty(_ROUND_COUNT + 1, len(grams), 1, 1, dtype=torch.promote_types(grams.dtype, torch.float32))
    for index in range(_ROUND_COUNT):
        first, second, third = powers[2 * index : 2 * index + 3]
        source = first if index else grams
        torch.div(source, compute_frobenius_norms(source, norms[index]), out=first)
        second.baddbmm_(first, first.mT, beta=0, alpha=GAIN)
        torch.bmm(second, second.mT, out=third)
    compute_frobenius_norms(powers[-1], norms[-1])
    constants = _get_constants(norms.dtype, norms.device)
    # A matrix product could run in TF32.
    values = torch.addcmul(constants.offsets, constants.exponents, norms.log_()).sum(1).exp_()
    return Powers(powers, values[:_POWER_COUNT], values[-2], values[-1])


class _Constants(NamedTuple):
    """Row ``i`` of ``offsets + exponents * log(norms)`` sums to the logarithm of value ``i`` of ``Powers``.

    ``-u`` reaches entry ``k`` of ``thresholds`` where ``N = 2^(k + 1)`` is admissible.
    """

    offsets: Tensor
    exponents: Tensor
    thresholds: Tensor


@functools.cache
def _get_constants(dtype: torch.dtype, device: torch.device) -> _Constants:
    # Each logarithm is a linear combination of those of the norms and of the gain. Squaring is undone from the end.
    *norms, gain = torch.eye(_ROUND_COUNT + 2, dtype=torch.float64, device="cpu")
    bounds, unnormalized = [norms[-1]], norms[-1]
    for norm in norms[-2::-1]:
        bounds += [unnormalized / 2, (unnormalized / 2 - gain) / 2]
        unnormalized = bounds[-1] + norm
    fourth_power_norm = norms[1] - 2 * gain + 4 * norms[0]
    table = torch.stack([*bounds[::-1], unnormalized / 2, fourth_power_norm / 8])[..., None, None, None]
    offsets = table[:, -1:] * math.log(GAIN) / len(norms)
    # e (2N + 1) <= 1 is equivalent to u <= 1 + 1 / 2N.
    thresholds = table.new_tensor([-1 - 1 / 2 ** (index + 1) for index in range(1, _POWER_COUNT)])
    return _Constants(*(tensor.to(device, dtype) for tensor in (offsets, table[:, :-1], thresholds)))

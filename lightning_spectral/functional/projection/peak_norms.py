"""The largest norm among each layer's matrices, where only a value above a threshold matters."""

import math

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.constants import get_random_vectors
from lightning_spectral.functional.linalg.lanczos import Lanczos
from lightning_spectral.functional.linalg.low_rank import matmul_row_blocked
from lightning_spectral.functional.projection.contraction import Contraction, compute_frobenius_norms
from lightning_spectral.functional.projection.polynomial import estimate_norms

_MAX_SQUARING_COUNT = 6
"""As in ``estimate_norms``."""
_TOLERANCE = 1.01
_LANCZOS_STEP_COUNT, _MIN_LANCZOS_ROWS = 12, 256
"""On a CPU, from this many rows on, the Lanczos steps take less time than the Gram matrix and two of its squares."""


def estimate_peak_norms(matrices: Tensor, contraction: Contraction, thresholds: Tensor) -> Tensor:
    """Estimate the largest norm in each of ``len(thresholds)`` consecutive groups of ``matrices``.

    A result under its threshold may be loose. Any other is from above, by at most 1% or a factor ``rows^(1/256)``,
    except for large real matrices on a CPU, whose estimates are from below.
    """
    if devices.is_launch_bound(matrices.device):
        return estimate_norms(matrices, contraction).view(len(thresholds), -1).amax(1)
    return _estimate_adaptively(matrices, contraction, thresholds[:, None]).amax(1)


def _estimate_adaptively(matrices: Tensor, contraction: Contraction, thresholds: Tensor) -> Tensor:
    """Square each Gram matrix only while its layer's result depends on it. It reads the values to decide that.

    With ``m_k`` the sum of the singular values' ``k``-th powers, ``(m_2k / m_k)^(1/k) <= norm <= m_2k^(1/2k)``.
    """
    # A complex matrix that multiplies from the left has each singular value twice.
    multiplicity_root, shape = math.sqrt(1 + contraction.is_complex), (len(thresholds), -1)
    scales = contraction.compute_norms(matrices)
    upper = scales.flatten().clone()
    indices = (upper.view(shape) > thresholds).flatten().nonzero()[:, 0]
    if not len(indices):
        return upper.view(shape)
    if contraction == Contraction() and matrices.shape[1] >= _MIN_LANCZOS_ROWS:
        upper[indices] = _estimate_by_lanczos(matrices if len(indices) == len(matrices) else matrices[indices])
        return upper.view(shape)
    lower, normalized = torch.zeros_like(upper), matrices[indices].div_(scales[indices])
    powers = contraction.multiply(normalized, normalized)
    for count in range(_MAX_SQUARING_COUNT + 1):
        norms = compute_frobenius_norms(powers).div_(multiplicity_root)
        roots = norms.flatten() ** (0.5 ** (count + 1))
        upper[indices] = upper_estimates = upper[indices] * roots
        lower[indices] = upper_estimates * roots
        required = torch.maximum(_TOLERANCE * lower.view(shape).amax(1, keepdim=True), thresholds)
        is_open = (upper.view(shape) > required).flatten()[indices]
        if count == _MAX_SQUARING_COUNT or not is_open.any():
            break
        indices, powers = indices[is_open], powers.div_(norms)[is_open]
        powers = torch.bmm(powers, powers.mT)
    return upper.view(shape)


def _estimate_by_lanczos(matrices: Tensor) -> Tensor:
    start = get_random_vectors(1, matrices.shape[1], matrices.dtype, matrices.device)
    lanczos = Lanczos(
        lambda rows: matmul_row_blocked(matmul_row_blocked(rows, matrices), matrices.mT),
        (start / start.norm()).expand(len(matrices), -1, -1),
        _LANCZOS_STEP_COUNT,
    )
    for _ in range(_LANCZOS_STEP_COUNT):
        lanczos.step()
    return lanczos.compute_ritz_values()[:, 0].sqrt()

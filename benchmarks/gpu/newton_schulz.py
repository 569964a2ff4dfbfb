"""The Newton-Schulz hard cap, written from its formula."""

import torch
from torch import Tensor

# The eight-step Polar Express schedule (Amsel et al., 2025), with its safety factor of 1.01.
_SIGN_COEFFICIENTS = (
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
    (1.8726, -1.2307, 0.3585),
    (1.8564, -1.2132, 0.3568),
    (1.8750, -1.2500, 0.3750),
)


def compute_matrix_sign(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    sign = (matrix / matrix.norm().clamp(min=1e-7)).to(dtype)
    for linear, cubic, quintic in _SIGN_COEFFICIENTS:
        gram = sign @ sign.mT
        sign = torch.addmm(sign, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), sign, beta=linear)
    return sign


def apply_hard_cap_(weight: Tensor, dtype: torch.dtype) -> None:
    """``min(s, 1) = (1 + s - |1 - s|) / 2`` for each singular value, with both signs from Newton-Schulz iterations."""
    sign = compute_matrix_sign(weight, dtype)
    difference = sign - weight
    absolute = (difference.to(dtype) @ compute_matrix_sign(difference, dtype).mT) @ sign
    weight.add_(sign).sub_(absolute).mul_(0.5)

"""Rounding corrected weights to the dtype that they are stored in."""

import math

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.operators.base import Factors

_SINGLE = torch.finfo(torch.float32)


def round_stochastically_(factors: Factors, dtype: torch.dtype, state: BucketState) -> None:
    """Round to ``dtype`` without bias. Rounding to nearest would undo a step's small correction in half precision.

    Values that ``dtype`` holds keep their bits, NaN stays NaN, and nothing is read from the device.
    """
    for factor in factors:
        if factor.dtype == dtype:
            continue
        values = torch.view_as_real(factor) if factor.is_complex() else factor
        precision, rng = torch.finfo(dtype), state.get_rng(factor.device)
        bit_count = round(math.log2(precision.eps / _SINGLE.eps))
        if precision.tiny == _SINGLE.tiny:
            round_mantissas_(values, bit_count, rng)
        else:
            # The offset moves the subnormal numbers of dtype to its lowest binade, which has the same spacing.
            offsets = values.abs().lt_(precision.tiny).mul_(precision.tiny).copysign_(values)
            round_mantissas_(values.add_(offsets), bit_count, rng)
            values.sub_(offsets).copysign_(offsets)


def round_mantissas_(values: Tensor, bit_count: int, rng: CounterRng) -> None:
    """Add a dither to the last ``bit_count`` bits of the float32 ``values (layers, rows, ...)``, and clear them.

    The dither is the XOR of one draw for each row and one for each column: uniform, and pairwise independent.
    """
    row_shape, column_shape, mask = values.shape[:2], values.shape[2:], (1 << bit_count) - 1
    draws = rng.draw_integers([row_shape.numel() + column_shape.numel()])
    rows, columns = (draws >> 32 - bit_count).bitwise_and_(mask).split([row_shape.numel(), column_shape.numel()])
    dither = rows.view(*row_shape, *[1] * len(column_shape)) ^ columns.view(column_shape)
    # CUDA's NaN has every mantissa bit set, and the dither would carry it over to zero.
    values.view(torch.int32).clamp_max_(2**31 - 1 - mask).add_(dither).bitwise_and_(~mask)

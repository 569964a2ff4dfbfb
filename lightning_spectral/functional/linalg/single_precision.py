"""Products in single precision whose rounding can be bounded. docs/maths.md derives the bounds."""

import math
import os

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import devices

RUN_LENGTH = 128
"""The number of terms that one matrix product may sum in an unknown order. Its rounding error grows with it."""

_BATCHED_RUNS = 8
_UNIT_ROUNDOFF = 2.0**-24
_PRECISION_OVERRIDES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


def is_single(values: Tensor) -> bool:
    return values.dtype in (torch.float32, torch.complex64)


def has_ieee_products(device: torch.device) -> bool:
    """Whether float32 products are known to run in float32, and not in TF32 or bfloat16."""
    return (
        not devices.is_launch_bound(device)
        and torch.backends.mkl.is_available()
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        and not any(name in os.environ for name in _PRECISION_OVERRIDES)
    )


def is_in_range(traces: Tensor) -> bool:
    """Whether Gram matrices with these traces, and their squares, stay far from overflow and underflow."""
    return bool(((traces > 2.0**-30) & (traces < 2.0**30)).all())


def bound_relative_error(roundings: int, is_complex: bool) -> float:
    """A ``g`` with ``|error| <= g sum |x_i y_i|`` for an inner product whose terms are rounded ``roundings`` times."""
    error = roundings * _UNIT_ROUNDOFF * (math.sqrt(8) if is_complex else 1)
    return 1.01 * error / (1 - 2 * error)


def count_roundings(length: int, run_length: int) -> int:
    """The maximum number of times that ``matmul_pairwise`` rounds one of ``length`` terms."""
    run_count = -(-length // run_length)
    return min(length, run_length) + min(run_count, _BATCHED_RUNS) - 1 + ((run_count - 1) // _BATCHED_RUNS).bit_length()


def matmul_pairwise(left: Tensor, right: Tensor, run_length: int = RUN_LENGTH) -> Tensor:
    """``left @ right`` for batches of matrices. In single precision, runs of terms are added up pairwise."""
    count, _, length = left.shape
    if length <= run_length or not is_single(left):
        # Autocast leaves a call with ``out`` alone.
        return torch.bmm(left, right, out=left.new_empty(0))
    run_count = -(-length // run_length)
    if count == 1 and run_count <= _BATCHED_RUNS and length == run_count * run_length:
        # A batch parallelizes over threads better than one small product.
        left_runs = left[0].unflatten(1, (run_count, run_length)).transpose(0, 1)
        right_runs = right[0].unflatten(0, (run_count, run_length))
        return matmul_pairwise(left_runs, right_runs, run_length).sum(0, keepdim=True)
    split = run_length << ((run_count - 1).bit_length() - 1)
    head = matmul_pairwise(left[:, :, :split], right[:, :split], run_length)
    return head.add_(matmul_pairwise(left[:, :, split:], right[:, split:], run_length))

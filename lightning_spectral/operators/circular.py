"""A strided convolution with circular padding, over every input size. docs/maths.md derives its bound."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.operators.base import Factors
from lightning_spectral.operators.convolution import Convolution

_ROUNDING_FACTOR = 1 + 1e-6
"""Covers the float64 rounding of the SVD and of the weighted taps, and singular values under ``_ZERO_TOLERANCE``."""
_ZERO_TOLERANCE = 1e-12


class Seam(NamedTuple):
    """How an axis wraps around when the stride does not divide the input size.

    The last window is then not ``stride`` inputs from the first. Only its last ``overlap`` taps can read the same
    inputs as the first window does.
    """

    stride: int
    overlap: int

    @property
    def channel_factor(self) -> int:
        """The maximum factor by which the number of input channels grows."""
        return self.stride + self.overlap


@dataclass(frozen=True, kw_only=True)
class CircularConvolution(Convolution):
    """A stride-1 convolution with more input channels, whose norm is at least the strided layer's at every size.

    ``seams`` has an entry for each axis. ``stride`` is 1 where that is not None.
    """

    seams: tuple[Seam | None, ...]

    @property
    @override
    def key(self) -> str:
        return f"Circular{super().key} {[seam and tuple(seam) for seam in self.seams]}"

    @override
    def compute_taps(self, kernel: Tensor) -> Tensor:
        for axis, seam in enumerate(self.seams, 3):
            if seam:
                weights = _compute_tap_weights(seam, kernel.shape[axis], kernel.dtype, kernel.device)
                kernel = (kernel.unsqueeze(3) * weights.view(len(weights), *_get_axis_shape(axis, kernel))).flatten(
                    2, 3
                )
        return super().compute_taps(kernel)

    @override
    def bound(self, factors: Factors, cap: Tensor | None = None, grid: Sequence[int] | None = None) -> Tensor:
        cap = None if cap is None else cap / (_ROUNDING_FACTOR + 1e-12)
        return _ROUNDING_FACTOR * super().bound((upcast(factors[0]),), cap, grid)

    @override
    def count_materialized_entries(self, shapes: Sequence[Sequence[int]]) -> int:
        return super().count_materialized_entries(shapes) * math.prod(
            seam.channel_factor for seam in self.seams if seam
        )


def _get_axis_shape(axis: int, kernel: Tensor) -> list[int]:
    return [-1 if other == axis else 1 for other in range(3, kernel.ndim)]


@functools.cache
def _compute_tap_weights(seam: Seam, tap_count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``F (rows, tap_count)``, such that ``F^T F`` dominates the mask of taps that can read one input."""
    # A tensor that was made in inference mode could not take part in a later fit.
    with torch.inference_mode(False), torch.device("cpu"):
        index, overlap = torch.arange(tap_count), seam.overlap
        phases = index % seam.stride == torch.arange(seam.stride)[:, None]
        lags = index[-overlap:] - index[:overlap, None]
        left, values, right = torch.linalg.svd(((lags >= tap_count - overlap) & (lags % seam.stride != 0)).double())
        pairs = values.new_zeros(overlap, tap_count)
        pairs[:, :overlap] += left.T
        pairs[:, -overlap:] += right
        pairs *= (values[:, None] / 2).sqrt()
        return torch.cat([phases.double(), pairs[values > _ZERO_TOLERANCE]]).to(device, dtype)

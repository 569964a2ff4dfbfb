"""The Frobenius norm of each matrix's update, which bounds its spectral norm, from a snapshot of the weights.

The snapshot of a convolution is a copy, which shows the change at each frequency: training changes a few frequencies
much more than the rest. That of a large matrix is a count sketch, which gives an estimate.
"""

import functools
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from lightning_spectral.control.subspace_clip.selection import Array
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.operators.base import Factors, SupportsClip, broadcast_per_layer

_MAX_COPIED_ENTRIES = 1 << 12
_ENTRIES_PER_SUM = 13
"""A prime, so that the entries of one sum rarely share a column."""
_MIN_SEGMENT_COUNT, _SKETCH_MARGIN = 128, 1.15
"""Each segment has its own signs. The margin is two standard errors for a change that is constant in each segment."""

type Snapshot = list[tuple[Tensor, ...]]
"""One tuple, with a tensor for each factor. Checkpoints store it."""


def take_snapshot(factors: Factors, matrix_count: int) -> Snapshot:
    return [tuple(map(torch.clone if matrix_count > 1 else _compute_sketch, factors))]


def is_comparable(current: Snapshot, previous: Snapshot) -> bool:
    """False if ``previous`` is empty, or is a stored one with another layout."""
    return len(previous) == 1 and [x.shape for x in current[0]] == [x.shape for x in previous[0]]


def estimate_update_norms(
    operator: SupportsClip, factors: Factors, current: Snapshot, previous: Snapshot, caps: Array
) -> Array:
    """The norm of each matrix's change between two snapshots, over ``caps (layers, 1)``.

    The result is ``(layers, matrices)``, and is not finite if a weight is not.
    """
    changes = tuple(map(torch.sub, current[0], previous[0], strict=True))
    if changes[0].ndim > 2:
        # Dividing by the caps first keeps squares in the range of float32.
        scales = broadcast_per_layer(torch.from_numpy(1 / caps).to(changes[0].device), changes[0])
        return operator.compute_change_norms(tuple(change.mul_(scales) for change in changes)).numpy(force=True)
    norms = np.zeros_like(caps)
    for change, constant in zip(changes, operator.compute_lipschitz_constants(factors), strict=True):
        scale = constant.numpy(force=True) if isinstance(constant, Tensor) else constant
        norms[:, 0] += _SKETCH_MARGIN * scale * compute_row_norms(change).numpy(force=True)
    return norms / caps


def _compute_sketch(factor: Tensor) -> Tensor:
    """``(layers, size)``: randomly signed sums that include each entry once, which about preserve a Frobenius norm."""
    layer_count, entry_count = len(factor), math.prod(factor.shape[1:])
    if entry_count <= _MAX_COPIED_ENTRIES:
        return factor.flatten(1).clone()
    signs = _get_signs(layer_count, entry_count, factor.dtype, factor.device)
    segments = factor.reshape(len(signs), 1, -1)
    sum_count, remainder_count = divmod(segments.shape[2], _ENTRIES_PER_SUM)
    summed, remainders = segments.split_with_sizes([sum_count * _ENTRIES_PER_SUM, remainder_count], 2)
    sums = torch.bmm(signs, summed.view(len(signs), _ENTRIES_PER_SUM, sum_count))
    return torch.cat([sums, remainders], 2).view(layer_count, -1)


@functools.lru_cache(maxsize=256)
def _get_signs(layer_count: int, entry_count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One row for each segment of each layer. All layers have the same, so a snapshot survives regrouping."""
    segment_count = next(count for count in itertools.count(_MIN_SEGMENT_COUNT) if entry_count % count == 0)
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(2, (segment_count, 1, _ENTRIES_PER_SUM), generator=generator, device="cpu")
    return (2 * bits - 1).repeat(layer_count, 1, 1).to(device, dtype)

"""Whether to apply a Kronecker sum through its factors or by forming ``W``. Costs are in multiply-adds.

The forward pass is modelled. The backward pass costs about twice as much on either route, so it changes no decision.
"""

from typing import NamedTuple

from torch import Tensor

from lightning_spectral.functional.kronecker.factors import get_dense_shape
from lightning_spectral.functional.kronecker.product import count_multiply_adds, count_transferred_entries
from lightning_spectral.functional.linalg.devices import is_launch_bound


class DeviceCosts(NamedTuple):
    """The number of multiply-adds that a large product performs in the time of each operation.

    Attributes:
        entry: Reading or writing one entry of an intermediate tensor.
        launch: Launching one kernel. The factors need one more than forming ``W``.
    """

    entry: int
    launch: int


CPU_COSTS = DeviceCosts(entry=17, launch=1_000_000)
"""Fitted to float32 timings on one AVX2 core, and rounded in favour of forming ``W``."""
ACCELERATOR_COSTS = DeviceCosts(entry=300, launch=3_000_000_000)
"""From nominal rates in bfloat16: 4e14 multiply-adds and 1.4e12 entries a second, and 8 microseconds a launch."""


def is_dense_faster(A: Tensor, B: Tensor, row_count: int) -> bool:
    """Whether forming ``W`` and multiplying ``row_count`` vectors by it is faster than two thin products."""
    costs = ACCELERATOR_COSTS if is_launch_bound(A.device) else CPU_COSTS
    rows, columns = get_dense_shape(A, B)
    # Forming W takes a product over the summands, then a copy into another layout.
    dense_cost = rows * columns * (A.shape[-3] + 2 * costs.entry + row_count)
    vector_cost = count_multiply_adds(A, B) + costs.entry * count_transferred_entries(A, B)
    return dense_cost <= row_count * vector_cost + costs.launch

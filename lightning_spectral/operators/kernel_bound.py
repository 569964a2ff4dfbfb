"""A proven bound on a zero-padded convolution, from its kernel and geometry."""

import math
from collections.abc import Sequence

from torch import Tensor

from lightning_spectral.operators.base import stack_weights
from lightning_spectral.operators.geometry import (
    Axis,
    count_frequencies,
    create_operator,
    get_embedding_period,
    parse_input_size,
)

_MAX_FREQUENCIES = 1 << 18
"""An input size with more frequencies gets the bound for every size."""


def convolution_bound(
    weight: Tensor,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    input_size: int | Sequence[int] | None = None,
    transposed: bool = False,
) -> Tensor:
    """``spectral_bound`` of the zero-padded convolution with this weight and geometry.

    It holds for any amount of zero padding. A weight that is not finite gives NaN.

    Args:
        weight: The kernel as PyTorch stores it: ``(out, in / groups, *size)``, or ``(in, out / groups, *size)`` if
            ``transposed``.
        stride: One for each spatial axis.
        dilation: One for each spatial axis.
        groups: The number of channel groups.
        input_size: The spatial input size, such as ``(32, 32)``. None bounds every size at once.
        transposed: Whether it is a transposed convolution.
    """
    axes = [Axis(*axis) for axis in zip(weight.shape[2:], stride, dilation, strict=True)]
    grid = None if input_size is None else get_embedding_grid(axes, parse_input_size(input_size, len(axes)), transposed)
    return bound_on_grid(axes, groups, stack_weights([weight], 1), grid)[0]


def bound_on_grid(axes: Sequence[Axis], groups: int, kernel: Tensor, grid: Sequence[int] | None) -> Tensor:
    return create_operator(axes, groups).bound(
        (kernel,), grid=grid if math.prod(grid or ()) <= _MAX_FREQUENCIES else None
    )


def get_embedding_grid(axes: Sequence[Axis], sizes: Sequence[int], transposed: bool) -> list[int]:
    return [
        count_frequencies(axis, get_embedding_period(axis, n, transposed)) for axis, n in zip(axes, sizes, strict=True)
    ]

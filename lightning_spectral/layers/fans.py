"""How many input and output entries each use of a weight has, which converts an operator norm to an RMS-to-RMS one."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from lightning_spectral.layers.parts import get_group_count, read_orientation
from lightning_spectral.operators.convolution import Convolution
from lightning_spectral.operators.diagonal import Diagonal
from lightning_spectral.operators.geometry import get_axes
from lightning_spectral.operators.registry import CONVOLUTIONS, EMBEDDINGS, Weight


class Fans(NamedTuple):
    """The numbers of entries that one part of a weight reads and writes; for a convolution, per stride."""

    fan_in: int
    fan_out: int


@dataclass(eq=False)
class WeightUse:
    """One module's use of a weight. A tied weight has several, whose fans can differ."""

    name: str
    module: nn.Module
    weight: Weight

    def compute_fans(self, tensors: Sequence[Tensor]) -> Fans:
        """The fans of each part. ``tensors`` are the weight, or its factors."""
        module, operator, part_count = self.module, self.weight.operator, len(self.weight.parts)
        if isinstance(operator, Diagonal):
            return Fans(1, 1)
        shapes, stack_size = [tensor.shape for tensor in tensors], self.weight.stack_size or 1
        if len(shape := operator.get_weight_shape(shapes)) > operator.get_factor_ndims()[0] and self.weight.stack_size:
            shape, stack_size = shape[1:], 1
        rows, columns = shape[0] // stack_size, shape[1]
        is_own_weight, group_count, stride = self.weight.attribute == "weight", get_group_count(module, self.weight), 1
        if isinstance(operator, Convolution):
            # The operator's stride only bounds the norm, and can be below the one that the module applies.
            is_standard = isinstance(module, CONVOLUTIONS) and is_own_weight
            stride = math.prod([axis.stride for axis in get_axes(module)] if is_standard else operator.stride)
        fan_in, fan_out = columns * group_count * stride, rows
        if fan_in != fan_out or isinstance(module, EMBEDDINGS):  # Otherwise the orientation has no effect.
            fan_in, fan_out = (fan_out, fan_in) if self._is_transposed else (fan_in, fan_out)
        if isinstance(module, EMBEDDINGS) and is_own_weight and self._is_transposed:
            fan_in = 1  # A lookup is a product with a one-hot vector, of which one entry counts.
        # A part reads only the input channels of the groups that it writes.
        return Fans(fan_in // min(part_count, group_count), fan_out // part_count)

    @functools.cached_property
    def _is_transposed(self) -> bool:
        transposed, error = read_orientation(self.module, self.weight, "scaling='rms' depends on its orientation")
        if error:
            raise ValueError(f"Layer {self.name!r} cannot be capped: {error}.")
        return transposed

"""A compact copy of a bucket's weights on the host, and the norm of their change since."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_spectral.analysis.comparison import compute_update
from lightning_spectral.layers.bucket import find_finite_layers, view_as_real
from lightning_spectral.operators.base import Factors, Operator, broadcast_per_layer

_MAX_CODE = torch.iinfo(torch.int16).max


@dataclass
class WeightSnapshot:
    """Two bytes for each real entry. An entry's error is at most ``1 / 65534`` of the largest in its layer.

    Attributes:
        codes: For each factor, its entries in units of ``steps``.
        steps: For each factor, each layer's quantization step.
    """

    codes: Factors
    steps: Factors

    @classmethod
    def from_factors(cls, factors: Factors) -> WeightSnapshot:
        reals = list(map(view_as_real, factors))
        steps = [x.flatten(1).abs().amax(1).div(_MAX_CODE).clamp(min=torch.finfo(x.dtype).tiny) for x in reals]
        codes = ((x / broadcast_per_layer(step, x)).round_().short() for x, step in zip(reals, steps, strict=True))
        return cls(tuple(x.cpu() for x in codes), tuple(x.cpu() for x in steps))

    def estimate_update_norms(self, operator: Operator, factors: Factors) -> list[float]:
        """The operator norm of each layer's change from the snapshot to ``factors``; NaN if either is not finite."""
        previous = tuple(map(_dequantize, self.codes, self.steps, factors, strict=True))
        operator, change = compute_update(operator, factors, operator, previous)
        is_finite = find_finite_layers(change)
        norms = operator.estimate_norms(tuple(x.nan_to_num_(0, 0, 0) for x in change))
        return norms.masked_fill(~is_finite, torch.nan).tolist()


def _dequantize(codes: Tensor, steps: Tensor, like: Tensor) -> Tensor:
    values = codes.to(like.device).to(steps.dtype)
    values *= broadcast_per_layer(steps.to(like.device), values)
    return torch.view_as_complex(values) if like.is_complex() else values

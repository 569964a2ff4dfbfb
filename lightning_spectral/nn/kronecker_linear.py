"""A linear layer whose weight is a sum of Kronecker products."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Self, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental import symbolic_shapes

from lightning_spectral.functional.kronecker.cost_model import is_dense_faster
from lightning_spectral.functional.kronecker.sums import apply_kronecker, fit_kronecker_sum, materialize_kronecker
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.nn import checks
from lightning_spectral.nn.dense_layers import get_dense_weight, get_unsupported_reason
from lightning_spectral.nn.factor_shapes import choose_factor_shapes, get_shape_warning, parse_factor_shapes

_MAX_IMPLICIT_ENTRIES = 2**28
_DYNAMIC_ROW_COUNT = 4096
"""The batch size that is assumed in a graph that serves every batch size."""


class KroneckerLinear(nn.Module):
    """``y = x W^T + bias`` with ``W = sum_l A[l] (x) B[l]``, in place of an ``nn.Linear``.

    The parameters are ``A (summands, p, q)``, ``B (summands, r, s)`` and ``bias``. The entries of ``W`` start with
    the variance that ``nn.Linear`` gives them. ``W`` is materialized only where that is faster.

    Args:
        in_features: The input's size, ``q * s``.
        out_features: The output's size, ``p * r``.
        summands: The number of Kronecker products.
        bias: Whether to add a learnt bias.
        factor_shapes: ``((p, q), (r, s))``. The default has the fewest parameters.
        device: The parameters' device.
        dtype: The parameters' dtype.

    Example:
        >>> layer = KroneckerLinear(768, 3072)
        >>> layer.factor_shapes, layer(torch.ones(5, 768)).shape
        (((64, 24), (48, 32)), torch.Size([5, 3072]))
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        summands: int = 4,
        bias: bool = True,
        *,
        factor_shapes: Sequence[Sequence[int]] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checks.require_count(in_features, "in_features")
        self.out_features = checks.require_count(out_features, "out_features")
        self.summands = checks.require_count(summands, "summands")
        if factor_shapes is None:
            self.factor_shapes = choose_factor_shapes(self.in_features, self.out_features)
            if message := get_shape_warning(self.factor_shapes, self.summands):
                warnings.warn(message, stacklevel=2)
        else:
            self.factor_shapes = parse_factor_shapes(factor_shapes, self.in_features, self.out_features)
        self.A = nn.Parameter(torch.empty(self.summands, *self.factor_shapes[0], device=device, dtype=dtype))
        self.B = nn.Parameter(torch.empty(self.summands, *self.factor_shapes[1], device=device, dtype=dtype))
        initial_bias = nn.Parameter(torch.empty(self.out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", initial_bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize the factors and the bias."""
        std = (3 * self.in_features * self.summands) ** -0.25
        nn.init.normal_(self.A, std=std)
        nn.init.normal_(self.B, std=std)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -(self.in_features**-0.5), self.in_features**-0.5)

    @classmethod
    def from_linear(
        cls, linear: nn.Module, summands: int = 4, *, factor_shapes: Sequence[Sequence[int]] | None = None
    ) -> Self:
        """The Kronecker sum nearest, in the Frobenius norm, to an ``nn.Linear`` or a Hugging Face ``Conv1D``.

        It has a copy of the bias, and the same device, dtype, ``requires_grad`` and ``training``. Neither ``linear``
        nor the global RNG state changes.
        """
        if reason := get_unsupported_reason(linear):
            raise ValueError(f"`linear` {reason}.")
        weight = get_dense_weight(linear).detach()
        layer = cls(weight.shape[1], weight.shape[0], summands, False, factor_shapes=factor_shapes, device="meta")
        source = weight.to(get_work_device(weight.device))
        A, B = (layer.A, layer.B) if weight.is_meta else fit_kronecker_sum(source, summands, layer.factor_shapes[0])
        requires_grad = linear.get_parameter("weight").requires_grad
        layer.A, layer.B = (
            nn.Parameter(x.to(weight.dtype).to(weight.device).contiguous(), requires_grad) for x in (A, B)
        )
        layer.bias = None if linear.bias is None else deepcopy(linear.get_parameter("bias"))
        return layer.train(linear.training)

    def to_dense(self) -> Tensor:
        """Materialize ``W``, of shape ``(out_features, in_features)``. Gradients reach the factors."""
        return materialize_kronecker(self.A, self.B)

    @property
    def weight(self) -> Tensor:
        """``W``, materialized at each access, for modules that read a child's weight. Writes have no effect."""
        if self.in_features * self.out_features > _MAX_IMPLICIT_ENTRIES:
            raise RuntimeError(
                f"Reading `.weight` would materialize a {self.out_features} x {self.in_features} matrix, above the "
                f"limit of {_MAX_IMPLICIT_ENTRIES:,} entries. Use the factors `.A` and `.B`, or call `.to_dense()`."
            )
        return self.to_dense()

    @override
    def forward(self, x: Tensor) -> Tensor:
        # nn.TransformerEncoder makes nested tensors of padded batches in evaluation.
        if x.is_nested or (x.shape[-1:] == (self.in_features,) and self._is_dense_faster(x)):
            return F.linear(x, self.to_dense(), self.bias)
        y = apply_kronecker(self.A, self.B, x)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _is_dense_faster(self, x: Tensor) -> bool:
        if self.in_features * self.out_features > _MAX_IMPLICIT_ENTRIES:
            return False
        row_count = x.numel() // self.in_features
        # A comparison with a symbolic size would restrict the graph to the batch sizes on one side of it.
        if torch.compiler.is_compiling() and not symbolic_shapes.has_static_value(row_count):
            row_count = _DYNAMIC_ROW_COUNT
        return is_dense_faster(self.A, self.B, row_count)

    @override
    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, summands={self.summands}, "
            f"factor_shapes={self.factor_shapes}, bias={self.bias is not None}"
        )

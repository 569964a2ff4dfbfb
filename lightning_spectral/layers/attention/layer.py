"""The tensors that determine one attention's logits."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_spectral.layers.layer import DTYPES
from lightning_spectral.nn.dense_layers import get_dense_class
from lightning_spectral.nn.patterns import format_class_name
from lightning_spectral.nn.quantized import is_quantized
from lightning_spectral.operators.adapters import is_adapter
from lightning_spectral.operators.attention import (
    Attention,
    Normalization,
    UnsupportedAttentionError,
    describe_normalization,
    require_forward,
    unwrap_module,
)


@dataclass(frozen=True, eq=False)
class Projection:
    """The queries or the keys: the outputs ``rows`` of a dense layer, which index the axis ``axis`` of ``weight``."""

    weight: Tensor
    bias: Tensor | None
    axis: int
    rows: range
    is_scalable: bool

    @property
    def parameters(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """An ``Attention`` of a model. ``name`` is that of the module that holds its query projection."""

    name: str
    norm: Normalization
    query: Projection
    key: Projection
    head_size: int
    scale: float
    rotary: bool

    @property
    def parameters(self) -> list[Tensor]:
        tensors = (*self.query.parameters, *self.key.parameters, self.norm.weight, self.norm.bias)
        return list({id(tensor): tensor for tensor in tensors if tensor is not None}.values())

    @property
    def is_scalable(self) -> bool:
        return self.query.is_scalable or self.key.is_scalable

    def restrict_scaling(self, parameter_ids: Set[int]) -> Self:
        """A copy in which a projection is scalable only if its weight and its bias are in ``parameter_ids``."""
        query, key = (
            replace(x, is_scalable=x.is_scalable and parameter_ids >= set(map(id, x.parameters)))
            for x in (self.query, self.key)
        )
        return replace(self, query=query, key=key)

    def replace_parameters(self, tensors: Mapping[int, Tensor]) -> Self:
        """A copy on other versions of its parameters, such as their average. ``tensors`` has them by ``id``."""

        def replace_in(holder: Any) -> Any:
            weight, bias = (tensors.get(id(tensor), tensor) for tensor in (holder.weight, holder.bias))
            return replace(holder, weight=weight, bias=bias)

        return replace(self, norm=replace_in(self.norm), query=replace_in(self.query), key=replace_in(self.key))


def create_attention_layer(name: str, attention: Attention, is_selected: tuple[bool, bool]) -> AttentionLayer:
    """``is_selected`` is for the query and the key projection. Raises ``UnsupportedAttentionError``."""
    norm, head_size = describe_normalization(attention.norm), attention.head_size
    query = _read_projection(attention.query, attention.query_rows, is_selected[0])
    key = _read_projection(attention.key, attention.key_rows, is_selected[1])
    layer = AttentionLayer(name, norm, query, key, head_size, attention.scale or head_size**-0.5, attention.rotary)
    for tensor in (norm.weight, norm.bias):
        _require_parameter(tensor, "normalization")
    widths = {(x.weight.shape[1 - x.axis],) for x in (query, key)}
    if len(shapes := widths | {tuple(x.shape) for x in (norm.weight, norm.bias) if x is not None}) > 1:
        raise UnsupportedAttentionError(f"its normalization and projections have different widths, {sorted(shapes)}")
    if not (query.rows and key.rows) or len(key.rows) % head_size or len(query.rows) % len(key.rows):
        raise UnsupportedAttentionError(
            f"its {len(query.rows)} query and {len(key.rows)} key features are not groups of heads of size {head_size}"
        )
    if query.weight is key.weight and (query.rows[0] in key.rows or key.rows[0] in query.rows):
        raise UnsupportedAttentionError("its query and key rows overlap (see `query_rows` and `key_rows`)")
    return layer


def _read_projection(module: Any, rows: slice | None, is_selected: bool) -> Projection:
    module = unwrap_module(module)
    kind = format_class_name(type(module))
    if is_adapter(type(module)):
        raise UnsupportedAttentionError(
            "its query or key projection has a peft adapter, and scaling a head would change the frozen base weight "
            "(merge the adapter first, with merge_and_unload())"
        )
    if isinstance(module, nn.MultiheadAttention) and module.in_proj_weight is not None:
        weight, bias, axis = module.in_proj_weight, module.in_proj_bias, 0
    elif base := get_dense_class(module):
        require_forward(module, base)
        weight, bias, axis = module.weight, module.bias, int(base is not nn.Linear)
    else:
        raise UnsupportedAttentionError(f"its query or key projection is a {kind}, not an nn.Linear or a Conv1D")
    for tensor in (weight, bias):
        _require_parameter(tensor, "query or key projection")
    return Projection(weight, bias, axis, range(weight.shape[axis])[rows or slice(None)], is_selected)


def _require_parameter(tensor: Tensor | None, owner: str) -> None:
    if tensor is None:
        return
    if not isinstance(tensor, nn.Parameter):
        raise UnsupportedAttentionError(f"its {owner} has a weight that is computed, and not a parameter")
    if is_lazy(tensor) or tensor.is_meta:
        raise UnsupportedAttentionError(f"its {owner} is lazy or on the meta device, so it has no values")
    if is_quantized(tensor) or tensor.dtype not in DTYPES or tensor.is_complex():
        raise UnsupportedAttentionError(f"its {owner} is quantized or complex")

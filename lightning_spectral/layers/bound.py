"""A proven bound on one layer's norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_spectral.layers.adapters import describe_module
from lightning_spectral.layers.forward_tracing import replaces_forward
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.layer_options import DEFAULT_LAYER_OPTIONS, LayerOptions
from lightning_spectral.layers.selection import raise_if_errors
from lightning_spectral.layers.shards import gather_full_tensor
from lightning_spectral.nn.patterns import format_class_name
from lightning_spectral.operators.base import stack_weights
from lightning_spectral.operators.circular import CircularConvolution
from lightning_spectral.operators.geometry import count_frequencies, create_operator, get_axes, parse_input_size
from lightning_spectral.operators.kernel_bound import bound_on_grid, get_embedding_grid
from lightning_spectral.operators.registry import CONVOLUTIONS


def spectral_bound(
    layer: nn.Module, input_size: int | Sequence[int] | None = None, *, split: list[str | None] | None = None
) -> Tensor:
    """A proven upper bound on a layer's l2 operator norm, bias aside, as a 0-d float64 tensor.

    It is within 1% of the exact norm for a matrix, and within 2% for a convolution with zero padding. For attention and
    recurrent layers it is the largest bound among their matrices, which ``audit`` lists one by one. The result is on
    the layer's device, or on the CPU if that device has no float64.

    Args:
        layer: A supported layer.
        input_size: A convolution's spatial input size, such as ``(32, 32)``. None bounds every size at once.
        split: The names of equal blocks of outputs, with None for a block to leave out. The largest bound is returned.

    Raises:
        ValueError: If the layer is not supported or its weight is not finite.
    """
    options = LayerOptions.parse(None if split is None else {"*": split}, include_normalization=True)
    bounds = [_bound_layer(described, input_size) for described in _get_readable_layers(layer, options)]
    bound = bounds[0] if len(bounds) == 1 else torch.stack(bounds).max()
    if math.isnan(bound.item()):
        name = format_class_name(type(layer))
        raise ValueError(f"The weight of this {name} holds NaN or infinity, so it has no norm.")
    return bound


def _get_readable_layers(module: Any, options: LayerOptions = DEFAULT_LAYER_OPTIONS) -> list[Layer]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"spectral_bound takes a layer, such as nn.Linear, not a {type(module).__name__}.")
    layers = describe_module(module, "", options)
    if not layers:
        if compiled := module._modules.get("_orig_mod"):
            return _get_readable_layers(compiled, options)
        raise ValueError(
            f"{format_class_name(type(module))} is not a supported layer. "
            "Use audit or lipschitz_bound for a whole model, or see register_layer."
        )
    if isinstance(module, nn.MultiheadAttention):
        layers += _get_readable_layers(module.out_proj)
    if reasons := {layer.unreadable_reason: None for layer in layers if not layer.readable}:
        raise_if_errors(f"{format_class_name(type(module))} cannot be bounded", reasons)
    return layers


def _bound_layer(layer: Layer, input_size: int | Sequence[int] | None) -> Tensor:
    # The factors are detached and autocast cannot reach a proof, so neither it nor autograd has to be disabled.
    count = len(layer.names)
    factors = tuple(
        [stack_weights([layer.grid.to_row_blocks(gather_full_tensor(tensor))], count) for tensor in layer.get_tensors()]
    )
    bounds = None if input_size is None else _bound_at_size(layer, factors[0], input_size)
    bounds = layer.operator.bound(factors) if bounds is None else bounds
    return bounds.squeeze() if count == 1 else bounds.max()


def _bound_at_size(layer: Layer, kernel: Tensor, input_size: int | Sequence[int]) -> Tensor | None:
    """A bound that holds at this size alone, if the layer has one."""
    module: Any = layer.module
    base = next((base for base in CONVOLUTIONS if isinstance(module, base)), None)
    if base is None:
        return None
    axes = get_axes(module)
    sizes = parse_input_size(input_size, len(axes))
    # An overridden forward may resize the input first.
    if replaces_forward(module, base) or layer.operator != create_operator(axes, module.groups, module.padding_mode):
        return None
    if module.padding_mode == "zeros" or not any(axis.before + axis.after for axis in axes):
        grid = get_embedding_grid(axes, sizes, module.transposed)
    elif module.padding_mode == "circular" and not any(axis.has_excess_padding for axis in axes):
        axes = [axis._replace(stride=1) if size % axis.stride else axis for axis, size in zip(axes, sizes, strict=True)]
        grid = list(map(count_frequencies, axes, sizes, strict=True))
    else:
        return None
    bounds = bound_on_grid([axis._replace(before=0, after=0) for axis in axes], module.groups, kernel, grid)
    if isinstance(layer.operator, CircularConvolution):
        # At a size that the stride does not divide, the bound for every size can be the tighter one.
        return bounds.minimum(layer.operator.bound((kernel,)))
    return bounds

"""Tracing the overridden ``forward`` of a subclass of ``Linear`` or of a convolution."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.layers.computed import is_bias, isolate_state
from lightning_spectral.operators.geometry import expand_per_axis, get_axes
from lightning_spectral.operators.registry import CONVOLUTIONS

_PLAIN_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation")
_PRODUCTS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys((F.linear, F.conv1d, F.conv2d, F.conv3d), _PLAIN_ARGUMENTS),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _TRANSPOSED_ARGUMENTS),
}
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)

# Large enough to trigger a clamp or a renormalisation.
_NOISE_SCALE = 1024.0

Source = Callable[[torch.Size], Tensor]


class ForwardKind(enum.Enum):
    """What a ``forward`` applies: its own weight, a function of its weights, or something that is not one product."""

    OWN_WEIGHT = enum.auto()
    COMPUTED_WEIGHT = enum.auto()
    UNKNOWN = enum.auto()


def replaces_forward(layer: nn.Module, base: type) -> bool:
    """Whether ``layer`` runs other code than ``base``, for which its rule was written."""
    for name in ("forward", "_conv_forward"):
        if name in vars(layer) or (
            type(layer) is not base and getattr(type(layer), name, None) is not getattr(base, name, None)
        ):
            return True
    return False


def trace_forward(layer: Any) -> ForwardKind:
    """Whether ``forward`` is one product with the layer's stated geometry.

    Around the product it may reorder entries, drop them and add zeros, none of which increases a norm. The trace uses
    random weights, so that it also detects a branch that is initialized to zero.
    """
    if not isinstance(layer, (nn.Linear, *CONVOLUTIONS)):
        return ForwardKind.UNKNOWN
    like = next(layer.parameters(), torch.empty(0))
    dtype = torch.complex64 if like.is_complex() else torch.float32
    generator = torch.Generator(get_work_device(like.device))

    def create_noise(shape: torch.Size) -> Tensor:
        noise = torch.randn(shape, generator=generator, dtype=dtype, device=generator.device)
        return _NOISE_SCALE * noise.to(like.device)

    def create_indices(shape: torch.Size) -> Tensor:
        return torch.arange(1, math.prod(shape) + 1, device=like.device).view(shape).to(dtype)

    try:
        with isolate_state(layer, lambda name, tensor: create_noise(tensor.shape) * (not is_bias(name))):
            parameter = layer.weight
            before = parameter.clone()
            # Two sizes, since padding can depend on the size.
            sources = create_indices, create_noise
            pairs = [[_run_forward(layer, source, extra_size) for source in sources] for extra_size in (0, 1)]
            weights = [trace.call["weight"] for pair in pairs for trace in pair]
            is_constant = all(torch.allclose(weight, weights[0], equal_nan=True) for weight in weights)
            is_product = all(_is_product(layer, *pair) for pair in pairs)
            if not (is_constant and is_product and weights[0].shape == parameter.shape):
                return ForwardKind.UNKNOWN
            is_unchanged = all(weight.is_set_to(parameter) for weight in weights) and torch.equal(parameter, before)
    except Exception:  # The user's forward needs a different input, or is not one product.
        return ForwardKind.UNKNOWN
    return ForwardKind.OWN_WEIGHT if is_unchanged else ForwardKind.COMPUTED_WEIGHT


def compute_applied_weight(layer: nn.Module) -> tuple[Tensor]:
    """The weight in the one product of a ``forward`` that passed ``trace_forward``."""
    like = next(layer.parameters(), torch.empty(0))
    with isolate_state(layer):
        trace = _run_forward(layer, lambda shape: torch.zeros(shape, dtype=like.dtype, device=like.device))
    return (trace.call["weight"],)


class _Trace(NamedTuple):
    """The input and output of one ``forward``, and the arguments and placeholder result of its one product."""

    inputs: Tensor
    call: dict[str, Any]
    result: Tensor
    output: Tensor


class _ProductInterceptor(TorchFunctionMode):
    """Records each product, and returns a tensor from ``source`` instead of computing it."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source
        self.calls: list[tuple[dict[str, Any], Tensor]] = []

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Only the input of a Linear has three axes here, so a product of weights is left to be computed.
        if func in _MATMULS and [argument.ndim for argument in args] == [3, 2]:
            func, args = F.linear, (args[0], args[1].T)
        if func not in _PRODUCTS:
            return func(*args, **kwargs)
        call = dict(zip(_PRODUCTS[func], args, strict=False)) | kwargs
        on_meta = {key: torch.empty(v.shape, device="meta") if isinstance(v, Tensor) else v for key, v in call.items()}
        result = self.source(func(**on_meta).shape)
        self.calls.append((call | {"input": call["input"].clone()}, result))
        return result.clone()


def _run_forward(layer: Any, source: Source, extra_size: int = 0) -> _Trace:
    if isinstance(layer, nn.Linear):
        shape = [2, 2 + extra_size, layer.in_features]
    else:
        axes = get_axes(layer)
        zeros = expand_per_axis(0 if isinstance(layer.padding, str) else layer.padding, len(axes))
        sizes = [max(axis.span, 2 * pad) + 2 + extra_size for axis, pad in zip(axes, zeros, strict=True)]
        shape = [1, layer.in_channels, *sizes]
    inputs = source(torch.Size(shape))
    with _ProductInterceptor(source) as interceptor:
        output = layer.forward(inputs.clone())
    ((call, result),) = interceptor.calls
    return _Trace(inputs, call, result, output)


def _is_product(layer: Any, indexed: _Trace, random: _Trace) -> bool:
    if not _is_selection(indexed.output, random.result, random.output):
        return False
    if isinstance(layer, CONVOLUTIONS):
        count, call = indexed.inputs.ndim - 2, random.call
        for name in ("stride", "dilation", "groups"):
            if expand_per_axis(call.get(name, 1), count) != expand_per_axis(getattr(layer, name), count):
                return False
        if layer.padding_mode != "zeros":
            padded = F.pad(random.inputs, layer._reversed_padding_repeated_twice, layer.padding_mode)
            return torch.equal(call["input"], padded) and not any(expand_per_axis(call.get("padding", 0), count))
    return _is_selection(indexed.call["input"], random.inputs, random.call["input"])


def _is_selection(indices: Tensor, values: Tensor, mapped: Tensor) -> bool:
    """Whether a map from 1, 2, 3... to ``indices``, and from ``values`` to ``mapped``, selects distinct entries."""
    index = indices.real.long().clamp(0, values.numel())
    return (
        torch.equal(index.to(indices.dtype), indices)
        and not (index.flatten().bincount()[1:] > 1).any()
        and torch.equal(F.pad(values.flatten(), (1, 0))[index].to(mapped.dtype), mapped)
    )

"""Finding the gain of a normalization layer. A class with its own ``forward`` is probed, since conventions differ."""

import contextlib
import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.parameter import is_lazy

from lightning_spectral.layers.computed import is_bias, isolate_state
from lightning_spectral.layers.forward_tracing import replaces_forward
from lightning_spectral.nn.patterns import format_class_name
from lightning_spectral.operators.diagonal import Diagonal
from lightning_spectral.operators.registry import Registration
from lightning_spectral.operators.weight import UnsupportedLayerError, Weight

_TORCH_CLASSES = (_BatchNorm, _InstanceNorm, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)
_CLASS_NAME = re.compile("Norm(ali[sz]ation)?(?![a-z])")
_GAIN_ATTRIBUTES = ("weight", "gamma", "scale", "gain", "g")
_OFFSETS = (0.0, 1.0)
_TOLERANCE = 1e-3


def find_gain_rule(module: nn.Module) -> Registration | None:
    """The rule for a module whose class, or one of its bases, has the word ``Norm`` in its name."""
    is_normalization = any(_CLASS_NAME.search(base.__name__) for base in type(module).__mro__)
    return Registration(type(module), _describe_gain) if is_normalization else None


def _describe_gain(layer: Any) -> list[Weight]:
    has_variance = layer._buffers.get("running_var") is not None
    eps = getattr(layer, "eps", None) if has_variance else None
    if any(isinstance(layer, base) and not replaces_forward(layer, base) for base in _TORCH_CLASSES):
        if layer._parameters.get("weight", True) is not None:
            return [Weight("weight", Diagonal(0.0, eps, len(getattr(layer, "normalized_shape", [1]))))]
        if has_variance:
            raise UnsupportedLayerError("it has affine=False, so no weight can offset its running variance")
        return []
    # A frozen BatchNorm keeps its weight in a buffer.
    tensors = {"weight": layer._buffers.get("weight") if has_variance else None} | layer._parameters
    vectors = [x for x, y in layer.named_parameters(recurse=False) if not is_lazy(y) and y.squeeze().ndim < 2]
    attribute = next((x for x in (*_GAIN_ATTRIBUTES, *vectors) if tensors.get(x) is not None and not is_bias(x)), None)
    if attribute is None:
        return []
    weight = tensors[attribute]
    if not weight.ndim:
        raise UnsupportedLayerError(f"its {attribute!r} is a scalar, not a vector of gains")
    # A weight on the meta device is not readable, and is described again once it has values.
    offset = 0.0 if weight.is_meta else _probe_offset(layer, attribute, has_variance)
    if offset is None:
        name = format_class_name(type(layer))
        raise UnsupportedLayerError(
            f"{name}.forward is not known to multiply by just its {attribute!r} or 1 + {attribute!r} (if it does, "
            f"call register_layer({name}, lambda layer: [Weight({attribute!r}, Diagonal(offset))]))"
        )
    return [Weight(attribute, Diagonal(offset, eps, weight.ndim))]


def _probe_offset(layer: Any, attribute: str, has_variance: bool) -> float | None:
    """The offset for which ``forward`` multiplies by ``offset + weight``, with its channels last or first."""
    shape, device = getattr(layer, attribute).shape, getattr(layer, attribute).device
    generator = torch.Generator().manual_seed(0)

    def draw_values(*size: int) -> Tensor:
        return torch.rand(size, generator=generator, dtype=torch.float32, device="cpu").add_(1).to(device)

    layouts: list[tuple[tuple[int, ...], tuple[int, ...]]] = [((2, 3, *shape), shape)]
    layouts += [((2, shape.numel(), *[3] * count), (-1, *[1] * count)) for count in (2, 1, 3)]
    for input_shape, gain_shape in layouts:
        # The forward may need another layout.
        with (
            contextlib.suppress(Exception),
            torch.inference_mode(False),
            isolate_state(layer, lambda _, x: torch.zeros(x.shape, dtype=torch.float32, device=device)),
        ):
            # An activation or a dropout that follows the gain is not part of it.
            layer._modules.update(dict.fromkeys(layer._modules, nn.Identity()))
            inputs, weight = draw_values(*input_shape), 5 * draw_values(*shape) - 7
            if has_variance:
                zeroed = layer._buffers.keys() & {attribute, "bias", "running_mean"}
                layer._buffers.update({x: torch.zeros_like(weight) for x in zeroed}, running_var=draw_values(*shape))
            base, unit, outputs = (_run_forward(layer, attribute, x, inputs) for x in (0, 1, weight))
            normalized = (
                inputs / (layer.running_var + layer.eps).sqrt().view(gain_shape) if has_variance else unit - base
            )
            # A root mean square above 1 shows a further constant factor, unless the layer does not normalize at all.
            is_normalized = normalized.square().mean() <= 1 + _TOLERANCE or torch.allclose(normalized, inputs)
            for offset in _OFFSETS if normalized.any() and (has_variance or is_normalized) else ():
                expected = normalized * (offset + weight.view(gain_shape))
                if torch.allclose(outputs, expected, _TOLERANCE, _TOLERANCE * float(expected.abs().max())):
                    return offset
    return None


def _run_forward(layer: Any, attribute: str, weight: Tensor | int, inputs: Tensor) -> Tensor:
    """Every further required argument, and a gate, is a tensor of ones."""
    getattr(layer, attribute).zero_().add_(weight)
    arguments = inspect.signature(layer.forward).parameters.values()
    count = sum((x.default is x.empty or x.name == "gate") and x.kind <= x.POSITIONAL_OR_KEYWORD for x in arguments)
    return layer.forward(inputs.clone(), *(torch.ones_like(inputs) for _ in range(count - 1)))

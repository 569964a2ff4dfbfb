"""Reading a peft layer as one operator: its base plus its active adapters."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_spectral.layers.computed import get_weight_parameters
from lightning_spectral.layers.layer import Layer, describe_layers
from lightning_spectral.layers.layer_options import DEFAULT_LAYER_OPTIONS, LayerOptions
from lightning_spectral.layers.shards import is_sharded
from lightning_spectral.nn.patterns import format_class_name
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.adapted.terms import LOKR_FACTORS, MAGNITUDE, Term
from lightning_spectral.operators.adapters import is_adapter
from lightning_spectral.operators.convolution import Convolution
from lightning_spectral.operators.dense import Dense
from lightning_spectral.operators.registry import stores_inputs_first

_LORA_CLASSES = {f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")}
_LORA_CLASSES |= {"peft.tuners.lora.torchao.TorchaoLoraLinear"}
_LOKR_CLASSES = {f"peft.tuners.lokr.layer.{name}" for name in ("Linear", "Conv1d", "Conv2d")}
_DORA_VARIANTS = {f"peft.tuners.lora.variants.Dora{name}Variant" for name in ("Linear", "Conv1d", "Conv2d", "Conv3d")}
_FACTOR_CLASSES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class _UnsupportedAdapterError(Exception):
    """Its message is the reason why the layer's operator is not known, and what to change."""

    def __init__(self, reason: str, advice: str = "Merge it first, with merge_and_unload()") -> None:
        super().__init__(f"{reason}. {advice}")


def describe_module(
    module: nn.Module, path: str, options: LayerOptions = DEFAULT_LAYER_OPTIONS, parent: nn.Module | None = None
) -> list[Layer]:
    """``describe_layers``, or the one layer of a peft module for whose class no rule is registered."""
    if not is_adapter(type(module)) or ((rule := options.find_rule(module)) and is_adapter(rule.layer_type)):
        return describe_layers(module, path, options, parent)
    wrapped = module._modules.get("base_layer")
    return [_describe_adapter(module, path, describe_module(wrapped, path, options) if wrapped is not None else [])]


def _describe_adapter(module: Any, path: str, base_layers: Sequence[Layer]) -> Layer:
    name, weights = path or type(module).__name__, get_weight_parameters(module)
    try:
        layer = _read_layer(module, path, name, base_layers)
    except _UnsupportedAdapterError as error:
        reason = f"its peft adapter ({format_class_name(type(module))}) {error}"
        # An adapter of a normalization layer, for example, trains no matrix.
        weights = weights if base_layers or any(weight.ndim > 1 for weight in weights) else ()
        uses = [use for base in base_layers for use in base.uses]
        layer = Layer((name,), [path], module, Dense(), weights, unsupported_reason=reason, uses=uses[:1])
    layer.adapter_state = get_adapter_state(module)
    return layer


def get_adapter_state(module: Any) -> Hashable:
    """Changes when the peft ``module`` has to be described again."""
    base = module.get_base_layer()._parameters.get("weight")
    scaling = getattr(module, "scaling", None)
    return (
        tuple(module.active_adapters),
        module.merged,
        module.merged and module.disable_adapters,
        tuple(scaling.items()) if isinstance(scaling, dict) else None,
        base is not None and base.requires_grad,
    )


def _read_layer(module: Any, path: str, name: str, base_layers: Sequence[Layer]) -> Layer:
    # This comes first, since sharding also replaces the classes that the other checks read.
    if any(map(is_sharded, module.parameters())):
        raise _UnsupportedAdapterError("is sharded, which is not supported", "Train it in one process or under DDP")
    base, adapters = _get_base(module, base_layers), _read_active_adapters(module)
    is_transposed, weight = bool(stores_inputs_first(base.module)), base.get_tensors()[0]
    shape = tuple(weight.shape[::-1] if is_transposed else weight.shape)
    factors = tuple(factor for _, named in adapters for factor in named.values())
    has_magnitudes = any(MAGNITUDE in named for _, named in adapters)
    if has_magnitudes and (len(adapters) > 1 or base.unsupported_reason):
        raise _UnsupportedAdapterError("is DoRA beside another active adapter, or on a computed or quantized base")
    if is_transposed and len(shape) > 2:
        raise _UnsupportedAdapterError("wraps a transposed convolution")
    if getattr(base.operator, "groups", 1) > 1 and any("A" in named for _, named in adapters):
        raise _UnsupportedAdapterError("is LoRA on a grouped convolution, whose update mixes the groups")
    if len({(factor.dtype, factor.device) for factor in factors}) > 1 or any(map(torch.is_complex, (weight, *factors))):
        raise _UnsupportedAdapterError("has factors of several dtypes or devices, or complex weights")

    parameters = factors or base.parameters
    operator = Adapted(
        base.operator,
        shape,
        is_transposed,
        tuple(Term(scaling, tuple(named)) for scaling, named in adapters),
        tuple(parameter.ndim for parameter in parameters),
        frozenset() if factors else frozenset({0}),
        module.disable_adapters,
        (base.get_tensors,),
    )
    uses = [dataclasses.replace(base.uses[0], name=name)]
    layer = Layer((name,), [path], module, operator, parameters, uses=uses)
    if reason := _get_read_only_reason(base):
        layer.unsupported_reason, layer.parameters = reason, (*factors, *base.parameters)
        layer.compute = functools.partial(tuple, factors) if factors else base.get_tensors
    return layer


def _get_base(module: Any, base_layers: Sequence[Layer]) -> Layer:
    if _get_class_path(module) not in _LORA_CLASSES | _LOKR_CLASSES or "forward" in vars(module):
        raise _UnsupportedAdapterError("is not plain LoRA, DoRA or LoKr on a dense, embedding or convolution weight")
    if len(base_layers) != 1 or is_adapter(type(module.base_layer)):
        raise _UnsupportedAdapterError(f"wraps a {format_class_name(type(module.base_layer))}, which is not one weight")
    (base,) = base_layers
    if not base.readable:
        raise _UnsupportedAdapterError(f"has a base that cannot be read: {base.unreadable_reason}")
    if len(base.names) > 1 or base.grid.is_rearranged or not isinstance(base.operator, Dense | Convolution):
        raise _UnsupportedAdapterError("shares its factors between the parts of a weight, so it cannot be split")
    if module.merged and module.disable_adapters:
        raise _UnsupportedAdapterError("is both merged and disabled, so its next forward will rewrite the base")
    return base


def _get_read_only_reason(base: Layer) -> str | None:
    if base.unsupported_reason:
        return f"it has an adapter on a base that can only be audited: {base.unsupported_reason}"
    if base.parameters[0].requires_grad:
        return "the base weight under its adapter requires a gradient. Freeze it, or call merge_and_unload()"
    return None


def _read_active_adapters(module: Any) -> list[tuple[float, dict[str, Tensor]]]:
    """The scaling and the named factors of each adapter that ``forward`` adds to the base."""
    read_factors = _read_lokr_factors if _get_class_path(module) in _LOKR_CLASSES else _read_lora_factors
    if module.merged:
        return []
    names = [name for name in module.active_adapters if name in module.scaling]
    return [(float(module.scaling[name]), factors) for name in names if (factors := read_factors(module, name))]


def _read_lokr_factors(module: Any, name: str) -> dict[str, Tensor]:
    holders = {key: getattr(module, f"lokr_{key}") for key in LOKR_FACTORS}
    return {key: holder[name] for key, holder in holders.items() if name in holder}


def _read_lora_factors(module: Any, name: str) -> dict[str, Tensor]:
    factors = {}
    if variant := module.lora_variant.get(name):
        if _get_class_path(variant) not in _DORA_VARIANTS:
            raise _UnsupportedAdapterError(f"uses the LoRA variant {type(variant).__name__}, which is not modelled")
        factors[MAGNITUDE] = module.lora_magnitude_vector[name].weight
    if name in module.lora_embedding_A:
        return {"B": module.lora_embedding_B[name], "A": module.lora_embedding_A[name]}
    if name not in module.lora_A:
        return {}
    for key, holder in (("B", module.lora_B[name]), ("A", module.lora_A[name])):
        if type(holder) not in _FACTOR_CLASSES or "forward" in vars(holder) or "weight" not in holder._parameters:
            raise _UnsupportedAdapterError(f"has a lora_{key} that is not a plain torch.nn layer")
        factors[key] = holder.weight
    return factors


def _get_class_path(instance: object) -> str:
    """By name, so that peft need not be installed. A subclass may apply another operator."""
    return f"{type(instance).__module__}.{type(instance).__name__}"

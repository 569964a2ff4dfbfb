"""The weights that one module holds, each seen as an operator."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_spectral.layers.computed import (
    compute_weights,
    describe_computation,
    get_source_parameters,
    get_weight_parameters,
)
from lightning_spectral.layers.fans import WeightUse
from lightning_spectral.layers.forward_tracing import (
    ForwardKind,
    compute_applied_weight,
    replaces_forward,
    trace_forward,
)
from lightning_spectral.layers.layer_options import DEFAULT_LAYER_OPTIONS, LayerOptions
from lightning_spectral.layers.parts import PartGrid, locate_parts
from lightning_spectral.layers.running_variance import RunningVariance
from lightning_spectral.nn.patterns import format_class_name, join_names
from lightning_spectral.nn.quantized import dequantize, get_dequantization_error, is_quantized
from lightning_spectral.operators.base import Operator
from lightning_spectral.operators.dense import Dense
from lightning_spectral.operators.diagonal import Diagonal
from lightning_spectral.operators.weight import UnsupportedLayerError, Weight

DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128})


@dataclass(eq=False)
class Layer:
    """One weight of a model, seen as an operator.

    Attributes:
        names: A name for each operator that the weight holds: one, or one for each gate or packed projection.
        paths: The names of the selected modules that use the weight; several if it is tied.
        module: The first of those modules.
        operator: What they do with it; with each of its parts, if it has several.
        parameters: What training changes: the weight itself, unless it is computed.
        compute: Returns the current weight, if it is readable despite ``unsupported_reason``.
        unsupported_reason: Why the weight cannot be written to, or None.
        aliases: The ``names`` of each further use of the weight.
        uses: The use of the weight under ``names``, and then under each of ``aliases``.
        tied_to: The other modules that hold the weight, selected or not.
        on_trial: Whether the operator was verified by tracing an overridden ``forward``.
        grid: The position in the weight of the part for each of ``names``.
        adapter_state: For a peft layer, its ``get_adapter_state`` when it was described.
        variance: The running variance that divides a BatchNorm's weight.
    """

    names: tuple[str, ...]
    paths: list[str]
    module: nn.Module
    operator: Operator
    parameters: tuple[Tensor, ...]
    compute: Callable[[], tuple[Tensor, ...]] | None = None
    unsupported_reason: str | None = None
    aliases: list[tuple[str, ...]] = field(default_factory=list)
    uses: list[WeightUse] = field(default_factory=list)
    tied_to: list[str] = field(default_factory=list)
    is_traced: bool = False
    grid: PartGrid = field(default_factory=PartGrid)
    adapter_state: Hashable = None
    variance: RunningVariance | None = None

    @functools.cached_property
    def id(self) -> str:
        """The first of ``names``, which identifies the layer across selections, ranks and checkpoints."""
        return self.names[0]

    @property
    def readable(self) -> bool:
        """Whether its operator is known and its weight has values."""
        return (self.unsupported_reason is None or self.compute is not None) and all(map(_has_values, self.parameters))

    @property
    def unreadable_reason(self) -> str:
        if self.unsupported_reason and not self.compute:
            return self.unsupported_reason
        if any(map(is_lazy, self.parameters)):
            return "it is lazy, and has no weight until its first forward"
        return "its weight is empty or on the meta device"

    def matches_traced_forward(self) -> bool:
        """Whether ``forward`` still applies ``operator``. A gain in it that started at 1 may have changed since."""
        return not self.is_traced or trace_forward(self.module) is ForwardKind.OWN_WEIGHT

    def get_tensors(self) -> tuple[Tensor, ...]:
        """The current weight: for a Kronecker sum, its two factors. A running variance follows it."""
        tensors = self.compute() if self.compute else self.parameters
        return (*tensors, self.variance.read()) if self.variance else tensors


def describe_layers(
    module: nn.Module, path: str, options: LayerOptions = DEFAULT_LAYER_OPTIONS, parent: nn.Module | None = None
) -> list[Layer]:
    """The layers that ``module``, a child of ``parent``, holds itself."""
    registration = options.find_rule(module, parent)
    if registration is None:
        return []
    base, rule = registration
    try:
        weights = rule(module)
    except UnsupportedLayerError as error:
        name, parameters = path or type(module).__name__, get_weight_parameters(module)
        return [Layer((name,), [path], module, Dense(), parameters, unsupported_reason=str(error))]
    if not isinstance(weights, list | tuple) or not all(isinstance(weight, Weight) for weight in weights):
        raise TypeError(f"The rule for {format_class_name(base)} must return a list of Weight, not {weights!r}.")
    weights = options.apply_split(path, weights)
    overrides_forward = replaces_forward(module, base)
    layers = []
    for weight, names in zip(weights, _get_part_names(module, path, weights), strict=True):
        grid, operator, split_error = locate_parts(module, weight)
        layer = Layer(names, [path], module, operator, (), uses=[WeightUse(names[0], module, weight)], grid=grid)
        _read_attributes(layer, weight)
        if isinstance(operator, Diagonal) and operator.eps is not None:
            key = join_names(weight.attributes[0].rpartition(".")[0], "running_var")
            layer.variance = RunningVariance(functools.partial(_get_buffer, module, key))
        if split_error:
            layer.compute, layer.unsupported_reason = None, split_error
        if overrides_forward:
            _read_forward(layer, base)
        if any(map(is_quantized, layer.parameters)):
            _read_quantized(layer)
        layers.append(layer)
    return layers


def _get_buffer(module: Any, key: str) -> Tensor:
    """Unlike ``get_buffer``, it takes a ``key`` with dots, as tensordict registers them."""
    return module._buffers[key]


def _get_part_names(module: nn.Module, path: str, weights: Sequence[Weight]) -> list[tuple[str, ...]]:
    parts = [weight.part_names for weight in weights]
    if len(parts) > 1 and len({part for group in parts for part in group}) < sum(map(len, parts)):
        parts = [tuple(join_names(weight.attributes[0], part) for part in weight.part_names) for weight in weights]
    return [tuple([join_names(path, part) or type(module).__name__ for part in group]) for group in parts]


def _read_attributes(layer: Layer, weight: Weight) -> None:
    module, stored, computations = layer.module, [], []
    for attribute in weight.attributes:
        tensor = module._parameters.get(attribute, module._buffers.get(attribute))
        if tensor is not None:
            stored.append(tensor)
        elif computation := describe_computation(module, attribute):
            computations.append(computation)
        else:
            layer.parameters = get_source_parameters(module, weight.attributes)
            layer.unsupported_reason = f"its {attribute!r} is not a parameter, and what sets it is not known"
            return
    if computations:
        layer.parameters = get_source_parameters(module, weight.attributes)
        layer.compute = functools.partial(compute_weights, module, weight.attributes)
        layer.unsupported_reason = f"its weight is computed by {computations[0]}"
    else:
        layer.parameters = tuple(stored)
        layer.unsupported_reason = None if any(map(is_lazy, stored)) else _get_storage_error(layer)


def _read_forward(layer: Layer, base: type) -> None:
    module, weights = layer.module, get_weight_parameters(layer.module)
    if (layer.unsupported_reason and not layer.compute) or not all(map(_has_values, module.parameters())):
        return
    kind, name = trace_forward(module), format_class_name(type(module))
    other_weights = {id(weight) for weight in weights} - {id(parameter) for parameter in layer.parameters}
    if kind is ForwardKind.OWN_WEIGHT and not other_weights:
        layer.is_traced = True
        return
    advice = f"if it uses its weights just as {format_class_name(base)} does, call register_layer({name})"
    if "forward" in vars(module):
        advice = "its forward was replaced on the instance"
    layer.parameters = weights or layer.parameters
    if kind is ForwardKind.UNKNOWN:
        layer.compute, layer.unsupported_reason = None, f"{name}.forward is not known to be one product ({advice})"
        return
    layer.compute = functools.partial(compute_applied_weight, module)
    if kind is ForwardKind.OWN_WEIGHT:
        reason = f"{name} holds further weights that its forward may use ({advice})"
    else:
        reason = f"{name}.forward transforms the weight"
    layer.unsupported_reason = layer.unsupported_reason or reason


def _read_quantized(layer: Layer) -> None:
    weight, *others = layer.parameters
    error = layer.unsupported_reason or ("it is held as factors" if others else get_dequantization_error(weight))
    layer.compute = None if error else functools.partial(dequantize, weight)
    layer.unsupported_reason = "its weight is quantized by torchao" + (f", and {error}" if error else "")


def _get_storage_error(layer: Layer) -> str | None:
    """Why the stored tensors are not those of the layer's operator, or are too large for it."""
    tensors = layer.parameters
    for tensor in tensors:
        if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
            return f"its weight is stored as {tensor.dtype if tensor.dtype not in DTYPES else tensor.layout}"
    grid, operator = layer.grid, layer.operator
    ranks = tuple([tensor.ndim - grid.has_stack_axis for tensor in tensors])
    if ranks != operator.get_factor_ndims() or not grid.fits(tensors[0].shape, getattr(operator, "groups", 1)):
        shapes = " and ".join(str(tuple(tensor.shape)) for tensor in tensors)
        return f"a weight of shape {shapes} is not {len(layer.names) + len(grid.omitted)} x {operator}"
    return operator.get_size_error([tensor.shape[grid.has_stack_axis :] for tensor in tensors])


def _has_values(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta or tensor.numel() == 0)

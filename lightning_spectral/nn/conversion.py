"""Replacing a model's dense layers with Kronecker sums."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_spectral.functional.kronecker.factors import upcast_factors
from lightning_spectral.functional.kronecker.sums import materialize_kronecker
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.nn.dense_layers import get_dense_class, get_dense_weight, get_unsupported_reason
from lightning_spectral.nn.factor_shapes import (
    FactorShapes,
    choose_factor_shapes,
    get_shape_warning,
    parse_factor_shapes,
)
from lightning_spectral.nn.kronecker_linear import KroneckerLinear
from lightning_spectral.nn.patterns import describe_unmatched, matches, parse_patterns, strip_wrapper_names

_MAX_RELATIVE_ERROR = 0.5
_ADVICE = (
    "The conversion discarded much of this weight, so the layer must be trained again. To fine-tune a pretrained "
    "model with Kronecker factors, keep it dense and add peft's LoKr adapter."
)


@dataclass(frozen=True)
class Conversion:
    """What ``kroneckerize`` did to one layer.

    Attributes:
        dense_parameters: The layer's parameter count before, with its bias.
        parameters: The count after.
        relative_error: ``||W_new - W|| / ||W||`` in the Frobenius norm. NaN on the meta device.
        advice: What a ``relative_error`` above 0.5 means for a trained weight, and what to do. Otherwise None.
    """

    dense_parameters: int
    parameters: int
    relative_error: float
    advice: str | None = None


def kroneckerize(
    model: nn.Module,
    include: str | Sequence[str],
    summands: int = 4,
    *,
    exclude: str | Sequence[str] | None = None,
    factor_shapes: Mapping[str, Sequence[Sequence[int]]] | None = None,
) -> dict[str, Conversion]:
    """Replace dense layers of ``model`` with their nearest Kronecker sums, in place. An error changes nothing.

    Call it before creating the optimizer. Layers that shared a weight share their factors. Pretrained weights are
    far from any short Kronecker sum, so converting them discards nearly all that they have learned: use peft's LoKr.

    Args:
        model: Holds ``nn.Linear`` or Hugging Face ``Conv1D`` layers.
        include: Shell-style patterns over ``named_modules()`` names. Other kinds of module are skipped.
        summands: The number of Kronecker products in each layer.
        exclude: Patterns for layers to keep dense.
        factor_shapes: ``{pattern: ((p, q), (r, s))}``, for layers that should not get the default. The first match
            counts.

    Returns:
        A ``Conversion`` for each converted layer's name.
    """
    if not isinstance(factor_shapes, Mapping | None):
        raise TypeError(f"`factor_shapes` must be a dict such as {{'*': ((p, q), (r, s))}}, but is {factor_shapes!r}.")
    selected = _select_layers(model, parse_patterns(include, "include"), parse_patterns(exclude, "exclude"))
    names, factor_shapes = {path: strip_wrapper_names(path) for path in selected}, factor_shapes or {}
    _raise_if_errors(
        *describe_unmatched(factor_shapes, names.values(), "factor_shapes"), *_find_errors(model, selected)
    )
    shapes = {path: _get_factor_shapes(names[path], module, factor_shapes) for path, module in selected.items()}

    by_weight: dict[Tensor, KroneckerLinear] = {}
    by_module: dict[nn.Module, KroneckerLinear] = {}
    report = {}
    for path, module in selected.items():
        if module in by_module:
            continue
        layer = by_module[module] = KroneckerLinear.from_linear(module, summands, factor_shapes=shapes[path])
        first = by_weight.setdefault(module.get_parameter("weight"), layer)
        layer.A, layer.B, layer.factor_shapes = first.A, first.B, first.factor_shapes
        layer.bias = None if module.bias is None else module.get_parameter("bias")
        counts = [sum(parameter.numel() for parameter in each.parameters()) for each in (module, layer)]
        error = _compute_relative_error(layer, module)
        report[names[path]] = Conversion(counts[0], counts[1], error, _ADVICE if error > _MAX_RELATIVE_ERROR else None)
        if message := get_shape_warning(layer.factor_shapes, summands):
            warnings.warn(f"{names[path]!r}: {message}", stacklevel=2)
    for path, module in selected.items():
        model.set_submodule(path, by_module[module])
    return report


def _select_layers(model: nn.Module, include: Sequence[str], exclude: Sequence[str]) -> dict[str, nn.Module]:
    """The selected layers by path. A module that is registered twice is selected under both names or neither."""
    if get_dense_class(model):
        raise ValueError(
            "The model is itself a dense layer, so it cannot be replaced: use KroneckerLinear.from_linear."
        )
    modules = model.named_modules(remove_duplicate=False)
    dense = {path: module for path, module in modules if get_dense_class(module)}
    named = {strip_wrapper_names(path): module for path, module in dense.items()}
    if errors := describe_unmatched(include, named, "include") + describe_unmatched(exclude, named, "exclude"):
        _raise_if_errors(*errors, "Only nn.Linear and Conv1D layers count; a KroneckerLinear is not converted again.")
    included, excluded = ({named[name] for name in named if matches(name, each)} for each in (include, exclude))
    if included <= excluded:
        raise ValueError(f"include={list(include)} and exclude={list(exclude)} leave no layer to convert.")
    return {path: module for path, module in dense.items() if module in included and module not in excluded}


def _find_errors(model: nn.Module, selected: Mapping[str, nn.Module]) -> Iterator[str]:
    parameter_paths: defaultdict[Tensor, list[str]] = defaultdict(list)
    for path, parameter in model.named_parameters(remove_duplicate=False):
        parameter_paths[parameter].append(path)
    classes = {f"{path}.weight": get_dense_class(module) for path, module in selected.items()}
    for path, module in selected.items():
        name = strip_wrapper_names(path)
        if reason := get_unsupported_reason(module):
            yield f"{name!r} {reason}. To keep it dense, put it in `exclude`."
            continue
        for tied_path in parameter_paths[module.get_parameter("weight")]:
            if classes.get(tied_path) is not get_dense_class(module):
                yield (
                    f"{name!r} shares its weight with {strip_wrapper_names(tied_path)!r}, and converting would untie "
                    "them. Put it in `exclude`, or give it its own copy of the weight first."
                )


def _raise_if_errors(*errors: str) -> None:
    if errors:
        raise ValueError("\n- ".join(["kroneckerize changed nothing:", *errors]))


def _get_factor_shapes(name: str, module: nn.Module, given: Mapping[str, Sequence[Sequence[int]]]) -> FactorShapes:
    out_features, in_features = get_dense_weight(module).shape
    for pattern, shapes in given.items():
        if matches(name, (pattern,)):
            try:
                return parse_factor_shapes(shapes, in_features, out_features)
            except ValueError as error:
                raise ValueError(f"{name!r}: {error}") from None
    return choose_factor_shapes(in_features, out_features)


@torch.no_grad()
def _compute_relative_error(layer: KroneckerLinear, module: nn.Module) -> float:
    if layer.A.is_meta:
        return math.nan
    device = get_work_device(layer.A.device)
    difference = materialize_kronecker(*upcast_factors(layer.A.to(device), layer.B.to(device)))
    weight = get_dense_weight(module).to(device).to(difference.dtype)
    error = difference.sub_(weight).norm().item()
    return error and error / weight.norm().item()

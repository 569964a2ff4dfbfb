"""Finding each layer's counterpart in a reference, which is a model or a ``state_dict``."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, override

import torch
from torch import Tensor, nn

from lightning_spectral.analysis.checkpoint.deferred import DeferredTensor, get_tensor_id
from lightning_spectral.analysis.coverage import get_named_tensors
from lightning_spectral.analysis.stored_tensors import requires_measurement
from lightning_spectral.layers.layer import DTYPES, Layer, describe_layers
from lightning_spectral.layers.layer_options import LayerOptions
from lightning_spectral.layers.running_variance import RunningVariance
from lightning_spectral.layers.selection import raise_if_errors, select_layers
from lightning_spectral.layers.shards import is_sharded
from lightning_spectral.nn.patterns import format_list, join_names, strip_wrapper_names
from lightning_spectral.operators.adapted.operator import Adapted

Reference = nn.Module | Mapping[str, Any]

_PEFT_PREFIX = "base_model.model."
# peft replaces each of its `modules_to_save`, such as a classifier, by the original and a trained copy.
_ORIGINAL_MODULE, _TRAINED_COPY = re.compile(r"\.original_module\b"), re.compile(r"\.modules_to_save\.[^.]+")


def match_reference(
    model: nn.Module, layers: Sequence[Layer], reference: Reference, options: LayerOptions, is_partial: bool
) -> dict[Layer, Layer]:
    """The counterpart of each of ``layers``.

    Args:
        model: The module that holds ``layers``.
        layers: Readable layers.
        reference: Holds the same layers under the same names, apart from a prefix and tied duplicates.
        options: Those that ``layers`` were selected with.
        is_partial: Whether patterns selected ``layers``, in which case ``reference`` may have further ones.

    Raises:
        ValueError: If a layer is in only one of the two, its shapes differ, or ``reference`` is not a copy.
    """
    if not isinstance(reference, nn.Module | Mapping):
        raise TypeError(f"`reference` must be a torch.nn.Module or a state_dict, not a {type(reference).__name__}.")
    items = get_named_tensors(reference) if isinstance(reference, nn.Module) else reference.items()
    tensors = {str(key): value for key, value in items if isinstance(value, Tensor)}
    if _shares_all_parameters(model, tensors.values()):
        reference = tensors = _get_frozen_base(model, layers)
    rename = _infer_renaming(layers, tensors)
    if isinstance(reference, nn.Module):
        matches, extra_names = _match_model(model, layers, reference, rename, options)
    else:
        state = {rename(key): value for key, value in tensors.items()}
        matches, extra_names = _match_state_dict(model, layers, state, options)
    if any(is_sharded(tensor) for layer in matches.values() for tensor in layer.parameters):
        raise ValueError("`reference` is sharded. Give a full state_dict.")
    shapes = {layer.id: (_format_shape(layer), _format_shape(other)) for layer, other in matches.items()}
    mismatches = {
        "It has no readable weight for": [x.id for x in layers if x not in matches],
        "The model lacks its": [] if is_partial else extra_names,
        "Its shape differs for": [f"{name} ({b}, not {a})" for name, (a, b) in shapes.items() if a != b],
    }
    if errors := [f"{phrase} {format_list(names)}." for phrase, names in mismatches.items() if names]:
        advice = ["To compare only the other layers, use `include` or `exclude`."] if matches else []
        raise_if_errors("The reference does not match the model", errors + advice)
    return matches


def _shares_all_parameters(model: nn.Module, tensors: Iterable[Tensor]) -> bool:
    """Whether ``tensors`` include the memory of every parameter, so that they change when ``model`` is trained."""
    tensor_ids = {get_tensor_id(tensor) for tensor in tensors if not isinstance(tensor, DeferredTensor)}
    return tensor_ids.issuperset(map(get_tensor_id, model.parameters()))


def _get_frozen_base(model: nn.Module, layers: Sequence[Layer]) -> dict[str, Tensor]:
    """The ``state_dict`` that a peft model was built from. ``get_peft_model`` adds the adapters to it in place."""
    adapted = [layer for layer in layers if isinstance(layer.operator, Adapted) and layer.operator.terms]
    if not adapted:
        raise ValueError(
            "`reference` shares its memory with every parameter of `model`, so training changed both. "
            "Give a `copy.deepcopy` from before training, or load the reference again."
        )
    factor_ids = {id(factor) for layer in adapted for factor in layer.get_tensors()}
    return {
        _ORIGINAL_MODULE.sub("", name): tensor
        for name, tensor in get_named_tensors(model)
        if not (tensor.requires_grad or id(tensor) in factor_ids or _TRAINED_COPY.search(name))
    }


def _infer_renaming(layers: Sequence[Layer], tensors: Mapping[str, Tensor]) -> Callable[[str], str]:
    """The function from the reference's names to the model's, where one of the two is a submodule of the other.

    A prefix is added or removed only if no module has the same path in both, and one prefix matches the most modules.
    """
    own = {_normalize_name(join_names(layer.paths[0], "weight")).removesuffix("weight") for layer in layers}
    keys = [_normalize_name(key) for key, value in tensors.items() if requires_measurement(key, value)]
    others = {"".join(key.rpartition(".")[:2]) for key in keys}
    counts = Counter((prefix, "") for prefix in _find_prefixes(own, others))
    counts.update(("", prefix) for prefix in _find_prefixes(others, own))
    best = [prefixes for prefixes, count in counts.items() if count == max(counts.values())]
    added, removed = best[0] if len(best) == 1 and own.isdisjoint(others) else ("", "")
    return lambda name: added + _normalize_name(name).removeprefix(removed)


def _find_prefixes(paths: set[str], suffixes: set[str]) -> list[str]:
    """Each prefix that, followed by a non-empty one of ``suffixes``, gives one of ``paths``. All end in a dot."""
    return [
        path[: dot.end()] for path in paths for dot in re.finditer(r"\.(?=.)", path) if path[dot.end() :] in suffixes
    ]


def _match_model(
    model: nn.Module, layers: Sequence[Layer], reference: nn.Module, rename: Callable[[str], str], options: LayerOptions
) -> tuple[dict[Layer, Layer], list[str]]:
    own, others = (select_layers(module, ["*"], (), options).layers for module in (model, reference))
    by_name = {rename(names[0]): x for x in others if x.readable for names in (x.names, *x.aliases)}
    # safetensors keeps one name of a tied weight, so a layer can match through any layer with the same tensors.
    names_by_source: dict[Hashable, list[str]] = defaultdict(list)
    for layer in own:
        names_by_source[_get_source_id(layer)] += _get_names(layer)
    matches = {}
    for layer in layers:
        if match := _find_first(by_name, [*_get_names(layer), *names_by_source[_get_source_id(layer)]]):
            matches[layer] = match
    used = {_get_source_id(by_name[name]) for layer in own for name in _get_names(layer) if name in by_name}
    extra = [layer.id for layer in others if layer.readable and _get_source_id(layer) not in used]
    return matches, extra


def _match_state_dict(
    model: nn.Module, layers: Sequence[Layer], state: Mapping[str, Tensor], options: LayerOptions
) -> tuple[dict[Layer, Layer], list[str]]:
    keys_by_id: dict[int, list[str]] = defaultdict(list)
    for name, tensor in get_named_tensors(model):
        keys_by_id[id(tensor)] += _get_candidate_names(name)
    values = {key: value for key, keys in keys_by_id.items() if (value := _find_first(state, keys)) is not None}
    known_keys = {key for keys in keys_by_id.values() for key in keys}

    matches = {}
    for layer in layers:
        plain_key = _normalize_name(join_names(layer.paths[0], "weight"))
        if isinstance(layer.operator, Adapted):
            if (match := _match_adapted_layer(layer, layer.operator, values)) is None:
                continue
        elif all(id(parameter) in values for parameter in layer.parameters):
            match = dataclasses.replace(layer, parameters=tuple(values[id(tensor)] for tensor in layer.parameters))
            if layer.variance:
                if (variance := values.get(id(layer.variance.get_buffer()))) is None:
                    continue
                match.variance = RunningVariance(variance.detach)
            if layer.compute:
                match.compute = _WeightReader(layer, values, options).compute_weights
        elif layer.compute and plain_key in state:  # Saved before the layer was parametrized or pruned.
            known_keys.add(plain_key)
            match = dataclasses.replace(layer, parameters=(state[plain_key],), compute=None, unsupported_reason=None)
        else:
            continue
        if match.readable and (match.compute or all(tensor.dtype in DTYPES for tensor in match.parameters)):
            matches[layer] = match
    return matches, [key for key, value in state.items() if key not in known_keys and requires_measurement(key, value)]


def _match_adapted_layer(layer: Layer, operator: Adapted, values: Mapping[int, Tensor]) -> Layer | None:
    """The reference's base weight, with its own adapters if it has them."""
    (own_base,), factors = operator.get_constant_weights(), layer.get_tensors()
    if (base := values.get(id(own_base))) is None:
        return None
    match = dataclasses.replace(
        layer, operator=operator.inner, parameters=(base,), compute=None, unsupported_reason=None
    )
    if base.shape == own_base.shape and all(id(factor) in values for factor in factors):
        match.operator = operator.with_base(base)
        match.parameters = tuple(values[id(factor)] for factor in factors)
    return match


class _WeightReader(nn.Module):
    """Computes a layer's weight from other values of its tensors, which ``values`` gives by the tensors' ``id``."""

    def __init__(self, layer: Layer, values: Mapping[int, Tensor], options: LayerOptions) -> None:
        super().__init__()
        self.module, self._layer, self._values, self._options = layer.module, layer, values, options

    def compute_weights(self) -> tuple[Tensor, ...]:
        tensors = [(name, x) for name, x in (*self.named_parameters(), *self.named_buffers()) if id(x) in self._values]
        return torch.func.functional_call(self, {name: self._values[id(x)].to(x.device) for name, x in tensors})

    @override
    def forward(self) -> tuple[Tensor, ...]:
        layers = describe_layers(self.module, self._layer.paths[0], self._options)
        return next(layer for layer in layers if layer.names == self._layer.names).get_tensors()


def _find_first[Value](mapping: Mapping[str, Value], keys: Iterable[str]) -> Value | None:
    return next((mapping[key] for key in keys if key in mapping), None)


def _normalize_name(name: str) -> str:
    return strip_wrapper_names(name).replace(_PEFT_PREFIX, "").replace(".base_layer.", ".")


def _get_candidate_names(name: str) -> list[str]:
    """The names that the model's ``name`` can have in a reference, in order of preference."""
    name = _normalize_name(name)
    return [name, _TRAINED_COPY.sub("", _ORIGINAL_MODULE.sub("", name))]


def _get_names(layer: Layer) -> list[str]:
    return [name for names in (layer.names, *layer.aliases) for name in _get_candidate_names(names[0])]


def _get_source_id(layer: Layer) -> Hashable:
    return layer if layer.compute else tuple(map(get_tensor_id, layer.parameters))


def _format_shape(layer: Layer) -> str:
    """The shape of the weight that ``layer`` applies, after the number of its parts if it has several."""
    tensors = layer.get_tensors()
    shape = tensors[0].shape if len(tensors) == 1 else layer.operator.get_weight_shape([x.shape for x in tensors])
    return (f"{len(layer.names)} parts in " if len(layer.names) > 1 else "") + "x".join(map(str, shape))

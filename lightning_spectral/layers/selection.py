"""Finding a model's layers."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_spectral.layers.adapters import describe_module
from lightning_spectral.layers.computed import is_bias
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.layer_options import DEFAULT_LAYER_OPTIONS, LayerOptions
from lightning_spectral.layers.split import find_omitted_parts, find_split_errors
from lightning_spectral.nn.patterns import describe_unmatched, format_class_name, matches, strip_wrapper_names
from lightning_spectral.operators.adapters import get_base_layer, is_adapter
from lightning_spectral.operators.registry import EMBEDDINGS

_EXCLUDED = "excluded"
_UNNAMED_EMBEDDING = "embeddings count only when `include` names them"
_IN_ADAPTER = "it is in a peft layer, and is not part of what that layer applies now"


@dataclass
class LayerSelection:
    """The result of ``select_layers``.

    Attributes:
        layers: The selected layers, trained or not, readable or not.
        left_out: Every other weight by name (biases are not weights), with the reason.
        errors: A message for each invalid pattern.
        notes: Further information for the summary, by heading.
    """

    layers: list[Layer] = field(default_factory=list)
    left_out: dict[str, tuple[Tensor, str]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)


def select_layers(
    model: nn.Module,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    options: LayerOptions = DEFAULT_LAYER_OPTIONS,
) -> LayerSelection:
    """The layers of ``model`` that the patterns select. A pattern that matches a module selects all within it."""
    modules = {strip_wrapper_names(name): module for name, module in model.named_modules(remove_duplicate=False)}
    skipped = {path: reason for path in modules if (reason := _get_skip_reason(modules[path], path, include, exclude))}
    in_adapters = _find_adapter_submodules(modules, include)
    skipped = {path: skipped.get(owner, _IN_ADAPTER) for path, owner in in_adapters.items()} | skipped
    layers_by_path = {
        path: describe_module(module, path, options, modules[path.rpartition(".")[0]])
        for path, module in modules.items()
        if path not in skipped
    }
    holders: dict[int, list[str]] = defaultdict(list)
    for path, module in modules.items():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].append(path)

    selection = LayerSelection(
        errors=describe_unmatched(include, modules, "include") + describe_unmatched(exclude, modules, "exclude")
    )
    selection.errors += _find_patterns_without_layers(include, layers_by_path, skipped)
    selection.errors += find_split_errors(options, modules, layers_by_path)
    tied_to_excluded: dict[int, str] = {}
    for layer in _merge_ties(layer for layers in layers_by_path.values() for layer in layers):
        others = dict.fromkeys(path for parameter in layer.parameters for path in holders[id(parameter)])
        tied_paths = [path for path in others if in_adapters.get(path, path) != layer.paths[0]]
        layer.tied_to = [] if layer.unsupported_reason else tied_paths
        if excluded := [path for path in others if skipped.get(path) == _EXCLUDED]:
            reason = f"shares a weight with the excluded {excluded[0]!r}"
            tied_to_excluded |= dict.fromkeys(map(id, layer.parameters), reason)
        else:
            selection.layers.append(layer)

    selection.left_out = find_omitted_parts(selection.layers)
    covered = {id(parameter) for layer in selection.layers for parameter in layer.parameters}
    covered |= {id(x) for layer in selection.layers if layer.readable for x in layer.operator.get_constant_weights()}
    for path, module in modules.items():
        kind, is_layer = format_class_name(type(module)), layers_by_path.get(path)
        default = f"not part of the operator of a {kind}" if is_layer else f"{kind} is not a supported layer"
        is_stacked = any(layer.grid.has_stack_axis for layer in is_layer or ())
        for name, parameter in module.named_parameters(path, recurse=False):
            if id(parameter) not in covered and not (is_bias(name) and _is_vector(parameter, is_stacked)):
                selection.left_out[name] = parameter, skipped.get(path) or tied_to_excluded.get(id(parameter), default)
    return selection


def is_within(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches ``name`` or a module that holds it."""
    return bool(patterns) and any(matches(path, patterns) for path in _list_enclosing_paths(name))


def raise_if_errors(subject: str, errors: Iterable[str]) -> None:
    """Report all of ``errors`` at once, if there are any."""
    if lines := [f"  - {error}" for error in errors]:
        raise ValueError("\n".join([f"{subject}:", *lines]))


def _list_enclosing_paths(path: str) -> list[str]:
    """``"a.b"`` gives ``["a.b", "a"]``."""
    return [path.rsplit(".", depth)[0] for depth in range(path.count(".") + 1)]


def _is_vector(parameter: Tensor, is_stacked: bool) -> bool:
    return is_lazy(parameter) or sum(size > 1 for size in parameter.shape[is_stacked:]) <= 1


def _get_skip_reason(module: nn.Module, path: str, include: Sequence[str], exclude: Sequence[str]) -> str | None:
    if is_within(path, exclude):
        return _EXCLUDED
    if include and not is_within(path, include):
        return "not included"
    return _UNNAMED_EMBEDDING if isinstance(get_base_layer(module), EMBEDDINGS) and not matches(path, include) else None


def _find_adapter_submodules(modules: dict[str, nn.Module], include: Sequence[str]) -> dict[str, str]:
    """The outermost peft layer around each module that has one, except those that an ``include`` pattern names."""
    adapters, owners = {path for path, module in modules.items() if is_adapter(type(module))}, {}
    for path in filter(None, modules) if adapters else ():
        ancestors = [*_list_enclosing_paths(path)[1:], ""]
        if (owner := next((ancestor for ancestor in reversed(ancestors) if ancestor in adapters), None)) is not None:
            # A pattern such as "*" or "encoder" would select a child of any name.
            any_child = f"{owner}.\0" if owner else "\0"
            if not is_within(path, [pattern for pattern in include if not is_within(any_child, [pattern])]):
                owners[path] = owner
    return owners


def _find_patterns_without_layers(
    include: Sequence[str], layers_by_path: dict[str, list[Layer]], skipped: dict[str, str]
) -> list[str]:
    """A message for each pattern that matches modules, none of which is a layer."""
    errors = []
    for pattern in include:
        matched = [path for path in (*layers_by_path, *skipped) if is_within(path, [pattern])]
        if matched and not any(layers_by_path.get(path) or skipped.get(path) == _EXCLUDED for path in matched):
            embeddings = [path for path in matched if skipped.get(path) == _UNNAMED_EMBEDDING]
            advice = f"Name an embedding itself, as in {embeddings[0]!r}" if embeddings else "See `register_layer`"
            errors.append(f"`include` pattern {pattern!r} matches no supported layer. {advice}.")
    return errors


def _merge_ties(uses: Iterable[Layer]) -> list[Layer]:
    """One layer for each weight. Uses that no single operator dominates stay separate, and can only be read."""
    layers: list[Layer] = []
    users: dict[int, list[Layer]] = defaultdict(list)
    for layer in uses:
        if not any(_merge_into(known, layer) for parameter in layer.parameters[:1] for known in users[id(parameter)]):
            layers.append(layer)
            for parameter in layer.parameters:
                users[id(parameter)].append(layer)
    for conflicting in [[layer for layer in sharing if not layer.unsupported_reason] for sharing in users.values()]:
        for index, layer in enumerate(conflicting if len(conflicting) > 1 else ()):
            other = conflicting[index - 1].id
            _make_read_only(layer, f"it shares a weight with {other!r}, which is another operator")
    return layers


def _make_read_only(layer: Layer, reason: str) -> None:
    layer.unsupported_reason, layer.compute = reason, functools.partial(tuple, layer.parameters)


def _merge_into(known: Layer, layer: Layer) -> bool:
    """Add ``layer`` to ``known`` if they are uses of one weight. Returns whether it did."""
    if list(map(id, known.parameters)) != list(map(id, layer.parameters)) or known.grid != layer.grid:
        return False
    if known.variance and known.module is not layer.module:
        return False
    # Two modules, or two attributes of one, can compute different weights from the same parameters.
    if (known.unsupported_reason or layer.unsupported_reason) and not (
        known.module is layer.module and _get_relative_names(known) == _get_relative_names(layer)
    ):
        return False
    operator = known.operator.find_dominating_operator(layer.operator)
    if operator is not None:
        known.operator = operator
        known.paths += layer.paths
        known.aliases.append(layer.names)
        known.uses += layer.uses
    return operator is not None


def _get_relative_names(layer: Layer) -> list[str]:
    return [name.removeprefix(layer.paths[0]) for name in layer.names]

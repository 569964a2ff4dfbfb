"""Applying ``--include`` and ``--exclude`` to layers and to the weights that cannot be measured."""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import nn

from lightning_spectral.analysis.coverage import ADAPTED, find_adapted, find_uncovered, get_named_tensors
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.layer_options import LayerOptions, Split
from lightning_spectral.layers.selection import is_within, raise_if_errors, select_layers
from lightning_spectral.nn.patterns import describe_unmatched, matches, strip_wrapper_names


@dataclass
class Selection:
    """What the patterns select.

    Attributes:
        include: The ``include`` patterns that match a module, as ``audit`` requires.
        exclude: The same for ``exclude``.
        layers: The layers to measure.
        checked_layers: Those to compare with the cap: all except adapters and their base weights.
        unmeasured: The selected weights that fail the check, by name, with the reason.
        deselected: The weights that would fail it if they were selected, by name, with the reason why they are not.
    """

    include: list[str]
    exclude: list[str]
    layers: list[Layer]
    checked_layers: list[Layer]
    unmeasured: dict[str, str]
    deselected: dict[str, str]


def select_weights(
    model: nn.Module,
    unloaded: Mapping[str, str],
    missing_parts: Mapping[str, str],
    include: Sequence[str],
    exclude: Sequence[str],
    copy_prefixes: Sequence[str],
    options: LayerOptions,
) -> Selection:
    """Select among the layers of ``model`` and the weights that have no measurement.

    Args:
        model: Holds the weights that could be loaded.
        unloaded: The file's other weights, by name, with the reason.
        missing_parts: What the file lacks, by name, with the reason. ``include`` may match weights in there, so only
            ``exclude`` deselects these.
        include: The user's patterns.
        exclude: The user's patterns.
        copy_prefixes: The prefixes of copies of the model, within which the patterns apply too.
        options: The user's ``split`` and ``include_normalization``.
    """
    modules = [strip_wrapper_names(name) for name, _ in model.named_modules(remove_duplicate=False)]
    user_patterns = {"include": include, "exclude": exclude}
    include, exclude = (
        [glob.escape(prefix) + pattern for pattern in patterns for prefix in ("", *copy_prefixes)]
        for patterns in user_patterns.values()
    )
    module_include, module_exclude = (
        [pattern for pattern in patterns if any(matches(name, [pattern]) for name in modules)]
        for patterns in (include, exclude)
    )
    has_layers = module_include or not include
    selected = select_layers(model, module_include, module_exclude, options).layers if has_layers else []
    adapted = dict.fromkeys(find_adapted(model, selected, unloaded), ADAPTED)
    reasons = {**find_uncovered(model, selected), **unloaded, **adapted, **missing_parts}

    names = dict.fromkeys([*modules, *(prefix for name in reasons for prefix in _get_prefixes(name))])
    errors = [error for flag, patterns in user_patterns.items() for error in describe_unmatched(patterns, names, flag)]
    raise_if_errors("The checkpoint cannot be audited", errors)

    unmeasured, deselected = {}, {}
    for name, reason in reasons.items():
        if is_within(name, exclude):
            deselected[name] = "excluded"
        elif include and not is_within(name, include) and name not in missing_parts:
            deselected[name] = "not included"
        else:
            unmeasured[name] = reason
    layers = [layer for layer in selected if layer.readable]
    failing = {id(tensor) for name, tensor in get_named_tensors(model) if name in adapted and name in unmeasured}
    checked = [layer for layer in layers if failing.isdisjoint(map(id, layer.parameters))]
    return Selection(module_include, module_exclude, layers, checked, unmeasured, deselected)


def extend_split_to_copies(split: Split, model: nn.Module, copy_prefixes: Sequence[str]) -> Split:
    """``split``, with each pattern repeated for the copies of the model in which it matches."""
    names = {prefix for name, _ in get_named_tensors(model) for prefix in _get_prefixes(name)} if split else ()
    prefixed = {glob.escape(prefix) + pattern: parts for prefix in copy_prefixes for pattern, parts in split.items()}
    return {pattern: parts for pattern, parts in prefixed.items() if any(matches(x, [pattern]) for x in names)} | split


def format_exclude_flags(selection: Selection) -> str:
    """Flags, quoted for the shell, that exclude every unmeasured weight and as few checked layers as possible."""
    checked = {prefix for layer in selection.checked_layers for path in layer.paths for prefix in _get_prefixes(path)}
    groups: dict[str, list[str]] = defaultdict(list)
    for path in dict.fromkeys(_get_outermost_path(name, checked) for name in selection.unmeasured):
        pattern = _escape_name(path)
        groups[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", pattern)].append(pattern)
    patterns: list[str] = []
    for wildcard, members in groups.items():
        can_merge = len(members) > 1 and not any(matches(path, [wildcard]) for path in checked)
        patterns += [wildcard] if can_merge else members
    return " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in patterns)


def _get_outermost_path(name: str, checked: set[str]) -> str:
    return next((prefix for prefix in _get_prefixes(name) if prefix and prefix not in checked), name)


def _escape_name(name: str) -> str:
    """A printable pattern for ``name`` that argparse does not parse as a flag."""
    pattern = re.sub(r"^-", "[-]", glob.escape(name))
    return "".join(character if character.isprintable() else "[! -~]" for character in pattern)


def _get_prefixes(name: str) -> Iterable[str]:
    return accumulate(name.split("."), "{}.{}".format)

"""What the user is told about the selected layers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.optimizers import get_optimized_ids, is_optimized
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn.patterns import MAX_LISTED, format_list


def format_summary(tracker: LayerTracker, action: str, notes: Mapping[str, Sequence[str]]) -> str:
    """The layers that ``action`` applies to, each of the ``notes``, and the trained weights that are left out."""
    layers, selection = dict.fromkeys(tracker.get_optimized_layers()), tracker.selection
    names = [name for layer in layers for name in layer.names]
    ties = [" = ".join([layer.paths[0], *layer.tied_to]) for layer in layers if layer.tied_to]
    notes = {**notes, **selection.notes, "tied, so handled as one": list(dict.fromkeys(ties))}
    groups: dict[str, list[str]] = defaultdict(list)
    for layer in selection.layers:
        if heading := _get_heading(layer, layer in layers):
            groups[heading] += layer.names
    optimized = get_optimized_ids(tracker.get_optimizers())
    for name, (parameter, reason) in selection.left_out.items():
        if is_optimized(parameter, optimized):
            groups[f"not controlled ({reason})"].append(name)
    lines = [f"{tracker.owner} {action} {len(names)} layer{'s' * (len(names) != 1)}"]
    lines[0] += f": {format_names(names)}" if names else ""
    lines += [f"  {heading}: {format_list(entries)}" for heading, entries in notes.items() if entries]
    lines += [f"  {heading}: {format_names(entries)}" for heading, entries in groups.items()]
    return "\n".join(lines)


def describe_unsupported(reasons: Iterable[tuple[Layer, str]]) -> list[str]:
    """One error for each reason why layers cannot be controlled, with the argument that excludes them all."""
    paths: dict[str, dict[str, None]] = defaultdict(dict)
    for layer, reason in reasons:
        paths[reason][layer.paths[0]] = None
    return [
        f"{format_list(list(map(repr, group)))} cannot be controlled: {reason}. "
        f"To leave {'it' if len(group) == 1 else 'them'} out, pass exclude={list(group)}."
        for reason, group in paths.items()
    ]


def format_names(names: Sequence[str]) -> str:
    """In a long list, the names that differ only in their numbers are one entry: ``block.#.fc (12)``."""
    if len(names) <= MAX_LISTED:
        return format_list(names)
    groups: dict[str, list[str]] = defaultdict(list)
    for name in names:
        groups[re.sub(r"\d+", "#", name)].append(name)
    return format_list(
        [group[0] if len(group) == 1 else f"{pattern} ({len(group)})" for pattern, group in groups.items()]
    )


def _get_heading(layer: Layer, is_trained: bool) -> str | None:
    if is_trained:
        return None if layer.readable else "taken up once they have weights"
    return "not trained, and cannot be controlled" if layer.unsupported_reason else "left alone until they are trained"

"""Logging a large stack of experts as one layer. A logger takes seconds for the thousands of tags of each expert."""

import math
import re
from collections.abc import Mapping

from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn.patterns import join_names

_MAX_LOGGED_STACK_SIZE = 16


def get_stack_names(tracker: LayerTracker) -> dict[str, str]:
    """For each operator of a large stack, its name with ``max`` in place of the index."""

    def find_names() -> dict[str, str]:
        names: dict[str, str] = {}
        for layer in (x for x in tracker.selection.layers if x.grid.stack_size > _MAX_LOGGED_STACK_SIZE):
            prefix = join_names(layer.paths[0], layer.uses[0].weight.attributes[0]) + "."
            names |= {name: prefix + re.sub(r"^\d+", "max", name.removeprefix(prefix)) for name in layer.names}
        return names

    return tracker.get_or_compute("stack names", find_names)


def reduce_stack_scalars(scalars: Mapping[str, float], tracker: LayerTracker) -> dict[str, float]:
    """``scalars``, whose keys are ``<layer>/<tag>``, with the maximum over each large stack. NaN propagates."""
    names, reduced = get_stack_names(tracker), dict[str, float]()
    for key, value in scalars.items():
        name, separator, tag = key.rpartition("/")
        reduced_key = names.get(name, name) + separator + tag
        if reduced_key not in reduced or value > reduced[reduced_key] or math.isnan(value):
            reduced[reduced_key] = value
    return reduced

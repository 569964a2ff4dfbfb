"""The outcome of ``split`` in a selection: the patterns that divide no weight, and the parts that are left out."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn

from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.layer_options import LayerOptions
from lightning_spectral.nn.patterns import describe_unmatched, join_names, matches


def find_split_errors(
    options: LayerOptions, modules: Mapping[str, nn.Module], layers_by_path: Mapping[str, Sequence[Layer]]
) -> list[str]:
    """A message for each pattern that divides no weight, unless its module is not selected, and each repeated name."""
    if not options.split:
        return []
    used = {
        pattern
        for path, layers in layers_by_path.items()
        for layer in layers
        for use in layer.uses
        for pattern in options.find_split_patterns(path, use.weight, len(layers))
    }
    paths = {join_names(path, name): path for path, module in modules.items() for name in ("", *module._parameters)}
    errors = describe_unmatched(options.split, paths, "split")
    for pattern in options.split:
        matched = [path for name, path in paths.items() if matches(name, [pattern])]
        if pattern not in used and matched and all(path in layers_by_path for path in matched):
            errors.append(
                f"`split` pattern {pattern!r} matches {matched[0]!r}, which is not a layer with one weight. Match the "
                "projection itself, such as '*.c_attn', or one parameter of a layer that has several."
            )
    # Caps and proofs are stored by name.
    counts = collections.Counter(name for layers in layers_by_path.values() for x in layers for name in x.names)
    repeated = [name for name, count in counts.items() if count > 1]
    return errors + [f"`split` gives two operators the name {name!r}. Rename the part." for name in repeated]


def omit_parts(layer: Layer, names: Collection[str]) -> Layer:
    """A copy of ``layer`` that neither reads nor writes the parts with these ``names``."""
    is_kept = [name not in names for name in layer.names]
    kept_names, *aliases = (tuple(itertools.compress(group, is_kept)) for group in (layer.names, *layer.aliases))
    omitted = layer.grid.omitted.union(x for x, y in zip(layer.grid.part_indices, is_kept, strict=True) if not y)
    return dataclasses.replace(layer, names=kept_names, aliases=aliases, grid=layer.grid._replace(omitted=omitted))


def find_omitted_parts(layers: Sequence[Layer]) -> dict[str, tuple[Tensor, str]]:
    """The entries of ``LayerSelection.left_out`` for the parts whose name is None."""
    return {
        f"{join_names(layer.paths[0], use.weight.attributes[0])}[part {index}]": (parameter, "its name is None")
        for layer in layers
        for use, parameter in zip(layer.uses[:1], layer.parameters, strict=False)
        for index, part in enumerate(use.weight.parts)
        if part is None
    }

"""The shortcuts that the polynomial clip has chosen for large layers: a subspace and an interleaved grid."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import nn

from lightning_spectral.control.polynomial_clip.state import PolynomialState


def describe_shortcuts(model: nn.Module, state_dict: Mapping) -> str:
    """``format_shortcuts`` from the ``state_dict`` of a callback or a controller."""
    rows = state_dict["layers"].items()
    states = ((name, PolynomialState(**row["tensors"].get("polynomial", {}))) for name, row in rows)
    return format_shortcuts((model.get_submodule(name), state) for name, state in states)


def format_shortcuts(layers: Iterable[tuple[nn.Module, PolynomialState]]) -> str:
    """The shapes and the shortcuts of the layers that are large enough to take one, with their counts."""
    counts = Counter()
    for layer, state in layers:
        if state.peaks is None:
            continue
        rank, is_interleaved = state.shortcuts
        is_interleaved &= layer.weight.shape[2:].numel() > 1
        shape = "x".join(map(str, layer.weight.shape))
        counts[f"{shape} {'full rank' if rank is None else f'rank {rank}'}{', interleaved' * is_interleaved}"] += 1
    return "; ".join(f"{count} of {text}" for text, count in counts.items())

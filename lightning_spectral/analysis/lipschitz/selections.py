"""Tracing a view back to the tensor whose entries it selects."""

import torch
from torch import Tensor

from lightning_spectral.analysis.lipschitz.signals import Call, Signal

COPIES = ("clone", "contiguous", "alias", "detach", "_to_copy", "type_as")
SPLITS = ("split", "split_with_sizes", "unsafe_split", "chunk", "tensor_split", "unbind")
# No entry of the input appears twice in the result.
SELECTIONS = (
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "movedim", "flip", "roll", "rot90", "slice", "select", "narrow", "diagonal"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", *SPLITS),
)
# These act on each entry alone, and are 1-Lipschitz.
_CONTRACTIONS = ("abs", "neg", "relu", "relu6", "hardtanh", "tanh")


def trace_selections(view: Signal) -> tuple[Signal, list[Call]]:
    """The tensor that ``view`` selects from, and the calls that select it, copy it or contract its entries."""
    calls: list[Call] = []
    while call := view.producer:
        parent = call["src"] if call.name == "copy" else next(iter(call.arguments.values()))
        from_split = call.name == "getitem" and parent.producer is not None and parent.producer.name in SPLITS
        is_copy = call.name in (*COPIES, "copy") and parent.shape == call.shape
        if not (from_split or is_copy or call.name in SELECTIONS + _CONTRACTIONS):
            break
        calls.append(call)
        view = parent
    return view, calls[::-1]


def compute_source_indices(view: Signal) -> Tensor:
    """For each entry of ``view``, its flat index in the tensor that ``trace_selections`` returns."""
    source, calls = trace_selections(view)
    indices = torch.arange(source.shape.numel(), device="cpu").view(source.shape)
    for call in calls:
        if call.name == "getitem":
            indices = indices[call["1"]]
        elif call.name in SELECTIONS:
            indices = call.run_on(indices.contiguous())
    return indices


def get_reduced_axes(call: Call) -> frozenset[int]:
    """The axes that a reduction such as ``mean`` or ``amax`` removes. Without ``dim``, it removes all."""
    ndim, dim = len(call.source.shape), call.arguments.get("dim")
    axes = [dim] if isinstance(dim, int) else dim or range(ndim)
    return frozenset(axis % ndim for axis in axes) if ndim else frozenset()

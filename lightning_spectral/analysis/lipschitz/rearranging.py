"""Rules for operations that move, drop or join entries."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from lightning_spectral.analysis.lipschitz.enclosures import ROUND_UP
from lightning_spectral.analysis.lipschitz.selections import (
    COPIES,
    SELECTIONS,
    SPLITS,
    compute_source_indices,
    trace_selections,
)
from lightning_spectral.analysis.lipschitz.signals import Call, NoLipschitzBoundError, Signal, register_rule
from lightning_spectral.analysis.lipschitz.sorting import match_extremum

_SCATTERS = ("slice_scatter", "select_scatter")
_MAX_JOINED_WRITES = 16


@register_rule(*COPIES)
def _bound_identity(call: Call) -> Signal:
    return call.pass_through(call.source)


@register_rule("copy", "fill")
def _bound_copy(call: Call) -> Signal:
    return call.pass_through(call["src" if call.name == "copy" else "value"])


@register_rule(*SELECTIONS, "constant_pad_nd", "tril", "triu")
@register_rule("sort", "msort", "topk", "amax", "amin", "aminmax", "max", "min")
def _bound_selection(call: Call) -> Signal:
    """No entry appears twice in the result, and two vectors are closest when both are sorted."""
    if not call.arguments.get("sorted", True):
        raise NoLipschitzBoundError("with `sorted=False` its entries can be permuted discontinuously")
    if call.name in ("view", "_unsafe_view", "reshape") and call.source.shape == call.shape:
        return call.pass_through(call.source)
    return call.apply_gain(1.0)


@register_rule("getitem")
def _bound_getitem(call: Call) -> Signal:
    results, index = call.arguments.values()
    if index != 0 and (results.producer is None or results.producer.name not in (*SPLITS, "aminmax")):
        raise NoLipschitzBoundError("only the first result of the operation before it can be bounded")
    return replace(results, shape=call.shape)


@register_rule("cat", "concat", "concatenate", "stack", "hstack", "vstack")
def _bound_concatenate(call: Call) -> Signal:
    return call.create_signal(compute_joint_bound(call["tensors"]))


@register_rule(*_SCATTERS)
def _bound_scatter(call: Call) -> Signal:
    """Consecutive writes to one tensor are joined at once. Its first contents count unless all are overwritten."""
    bound = compute_joint_bound([call["self"], call["src"]])
    writes = [call]
    while isinstance(base := writes[-1]["self"], Signal) and base.producer and base.producer.name in _SCATTERS:
        if len(writes) == _MAX_JOINED_WRITES:
            break
        writes.append(base.producer)
    is_kept = torch.ones(call.shape, dtype=torch.bool, device="cpu")
    for write in writes:
        overwritten = torch.zeros(write["src"].shape, dtype=torch.bool, device="cpu")
        is_kept = replace(write, arguments=write.arguments | {"src": overwritten}).run_on(is_kept)
    parts = [write["src"] for write in writes]
    return call.create_signal(min(bound, compute_joint_bound([*parts, base] if is_kept.any() else parts)))


def compute_joint_bound(parts: Sequence[Any]) -> float:
    """A bound on several tensors taken as one vector.

    Squared bounds add, but views of one tensor add only where they overlap, and the model's inputs together
    have the bound 1. A maximum and a minimum of the same operands together change by no more than the operands do.
    """
    signals = [part for part in parts if isinstance(part, Signal)]
    use_counts = _count_uses(signals)
    bound = _add_squared_bounds(use_counts)
    unpaired: dict[tuple[bool, object], Signal] = {}
    operands: list[Signal] = []
    excess_counts: Counter[Signal] = Counter()
    for source in use_counts if len(use_counts) > 1 else ():
        if (extremum := match_extremum(source)) is None:
            continue
        if partner := unpaired.pop((not extremum.is_max, extremum.key), None):
            pair_count = min(use_counts[source], use_counts[partner])
            operands += extremum.operands * pair_count
            excess_counts.update({each: use_counts[each] - pair_count for each in (source, partner)})
        else:
            unpaired[extremum.is_max, extremum.key] = source
    if not operands:
        return bound
    others = [signal for signal in signals if trace_selections(signal)[0] not in excess_counts]
    return min(bound, _add_squared_bounds(_count_uses(others + operands) + excess_counts))


def _count_uses(views: Sequence[Signal]) -> Counter[Signal]:
    """For each tensor that ``views`` select from, the maximum number of views that share one entry."""
    views_by_source: dict[Signal, list[Signal]] = defaultdict(list)
    for view in views:
        views_by_source[trace_selections(view)[0]].append(view)
    use_counts = Counter(views_by_source.keys())
    for source, group in views_by_source.items():
        if len(group) > 1:
            indices = torch.cat([compute_source_indices(view).flatten() for view in group])
            use_counts[source] = int(indices.bincount(minlength=1).max())
    return use_counts


def _add_squared_bounds(use_counts: Counter[Signal]) -> float:
    inputs = [0.0]
    others: list[float] = []
    for source, use_count in use_counts.items():
        if use_count:
            (inputs if source.producer is None else others).append(source.bound * math.sqrt(use_count))
    return math.hypot(max(inputs), *others) * ROUND_UP

"""Recognising mean centring, Swish and Softsign, which are traced as several operations on one tensor."""

import math
from typing import Any

import torch

from lightning_spectral.analysis.lipschitz.selections import (
    COPIES,
    SELECTIONS,
    compute_source_indices,
    get_reduced_axes,
    trace_selections,
)
from lightning_spectral.analysis.lipschitz.signals import Call, Signal


def _get_producer(value: Any, *names: str) -> Call | None:
    call = value.producer if isinstance(value, Signal) else None
    return call if call and call.name in names else None


def find_centring_factor(source: Signal, operand: Signal) -> float | None:
    """``c`` if ``operand``, broadcast to ``source``, holds at each entry ``c`` times the mean of that entry's group."""
    factor = 1.0
    while call := _get_producer(operand, "expand", "mul", "div", "neg"):
        if call.name in ("mul", "div"):
            if not isinstance(call["other"], int | float) or not call["other"]:
                return None
            factor *= call["other"] if call.name == "mul" else 1 / call["other"]
        factor, operand = -factor if call.name == "neg" else factor, call["self"]
    reduced, calls = trace_selections(operand)
    reduction = _get_producer(reduced, "mean", "sum")
    if not reduction or reduction.source is not source or any(call.name not in SELECTIONS + COPIES for call in calls):
        return None
    axes = get_reduced_axes(reduction)
    group_shape = [1 if axis in axes else size for axis, size in enumerate(source.shape)]
    groups = torch.arange(reduced.shape.numel(), device="cpu").view(group_shape)
    if not (compute_source_indices(operand) == groups).all():
        return None
    return factor * math.prod(source.shape[axis] for axis in axes) if reduction.name == "sum" else factor


def is_swish_gate(source: Signal, gate: Signal) -> bool:
    """Whether ``gate`` is ``sigmoid(b * source)`` for a constant ``b``, which may differ between entries."""
    call = _get_producer(gate, "sigmoid") if gate.shape == source.shape else None
    while call:
        operands = [value for value in call.arguments.values() if isinstance(value, Signal)]
        if len(operands) != 1:
            return False
        if operands[0] is source:
            return True
        call = _get_producer(operands[0], "mul", "div", "neg")
    return False


def find_softsign_offset(source: Any, divisor: Signal) -> float | None:
    """The smallest entry of ``c``, if ``divisor`` is ``abs(source) + c`` for a positive constant ``c``."""
    call = _get_producer(divisor, "add")
    if not call or call["alpha"] != 1:
        return None
    for operand, offset in ((call["self"], call["other"]), (call["other"], call["self"])):
        magnitude = _get_producer(operand, "abs")
        if magnitude and magnitude.source is source and not isinstance(offset, Signal):
            smallest = float(torch.as_tensor(offset, dtype=torch.float64, device="cpu").min())
            return smallest if smallest > 0 and source.shape == divisor.shape else None
    return None

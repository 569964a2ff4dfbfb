"""Recognising a maximum or a minimum, whether it is written as a reduction, a binary operation or arithmetic."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from lightning_spectral.analysis.lipschitz.selections import get_reduced_axes
from lightning_spectral.analysis.lipschitz.signals import Call, Signal

_EXTREMA = ("max", "maximum", "amax", "min", "minimum", "amin")
_MAX_EXPRESSION_DEPTH = 6

type _Form = tuple[Fraction, Fraction]
"""``p * larger + q * gap``, as ``(p, q)``. Of two operands, ``larger`` is the maximum and ``gap >= 0`` the distance."""


class Extremum(NamedTuple):
    """A maximum and a minimum with one ``key`` are different entries of the sorted ``operands``."""

    is_max: bool
    operands: list[Signal]
    key: object


def match_extremum(signal: Signal) -> Extremum | None:
    call = signal.producer
    if call and call.name == "getitem" and (reduction := call["0"].producer):
        is_max = call["1"] == 1 if reduction.name == "aminmax" else "max" in reduction.name
        return _match_reduction(reduction, is_max) if reduction.name in (*_EXTREMA, "aminmax") else None
    if call and call.name in _EXTREMA and "other" not in call.arguments:
        return _match_reduction(call, "max" in call.name)
    larger, smaller = (Fraction(1), Fraction(0)), (Fraction(1), Fraction(-1))
    for depth in range(_MAX_EXPRESSION_DEPTH, 0, -1):
        operands = list(_find_operands(signal, depth))
        if len(operands) == 2:
            orders = (operands, operands[::-1])
            forms = {_evaluate(signal, {first: larger, second: smaller}) for first, second in orders}
            for p, q in (larger, smaller):
                if forms in ({(p, q)}, {(-p, -q)}):  # The sign changes no distance.
                    return Extremum((p, q) == larger, operands, frozenset(operands))
    return None


def _match_reduction(call: Call, is_max: bool) -> Extremum | None:
    source, axes = call.source, get_reduced_axes(call)
    # The maximum and the minimum of one entry are the same entry.
    return Extremum(is_max, [source], (source, axes)) if math.prod(source.shape[axis] for axis in axes) > 1 else None


def _get_operands(signal: Signal) -> Sequence[Signal]:
    """The operands of an operation that ``_evaluate`` supports, or none."""
    call = signal.producer
    if call is None:
        return ()
    first, other = call.arguments.get("self"), call.arguments.get("other")
    operands: list[Any] = []
    if call.name in ("abs", "neg", "relu") or (call.name in ("mul", "div") and _is_nonzero_number(other)):
        operands = [first]
    elif call.name in _EXTREMA or (call.name in ("add", "sub") and _is_nonzero_number(call["alpha"])):
        operands = [first, other]
    return operands if all(isinstance(each, Signal) and each.shape == signal.shape for each in operands) else ()


def _is_nonzero_number(value: Any) -> bool:
    return isinstance(value, int | float) and 0 < abs(value) < math.inf


def _find_operands(signal: Signal, depth: int) -> dict[Signal, None]:
    """The tensors at most ``depth`` operations before ``signal`` of which it is a function, as an ordered set."""
    if not depth or not (operands := _get_operands(signal)):
        return {signal: None}
    return {leaf: None for operand in operands for leaf in _find_operands(operand, depth - 1)}


def _evaluate(signal: Signal, known: dict[Signal, _Form]) -> _Form | None:
    """``signal`` in exact arithmetic, or None if it is not linear while its operands keep their order."""
    if signal in known:
        return known[signal]
    forms = [form for operand in _get_operands(signal) if (form := _evaluate(operand, known))]
    if not forms or len(forms) < len(_get_operands(signal)) or (call := signal.producer) is None:
        return None
    (p, q), (other_p, other_q) = forms[0], forms[-1]
    if call.name in ("add", "sub"):
        factor = Fraction(call["alpha"] if call.name == "add" else -call["alpha"])
        return p + factor * other_p, q + factor * other_q
    if call.name in ("mul", "div", "neg"):
        factor = Fraction(-1) if call.name == "neg" else Fraction(call["other"]) ** (1 if call.name == "mul" else -1)
        return factor * p, factor * q
    if call.name in ("abs", "relu"):
        other_p, other_q = (-p, -q) if call.name == "abs" else (Fraction(0), Fraction(0))
    return (p, (min if "min" in call.name else max)(q, other_q)) if p == other_p else None

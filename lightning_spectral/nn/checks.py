"""Argument validation. Each function raises an error that names ``argument``."""

import math
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any


def require_positive(value: Any, argument: str, *, or_zero: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not 0 <= float(value) < math.inf or not (value or or_zero):
        limit = "of 0 or more" if or_zero else "above 0"
        raise ValueError(f"`{argument}` must be a finite number {limit}, not {value!r}.")
    return float(value)


def require_count(value: Any, argument: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise ValueError(f"`{argument}` must be an integer of 1 or more, not {value!r}.")
    return int(value)


def require_counts(values: Any, argument: str) -> tuple[int, ...]:
    """The distinct positive integers in ``values``, sorted."""
    is_collection = isinstance(values, Iterable) and not isinstance(values, str)
    counts = {require_count(value, argument) for value in (values if is_collection else [values])}
    if not counts:
        raise ValueError(f"`{argument}` is empty. Give at least one number, such as (1,).")
    return tuple(sorted(counts))


def require_flag(value: Any, argument: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{argument}` must be True or False, not {value!r}.")
    return value


def require_one_of(value: Any, argument: str, choices: Sequence[Any]) -> None:
    if isinstance(value, bool) or value not in choices:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")

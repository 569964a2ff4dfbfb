"""Matching ``named_modules()`` names against shell-style patterns, and formatting names for messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

MAX_LISTED = 8
_WRAPPER_PARTS = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})


def parse_patterns(value: str | Sequence[str] | None, argument: str) -> tuple[str, ...]:
    """The patterns that a user gave as ``argument``: None, one string or a sequence."""
    if value is None:
        return ()
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"`{argument}` takes layer names or patterns as strings, such as 'encoder.*' or '0', but got {value!r}."
        )
    return patterns


def parse_include(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """The patterns of an ``include`` that selects every layer when it is None."""
    patterns = parse_patterns(value, "include")
    if value is not None and not patterns:
        raise ValueError("`include` is empty, which selects nothing. Leave it out to select every layer.")
    return patterns


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern matches. Case matters, and an exact name matches even if it holds ``[`` or ``*``."""
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def describe_unmatched(patterns: Iterable[str], names: Iterable[str], argument: str) -> list[str]:
    """One message for each pattern that matches none of ``names``."""
    names = list(names)
    messages = []
    for pattern in patterns:
        if any(matches(name, (pattern,)) for name in names):
            continue
        children = [name for name in names if matches(name, (f"{pattern}.*",))]
        nearest = children[:5] or get_close_matches(pattern, names, n=5, cutoff=0)
        message = f"`{argument}` pattern {pattern!r} matches no layer."
        if nearest:
            message += f" Nearest names: {', '.join(map(repr, nearest))}."
        if children:
            message += f" Write {pattern + '.*'!r} for the layers inside it."
        messages.append(message)
    return messages


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


def strip_wrapper_names(name: str) -> str:
    """``name`` without the parts that ``torch.compile`` and activation checkpointing insert."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def format_list(names: Sequence[str]) -> str:
    """The first ``MAX_LISTED`` of ``names``, and the number of omitted ones."""
    omitted_count = len(names) - MAX_LISTED
    shown = ", ".join(map(escape_unprintable, names if omitted_count <= 1 else names[:MAX_LISTED]))
    return shown if omitted_count <= 1 else f"{shown} and {omitted_count} more"


def format_class_name(cls: type) -> str:
    """The class's name for a message, with its module if ``torch.nn`` has another class of that name."""
    return cls.__name__ if getattr(nn, cls.__name__, cls) is cls else f"{cls.__module__}.{cls.__name__}"


def escape_unprintable(text: str) -> str:
    """``text`` with its control characters escaped."""
    return text if text.isprintable() else repr(text)[1:-1]

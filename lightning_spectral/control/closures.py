"""Running code inside an optimizer's step, once its gradients exist."""

from collections.abc import Callable
from typing import Any

import torch

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The ``args`` and ``kwargs`` of a step hook. The optimizer is the first of ``args``."""


def get_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    return closure if callable(closure) else None


def extend_closure(args: tuple[Any, ...], kwargs: dict[str, Any], callback: Callable[[], object]) -> StepArguments:
    """The step's arguments, with a closure that calls ``callback`` after each evaluation of the given one."""
    closure = get_closure(args, kwargs)
    assert closure is not None

    @torch.compiler.disable
    def evaluate() -> Any:
        loss = closure()
        callback()
        return loss

    return ((args[0], evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": evaluate})

"""Reaching every checkpoint before it is written.

``on_save_checkpoint`` comes after the weights were read, is skipped for weights-only saves, and may be followed by a
callback that swaps averaged weights in. The public methods that every save goes through have none of these gaps.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lightning_spectral.callbacks.trainer_loop import get_callbacks, get_class_names

_AVERAGING_CLASSES = {"WeightAveraging", "StochasticWeightAveraging"}


class _Intercepted:
    def __init__(self, method: Callable[..., Any], replaces_attribute: bool) -> None:
        self.method, self.replaces_attribute = method, replaces_attribute
        self.hooks: list[Callable[..., None]] = []

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            hook(*args, **kwargs)
        return self.method(*args, **kwargs)


@contextlib.contextmanager
def intercept_saves(owner: Any, hook: Callable[..., None]) -> Iterator[None]:
    """Call ``hook`` with the arguments of ``owner.save_checkpoint``, before it runs."""
    intercepted = owner.save_checkpoint
    if not isinstance(intercepted, _Intercepted):
        owner.save_checkpoint = intercepted = _Intercepted(intercepted, "save_checkpoint" in vars(owner))
    intercepted.hooks.append(hook)
    try:
        yield
    finally:
        intercepted.hooks.remove(hook)
        if not intercepted.hooks and owner.save_checkpoint is intercepted:
            del owner.save_checkpoint
            if intercepted.replaces_attribute:
                owner.save_checkpoint = intercepted.method


def get_averaging_callbacks(trainer: Trainer) -> list[Callback]:
    return [x for x in get_callbacks(trainer) if _AVERAGING_CLASSES.intersection(get_class_names(x))]


def collect_averages(trainer: Trainer) -> dict[str, Any]:
    """What Lightning's averaging callbacks would put into a checkpoint. Its tensors are their own."""
    callbacks = get_averaging_callbacks(trainer)
    checkpoint = {"state_dict": {}, "callbacks": {x.state_key: x.state_dict() for x in callbacks}}
    for callback in callbacks:
        callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
    return checkpoint


def get_model_states(checkpoint: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each ``state_dict`` of the model that ``checkpoint`` holds."""
    states = [state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, Mapping)]
    averages = [state.get("average_model_state") for state in states]
    return list(filter(None, [checkpoint.get("state_dict"), checkpoint.get("current_model_state"), *averages]))

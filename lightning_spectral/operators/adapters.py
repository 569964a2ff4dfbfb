"""Recognizing peft's adapter layers, which ``layers/adapters.py`` reads."""

from torch import nn


def is_adapter(layer_type: type) -> bool:
    # By name, so that peft need not be installed.
    return any(base.__name__ == "BaseTunerLayer" and base.__module__.startswith("peft.") for base in layer_type.__mro__)


def get_base_layer(module: nn.Module) -> nn.Module:
    """The layer that ``module`` adapts, or ``module`` itself if it is not an adapter."""
    return module.get_base_layer() if is_adapter(type(module)) else module  # type: ignore[operator]

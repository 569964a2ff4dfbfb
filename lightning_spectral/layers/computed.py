"""The weight that a layer applies, when that is computed from its parameters."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_spectral.layers.shards import gather_full_tensor


@contextlib.contextmanager
def isolate_state(
    layer: nn.Module, create_placeholder: Callable[[str, Tensor], Tensor] | None = None
) -> Iterator[None]:
    """Put ``layer`` in evaluation mode with copies of its tensors, or a placeholder for each named parameter.

    On exit, the layer and the global random state are restored.
    """
    states = {module: dict(vars(module)) for module in layer.modules()}
    devices = {parameter.device for parameter in layer.parameters()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([device for device in devices if device.type == "cuda"]))
        for device_type in {device.type for device in devices}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        for module, state in states.items():
            stack.callback(vars(module).update, state)
            stack.callback(vars(module).clear)
            _detach_state(module, create_placeholder or (lambda _, tensor: gather_full_tensor(tensor).clone()))
        # What a hook computed for the last forward is stale, so it is either recomputed or missing.
        vars(layer).pop("weight", None)
        for hook in _get_known_hooks(layer).values():
            hook(layer, ())
        yield


def compute_weights(layer: Any, attributes: Sequence[str]) -> tuple[Tensor, ...]:
    """The values that ``attributes`` would have in the layer's next forward in evaluation mode."""
    with isolate_state(layer):
        # Calling the parametrizations themselves bypasses `parametrize.cached`.
        return tuple(
            layer.parametrizations[name]() if parametrize.is_parametrized(layer, name) else getattr(layer, name)
            for name in attributes
        )


def describe_computation(layer: nn.Module, attribute: str) -> str | None:
    """What computes ``attribute``, if it is something that ``compute_weights`` can run."""
    if parametrize.is_parametrized(layer, attribute):
        steps = layer.get_submodule(f"parametrizations.{attribute}").children()
        return f"the parametrization {', '.join(type(step).__name__.lstrip('_') for step in steps)}"
    if hook := _get_known_hooks(layer).get(attribute):
        return {WeightNorm: "weight_norm", SpectralNorm: "spectral_norm"}.get(type(hook), "pruning")
    return "a property" if isinstance(getattr(type(layer), attribute, None), property) else None


def get_source_parameters(layer: nn.Module, attributes: Sequence[str]) -> tuple[Tensor, ...]:
    """The parameters that ``attributes`` are computed from, by PyTorch's naming, or else all weights."""
    own = {f"{attribute}{suffix}" for attribute in attributes for suffix in ("", "_g", "_v", "_orig")}
    prefixes = tuple(f"parametrizations.{attribute}." for attribute in attributes)
    named = tuple(p for name, p in layer.named_parameters() if name in own or name.startswith(prefixes))
    return named or get_weight_parameters(layer)


def get_weight_parameters(layer: nn.Module) -> tuple[Tensor, ...]:
    return tuple(parameter for name, parameter in layer.named_parameters() if not is_bias(name))


def is_bias(name: str) -> bool:
    return "bias" in name.rpartition(".")[2] or "parametrizations.bias" in name


def _get_known_hooks(layer: nn.Module) -> dict[str, Any]:
    """PyTorch's hooks that compute a tensor before each forward, by its name."""
    return {
        hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name: hook
        for hook in layer._forward_pre_hooks.values()
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod)
    }


def _detach_state(module: nn.Module, create_placeholder: Callable[[str, Tensor], Tensor]) -> None:
    state = vars(module)
    state.update({name: copy.copy(value) for name, value in state.items() if isinstance(value, list | dict)})
    state.update(
        {name: gather_full_tensor(value).clone() for name, value in state.items() if isinstance(value, Tensor)}
    )
    module.training = False
    for name, parameter in module._parameters.items():
        if parameter is not None:
            module._parameters[name] = nn.Parameter(create_placeholder(name, parameter), requires_grad=False)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            module._buffers[name] = gather_full_tensor(buffer).clone()

"""Which parameters an optimizer holds, and the copies that some optimizers keep of them."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import is_sharded

ITERATE_SUFFIX = " (optimizer state 'z')"
"""Extends a layer's name to that of its second iterate in a schedule-free optimizer."""


def get_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def get_parameter_ids(optimizer: Optimizer) -> set[int]:
    return set(map(id, get_parameters(optimizer)))


def get_optimizer_layout(optimizers: Sequence[Optimizer]) -> tuple[tuple[int, int], ...]:
    """Changes when an optimizer is replaced or gains parameters."""
    return tuple((id(own), len(group["params"])) for own in optimizers for group in own.param_groups)


def get_optimized_ids(optimizers: Sequence[Optimizer]) -> set[int]:
    return set().union(*map(get_parameter_ids, optimizers))


def is_optimized(parameter: Tensor, optimized: set[int]) -> bool:
    """If no optimizer is visible, as when a module owns its optimizers, every trainable parameter counts."""
    return parameter.requires_grad and (id(parameter) in optimized or not optimized)


def find_stepped_before(optimizers: Sequence[Optimizer], layers: Sequence[Layer]) -> list[Layer]:
    """The ``layers`` that show an earlier step: they have optimizer state, or still hold a gradient."""
    ids = {id(p) for own in optimizers for p in get_parameters(own) if p.grad is not None or own.state.get(p)}
    return [layer for layer in layers if not ids.isdisjoint(map(id, layer.parameters))]


def find_copied_layers(optimizer: Optimizer, model: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    """The ``layers`` of which ``optimizer`` holds a copy instead of the parameter itself."""
    model_ids = set(map(id, model.parameters()))
    copies = [tensor for tensor in get_parameters(optimizer) if id(tensor) not in model_ids and not is_sharded(tensor)]
    optimized = get_parameter_ids(optimizer)

    def is_copied(parameter: Tensor) -> bool:
        if id(parameter) in optimized or not parameter.requires_grad or is_sharded(parameter):
            return False
        return any(copy.shape == parameter.shape and torch.equal(copy.to(parameter), parameter) for copy in copies)

    return [layer for layer in layers if copies and layer.readable and any(map(is_copied, layer.parameters))]


def is_schedule_free(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "eval") or "schedulefree" in type(optimizer).__name__.lower()


def get_second_iterates(optimizer: Optimizer) -> dict[int, Tensor]:
    """The iterate ``z`` of a schedule-free optimizer (Defazio et al., 2024), by the id of its parameter.

    Each step moves the parameter towards ``z``. If only the parameter were projected, ``z`` would grow without limit.
    """
    if not is_schedule_free(optimizer):
        return {}
    iterates = {p: optimizer.state[p].get("z") for p in get_parameters(optimizer) if p in optimizer.state}
    return {id(p): z for p, z in iterates.items() if isinstance(z, Tensor) and z.shape == p.shape}


def create_iterate_layer(layer: Layer, iterates: dict[int, Tensor]) -> Layer:
    """``layer`` on its second iterate. A frozen factor has none, and is unchanged."""
    names = tuple(name + ITERATE_SUFFIX for name in layer.names)
    return dataclasses.replace(layer, names=names, parameters=tuple(iterates.get(id(p), p) for p in layer.parameters))

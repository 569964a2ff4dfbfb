"""Parameters that tensordict keeps apart from their network, as TorchRL does with its actors and stacked critics.

A ``TensorDictParams`` holds the tensors under the network's parameter names, with a leading axis over the ensemble's
members. Its parent module keeps the network as a template, whose layers give the operators.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from lightning_spectral.layers.forward_tracing import replaces_forward
from lightning_spectral.nn.patterns import join_names
from lightning_spectral.operators.diagonal import Diagonal
from lightning_spectral.operators.registry import EMBEDDINGS, Registration, Weight

_TEMPLATE_ATTRIBUTES = {"params": "_empty_net", "params_td": "module"}
"""In TorchRL's multi-agent networks and in ``EnsembleModule``. A loss keeps the template of ``x_params`` as ``x``."""

RuleFinder = Callable[[nn.Module], Registration | None]


def find_ensemble_rule(module: nn.Module, parent: nn.Module | None, find_rule: RuleFinder) -> Registration | None:
    """The rule for ``module`` if it is a ``TensorDictParams`` with a template, whose layers ``find_rule`` describes."""
    if parent is None or type(module).__name__ != "TensorDictParams":
        return None
    name = next((name for name, child in parent._modules.items() if child is module), "")
    template = getattr(parent, _TEMPLATE_ATTRIBUTES.get(name, name.removesuffix("_params")), None)
    if template is module or not isinstance(template, nn.Module):
        return None
    return Registration(type(module), lambda layer: list(_describe_weights(layer, template, find_rule)))


def _describe_weights(holder: Any, template: nn.Module, find_rule: RuleFinder) -> Iterator[Weight]:
    """A weight that this omits is reported as left out. A buffer is a target's copy, or belongs to another network."""
    for path, layer in template.named_modules():
        registration = None if isinstance(layer, EMBEDDINGS) else find_rule(layer)
        if registration is None or replaces_forward(layer, registration.layer_type):
            continue
        for weight in registration.rule(layer):
            attribute = join_names(path, weight.attributes[0])
            stored = holder._parameters.get(attribute)
            if stored is None or len(weight.attributes) > 1 or weight.stack_size or len(holder.batch_size) > 1:
                continue
            if isinstance(weight.operator, Diagonal):
                # The members' gains are one longer diagonal.
                yield Weight(attribute, dataclasses.replace(weight.operator, ndim=stored.ndim), (path,))
            elif holder.batch_size:
                yield dataclasses.replace(weight, attribute=attribute, stack_size=len(stored))
            else:
                parts = tuple(part if part is None else join_names(path, part) for part in weight.parts)
                yield dataclasses.replace(weight, attribute=attribute, parts=parts)

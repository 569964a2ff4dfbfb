"""Bounds on tensors that depend on the input, and the registry of rules that propagate them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_spectral.analysis.lipschitz.enclosures import ROUND_UP
from lightning_spectral.analysis.lipschitz.kernels import Kernel
from lightning_spectral.analysis.lipschitz.relations import Relation


class NoLipschitzBoundError(ValueError):
    """The model holds an operation that has no finite Lipschitz constant, or one that cannot be analysed."""


@dataclass(frozen=True, eq=False)
class DeferredLayer:
    """A dense layer or convolution whose norm is computed lazily, after any per-channel scale is folded in."""

    weight: Tensor
    norm: Callable[[Tensor], Tensor]
    channel_axis: int
    fold: Callable[[Tensor, Tensor], Tensor]
    create_kernel: Callable[[Tensor, float], Kernel | None]

    @cached_property
    def bound(self) -> float:
        return float(self.norm(self.weight))

    @cached_property
    def kernel(self) -> Kernel | None:
        return self.create_kernel(self.weight, self.bound)


@dataclass(frozen=True, eq=False)
class Signal:
    """A tensor that is ``bound``-Lipschitz in the model's input.

    ``gain`` times the norm of ``layer`` is the product of norms. The enclosure of ``relation`` may give a lower bound.
    """

    shape: torch.Size
    gain: float
    relation: Relation | None = None
    producer: Call | None = None

    @property
    def layer(self) -> DeferredLayer | None:
        return self.relation.layer if self.relation else None

    @cached_property
    def bound(self) -> float:
        product = math.nextafter(self.gain * (self.layer.bound if self.layer else 1.0) * ROUND_UP, math.inf)
        enclosure = self.relation and self.relation.enclosure
        return enclosure.bound if enclosure and enclosure.bound < product else product

    def scale(self, factor: float) -> Signal:
        """``factor`` times this tensor, plus any constant. A ``layer`` stays deferred."""
        if self.relation and self.layer:
            ((previous, operand),) = self.relation.terms
            return Signal(self.shape, self.gain * abs(factor), Relation(((previous * factor, operand),), self.layer))
        return Signal(self.shape, min(self.gain, self.bound) * abs(factor), Relation(((factor, self),)))


@dataclass(frozen=True, eq=False)
class Call:
    """One operation, with arguments by name: a ``Signal`` where one depends on the input, and else its value."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    shape: torch.Size
    device: torch.device

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def source(self) -> Signal:
        """The first argument, after checking that no other depends on the input."""
        (_, first), *others = self.arguments.items()
        for name, value in others:
            if isinstance(value, Signal):
                raise NoLipschitzBoundError(f"its `{name}` depends on the input")
        return first

    def run_on(self, source: Tensor) -> Any:
        """Run the operation with ``source`` as its first argument, on that tensor's device and in its precision."""
        _, *others = self.arguments.items()

        def convert(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(source.device, copy=True)  # A tensor from inference mode would stop autograd.
            return source.dtype if isinstance(value, torch.dtype) else value

        return self.function(source, **{name: torch.fx.node.map_aggregate(value, convert) for name, value in others})

    def create_signal(self, bound: float) -> Signal:
        return Signal(self.shape, bound)

    def apply_gain(self, gain: float | Tensor, source: Signal | None = None) -> Signal:
        """The result of an operation that is ``gain``-Lipschitz in ``source``, by default its first argument."""
        if not math.isfinite(gain):
            raise NoLipschitzBoundError("its Lipschitz constant is infinite or NaN: check its constants")
        return self.create_signal((source or self.source).bound * float(gain))

    def apply_slopes(self, *slopes: float, source: Signal | None = None) -> Signal:
        """The result of an entry-wise function of ``source`` whose derivative stays in the range of ``slopes``."""
        if not all(map(math.isfinite, slopes)):
            raise NoLipschitzBoundError("its Lipschitz constant is infinite or NaN: check its constants")
        source = source or self.source
        relation = Relation(((1.0, source),), slopes=(min(slopes), max(slopes)))
        return Signal(self.shape, source.bound * max(map(abs, slopes)), relation)

    def apply_layer(self, layer: DeferredLayer, source: Signal) -> Signal:
        return Signal(self.shape, source.bound, Relation(((1.0, source),), layer))

    def broadcast_bound(self, operand: Any) -> float:
        """The bound on an operand after it is broadcast to the result's shape, which repeats its entries."""
        if not isinstance(operand, Signal):
            return 0.0
        return operand.bound * math.sqrt(self.shape.numel() / max(1, operand.shape.numel()))

    def pass_through(self, source: Signal) -> Signal:
        """The result of adding a constant to ``source``, or of copying it."""
        return source.scale(1.0) if source.shape == self.shape else self.create_signal(self.broadcast_bound(source))


Rule = Callable[[Call], Signal]
RULES: dict[str, Rule] = {}


def register_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for ATen operations. ``"max.other"`` names one overload and overrides ``"max"``."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register

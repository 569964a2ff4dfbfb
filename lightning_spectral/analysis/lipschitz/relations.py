"""How a tensor's change follows from its operands' changes, and the enclosures that chains and residual blocks give."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from lightning_spectral.analysis.lipschitz.enclosures import (
    Enclosure,
    add_enclosures,
    apply_activation,
    apply_kernel,
    linearize_activation,
    scale_enclosure,
)

if TYPE_CHECKING:
    from lightning_spectral.analysis.lipschitz.signals import DeferredLayer, Signal

_MAX_BRANCH_LENGTH = 16
"""A sum is bounded as one operator if its operands have a common ancestor within this many operations."""


@dataclass(frozen=True, eq=False)
class Relation:
    """The change is the sum of ``factor * change of operand`` over one or two ``terms``, without broadcasting.

    One term may then pass through ``layer``, or through a map whose Jacobian is symmetric with eigenvalues between
    the two ``slopes``. Biases change nothing.
    """

    terms: tuple[tuple[float, Signal], ...]
    layer: DeferredLayer | None = None
    slopes: tuple[float, float] | None = None
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", 1 + max(_get_depth(operand) for _, operand in self.terms))

    @cached_property
    def enclosure(self) -> Enclosure | None:
        """The enclosure that continues the operands' chain where the size limits allow, and else starts a new one."""
        if len(self.terms) > 1:
            return self._enclose_sum()
        ((factor, operand),) = self.terms
        if self.slopes:
            return apply_activation(scale_enclosure(get_enclosure(operand), factor), self.slopes)
        return self._apply(get_enclosure(operand)) or self._apply(Enclosure(operand.bound))

    def _apply(self, enclosure: Enclosure) -> Enclosure | None:
        """The result of a relation with one term, with the ``u`` of its operand's ``enclosure``."""
        ((factor, operand),) = self.terms
        enclosure = scale_enclosure(enclosure, factor)
        if self.slopes:
            return linearize_activation(enclosure, self.slopes, abs(factor) * operand.bound)
        if self.layer:
            return None if self.layer.kernel is None else apply_kernel(self.layer.kernel, enclosure)
        return enclosure

    def _enclose_sum(self) -> Enclosure | None:
        left, right = (_find_ancestors(operand) for _, operand in self.terms)
        fork = max((signal for signal in left if signal in right), key=_get_depth, default=None)
        if fork is None or not 0 < fork.bound < math.inf:
            return None
        enclosures = {fork: Enclosure(fork.bound)}
        for signal in sorted(left | right, key=_get_depth):
            if signal is not fork and signal.relation and (enclosure := signal.relation._enclose_branch(enclosures)):
                enclosures[signal] = enclosure
        block = self._enclose_branch(enclosures)
        if block is None:
            return None
        # `block` is linear in the fork's change, which has an enclosure of its own.
        chain = get_enclosure(fork) if block.kernel is None else apply_kernel(block.kernel, get_enclosure(fork))
        if chain is None:
            return block
        return scale_enclosure(chain, block.scale / fork.bound, block.remainder)

    def _enclose_branch(self, enclosures: dict[Signal, Enclosure]) -> Enclosure | None:
        """The result from ``enclosures``, which have one ``u``. An operand without one goes to the remainder."""
        known = [(factor, enclosures[operand]) for factor, operand in self.terms if operand in enclosures]
        if not known:
            return None
        if len(self.terms) == 1:
            return self._apply(known[0][1])
        remainder = sum(abs(factor) * operand.bound for factor, operand in self.terms if operand not in enclosures)
        scaled = [scale_enclosure(enclosure, factor, remainder) for factor, enclosure in known]
        return add_enclosures(*scaled) if len(scaled) == 2 else scaled[0]


def get_enclosure(signal: Signal) -> Enclosure:
    """The enclosure of ``signal`` if it has a kernel, and otherwise the ball of its bound."""
    enclosure = signal.relation and signal.relation.enclosure
    return enclosure if enclosure and enclosure.kernel else Enclosure(signal.bound)


def _get_depth(signal: Signal) -> int:
    return signal.relation.depth if signal.relation else 0


def _find_ancestors(signal: Signal) -> dict[Signal, None]:
    """``signal`` and its ancestors within ``_MAX_BRANCH_LENGTH`` relations, as an ordered set."""
    ancestors, frontier = {signal: None}, {signal: None}
    for _ in range(_MAX_BRANCH_LENGTH):
        frontier = {operand: None for each in frontier if each.relation for _, operand in each.relation.terms}
        ancestors |= frontier
    return ancestors

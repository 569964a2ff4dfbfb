"""The description of one weight of a layer, which a rule returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_spectral.nn import checks
from lightning_spectral.nn.patterns import join_names
from lightning_spectral.operators.base import Operator
from lightning_spectral.operators.convolution import Convolution


@dataclass(frozen=True)
class Weight:
    """One weight of a layer, for ``register_layer``.

    Args:
        attribute: The parameter's name in the layer; for a ``KroneckerSum``, the names of its two factors.
        operator: What the layer does with it: ``Dense()``, ``Convolution(stride)`` or ``KroneckerSum()``.
        parts: The names of the operators that it holds, as equal blocks of outputs. They extend the layer's name, and
            a layer with one operator needs none. Weights whose names would collide are named after their attributes.
            None leaves a part out.
        transposed: Whether the weight is stored as ``(in, out)``, which matters with ``parts`` and with
            ``scaling="rms"``. The default is True for the ``weight`` of a Hugging Face ``Conv1D``, a transposed
            convolution or an embedding.
        stack_size: The number of such weights that the parameter stacks, such as one for each expert: along an extra
            first axis, or as equal blocks of rows. Each is named ``attribute.index``, followed by its part.
        interleaved: Whether consecutive outputs belong to the ``parts`` in turn, instead of forming blocks.
    """

    attribute: str | tuple[str, ...]
    operator: Operator
    parts: tuple[str | None, ...] = ("",)
    transposed: bool | None = None
    stack_size: int | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.operator, Operator):
            raise TypeError(f"A Weight's operator must be an instance, such as Dense(), not {self.operator!r}.")
        if isinstance(self.operator, Convolution) and not isinstance(self.operator.stride, tuple):
            raise TypeError(f"A Convolution's stride must be a tuple, such as (2, 2), not {self.operator.stride!r}.")
        names = [part for part in self.parts if part is not None]
        if isinstance(self.parts, str) or not names or len(set(names)) < len(names):
            raise ValueError(f"A Weight's parts must be different names, such as ('q', 'k'), not {self.parts!r}.")
        if not isinstance(self.transposed, bool | None):
            raise TypeError(f"A Weight's transposed must be True, False or None, not {self.transposed!r}.")
        if len(self.parts) > 1 and len(self.attributes) > 1:
            raise ValueError(f"A Weight with the factors {self.attribute!r} cannot have parts={self.parts!r}.")
        if self.stack_size is not None and checks.require_count(self.stack_size, "stack_size") and self.attributes[1:]:
            raise ValueError(f"A Weight with the factors {self.attribute!r} cannot have a stack_size.")
        checks.require_flag(self.interleaved, "interleaved")

    @property
    def attributes(self) -> tuple[str, ...]:
        return (self.attribute,) if isinstance(self.attribute, str) else self.attribute

    @property
    def part_names(self) -> tuple[str, ...]:
        """The name of each operator that is not left out, relative to the layer."""
        prefixes = [f"{self.attribute}.{index}" for index in range(self.stack_size)] if self.stack_size else [""]
        return tuple([join_names(prefix, part) for prefix in prefixes for part in self.parts if part is not None])


Rule = Callable[[Any], Sequence[Weight]]


class UnsupportedLayerError(Exception):
    """Raised by a rule for a layer whose operator is not known. The message is the reason."""

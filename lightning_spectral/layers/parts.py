"""The positions of the parts of a packed weight. A part is a block of outputs, whichever axis stores them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_spectral.layers.computed import isolate_state
from lightning_spectral.operators.base import Operator
from lightning_spectral.operators.convolution import Convolution
from lightning_spectral.operators.registry import CONVOLUTIONS, Weight, stores_inputs_first

_ATEN = torch.ops.aten
_PRODUCTS = (_ATEN.mm, _ATEN.bmm, _ATEN.addmm, _ATEN.baddbmm)


class PartGrid(NamedTuple):
    """Equal blocks along the first two axes of each matrix or kernel in a weight. The parts are the cells, in order.

    Attributes:
        rows: The number of blocks along the first axis.
        columns: The number of blocks along the second axis.
        stack_size: The number of matrices or kernels, which are consecutive blocks of rows unless ``has_stack_axis``.
        has_stack_axis: Whether an extra first axis indexes them.
        is_interleaved: Whether consecutive indices belong to the blocks in turn.
        omitted: The indices of the cells that are not parts.
    """

    rows: int = 1
    columns: int = 1
    stack_size: int = 1
    has_stack_axis: bool = False
    is_interleaved: bool = False
    omitted: frozenset[int] = frozenset()

    @property
    def is_rearranged(self) -> bool:
        """Whether the weight differs from its parts concatenated along the first axis."""
        return self.columns > 1 or self.has_stack_axis or self.is_interleaved or bool(self.omitted)

    @property
    def part_indices(self) -> list[int]:
        """The index of each part's cell."""
        return [index for index in range(self.stack_size * self.rows * self.columns) if index not in self.omitted]

    def fits(self, shape: Sequence[int], group_count: int) -> bool:
        """Whether a weight of this shape divides into the cells, each with ``group_count`` blocks of rows."""
        if self.has_stack_axis:
            return shape[0] == self.stack_size and PartGrid(self.rows, self.columns).fits(shape[1:], group_count)
        has_columns = self.columns == 1 or shape[1] % self.columns == 0
        return has_columns and shape[0] % (self.stack_size * self.rows * group_count) == 0

    def get_part_shape(self, weight: Tensor) -> tuple[int, ...]:
        rows, *others = weight.shape[self.has_stack_axis :]
        rows //= self.rows * (1 if self.has_stack_axis else self.stack_size)
        return rows, *[size // self.columns for size in others[:1]], *others[1:]

    def split_parts(self, weight: Tensor) -> list[Tensor]:
        """A view of each part."""
        if not self.is_rearranged:
            return list(weight.tensor_split(self.stack_size * self.rows))
        cells = [cell for matrix in self._view_cells(weight) for row in matrix for cell in row]
        return [cells[index] for index in self.part_indices]

    def view_stacks(self, weight: Tensor) -> list[Tensor]:
        """The same views, joined along leading axes where that needs no copy."""
        if self.omitted or self.stack_size * self.rows * self.columns == 1:
            return self.split_parts(weight)
        return [self._view_cells(weight)]

    def to_row_blocks(self, weight: Tensor) -> Tensor:
        """The parts of ``weight``, concatenated along the first axis."""
        if not self.is_rearranged:
            return weight
        weight = weight.detach()
        return torch.cat(self.split_parts(weight)) if self.omitted else self._view_cells(weight).flatten(0, 3)

    def from_row_blocks(self, blocks: Tensor) -> Tensor:
        """The inverse of ``to_row_blocks``, with zeros in the omitted cells."""
        if not self.is_rearranged:
            return blocks
        if self.omitted:
            parts = dict(zip(self.part_indices, blocks.tensor_split(len(self.part_indices)), strict=True))
            zeros = torch.zeros_like(parts[min(parts)])
            blocks = torch.cat([parts.get(index, zeros) for index in range(len(parts) + len(self.omitted))])
        cells = blocks.unflatten(0, (self.stack_size, self.rows, self.columns, -1))
        weight = cells.movedim((1, 2), self._block_axes).flatten(3, 4).flatten(1, 2)
        return weight if self.has_stack_axis else weight.flatten(0, 1)

    @property
    def _block_axes(self) -> tuple[int, int]:
        return (2, 4) if self.is_interleaved else (1, 3)

    def _view_cells(self, weight: Tensor) -> Tensor:
        """A view of shape ``(stack_size, rows, columns, *part_shape)``."""
        view = weight if self.has_stack_axis else weight.unflatten(0, (self.stack_size, -1))
        for axis, count in ((2, self.columns), (1, self.rows)):
            view = view.unflatten(axis, (-1, count) if self.is_interleaved else (count, -1))
        return view.movedim(self._block_axes, (1, 2))


class PartLayout(NamedTuple):
    """The grid of a weight's parts, the operator of one part, and why the weight cannot be split, if it cannot."""

    grid: PartGrid
    operator: Operator
    error: str | None


def locate_parts(module: Any, weight: Weight) -> PartLayout:
    part_count, operator = len(weight.parts), weight.operator
    grid = PartGrid()
    if weight.stack_size:
        stored = module._parameters.get(weight.attribute, module._buffers.get(weight.attribute))
        has_stack_axis = stored is None or stored.ndim > operator.get_factor_ndims()[0]
        grid = PartGrid(stack_size=weight.stack_size, has_stack_axis=has_stack_axis)
    if part_count == 1:
        return PartLayout(grid, operator, None)
    transposed, reason = read_orientation(module, weight, "parts are blocks of outputs")
    group_count = get_group_count(module, weight)
    if isinstance(operator, Convolution):
        operator = dataclasses.replace(operator, groups=max(1, group_count // part_count))
        if group_count % part_count and part_count % group_count:
            reason = f"its {part_count} parts cut across its {group_count} groups: one count must divide the other"
        elif weight.interleaved and group_count > 1:
            reason = f"its interleaved parts cut across its {group_count} groups"
    # A transposed kernel is (in, out / groups, ...), so its groups lie along the first axis.
    columns = part_count // group_count if transposed and part_count % group_count == 0 else 1
    omitted = frozenset(index for index, part in enumerate(weight.parts * grid.stack_size) if part is None)
    grid = grid._replace(
        rows=part_count // columns, columns=columns, is_interleaved=weight.interleaved, omitted=omitted
    )
    return PartLayout(grid, operator, reason)


def read_orientation(module: nn.Module, weight: Weight, purpose: str) -> tuple[bool, str | None]:
    """Whether ``weight`` is stored as ``(in, out)``, and an error that cites ``purpose`` if that is in doubt."""
    attribute = weight.attributes[0]
    if weight.transposed is not None:
        return weight.transposed, None
    if attribute == "weight" and stores_inputs_first(module):
        return True, None
    error = (
        f"its {attribute!r} appears to be stored as (in, out), and {purpose}. Pass "
        "transposed=True to its Weight, or transposed=False if the first axis does index the outputs"
    )
    is_single = len(weight.attributes) == 1 and not weight.stack_size
    return False, error if is_single and _appears_transposed(module, attribute) else None


def get_group_count(module: nn.Module, weight: Weight) -> int:
    """The number of channel groups in the whole weight."""
    if not isinstance(weight.operator, Convolution):
        return 1
    if isinstance(module, CONVOLUTIONS) and weight.attributes[0] == "weight":
        return module.groups
    return weight.operator.groups


def _appears_transposed(module: nn.Module, attribute: str) -> bool:
    """Whether the bias, the declared sizes or a forward pass show that the first axis indexes the inputs."""
    weight = module._parameters.get(attribute)
    if weight is None or nn.parameter.is_lazy(weight) or weight.ndim < 2:
        return False
    rows, columns = weight.shape[:2]
    bias_shape = getattr(module._parameters.get(attribute.replace("weight", "bias")), "shape", None)
    features = getattr(module, "in_features", None), getattr(module, "out_features", None)
    if rows != columns and (bias_shape == (columns,) or features == (rows, columns)):
        return True
    input_shape = (1, 2, rows) if weight.ndim == 2 else (1, rows, *weight.shape[2:])
    tracer = _InputAxisTracer()
    # The forward may need a different input. On meta tensors the attempt computes nothing.
    with (
        contextlib.suppress(Exception),
        torch.inference_mode(False),
        isolate_state(module, lambda _, tensor: torch.empty(tensor.shape, device="meta")),
    ):
        for child in module.modules():
            child._forward_pre_hooks.clear()
            child._forward_hooks.clear()
        tracer.weight, inputs = getattr(module, attribute), torch.empty(input_shape, device="meta")
        with tracer:
            module.forward(inputs)
    return tracer.uses == {True}


class _InputAxisTracer(TorchDispatchMode):
    """Records, for each product with a view of the contiguous ``weight``, whether it sums over the first axis."""

    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.uses: set[bool] = set()

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PRODUCTS:
            for operand, summed_axis in zip(args[-2:], (-1, -2), strict=True):
                if self._is_weight(operand) and operand.shape[summed_axis] > 1:
                    self.uses.add(operand.stride(summed_axis) == self.weight.stride(0))
        elif func is _ATEN.convolution.default and self._is_weight(args[1]):
            self.uses.add(args[6] == (args[1].stride(0) == self.weight.stride(0)))
        return func(*args, **kwargs or {})

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() is self.weight.untyped_storage()

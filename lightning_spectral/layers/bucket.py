"""Layers of one operator and shape, stacked so that one call processes them all."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.devices import get_batch_entries, get_work_device, is_launch_bound
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import get_local_tensor
from lightning_spectral.operators.base import Factors, Operator, stack_weights

Shapes = tuple[tuple[int, ...], ...]


@dataclass(eq=False)
class Bucket:
    """Layers with equal operator, shapes and dtype. Row ``i`` of each stacked factor belongs to ``names[i]``.

    ``device`` is that of the factors and of all work on them: the CPU, if the weights' own device lacks float64.
    """

    layers: list[Layer]
    operator: Operator
    shapes: Shapes
    dtype: torch.dtype
    device: torch.device

    @functools.cached_property
    def names(self) -> list[str]:
        return [name for layer in self.layers for name in layer.names]

    @functools.cached_property
    def signature(self) -> str:
        """Equal for layers whose stored tensors are interchangeable. Checkpoints hold it, so its text never changes."""
        return f"{self.operator.key} {self.shapes} {self.dtype}"

    @functools.cached_property
    def key(self) -> str:
        """Equal for buckets whose states are interchangeable."""
        return f"{self.names} {self.signature}"

    @functools.cached_property
    def parameters(self) -> list[Tensor]:
        return [parameter for layer in self.layers for parameter in layer.parameters]

    @functools.cached_property
    def can_materialize(self) -> bool:
        return self.operator.can_materialize(tuple(torch.empty(1, *shape, device="meta") for shape in self.shapes))

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    @functools.cached_property
    def _is_rearranged(self) -> bool:
        return any(layer.grid.is_rearranged for layer in self.layers)

    def stack(self, tensors: Sequence[Iterable[Tensor]] | None = None) -> Factors:
        """Each layer's ``tensors``, by default its weights, as factors. They may share memory with the weights."""
        tensors = tensors or [layer.get_tensors() for layer in self.layers]
        if self._is_rearranged:
            tensors = [map(layer.grid.to_row_blocks, own) for layer, own in zip(self.layers, tensors, strict=True)]
        return tuple(stack_weights(column, len(self.names), self.device) for column in zip(*tensors, strict=True))

    def get_matrices(self) -> list[Tensor]:
        """A view of this rank's weight for each of ``names``, in a bucket of dense layers."""
        return [part for x in self.layers for part in x.grid.split_parts(get_local_tensor(x.parameters[0]))]

    def get_matrix_stacks(self) -> list[Tensor]:
        """The same matrices, with those of one weight along leading axes, so that they share kernel launches."""
        return [stack for x in self.layers for stack in x.grid.view_stacks(get_local_tensor(x.parameters[0]))]

    def unstack(self, factors: Factors | LowRankProduct) -> list[tuple[Tensor | LowRankProduct, ...]]:
        """``factors`` in the shapes of each layer's tensors, as views if possible; or its part of a product."""
        rows = [len(layer.names) for layer in self.layers]
        if isinstance(factors, LowRankProduct):
            if not self._is_rearranged:
                return [(part,) for part in factors.split(rows)]
            factors = (factors.materialize(),)
        # A running variance is a factor and not a parameter.
        factors = factors[: len(self.layers[0].parameters)]
        columns = [factor.flatten(0, 1).split([n * factor.shape[1] for n in rows]) for factor in factors]
        if self._is_rearranged:
            return [(layer.grid.from_row_blocks(own),) for layer, own in zip(self.layers, columns[0], strict=True)]
        return list(zip(*columns, strict=True))


def view_as_real(factor: Tensor) -> Tensor:
    """``torch.view_as_real`` for a complex ``factor``; a real one is unchanged."""
    return torch.view_as_real(factor.resolve_conj()) if factor.is_complex() else factor


def find_finite_layers(factors: Factors) -> Tensor:
    """Whether each layer is free of NaN and infinity: ``(layers,)``. It makes no mask as large as the weights."""
    reals = [view_as_real(factor).flatten(1) for factor in factors]
    return torch.stack([real.amax(1).isfinite() & real.amin(1).isfinite() for real in reals]).all(0)


def create_buckets(layers: Iterable[Layer], min_count: int = 1, max_entries: int | None = None) -> list[Bucket]:
    """Group readable ``layers``, each kind into ``min_count`` buckets or more, of about ``max_entries`` at most."""
    kinds: dict[tuple[Operator, Shapes, torch.dtype, torch.device, int], list[Layer]] = {}
    for layer in layers:
        tensors = layer.get_tensors()
        shapes = tuple(map(layer.grid.get_part_shape, tensors))
        # A router or a shared expert can have the shape of one matrix in a far larger stack.
        kind = layer.operator, shapes, tensors[0].dtype, tensors[0].device, layer.grid.stack_size
        kinds.setdefault(kind, []).append(layer)
    entry_counts = {x: _count_entries(*x[:2], x[3]) * max(len(z.names) for z in y) for x, y in kinds.items()}
    total_entries = sum(entry_counts[kind] * len(members) for kind, members in kinds.items())
    buckets = []
    for kind, members in kinds.items():
        operator, shapes, dtype, storage_device, _ = kind
        device = get_work_device(storage_device)
        limit = _get_entry_limit(device, total_entries) if max_entries is None else max_entries
        size = max(1, min(limit // entry_counts[kind], math.ceil(len(members) / min_count)))
        for start in range(0, len(members), size):
            group = members[start : start + size]
            buckets.append(Bucket(group, operator.stack_operators([x.operator for x in group]), shapes, dtype, device))
    return buckets


def _count_entries(operator: Operator, shapes: Shapes, device: torch.device) -> int:
    """One layer's working size. On an accelerator, the clip holds a quarter or more of a convolution's symbols."""
    entries = operator.count_materialized_entries(shapes)
    if not is_launch_bound(get_work_device(device)):
        return entries
    layout = operator.get_layout(tuple(torch.empty(1, *shape, device="meta") for shape in shapes))
    return max(entries, layout.matrix_count * layout.groups * layout.rows * layout.columns // 4)


def _get_entry_limit(device: torch.device, total_entries: int) -> int:
    """On an accelerator, a large model gets larger buckets: fewer launches, in memory that is small beside its own."""
    return max(get_batch_entries(device), total_entries // 16 if is_launch_bound(device) else 0)


def disable_grad_and_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """No autograd and no autocast, whatever the caller has enabled."""
    return _disable_autocast(device.type) if torch.is_autocast_enabled(device.type) else torch.no_grad()


@contextlib.contextmanager
def disable_grad_inference_and_autocast(device: torch.device) -> Iterator[None]:
    """``disable_grad_and_autocast`` outside inference mode, whose tensors could not be used in a later step."""
    with torch.inference_mode(False), disable_grad_and_autocast(device):
        yield


@contextlib.contextmanager
def _disable_autocast(device_type: str) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device_type, enabled=False):
        yield

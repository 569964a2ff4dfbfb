"""What the projectors and penalties carry from step to step: stacked for a bucket, and stored by layer name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from lightning_spectral.control.polynomial_clip.state import PolynomialState
from lightning_spectral.control.subspace_clip.state import ClipState, Subspace
from lightning_spectral.functional.linalg.counter_rng import CounterRng, create_cpu_generator
from lightning_spectral.functional.linalg.tracker import Bases
from lightning_spectral.layers.bucket import Bucket


@dataclass
class LayerState:
    """One layer's row of a ``BucketState``, in host memory. Checkpoints store these field names.

    Attributes:
        signature: That of the bucket. ``tensors`` are valid only for the same operator, shapes and dtype.
        tensors: The rows of ``moments``, ``clip``, ``polynomial`` and ``ky_fan_bases``, in plain containers.
    """

    rng_counter: int = 0
    looseness: dict[int, float] = field(default_factory=dict)
    signature: str = ""
    tensors: dict[str, Any] = field(default_factory=dict)


@dataclass
class BucketState:
    """The first axis of each tensor has one row for each of ``names``, or for each of their groups.

    Starting from the defaults only costs time.

    Attributes:
        looseness: For each layer under an ``"initial"`` cap, its first moment bound over its norm, by ``order``.
        rng_counter: The number of generators created and draws made. After ``get_rng``, the device holds the count.
        moments: The moving average of the probes' moments.
        ky_fan_bases: The vectors that the Ky Fan penalty tracks or, under a cap, that an adapted layer does.
    """

    names: list[str]
    looseness: list[dict[int, float]] = field(default_factory=list)
    rng_counter: int = 0
    moments: Tensor | None = None
    clip: ClipState = field(default_factory=ClipState)
    polynomial: PolynomialState = field(default_factory=PolynomialState)
    ky_fan_bases: Bases = field(default_factory=dict)
    _rng: CounterRng | None = field(default=None, init=False, repr=False)

    def create_generator(self) -> torch.Generator:
        """A new stream that depends only on the first layer's name and the counter, so a resume continues it."""
        self.rng_counter = self._read_rng_counter() + 1
        if self._rng:
            self._rng.counter.fill_(self.rng_counter)
        return create_cpu_generator(f"{self.names[0]} {self.rng_counter}")

    def get_rng(self, device: torch.device) -> CounterRng:
        """The source of a capturable step's random numbers. It continues the same counter, on ``device``."""
        self._rng = self._rng or CounterRng(self.names[0], self.rng_counter, device)
        return self._rng

    def _read_rng_counter(self) -> int:
        return int(self._rng.counter) if self._rng else self.rng_counter

    def split(self, signature: str) -> dict[str, LayerState]:
        clip = vars(self.clip) | {"subspace": vars(self.clip.subspace)}
        tensors: dict[str, Any] = {"moments": self.moments, "clip": clip, "ky_fan_bases": self.ky_fan_bases}
        tensors["polynomial"] = self.polynomial.get_tensors()
        tensors, rng_counter = tree_map_only(Tensor, Tensor.cpu, tensors), self._read_rng_counter()

        def get_row(index: int) -> dict[str, Any]:
            return tree_map_only(Tensor, lambda stack: _get_layer_rows(stack, index, len(self.names)), tensors)

        return {
            name: LayerState(rng_counter, dict(self.looseness[index]), signature, get_row(index))
            for index, name in enumerate(self.names)
        }

    @classmethod
    @torch.inference_mode(False)
    def stack(cls, bucket: Bucket, rows: Sequence[LayerState]) -> BucketState:
        """The inverse of ``split``. A section in which the layers' tensors differ in shape starts afresh."""

        def concatenate(section: str) -> Any:
            trees = [row.tensors.get(section) if row.signature == bucket.signature else None for row in rows]
            layouts = [(spec, [getattr(x, "shape", None) for x in leaves]) for leaves, spec in map(tree_flatten, trees)]
            if trees[0] is None or any(layout != layouts[0] for layout in layouts):
                return None
            return tree_map(lambda *tensors: torch.cat(tensors).to(bucket.device), *trees)

        state = cls(bucket.names, [dict(row.looseness) for row in rows], max(row.rng_counter for row in rows))
        state.moments, state.ky_fan_bases = concatenate("moments"), concatenate("ky_fan_bases") or {}
        state.polynomial = PolynomialState(**concatenate("polynomial") or {})
        if clip := concatenate("clip"):
            state.clip = ClipState(
                **clip | {"subspace": Subspace(clip["subspace"]["bases"], clip["subspace"]["sketches"])}
            )
        return state


def _get_layer_rows(stack: Tensor, index: int, layer_count: int) -> Tensor:
    """A copy of one layer's rows, since a view would be pickled with the whole stack."""
    row_count = len(stack) // layer_count
    return stack[index * row_count : (index + 1) * row_count].clone()

"""The projection of one bucket's gradients."""

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import override

import torch
from torch import Tensor

from lightning_spectral.control import cuda_graph
from lightning_spectral.control.adapters.gradients import compute_outward_components
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.clip import Clip, get_polynomial_state, is_real_matrix
from lightning_spectral.control.gradient_projection import polynomial, subspace
from lightning_spectral.control.step import BucketStep, Gradients, StepResult
from lightning_spectral.distributed.executor import write_bucket
from lightning_spectral.functional.linalg import devices
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Factors

_MAX_UPCAST_ENTRIES = 2**22
"""A staged bucket up to this size returns its components in float32, so that one launch subtracts them all."""


class OutwardStep(BucketStep):
    """Returns the outward components, or subtracts them itself where it is never captured. It changes no state.

    Attributes:
        gradients: Those to project, by the id of their parameter. Any other parameter counts as having zeros.
    """

    def __init__(self, clip: Clip, caps: CapTable) -> None:
        self._clip, self._caps = clip, caps
        self.gradients: Mapping[int, Tensor] = {}
        self._buffers = weakref.WeakKeyDictionary[Bucket, tuple[Factors, list[Tensor]]]()

    @override
    def is_capturable(self, bucket: Bucket) -> bool:
        return self._clip.uses_polynomial(bucket)

    @override
    def prepare(self, bucket: Bucket, state: BucketState) -> Hashable | None:
        """A gradient's address changes between steps, so a graph reads a copy that is made here."""
        if not self._is_staged(bucket):
            return None
        if bucket not in self._buffers:
            self._buffers[bucket] = _create_buffers(bucket)
        self._stage_gradients(bucket, self._buffers[bucket][1])
        return state.polynomial.get_graph_signature()

    @override
    def compute(self, bucket: Bucket, factors: Factors, state: BucketState) -> tuple[dict[str, Tensor], Factors | None]:
        return {}, self.compute_components(bucket, factors, self._stack_gradients(bucket), state)

    def compute_components(
        self, bucket: Bucket, factors: Factors, gradients: Factors, state: BucketState
    ) -> Factors | None:
        """What to subtract from the stacked ``gradients``, if anything."""
        caps, gradients = self._caps.get_tensor(bucket), tuple(x.to(bucket.working_dtype) for x in gradients)
        if isinstance(bucket.operator, Adapted):
            return compute_outward_components(bucket.operator, factors, gradients, caps, state.ky_fan_bases)
        if not self._clip.uses_polynomial(bucket):
            return subspace.compute_factor_components(bucket.operator, factors, gradients, caps, state.clip)
        shortcuts = get_polynomial_state(state)
        return polynomial.compute_factor_components(bucket.operator, factors, gradients, caps, shortcuts)

    @override
    def run(self, bucket: Bucket, state: BucketState) -> StepResult:
        components: Factors | None = None
        if not is_real_matrix(bucket):
            components = self.compute(bucket, bucket.stack(), state)[1]
        elif self._clip.uses_polynomial(bucket):
            components = (self._compute_matrix_components(bucket, state),)
        else:
            caps = self._caps.get_tensor(bucket)
            subspace.project_matrix_gradients_(bucket.get_matrices(), self._split_gradients(bucket), caps, state.clip)
        pairs: Gradients = []
        if components is not None:
            write_bucket(bucket, components, lambda *columns: pairs.extend(zip(*columns, strict=True)))
        return StepResult({}, pairs)

    def _compute_matrix_components(self, bucket: Bucket, state: BucketState) -> Tensor:
        (gradients,), (rows, columns) = self._stack_gradients(bucket), bucket.shapes[0]
        weights, caps = bucket.get_matrix_stacks(), self._caps.get_tensor(bucket)
        directions, coefficients = polynomial.compute_matrix_components(
            weights, gradients, caps, get_polynomial_state(state), rows > columns
        )
        reuses_buffer = self._is_staged(bucket) and gradients.numel() > _MAX_UPCAST_ENTRIES
        return torch.mul(directions, coefficients, out=gradients if reuses_buffer else None)

    def _is_staged(self, bucket: Bucket) -> bool:
        is_accelerator = devices.is_launch_bound(bucket.device) or cuda_graph.can_capture(bucket.device)
        return is_accelerator and self._clip.uses_polynomial(bucket) and bucket.parameters[0].device == bucket.device

    def _stack_gradients(self, bucket: Bucket) -> Factors:
        if not self._is_staged(bucket):
            return bucket.stack([self._get_gradients(layer.parameters) for layer in bucket.layers])
        if not cuda_graph.is_capturing_user_graph():
            return self._buffers[bucket][0]
        # The user's graph records the copy, and owns the buffers.
        buffers, rows = _create_buffers(bucket)
        self._stage_gradients(bucket, rows)
        return buffers

    def _stage_gradients(self, bucket: Bucket, rows: list[Tensor]) -> None:
        gradients = [x.grid.to_row_blocks(own) for x in bucket.layers for own in self._get_gradients(x.parameters)]
        torch._foreach_copy_(rows, gradients)

    def _get_gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return [self.gradients[id(p)] if id(p) in self.gradients else torch.zeros_like(p) for p in parameters]

    def _split_gradients(self, bucket: Bucket) -> list[Tensor | None]:
        """A view of the gradient, if there is one, of each of ``bucket.get_matrices()``."""
        parts: list[Tensor | None] = []
        for layer in bucket.layers:
            gradient = self.gradients.get(id(layer.parameters[0]))
            parts += [None] * len(layer.names) if gradient is None else layer.grid.split_parts(gradient)
        return parts


@torch.inference_mode(False)
def _create_buffers(bucket: Bucket) -> tuple[Factors, list[Tensor]]:
    """Stacked like the factors, and each parameter's rows. bfloat16 has the range for any loss scale."""
    create = functools.partial(torch.empty, device=bucket.device)
    is_half = devices.get_operand_dtype(create(0, dtype=bucket.working_dtype)).itemsize == 2
    dtype = torch.bfloat16 if is_half and bucket.dtype == torch.float32 else bucket.dtype
    buffers = tuple(create(len(bucket.names), *shape, dtype=dtype) for shape in bucket.shapes)
    columns = [buffer.split([len(layer.names) for layer in bucket.layers]) for buffer in buffers]
    return buffers, [rows.flatten(0, 1) for own in zip(*columns, strict=True) for rows in own]

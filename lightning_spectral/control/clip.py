"""The ``clip`` mode, which chooses an algorithm for each bucket."""

from collections.abc import Hashable
from typing import override

from torch import Tensor

from lightning_spectral.control import cuda_graph
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.options import CapOptions
from lightning_spectral.control.polynomial_clip.clipping import clip_factors_, clip_matrices_, find_min_idle_caps
from lightning_spectral.control.polynomial_clip.state import PolynomialState
from lightning_spectral.control.projectors import Projection, Projector, SubspaceClip
from lightning_spectral.control.rounding import round_stochastically_
from lightning_spectral.control.step import StepResult
from lightning_spectral.distributed.executor import write_bucket
from lightning_spectral.functional.linalg import devices
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.shards import write_weights
from lightning_spectral.operators.base import Factors, require_finite
from lightning_spectral.operators.dense import Dense
from lightning_spectral.operators.diagonal import Diagonal


class Clip(Projector):
    """Lowers only the singular values that are over the cap.

    The polynomial clip is near the exact projection only for a small excess. So the subspace clip, which decomposes,
    also serves for the starting weights, after a large drop of a cap, and for a proof that fails by much.
    """

    def __init__(self, caps: CapTable, options: CapOptions) -> None:
        self._caps, self._options, self._subspace = caps, options, SubspaceClip(caps)

    def uses_polynomial(self, bucket: Bucket) -> bool:
        algorithm = self._options.algorithm
        is_selected = devices.is_launch_bound(bucket.device) if algorithm == "auto" else algorithm == "polynomial"
        return is_selected and bucket.can_materialize

    @override
    def is_capturable(self, bucket: Bucket) -> bool:
        is_clamped = isinstance(bucket.operator, Diagonal)
        return is_clamped or (self.uses_polynomial(bucket) and not self._caps.has_dropped(bucket))

    @override
    def prepare(self, bucket: Bucket, state: BucketState) -> Hashable | None:
        if not self.uses_polynomial(bucket):
            return self.is_capturable(bucket) or None
        (polynomial := state.polynomial).review_shortcuts()
        if polynomial.requested_fraction is not None or self._caps.has_dropped(bucket):
            return None
        return polynomial.get_graph_signature()

    @override
    def finish(self, bucket: Bucket, state: BucketState) -> None:
        if self.uses_polynomial(bucket):
            state.polynomial.start_reading()

    @override
    def run(self, bucket: Bucket, state: BucketState) -> StepResult:
        if not self.uses_polynomial(bucket):
            return super().run(bucket, state)
        if is_real_matrix(bucket) and not self._caps.has_dropped(bucket):
            (rows, columns), caps = bucket.shapes[0], self._caps.get_tensor(bucket)
            estimates = clip_matrices_(bucket.get_matrix_stacks(), caps, get_polynomial_state(state), rows > columns)
        else:
            estimates = self._clip_by_polynomial_(bucket, factors := bucket.stack(), state)
            write_bucket(bucket, factors, write_weights)
        return StepResult({"estimate": estimates}, [])

    @override
    def project_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        if not self.uses_polynomial(bucket):
            return self._subspace.project_(bucket, factors, state)
        self.prepare(bucket, state)
        estimates = self._clip_by_polynomial_(bucket, factors, state)
        self.finish(bucket, state)
        return Projection(estimates, True)

    @override
    def prove_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        if not self.uses_polynomial(bucket):
            return self._subspace.prove_(bucket, factors, state)
        require_finite(bounds := bucket.operator.bound(factors, caps := self._caps.get_tensor(bucket)))
        if (bounds <= caps).all():
            return Projection(bounds, False)
        return Projection(self.lower_(bucket, factors, bounds), True)

    @override
    def lower_(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        return self._subspace.lower_(bucket, factors, bounds)

    @override
    def find_min_idle_caps(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        return find_min_idle_caps(bucket.operator, factors, bounds) if self.uses_polynomial(bucket) else bounds

    def _clip_by_polynomial_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Tensor:
        if self._caps.has_dropped(bucket):
            self._subspace.project_(bucket, factors, BucketState(bucket.names))
            self._caps.clear_drops(bucket)
        estimates = clip_factors_(bucket.operator, factors, self._caps.get_tensor(bucket), get_polynomial_state(state))
        round_stochastically_(factors, bucket.dtype, state)
        return estimates


def is_real_matrix(bucket: Bucket) -> bool:
    """Whether the weights themselves can be the operands of ``clip_matrices_``."""
    is_direct = bucket.dtype == bucket.working_dtype and bucket.parameters[0].device == bucket.device
    return isinstance(bucket.operator, Dense) and is_direct and not bucket.dtype.is_complex


def get_polynomial_state(state: BucketState) -> PolynomialState:
    """A user's graph runs no Python that could end a shortcut, so it takes none."""
    polynomial = state.polynomial
    return (
        PolynomialState(polynomial.step_counts, polynomial.peaks)
        if cuda_graph.is_capturing_user_graph()
        else polynomial
    )

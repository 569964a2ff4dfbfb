"""The ways to bring stacked layers under their caps. A trailing underscore means that ``factors`` change in place."""

import math
from abc import abstractmethod
from typing import NamedTuple, override

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.rounding import round_stochastically_
from lightning_spectral.control.scaling import round_and_bound_, scale_under_caps_
from lightning_spectral.control.step import BucketStep, StepResult
from lightning_spectral.control.subspace_clip.clipping import clip, clip_to_threshold, get_norm_estimates, restart_clip
from lightning_spectral.distributed.executor import write_bucket
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.shards import write_weights
from lightning_spectral.operators.base import Factors, require_finite
from lightning_spectral.operators.diagonal import Diagonal

_MIN_CLIPPED_EXCESS = 1.02
"""A smaller ratio of bound to cap may be only the bound's own looseness, which scaling removes."""


class Projection(NamedTuple):
    """Each layer's norm, as an estimate or as a proven bound, and whether any weight changed."""

    norms: Tensor
    changed: bool


class Projector(BucketStep):
    @abstractmethod
    def project_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        """The cheap correction after each optimizer step. Its norms are estimates."""

    @abstractmethod
    def prove_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        """Make the weights that the last steps left provably under their caps, as stored in ``bucket.dtype``."""

    @abstractmethod
    def lower_(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        """The same for weights that no step made, of which some ``bounds`` exceed the cap. Returns the new bounds."""

    def find_min_idle_caps(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        """The least caps under which a step leaves these weights unchanged, if they exceed the usual margin."""
        return bounds

    @override
    def compute(self, bucket: Bucket, factors: Factors, state: BucketState) -> tuple[dict[str, Tensor], Factors | None]:
        estimates, changed = self.project_(bucket, factors, state)
        return {"estimate": estimates}, factors if changed else None

    @override
    def run(self, bucket: Bucket, state: BucketState) -> StepResult:
        scalars, factors = self.compute(bucket, bucket.stack(), state)
        if factors is not None:
            write_bucket(bucket, factors, write_weights)
        return StepResult(scalars, [])


def clamp_gains_(bucket: Bucket, factors: Factors, caps: Tensor, bounds: Tensor | None = None) -> Projection:
    """The projection of diagonal operators in every mode. It is exact, and reads nothing from the device.

    With ``bounds`` it is a proof, which changes only the layers whose bound exceeds their cap.
    """
    operator = bucket.operator
    assert isinstance(operator, Diagonal)
    if bounds is not None:
        require_finite(bounds)
        caps = caps.where(bounds > caps, math.inf)
    operator.clamp_(factors, caps, bucket.dtype)
    norms = operator.bound(factors)
    if bounds is not None and (norms > caps).any():
        raise OverflowError(f"cannot be brought under the cap in {bucket.dtype}. Increase `max_norm`")
    return Projection(norms, True)


class SubspaceClip(Projector):
    """Finds the singular values over the cap adaptively, which takes host reads, and lowers those."""

    def __init__(self, caps: CapTable) -> None:
        self._caps = caps

    @override
    def project_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        if isinstance(bucket.operator, Diagonal):
            return clamp_gains_(bucket, factors, self._caps.get_tensor(bucket))
        generator = state.create_generator()
        if changed := clip(bucket.operator, factors, self._caps.get_tensor(bucket), state.clip, generator):
            round_stochastically_(factors, bucket.dtype, state)
        return Projection(get_norm_estimates(state.clip, len(bucket.names)), changed)

    @override
    def prove_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        if isinstance(bucket.operator, Diagonal):
            return clamp_gains_(bucket, factors, self._caps.get_tensor(bucket), bucket.operator.bound(factors))
        caps, generator = self._caps.get_tensor(bucket), state.create_generator()
        if changed := clip_to_threshold(bucket.operator, factors, caps, state.clip, generator):
            round_stochastically_(factors, bucket.dtype, state)
        require_finite(bounds := bucket.operator.bound(factors, caps))
        if (bounds <= caps).all():
            return Projection(bounds, changed)
        return Projection(self._clip_and_scale_(bucket, factors, bounds, state, generator), True)

    @override
    def lower_(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        if isinstance(bucket.operator, Diagonal):
            return clamp_gains_(bucket, factors, self._caps.get_tensor(bucket), bounds).norms
        state = BucketState(bucket.names)
        return self._clip_and_scale_(bucket, factors, bounds, state, state.create_generator())

    def _clip_and_scale_(
        self, bucket: Bucket, factors: Factors, bounds: Tensor, state: BucketState, generator: torch.Generator
    ) -> Tensor:
        caps = self._caps.get_tensor(bucket)
        if (bounds > _MIN_CLIPPED_EXCESS * caps).any():
            restart_clip(state.clip)
            # Doubling the cap of a proven layer leaves it unchanged.
            clip(bucket.operator, factors, torch.where(bounds > caps, caps, 2 * caps), state.clip, generator)
            bounds = round_and_bound_(bucket, factors, caps)
        return scale_under_caps_(bucket, factors, caps, bounds, state)

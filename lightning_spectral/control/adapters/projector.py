"""The ``clip`` and ``rescale`` modes of adapted layers."""

import functools
from collections.abc import Hashable
from typing import override

import torch
from torch import Tensor

from lightning_spectral.control.adapters.measurements import project_due_frequencies_
from lightning_spectral.control.adapters.subspace import AdapterSubspace, find_max_scales
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.caps import get_initial_ratio
from lightning_spectral.control.options import CapOptions
from lightning_spectral.control.projectors import Projection, Projector
from lightning_spectral.control.rounding import round_stochastically_
from lightning_spectral.control.step import StepResult
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.tracker import Bases
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.adapted.products import AdaptedProducts
from lightning_spectral.operators.base import Factors, require_finite

_FIXED_PASSES, _FIXED_CORRECTIONS = 2, 2
"""The subspaces in a step that reads nothing from the device, and the Polyak steps in each."""
_MAX_PASSES, _MAX_CORRECTIONS = 20, 8
_CONVERGED_CHANGE = 0.002
"""A pass that changes no norm by this fraction of its cap is the last."""


class AdapterProjector(Projector):
    """Corrects the trained factors of adapted layers, and passes every other bucket to ``other``.

    Args:
        options: None stands for an adaptive clip.
    """

    def __init__(self, other: Projector, caps: CapTable, options: CapOptions | None = None) -> None:
        self._other, self._caps, self._options = other, caps, options

    @override
    def is_capturable(self, bucket: Bucket) -> bool:
        if not isinstance(operator := bucket.operator, Adapted):
            return self._other.is_capturable(bucket)
        return bool(operator.scaled_factors) and not self._is_adaptive(bucket)

    @override
    def prepare(self, bucket: Bucket, state: BucketState) -> Hashable | None:
        return self.is_capturable(bucket) or None if _is_adapted(bucket) else self._other.prepare(bucket, state)

    @override
    def finish(self, bucket: Bucket, state: BucketState) -> None:
        if not _is_adapted(bucket):
            self._other.finish(bucket, state)

    @override
    def run(self, bucket: Bucket, state: BucketState) -> StepResult:
        return super().run(bucket, state) if _is_adapted(bucket) else self._other.run(bucket, state)

    @override
    def project_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        if not isinstance(operator := bucket.operator, Adapted):
            return self._other.project_(bucket, factors, state)
        if not operator.scaled_factors:
            return Projection(operator.compute_spectrum(factors, 1).norm, False)
        return self._project_bucket_(operator, bucket, factors, state, operator.get_clip_settings(factors).tolerance)

    @override
    def prove_(self, bucket: Bucket, factors: Factors, state: BucketState) -> Projection:
        if not isinstance(operator := bucket.operator, Adapted):
            return self._other.prove_(bucket, factors, state)
        changed = bool(operator.scaled_factors) and self._project_bucket_(operator, bucket, factors, state, 0).changed
        require_finite(bounds := operator.bound(factors, caps := self._caps.get_tensor(bucket)))
        if (bounds <= caps).all():
            return Projection(bounds, changed)
        return Projection(self.lower_(bucket, factors, bounds), True)

    @override
    def lower_(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        if not isinstance(operator := bucket.operator, Adapted):
            return self._other.lower_(bucket, factors, bounds)
        bounds, caps = bounds.clone(), self._caps.get_tensor(bucket)
        for index in (bounds > caps).nonzero()[:, 0].tolist():
            own_factors, cap = tuple(factor[index : index + 1] for factor in factors), caps[index : index + 1]
            bounds[index : index + 1] = self._lower_layer_(operator.select_layer(index), own_factors, cap, bucket.dtype)
        return bounds

    @override
    def find_min_idle_caps(self, bucket: Bucket, factors: Factors, bounds: Tensor) -> Tensor:
        if not isinstance(operator := bucket.operator, Adapted):
            return self._other.find_min_idle_caps(bucket, factors, bounds)
        if not any(factors[index].any() for index in operator.scaled_factors.values()):
            return bounds
        # An adapter may start by lowering its base's norm.
        return operator.bound_frozen_part(factors, bounds) / get_initial_ratio(operator, factors)

    def _is_adaptive(self, bucket: Bucket) -> bool:
        algorithm = self._options.algorithm if self._options else "subspace"
        return not devices.is_launch_bound(bucket.device) if algorithm == "auto" else algorithm == "subspace"

    @property
    def _is_clip(self) -> bool:
        return self._options is None or self._options.mode == "clip"

    def _project_bucket_(
        self, operator: Adapted, bucket: Bucket, factors: Factors, state: BucketState, tolerance: float
    ) -> Projection:
        """An adaptive step does not read the bases if the norms cannot have reached ``tolerance`` times their caps."""
        caps, bases = self._caps.get_tensor(bucket), state.ky_fan_bases
        if not self._is_adaptive(bucket):
            projection = self._project_by_fixed_passes_(operator, factors, caps, bases)
        elif operator.is_low_rank:
            project_fn = functools.partial(self._project_adaptively_, factors, caps)
            projection = project_due_frequencies_(operator, factors, bases, tolerance * caps, project_fn)
        else:
            norms, changed = self._project_adaptively_(factors, caps, AdaptedProducts(operator, factors), bases)
            projection = Projection(norms.amax(1), changed)
        if projection.changed:
            round_stochastically_(factors, bucket.dtype, state)
        return projection

    def _project_by_fixed_passes_(self, operator: Adapted, factors: Factors, caps: Tensor, bases: Bases) -> Projection:
        subspace = AdapterSubspace(AdaptedProducts(operator, factors), factors, bases, decompose=False)
        settings = operator.get_clip_settings(factors)
        for _ in range(_FIXED_PASSES):
            subspace.advance()
            targets = subspace.compute_targets(caps, settings.threshold)
            for _ in range(_FIXED_CORRECTIONS * self._is_clip):
                subspace.subtract_excess_(targets)
        subspace.scale_under_(targets, self._compute_margins(operator, factors, caps))
        return Projection(subspace.estimate_norms(), True)

    def _project_adaptively_(
        self, factors: Factors, caps: Tensor, products: AdaptedProducts, bases: Bases
    ) -> Projection:
        """Its norms are ``(layers, frequencies)``."""
        require_finite(*factors)
        operator, subspace = products.operator, AdapterSubspace(products, factors, bases, decompose=True)
        threshold, tolerances = operator.get_clip_settings(factors).threshold, _CONVERGED_CHANGE * caps
        norms, changed = subspace.estimate_previous_norms(), False
        for _ in range(_MAX_PASSES):
            subspace.advance()
            previous, norms = norms, subspace.estimate_previous_norms()
            changes = (norms - previous).abs()
            if (norms > threshold * caps).any():
                targets, changed, uncorrected = subspace.compute_targets(caps, threshold), True, norms
                for _ in range(_MAX_CORRECTIONS * self._is_clip):
                    subspace.subtract_excess_(targets)
                    if subspace.is_under(threshold * caps + tolerances).all():
                        break
                subspace.scale_under_(targets, self._compute_margins(operator, factors, caps))
                norms = subspace.estimate_norms()
                changes = changes.maximum(uncorrected - norms)
            if not (changes > tolerances).any():
                break
        return Projection(subspace.estimate_frequency_norms(), changed)

    def _compute_margins(self, operator: Adapted, factors: Factors, caps: Tensor) -> Tensor:
        """By how much a squared norm may stay over its target before the adapter is scaled."""
        settings = operator.get_clip_settings(factors)
        return (settings.tolerance**2 - settings.threshold**2) * self._is_clip * caps.square()

    def _lower_layer_(self, operator: Adapted, factors: Factors, cap: Tensor, dtype: torch.dtype) -> Tensor:
        """Project, and then scale the adapter by the largest factor at which its rounded values are proven."""

        def round_scaled(scales: Tensor) -> Factors:
            copies = tuple(map(torch.clone, factors))
            operator.scale_(copies, scales)
            return tuple(copy.to(dtype).to(copy.dtype) for copy in copies)

        def is_proven(scales: Tensor) -> Tensor:
            return operator.bound(round_scaled(scales), cap) <= cap

        if not operator.bound_frozen_part(factors, cap) <= cap:
            raise OverflowError(
                "is over its cap with its frozen weights alone: the base, and any merged or untrained adapter. "
                "Call unmerge_adapter() or set_adapter() before the weights are proven, or increase `max_norm`"
            )
        self._project_adaptively_(factors, cap, AdaptedProducts(operator, factors), {})
        if (bounds := operator.bound(rounded := round_scaled(torch.ones_like(cap)), cap)) > cap:
            bounds = operator.bound(rounded := round_scaled(find_max_scales(is_proven, cap)), cap)
        if not bounds <= cap:
            raise OverflowError("has a frozen base that leaves its adapter no margin. Increase `max_norm`")
        torch._foreach_copy_(factors, rounded)
        return bounds


def _is_adapted(bucket: Bucket) -> bool:
    return isinstance(bucket.operator, Adapted)

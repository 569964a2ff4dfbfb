"""Clipping the singular values that exceed a cap, and no others. Every value here is an estimate, not a bound.

A layer has one matrix, or one for each sampled frequency of a convolution. One call of ``clip``:

1. estimates the norm of each matrix's update since the last call (``update_norms``);
2. selects the matrices that may have reached their tolerance, often none (``selection``);
3. runs a *pass* on those: it estimates their top singular values (``tracking``) and subtracts the excess over the
   threshold as a low-rank term;
4. repeats the pass on the matrices whose estimates have not converged, or whose correction was large.

The constants, and all values called *ratios*, are fractions of the layer's cap. Decisions are made on the host.
"""

import numpy as np
import torch
from torch import Tensor

from lightning_spectral.control.subspace_clip.selection import Array, MatrixSelection
from lightning_spectral.control.subspace_clip.state import ClipState
from lightning_spectral.control.subspace_clip.tracking import PartialSVD, Tracker, get_block_sizes, join_values
from lightning_spectral.control.subspace_clip.update_norms import (
    Snapshot,
    estimate_update_norms,
    is_comparable,
    take_snapshot,
)
from lightning_spectral.operators.base import ClipSettings, Factors, SupportsClip, require_finite

_UPDATE_NORM_PER_PASS = 0.5
"""The accumulated update norm that one pass compensates."""
_STALE_UPDATE_NORM = 0.4
"""Above this accumulated update norm, a tracked matrix gets a pass even if it is far under its cap."""
_RESET_UPDATE_NORM = 2.5
"""A larger update makes the stored subspace useless."""
_MIN_ACTIVE_EXCESS = 0.001
"""A value that is this far over the threshold has grown since it was last clipped."""
_MAX_LOCAL_EXCESS = 0.1
"""An inexact subtraction of a larger excess changes all of a layer's matrices."""
_MAX_SUBTRACTED_RATIO = 30.0
"""Above this, subtraction would lose too much precision, so the layer is scaled down first."""
_MAX_PASSES = 60


def clip(operator: SupportsClip, factors: Factors, caps: Tensor, state: ClipState, generator: torch.Generator) -> bool:
    """Clip ``factors`` in place, tolerating a small excess over the threshold. Returns whether they changed.

    Raises:
        FloatingPointError: If a weight is not finite. Nothing has been written then.
    """
    return _Clipper(operator, factors, caps, state, generator, operator.get_clip_settings(factors)).run()


def clip_to_threshold(
    operator: SupportsClip, factors: Factors, caps: Tensor, state: ClipState, generator: torch.Generator
) -> bool:
    """``clip`` that tolerates no excess over the threshold, so that a proof of the cap can follow."""
    settings = operator.get_clip_settings(factors)
    return _Clipper(operator, factors, caps, state, generator, settings._replace(tolerance=settings.threshold)).run()


def get_norm_estimates(state: ClipState, layer_count: int) -> Tensor:
    """Each layer's norm as ``clip`` last estimated it, in host memory."""
    return torch.from_numpy(state.max_singular_values.numpy().reshape(layer_count, -1).max(1))


def restart_clip(state: ClipState) -> None:
    """Make the next ``clip`` decompose every matrix in full."""
    state.snapshot = []


class _Clipper:
    """One call of ``clip``. A method that returns a selection gives the matrices for the next pass, or None.

    ``caps`` is ``(layers, 1)``. ``norms``, ``counts`` and ``accumulated`` share memory with the state.
    ``pending_norms`` are the ratios that this call has added to ``accumulated``; NaN once a matrix has had a pass.
    """

    def __init__(
        self,
        operator: SupportsClip,
        factors: Factors,
        caps: Tensor,
        state: ClipState,
        generator: torch.Generator,
        settings: ClipSettings,
    ) -> None:
        self.operator, self.factors = operator.split_groups(factors)
        self.caps = caps.numpy(force=True).repeat(len(self.factors[0]) // len(caps))[:, None]
        self.state, self.settings = state, settings
        self.tracker = Tracker(self.operator, self.factors, state.subspace, generator)
        self.changed = self.is_reset = self.needs_full_decomposition = False
        self.snapshot: Snapshot = []

    def run(self) -> bool:
        operator, factors, state = self.operator, self.factors, self.state
        if not operator.can_materialize(factors):
            self._scale_by_bound()
            return True
        self.snapshot = self._take_snapshot()
        if is_comparable(self.snapshot, state.snapshot):
            self._view_state()
            update_norms = self._estimate_update_norms()
            # The comparison is false for NaN.
            selection = self._select_first(update_norms) if update_norms.max() <= _RESET_UPDATE_NORM else self._reset()
        else:
            selection = self._reset()
        for _ in range(_MAX_PASSES):
            if selection is None:
                break
            selection = self._run_pass(selection)
        if selection is not None:
            # The passes did not converge, and the last one may have overshot. Scaling cannot overshoot.
            self._scale_by_bound()
            restart_clip(state)
            return True
        state.snapshot = self.snapshot or self._take_snapshot()
        return self.changed

    def _take_snapshot(self) -> Snapshot:
        return take_snapshot(self.factors, self.tracker.layout.matrix_count)

    def _estimate_update_norms(self) -> Array:
        return estimate_update_norms(self.operator, self.factors, self.snapshot, self.state.snapshot, self.caps)

    def _view_state(self) -> None:
        self.norms, self.counts, self.accumulated = self.state.get_arrays()

    def _reset(self) -> MatrixSelection | None:
        """Reset the state and select all. The first reset starts from a random basis, later ones decompose in full."""
        require_finite(*self.factors)
        state, self.is_reset = self.state, True
        count = self.tracker.reset(starts_randomly=not state.max_singular_values.numel())
        accumulated = torch.from_numpy((_RESET_UPDATE_NORM * self.caps).repeat(self.tracker.layout.matrix_count, 1))
        state.accumulated_update_norms, state.max_singular_values = accumulated, torch.zeros_like(accumulated)
        state.near_cap_counts = torch.full_like(accumulated, count, dtype=torch.long)
        self._view_state()
        self.pending_norms = np.full_like(self.norms, np.nan)
        return MatrixSelection.from_priorities(self.accumulated)

    def _select_first(self, update_norms: Array) -> MatrixSelection | None:
        """The due matrices. If some may need a correction that changes the others, those others wait for it."""
        self.accumulated += update_norms * self.caps
        self.pending_norms = update_norms.copy()
        priorities = self._compute_priorities()
        if not self.settings.is_exact and (first := priorities * (update_norms > _MAX_LOCAL_EXCESS)).max() > 0:
            priorities = first
        return MatrixSelection.from_priorities(priorities)

    def _compute_priorities(self) -> Array:
        """Positive where the last norm plus later updates exceeds the tolerance, or the subspace is stale."""
        margins = np.maximum(self.settings.tolerance - self.norms / self.caps, 0)
        if self.state.subspace.rank:
            margins = np.minimum(margins, _STALE_UPDATE_NORM)
        priorities: Array = self.accumulated / self.caps - margins
        return priorities

    def _run_pass(self, selection: MatrixSelection) -> MatrixSelection | None:
        settings, index, rank = self.settings, selection.index, self.state.subspace.rank
        selected, caps = selection.gather(self.factors), self.caps[selection.layers]

        # Estimate the top singular values. `ratios` is (layers, matrices, groups, values).
        is_full = self.needs_full_decomposition or not rank
        if is_full:
            svds = list(self.tracker.decompose_fully(selected, selection, caps, settings.threshold))
        else:
            svds = list(self.tracker.iterate(selected, selection, caps, self.counts))
        ratios = join_values(svds) / caps[..., None, None]
        max_ratios = ratios[..., 0].max(2)
        counts = (ratios > settings.threshold + _MIN_ACTIVE_EXCESS).sum(3).max(2)
        is_saturated = counts >= (np.inf if is_full else get_block_sizes(svds))
        remaining = np.maximum(self.accumulated[index] - (np.inf if is_full else _UPDATE_NORM_PER_PASS) * caps, 0)
        converged = (remaining == 0) & ~is_saturated
        self.norms[index], self.accumulated[index] = max_ratios * caps, remaining
        self.counts[index] = counts if is_full else np.maximum(counts, self.counts[index] - 1)
        if max_ratios.max() > _MAX_SUBTRACTED_RATIO:
            self._scale_(_MAX_SUBTRACTED_RATIO / 2 * self.caps[:, 0], self.norms.max(1))
            return self._reset()

        self.tracker.update(svds, self.counts)
        self.needs_full_decomposition = self.is_reset and bool(is_saturated.any())
        if not rank and self.state.subspace.rank:
            # Tracking has just begun, and the matrices outside this pass have random bases.
            self.accumulated += _RESET_UPDATE_NORM * self.caps
            self.accumulated[index] = 0

        # Deferring a small excess avoids most writes.
        tolerated = 0.6 * settings.threshold + 0.4 * settings.tolerance
        max_unchecked = settings.threshold + settings.max_unchecked_excess
        if settings.is_exact:
            is_clipped = (max_ratios > tolerated) & converged
            needs_check = max_ratios > (np.inf if is_full else max_unchecked)
        else:
            layer_ratios = max_ratios.max(1, keepdims=True)
            is_clipped = (layer_ratios > tolerated) & (counts > 0)
            needs_check = (layer_ratios > max_unchecked) & (max_ratios > min(settings.tolerance, max_unchecked))
        self.pending_norms[index] = np.nan
        if is_clipped.any():
            amounts = np.maximum(ratios - settings.threshold, 0) * (is_clipped * caps)[..., None, None]
            self._subtract_excess(selection, selected, svds, amounts)
        return self._select_next(selection, needs_check | ~converged, max_ratios.max(1))

    def _select_next(
        self, selection: MatrixSelection, needs_pass: Array, layer_ratios: Array
    ) -> MatrixSelection | None:
        """The matrices of ``selection`` that need another pass, and those that are due after its correction."""
        is_large = layer_ratios > self.settings.threshold + _MAX_LOCAL_EXCESS
        if self.settings.is_exact or not is_large.any():
            priorities = self._compute_priorities()
        else:
            has_had_pass = np.isnan(self.pending_norms)
            if not has_had_pass.all():
                # The correction undoes much of the update, so the net change is smaller than either.
                self.snapshot = self._take_snapshot()
                net_norms = np.where(has_had_pass, np.nan, self._estimate_update_norms())
                self.accumulated += np.nan_to_num(net_norms - self.pending_norms) * self.caps
                self.pending_norms = net_norms
            priorities = self._compute_priorities()
            is_outdated = has_had_pass[selection.layers] & is_large[:, None]
            priorities[selection.layers] = np.where(is_outdated, 1, priorities[selection.layers])
        priorities[selection.index] = np.where(needs_pass, 1, priorities[selection.index])
        return MatrixSelection.from_priorities(priorities)

    def _subtract_excess(
        self, selection: MatrixSelection, selected: Factors, svds: list[PartialSVD], amounts: Array
    ) -> None:
        chunks = np.split(amounts, np.cumsum([svd.selection.count for svd in svds[:-1]], dtype=int), 1)
        excess = [svd.get_excess(chunk) for svd, chunk in zip(svds, chunks, strict=True) if chunk.any()]
        self.operator.subtract_excess_(selected, excess)
        selection.scatter_(self.factors, selected)
        if self.settings.is_exact:
            self.norms[selection.index] -= amounts[..., 0].max(2)
        self.changed, self.snapshot = True, []

    def _scale_by_bound(self) -> None:
        """The fallback: scale each layer as a whole, until its proven bound is at most the threshold."""
        require_finite(bounds := self.operator.bound(self.factors))
        norms, thresholds = bounds.numpy(force=True), self.settings.threshold * self.caps[:, 0]
        self.state.max_singular_values = torch.from_numpy(np.minimum(norms, thresholds)[:, None])
        self._scale_(thresholds, norms)

    def _scale_(self, max_norms: Array, norms: Array) -> None:
        scales = torch.from_numpy(max_norms / np.maximum(norms, max_norms))
        self.operator.scale_(self.factors, scales.to(self.factors[0].device))
        self.changed, self.snapshot = True, []

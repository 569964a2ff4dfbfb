"""The state of the polynomial clip, and the rule that decides which of its two shortcuts a large layer may take.

A small layer takes neither. A subspace holds the cap while it contains every singular value near it and one power step
can follow the optimizer's. An interleaved grid holds it while the norm grows little in a few steps. Each clip measures
both on the device, and the host reads that a step later, when it has long been computed.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.devices import DelayedRead
from lightning_spectral.functional.projection.polynomial import Correction

WINDOW_SIZE = 16
"""A shortcut ends at any step. It starts after this many steps that would have allowed it."""
_MAX_REVIEW_PERIOD = 256
"""Each change costs a new graph, so shortcuts start only at step 16, 32, 64 and so on, up to this period."""
_RANK_PER_NEAR_CAP_VALUE = 2
_RANK_HEADROOM, _MAX_OVERFILL = 1.5, 1.1
_MAX_RANK_FRACTION = 1 / 3
"""Above this, full rank is about as fast."""

# The largest norms before a clip, over its target.
_MAX_NORM_IN_SUBSPACE = 1.06
_MAX_NORM_TO_START_INTERLEAVING, _MAX_NORM_TO_KEEP_INTERLEAVING = 1.02, 1.04


@dataclass
class PolynomialState:
    """The first axis of each tensor indexes the layers. Checkpoints store the tensors, under these field names.

    Attributes:
        step_counts: The number of clips so far.
        peaks: ``(layers, 2)``: the largest norm before a clip, and the largest near-cap count over the number of rows,
            in the current window.
        subgrid_counts: The number of subgrids of frequencies, or None if there is one.
        positions: The subgrid of frequencies that the last clip took, or None if each clip takes all.
        bases: ``(layers, subgrids, matrices, rank, rows)``, or None at full rank.
        sketches: The same for a few combinations of each matrix's columns, as of its last clip.
        requested_fraction: The new rank over the number of rows, if the next clip is to change it.
    """

    step_counts: Tensor | None = None
    peaks: Tensor | None = None
    subgrid_counts: Tensor | None = None
    positions: Tensor | None = None
    bases: Tensor | None = None
    sketches: Tensor | None = None
    requested_fraction: float | None = None
    _reading: DelayedRead | None = field(default=None, init=False, repr=False)

    @property
    def shortcuts(self) -> tuple[int | None, bool]:
        """The rank, and whether the grid is interleaved."""
        return None if self.bases is None else self.bases.shape[3], self.positions is not None

    def get_graph_signature(self) -> Hashable:
        """Changes when a graph that has captured this state must be discarded."""
        return self.shortcuts, *(x.data_ptr() for x in (self.bases, self.sketches, self.positions) if x is not None)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def count_step(self, caps: Tensor, subgrid_count: int = 1) -> None:
        """Call this at the start of each clip of a layer that may take a shortcut."""
        if self.step_counts is None:
            self.step_counts, self.peaks = caps.new_zeros(len(caps)), caps.new_zeros(len(caps), 2, dtype=torch.float32)
            self.subgrid_counts = torch.full_like(caps, subgrid_count) if subgrid_count > 1 else None
        self.step_counts.add_(1)

    def record_peaks(self, correction: Correction, row_count: int | None) -> None:
        """``row_count`` is None for matrices that are too small for a subspace."""
        if self.peaks is not None:
            counts = correction.near_cap_counts
            fractions = torch.ones_like(counts) if row_count is None else counts / row_count
            values = torch.stack([correction.norm_estimates, fractions], -1).view(len(self.peaks), -1, 2)
            self.peaks.clamp_(min=values.amax(1).float().nan_to_num_(math.inf))

    def start_reading(self) -> None:
        """Send the peaks to the host, after a clip."""
        if self.step_counts is not None and self.peaks is not None:
            self._reading = DelayedRead(torch.cat([self.step_counts[:1], self.peaks.view(-1)]))

    def review_shortcuts(self) -> None:
        """Choose the next clip's shortcuts. The choice does not depend on timing, so a resume repeats it."""
        if self.peaks is None:
            return
        if self._reading is None:
            self.start_reading()
        assert self._reading is not None
        (steps, *peaks), self._reading = self._reading.get_values(), None
        step_count, norm, near_cap_fraction = int(steps), max(peaks[::2]), max(peaks[1::2])
        is_review = step_count % WINDOW_SIZE == 0 and (
            step_count.bit_count() == 1 or step_count % _MAX_REVIEW_PERIOD == 0
        )

        current = 1 if self.bases is None else self.bases.shape[3] / self.bases.shape[4]
        required = min(1, _RANK_PER_NEAR_CAP_VALUE * near_cap_fraction) if norm <= _MAX_NORM_IN_SUBSPACE else 1
        # A subspace counts only its own values, so one that fills in a single step says little about the rest.
        required = 1 if required > _MAX_OVERFILL * current else required
        requested = _RANK_HEADROOM * required if _RANK_HEADROOM * required <= _MAX_RANK_FRACTION else 1
        if required > current or (is_review and 2 * requested < current):
            self.requested_fraction = requested

        if self.subgrid_counts is None or norm > _MAX_NORM_TO_KEEP_INTERLEAVING:
            self.positions = None
        elif is_review and norm <= _MAX_NORM_TO_START_INTERLEAVING and self.positions is None:
            # The clip could not update a tensor that was created in inference mode.
            with torch.inference_mode(False):
                self.positions = torch.zeros(len(self.peaks), dtype=torch.int64, device=self.peaks.device)
        if step_count % WINDOW_SIZE == 0:
            self.peaks.zero_()

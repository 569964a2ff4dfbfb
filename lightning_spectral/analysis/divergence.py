"""Deciding from a history of norms whether a run has diverged, and which layers grew first.

*Growth* is the ratio of two Frobenius norms of a parameter, each raised to that of rows of norm ``_MIN_ROW_NORM``. Rows
have about that norm at the usual initializations, so a parameter that starts near zero can reach a usual size.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_spectral.analysis.divergence_report import DivergedLayer, DivergenceReport

_LAGS = (16, 64, 256, 1024)
"""Each reading is compared with those this many readings earlier."""
_MIN_ROW_NORM = 0.5
_MEDIAN_WINDOW = 5
_ONSET_GROWTH, _LARGE_GROWTH = 2.0, 10.0
_MAX_OVERFLOW_COUNT = 20
_MAX_LISTED = 5


class _Criterion(NamedTuple):
    """The minimum growth of a weight, and the minimum ratios of the gradient's norm and of the loss."""

    growth: float
    gradient_ratio: float = 0.0
    loss_ratio: float = 0.0


_CRITERIA = (
    _Criterion(100),
    _Criterion(_LARGE_GROWTH, loss_ratio=2),
    _Criterion(_LARGE_GROWTH, gradient_ratio=10, loss_ratio=1),
    _Criterion(_ONSET_GROWTH, gradient_ratio=1000, loss_ratio=1),
)
_MAX_SHORT_LAG = _LAGS[1]
_FAILURE_CRITERIA = (_Criterion(_LARGE_GROWTH), _Criterion(_ONSET_GROWTH, gradient_ratio=10, loss_ratio=1))
"""These apply too, at the shortest lag, when a run ends in an exception."""


class ParameterInfo(NamedTuple):
    """A column of the history: the module's name, the parameter's name in it, and the length of its first axis."""

    module: str
    name: str
    row_count: int


class _Record(NamedTuple):
    """One batch. ``loss`` and ``gradient_norm`` are medians, so that one outlying batch changes neither."""

    step: int
    loss: float
    gradient_norm: float
    gradient_norms: np.ndarray
    weight_norms: np.ndarray


class DivergenceDetector:
    """A function of the readings alone, so ranks that have the same readings take the same decision."""

    def __init__(self, parameters: Sequence[ParameterInfo]) -> None:
        self._parameters = parameters
        self._min_norms = _MIN_ROW_NORM * np.sqrt([parameter.row_count for parameter in parameters])
        self._first_norms = np.zeros(len(parameters))
        self._records: deque[_Record] = deque(maxlen=_LAGS[-1] + 1)
        self._losses: deque[float] = deque(maxlen=_MEDIAN_WINDOW)
        self._gradient_norms: deque[float] = deque(maxlen=_MEDIAN_WINDOW)
        self._overflow_count = self._first_overflow_step = 0

    @np.errstate(all="ignore")
    def add_batch(
        self, step: int, loss: float, gradient_norms: np.ndarray, weight_norms: np.ndarray
    ) -> DivergenceReport | None:
        """Append the readings from before a batch's step, in which 0 means no reading, and check the weights."""
        total = float(np.linalg.norm(gradient_norms))
        if not math.isfinite(total):
            self._first_overflow_step = self._first_overflow_step if self._overflow_count else step
            self._overflow_count += 1
        elif total:
            self._overflow_count = 0
        self._first_norms = np.where(self._first_norms == 0, weight_norms, self._first_norms)
        if self._records:
            weight_norms = np.where(weight_norms == 0, self._records[-1].weight_norms, weight_norms)
        medians = _update_median(self._losses, loss), _update_median(self._gradient_norms, total)
        if len(self._records) == 1 and not self._records[0].gradient_norm:
            # The first record holds the initial weights alone, at which this batch was evaluated.
            self._records[0] = self._records[0]._replace(loss=medians[0], gradient_norm=medians[1])
        self._records.append(record := _Record(step, *medians, gradient_norms, weight_norms))
        references = self._get_references(len(self._records) - 1)
        growths = self._compute_growths([record], [self._records[row] for row in references]).max(1).tolist()
        if math.isinf(growths[0]):
            return self._create_report(len(self._records) - 1, "the norm of a weight is not finite")
        for lag, row, growth in zip(_LAGS, references, growths, strict=True):
            if reason := _find_reason(self._records[row], record, growth, _get_criteria(lag, row)):
                return self._create_report(len(self._records) - 1, reason, has_grown=True)
        return None

    @np.errstate(all="ignore")
    def check_last_readings(self, is_loss_scaled: bool, has_failed: bool) -> DivergenceReport | None:
        """Apply the criteria that depend on the present state of the run.

        Args:
            is_loss_scaled: Whether a loss scale above 1 can explain non-finite gradients.
            has_failed: Whether the run has ended in an exception, so that no further reading can confirm the last.
        """
        last_row = len(self._records) - 1
        if not is_loss_scaled and self._overflow_count >= (1 if has_failed else _MAX_OVERFLOW_COUNT):
            row = next(row for row, record in enumerate(self._records) if record.step >= self._first_overflow_step)
            return self._create_report(row, "the gradient is no longer finite")
        if has_failed and self._gradient_norms:
            reference = self._records[self._get_references(last_row)[0]]
            record = self._records[-1]._replace(gradient_norm=self._gradient_norms[-1])
            record = record._replace(loss=self._losses[-1]) if self._losses else record
            growth = float(self._compute_growths([record], [reference]).max())
            if reason := _find_reason(reference, record, growth, _FAILURE_CRITERIA):
                return self._create_report(last_row, reason, has_grown=True)
        return None

    def _get_references(self, row: int) -> list[int]:
        return [max(row - lag, 0) for lag in _LAGS]

    def _get_weight_norms(self, records: Sequence[_Record]) -> np.ndarray:
        norms = np.array([record.weight_norms for record in records])
        return np.where(norms == 0, self._first_norms, norms)

    def _compute_growths(self, records: Sequence[_Record], references: Sequence[_Record]) -> np.ndarray:
        """Each parameter's growth from ``references`` to ``records``, one of which holds a single record."""
        norms, initial_norms = (np.maximum(self._get_weight_norms(x), self._min_norms) for x in (records, references))
        # A parameter that was never finite, such as an additive mask, has not grown.
        return np.where(np.isfinite(initial_norms), np.where(np.isnan(norms), np.inf, norms / initial_norms), 1)

    def _create_report(self, row: int, reason: str, has_grown: bool = False) -> DivergenceReport:
        records = list(self._records)[: row + 1]
        is_non_finite = np.isinf(self._compute_growths(records[-1:], records[:1])[0])
        # Growth is ranked on the last finite weights: one non-finite value reaches all layers within a step.
        last_row = row - 1 if is_non_finite.any() else row
        references = self._get_references(last_row)
        growths = self._compute_growths([records[last_row]], [records[x] for x in references]).max(1)
        # The shortest lag that holds half the growth, on a logarithmic scale, leaves out earlier, healthy growth.
        first_row = references[np.argmax(growths >= np.sqrt(growths.max()))]
        window, onsets = records[first_row:], {}
        if has_grown or growths[0] >= _ONSET_GROWTH or growths.max() >= _LARGE_GROWTH:
            onsets = _find_growth_onsets(self._compute_growths(records[first_row : last_row + 1], window[:1]))
        onsets = onsets or _find_non_finite_onsets(window, is_non_finite)

        layers: dict[str, DivergedLayer] = {}
        weight_norms, gradient_norms = self._get_weight_norms(window), np.array([x.gradient_norms for x in window])
        for column, onset in onsets.items():
            (module, name, _), gradients = self._parameters[column], gradient_norms[:, column]
            # Rounding removes the offset that tells a reading of zero from no reading.
            initial_norm, norm = (round(x, 20) for x in weight_norms[[0, -1], column].tolist())
            ratio = float(gradients.max() / gradients[np.argmax(gradients > 0)])
            layers.setdefault(module, DivergedLayer(module, name, window[onset].step, initial_norm, norm, ratio))
        return DivergenceReport(window[-1].step, reason, window[0].step, list(layers.values())[:_MAX_LISTED])


def _update_median(recent: deque[float], value: float) -> float:
    """The median of ``recent`` with ``value`` appended, unless that is 0 or not finite; 0 if there are no values."""
    if value and math.isfinite(value):
        recent.append(value)
    return statistics.median_low(recent or [0.0])


def _get_criteria(lag: int, reference_row: int) -> Sequence[_Criterion]:
    """Fast growth often saturates or deactivates units, so it counts without a rise in the loss or the gradient.

    A healthy run can grow that fast from its initialization, but then its loss falls.
    """
    fast_growth = _Criterion(_LARGE_GROWTH, loss_ratio=float(reference_row < _LAGS[0]))
    return (*_CRITERIA, fast_growth) if lag <= _MAX_SHORT_LAG else _CRITERIA


def _find_reason(before: _Record, after: _Record, growth: float, criteria: Sequence[_Criterion]) -> str | None:
    """A description of the first of ``criteria`` that holds. Without a loss, its ratio counts as 1."""
    if growth < _ONSET_GROWTH:
        return None
    gradient_ratio = after.gradient_norm / before.gradient_norm if before.gradient_norm else 1
    # Only a positive loss has a meaningful ratio.
    loss_ratio = after.loss / before.loss if min(before.loss, after.loss) > 0 else float(after.loss >= before.loss)
    for criterion in criteria:
        # A large loss may come from large targets, which only large weights can fit.
        min_growth = criterion.growth * (max(1, before.loss / 10) if loss_ratio < 2 else 1)
        if growth >= min_growth and gradient_ratio >= criterion.gradient_ratio and loss_ratio >= criterion.loss_ratio:
            changes = {
                "the loss": (before.loss, after.loss),
                "the gradient's norm": (before.gradient_norm, after.gradient_norm),
            }
            details = "".join(f", {name} went from {x:.3g} to {y:.3g}" for name, (x, y) in changes.items() if x)
            return f"since step {before.step} a weight grew {growth:.3g} times{details}"
    return None


def _find_growth_onsets(growths: np.ndarray) -> dict[int, int]:
    """The row from which each column has stayed over ``_ONSET_GROWTH``: earliest first, and then by growth there."""
    has_grown = growths >= _ONSET_GROWTH
    onsets = {x: len(growths) - int(np.argmin(has_grown[::-1, x])) for x in np.flatnonzero(has_grown[-1]).tolist()}
    return dict(sorted(onsets.items(), key=lambda item: (item[1], -growths[item[1], item[0]])))


def _find_non_finite_onsets(records: Sequence[_Record], has_non_finite_weight: np.ndarray) -> dict[int, int]:
    """The columns of the first reading in the last step that is not finite for some parameters but is for others.

    The last parameter comes first, because the backward pass spreads a non-finite gradient to earlier layers.
    """
    row = len(records) - 1
    # A non-finite gradient reaches the weights in the next record.
    gradient_row = row - 1 if has_non_finite_weight.any() else row
    gradients = records[gradient_row].gradient_norms
    is_trained = gradients != 0 if gradients.any() else records[row].weight_norms != 0
    candidates = [
        (~np.isfinite(gradients), gradient_row),
        (~np.isfinite(records[gradient_row].weight_norms), gradient_row),
    ]
    for is_affected, onset in [(has_non_finite_weight, row)] if np.isfinite(gradients).all() else candidates:
        if is_affected.any() and (~is_affected & is_trained).any():
            return dict.fromkeys(np.flatnonzero(is_affected)[::-1].tolist(), onset)
    return {}

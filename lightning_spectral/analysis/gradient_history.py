"""Statistics of one optimizer's gradient norms."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

_WINDOW_SIZE = 100
_SPIKE_FACTOR = 3.0
_MIN_SPIKE_HISTORY = 10


@dataclass
class GradientHistory:
    """One optimizer's gradient norms. Checkpoints store these fields.

    Attributes:
        recent: The last ``_WINDOW_SIZE`` finite norms.
        spikes: The number of norms over ``_SPIKE_FACTOR`` times the median of the window before them.
        overflows: The number of non-finite norms. Loss scaling causes some, so no other statistic includes them.
    """

    recent: list[float] = field(default_factory=list)
    spikes: int = 0
    overflows: int = 0

    def extend(self, norms: Iterable[float]) -> dict[str, float]:
        """Append the norms of further steps, and return the scalars to log."""
        finite = []
        for norm in norms:
            if not math.isfinite(norm):
                self.overflows += 1
                continue
            if len(self.recent) >= _MIN_SPIKE_HISTORY and norm > _SPIKE_FACTOR * statistics.median(self.recent):
                self.spikes += 1
            self.recent = [*self.recent[1 - _WINDOW_SIZE :], norm]
            finite.append(norm)
        scalars: dict[str, float] = {"gradient_spikes": self.spikes, "gradient_overflows": self.overflows}
        if finite:
            mean = statistics.fmean(self.recent)
            scalars |= {"gradient_norm": finite[-1], "gradient_norm_max": max(finite)}
            scalars["gradient_norm_variance"] = statistics.fmean((norm - mean) ** 2 for norm in self.recent)
        return scalars

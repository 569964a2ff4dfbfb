"""What follows from the readings of a run: scalars to log, audits after spikes, and the report of a divergence."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_spectral.analysis.divergence import DivergenceDetector, ParameterInfo
from lightning_spectral.analysis.divergence_report import DivergenceReport
from lightning_spectral.analysis.gradient_history import GradientHistory
from lightning_spectral.analysis.gradient_monitor import NormReadings
from lightning_spectral.layers.shards import reshard
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn.patterns import strip_wrapper_names

_MIN_INTERVAL_FRACTION = 0.1


class AuditRateLimiter:
    """Exponential backoff for unscheduled audits, in steps, so that all ranks agree.

    The interval starts at a tenth of ``period``, doubles with each audit up to ``period``, and starts again after
    ``period`` steps without a request.
    """

    def __init__(self, period: int) -> None:
        self._period = period
        self._interval = self._next_step = 0.0
        self._last_request_step: int | None = None

    def request_audit(self, step: int) -> bool:
        """Whether an audit may run at ``step``."""
        if self._last_request_step is None or step - self._last_request_step > self._period:
            self._interval = _MIN_INTERVAL_FRACTION * self._period
        self._last_request_step = step
        if step < self._next_step:
            return False
        self._next_step, self._interval = step + self._interval, min(2 * self._interval, self._period)
        return True


class StabilityMonitor:
    """Evaluates readings on the host, and sends nothing.

    Attributes:
        divergence: The first divergence of the fit, if there was one.
        has_anomaly: Whether the last readings held a spike, or a non-finite gradient that no loss scale explains.
    """

    def __init__(self, tracker: LayerTracker) -> None:
        self._tracker = tracker
        self.divergence: DivergenceReport | None = None
        self.has_anomaly = False
        self._parameters: list[Tensor] = []
        self._layout: list[tuple[int, bool]] = []
        self._names: list[str] = []
        self._detector = DivergenceDetector([])

    def process_readings(
        self, readings: NormReadings, histories: dict[int, GradientHistory], is_loss_scaled: bool, has_failed: bool
    ) -> dict[str, float]:
        """Extend each optimizer's entry of ``histories``, look for a divergence, and return the scalars to log."""
        self._update_columns(readings.parameters)
        self.has_anomaly, scalars = False, self._compute_layer_scalars(readings.gradient_norms)
        for index, norms in readings.get_optimizer_norms().items():
            prefix = f"optimizer_{index}/" if len(self._tracker.get_optimizers()) > 1 else "optimizer/"
            history = histories.setdefault(index, GradientHistory())
            spike_count, overflow_count = history.spikes, history.overflows
            scalars.update((prefix + key, value) for key, value in history.extend(norms).items())
            self.has_anomaly |= history.spikes > spike_count or (
                history.overflows > overflow_count and not is_loss_scaled
            )
        if self.divergence is None:
            self.divergence = self._add_batches(readings) or self._detector.check_last_readings(
                is_loss_scaled, has_failed
            )
        return scalars | {"diverged": float(self.divergence is not None)}

    def _add_batches(self, readings: NormReadings) -> DivergenceReport | None:
        """Give the detector one row for each batch, whatever the number of optimizers that it stepped."""
        starts = np.flatnonzero(np.diff(readings.steps, prepend=-1))
        norms = (np.maximum.reduceat(x, starts) for x in (readings.gradient_norms, readings.weight_norms))
        labels = readings.steps[starts].tolist(), readings.losses[starts].tolist()
        return next(filter(None, map(self._detector.add_batch, *labels, *norms, strict=True)), None)

    def _update_columns(self, parameters: list[Tensor]) -> None:
        """Start a new history if the optimizers hold other parameters than before."""
        if (layout := [(id(p), is_lazy(p)) for p in parameters]) == self._layout:
            return
        # The references keep the ids unique.
        self._parameters, self._layout, model = parameters, layout, self._tracker.model
        reshard(model)
        names = {id(parameter): strip_wrapper_names(name) for name, parameter in model.named_parameters()}
        self._names = [names.get(id(p), f"optimizer parameter {index}") for index, p in enumerate(parameters)]
        self._detector = DivergenceDetector(list(map(_describe_parameter, self._names, parameters, strict=True)))

    def _compute_layer_scalars(self, gradient_norms: np.ndarray) -> dict[str, float]:
        """The last finite gradient norm of each selected layer's weight."""
        columns = {id(parameter): column for column, parameter in enumerate(self._parameters)}
        scalars = {}
        for layer in self._tracker.selection.layers:
            if own := [columns[id(p)] for p in layer.parameters if id(p) in columns]:
                norms = np.linalg.norm(gradient_norms[:, own], axis=1)
                if len(norms := norms[np.isfinite(norms) & (norms > 0)]):
                    name = layer.id if len(layer.names) == 1 else self._names[own[0]]
                    scalars[f"{name}/gradient_norm"] = float(norms[-1])
        return scalars


def _describe_parameter(path: str, parameter: Tensor) -> ParameterInfo:
    parts: Sequence[str] = path.split(".")
    # `torch.nn.utils.parametrize` moves a module's parameter into a submodule.
    end = parts.index("parametrizations") if "parametrizations" in parts else len(parts) - 1
    row_count = 1 if is_lazy(parameter) or not parameter.ndim else max(1, len(parameter))
    return ParameterInfo(".".join(parts[:end]) or path, ".".join(parts[end:]), row_count)

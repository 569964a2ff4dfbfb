"""The audits, gradient readings and logging of ``TrueNormAuditCallback`` during one fit."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

import torch

from lightning_spectral.analysis.gradient_history import GradientHistory
from lightning_spectral.analysis.gradient_monitor import GradientMonitor
from lightning_spectral.analysis.report import AuditReport
from lightning_spectral.analysis.stability_monitor import AuditRateLimiter, StabilityMonitor
from lightning_spectral.analysis.training_audit import TrainingAuditor
from lightning_spectral.callbacks import tensorboard
from lightning_spectral.callbacks.moment_sharp import get_caps
from lightning_spectral.callbacks.trainer_loop import TrainerLoop
from lightning_spectral.layers.stack_tags import get_stack_names, reduce_stack_scalars


class AuditedFit:
    """All that ties the callback to a running fit. Every rank must make the same calls, except ``evaluate_failure``.

    Args:
        get_histories: Returns the callback's stored statistics, which a resume may replace after the fit has started.

    Attributes:
        counters_at_batch_start: The optimizer steps and the logger's step.
        has_stepped: Whether an optimizer has stepped in the current batch.
    """

    def __init__(
        self,
        loop: TrainerLoop,
        auditor: TrainingAuditor,
        gradients: GradientMonitor,
        tag: str,
        every_n_steps: int,
        get_histories: Callable[[], dict[int, GradientHistory]],
    ) -> None:
        self.loop, self.auditor, self.gradients = loop, auditor, gradients
        self._tag, self._get_histories = tag, get_histories
        self.stability, self._rate_limiter = StabilityMonitor(auditor.tracker), AuditRateLimiter(every_n_steps)
        self.hooks = contextlib.ExitStack()
        self.counters_at_batch_start = (0, 0)
        self.has_stepped = False
        self._logged_audit: tuple[int, str] | None = None
        self._plotted_audit: tuple[int, str] | None = None

    def run_audit(self) -> AuditReport:
        """Audit the layers, and log the result unless it has been logged at this step."""
        step = self.loop.get_logger_step()
        report = self.auditor.audit_layers(get_caps(self.loop.trainer), step)
        scalars = report.scalars() | self.auditor.compute_model_scalars()
        scalars |= {f"{name}/update_norm_estimate": norm for name, norm in self.auditor.update_norms.items()}
        # NaN is unequal to itself, but its text is not.
        if (logged := (step, repr(scalars))) == self._logged_audit:
            self._log_scalars(self._evaluate_readings())
            return report
        self._logged_audit = logged
        self._log_scalars(scalars | self._evaluate_readings())
        for writer in tensorboard.get_writers(self.loop.trainer):
            tensorboard.write_histograms(writer, self._tag, self._omit_large_stacks(report), step)
        return report

    def log_readings(self, step_count: int) -> bool:
        """Log the readings since the last call, and return whether they call for an audit."""
        previous = self.stability.divergence
        if not (scalars := self._evaluate_readings()):
            return False
        self._log_scalars(scalars)
        is_permitted = self.stability.has_anomaly and self._rate_limiter.request_audit(step_count)
        return is_permitted or self.stability.divergence is not previous

    def evaluate_failure(self) -> None:
        """Look for a divergence in this rank's last readings. Nothing is sent: the other ranks may not have failed."""
        start_step = self.counters_at_batch_start[1]
        self.gradients.after_batch(start_step)
        self.gradients.read_weights(max(self.loop.get_logger_step(), start_step + self.has_stepped))
        self._evaluate_readings(has_failed=True)

    def write_layout(self, report: AuditReport) -> None:
        # TensorBoard reads a run's first layout only, so layers that are yet to get their weights get charts now.
        layers = self.auditor.tracker.selection.layers
        later = [name for layer in layers if not (layer.readable or layer.unsupported_reason) for name in layer.names]
        for writer in tensorboard.get_writers(self.loop.trainer):
            writer.add_custom_scalars(tensorboard.create_layout(self._tag, self._omit_large_stacks(report), later))

    def write_figure(self, report: AuditReport | None) -> None:
        if report is not None and self._plotted_audit != self._logged_audit:
            self._plotted_audit = self._logged_audit
            for writer in tensorboard.get_writers(self.loop.trainer):
                tensorboard.write_figure(writer, self._tag, report, self.loop.get_logger_step())

    def _evaluate_readings(self, has_failed: bool = False) -> dict[str, float]:
        if (readings := self.gradients.collect_readings(is_local=has_failed)) is None:
            return {}
        scaler = self.loop.trainer.scaler
        is_loss_scaled = scaler is not None and scaler.get_scale() > 1
        return self.stability.process_readings(readings, self._get_histories(), is_loss_scaled, has_failed)

    def _omit_large_stacks(self, report: AuditReport) -> AuditReport:
        names = get_stack_names(self.auditor.tracker)
        return dataclasses.replace(report, layers=[layer for layer in report if layer.name not in names])

    def _log_scalars(self, scalars: Mapping[str, float]) -> None:
        scalars = reduce_stack_scalars(scalars, self.auditor.tracker)
        tagged = {f"{self._tag}/{key}": value for key, value in scalars.items()}
        self.loop.log_scalars(tagged)
        # `self.log` is refused in some of these hooks, and takes a metric object for every tag.
        values = torch.tensor(list(tagged.values()), dtype=torch.float64)
        self.loop.trainer.callback_metrics.update(zip(tagged, map(torch.clone, values), strict=True))

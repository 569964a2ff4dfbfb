"""Logging the true norms of a model while it trains."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.optim import Optimizer

from lightning_spectral.analysis.divergence_report import DivergenceReport
from lightning_spectral.analysis.gradient_history import GradientHistory
from lightning_spectral.analysis.gradient_monitor import GradientMonitor
from lightning_spectral.analysis.report import AuditReport
from lightning_spectral.analysis.training_audit import TrainingAuditor
from lightning_spectral.callbacks.audited_fit import AuditedFit
from lightning_spectral.callbacks.base import ControlCallback, Patterns
from lightning_spectral.callbacks.trainer_loop import (
    StandaloneCallback,
    TrainerLoop,
    format_state_key,
    get_callbacks,
    get_instance_index,
    get_picklable_attributes,
    raise_if_unsupported_strategy,
    raise_under_fabric,
)
from lightning_spectral.layers.layer_options import LayerOptions, Split, parse_split
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn import checks
from lightning_spectral.nn.patterns import parse_include, parse_patterns

STATE_VERSION = 1


class TrueNormAuditCallback(Callback, StandaloneCallback):
    """Logs each layer's true norms, how loose their bounds are, and the gradient's norm. It changes nothing.

    It audits when training starts, every so many steps, and when the fit ends. If a callback or a scheduler monitors
    one of its tags, it also audits before each validation and at the end of each epoch. It audits after a gradient
    spike too, with a rate limit, and if the run diverges it prints the layers that grew first.

    Args:
        every_n_steps: The number of optimizer steps between audits.
        ks: Which Ky Fan norms to log. A ``k`` above a layer's rank counts as its rank.
        include: Shell-style patterns for the modules to audit. The default is every supported layer being trained.
        exclude: Patterns for the modules to leave out.
        gradient_every_n_steps: The number of steps between readings of the gradient's norm. A reading is one pass
            over the gradient and one over the weights; a spike between two readings is missed.
        lipschitz_input_shape: The shape of an input to ``forward``, with its batch axis. If it is given, each audit
            also logs ``lipschitz_bound`` of the whole model.
        split: As for ``MomentSharpCallback``.
        include_normalization: Whether to audit the gains of normalization layers too.

    Attributes:
        report: The latest audit. After a fit, it describes the weights that the fit left.
        divergence: The ``DivergenceReport`` of the latest fit, or None if it has not diverged.
    """

    on_after_setup = on_after_optimizer_step = raise_under_fabric

    def __init__(
        self,
        every_n_steps: int = 1000,
        ks: Sequence[int] = (1, 8, 32),
        include: Patterns = None,
        exclude: Patterns = None,
        gradient_every_n_steps: int = 1,
        lipschitz_input_shape: Sequence[int] | None = None,
        split: Split | None = None,
        include_normalization: bool = False,
    ) -> None:
        self.include, self.exclude = parse_include(include), parse_patterns(exclude, "exclude")
        self.every_n_steps = checks.require_count(every_n_steps, "every_n_steps")
        self.ks = checks.require_counts(ks, "ks")
        self.gradient_every_n_steps = checks.require_count(gradient_every_n_steps, "gradient_every_n_steps")
        self.lipschitz_input_shape = _validate_shape(lipschitz_input_shape)
        self.split = parse_split(split)
        self.include_normalization = checks.require_flag(include_normalization, "include_normalization")
        self.report: AuditReport | None = None
        self.divergence: DivergenceReport | None = None
        self._histories: dict[int, GradientHistory] = {}
        self._raw_step_count = 0
        self._index: int | None = None
        self._fit: AuditedFit | None = None

    @override
    def __getstate__(self) -> dict[str, Any]:
        return get_picklable_attributes(self, "_fit")

    @property
    def tag(self) -> str:
        """The prefix of the logged tags: ``audit``, then ``audit_2`` and so on for more instances in one Trainer."""
        return f"audit_{self._index + 1}" if self._index else "audit"

    @property
    @override
    def state_key(self) -> str:
        return format_state_key(self, self._index)

    @override
    def state_dict(self) -> dict[str, Any]:
        histories = {index: dataclasses.asdict(history) for index, history in self._histories.items()}
        return {"version": STATE_VERSION, "gradients": histories, "raw_steps": self._raw_step_count}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Only statistics are stored, so another format is no reason to stop a resume.
        if state_dict.get("version") == STATE_VERSION:
            self._histories = {index: GradientHistory(**fields) for index, fields in state_dict["gradients"].items()}
            self._raw_step_count = state_dict["raw_steps"]

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A fit that failed had no teardown.
        self._end_fit()
        self._index = get_instance_index(self, trainer)
        if stage != "fit":
            return
        raise_if_unsupported_strategy(self, trainer)
        if trainer.global_step == 0 and trainer.current_epoch == 0:
            self._histories, self._raw_step_count = {}, 0
        # Lightning is iterating over the old list, so that stays as it is.
        trainer.callbacks = _move_auditors_after_controls(get_callbacks(trainer))  # type: ignore[attr-defined]

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loop = TrainerLoop(trainer, self)
        options = LayerOptions.parse(self.split, self.include_normalization)
        tracker = LayerTracker(
            type(self).__name__, pl_module, loop.get_optimizers, self.include, self.exclude, set(), options
        )
        executor = loop.create_executor()
        auditor = TrainingAuditor(tracker, executor, self.ks, self.lipschitz_input_shape)
        gradients, self.divergence = GradientMonitor(loop.get_optimizers, executor), None
        self._fit = AuditedFit(loop, auditor, gradients, self.tag, self.every_n_steps, lambda: self._histories)
        self._fit.hooks.enter_context(loop.register_step_post_hook(lambda optimizer, *_: self.after_step(optimizer)))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._get_fit()
        fit.gradients.read_weights(fit.loop.get_logger_step())
        fit.write_layout(self._audit())

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        fit, step_count = self._get_fit(), self._count_steps(trainer)
        fit.counters_at_batch_start, fit.has_stepped = (step_count, fit.loop.get_logger_step()), False
        # With several optimizers, a batch takes up to a step of each.
        fit.gradients.is_active = -(step_count + 1) % self.gradient_every_n_steps < len(trainer.optimizers)

    @override
    @torch.compiler.disable
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._fit:
            self._fit.gradients.before_step(optimizer, self._fit.loop.get_step_scaler(optimizer))

    def after_step(self, optimizer: Optimizer) -> None:
        """Called after each real step of any optimizer in this process."""
        fit = self._get_fit()
        fit.auditor.tracker.stepped.update(fit.auditor.tracker.find_stepped_ids(optimizer))
        fit.gradients.after_step(optimizer)
        fit.has_stepped = True

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        fit = self._get_fit()
        fit.loop.count_batch()
        self._raw_step_count += fit.has_stepped
        start_count, logger_step = fit.counters_at_batch_start
        fit.gradients.after_batch(logger_step, outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
        step_count = self._count_steps(trainer)
        is_log_step = _passes_multiple(logger_step, fit.loop.get_logger_step(), fit.loop.get_log_period())
        if _passes_multiple(start_count, step_count, self.every_n_steps):
            fit.write_figure(self._audit())
        elif is_log_step and fit.log_readings(step_count):
            self._audit()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit and not trainer.sanity_checking and self._is_monitored(trainer):
            self._audit()

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_monitored(trainer):
            self._audit()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self._get_fit()
        fit.gradients.read_weights(fit.loop.get_logger_step())
        self._audit()

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Other callbacks may have put averaged weights in since. Shards have left their devices by now.
        if not self._get_fit().auditor.tracker.is_sharded:
            self._audit()
        self._get_fit().write_figure(self.report)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._fit:
            # A device that has failed cannot be read, and its error must not replace `exception`.
            with contextlib.suppress(RuntimeError):
                self._fit.evaluate_failure()
            self._report_divergence(print)
            if self.divergence and not self._index:
                exception.add_note(str(self.divergence))
        self._end_fit()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_fit()

    def _get_fit(self) -> AuditedFit:
        assert self._fit is not None
        return self._fit

    def _end_fit(self) -> None:
        if self._fit:
            self._fit.hooks.close()
        self._fit = None

    def _count_steps(self, trainer: Trainer) -> int:
        # Lightning does not count the steps of raw optimizers.
        return trainer.global_step or self._raw_step_count

    def _is_monitored(self, trainer: Trainer) -> bool:
        monitors = [getattr(x, "monitor", "") for x in (*get_callbacks(trainer), *trainer.lr_scheduler_configs)]
        return any(str(monitor).startswith(f"{self.tag}/") for monitor in monitors)

    def _audit(self) -> AuditReport:
        fit = self._get_fit()
        self.report = report = fit.run_audit()
        self._report_divergence(fit.loop.print)
        return report

    def _report_divergence(self, print_message: Callable[[str], None]) -> None:
        previous, self.divergence = self.divergence, self._get_fit().stability.divergence
        # Every instance in a Trainer monitors the whole model, so only the first prints.
        if self.divergence is not previous and not self._index:
            print_message(str(self.divergence))


def _passes_multiple(before: int, after: int, period: int) -> bool:
    """Whether a counter reached a multiple of ``period``. With several optimizers it may not land on one."""
    return period > 0 and after // period > before // period


def _move_auditors_after_controls(callbacks: Sequence[Any]) -> list[Any]:
    """Hooks run in list order, and an audit is to see what the caps and penalties leave."""
    end = max((index + 1 for index, other in enumerate(callbacks) if isinstance(other, ControlCallback)), default=0)
    return [*sorted(callbacks[:end], key=lambda other: isinstance(other, TrueNormAuditCallback)), *callbacks[end:]]


def _validate_shape(sizes: Any) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    if not isinstance(sizes, Sequence) or isinstance(sizes, str) or not sizes:
        raise ValueError(f"`lipschitz_input_shape` must be a shape, such as (1, 3, 32, 32), not {sizes!r}.")
    return tuple(checks.require_count(size, "lipschitz_input_shape") for size in sizes)

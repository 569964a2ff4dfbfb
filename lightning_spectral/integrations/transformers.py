"""Capping a model's layers in ``transformers.Trainer``.

A ``TrainerCallback`` has no event before an evaluation, a save or the gradient clipping, and none after a failure. So
for the duration of ``train()`` this one wraps the corresponding methods of the Trainer instance.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, override

import torch
import torch.distributed as dist
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from lightning_spectral.control import SpectralController
from lightning_spectral.control.caps import Cap, MaxNorm
from lightning_spectral.control.options import CapOptions, Option
from lightning_spectral.control.penalty_gradients import get_loss_scale
from lightning_spectral.layers.layer_options import Split

__all__ = ["SpectralTrainerCallback"]

_STATE_FILE_NAME = "spectral_controller.pt"


class SpectralTrainerCallback(TrainerCallback):
    """Holds every layer's true operator norm under ``max_norm`` in a ``transformers.Trainer``.

    In ``clip`` and ``rescale`` modes, the weights that are evaluated or saved during ``train()``, and those that it
    returns with, are proven to be under their caps. The arguments are those of ``MomentSharpCallback``.

    Attributes:
        max_norm: Assign to it, on every rank, to change the caps from the next step on.
    """

    max_norm = Option[MaxNorm]()
    max_update = Option[float | None]()

    def __init__(
        self,
        max_norm: Cap | dict[str, Cap | None] | None = None,
        mode: Literal["clip", "rescale", "penalty"] = "clip",
        order: int = 3,
        moments: Literal["hutchinson", "exact"] = "hutchinson",
        probes: int = 8,
        ema: float = 0.9,
        alpha: float = 1e-2,
        certify_every: int = 100,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        clip_pretrained: bool = False,
        algorithm: Literal["auto", "polynomial", "subspace"] = "auto",
        cuda_graph: bool = False,
        project_gradients: bool = False,
        max_update: float | None = None,
        scaling: Literal["none", "rms"] = "none",
        split: Split | None = None,
        include_normalization: bool = False,
        max_attention_logit: float | None = None,
    ) -> None:
        self.options = CapOptions.from_arguments(locals())
        self._run: _TrainingRun | None = None
        self._final_caps: dict[str, float] = {}
        self._final_bounds: dict[str, float] = {}
        self._final_attention_bounds: dict[str, float] = {}

    @property
    def caps(self) -> dict[str, float]:
        """A copy of each controlled layer's cap, by name."""
        return self._run.controller.caps if self._run else dict(self._final_caps)

    @property
    def bounds(self) -> dict[str, float]:
        """A copy of the last proven bound on each controlled layer's norm, by name."""
        return self._run.controller.bounds if self._run else dict(self._final_bounds)

    @property
    def attention_bounds(self) -> dict[str, float]:
        """A copy of the last proven bound on the logits of each attention under ``max_attention_logit``, by name."""
        return self._run.controller.attention_bounds if self._run else dict(self._final_attention_bounds)

    @override
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._close()
        trainer, checkpoint_directory = _find_train_call()
        _raise_if_unsupported(trainer)
        self._run = _TrainingRun(trainer, self.options, checkpoint_directory, self._close)
        self.options = self._run.controller.options

    @override
    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        # With a proof here, a run has the same weights whether or not it saves at the ends of epochs.
        if self._run and not self.options.uses_penalty:
            self._run.controller.certify_weights()

    def _close(self) -> None:
        if run := self._run:
            self._run = None
            run.hooks.close()
            self._final_caps, self._final_bounds = run.controller.caps, run.controller.bounds
            self._final_attention_bounds = run.controller.attention_bounds


class _TrainingRun:
    """The controller and the method wrappers of one ``train()`` call. A wrapper's first argument is the method."""

    def __init__(
        self, trainer: Any, options: CapOptions, checkpoint_directory: str | None, close_fn: Callable[[], None]
    ) -> None:
        self._trainer, self._close_fn, handler = trainer, close_fn, trainer.callback_handler
        self._scalars: dict[str, float] = {}
        with contextlib.ExitStack() as hooks:
            self.controller = SpectralController(
                trainer.model,
                trainer.optimizer,
                **vars(options),
                process_group=dist.group.WORLD if trainer.args.world_size > 1 else None,
                log_fn=lambda scalars, _: self._scalars.update(scalars),
            )
            hooks.enter_context(self.controller)
            if checkpoint_directory and (path := Path(checkpoint_directory, _STATE_FILE_NAME)).exists():
                self.controller.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
            wrap = functools.partial(_wrap_method, hooks)
            wrap(self.controller._loop, "should_log", self._should_log)
            wrap(trainer, "training_step", self._run_training_step)
            wrap(trainer, "evaluation_loop", self._evaluate)
            wrap(trainer, "save_model", self._save_model)
            wrap(trainer, "log", self._log)
            wrap(handler, "on_train_end", self._end_training)
            # These are all the calls that `train()` makes from here on.
            for name in ("_evaluate", "_run_epoch", "_finalize_training"):
                wrap(trainer, name, self._close_on_error)
            wrap(handler, "on_epoch_begin", self._close_on_error)
            for callback in handler.callbacks:
                wrap(callback, "on_train_begin", self._close_on_error)
                if isinstance(callback, PrinterCallback | ProgressCallback):
                    wrap(callback, "on_log", _print_without_layer_scalars)
            self.hooks = hooks.pop_all()

    def _should_log(self, *_: Any) -> bool:
        """Whether the Trainer logs after the step in progress. Only then are its values read from the device."""
        arguments, state = self._trainer.args, self._trainer.state
        step = state.global_step + 1
        if arguments.logging_strategy == "steps" and step % max(1, int(state.logging_steps)) == 0:
            return True
        is_epoch_end = (
            arguments.logging_strategy == "epoch" and self._trainer.accelerator.gradient_state.end_of_dataloader
        )
        return is_epoch_end or (step == 1 and arguments.logging_first_step)

    def _run_training_step(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss, accelerator = method(*args, **kwargs), self._trainer.accelerator
        if self.controller.options.uses_penalty and accelerator.sync_gradients:
            loss_scale = get_loss_scale(accelerator.scaler, accelerator.device)
            self.controller.add_penalty_gradients(loss_scale=loss_scale)
        return loss

    def _evaluate(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A schedule-free optimizer writes its averaged weights here. The Trainer's own call then has no effect.
        self._trainer.optimizer.eval()
        self.controller.certify_weights()
        return method(*args, **kwargs)

    def _save_model(self, method: Callable[..., Any], output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self.controller.certify_weights()
        method(output_dir, *args, **kwargs)
        if output_dir and kwargs.get("_internal_call") and self._trainer.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            torch.save(self.controller.state_dict(), Path(output_dir, _STATE_FILE_NAME))

    def _log(self, method: Callable[..., Any], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        scalars, self._scalars = self._scalars, {}
        # `logs` is also the dictionary of metrics that `evaluate` returns, to which callbacks may add.
        logs.update(scalars)
        method(logs, *args, **kwargs)
        for tag in scalars:
            logs.pop(tag, None)

    def _end_training(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # `load_best_model_at_end` has replaced the weights before this event, and any callback may do so in it.
        self.controller.certify_weights()
        control = method(*args, **kwargs)
        self.controller.certify_weights()
        self._close_fn()
        return control

    def _close_on_error(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException:
            self._close_fn()
            raise


def _print_without_layer_scalars(method: Callable[..., Any], *args: Any, logs: dict[str, Any], **kwargs: Any) -> Any:
    return method(*args, logs={tag: x for tag, x in logs.items() if not tag.startswith("moment_sharp/")}, **kwargs)


def _wrap_method(hooks: contextlib.ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace the method ``name`` of the instance ``owner`` until ``hooks`` closes."""
    method, attributes = getattr(owner, name), vars(owner)
    hooks.callback(attributes.update, {name: method}) if name in attributes else hooks.callback(attributes.pop, name)
    attributes[name] = functools.partial(wrapper, method)


def _find_train_call() -> tuple[Trainer, str | None]:
    """The calling Trainer and its ``resume_from_checkpoint``. It passes neither to a callback."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer) and "resume_from_checkpoint" in frame.f_locals:
            return trainer, frame.f_locals["resume_from_checkpoint"]
    raise RuntimeError("SpectralTrainerCallback needs transformers.Trainer. In any other loop, use SpectralController.")


def _raise_if_unsupported(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        reason = "DeepSpeed, which steps its own copies of the weights. Use DDP or FSDP2."
    elif trainer.is_fsdp_xla_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2):
        reason = "FSDP1, which stores the layers in flat shards. Use DDP, or FSDP2 with fsdp_config={'version': 2}."
    elif sum(isinstance(x, SpectralTrainerCallback) for x in trainer.callback_handler.callbacks) > 1:
        reason = "several instances in one Trainer. Give one instance a dictionary as `max_norm`."
    else:
        return
    raise ValueError(f"SpectralTrainerCallback does not support {reason}")

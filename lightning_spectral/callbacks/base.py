"""Which stage of the engine runs in which hook of the Trainer."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_spectral.callbacks.trainer_loop import (
    StandaloneCallback,
    TrainerLoop,
    format_state_key,
    get_callbacks,
    get_class_names,
    get_instance_index,
    get_picklable_attributes,
    raise_if_unsupported_strategy,
    raise_under_fabric,
)
from lightning_spectral.control.cuda_graph import is_capturing_user_graph
from lightning_spectral.control.engine import ControlEngine
from lightning_spectral.control.options import CapOptions, KyFanOptions, Option
from lightning_spectral.control.penalty_gradients import get_loss_scale
from lightning_spectral.control.state import ControlState
from lightning_spectral.layers.layer_options import Split
from lightning_spectral.layers.tracker import LayerTracker

Patterns = str | list[str] | None


@dataclass
class Fit:
    """All that ties a callback to a running fit.

    Attributes:
        step_hooks: Removed when the fit fails.
        save_hooks: These outlast a failure, for the checkpoint that is saved after it.
    """

    loop: TrainerLoop
    engine: ControlEngine
    step_hooks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    save_hooks: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    is_validation_proven: bool = True


class ControlCallback(Callback, StandaloneCallback):
    """Drives a ``ControlEngine`` from the hooks of either Lightning namespace. ``fit`` is None outside a fit."""

    alpha, include, exclude = Option[float](), Option[Sequence[str] | None](), Option[Sequence[str]]()
    cuda_graph, split, include_normalization = Option[bool](), Option[Split | None](), Option[bool]()
    on_after_setup = on_after_optimizer_step = raise_under_fabric

    def __init__(self, options: CapOptions | KyFanOptions) -> None:
        self.options, self.state = options, ControlState()
        self.fit: Fit | None = None
        self._index: int | None = None
        self._model_id: int | None = None

    @override
    def __getstate__(self) -> dict[str, Any]:
        return get_picklable_attributes(self, "fit")

    @property
    def uses_penalty(self) -> bool:
        return self.options.uses_penalty

    @property
    @override
    def state_key(self) -> str:
        return format_state_key(self, self._index)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.state.to_dict(self.options)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._close_engine()
        self.state.load_dict(state_dict, self.options, type(self).__name__)
        self._replace_engine()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self.fit and self.fit.engine.executor.world_size > 1 and not trainer.interrupted:
            self.fit.engine.check_penalized_weights()
            self.state.layers.consolidate(self.fit.engine.executor)
            checkpoint["callbacks"][self.state_key] = self.state_dict()

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # A sharded strategy and the learning rate finder load their checkpoints after on_fit_start.
        self._close_engine()
        if trainer.state.fn == "fit":
            self.state = ControlState()
        # Whichever instance held a layer then, the layer keeps the cap that it started with.
        for key, state in checkpoint["callbacks"].items():
            if str(key).startswith(f"{type(self).__qualname__}["):
                self.state.initial_norms |= state.get("initial_norms", {})
        self._replace_engine()

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # A fit that failed had no teardown.
        self._end_fit()
        self._index = get_instance_index(self, trainer)
        if stage == "fit":
            raise_if_unsupported_strategy(self, trainer)
            continues = self._model_id == id(pl_module) and (trainer.global_step or trainer.current_epoch)
            if self._model_id is not None and not continues:
                self.state = ControlState()
        self._model_id = id(pl_module)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.fit = fit = Fit(*self._create_engine(trainer))
        fit.step_hooks.enter_context(fit.loop.register_step_post_hook(lambda optimizer, *_: self.after_step(optimizer)))
        if not pl_module.automatic_optimization:
            fit.step_hooks.enter_context(fit.loop.register_step_pre_hook(self._before_raw_step))

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        fit = self.fit
        assert fit is not None
        fit.engine.start()
        if not self.uses_penalty:
            # Hooks run in the order of registration, so this one sees every other callback's penalty.
            fit.step_hooks.enter_context(fit.loop.register_step_pre_hook(lambda *args: fit.engine.begin_step(*args)))

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        # Not in on_train_epoch_start: the module's own, which may add layers, comes after that of a callback.
        self.get_engine().begin_batch(trainer.current_epoch)

    @override
    @torch.compiler.disable
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self.fit and not pl_module.automatic_optimization:
            self.fit.engine.penalty_gradients.detect_zeroed()

    @override
    @torch.compiler.disable
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.fit:
            return
        engine, is_automatic = self.fit.engine, pl_module.automatic_optimization
        # Under manual optimization the ranks may run different numbers of backward passes, so none may wait here.
        if is_automatic or engine.executor.world_size == 1:
            engine.detect_gradients(on_any_rank=True)
        if is_automatic and engine.executor.world_size > 1 and not trainer.fit_loop._should_accumulate():
            engine.detect_gradients()
        if engine.penalty:
            scale = get_loss_scale(trainer.scaler, engine.executor.device)
            if is_automatic:
                engine.penalty_gradients.add_fraction(scale / trainer.accumulate_grad_batches)
            else:
                engine.penalty_gradients.add_to_reached(scale)

    @override
    @torch.compiler.disable
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not self.fit:
            return
        engine = self.fit.engine
        engine.detect_gradients()
        engine.admit_new_layers()
        if engine.penalty and pl_module.automatic_optimization:
            engine.penalty_gradients.reset(optimizer)
        elif engine.penalty:
            scaler = self.fit.loop.get_step_scaler(optimizer)
            engine.penalty_gradients.add_to_remaining(optimizer, get_loss_scale(scaler, engine.executor.device))

    def after_step(self, optimizer: Optimizer) -> None:
        """Called after each real step of any optimizer in this process."""
        assert self.fit is not None
        engine, trainer = self.fit.engine, self.fit.loop.trainer
        engine.record_step(optimizer)
        if optimizer not in trainer.optimizers or is_capturing_user_graph():
            return
        if not trainer.lightning_module.automatic_optimization:
            # A manual training_step may go on to use these weights, and step them many times.
            engine.project_weights()
        elif self.fit.loop.calls_step_hooks():
            # An averaging callback earlier in the list must not see an untrained layer's provisional weights.
            engine.detect_unreported_updates()
            engine.end_first_batch()

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        assert self.fit is not None
        engine = self.fit.engine
        self.fit.loop.count_batch()
        if not pl_module.automatic_optimization:
            engine.monitor.detect_gradients(on_any_rank=True)
        engine.detect_unreported_updates()
        engine.end_first_batch()
        engine.finish_step()

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.fit:
            self.fit.is_validation_proven = False
            self.fit.engine.check_penalized_weights()
            self.fit.engine.prove_stepped_layers()

    @override
    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # By now any callback that validates averaged weights has swapped them in.
        if self.fit and not self.fit.is_validation_proven:
            self.fit.is_validation_proven = True
            self.fit.engine.check_penalized_weights()
            self.fit.engine.prove_all_layers()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.get_engine().check_penalized_weights()
        # A checkpoint that is saved after the fit needs the other ranks' state too.
        self.state.layers.consolidate(self.get_engine().executor)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.get_engine().release_untrained_layers()
        self.get_engine().check_penalized_weights()
        self.get_engine().warn_if_idle()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self.fit:
            self.fit.step_hooks.close()
            self.fit.engine.release_untrained_layers()
            self.fit.engine.remove_hooks()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_fit()

    def get_engine(self) -> ControlEngine:
        assert self.fit is not None
        return self.fit.engine

    def find_errors(self, trainer: Trainer, tracker: LayerTracker) -> list[str]:
        """Why the Trainer's other callbacks rule out this one."""
        if (
            self.include
            or self.exclude
            or not any("ModelPruning" in get_class_names(x) for x in get_callbacks(trainer))
        ):
            return []
        return [
            "ModelPruning turns a weight into a computed one, which cannot be controlled. Prune after the fit, or "
            "keep the pruned layers out with `include` or `exclude`."
        ]

    def _before_raw_step(self, optimizer: Optimizer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """A step that bypasses Lightning. One with a closure has no gradients yet."""
        assert self.fit is not None
        trainer = self.fit.loop.trainer
        if optimizer in trainer.optimizers and not (any(args[1:]) or kwargs.get("closure")):
            self.on_before_optimizer_step(trainer, trainer.lightning_module, optimizer)

    def _create_engine(self, trainer: Trainer) -> tuple[TrainerLoop, ControlEngine]:
        loop = TrainerLoop(trainer, self, lambda tracker: self.find_errors(trainer, tracker))
        owner, model = type(self).__name__, trainer.lightning_module
        return loop, ControlEngine(owner, model, loop, loop.create_executor(), self.options, self.state)

    def _close_engine(self) -> None:
        if self.fit:
            self.fit.engine.release_untrained_layers()
            self.fit.engine.close()

    def _replace_engine(self) -> None:
        if self.fit:
            self.fit.loop, self.fit.engine = self._create_engine(self.fit.loop.trainer)

    def _end_fit(self) -> None:
        self._close_engine()
        if self.fit:
            self.fit.step_hooks.close()
            self.fit.save_hooks.close()
        self.fit = None

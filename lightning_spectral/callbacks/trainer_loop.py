"""A running Trainer as the engine's ``TrainingLoop``, and what all three callbacks need from it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import lightning.pytorch
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lightning_spectral.distributed.executor import Executor
from lightning_spectral.layers.tracker import LayerTracker

StandaloneCallback: Any = pytorch_lightning.Callback
"""A second base class, which makes a callback work in the ``pytorch_lightning`` namespace too."""

_UNSUPPORTED_STRATEGIES = {
    "FSDPStrategy": "FSDP1 shows each layer as a flat shard",
    "XLAFSDPStrategy": "FSDP1 shows each layer as a flat shard",
    "DeepSpeedStrategy": "DeepSpeed keeps its own copies of the weights",
}
_DEFAULT_OPTIMIZER_STEPS = [
    package.LightningModule.optimizer_step for package in (lightning.pytorch, pytorch_lightning)
]


class TrainerLoop:
    """One callback's view of one fit.

    Args:
        find_errors: Returns the reasons why the Trainer's other callbacks rule out the selected layers.
    """

    def __init__(
        self, trainer: Trainer, callback: Callback, find_errors: Callable[[LayerTracker], list[str]] = lambda _: []
    ) -> None:
        self.trainer, self._callback, self._find_errors = trainer, callback, find_errors
        self._logger_step = 0

    def create_executor(self) -> Executor:
        is_distributed = self.trainer.world_size > 1 and dist.is_available() and dist.is_initialized()
        return Executor(self.trainer.strategy.root_device, dist.group.WORLD if is_distributed else None)

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return register_optimizer_step_pre_hook(self._guard_hook(hook))

    def register_step_post_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """Lightning's step counter misses raw optimizers, and does not say which weights a step changed."""
        return register_optimizer_step_post_hook(self._guard_hook(hook))

    def get_optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    def get_step_scaler(self, optimizer: Optimizer) -> Any:
        """The ``GradScaler`` whose scale the gradients still carry in ``on_before_optimizer_step``, if there is one."""
        # Lightning reads the same flag, which marks an optimizer that unscales inside its step.
        return self.trainer.scaler if getattr(optimizer, "_step_supports_amp_scaling", False) else None

    def is_resumed(self) -> bool:
        # `ckpt_path` would not do: the learning rate finder sets it too.
        return bool(self.trainer.global_step or self.trainer.current_epoch)

    def calls_step_hooks(self) -> bool:
        module = self.trainer.lightning_module
        return module.automatic_optimization and type(module).optimizer_step in _DEFAULT_OPTIMIZER_STEPS

    def find_errors(self, tracker: LayerTracker) -> list[str]:
        return self._find_errors(tracker)

    def get_penalty_strengths(self) -> Mapping[str, float]:
        callbacks = [x for x in get_callbacks(self.trainer) if getattr(x, "uses_penalty", False)]
        return {type(callback).__name__: callback.alpha for callback in callbacks}

    def count_batch(self) -> None:
        """Call this when a batch ends. Lightning counts it only after the validation pass that may follow."""
        loop = self.trainer.fit_loop.epoch_loop
        self._logger_step = loop._batches_that_stepped + (not loop._should_accumulate())

    def get_logger_step(self) -> int:
        """The steps taken, on the axis of ``self.log``. Unlike ``global_step``, it counts a batch at most once."""
        return max(self._logger_step, self.trainer.fit_loop.epoch_loop._batches_that_stepped)

    def get_log_period(self) -> int:
        return self.trainer.log_every_n_steps  # type: ignore[attr-defined]

    def should_log(self, step: int) -> bool:
        # A logged step has collectives, so all ranks must agree on it, though only one may have a logger.
        return (
            (bool(self.trainer.loggers) or self.trainer.world_size > 1)
            and self.get_log_period() > 0
            and step % self.get_log_period() == 0
        )

    def log_scalars(self, scalars: Mapping[str, float]) -> None:
        """Write to every logger at the current step; ``self.log`` would write later, at the wrong one."""
        for logger in self.trainer.loggers if scalars and not self.trainer.interrupted else ():
            logger.log_metrics(dict(scalars), step=self.get_logger_step())

    def print(self, message: str) -> None:
        self.trainer.print(message)

    def _guard_hook(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def call_hook(*args: Any) -> Any:
            # Lightning's finders remove the callbacks for their trial steps, and then restore the weights.
            return hook(*args) if self._callback in get_callbacks(self.trainer) else None

        return call_hook


def get_callbacks(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined]


def get_class_names(instance: object) -> list[str]:
    """Lightning has each class twice, once in each namespace, so they are identified by name."""
    return [base.__name__ for base in type(instance).__mro__]


def get_instance_index(callback: Callback, trainer: Trainer) -> int:
    """The position of ``callback`` among the Trainer's callbacks of its class."""
    siblings = [other for other in get_callbacks(trainer) if type(other) is type(callback)]
    return siblings.index(callback) if callback in siblings else 0


def format_state_key(callback: Callback, index: int | None) -> str:
    # No argument is part of the key, so the state outlives a change of any. Until `setup` it only has to be unique.
    return f"{type(callback).__qualname__}[{id(callback) if index is None else index}]"


def get_picklable_attributes(callback: Callback, fit_attribute: str) -> dict[str, Any]:
    """The attributes of ``callback``, without ``fit_attribute`` and the model's methods that Lightning attaches."""
    return {name: x for name, x in vars(callback).items() if name not in ("log", "log_dict")} | {fit_attribute: None}


def raise_if_unsupported_strategy(callback: Callback, trainer: Trainer) -> None:
    for name in get_class_names(trainer.strategy):
        if reason := _UNSUPPORTED_STRATEGIES.get(name):
            raise ValueError(
                f"{type(callback).__name__} does not work with {name}: {reason}. "
                "Use DDP, or FSDP2 through ModelParallelStrategy."
            )


def raise_under_fabric(callback: Callback, **_: Any) -> NoReturn:
    """The body of the two hooks that only Fabric calls."""
    raise TypeError(
        f"{type(callback).__name__} does not work in Fabric(callbacks=...), which calls none of the Trainer's hooks. "
        "Use SpectralController(model, optimizer, max_norm) there."
    )

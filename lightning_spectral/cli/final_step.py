"""Validating and saving the weights that ``fit`` ends with."""

from typing import Any, override

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint


class FinalStep(Callback):
    """Lightning alone validates and saves only at multiples of ``val_check_interval``, and loses any later steps."""

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if trainer.global_step == trainer.max_steps or (is_last_epoch and trainer.is_last_batch):
            trainer.should_stop = True  # A request to stop runs a validation pass.

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint) and callback.monitor is None:
                # For a fit with no final validation. It does nothing if this step has been saved.
                callback.on_validation_end(trainer, pl_module)

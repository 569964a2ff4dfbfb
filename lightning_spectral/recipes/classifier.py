"""One LightningModule for every image recipe: a network, a loss, AdamW and a one-cycle schedule."""

import math
from typing import Any, override

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from lightning_spectral.nn import KroneckerLinear, kroneckerize
from lightning_spectral.recipes.networks import ImageNetwork
from lightning_spectral.recipes.optimization import get_step_count


class Classifier(LightningModule):
    """Trains a network to classify, with AdamW on a one-cycle schedule. Its layers are named ``network.<layer>``.

    Args:
        network: Maps a batch of inputs to one logit per class.
        loss: Maps logits and labels to a number. Cross-entropy by default.
        lr: Peak learning rate.
        weight_decay: AdamW's weight decay.
        num_classes: Number of logits.
        kronecker: Patterns that name the dense layers to replace with freshly initialised Kronecker sums.
        summands: Number of Kronecker products in each replaced layer.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module | None = None,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        num_classes: int = 10,
        kronecker: list[str] | str | None = None,
        summands: int = 4,
    ) -> None:
        super().__init__()
        if not 0 < lr < math.inf:
            raise ValueError(f"lr must be positive, got {lr}.")
        # A module cannot go into a weights-only checkpoint, but the description that a LightningCLI gives of it can.
        self.save_hyperparameters(ignore=["network", "loss"], logger=False)
        if "_instantiator" in self.hparams:
            self.save_hyperparameters(logger=False)
        self.network = network
        self.loss = nn.CrossEntropyLoss() if loss is None else loss
        self.lr, self.weight_decay, self.num_classes = lr, weight_decay, num_classes
        if kronecker:
            for name in kroneckerize(self, kronecker, summands):
                layer = self.get_submodule(name)
                if isinstance(layer, KroneckerLinear):
                    # The nearest Kronecker sum to a random matrix keeps little of its norm, and trains badly.
                    layer.reset_parameters()
        self.metrics = nn.ModuleDict()

    def make_metrics(self, stage: str) -> dict[str, Metric]:
        """Metrics for "train", "val" or "test". Each gets ``(logits, labels)`` and is logged as ``<stage>/<key>``."""
        return {"accuracy": MulticlassAccuracy(self.num_classes, average="micro", validate_args=False)}

    @override
    def setup(self, stage: str) -> None:
        # Created here and not in __init__, so that a subclass's make_metrics can use what its own __init__ has set.
        for split in ("train", "val", "test"):
            metrics: dict[str, Any] = self.make_metrics(split)
            self.metrics[f"on_{split}"] = MetricCollection(metrics, prefix=f"{split}/", compute_groups=False)
            self.metrics[f"{split}_loss"] = MeanMetric(nan_strategy="disable")

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    @override
    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._run_step(batch, "train")

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._run_step(batch, "val")

    @override
    def test_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self._run_step(batch, "test")

    def _run_step(self, batch: tuple[Tensor, Tensor], stage: str) -> Tensor:
        inputs, labels = batch
        if isinstance(self.network, ImageNetwork) and inputs.shape[1:] != self.network.input_shape:
            raise ValueError(
                f"The data's images are {list(inputs.shape[1:])}, but the network's input_shape is "
                f"{list(self.network.input_shape)}. Set --model.network.input_shape, or start from another --config."
            )
        logits = self(inputs)
        loss = self.loss(logits, labels)
        is_training = stage == "train"
        if is_training:
            self.log("train/loss", loss, prog_bar=True)
        else:
            # Lightning's own mean over ranks rounds the number of images.
            mean_loss: Any = self.metrics[f"{stage}_loss"]
            mean_loss.update(loss.expand(len(labels)))
            self.log(f"{stage}/loss", mean_loss, batch_size=len(labels))
        metrics: Any = self.metrics[f"on_{stage}"]
        metrics.update(logits.detach(), labels)
        self.log_dict(
            dict(metrics.items()), on_step=False, on_epoch=True, prog_bar=not is_training, batch_size=len(labels)
        )
        return loss

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        step_count = get_step_count(self.trainer)
        fused = not self.trainer.gradient_clip_val  # Lightning cannot clip for a fused optimizer in mixed precision.
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay, fused=fused)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=step_count)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Keep only the step index, so that a run resumed with more epochs does not step past its end.
        checkpoint["lr_schedulers"] = [
            {"last_epoch": schedule["last_epoch"]} for schedule in checkpoint.get("lr_schedulers", [])
        ]

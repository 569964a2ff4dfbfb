"""Fine-tunes pretrained distilgpt2 on a text file, without a cap and under ``max_norm="initial"``."""

import argparse
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_spectral import MomentSharpCallback, TrueNormAuditCallback

MODEL = "distilbert/distilgpt2"
SEQUENCE_LENGTH, BATCH_SIZE, HELD_OUT_COUNT = 128, 4, 64


class LanguageModel(pl.LightningModule):
    def __init__(self, learning_rate: float) -> None:
        super().__init__()
        self.model, self.learning_rate = AutoModelForCausalLM.from_pretrained(MODEL).train(), learning_rate

    def training_step(self, tokens: Tensor) -> Tensor:
        self.log("train_loss", loss := self.model(tokens, labels=tokens).loss)
        return loss

    def validation_step(self, tokens: Tensor) -> None:
        self.log("held_out_loss", self.model(tokens, labels=tokens).loss, batch_size=len(tokens))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.learning_rate, fused=True)


def load_sequences(path: Path) -> tuple[Tensor, Tensor]:
    """Training sequences, and held-out ones from the end of the text."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(path.read_text(encoding="utf-8"), verbose=False).input_ids
    sequences = torch.tensor(tokens).unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    return sequences[:-HELD_OUT_COUNT], sequences[-HELD_OUT_COUNT:]


def fit_model(name: str, callbacks: list[pl.Callback], arguments: argparse.Namespace) -> pl.Trainer:
    pl.seed_everything(0, verbose=False)
    training, held_out = load_sequences(arguments.text)
    trainer = pl.Trainer(
        devices=1,
        callbacks=callbacks,
        logger=TensorBoardLogger(arguments.output_directory, name),
        max_epochs=1,
        limit_train_batches=arguments.steps,
        log_every_n_steps=10,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = DataLoader(training, BATCH_SIZE, shuffle=True), DataLoader(held_out, BATCH_SIZE)
    trainer.fit(LanguageModel(arguments.learning_rate), *loaders)
    print(f"{name}: held-out loss {trainer.callback_metrics['held_out_loss']:.4f}", flush=True)
    return trainer


def compute_norm_ratios(trainer: pl.Trainer, caps: dict[str, float]) -> list[float]:
    """Each layer's norm over its cap, from a float64 SVD of the saved checkpoint."""
    weights = torch.load(trainer.checkpoint_callback.best_model_path, mmap=True, map_location="cpu")["state_dict"]
    return [torch.linalg.matrix_norm(weights[f"{name}.weight"].double(), 2).item() / cap for name, cap in caps.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--output-directory", default="lightning_logs")
    arguments = parser.parse_args()

    callback = MomentSharpCallback("initial")
    runs = {"initial": [callback, TrueNormAuditCallback(50)], "uncapped": []}
    for name, callbacks in runs.items():
        trainer = fit_model(name, callbacks, arguments)
        ratios = compute_norm_ratios(trainer, callback.caps)
        tags = EventAccumulator(trainer.logger.log_dir).Reload().Tags()["scalars"]
        print(f"  largest norm / cap {max(ratios):.4f}; {sum(r > 1 for r in ratios)} of {len(ratios)} layers over")
        print(f"  {len(tags)} TensorBoard curves in {trainer.logger.log_dir}", flush=True)


if __name__ == "__main__":
    main()

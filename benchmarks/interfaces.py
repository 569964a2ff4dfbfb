"""One fit of a classifier through each interface that does not use Lightning. A cap of None adds no control."""

import tempfile

import torch
import torch.nn.functional as F
from torch import Tensor, nn
lazy import transformers

from benchmarks.gpu.workloads import Batches
from benchmarks.interleaving import end_step
from lightning_spectral import SpectralController
lazy from lightning_spectral.integrations.transformers import SpectralTrainerCallback


def fit_in_loop(network: nn.Module, batches: Batches, learning_rate: float, cap: float | None) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate, fused=True)
    controller = SpectralController(network, optimizer, cap) if cap else None
    for step_count, (inputs, labels) in enumerate(batches, 1):
        optimizer.zero_grad()
        F.cross_entropy(network(inputs), labels).backward()
        optimizer.step()
        end_step(step_count)
    if controller:
        controller.certify_weights()
        controller.close()


class _LossModel(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.network(inputs), labels)}


def fit_in_transformers(network: nn.Module, batches: Batches, learning_rate: float, cap: float | None) -> None:
    class Interleaver(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_) -> None:
            end_step(state.global_step)

    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            num_train_epochs=1,
            per_device_train_batch_size=1,
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=batches[0][0].is_cpu,
            dataloader_pin_memory=False,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            _LossModel(network),
            arguments,
            data_collator=lambda rows: dict(zip(("inputs", "labels"), rows[0], strict=True)),
            train_dataset=batches,
            callbacks=[*([SpectralTrainerCallback(cap)] if cap else []), Interleaver()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

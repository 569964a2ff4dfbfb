"""The time that MomentSharpCallback adds for stacked experts and for normalization gains, on synthetic batches."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MixtralConfig, MixtralForCausalLM

from benchmarks.fitting import FitTimer, create_quiet_trainer, time_hooks
from benchmarks.timing import Ratio, Row, add_devices_argument, format_milliseconds, print_report
from lightning_spectral import MomentSharpCallback
from lightning_spectral.recipes import CifarResNet


class Task(pl.LightningModule):
    def __init__(self, network: nn.Module, compute_loss: Callable[[nn.Module, torch.device], Tensor]) -> None:
        super().__init__()
        self.network, self.compute_loss = network, compute_loss

    @override
    def training_step(self, batch: Any) -> Tensor:
        return self.compute_loss(self.network, self.device)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3, fused=True)


def create_mixtral_task(expert_count: int, expert_size: int) -> Task:
    def compute_loss(network: nn.Module, device: torch.device) -> Tensor:
        tokens = torch.randint(256, (8, 128), device=device)
        return network(tokens, labels=tokens).loss

    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": expert_size, "num_hidden_layers": 2}
    config = MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=4, num_local_experts=expert_count)
    return Task(MixtralForCausalLM(config), compute_loss)


def create_resnet_task() -> Task:
    def compute_loss(network: nn.Module, device: torch.device) -> Tensor:
        pixels, labels = torch.rand(32, 3, 32, 32, device=device), torch.randint(10, (32,), device=device)
        return F.cross_entropy(network(pixels), labels)

    return Task(CifarResNet(), compute_loss)


WORKLOADS: dict[str, tuple[Callable[[], Task], dict[str, Any]]] = {
    "4-experts": (functools.partial(create_mixtral_task, 4, 256), {"max_norm": "initial"}),
    "64-experts": (functools.partial(create_mixtral_task, 64, 64), {"max_norm": "initial"}),
    "resnet": (create_resnet_task, {"max_norm": 2.0}),
    "resnet-gains": (create_resnet_task, {"max_norm": 2.0, "include_normalization": True}),
}


def measure_rows(device: torch.device, names: Sequence[str], step_count: int, algorithm: str) -> Iterator[Row]:
    for name in names:
        create_task, options = WORKLOADS[name]
        torch.manual_seed(0)
        callback, timer = MomentSharpCallback(**options, algorithm=algorithm), FitTimer()
        hook_seconds = time_hooks(callback, device)
        create_quiet_trainer(device, [callback, timer], max_epochs=1).fit(create_task(), range(step_count))
        added = sum(hook_seconds.values()) / step_count
        plain = timer.seconds / step_count - added
        note = f"adds {format_milliseconds([added])} to {format_milliseconds([plain])}"
        yield Row(
            f"{name}, {len(callback.caps)} operators", "added time / plain step", Ratio.of([added], [plain]), note=note
        )


if __name__ == "__main__":
    parser = add_devices_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--algorithm", choices=["auto", "subspace", "polynomial"], default="auto")
    arguments = parser.parse_args()
    print_report(
        lambda x: measure_rows(x, arguments.workloads, arguments.steps, arguments.algorithm), arguments.devices
    )

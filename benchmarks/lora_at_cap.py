"""Fine-tunes a small pretrained model with LoRA at a high rate, without a cap and under ``max_norm="initial"``.

MiniLM learns whether a passage of a text file is reversed, and ResNet-18 learns the direction of stripes in noise.
Only the adapters are trained. Times are the process's CPU seconds on one thread.
"""

import argparse
import contextlib
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.lora import Run
from lightning_spectral import SpectralController, audit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE, SEQUENCE_LENGTH, IMAGE_SIZE = 16, 16, 64
SETTINGS = {
    "uncapped": None,
    "subspace": {"algorithm": "subspace"},
    "polynomial": {"algorithm": "polynomial"},
    "rescale": {"mode": "rescale"},
}

type ComputeLoss = Callable[[nn.Module], Tensor]


def create_text_task(path: Path) -> tuple[nn.Module, ComputeLoss]:
    tokens = AutoTokenizer.from_pretrained(MINILM)(path.read_text(encoding="utf-8"), verbose=False).input_ids
    sequences = torch.tensor(tokens).unfold(0, SEQUENCE_LENGTH, 1)

    def compute_loss(model: nn.Module) -> Tensor:
        labels, batch = torch.randint(2, (BATCH_SIZE,)), sequences[torch.randint(len(sequences), (BATCH_SIZE,))]
        return model(batch.where(labels[:, None] == 0, batch.flip(1)), labels=labels).loss

    config = LoraConfig(r=8, lora_alpha=16, target_modules=r".*encoder.*(query|key|value|dense)")
    return get_peft_model(AutoModelForSequenceClassification.from_pretrained(MINILM), config), compute_loss


def create_image_task() -> tuple[nn.Module, ComputeLoss]:
    stripes = torch.arange(IMAGE_SIZE).sin().expand(IMAGE_SIZE, -1)

    def compute_loss(model: nn.Module) -> Tensor:
        labels, noise = torch.randint(2, (BATCH_SIZE,)), torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)
        return nn.functional.cross_entropy(model(noise + torch.stack([stripes, stripes.T])[labels, None]), labels)

    base = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=r"layer.*conv\d")), compute_loss


def train(run: Run, compute_loss: ComputeLoss, options: dict[str, str] | None, arguments: argparse.Namespace) -> None:
    torch.manual_seed(1)
    losses, ratios, step_seconds = [], [], []
    with run.measure_time("start"):
        controller = options and SpectralController(run.model, run.optimizer, "initial", **options)
    with controller or contextlib.nullcontext():
        for step in range(1, arguments.steps + 1):
            with run.measure_time("forward and backward"):
                run.optimizer.zero_grad()
                (loss := compute_loss(run.model)).backward()
            start = time.process_time()
            run.optimizer.step()
            step_seconds.append(time.process_time() - start)
            losses.append(loss.item())
            if controller and step % arguments.audit_every == 0:
                ratios.append([row.norm / row.cap for row in audit(run.model, caps=controller.caps) if row.cap])
        if controller:
            with run.measure_time("proof"):
                controller.certify_weights()
    count = max(1, arguments.steps // 4)
    print(
        f"  mean loss of the first and last {count} steps",
        *(f"{statistics.mean(x):.3f}" for x in (losses[:count], losses[-count:])),
    )
    if ratios:
        at_cap = sum(x > 0.96 for x in ratios[-1])
        print(f"  largest norm / cap between proofs {max(map(max, ratios)):.4f}")
        print(f"  {at_cap} of {len(ratios[-1])} layers end over 0.96 of their caps")
    run.seconds["forward and backward"] /= arguments.steps
    print("  seconds of the optimizer steps:", *(f"{x:.2f}" for x in step_seconds))
    print("  seconds for each:", ", ".join(f"{stage} {x:.3f}" for stage, x in run.seconds.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 text file for MiniLM; without it, the model is ResNet-18")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--audit-every", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, compute_loss = create_text_task(arguments.text) if arguments.text else create_image_task()
    for name in arguments.settings:
        print(name, flush=True)
        train(Run(copy.deepcopy(model), arguments.learning_rate), compute_loss, SETTINGS[name], arguments)


if __name__ == "__main__":
    main()

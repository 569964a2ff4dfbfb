"""Fine-tunes SmolLM2-135M with LoRA on a text file, without a cap and under ``max_norm="initial"``.

The two runs share their start and their batches, and alternate step by step. Times are the process's CPU seconds on one
thread. The capped run's time includes measuring the layers at the start, and every proof.
"""

import argparse
import contextlib
import copy
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_spectral import SpectralController, audit

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEQUENCE_LENGTH, HELD_OUT_COUNT = 128, 16


class Run:
    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        self.model, self.seconds = model, Counter[str]()
        self.optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], learning_rate)

    @contextlib.contextmanager
    def measure_time(self, stage: str) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds[stage] += time.process_time() - start

    def take_step(self, tokens: Tensor, stage: str) -> None:
        with self.measure_time("forward and backward"):
            self.optimizer.zero_grad()
            self.model(tokens, labels=tokens).loss.backward()
        with self.measure_time(stage):
            self.optimizer.step()

    @torch.no_grad()
    def compute_loss(self, sequences: Tensor) -> float:
        return torch.stack([self.model(tokens, labels=tokens).loss for tokens in sequences.split(4)]).mean().item()


def load_sequences(path: Path) -> tuple[Tensor, Tensor]:
    """Shuffled training sequences, and held-out ones from the end of the text."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(path.read_text(encoding="utf-8"), verbose=False).input_ids
    sequences = torch.tensor(tokens).unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    return sequences[torch.randperm(len(sequences) - HELD_OUT_COUNT)], sequences[-HELD_OUT_COUNT:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    training, held_out = load_sequences(arguments.text)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
    uncapped, capped = (Run(copy.deepcopy(model, dict(frozen)), arguments.learning_rate) for _ in range(2))
    print(f"held-out loss at the start {uncapped.compute_loss(held_out):.4f}", flush=True)

    with capped.measure_time("start"):
        controller = SpectralController(capped.model, capped.optimizer, "initial")
    with controller:
        for index, tokens in enumerate(training.split(arguments.batch_size)[: arguments.steps]):
            for run in (uncapped, capped):
                run.take_step(tokens, "later optimizer steps" if index else "first optimizer step")
        with capped.measure_time("last proof"):
            controller.certify_weights()

    for name, run in {"uncapped": uncapped, "initial": capped}.items():
        ratios = [row.norm / row.cap for row in audit(run.model, caps=controller.caps) if row.cap]
        print(f"{name}: held-out loss {run.compute_loss(held_out):.4f}")
        print(f"  largest norm / cap {max(ratios):.4f}; {sum(x > 1 for x in ratios)} of {len(ratios)} layers over")
        print("  seconds:", ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in run.seconds.items()), flush=True)
    # Both runs have the same forward and backward passes, so their difference there is noise.
    added = capped.seconds - uncapped.seconds
    del added["forward and backward"]
    print(f"added time {added.total() / uncapped.seconds.total():.1%}")
    step_seconds = uncapped.seconds.total() / arguments.steps
    per_step = added.pop("later optimizer steps", 0) / max(1, arguments.steps - 1)
    projected = (added.total() + 99 * per_step) / (100 * step_seconds)
    print(f"added to each later step {per_step / step_seconds:.1%}; projected for 100 steps {projected:.1%}")


if __name__ == "__main__":
    main()

"""Does ``max_attention_logit`` keep the Shakespeare transformer training at rates that make its logits explode?

python -m benchmarks.attention study --text FILE         # losses, largest logits and bounds
python -m benchmarks.attention pretrained --text FILE    # the same bounds in downloaded models
python -m benchmarks.attention time                      # the time that it adds to a step
"""

import argparse
import contextlib
import functools
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor, nn
lazy import transformers

from lightning_spectral import SpectralController
from lightning_spectral.analysis.attention import audit_attention
from lightning_spectral.recipes import CharTransformer
from lightning_spectral.recipes.optimization import OPTIMIZERS, compute_lr_factor
from lightning_spectral.recipes.text import TokenWindows, read_tokens

CONTEXT, BATCH_SIZE, WIDTH = 32, 16, 64
TIMED_SIZES = {"width 64, 512 tokens": (64, 4, 16, 32), "width 384, 2,048 tokens": (384, 6, 16, 128)}
"""The width, the heads, the batch size and the context."""
LIMIT, NORM_CAP = {"max_attention_logit": 30.0}, {"max_norm": 4.0}
PRETRAINED_MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M")
BEST_RATES = {"muon": 0.02, "adamw": 0.01}
"""The rates that ``benchmarks.studies`` finds for this network without a cap."""


class Arm(NamedTuple):
    """``query_key_factor`` multiplies the rate of the query and key projections."""

    optimizer: str
    lr: float
    caps: dict[str, float]
    query_key_factor: int = 1


ARMS = [Arm(name, factor * lr, caps) for name, lr in BEST_RATES.items() for factor in (1, 10) for caps in ({}, LIMIT)]
ARMS += [Arm(name, 10 * lr, caps) for name, lr in BEST_RATES.items() for caps in (NORM_CAP, NORM_CAP | LIMIT)]
ARMS += [Arm(name, 10 * lr, NORM_CAP | LIMIT | {"max_update": 0.01}) for name, lr in BEST_RATES.items()]
ARMS += [Arm(name, lr, caps, 10) for name, lr in BEST_RATES.items() for caps in ({}, LIMIT)]


def multiply_updates(optimizer: torch.optim.Optimizer, weights: list[Tensor], factor: float) -> None:
    """Give ``weights`` ``factor`` times the rate. The recipe's Muon has only one group of matrices."""
    previous = [weight.clone() for weight in weights]

    def copy_weights(*_: object) -> None:
        torch._foreach_copy_(previous, weights)

    optimizer.register_step_pre_hook(copy_weights)
    optimizer.register_step_post_hook(lambda *_: torch._foreach_lerp_(weights, previous, 1 - factor))


def create_step(network: CharTransformer, arm: Arm) -> tuple[Callable, SpectralController | None]:
    """A function that takes one step on inputs and targets at a fraction of the rate, and the controller."""
    optimizer = OPTIMIZERS[arm.optimizer](*network.split_parameters(), arm.lr, 0.0)
    if arm.query_key_factor > 1:
        weights = [layer.weight.data for block in network.blocks for layer in (block.query, block.key)]
        multiply_updates(optimizer, weights, arm.query_key_factor)
    with contextlib.redirect_stdout(io.StringIO()):
        controller = SpectralController(network, optimizer, exclude="head", **arm.caps) if arm.caps else None

    def take_step(inputs: Tensor, targets: Tensor, lr_factor: float = 1.0) -> None:
        for group in optimizer.param_groups:
            group["lr"] = arm.lr * lr_factor
        optimizer.zero_grad()
        F.cross_entropy(network(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()

    return take_step, controller


@torch.no_grad()
def record_max_logit(forward: Callable[[], Any]) -> tuple[Any, float]:
    """The result of ``forward``, and the largest absolute logit that a query gives to a key that it attends to."""
    maxima, attend = [], F.scaled_dot_product_attention

    def record(query: Tensor, key: Tensor, *args, **kwargs) -> Tensor:
        logits = query @ key.repeat_interleave(query.shape[1] // key.shape[1], 1).mT
        maxima.append(logits.tril().abs().max().item() * (kwargs.get("scale") or query.shape[-1] ** -0.5))
        return attend(query, key, *args, **kwargs)

    with mock.patch.object(F, "scaled_dot_product_attention", record):
        return forward(), max(maxima)


def compute_max_bound(model: nn.Module) -> float:
    return max(audit_attention(model, (), ()).bounds.values())


def train(tokens: Tensor, arm: Arm, seed: int, step_count: int) -> tuple[float, float, float]:
    """Trains on the first 90% of ``tokens``. Returns the loss and the largest logit on the rest, and the bound."""
    training, held_out = (TokenWindows(x, CONTEXT) for x in tokens.tensor_split([int(0.9 * len(tokens))]))
    torch.manual_seed(seed)
    network = CharTransformer(WIDTH, context=CONTEXT, vocabulary_size=int(tokens.max()) + 1)
    take_step, controller = create_step(network, arm)
    for step, indices in enumerate(torch.randint(len(training), (step_count, BATCH_SIZE)).tolist()):
        take_step(*training.__getitems__(indices), compute_lr_factor(step, step_count))
    if controller:
        controller.certify_weights()
    inputs, targets = held_out.__getitems__(list(range(0, len(held_out), max(1, len(held_out) // 600))))
    outputs, max_logit = record_max_logit(lambda: network(inputs))
    return F.cross_entropy(outputs.flatten(0, 1), targets.flatten()).item(), max_logit, compute_max_bound(network)


def run_study(arguments: argparse.Namespace) -> Iterator[str]:
    tokens = read_tokens(arguments.text).unique(return_inverse=True)[1]
    yield (
        "| optimizer | rate | caps | held-out loss | largest logit seen | bound | bound / largest logit |\n"
        + "| --- " * 7
        + "|"
    )
    for arm in ARMS:
        runs = [train(tokens, arm, seed, arguments.steps) for seed in range(arguments.seeds)]
        losses, logits, bounds = zip(*runs, strict=True)
        loss = f"{statistics.mean(losses):.3f}"
        if len(losses) > 1:
            loss += f" ± {stats.t.ppf(0.975, len(losses) - 1) * stats.sem(losses):.3f}"
        ratio = statistics.mean(bound / logit for _, logit, bound in runs)
        label = ", ".join(f"`{name}={value:g}`" for name, value in arm.caps.items()) or "none"
        rate = f"{arm.lr:g}" + (f", queries and keys {arm.lr * arm.query_key_factor:g}" * (arm.query_key_factor > 1))
        yield (
            f"| {arm.optimizer} | {rate} | {label} | {loss} | {statistics.mean(logits):,.1f} | "
            f"{statistics.mean(bounds):,.1f} | {ratio:.1f} |"
        )


def measure_pretrained(arguments: argparse.Namespace) -> Iterator[str]:
    yield "| model | largest logit seen | bound | bound / largest logit |\n" + "| --- " * 4 + "|"
    for name in PRETRAINED_MODELS:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
        tokens = transformers.AutoTokenizer.from_pretrained(name)(arguments.text.read_text()[:3000]).input_ids[:512]
        _, max_logit = record_max_logit(functools.partial(model, torch.tensor([tokens])))
        bound = compute_max_bound(model)
        yield f"| {name} | {max_logit:,.1f} | {bound:,.1f} | {bound / max_logit:.1f} |"


def time_steps(arguments: argparse.Namespace) -> Iterator[str]:
    """Steps with and without the limit alternate. A proof is spread over the 100 steps that it follows by default."""
    yield "| network | step (ms) | added (ms) | added | one proof (ms) |\n" + "| --- " * 5 + "|"
    for name, (width, heads, batch_size, context) in TIMED_SIZES.items():
        torch.manual_seed(0)
        arms = [create_step(CharTransformer(width, 2, heads, context), Arm("adamw", 0.01, x)) for x in ({}, LIMIT)]
        tokens = torch.randint(256, (2, batch_size, context))
        calls = [lambda x=x, tokens=tokens: x(*tokens) for x, _ in arms] + [arms[1][1].certify_weights]
        seconds: list[list[float]] = [[] for _ in calls]
        for _, (call, times) in itertools.product(range(arguments.repeats), zip(calls, seconds, strict=True)):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        plain, limited, proof = (1000 * statistics.median(times) for times in seconds)
        added = limited - plain + proof / 100
        yield f"| {name} | {plain:.1f} | {added:.1f} | {added / plain:.0%} | {proof:.1f} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.attention", description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    study = commands.add_parser("study")
    study.add_argument("--text", type=Path, required=True)
    study.add_argument("--steps", type=int, default=400)
    study.add_argument("--seeds", type=int, default=3)
    study.set_defaults(run=run_study)
    pretrained = commands.add_parser("pretrained")
    pretrained.add_argument("--text", type=Path, required=True)
    pretrained.set_defaults(run=measure_pretrained)
    timing = commands.add_parser("time")
    timing.add_argument("--repeats", type=int, default=60)
    timing.set_defaults(run=time_steps)
    arguments = parser.parse_args(argv)
    for line in arguments.run(arguments):
        print(line, flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()

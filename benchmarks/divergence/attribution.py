"""How often default settings name the faulty layer, and how often they report a healthy run."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

import torch

from benchmarks.divergence.runs import CLASS_COUNT, FAULTS, NETWORKS, OPTIMIZERS, Run, RunModule
from benchmarks.fitting import create_quiet_trainer
from lightning_spectral import TrueNormAuditCallback

HEALTHY_SETTINGS = {
    "plain": {},
    "warm-up over 200 steps": {"warmup_steps": 200},
    "5 times the learning rate, with warm-up": {"lr_factor": 5, "warmup_steps": 50},
    "a tenth of the usual initialization": {"init_scale": 0.1},
    "10 times the loss every 40 steps": {"outlier_period": 40},
}


def fit_run(run: Run, step_count: int, **settings) -> tuple[TrueNormAuditCallback, RunModule]:
    callback, module = TrueNormAuditCallback(), RunModule(run)
    create_quiet_trainer(torch.device("cpu"), [callback], max_steps=step_count, **settings).fit(module)
    return callback, module


def measure_fault_rows(seed_count: int) -> Iterator[str]:
    """Each seed has another layer and another starting step."""
    yield "| fault | runs | reported | named first | named at all |\n| --- | --- | --- | --- | --- |"
    for fault_index, fault in enumerate(FAULTS):
        outcomes = []
        for index, (network, optimizer, seed) in enumerate(itertools.product(NETWORKS, OPTIMIZERS, range(seed_count))):
            run = Run(network, optimizer, seed, fault, index + 5 * fault_index, fault_step=(30, 1, 70)[seed % 3])
            callback, module = fit_run(run, run.fault_step + 70)
            names = [layer.name for layer in callback.divergence.layers] if callback.divergence else []
            outcomes.append((bool(callback.divergence), names[:1] == [module.layer_name], module.layer_name in names))
        yield f"| {fault} | {len(outcomes)} | {' | '.join(str(sum(x)) for x in zip(*outcomes, strict=True))} |"


def measure_healthy_rows(seed_count: int, step_count: int = 400) -> Iterator[str]:
    """A run counts as collapsed if its loss ends at over twice its lowest level, and over half that of guessing."""
    yield "| settings | runs | collapsed | of those, reported | other runs reported |\n| --- | --- | --- | --- | --- |"
    for name, settings in HEALTHY_SETTINGS.items():
        counts = Counter()
        for arguments in itertools.product(NETWORKS, OPTIMIZERS, range(seed_count)):
            callback, module = fit_run(Run(*arguments, **settings), step_count)
            levels = torch.stack(module.losses).view(-1, 40).mean(1)
            has_collapsed = not levels[-1] <= max(2 * levels.nan_to_num(math.inf).min(), math.log(CLASS_COUNT) / 2)
            counts[has_collapsed, bool(callback.divergence)] += 1
        cells = counts.total(), counts[True, False] + counts[True, True], counts[True, True], counts[False, True]
        yield f"| {name} | {' | '.join(map(str, cells))} |"

"""How the callbacks' work and state grow with the number of layers. The counts are the same on a GPU."""

import argparse
import contextlib
import statistics
import time
from collections import Counter
from functools import partial

import lightning.pytorch as pl
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from benchmarks.fitting import create_quiet_trainer
from lightning_spectral import MomentSharpCallback

_HOST_READ_FUNCTIONS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__"}

# layers, width, kernel size
SIZES = [(10, 64, 1), (100, 64, 1), (1000, 64, 1), (1, 2048, 1)]
LARGE_SIZES = [(1, 8192, 1), (1, 1024, 3)]


class ParallelLayers(pl.LightningModule):
    """Its loss grows every layer's norm, so that every cap is active."""

    def __init__(self, layer_count: int, width: int, kernel_size: int) -> None:
        super().__init__()
        layer = partial(nn.Conv2d, kernel_size=kernel_size) if kernel_size > 1 else nn.Linear
        self.layers = nn.ModuleList(layer(width, width, bias=False) for _ in range(layer_count))

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return -torch.stack([layer(batch).square().mean() for layer in self.layers]).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.05 / self.layers[0].weight[0].numel())


class CallCounter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in _HOST_READ_FUNCTIONS:
            self.counts["reads"] += 1
        elif func.__name__ not in ("__get__", "__len__", "data_ptr", "dim", "numel", "is_complex", "__hash__"):
            self.counts["calls"] += 1
        return func(*args, **(kwargs or {}))


class TimedCallback(MomentSharpCallback):
    """Runs each step's control inside ``context``, and times it."""

    def __init__(self, mode: str, context: contextlib.AbstractContextManager) -> None:
        super().__init__(1.15, mode)
        self.context, self.seconds = context, []

    def on_train_batch_end(self, *args) -> None:
        start = time.perf_counter()
        with self.context:
            super().on_train_batch_end(*args)
        self.seconds.append(time.perf_counter() - start)


def measure_row(layer_count: int, width: int, kernel_size: int, mode: str, steps: int) -> str:
    counter = CallCounter()
    # Counting dominates the time of small layers, so a second fit measures their time.
    for context in (counter,) if layer_count == 1 else (counter, contextlib.nullcontext()):
        torch.manual_seed(0)
        model, callback = ParallelLayers(layer_count, width, kernel_size), TimedCallback(mode, context)
        inputs = torch.randn(8, width, *[kernel_size] * 2 * (kernel_size > 1))
        create_quiet_trainer(torch.device("cpu"), [callback], max_epochs=1).fit(
            model, DataLoader([inputs] * steps, None)
        )
    tensor_bytes: list[int] = []
    apply_to_collection(callback.state_dict(), torch.Tensor, lambda tensor: tensor_bytes.append(tensor.nbytes))
    calls, reads = (counter.counts[key] / steps for key in ("calls", "reads"))
    state_ratio = sum(tensor_bytes) / sum(parameter.nbytes for parameter in model.parameters())
    milliseconds = 1e3 * statistics.mean(callback.seconds)
    return f"{calls:.0f} | {reads:.1f} | {milliseconds:.1f} | {sum(tensor_bytes) / 1e6:.2g} | {state_ratio:.2f}"


def main(large: bool) -> None:
    print("| layers | mode | torch calls a step | scalar reads a step | ms a step | state, MB | state / weights |")
    print("| --- " * 7 + "|")
    for layer_count, width, kernel_size in LARGE_SIZES if large else SIZES:
        name = f"{layer_count:,} of {width} x {width}" + f" x {kernel_size} x {kernel_size}" * (kernel_size > 1)
        for mode in ("clip",) if large else ("clip", "rescale"):
            print(
                f"| {name} | {mode} | {measure_row(layer_count, width, kernel_size, mode, 10 if large else 30)} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="two very large layers instead, which takes minutes")
    main(parser.parse_args().large)

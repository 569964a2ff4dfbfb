"""`max_update`: the rounding error of its copy of the weights, the accuracy of a limited step, and its time."""

import argparse
import contextlib
import copy
import io
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.timing import Ratio, Row, add_devices_argument, format_milliseconds, print_report, time_interleaved
from lightning_spectral import SpectralController
from lightning_spectral.control.options import MIN_MAX_UPDATE
from lightning_spectral.control.update_limit.snapshot import Snapshot
from lightning_spectral.recipes import CharTransformer, ConvNet, ImageMLP

_SIZE, _STEP_COUNT = 256, 20
_WEIGHTS: dict[str, Callable[[], Tensor]] = {
    "Gaussian": lambda: torch.randn(_SIZE, _SIZE),
    "orthogonal": lambda: torch.linalg.qr(torch.randn(_SIZE, _SIZE)).Q,
    "diagonal": lambda: torch.eye(_SIZE),
    "constant": lambda: torch.ones(_SIZE, _SIZE),
}


def compute_norm(matrix: Tensor) -> float:
    return torch.linalg.matrix_norm(matrix.double(), 2).item()


def attach_controller(optimizer: torch.optim.Optimizer, model: nn.Module, cap: float, **options) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        SpectralController(model, optimizer, cap, clip_pretrained=True, **options)


def measure_rounding_error(weight: Tensor) -> float:
    """The largest norm of the copy's error over that of the weight, among several scales of it."""
    errors, snapshot = [], Snapshot(["layer"], weight.dtype)
    for scale in torch.linspace(1, 2, 16):
        snapshot.store((scaled := (scale * weight)[None],))
        errors.append(compute_norm((snapshot.restore()[0] - scaled)[0]) / compute_norm(scaled[0]))
    return max(errors)


def measure_limited_steps(weight: Tensor) -> tuple[float, float]:
    """Under the least limit and a constant gradient: the largest step over the limit, and the mean progress over it."""
    layer, cap = nn.Linear(_SIZE, _SIZE, bias=False), 1.0
    layer.weight.data = start = weight * (0.9 * cap / compute_norm(weight))
    left, right = F.normalize(torch.randn(2, _SIZE), dim=1)
    optimizer, norms, progress = torch.optim.SGD(layer.parameters(), 10.0), [], 0.0
    attach_controller(optimizer, layer, cap, max_update=MIN_MAX_UPDATE)
    for _ in range(_STEP_COUNT):
        # Starting each step anew keeps the weight under its cap, so that the clip has no part in the change.
        start = start * 0.9999
        layer.weight.data, layer.weight.grad = start.clone(), -torch.outer(left, right)
        optimizer.step()
        norms.append(compute_norm(change := layer.weight.detach() - start))
        progress += (left @ change @ right).item()
    return max(norms) / (MIN_MAX_UPDATE * cap), progress / len(norms) / (MIN_MAX_UPDATE * cap)


def print_rounding_table() -> None:
    print(f"| {_SIZE} x {_SIZE} weight | copy's error / norm | largest step / limit | mean progress / limit |")
    print("| --- " * 4 + "|")
    for name, create_weight in _WEIGHTS.items():
        torch.manual_seed(0)
        largest, progress = measure_limited_steps(weight := create_weight())
        print(f"| {name} | {measure_rounding_error(weight):.5f} | {largest:.3f} | {progress:.3f} |")


def create_step(network: nn.Module, inputs: Tensor, lr: float, max_update: float | None) -> Callable[[], None]:
    model = copy.deepcopy(network).to(inputs.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    attach_controller(optimizer, model, 3.0, max_update=max_update)

    def take_step() -> None:
        logits = model(inputs).flatten(0, -2)
        F.cross_entropy(logits, torch.randint(10, logits.shape[:1], device=inputs.device)).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        take_step()
    return take_step


def measure_rows(device: torch.device) -> Iterator[Row]:
    torch.manual_seed(0)
    images = torch.randn(64, 3, 32, 32, device=device)
    workloads = {
        "transformer": (CharTransformer(), torch.randint(10, (32, 64), device=device)),
        "MLP": (ImageMLP(), images),
        "conv net": (ConvNet(), images),
    }
    for name, (network, inputs) in workloads.items():
        for metric, lr, max_update in (("limit is idle", 1e-4, 0.1), ("limit binds", 3e-3, MIN_MAX_UPDATE)):
            steps = {
                "with": create_step(network, inputs, lr, max_update),
                "without": create_step(network, inputs, lr, None),
            }
            times = time_interleaved(steps, device, min_seconds=0.2)
            note = f"{format_milliseconds(times['without'])} without"
            yield Row(f"{name}, {metric}", "step with / without", Ratio.of(times["with"], times["without"]), note=note)


if __name__ == "__main__":
    arguments = add_devices_argument(argparse.ArgumentParser(description=__doc__)).parse_args()
    print_rounding_table()
    print_report(measure_rows, arguments.devices)

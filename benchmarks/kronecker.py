"""Kronecker layers: their speed, their certificates' looseness, and a very large layer."""

import argparse
import resource
import statistics
import time
from collections.abc import Callable, Iterator

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.fitting import create_quiet_trainer
from benchmarks.timing import Ratio, Row, add_devices_argument, format_milliseconds, print_report, time_interleaved
from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, TrueNormAuditCallback
from lightning_spectral.functional import ky_fan_certificate
from lightning_spectral.functional.kronecker.ky_fan import compute_ky_fan_step_values

KS = (1, 8, 32)
# inputs, outputs, summands, batch sizes
LAYERS = [
    (1024, 1024, 4, (128, 256, 512, 2048, 3000, 8192)),
    (768, 3072, 4, (1024,)),
    (768, 3072, 16, (8, 128, 1024)),
    (768, 3072, 64, (1, 16, 32, 128, 1024)),
    (2000, 600, 3, (777,)),
    (256, 256, 4, (32, 4096)),
    (64, 64, 4, (512,)),
]


def measure_rows(device: torch.device) -> Iterator[Row]:
    for inputs, outputs, summands, batches in LAYERS:
        for batch in batches:
            yield from _measure_layer_rows(KroneckerLinear(inputs, outputs, summands, device=device), batch, device)
    yield _measure_penalty_function_row(device)
    yield _measure_penalty_row(device)
    A, B = torch.randn(2, 4, 32, 32, device=device)
    candidates = {"ours": lambda: ky_fan_certificate(A, B, KS), "svd": lambda: _compute_exact_ky_fan(A, B)}
    times = time_interleaved(candidates, device, rounds=3)
    workload = "`ky_fan_certificate`, 1024 to 1024, m = 4"
    yield Row(
        workload, "float64 SVD / ours", Ratio.of(times["svd"], times["ours"]), note=format_milliseconds(times["ours"])
    )


def _measure_layer_rows(layer: KroneckerLinear, batch: int, device: torch.device) -> Iterator[Row]:
    dense = nn.Linear(layer.in_features, layer.out_features, device=device)
    x = torch.randn(batch, layer.in_features, device=device, requires_grad=True)
    gradient = torch.randn(batch, layer.out_features, device=device)

    def create_forward_backward(forward: Callable[[Tensor], Tensor], owner: nn.Module) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward(x), [x, *owner.parameters()], gradient)

    def apply_dense_route(x: Tensor) -> Tensor:
        return F.linear(x, layer.to_dense(), layer.bias)

    candidates = {
        "ours": create_forward_backward(layer, layer),
        "`nn.Linear`": create_forward_backward(dense, dense),
        "forming W": create_forward_backward(apply_dense_route, layer),
    }
    times = time_interleaved(candidates, device)
    workload = f"`KroneckerLinear` {layer.in_features} to {layer.out_features}, m = {layer.summands}, batch {batch}"
    for peer, target in (("`nn.Linear`", 2 if layer.in_features == 1024 else None), ("forming W", 1)):
        ratio = Ratio.of(times[peer], times["ours"])
        yield Row(
            workload, f"{peer} / ours, both passes", ratio, min_ratio=target, note=format_milliseconds(times["ours"])
        )
    with torch.inference_mode():
        times = time_interleaved({"ours": lambda: layer(x), "forming W": lambda: apply_dense_route(x)}, device)
    ratio = Ratio.of(times["forming W"], times["ours"])
    yield Row(workload, "forming W / ours, inference", ratio, min_ratio=1, note=format_milliseconds(times["ours"]))


class _SingleLayerModel(pl.LightningModule):
    def __init__(self, size: int, dense_penalty: bool = False) -> None:
        super().__init__()
        self.layer, self.dense_penalty = KroneckerLinear(size, size), dense_penalty
        self.step_start_times: list[float] = []
        self.losses: list[Tensor] = []

    def training_step(self, batch: list[Tensor]) -> Tensor:
        torch.get_device_module(self.device).synchronize(self.device)
        self.step_start_times.append(time.perf_counter())
        loss = F.mse_loss(self.layer(batch[0]), batch[0])
        self.losses.append(loss.detach())
        if self.dense_penalty:
            sums = torch.linalg.svdvals(self.layer.to_dense()).cumsum(0)
            loss = loss + 1e-3 * sum((sums[k - 1] / k) ** 2 for k in KS)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)

    def fit(self, device: torch.device, callbacks: list[pl.Callback], steps: int, batch: int) -> float:
        """Learn the identity, and return the median seconds of a step."""
        data = DataLoader(TensorDataset(torch.randn(steps * batch, self.layer.in_features)), batch)
        create_quiet_trainer(device, callbacks, max_epochs=1).fit(self, data)
        return statistics.median(b - a for a, b in zip(self.step_start_times, self.step_start_times[1:], strict=False))


def _measure_penalty_function_row(device: torch.device) -> Row:
    layer = KroneckerLinear(1024, 1024, bias=False, device=device)

    def create_forward_backward(values: Callable[[], Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(values().square().sum(), [layer.A, layer.B])

    candidates = {
        "ours": create_forward_backward(lambda: compute_ky_fan_step_values(layer.A, layer.B, KS, "tightest")),
        "dense": create_forward_backward(lambda: torch.linalg.svdvals(layer.to_dense()).cumsum(0)[[k - 1 for k in KS]]),
    }
    times = time_interleaved(candidates, device, min_seconds=0.1)
    workload, ratio = "Ky Fan penalty alone, 1024 to 1024, m = 4", Ratio.of(times["dense"], times["ours"])
    return Row(workload, "dense SVD / ours, both passes", ratio, min_ratio=100, note=format_milliseconds(times["ours"]))


def _measure_penalty_row(device: torch.device) -> Row:
    callback_overheads, dense_overheads = [], []
    for _ in range(3):
        baseline_seconds = _SingleLayerModel(1024).fit(device, [], 60, 8)
        callback_overheads.append(
            _SingleLayerModel(1024).fit(device, [KyFanCertificateCallback()], 60, 8) - baseline_seconds
        )
        dense_overheads.append(_SingleLayerModel(1024, dense_penalty=True).fit(device, [], 4, 8) - baseline_seconds)
    workload = "Ky Fan penalty in `Trainer.fit`, 1024 to 1024, m = 4"
    return Row(
        workload,
        "time added: dense SVD / ours",
        Ratio.of(dense_overheads, callback_overheads),
        min_ratio=100,
        note=format_milliseconds(callback_overheads),
    )


def _compute_exact_ky_fan(A: Tensor, B: Tensor) -> Tensor:
    dense_weight = sum(torch.kron(a, b) for a, b in zip(A.detach().double(), B.detach().double(), strict=True))
    return torch.linalg.svdvals(dense_weight).cumsum(0)[[k - 1 for k in KS]]


def _format_values(values: Tensor, digits: int = 2) -> str:
    return ", ".join(f"{value:.{digits}f}" for value in values.tolist())


def print_looseness(device: torch.device) -> None:
    print("| fresh layer | majorization / truth | tightest / truth |\n" + "| --- " * 3 + "|")
    for sizes in [*((1024, 1024, m) for m in (2, 4, 8, 16)), (768, 3072, 4), (256, 256, 4), (2048, 2048, 4)]:
        max_looseness = torch.zeros(2, len(KS), dtype=torch.float64, device=device)
        for seed in range(3):
            torch.manual_seed(seed)
            A, B = (factor.detach() for factor in KroneckerLinear(*sizes, bias=False, device=device).parameters())
            bounds = torch.stack([ky_fan_certificate(A, B, KS, method) for method in ("majorization", "tightest")])
            max_looseness = max_looseness.maximum(bounds / _compute_exact_ky_fan(A, B))
        print("| {} to {}, m = {} | {} | {} |".format(*sizes, *map(_format_values, max_looseness)), flush=True)


def print_large_layer_run(device: torch.device) -> None:
    torch.manual_seed(0)
    model, audit, start = _SingleLayerModel(65536), TrueNormAuditCallback(), time.perf_counter()
    step = model.fit(device, [KyFanCertificateCallback(), audit], steps=20, batch=16)
    layer = audit.report["layer"]
    print(f"20 steps of {step:.2f} s and two audits: {time.perf_counter() - start:.0f} s")
    print(f"loss: {model.losses[0]:.3f} to {model.losses[-1]:.3f}")
    print(f"norm: estimate {layer.norm:.3f}, bound {layer.bound:.3f}")
    for method in layer.certificates:
        print(f"{method} / estimate: {_format_values(torch.tensor(list(layer.looseness(method).values())))}")
    print(f"peak memory of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


def main() -> None:
    parser = add_devices_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("part", nargs="?", choices=["speed", "looseness", "large"], default="speed")
    arguments = parser.parse_args()
    if arguments.part == "speed":
        print_report(measure_rows, arguments.devices)
    else:
        (print_looseness if arguments.part == "looseness" else print_large_layer_run)(
            torch.device(arguments.devices[-1])
        )


if __name__ == "__main__":
    main()

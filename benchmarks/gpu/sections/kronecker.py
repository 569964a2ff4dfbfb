"""`KroneckerLinear`, forward and backward: the time of each route, and of the one that the layer chooses."""

import functools
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.runner import Row, Section
from benchmarks.timing import time_interleaved
from lightning_spectral import KroneckerLinear
from lightning_spectral.functional.kronecker.sums import apply_kronecker

# in_features, out_features, summands
LAYERS = (
    (768, 3072, 4),
    (768, 3072, 64),
    (1024, 1024, 4),
    (4096, 4096, 4),
    (4096, 4096, 64),
    (8192, 8192, 4),
    (8192, 8192, 64),
)


def compare_routes(
    device: torch.device, layers: tuple[tuple[int, int, int], ...] = LAYERS, batch_sizes: tuple[int, ...] = (128, 4096)
) -> Iterator[Row]:
    for sizes in layers:
        layer = KroneckerLinear(*sizes, device=device)
        routes = {
            "factors": lambda x, layer=layer: apply_kronecker(layer.A, layer.B, x) + layer.bias.to(x.dtype),
            "forming W": lambda x, layer=layer: F.linear(x, layer.to_dense(), layer.bias),
            "layer": layer,
        }
        row: Row = {"layer (ms: factors / forming W / layer)": "{} to {}, m = {}".format(*sizes)}
        for precision, dtype in {"bf16-mixed": torch.bfloat16, "float32": torch.float32}.items():
            for batch_size in batch_sizes:
                x = torch.randn(batch_size, layer.in_features, device=device, dtype=dtype, requires_grad=True)
                gradient = torch.randn(batch_size, layer.out_features, device=device, dtype=dtype)
                passes = {
                    name: functools.partial(_run_passes, route, layer, x, gradient) for name, route in routes.items()
                }
                for run_passes in passes.values():
                    run_passes()
                times = time_interleaved(passes, device, rounds=3, min_seconds=0.005)
                row[f"{precision}, {batch_size} rows"] = " / ".join(
                    f"{1e3 * statistics.median(t):.2f}" for t in times.values()
                )
        yield row


def _run_passes(route: Callable[[Tensor], Tensor], layer: KroneckerLinear, x: Tensor, gradient: Tensor) -> None:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        y = route(x)
    torch.autograd.grad(y, [x, *layer.parameters()], gradient)


SECTIONS = {"cuda": Section([compare_routes])}

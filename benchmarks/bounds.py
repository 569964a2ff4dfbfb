"""``spectral_bound`` against other norm algorithms: ``python -m benchmarks.bounds [--only PART ...]``.

Each layer's fastest peer is selected by timing each once, and then timed interleaved with ``spectral_bound``.
"""

import argparse
import math
import multiprocessing
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
import torchvision
from torch import Tensor, nn
lazy import timm

from benchmarks import peers
from benchmarks.timing import (
    Ratio,
    Row,
    add_devices_argument,
    format_milliseconds,
    measure_seconds,
    print_report,
    time_interleaved,
)
from lightning_spectral import spectral_bound
from lightning_spectral.functional.fourier.symbols import split_phases

Candidates = dict[str, Callable[[], Tensor]]

LARGE_LAYERS = {
    "Linear 8192 x 8192": partial(nn.Linear, 8192, 8192),
    "Linear 50257 x 768": partial(nn.Linear, 768, 50257),
    "Conv2d 1024 x 1024 x 3 x 3, every size": partial(nn.Conv2d, 1024, 1024, 3),
}


def measure_dense_rows(device: torch.device, shapes: list[tuple[int, int]]) -> Iterator[Row]:
    torch.manual_seed(0)
    for outputs, inputs in shapes:
        layer = nn.Linear(inputs, outputs, device=device)
        weight = layer.weight.detach()
        exact_value = peers.compute_gram_eigenvalue_norm(weight).item()
        candidates = _create_matrix_peers(weight, 1.01 * exact_value)
        name = _find_fastest(candidates, device)
        times = time_interleaved({"ours": partial(spectral_bound, layer), "peer": candidates[name]}, device)
        yield Row(
            f"`spectral_bound`, dense {outputs} x {inputs}",
            "quickest peer / ours",
            Ratio.of(times["peer"], times["ours"]),
            min_ratio=2 if min(outputs, inputs) >= 1024 else 1,
            note=f"{format_milliseconds(times['ours'])} against {format_milliseconds(times['peer'])} for {name}; "
            f"bound / truth {spectral_bound(layer) / exact_value:.4f}",
        )


def measure_resnet_rows(device: torch.device, pretrained: bool = False) -> Iterator[Row]:
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True) if pretrained else torchvision.models.resnet18()
    sizes = _trace_input_sizes(model.eval())
    model.to(device)
    selected_peers, max_looseness = [], 0.0
    fastest_by_shape: dict[tuple[int, ...], str] = {}
    for layer, size in sizes.items():
        exact_value = _create_convolution_peers(layer, size, math.inf)["eigvalsh"]().item()
        max_looseness = max(max_looseness, spectral_bound(layer, size).item() / exact_value)
        candidates = _create_convolution_peers(layer, size, 1.02 * exact_value)
        key = (*layer.weight.shape, *size)
        if key not in fastest_by_shape:
            fastest_by_shape[key] = _find_fastest(candidates, device)
        selected_peers.append(candidates[fastest_by_shape[key]])
    # Selecting the peers above served as the warm-up.
    times: dict[str, list[float]] = {"ours": [], "peer": []}
    for _ in range(3):
        times["ours"].append(
            measure_seconds(lambda: [spectral_bound(layer, size) for layer, size in sizes.items()], device)
        )
        times["peer"].append(measure_seconds(lambda: [peer() for peer in selected_peers], device))
    yield Row(
        f"`spectral_bound`, all of ResNet-18 at 224 x 224, {'pretrained' if pretrained else 'new'}",
        "each layer's quickest peer / ours",
        Ratio.of(times["peer"], times["ours"]),
        min_ratio=5,
        note=f"{format_milliseconds(times['ours'])} against {format_milliseconds(times['peer'])} for "
        f"{', '.join(sorted(set(fastest_by_shape.values())))}; worst bound / truth {max_looseness:.4f}",
    )


def measure_large_rows(device: torch.device) -> Iterator[Row]:
    for name in LARGE_LAYERS:
        # A process's peak memory cannot be reset, so each layer gets a new process. `spawn` would inherit the peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            elapsed, peak_bytes, weight_bytes = pool.submit(_measure_time_and_memory, name, device).result()
        yield Row(
            f"`spectral_bound`, {name}",
            "added memory / (3 x weight + 256 MB)",
            Ratio.of([peak_bytes], [3 * weight_bytes + 256e6]),
            max_ratio=1,
            note=f"{peak_bytes / 1e6:.0f} MB for a weight of {weight_bytes / 1e6:.0f} MB, {elapsed:.3g} s",
        )


PARTS: dict[str, Callable[[torch.device], Iterator[Row]]] = {
    "small": partial(measure_dense_rows, shapes=[(n, n) for n in (16, 32, 64, 128, 256, 512)] + [(300, 700)]),
    "dense": partial(measure_dense_rows, shapes=[(1024, 1024), (1500, 1500), (2048, 2048), (3072, 1100), (4096, 4096)]),
    "resnet": measure_resnet_rows,
    "pretrained": partial(measure_resnet_rows, pretrained=True),
    "large": measure_large_rows,
}
DEFAULT_PARTS = ("small", "dense", "resnet")


def measure_rows(device: torch.device, parts: tuple[str, ...] = DEFAULT_PARTS) -> Iterator[Row]:
    for part in parts:
        yield from PARTS[part](device)


def _create_matrix_peers(matrix: Tensor, threshold: float) -> Candidates:
    return {
        "eigvalsh": partial(peers.compute_gram_eigenvalue_norm, matrix),
        "Gram iteration": partial(peers.run_gram_iteration, matrix, threshold),
        "SVD": partial(peers.compute_svd_norm, matrix),
    }


def _create_convolution_peers(layer: nn.Conv2d, size: tuple[int, ...], threshold: float) -> Candidates:
    """The peers, on the same circular grid and with the same stride phases as ``spectral_bound``."""
    kernel = layer.weight.detach()
    if layer.kernel_size == (1, 1):
        return _create_matrix_peers(kernel.flatten(1), threshold)
    grid = [math.ceil((n + k - 1) / s) for n, k, s in zip(size, layer.kernel_size, layer.stride, strict=True)]

    def compute_max_norm(symbols: Callable[..., Iterator[Tensor]], norm: Callable[[Tensor], Tensor]) -> Tensor:
        taps = split_phases(kernel[None], layer.stride, 1)[0, 0]
        return torch.stack([norm(batch).max() for batch in symbols(taps, grid)]).max()

    return {
        "eigvalsh": partial(compute_max_norm, peers.compute_direct_symbols, peers.compute_gram_eigenvalue_norm),
        "Gram iteration": partial(
            compute_max_norm, peers.compute_direct_symbols, partial(peers.run_gram_iteration, threshold=threshold)
        ),
        "FFT with SVD": partial(compute_max_norm, peers.compute_fft_symbols, peers.compute_svd_norm),
    }


def _find_fastest(candidates: Candidates, device: torch.device) -> str:
    def time_candidate(name: str) -> float:
        single_call_seconds = measure_seconds(candidates[name], device)
        return (
            single_call_seconds
            if single_call_seconds > 0.01
            else measure_seconds(candidates[name], device, call_count=10)
        )

    return min(candidates, key=time_candidate)


def _trace_input_sizes(model: nn.Module) -> dict[nn.Conv2d, tuple[int, ...]]:
    sizes = {}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(lambda layer, inputs: sizes.update({layer: tuple(inputs[0].shape[2:])}))
    with torch.no_grad():
        model(torch.zeros(1, 3, 224, 224))
    return sizes


def _measure_time_and_memory(name: str, device: torch.device) -> tuple[float, int, int]:
    def get_peak_bytes() -> int:
        if device.type == "cuda":
            return torch.cuda.max_memory_allocated(device)
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    torch.manual_seed(0)
    layer = LARGE_LAYERS[name](device=device)
    before = get_peak_bytes()
    elapsed = measure_seconds(partial(spectral_bound, layer), device)
    return elapsed, get_peak_bytes() - before, layer.weight.nbytes


if __name__ == "__main__":
    parser = add_devices_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=DEFAULT_PARTS, help="pretrained needs a download")
    arguments = parser.parse_args()
    print_report(partial(measure_rows, parts=arguments.only), arguments.devices)

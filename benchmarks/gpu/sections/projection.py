"""One full-rank projection of one matrix to a norm of 1, against the Newton-Schulz hard cap in the same dtype.

Times are for a Gaussian matrix. Each norm is the largest over four spectra, and ours should not exceed the hard cap's.
"""

import functools
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from benchmarks.gpu.newton_schulz import apply_hard_cap_
from benchmarks.gpu.runner import Row, Section
from benchmarks.timing import Ratio, format_milliseconds, time_interleaved
from lightning_spectral.control import cuda_graph
from lightning_spectral.control.polynomial_clip.clipping import MATRIX_TARGET, clip_matrices_
from lightning_spectral.control.polynomial_clip.state import PolynomialState
from lightning_spectral.functional.linalg.devices import get_operand_dtype

_Tasks = Mapping[str, Callable[[], object]]


def compare_with_hard_cap(shapes: tuple[tuple[int, int], ...], device: torch.device) -> Iterator[Row]:
    torch.manual_seed(0)
    caps = torch.full((1,), 1 / MATRIX_TARGET, device=device)
    for rows, columns in shapes:
        weight = torch.empty(rows, columns, device=device)
        tasks = {
            "ours": functools.partial(clip_matrices_, [weight], caps, PolynomialState(), is_transposed=False),
            "hard cap": functools.partial(apply_hard_cap_, weight, get_operand_dtype(weight)),
        }
        norms = _measure_norms(weight, tasks)
        weight.normal_(std=1.02 / (rows**0.5 + columns**0.5))
        row = {"matrix": f"{rows} x {columns}"} | _measure_times("eager", tasks, device)
        if cuda_graph.can_capture(device):
            replays = {name: cuda_graph.capture_tasks([task], device) for name, task in tasks.items()}
            row |= _measure_times("replayed", replays, device)
        yield row | norms


def _measure_times(label: str, tasks: _Tasks, device: torch.device) -> Row:
    for task in tasks.values():
        task()
    times = time_interleaved(tasks, device)
    ratio = Ratio.of(times["hard cap"], times["ours"])
    return {f"ours, {label}": format_milliseconds(times["ours"]), f"hard cap / ours, {label} (target >= 4)": ratio}


def _measure_norms(weight: Tensor, tasks: _Tasks) -> Row:
    """The spectra are flat, linear, a plateau over a quarter of the values, and a spike over a low bulk."""
    ramp = torch.linspace(1, 0, len(weight), device=weight.device)
    spectra = torch.ones_like(ramp), ramp, (ramp * 4 / 3).clamp(max=1), ramp.where(ramp == 1, 0.3 * ramp)
    left, right = (torch.linalg.qr(weight.new_empty(size, len(weight)).normal_()).Q for size in weight.shape)

    def project(task: Callable[[], object], spectrum: Tensor) -> float:
        weight.copy_(left * spectrum @ right.mT)
        task()
        return torch.linalg.eigvalsh(weight.double() @ weight.double().mT)[-1].sqrt().item()

    return {
        f"norm from {start}: {' / '.join(tasks)}": " / ".join(
            f"{max(project(task, start * spectrum) for spectrum in spectra):.4f}" for task in tasks.values()
        )
        for start in (1.02, 1.5, 10)
    }


SECTIONS = {
    "cuda": Section([functools.partial(compare_with_hard_cap, ((512, 512), (768, 3072), (2048, 2048)))]),
    "cpu": Section([functools.partial(compare_with_hard_cap, ((128, 128), (256, 1024), (512, 512)))]),
}

"""Time added by `clip` to a fit that is bound by arithmetic: the steady step's, and a hundredth of a proof's.

Large layers start at full rank, and each change of their shortcuts costs a capture. The extra time of those first
steps is given apart. The plain step is timed in the same fit, after the callback's removal.
"""

import functools
import gc
import statistics
import weakref
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch

from benchmarks.gpu.reference import compute_reference_norms
from benchmarks.gpu.runner import Row, Section
from benchmarks.gpu.shortcuts import describe_shortcuts
from benchmarks.gpu.training import Classification, Schedule, time_steps
from benchmarks.gpu.workloads import CAP, COMPUTE_BOUND, Workload
from benchmarks.timing import measure_seconds
from lightning_spectral import MomentSharpCallback
from lightning_spectral.control import cuda_graph
from lightning_spectral.control.cuda_graph import capture_tasks

_WINDOW_COUNT, _WARMUP_STEP_COUNT, _DEFAULT_PROOF_PERIOD = 3, 3, 100


class _CaptureRecorder:
    """Replaces ``capture_tasks``. It records the memory that each graph reserves, and does not keep a graph alive."""

    def __init__(self) -> None:
        self.reserved_bytes: list[int] = []
        self.get_replay: Callable[[], Callable[[], object] | None] = lambda: None

    def __call__(self, tasks: Sequence[Callable[[], object]], device: torch.device) -> Callable[[], object]:
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        replay = capture_tasks(tasks, device)
        self.reserved_bytes.append(torch.cuda.memory_reserved() - before)
        self.get_replay = weakref.ref(replay)
        return replay


def measure_overhead(
    workload: Workload, window: int, device: torch.device, start_step_count: int = 70
) -> Iterator[Row]:
    """The steady step is the median of a few runs of ``window`` steps, after ``start_step_count`` steps."""
    network, batches = workload.build(device)
    resident_bytes, captures = torch.cuda.memory_allocated(), _CaptureRecorder()

    def time_windows(warmup: int) -> Schedule[tuple[float, float]]:
        """The mean step of the warm-up, and the steady step."""
        warmup_step, steps = (yield from time_steps(warmup, device)), []
        for _ in range(_WINDOW_COUNT):
            steps.append((yield from time_steps(window, device)))
        return warmup_step, statistics.median(steps)

    def schedule(model: Classification, callback: MomentSharpCallback) -> Schedule[tuple[float, float, Row]]:
        first_step = yield from time_steps(1, device)
        start_step, step = yield from time_windows(start_step_count - 1)
        norm, shortcuts = max(compute_reference_norms(model)) / CAP, describe_shortcuts(model, callback.state_dict())
        proof = (yield from time_steps(1, device)) - step
        replay = measure_seconds(captures.get_replay(), device, 5) if captures.get_replay() else float("nan")
        model.remove_callbacks()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        _, plain = yield from time_windows(_WARMUP_STEP_COUNT)
        peak_bytes = torch.cuda.max_memory_allocated() - resident_bytes if captures.reserved_bytes else 0
        details = {
            "replay (ms)": f"{1e3 * replay:.2f}",
            "proof (ms)": f"{1e3 * proof:.0f}",
            "start-up and step 1 (s)": f"{first_step:.1f}",
            f"extra in steps 2 to {start_step_count} (s)": f"{(start_step - step) * (start_step_count - 1):.2f}",
            "each graph's memory / peak (target < 10%)": ", ".join(
                f"{size / peak_bytes:.1%}" for size in captures.reserved_bytes
            ),
            "last norm / cap": f"{norm:.3f}",
            "shortcuts": shortcuts,
        }
        return plain, step - plain + proof / _DEFAULT_PROOF_PERIOD, details

    model = Classification(network, batches, workload.learning_rate)
    proof_step = start_step_count + _WINDOW_COUNT * window + 1
    callback = MomentSharpCallback(**model.get_cap_arguments(certify_every=proof_step))
    with mock.patch.object(cuda_graph, "capture_tasks", captures):
        plain, added, details = model.fit([callback], schedule(model, callback))
    del model, callback
    gc.collect()
    model = Classification(network, batches, workload.learning_rate).apply_spectral_norm()
    torch_added = model.fit([], time_windows(_WARMUP_STEP_COUNT))[1] - plain
    yield {
        "model": workload.name,
        "plain step (ms)": f"{1e3 * plain:.1f}",
        "torch adds (ms)": f"{1e3 * torch_added:.2f}",
        "added (ms)": f"{1e3 * added:.2f}",
        "added / step (target <= 3%)": f"{added / plain:.1%}",
        "added / torch's (or <= 0.5)": f"{added / torch_added:.2f}",
    } | details


_WINDOWS = zip(COMPUTE_BOUND, (8, 3, 8, 5), strict=True)
SECTIONS = {"cuda": Section([functools.partial(measure_overhead, *pair) for pair in _WINDOWS])}

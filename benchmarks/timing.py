"""The shared benchmark harness: interleaved timing of candidates, and a table of ratios."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Ratio:
    """The median of the rounds' ratios, and their range."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
        ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.3g} ({self.low:.3g} to {self.high:.3g})"


@dataclass(frozen=True)
class Row:
    """One table row. ``metric`` describes ``ratio``. Set at most one of ``min_ratio`` and ``max_ratio``."""

    workload: str
    metric: str
    ratio: Ratio
    min_ratio: float | None = None
    max_ratio: float | None = None
    note: str = ""

    @property
    def target(self) -> str:
        if self.min_ratio is not None:
            return f">= {self.min_ratio:g}, {'met' if self.ratio.median >= self.min_ratio else 'missed'}"
        if self.max_ratio is not None:
            return f"<= {self.max_ratio:g}, {'met' if self.ratio.median <= self.max_ratio else 'missed'}"
        return ""


def measure_seconds(function: Callable[[], object], device: torch.device, call_count: int = 1) -> float:
    """Mean wall time over ``call_count`` calls, with ``device`` synchronized before and after."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize(device)
    return (time.perf_counter() - start) / call_count


def time_interleaved(
    candidates: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 5, min_seconds: float = 0.02
) -> dict[str, list[float]]:
    """Seconds per call in each round, after a warm-up. A fast candidate repeats for about ``min_seconds``."""
    call_counts = {
        name: max(1, round(min_seconds / measure_seconds(function, device))) for name, function in candidates.items()
    }
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, function in candidates.items():
            times[name].append(measure_seconds(function, device, call_counts[name]))
    return times


def format_milliseconds(times: Sequence[float]) -> str:
    return f"{1e3 * statistics.median(times):.4g} ms"


def print_table(rows: Iterable[Row]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| work | measure | median (range) | target | note |\n| --- | --- | --- | --- | --- |")
    for row in rows:
        print(f"| {row.workload} | {row.metric} | {row.ratio} | {row.target} | {row.note} |", flush=True)


def add_devices_argument(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    available_devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--devices", nargs="+", choices=available_devices, default=available_devices)
    return parser


def print_report(measure_rows: Callable[[torch.device], Iterator[Row]], devices: Sequence[str]) -> None:
    """Print a benchmark's table for each device."""
    for device in devices:
        name = f"CPU, {torch.get_num_threads()} threads" if device == "cpu" else torch.cuda.get_device_name()
        print(f"\n{name}, torch {torch.__version__}\n")
        print_table(measure_rows(torch.device(device)))

"""`lightning-spectral audit` on real checkpoints. Needs the `benchmarks` extra, and Linux for the memory figures."""

import argparse
import contextlib
import io
import json
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
lazy from huggingface_hub import hf_hub_download
lazy from transformers import AutoModelForSeq2SeqLM
lazy from weightwatcher import WeightWatcher
lazy from weightwatcher.constants import DEFAULT_PARAMS, LAYER_TYPE, MAX_N

from benchmarks.timing import Ratio, Row, print_report
from lightning_spectral.cli import main

FINE_TUNE = ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilbert-base-uncased")


class Run(NamedTuple):
    norms: dict[str, float]
    seconds: float
    peak_gigabytes: float


def run_audit(directory: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as output_directory, contextlib.redirect_stdout(io.StringIO()):
        report_path = Path(output_directory, "report.json")
        assert main(["audit", str(directory), "--json", str(report_path)]) == 0
        return {layer["name"]: layer["spectral_norm"] for layer in json.loads(report_path.read_text())["layers"]}


def run_weightwatcher(directory: Path) -> dict[str, float]:
    """Only the spectra, read from the same shards. Its `analyze` would also fit power laws, and skip the embedding."""
    logging.disable(logging.WARNING)
    watcher, params = WeightWatcher(model=str(directory)), DEFAULT_PARAMS | {MAX_N: 10**6}
    layers = watcher.make_layer_iterator(str(directory), params=params)
    dense = (layer for layer in layers if layer.the_type == LAYER_TYPE.DENSE)
    return {layer.longname: float(watcher.apply_esd(layer, params).evals.max()) ** 0.5 for layer in dense}


def read_gigabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure_run(function: Callable[[Path], dict[str, float]], module_name: str, directory: Path) -> Run:
    """The baseline follows the import of ``module_name``. Resident memory includes the pages of mapped files."""
    import_module(module_name)
    baseline, start = read_gigabytes("VmRSS"), time.perf_counter()
    norms = function(directory)
    return Run(norms, time.perf_counter() - start, read_gigabytes("VmHWM") - baseline)


def measure_shards(directory: Path, rounds: int) -> Iterator[Row]:
    """The two tools alternate, each run in a new process."""
    if not (directory / "model.safetensors.index.json").exists():
        model = AutoModelForSeq2SeqLM.from_pretrained("facebook/bart-large-cnn")
        model.save_pretrained(directory, max_shard_size="300MB")
        del model
    tools = (run_audit, "lightning_spectral.cli.auditing"), (run_weightwatcher, "weightwatcher")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = [pool.submit(measure_run, *tool, directory).result() for tool in tools * rounds]
    ours, peer = runs[::2], runs[1::2]
    torch.testing.assert_close(ours[0].norms, peer[0].norms, rtol=1e-3, atol=0)
    sizes = [path.stat().st_size / 1e9 for path in directory.glob("*.safetensors")]
    workload = f"{len(ours[0].norms)} matrices in {len(sizes)} shards, {sum(sizes):.2f} GB"
    peaks = Ratio.of([run.peak_gigabytes for run in ours], [1] * rounds)
    yield Row(workload, "peak GB above baseline", peaks, max_ratio=1.5, note=f"peer: {peer[0].peak_gigabytes:.3g}")
    speedups = Ratio.of([run.seconds for run in peer], [run.seconds for run in ours])
    note = f"first round: {ours[0].seconds:.1f} s against {peer[0].seconds:.1f} s"
    yield Row(workload, "weightwatcher's spectra / ours", speedups, min_ratio=2, note=note)


def compare_fine_tune(figure_path: Path) -> None:
    """Print and draw the comparison that `pytest -m pretrained tests/test_comparison.py` checks against SVDs."""
    tuned, base = (str(Path(hf_hub_download(name, "model.safetensors")).parent) for name in FINE_TUNE)
    assert main(["audit", tuned, "--reference", base, "--include", "distilbert", "--figure", str(figure_path)]) == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("shards", "comparison"))
    parser.add_argument("--directory", type=Path, help="keeps BART's shards; any shards already there are used instead")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--figure", type=Path, default=Path("comparison.png"))
    arguments = parser.parse_args()
    if arguments.part == "comparison":
        compare_fine_tune(arguments.figure)
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            shard_directory = arguments.directory or Path(temporary_directory)
            print_report(lambda _: measure_shards(shard_directory, arguments.rounds), ["cpu"])

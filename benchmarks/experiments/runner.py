"""Runs trials on every core, and caches each result so that an interrupted experiment resumes."""

import hashlib
import json
import multiprocessing
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.experiments.sizes import FULL, QUICK, Size
from lightning_spectral.recipes import CIFAR10Data, DigitsData
from lightning_spectral.recipes.data import InMemoryImages


@dataclass(frozen=True)
class Trial:
    """One training run. ``strength`` is the arm's hyperparameter; ``options`` are extra arguments of its callback."""

    network: str
    arm: str
    strength: float
    lr: float
    steps: int
    seed: int = 0
    options: tuple[tuple[str, Any], ...] = ()

    def expand_seeds(self, count: int) -> list[Trial]:
        return [replace(self, seed=seed) for seed in range(count)]


@dataclass(frozen=True)
class Workspace:
    """The output directory, and the CIFAR-10 directory. With ``root=None``, the experiments use the ``QUICK`` size."""

    output_directory: Path
    root: str | None

    @property
    def size(self) -> Size:
        return QUICK if self.root is None else FULL

    @cached_property
    def data(self) -> InMemoryImages:
        data = DigitsData() if self.root is None else CIFAR10Data(self.root)
        data.setup()
        return data

    def get_trial_path(self, kind: str, trial: Trial, suffix: str) -> Path:
        """The name contains a digest of ``trial`` and the size, so that results of the two sizes never collide."""
        digest = hashlib.sha256(repr((self.root is None, trial)).encode()).hexdigest()[:16]
        return self.output_directory / "runs" / f"{trial.network}-{kind}-{digest}{suffix}"


Result = dict[str, Any]
Job = Callable[[Workspace, Trial], Result]


class Runner:
    """Each worker has one thread, which gives more throughput on small networks than intra-op parallelism."""

    def __init__(self, workspace: Workspace, worker_count: int) -> None:
        (workspace.output_directory / "runs").mkdir(parents=True, exist_ok=True)
        self.workspace, self.size = workspace, workspace.size
        self.pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _start_worker, (workspace,))

    def run(
        self, title: str, job: Job, groups: Mapping[Hashable, Sequence[Trial]], is_serial: bool = False
    ) -> dict[Any, list[Result]]:
        """The results of each group's trials. ``is_serial`` runs one at a time, in seed order, for timings.

        ``job.__name__`` is part of each cache file's name, so renaming a job invalidates its cached results.
        """
        trials = sorted(dict.fromkeys(trial for group in groups.values() for trial in group), key=lambda t: t.seed)
        files = {trial: self.workspace.get_trial_path(job.__name__, trial, ".json") for trial in trials}
        missing = [trial for trial in trials if not files[trial].exists()]
        futures = (self.pool.submit(_run_job, job, trial, files[trial]) for trial in missing)
        done_count = len(trials) - len(missing)
        for future in tqdm(futures if is_serial else list(futures), title, len(trials), initial=done_count, unit="run"):
            future.result()
        return {key: [json.loads(files[trial].read_text()) for trial in group] for key, group in groups.items()}


_workspace: Workspace


def _start_worker(workspace: Workspace) -> None:
    global _workspace
    _workspace = workspace
    torch.set_num_threads(1)


def _run_job(job: Job, trial: Trial, file: Path) -> None:
    temporary_path = file.with_suffix(".part")
    temporary_path.write_text(json.dumps({"trial": vars(trial)} | job(_workspace, trial)))
    os.replace(temporary_path, file)

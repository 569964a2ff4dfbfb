"""The studies at a toy size, and their tuning, cache and measures."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.studies.__main__ import STUDIES, main
from benchmarks.studies.arms import MAX_UPDATE
from benchmarks.studies.cache import ResultCache
from benchmarks.studies.control import compute_true_norms, control_layers
from benchmarks.studies.reinforcement import CAP
from benchmarks.studies.runner import Runner
from benchmarks.studies.tasks import TASKS
from benchmarks.studies.tasks.datasets import Datasets
from benchmarks.studies.tasks.frechet import compute_frechet_distance
from benchmarks.studies.tasks.pendulum import train_agent
from benchmarks.studies.trial import Trial

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.mark.parametrize("name", STUDIES)
def test_study_runs_at_toy_size_and_prints_same_tables_from_cache(name, output_directory, capsys):
    arguments = [name, "--quick", "--out", str(output_directory)]
    main(arguments)
    tables = capsys.readouterr().out
    assert "| `clip`, " in tables
    assert "not run" not in tables
    main([*arguments, "--cached"])
    assert capsys.readouterr() == (tables, "")


def test_unselected_arms_are_reported_as_not_run(tmp_path, capsys):
    main(["loss-adamw", "--quick", "--out", str(tmp_path), "--arms", "no cap"])
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith(("| no cap", "| `"))]
    assert ["not run" in row for row in rows] == [False] + [True] * (len(rows) - 1)


def test_tuning_finds_best_rate_and_scale_on_validation_split(tmp_path, monkeypatch):
    def train(datasets, trial):
        error = abs(math.log(trial.lr / 0.08)) + abs(trial.norm - 0.75)
        return {"validation": 1 + error, "test": 1 - error}

    monkeypatch.setitem(TASKS, "transformer", replace(TASKS["transformer"], train=train))
    start = Trial("transformer", 1, 0.01, control="spectral_norm", norm=2.0)
    best = Runner(ResultCache(tmp_path), Datasets(None, None)).tune_trial(start, tunes_scale=True)
    assert (best.lr, best.norm) == (0.08, 0.75)


@pytest.mark.parametrize("control", ["spectral_norm", "clip"])
def test_control_holds_norm_and_optimizer_trains_weight(control):
    torch.manual_seed(0)
    layers, trial = {"dense": nn.Linear(6, 6)}, Trial("mlp", 50, 0.05, control=control, norm=2.0)
    with control_layers(trial, nn.ModuleDict(layers), layers, lambda weights, _: torch.optim.SGD(weights, 0.05)) as sgd:
        for _ in range(trial.steps):
            sgd.zero_grad()
            (-layers["dense"].weight[0, 0]).backward()
            sgd.step()
    assert compute_true_norms(layers) == [pytest.approx(2.0, rel=0.03)]
    assert layers["dense"].weight[0, 0] > 1.5


def test_frechet_distance_matches_closed_form_for_scaled_and_shifted_features():
    features = torch.randn(500, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    features -= features.mean(0)
    expected = 4 * 3**2 + features.var(0).sum().item()
    assert compute_frechet_distance(features, 2 * features + 3) == pytest.approx(expected)


def test_documented_rl_settings_swing_up_the_pendulum():
    """A policy that applies no torque has a return of 20, and none exceeds 60."""
    torch.manual_seed(0)
    trial = Trial("pendulum", TASKS["pendulum"].steps, 0.004, control="clip", norm=CAP, max_update=MAX_UPDATE)
    result = train_agent(None, trial)
    assert result["test"] > 50
    assert 0.95 * CAP < max(result["norms"]) <= CAP

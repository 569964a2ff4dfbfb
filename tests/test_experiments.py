"""The experiments' baselines, statistics and result cache."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.experiments import frozen
from benchmarks.experiments.baselines import compute_mean_and_am_gm
from benchmarks.experiments.flops import FlopCounter
from benchmarks.experiments.report import format_interval
from benchmarks.experiments.runner import Runner, Trial, Workspace
from benchmarks.experiments.training import create_network, train_network, trained
from tests.training import compute_matrix_norm


@pytest.mark.parametrize("layer", [nn.Linear(9, 6), nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular")], ids=str)
def test_am_gm_bound_solves_its_equation_and_bounds_max_eigenvalue(layer):
    layer.reset_parameters()
    example = torch.zeros(9) if isinstance(layer, nn.Linear) else torch.zeros(2, 3, 3)
    jacobian = torch.autograd.functional.jacobian(layer, example).reshape(-1, example.numel())
    eigenvalues = torch.linalg.svdvals(jacobian.double()).square()
    (mean, am_gm_bound), other_count = compute_mean_and_am_gm(layer), len(eigenvalues) - 1
    assert mean == pytest.approx(eigenvalues.mean().item())
    assert eigenvalues[0] <= am_gm_bound < eigenvalues.sum()
    assert am_gm_bound * (
        (eigenvalues.sum() - am_gm_bound) / other_count
    ) ** other_count / eigenvalues.prod() == pytest.approx(1, rel=1e-4)


def test_flop_counter_counts_complex_products_and_backward_pass():
    layer, complex_matrices = nn.Conv2d(2, 3, 3, bias=False), torch.ones(7, 4, 4, dtype=torch.cfloat)
    with FlopCounter() as counter:
        layer(torch.ones(5, 2, 6, 6)).sum().backward()
        complex_matrices @ complex_matrices
    assert counter.flops == 2 * (2 * 5 * 16 * layer.weight.numel()) + 8 * 7 * 4**3


def test_format_interval_uses_student_t():
    assert format_interval([1, 2, 3], 2) == f"2.00 ± {4.303 / math.sqrt(3):.2f}"
    assert format_interval([1, math.nan]) == "-"


@pytest.mark.parametrize(("arm", "min_ratio"), [("power iteration", 0.99), ("AM-GM", 0.3), ("clip", 0.97)])
def test_arm_enforces_its_cap(arm, min_ratio, tmp_path):
    workspace, trial = Workspace(tmp_path, None), Trial("mlp", arm, 0.8, 1e-2, 24)
    train_network(workspace, trial, network := create_network(workspace, trial))
    assert min_ratio <= compute_matrix_norm(network.fc1.weight) / 0.8 <= 1.05


def test_overflow_scale_matches_float16_max():
    network = nn.Sequential()
    network.normalize, network.flatten, network.layer = nn.Identity(), nn.Flatten(), nn.Linear(4, 3, bias=False)
    images = 50 * torch.randn(6, 1, 2, 2)
    peaks = torch.maximum(network(images).abs().amax(1), images.abs().amax((1, 2, 3))).detach()
    torch.testing.assert_close(frozen._find_overflow_scales(network, images), (65520 / peaks).log2(), atol=0.07, rtol=0)


def test_runner_reruns_only_uncached_trials(tmp_path):
    runner, groups = (
        Runner(Workspace(tmp_path, None), 1),
        {"free": Trial("mlp", "weight decay", 0.01, 1e-2, 12).expand_seeds(2)},
    )
    with runner.pool:
        first = runner.run("first", trained, groups)
        deleted_path, cached_path = sorted(tmp_path.glob("runs/*.json"))
        deleted_path.unlink()
        mtime = cached_path.stat().st_mtime_ns
        assert runner.run("second", trained, groups) == first
    assert cached_path.stat().st_mtime_ns == mtime
    assert first["free"][0]["losses"] != first["free"][1]["losses"]


@pytest.mark.slow
def test_quick_run_writes_tables_and_figures(tmp_path):
    command = [sys.executable, "-m", "benchmarks.experiments", "--quick", "--out", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    assert (tmp_path / "results.md").read_text(encoding="utf-8").count("### Equal time") == 2
    assert len(list(tmp_path.glob("*.png"))) == 3

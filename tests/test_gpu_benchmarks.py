"""Each section of ``python -m benchmarks.gpu`` runs on the CPU, at a tiny size."""

import functools
import warnings

import pytest
import torch
from torch import nn

from benchmarks.gpu.newton_schulz import apply_hard_cap_
from benchmarks.gpu.reference import compute_reference_norm
from benchmarks.gpu.sections import accuracy, compute_bound, counts, kronecker, launch_bound, projection, proofs
from benchmarks.gpu.workloads import Workload, create_images


def create_network():
    return nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(18, 8), nn.ReLU(), nn.Linear(8, 10))


TINY = Workload("tiny", create_network, functools.partial(create_images, 2, 4, 8))
CASES = {
    "launch_bound": functools.partial(launch_bound.measure_overhead, TINY, 2, 0, step_count=2),
    "compute_bound": functools.partial(compute_bound.measure_overhead, TINY, 1, start_step_count=3),
    "projection": functools.partial(projection.compare_with_hard_cap, ((8, 12),)),
    **{
        f"accuracy, {scenario}": functools.partial(
            accuracy.measure_norms, TINY, scenario, step_count=2, min_shortcut_flops=0
        )
        for scenario in accuracy.SCENARIOS
    },
    "counts, meta": functools.partial(counts.count_meta_steps, (TINY,)),
    "counts, fit": functools.partial(counts.count_fit_steps, TINY, ("clip", "rescale", "penalty")),
    "proofs": lambda device: [proofs.measure_workload(TINY, device)],
    "kronecker": functools.partial(kronecker.compare_routes, layers=((16, 16, 2),), batch_sizes=(4,)),
}


@pytest.mark.parametrize("name", CASES)
def test_section_yields_rows_without_errors(name):
    with warnings.catch_warnings():
        rows = list(CASES[name](torch.device("cpu")))
    assert rows
    assert [row for row in rows if "error" in row] == []


def test_reference_norm_matches_svd():
    dense, convolution = nn.Linear(30, 20), nn.Conv2d(3, 4, 3)
    symbols = torch.fft.fft2(convolution.weight.detach().double(), s=(48, 48)).permute(2, 3, 0, 1)
    for layer, matrices in ((dense, dense.weight), (convolution, symbols)):
        assert compute_reference_norm(layer) == pytest.approx(torch.linalg.svdvals(matrices).max().item(), rel=1e-4)


def test_hard_cap_matches_svd():
    spectrum = torch.linspace(1.5, 0.1, 16)
    weight = spectrum[:, None] * nn.init.orthogonal_(torch.empty(16, 24))
    apply_hard_cap_(weight, torch.float32)
    torch.testing.assert_close(torch.linalg.svdvals(weight), spectrum.clamp(max=1), atol=1e-2, rtol=0)

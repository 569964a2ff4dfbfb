"""The host reads and the FLOPs of a ``clip`` step on large models, counted on the meta device."""

import functools

import pytest
import torch

from benchmarks.gpu.counting import count_calls, create_flop_counter
from benchmarks.gpu.meta_step import count_clip
from benchmarks.gpu.workloads import COMPUTE_BOUND
from lightning_spectral.functional.linalg.devices import DelayedRead


@pytest.mark.parametrize("workload", COMPUTE_BOUND, ids=lambda workload: workload.name)
def test_clip_has_no_host_reads_and_at_most_3_percent_of_training_flops(workload):
    counts = count_clip(workload)
    assert counts.full_rank["reads"] == counts.steady["reads"] == 0
    assert 0 < counts.steady["flops"] / counts.training_flops <= 0.03, counts.shortcuts
    assert counts.gradient_projection["reads"] == counts.gradient_projection["delayed reads"] == 0
    assert 0 < counts.gradient_projection["flops"] < counts.steady["flops"]


@pytest.mark.parametrize("workload", [x for x in COMPUTE_BOUND if "GPT" in x.name], ids=lambda workload: workload.name)
def test_transformer_stays_within_3_percent_of_training_flops_with_projected_gradients(workload):
    counts = count_clip(workload)
    assert (counts.steady + counts.gradient_projection)["flops"] / counts.training_flops <= 0.03


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, bool, float])
def test_counter_detects_host_read(read):
    with count_calls() as counts:
        read(torch.ones(1))
    assert counts["reads"] == 1


def test_counter_separates_delayed_reads_and_skips_views():
    with count_calls() as counts:
        DelayedRead(torch.empty(4).view(2, 2).zero_()[0]).get_values()
    assert (counts["reads"], counts["delayed reads"], counts["kernels"]) == (0, 1, 1)


def test_flop_counter_includes_in_place_products_and_output_arguments():
    left, right, result = torch.ones(2, 3, 4), torch.ones(2, 4, 5), torch.ones(2, 3, 5)
    for multiply in (result.baddbmm_, functools.partial(torch.bmm, out=result)):
        with create_flop_counter() as counter:
            multiply(left, right)
        assert counter.get_total_flops() == 2 * 2 * 3 * 4 * 5

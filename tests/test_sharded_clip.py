"""The polynomial clip on the shards of matrices, in each layout, against one process and a float64 SVD."""

import copy
import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from benchmarks.traffic import count_traffic
from lightning_spectral import SpectralController
from lightning_spectral.control.polynomial_clip import correction
from lightning_spectral.control.polynomial_clip.state import WINDOW_SIZE, PolynomialState
from lightning_spectral.distributed.transfers import ShardTransfers
from tests.processes import all_gather_values, run_distributed_checks
from tests.test_distributed import gather_flat_weights, gather_full_tensor
from tests.training import compute_matrix_norm

CAP = 1.0
UNEVEN_SHAPES = [(13, 13), (13, 13), (21, 6), (7, 18), (7, 18), (1, 9), (9, 1), (1, 1)]
EVEN_SHAPES = [(12, 12), (20, 8), (8, 20)]
LAYOUTS = {
    "rows": ((4,), [Shard(0)], UNEVEN_SHAPES),
    "columns": ((4,), [Shard(1)], UNEVEN_SHAPES),
    "replicated": ((4,), [Replicate()], EVEN_SHAPES),
    "HSDP": ((2, 2), [Replicate(), Shard(0)], UNEVEN_SHAPES),
    "both axes": ((2, 2), [Shard(0), Shard(1)], UNEVEN_SHAPES),
    "strided rows": ((2, 2), [_StridedShard(0, split_factor=2), Shard(0)], EVEN_SHAPES),
}
get_mesh = functools.cache(functools.partial(init_device_mesh, "cpu"))


class Run:
    """Each step adds a fixed matrix, of ``update_rank`` at most, to each weight. ``layout=None`` shards nothing."""

    def __init__(self, layout, shapes, dtype=torch.float32, update_rank=math.inf, learning_rate=0.1, **options):
        torch.manual_seed(0)
        self.layout, self.model = layout, nn.Sequential(*(nn.Linear(x[1], x[0], bias=False) for x in shapes))
        for layer in self.model:
            layer.weight = nn.Parameter(self.distribute(0.3 * layer.weight.detach().to(dtype)))
        self.set_gradients(update_rank)
        self.optimizer = torch.optim.SGD(self.model.parameters(), learning_rate)
        self.controller = SpectralController(self.model, self.optimizer, CAP, algorithm="polynomial", **options)

    def distribute(self, tensor):
        if self.layout is None:
            return tensor
        return distribute_tensor(tensor, get_mesh(LAYOUTS[self.layout][0]), LAYOUTS[self.layout][1], src_data_rank=None)

    def set_gradients(self, rank):
        for weight in self.model.parameters():
            left, right = (torch.linalg.qr(torch.randn(size, min(rank, *weight.shape))).Q for size in weight.shape)
            weight.grad = self.distribute((left @ right.T).to(weight.dtype))

    def take_steps(self, count):
        """Returns the largest norm after any of the last three."""
        norms = []
        for index in range(count):
            self.optimizer.step()
            if index >= count - 3:
                norms += [compute_matrix_norm(gather_full_tensor(weight)) for weight in self.model.parameters()]
        return max(norms)


def assert_same_weights(first, second):
    torch.testing.assert_close(gather_flat_weights(first.model), gather_flat_weights(second.model), rtol=0, atol=1e-4)


def check_layout_matches_one_process(layout, directory):
    actual, expected = (Run(each, LAYOUTS[layout][2]) for each in (layout, None))
    with mock.patch.object(ShardTransfers, "gather", None):
        assert 0.97 * CAP < actual.take_steps(14) <= CAP
    expected.take_steps(14)
    assert_same_weights(actual, expected)
    assert actual.controller.certify_weights() == pytest.approx(expected.controller.certify_weights(), rel=1e-2)


def check_half_precision(directory):
    for dtype in (torch.bfloat16, torch.float16):
        run = Run("HSDP", UNEVEN_SHAPES, dtype)
        assert 0.97 * CAP < run.take_steps(14) <= 1.005 * CAP
        first, *others = all_gather_values(gather_flat_weights(run.model))
        assert all(torch.equal(first, other) for other in others)


def check_dropped_cap_and_changed_algorithm(directory):
    actual, expected = (Run(each, EVEN_SHAPES) for each in ("rows", None))
    for run in (actual, expected):
        run.take_steps(10)
        run.controller.max_norm = 0.2 * CAP
        assert run.take_steps(1) <= 0.2 * CAP
    actual_weights, expected_weights = (gather_flat_weights(run.model) for run in (actual, expected))
    assert (actual_weights - expected_weights).norm() < 0.01 * expected_weights.norm()
    for algorithm in ("subspace", "polynomial"):
        actual.controller.options.algorithm = algorithm
        assert actual.take_steps(2) <= 1.02 * 0.2 * CAP


def check_nan_in_one_replica_raises_on_every_rank(directory):
    run = Run("HSDP", EVEN_SHAPES, log_every_n_steps=2)
    run.take_steps(1)
    if dist.get_rank() == 1:
        run.model[1].weight.data.to_local().fill_(math.nan)
    with pytest.raises(FloatingPointError, match="the weight of '1' holds NaN"):
        run.optimizer.step()


@mock.patch.object(correction, "MIN_SHORTCUT_FLOPS", 0)
def check_subspace_sends_thin_products_and_resumes(directory):
    run, resumed = (Run("rows", [(160, 128)], update_rank=2, learning_rate=0.04) for _ in range(2))
    assert 0.97 * CAP < run.take_steps(2 * WINDOW_SIZE + 2) <= 1.005 * CAP
    with count_traffic() as counts:
        run.optimizer.step()
    assert counts["bytes"] < 0.2 * 4 * 128**2

    run.controller.certify_weights()
    resumed.model.load_state_dict(copy.deepcopy(run.model.state_dict()))
    resumed.controller.load_state_dict(all_gather_values(run.controller.state_dict())[0])
    run.take_steps(3), resumed.take_steps(3)
    assert torch.equal(gather_flat_weights(run.model), gather_flat_weights(resumed.model))


@mock.patch.object(correction, "MIN_SHORTCUT_FLOPS", 0)
def check_resume_in_another_layout_holds_cap(directory):
    for layouts in ((None, "rows"), ("rows", None), ("rows", "columns"), ("rows", "HSDP")):
        run, resumed = (Run(layout, [(128, 128)], update_rank=2, learning_rate=0.04) for layout in layouts)
        run.take_steps(2 * WINDOW_SIZE + 2)
        resumed.model[0].weight.data.copy_(resumed.distribute(gather_full_tensor(run.model[0].weight)))
        resumed.controller.load_state_dict(run.controller.state_dict())
        assert 0.97 * CAP < resumed.take_steps(2) <= 1.005 * CAP


@mock.patch.object(correction, "MIN_SHORTCUT_FLOPS", 0)
def check_all_ranks_widen_subspace_if_one_requires_it(directory):
    def require_full_rank(state, *args):
        record_peaks(state, *args)
        state.peaks += dist.get_rank() == 2

    record_peaks = PolynomialState.record_peaks
    run = Run("rows", [(160, 128)], update_rank=2, learning_rate=0.04)
    run.take_steps(2 * WINDOW_SIZE + 2)
    assert "bases" in run.controller.state_dict()["layers"]["0"]["tensors"]["polynomial"]
    with mock.patch.object(PolynomialState, "record_peaks", require_full_rank):
        run.take_steps(2)
    assert "bases" not in run.controller.state_dict()["layers"]["0"]["tensors"]["polynomial"]


CHECKS = {layout: functools.partial(check_layout_matches_one_process, layout) for layout in LAYOUTS} | {
    check.__name__: check
    for check in (
        check_half_precision,
        check_dropped_cap_and_changed_algorithm,
        check_nan_in_one_replica_raises_on_every_rank,
        check_subspace_sends_thin_products_and_resumes,
        check_resume_in_another_layout_holds_cap,
        check_all_ranks_widen_subspace_if_one_requires_it,
    )
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_distributed_checks(CHECKS, 4, tmp_path_factory.mktemp("sharded_clip"))


@pytest.mark.parametrize("name", CHECKS)
def test_sharded_clip(name, failures):
    assert not failures[name], failures[name]

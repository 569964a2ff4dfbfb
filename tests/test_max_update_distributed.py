"""``max_update`` on two processes, against the same fit on one."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Adam

from lightning_spectral import KroneckerLinear, MomentSharpCallback
from tests.processes import run_distributed_checks
from tests.test_audit_callback import RecordingLogger
from tests.test_distributed import Parallel, assert_replicas_agree, gather_flat_weights, run_fit
from tests.test_sharded_layouts import PLACEMENTS, Quadratic
from tests.training import Regression


class MixedLayers(Regression):
    def __init__(self):
        torch.manual_seed(0)
        convolution = nn.Unflatten(1, (4, 6)), nn.Conv1d(4, 5, 3), nn.Flatten()
        super().__init__(nn.Sequential(KroneckerLinear(12, 24), *convolution, nn.Linear(20, 6)), 0.05)

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_and_collect_fractions(layout, model, **settings):
    logger, callback = RecordingLogger(), MomentSharpCallback(3.0, max_update=0.005)
    run_fit(layout, model, callback, logger=logger, log_every_n_steps=4, **settings)
    return {tag: points[4] for tag, points in logger.points.items() if tag.endswith("/limited_fraction")}


def assert_matches_one_process(layout, actual, expected):
    """The ranks round their copies differently from one process, so the weights are close, and not equal."""
    start = gather_flat_weights(expected)
    expected_fractions = fit_and_collect_fractions("alone", expected)
    assert fit_and_collect_fractions(layout, actual) == expected_fractions
    assert set(expected_fractions.values()) == {1.0}
    assert_replicas_agree(actual)
    expected_weights = gather_flat_weights(expected)
    assert (gather_flat_weights(actual) - expected_weights).norm() < 0.02 * (expected_weights - start).norm()


def check_matrices(layout, directory):
    assert_matches_one_process(layout, Parallel(Adam), Parallel(Adam))


def check_other_operators(layout, directory):
    assert_matches_one_process(layout, MixedLayers(), MixedLayers())


def check_half_precision(directory):
    """Rounding to bfloat16 adds independent noise to each run, so compare their distances from a float32 run."""
    exact, alone, sharded = (Parallel(Adam) for _ in range(3))
    expected_fractions = fit_and_collect_fractions("alone", exact)
    fit_and_collect_fractions("alone", alone, precision="bf16-true")
    assert fit_and_collect_fractions("fsdp2", sharded, precision="bf16-true") == expected_fractions
    errors = [(gather_flat_weights(model) - gather_flat_weights(exact)).norm() for model in (sharded, alone)]
    assert errors[0] < 1.3 * errors[1]


def check_zero_redundancy_optimizer(directory):
    actual = Parallel(functools.partial(ZeroRedundancyOptimizer, optimizer_class=Adam))
    assert_matches_one_process("ddp", actual, Parallel(Adam))


def check_packed_parts(placement, directory):
    models = [Quadratic(("q", "k", "v"), each) for each in (placement, None)]
    for model in models:
        model.target[:, :6] *= 5
    assert_matches_one_process("tensor", *models)


CHECKS = {
    **{f"matrices, {x}": functools.partial(check_matrices, x) for x in ("ddp", "fsdp2", "tensor")},
    **{f"other operators, {x}": functools.partial(check_other_operators, x) for x in ("ddp", "fsdp2")},
    **{f"parts, {x}": functools.partial(check_packed_parts, PLACEMENTS[x]) for x in ("rows", "strided columns")},
    "half precision": check_half_precision,
    "ZeRO": check_zero_redundancy_optimizer,
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_distributed_checks(CHECKS, 2, tmp_path_factory.mktemp("max_update"))


@pytest.mark.parametrize("name", CHECKS)
def test_limited_fit_matches_one_process(name, failures):
    assert not failures[name], failures[name]

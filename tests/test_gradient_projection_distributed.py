"""``project_gradients`` on replicas and on shards, against the same formula in double precision."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.traffic import count_traffic
from lightning_spectral import KroneckerLinear, SpectralController
from tests.gradient_reference import project_gradients_
from tests.processes import all_gather_values, run_distributed_checks
from tests.test_distributed import gather_flat_weights, gather_full_tensor

CAP = 0.4


def create_model():
    convolution = nn.Unflatten(1, (4, 6)), nn.Conv1d(4, 5, 3), nn.Flatten()
    dense = nn.Linear(20, 33), nn.Linear(33, 33), nn.Linear(33, 7), nn.Linear(7, 1)
    return nn.Sequential(KroneckerLinear(12, 24, 2), *convolution, *dense)


def run_backward(model):
    """Each rank has its own data. The second term pushes every layer outwards."""
    model.zero_grad()
    model(torch.randn(8, 12, generator=torch.Generator().manual_seed(dist.get_rank()))).square().mean().backward()
    for parameter in model.parameters():
        parameter.grad -= parameter.detach()


def check_replicas_stay_identical_with_no_traffic(algorithm, directory):
    model = DistributedDataParallel(create_model())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    SpectralController(model, optimizer, CAP, algorithm=algorithm, project_gradients=True)
    for _ in range(6):
        run_backward(model)
        with count_traffic() as counts:
            optimizer.step()
    assert not counts["bytes"]
    assert torch.equal(*all_gather_values(gather_flat_weights(model)))


def check_shards_match_reference(algorithm, directory):
    reference = copy.deepcopy(model := create_model())
    fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    SpectralController(model, optimizer, CAP, algorithm=algorithm, project_gradients=True)
    pairs = list(zip(model.parameters(), reference.parameters(), strict=True))
    for _ in range(3):
        run_backward(model)
        for sharded, full in pairs:
            full.data, full.grad = gather_full_tensor(sharded).clone(), gather_full_tensor(sharded.grad).clone()
        project_gradients_(reference, CAP, algorithm)
        optimizer.step()
        for sharded, full in pairs:
            torch.testing.assert_close(gather_full_tensor(sharded.grad), full.grad, rtol=0, atol=1e-4)


CHECKS = {
    f"{check.__name__} {algorithm}": functools.partial(check, algorithm)
    for check in (check_replicas_stay_identical_with_no_traffic, check_shards_match_reference)
    for algorithm in ("polynomial", "subspace")
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_distributed_checks(CHECKS, 2, tmp_path_factory.mktemp("gradient_projection"))


@pytest.mark.parametrize("name", CHECKS)
def test_gradient_projection(name, failures):
    assert not failures[name], failures[name]

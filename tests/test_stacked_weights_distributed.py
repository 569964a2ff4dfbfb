"""Stacked matrices, uncapped parts and normalization gains on two processes."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_spectral import SpectralController
from lightning_spectral.layers.shards import gather_full_tensor
from tests.processes import all_gather_values, run_distributed_checks
from tests.test_normalization import compute_max_gain
from tests.test_stacked_weights import Stacked

CAP = 0.5
SETTINGS = {
    "subspace": {},
    "polynomial": {"algorithm": "polynomial", "project_gradients": True, "max_update": 0.1},
    "rescale": {"mode": "rescale", "moments": "exact"},
    "penalty": {"mode": "penalty", "moments": "exact", "alpha": 1e-4},
}
WRAPPERS = {
    "ddp": functools.partial(DistributedDataParallel, broadcast_buffers=False),
    "fsdp2": fully_shard,
    "alone": lambda model: model,
}


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(Stacked(True, True), nn.BatchNorm1d(6), nn.Linear(6, 9), nn.LayerNorm(9))


def train(layout, setting, input_scale=1.0):
    """An unsharded copy of the trained model, with this rank's buffers."""
    model, generator = WRAPPERS[layout](inner := create_model()), torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"split": {"2": [None, "key", None]}, "include_normalization": True, **SETTINGS[setting]}
    with SpectralController(model, optimizer, {"*": CAP, "*.1.up": None}, **options) as controller:
        for _ in range(4):
            optimizer.zero_grad()
            inputs, targets = (torch.randn(8, size, generator=generator) for size in (12, 9))
            (model(input_scale * inputs) - 5 * targets).square().mean().backward()
            optimizer.step()
        if layout == "ddp":
            assert len({str(x) for x in all_gather_values([p.tolist() for p in inner.parameters()])}) == 1
        controller.certify_weights()
    result = create_model()
    result.load_state_dict({name: gather_full_tensor(x) for name, x in inner.state_dict().items()})
    return result


def check_same_as_one_process(layout, setting, directory):
    # `max_update` rounds its copy of the weights to half precision, differently on each shard.
    tolerance = 5e-3 if "max_update" in SETTINGS[setting] else 1e-4
    actual, expected = (train(x, setting).state_dict() for x in (layout, "alone"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def check_different_variances(layout, setting, directory):
    model = train(layout, setting, input_scale=1.0 if dist.get_rank() else 10.0)
    assert len({str(x) for x in all_gather_values(model[1].running_var)}) == 2
    assert setting == "penalty" or 0.99 * CAP < max(all_gather_values(compute_max_gain(model[1]))) <= CAP


CHECKS = {
    f"{check.__name__}, {layout}, {setting}": functools.partial(check, layout, setting)
    for check in (check_same_as_one_process, check_different_variances)
    for layout in ("ddp", "fsdp2")
    for setting in SETTINGS
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_distributed_checks(CHECKS, 2, tmp_path_factory.mktemp("stacked_weights"))


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_processes(name, failures):
    assert not failures[name], failures[name]

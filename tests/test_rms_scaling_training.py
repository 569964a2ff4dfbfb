"""``scaling="rms"`` on replicas, on shards and in a ``transformers.Trainer``, against float64 SVDs."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_spectral import KroneckerLinear, SpectralController
from tests.gradient_reference import compute_matrices, get_weights
from tests.processes import run_distributed_checks
from tests.test_distributed import gather_full_tensor
from tests.test_transformers_trainer import create_callback, create_trainer, reset_accelerate  # noqa: F401
from tests.training import compute_matrix_norm

MAX_NORM = 0.3


def check_caps_follow_full_shapes(is_sharded, options, directory):
    """The shards are uneven, and one rank holds no row of the last layer."""
    convolution = nn.Unflatten(1, (4, 6)), nn.Conv1d(4, 5, 3), nn.Flatten()
    network = nn.Sequential(KroneckerLinear(12, 24, 2), *convolution, nn.Linear(20, 33), nn.Linear(33, 1))
    fan_ratios = {0: 24 / 12, 2: 5 / 4, 4: 33 / 20, 5: 1 / 33}
    expected_caps = [MAX_NORM * math.sqrt(ratio) for ratio in fan_ratios.values()]
    model = fully_shard(network) if is_sharded else DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    controller = SpectralController(model, optimizer, MAX_NORM, scaling="rms", **options)
    for _ in range(6):
        optimizer.zero_grad()
        (-model(torch.ones(8, 12)).square().mean()).backward()
        optimizer.step()
    controller.certify_weights()
    assert list(controller.caps.values()) == pytest.approx(expected_caps)
    for index, cap in zip(fan_ratios, expected_caps, strict=True):
        weights = [gather_full_tensor(weight).detach().double() for weight in get_weights(network[index])]
        assert 0.9 * cap < torch.linalg.matrix_norm(compute_matrices(network[index], *weights), 2).max() <= cap


OPTIONS = {
    "subspace": {},
    "polynomial, projected, limited": {"algorithm": "polynomial", "project_gradients": True, "max_update": 0.1},
}
CHECKS = {
    f"{strategy}, {name}": functools.partial(check_caps_follow_full_shapes, strategy == "FSDP2", options)
    for strategy in ("DDP", "FSDP2")
    for name, options in OPTIONS.items()
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_distributed_checks(CHECKS, 2, tmp_path_factory.mktemp("rms_scaling"))


@pytest.mark.parametrize("name", CHECKS)
def test_distributed_caps_are_scaled(name, failures):
    assert not failures[name], failures[name]


@pytest.mark.parametrize("name", OPTIONS)
def test_transformers_trainer_scales_transposed_weights(name, tmp_path):
    """GPT-2's ``Conv1D`` stores ``(inputs, outputs)``."""
    trainer = create_trainer(tmp_path, create_callback(MAX_NORM, scaling="rms", **OPTIONS[name]))
    trainer.train()
    mlp = trainer.model.transformer.h[0].mlp
    for layer, cap in ((mlp.c_fc, 2 * MAX_NORM), (mlp.c_proj, MAX_NORM / 2)):
        assert 0.9 * cap < compute_matrix_norm(layer.weight) <= cap

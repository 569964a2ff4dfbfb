"""``SpectralController`` under DDP and FSDP2. Four ranks train two independent models, each on its own group."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_spectral import SpectralController, clip_weights
from tests.processes import all_gather_values, run_distributed_checks
from tests.test_controller import CAP, EXACT_PENALTY
from tests.test_distributed import compute_max_norm, gather_flat_weights
from tests.test_penalty_strength import SGD
from tests.training import Regression, create_loader


@functools.cache
def get_mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("model", "data"))["data"]


def create_network(layout):
    """The module to call, and the one that holds the weights. Each pair of ranks has its own seed."""
    torch.manual_seed(dist.get_rank() // 2)
    network = Regression().net
    if layout == "fsdp2":
        for module in (network[0], network):
            fully_shard(module, mesh=get_mesh())
    return DistributedDataParallel(
        network, process_group=get_mesh().get_group()
    ) if layout == "ddp" else network, network


def take_steps(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()


def train(layout, options):
    model, network = create_network(layout)
    with SpectralController(model, optimizer := SGD(model.parameters(), 0.02), **options) as controller:
        take_steps(model, optimizer, create_loader())
        assert list(controller.certify_weights()) == ["0", "2"]
    return network


def weights_equal_those_of_one_process(layout, output_directory):
    for options in ({"max_norm": CAP}, {"max_norm": CAP, "mode": "rescale"}, EXACT_PENALTY):
        network = train(layout, options)
        torch.testing.assert_close(
            gather_flat_weights(network), gather_flat_weights(train("alone", options)), rtol=0, atol=1e-4
        )
        first, second, third, fourth = all_gather_values(gather_flat_weights(network))
        assert torch.equal(first, second) and torch.equal(third, fourth) and not torch.equal(first, third)
        assert options is EXACT_PENALTY or 0.9 * CAP < compute_max_norm(network.state_dict()) <= CAP


def an_explicit_group_keeps_unwrapped_replicas_identical(layout, output_directory):
    model, network = create_network(layout)
    optimizer = SGD(model.parameters(), 0.02)
    controller = SpectralController(network, optimizer, CAP, process_group=get_mesh().get_group())
    take_steps(model, optimizer, create_loader())
    if layout == "ddp":
        network[0].weight.data += 1e-4 * dist.get_rank()
    controller.certify_weights()
    first, second, third, _ = all_gather_values(gather_flat_weights(network))
    assert torch.equal(first, second) and not torch.equal(first, third)


def the_state_of_one_rank_resumes_exactly(layout, output_directory):
    batches, (model, network) = list(create_loader()), create_network(layout)
    controller = SpectralController(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), CAP, "rescale")
    take_steps(model, optimizer, batches[:4])
    controller.certify_weights()
    stored_weights = copy.deepcopy(network.state_dict())
    state = all_gather_values(controller.state_dict() if dist.get_rank() % 2 == 0 else None)[dist.get_rank() // 2 * 2]
    take_steps(model, optimizer, batches[4:])

    model, resumed = create_network(layout)
    controller = SpectralController(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), CAP, "rescale")
    resumed.load_state_dict(stored_weights)
    controller.load_state_dict(state)
    take_steps(model, optimizer, batches[4:])
    assert torch.equal(gather_flat_weights(resumed), gather_flat_weights(network))


def clip_weights_equals_that_of_one_process(layout, output_directory):
    (model, network), (expected, _) = create_network(layout), create_network("alone")
    assert clip_weights(model, 0.3) == pytest.approx(clip_weights(expected, 0.3))
    torch.testing.assert_close(gather_flat_weights(network), gather_flat_weights(expected))


CHECKS = {
    f"{layout}-{check.__name__}": functools.partial(check, layout)
    for layout in ("ddp", "fsdp2")
    for check in (
        weights_equal_those_of_one_process,
        an_explicit_group_keeps_unwrapped_replicas_identical,
        the_state_of_one_rank_resumes_exactly,
        clip_weights_equals_that_of_one_process,
    )
}


def test_on_four_processes(tmp_path):
    failures = run_distributed_checks(CHECKS, 4, tmp_path)
    assert not any(failures.values()), "\n".join(f"{name}: {text}" for name, text in failures.items() if text)

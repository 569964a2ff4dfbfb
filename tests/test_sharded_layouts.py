"""Strided shards and transposed parts on two processes, against the same fit on one."""

import functools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, SingleDeviceStrategy
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, TrueNormAuditCallback, register_layer
from lightning_spectral.operators import Dense, Weight
from tests.processes import all_gather_values, run_distributed_checks
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer

CAP = 0.4
PLACEMENTS = {
    "strided rows": _StridedShard(0, split_factor=2),
    "strided columns": _StridedShard(-1, split_factor=3),
    "rows": Shard(0),
    "columns": Shard(1),
    "replicated": None,
}


class Packed(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts, self.weight = parts, nn.Parameter(torch.empty(12, 18).uniform_(-0.2, 0.2))


register_layer(Packed, lambda layer: [Weight("weight", Dense(), layer.parts, transposed=True)])


def get_local_indices(placement, rank, size):
    """Rank r holds the r-th half of each of ``split_factor`` blocks."""
    return torch.arange(size).view(getattr(placement, "split_factor", 1), 2, -1)[:, rank].flatten()


class Quadratic(Regression):
    """The loss is a sum over the weight's entries, so each rank computes that of its shard."""

    def __init__(self, parts, placement):
        torch.manual_seed(0)
        super().__init__(Packed(parts), 0.05, torch.optim.SGD)
        self.placement, self.target = placement, torch.randn(12, 18)

    def configure_model(self):
        if self.placement is not None:
            distribute = functools.partial(distribute_tensor, device_mesh=self.device_mesh["tensor_parallel"])
            self.net.weight = nn.Parameter(distribute(self.net.weight.detach(), placements=[self.placement]))
            self.target = distribute(self.target, placements=[self.placement]).to_local()

    def training_step(self, batch):
        weight = self.net.weight
        return ((weight.to_local() if isinstance(weight, DTensor) else weight) - self.target).square().sum()

    def assemble_weight(self):
        if self.placement is None:
            return self.net.weight.detach()
        weight, axis = torch.full((12, 18), torch.nan), self.placement.dim
        for rank, shard in enumerate(all_gather_values(self.net.weight.detach().to_local())):
            weight.index_copy_(axis, get_local_indices(self.placement, rank, weight.shape[axis]), shard)
        return weight


def check_fit_matches_one_process(parts, placement, directory):
    for create_callback in (
        functools.partial(MomentSharpCallback, CAP),
        functools.partial(MomentSharpCallback, CAP, "rescale"),
        functools.partial(MomentSharpCallback, CAP, "penalty", alpha=0.1),
        functools.partial(KyFanCertificateCallback, (1, 2), 0.1),
    ):
        expected, actual = Quadratic(parts, None), Quadratic(parts, placement)
        callback, auditor = create_callback(), TrueNormAuditCallback()
        create_trainer(create_callback(), strategy=SingleDeviceStrategy()).fit(expected, create_loader(batches=4))
        strategy = DDPStrategy() if placement is None else ModelParallelStrategy(1, 2)
        settings = {"strategy": strategy, "devices": dist.get_world_size(), "use_distributed_sampler": False}
        create_trainer(callback, auditor, **settings).fit(actual, create_loader(batches=4))
        weight = actual.assemble_weight()
        torch.testing.assert_close(weight, expected.assemble_weight(), rtol=1e-4, atol=1e-5)
        norms = list(map(compute_matrix_norm, weight.chunk(len(parts), 1)))
        assert [row.norm for row in auditor.report] == pytest.approx(norms)
        assert callback.uses_penalty or 0.5 * CAP < max(norms) <= CAP


CHECKS = {
    f"{name}, {len(parts)} parts": functools.partial(check_fit_matches_one_process, parts, placement)
    for name, placement in PLACEMENTS.items()
    for parts in (("",), ("q", "k", "v"))
    if len(parts) > 1 or "strided" in name
}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_distributed_checks(CHECKS, 2, tmp_path_factory.mktemp("sharded"))


@pytest.mark.parametrize("name", CHECKS)
def test_sharded_fit_matches_one_process(name, failures):
    assert not failures[name], failures[name]

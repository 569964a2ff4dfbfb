"""The audit on two gloo processes, against the same fit on one."""

import functools
from unittest import mock

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_spectral import TrueNormAuditCallback, audit
from lightning_spectral.analysis import training_audit as audit_module
from tests.processes import all_gather_values, run_distributed_checks
from tests.training import Regression, create_loader, create_trainer

STRATEGIES = {
    "ddp": DDPStrategy,
    "fsdp2": lambda: ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
    "tensor": lambda: ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2),
}


class ParallelRegression(Regression):
    def __init__(self, layout=None):
        torch.manual_seed(0)
        layers = [nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 9), nn.Linear(9, 9), nn.Linear(9, 6)]
        super().__init__(nn.Sequential(*layers), optimizer=torch.optim.SGD)
        self.layout = layout

    def configure_model(self):
        if self.layout == "fsdp2":
            for module in (self.net[0], self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])
        if self.layout == "tensor":
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


def fit_and_get_metrics(model, **settings):
    """Every rank gets the same batches, so the gradient is that of one process."""
    trainer = create_trainer(
        TrueNormAuditCallback(2), accumulate_grad_batches=2, use_distributed_sampler=False, **settings
    )
    trainer.fit(model, create_loader(batches=6))
    return {tag: float(value) for tag, value in trainer.callback_metrics.items()}


def check_audit_matches_single_process(layout, expected, directory):
    model = ParallelRegression(layout)
    with mock.patch.object(audit_module, "measure_bucket", wraps=audit_module.measure_bucket) as measure:
        logged = fit_and_get_metrics(model, devices=2, strategy=STRATEGIES[layout]())
    first, second = all_gather_values({name for call in measure.call_args_list for name in call.args[0].names})
    assert all_gather_values(logged) == [logged, logged]
    assert logged == pytest.approx(expected, rel=1e-4)
    assert first and second and first.isdisjoint(second)
    if layout != "ddp":
        with pytest.raises(ValueError, match="sharded"):
            audit(model)


def test_audit_is_partitioned_across_ranks_and_gathered_on_each(tmp_path):
    expected = fit_and_get_metrics(ParallelRegression())
    assert {"audit/optimizer/gradient_norm_variance", "audit/net.2/ky_fan_8"} <= expected.keys()
    checks = {layout: functools.partial(check_audit_matches_single_process, layout, expected) for layout in STRATEGIES}
    assert run_distributed_checks(checks, 2, tmp_path) == dict.fromkeys(STRATEGIES, "")

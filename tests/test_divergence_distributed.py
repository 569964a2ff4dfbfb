"""Divergence reports and audits after spikes on two gloo processes."""

import functools
import math

import pytest
import torch

from lightning_spectral import TrueNormAuditCallback
from lightning_spectral.layers.shards import get_local_tensor
from tests.processes import all_gather_values, run_distributed_checks
from tests.test_audit_distributed import STRATEGIES, ParallelRegression
from tests.training import BatchEndRecorder, create_loader, create_trainer


class FaultyRegression(ParallelRegression):
    """From step 16, ``net.2`` grows by ``factor`` at each step. Before that, rank 1 alone has one outlying loss."""

    def __init__(self, layout, factor, failure_step=None):
        super().__init__(layout)
        self.factor, self.failure_step, self.lr = factor, failure_step, 1e-6

    def configure_optimizers(self):
        self.weights = [self.net[2].weight]
        return super().configure_optimizers()

    def on_train_batch_start(self, *_):
        if self.global_step >= 16 and (self.layout == "ddp" or self.global_rank == 1):
            get_local_tensor(self.weights[0]).mul_(self.factor)
        if self.global_step == self.failure_step:
            raise ArithmeticError

    def training_step(self, batch):
        return super().training_step(batch) * (100 if (self.global_step, self.global_rank) == (11, 1) else 1)


def create_distributed_trainer(layout, *callbacks):
    return create_trainer(*callbacks, devices=2, strategy=STRATEGIES[layout](), log_every_n_steps=4)


def check_ranks_agree(layout, factor, directory):
    callback = TrueNormAuditCallback()
    recorder = BatchEndRecorder(lambda _: callback.report)
    trainer = create_distributed_trainer(layout, callback, recorder)
    trainer.fit(FaultyRegression(layout, factor), create_loader(batches=52))
    audit_steps = [step for step in range(2, 27) if recorder.values[step - 1] is not recorder.values[step - 2]]
    result = (audit_steps, str(callback.divergence))
    assert all_gather_values(result) == [result, result]
    assert len(audit_steps) == 2 and audit_steps[0] == 12
    assert callback.divergence.layers[0].name == "net.2"


def check_exception_report_sends_nothing(layout, directory):
    callback = TrueNormAuditCallback()
    trainer = create_distributed_trainer(layout, callback)
    with pytest.raises(ArithmeticError), pytest.MonkeyPatch.context() as patch:
        on_exception = callback.on_exception

        def call_without_collectives(*arguments):
            patch.setattr(torch.distributed, "all_reduce", lambda *_: pytest.fail("`on_exception` sent a tensor"))
            on_exception(*arguments)

        callback.on_exception = call_without_collectives
        trainer.fit(FaultyRegression(layout, 10.0, failure_step=18), create_loader(batches=52))
    if layout == "ddp" or trainer.global_rank == 1:
        assert callback.divergence.layers[0].name == "net.2"
    else:
        assert callback.divergence is None


def test_ranks_take_same_decisions(tmp_path):
    checks = {}
    for layout in ("ddp", "fsdp2"):
        checks |= {f"{layout} {x}": functools.partial(check_ranks_agree, layout, x) for x in (3.0, math.nan)}
        checks[f"{layout} exception"] = functools.partial(check_exception_report_sends_nothing, layout)
    assert run_distributed_checks(checks, 2, tmp_path) == dict.fromkeys(checks, "")

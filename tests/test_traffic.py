"""The collectives and bytes that the callbacks and the controller add to each step, on two processes."""

import functools
from collections import Counter

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from benchmarks.traffic import Network, count_traffic, record_steps, subtract_steps
from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, SpectralController, TrueNormAuditCallback
from tests.processes import run_distributed_checks
from tests.test_distributed import assert_replicas_agree, compute_max_norm
from tests.test_optimizers import step_without_hooks

CAP, WIDTH, STEP_COUNT = 1.0, 32, 8
GRADIENT_BYTES = sum(parameter.nbytes for parameter in Network(WIDTH).parameters())
CALLBACKS = {
    "polynomial": functools.partial(MomentSharpCallback, CAP, algorithm="polynomial"),
    "subspace": functools.partial(MomentSharpCallback, CAP, algorithm="subspace"),
    "rescale": functools.partial(MomentSharpCallback, CAP, "rescale"),
    "penalty": functools.partial(MomentSharpCallback, CAP, "penalty"),
    "Ky Fan": KyFanCertificateCallback,
    "audit": TrueNormAuditCallback,
}


class UnusedLayer(Network):
    has_unused_layer = True

    def __init__(self, width):
        super().__init__(width)
        self.unused = nn.Linear(3, 3)


class ManualAccumulation(UnusedLayer):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Replaying(UnusedLayer):
    automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        step_without_hooks(optimizer := self.optimizers(use_pl_optimizer=False))
        optimizer.zero_grad()


def record_fit(layout, module, callbacks, **settings):
    return record_steps(
        module(WIDTH), DataLoader(torch.randn(STEP_COUNT, 4, WIDTH), None), layout, callbacks, **settings
    )


record_baseline = functools.cache(functools.partial(record_fit, callbacks=()))


def measure_steps(layout, callback, module=Network, **settings):
    return subtract_steps(
        record_fit(layout, module, [callback], **settings), record_baseline(layout, module, **settings)
    )


def check_ddp_step_sends_nothing(directory):
    for name, create_callback in CALLBACKS.items():
        steps = measure_steps("DDP", create_callback())
        assert not any(steps[1:]), (name, steps)


def check_ddp_step_sends_nothing_beside_layer_without_gradient(directory):
    cases = [(UnusedLayer, {"accumulate_grad_batches": 2}), (ManualAccumulation, {}), (Replaying, {})]
    for module, settings in cases:
        steps = measure_steps("DDP", CALLBACKS["polynomial"](), module, **settings)
        assert not any(steps[3:]), (module, steps)


def check_ddp_proof_at_every_step_sends_under_a_tenth_of_gradient(directory):
    steps = measure_steps("DDP", CALLBACKS["polynomial"](certify_every=1))
    assert 0 < sum(step["bytes"] for step in steps) / STEP_COUNT < 0.1 * GRADIENT_BYTES
    assert not any(step["broadcast_"] for step in steps)


def check_logged_and_sharded_steps_pickle_nothing(directory):
    for layout in ("DDP", "FSDP2"):
        for name, create_callback in CALLBACKS.items():
            steps = measure_steps(layout, create_callback(), log_every_n_steps=3)
            assert not any(step["pickles"] for step in steps[1:]), (layout, name, steps)


def check_fsdp2_polynomial_step_sends_gram_matrices(directory):
    # The square, tall and wide matrices are a bucket each, which reduces its norms and its Gram matrices.
    gram_entries, traded_entries = 6 * (WIDTH**2 + 1), 2 * WIDTH * 4 * WIDTH // 4
    expected = Counter(allreduce_=6, send=2, bytes=4 * (gram_entries + traded_entries))
    assert measure_steps("FSDP2", CALLBACKS["polynomial"]())[1:] == [expected] * (STEP_COUNT - 1)


def check_controller_step_gathers_nothing(directory):
    for wrap, expected in ((DistributedDataParallel, set()), (fully_shard, {"allreduce_", "bytes"})):
        model = wrap(Network(WIDTH).net[:5])
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        controller = SpectralController(model, optimizer, CAP, algorithm="polynomial")
        for index in range(4):
            optimizer.zero_grad()
            model(torch.randn(4, WIDTH)).square().mean().log().neg().backward()
            with count_traffic() as counts:
                optimizer.step()
            assert index == 0 or set(counts) == expected, counts
            assert 0.97 * CAP < compute_max_norm(model.state_dict()) <= 1.005 * CAP
        controller.certify_weights()
        assert_replicas_agree(model)


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return run_distributed_checks(CHECKS, 2, tmp_path_factory.mktemp("traffic"))


@pytest.mark.parametrize("name", CHECKS)
def test_traffic(name, failures):
    assert not failures[name], failures[name]

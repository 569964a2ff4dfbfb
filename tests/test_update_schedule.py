"""Which batches read a checksum to find an update that ran no optimizer hook."""

from unittest import mock

import torch

from lightning_spectral import MomentSharpCallback
from lightning_spectral.distributed.communicator import Communicator
from tests.test_optimizers import step_without_hooks
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

CAP = 0.5


class Scripted(Regression):
    """Each character of ``script`` is a batch: ``h`` steps with hooks, ``r`` steps without, and ``-`` takes no step."""

    automatic_optimization = False

    def __init__(self, script):
        super().__init__(lr=0.1, optimizer=torch.optim.SGD)
        self.script = script

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        super().training_step(batch).backward()
        {"h": optimizer.step, "r": lambda: step_without_hooks(optimizer), "-": list}[self.script[batch_idx]]()
        optimizer.zero_grad()


def fit_script(script, certify_every=100):
    """Returns a character for each batch, which is ``x`` if it read checksums, and the weight after each batch."""
    read_flags, batch_indices, model = Communicator.all_reduce_any, set(), Scripted(script)

    def record_read(communicator, flags):
        batch_indices.add(len(weights.values))
        return read_flags(communicator, flags)

    weights = BatchEndRecorder(lambda module: module.net[0].weight.detach().clone())
    with mock.patch.object(Communicator, "all_reduce_any", record_read):
        trainer = create_trainer(MomentSharpCallback(CAP, certify_every=certify_every), weights)
        trainer.fit(model, create_loader(batches=len(script)))
    assert 0.97 * CAP < max(map(compute_matrix_norm, weights.values)) <= 1.02 * CAP
    return "".join("x" if index in batch_indices else "." for index in range(len(script))), weights.values


def test_replayed_steps_are_read_until_they_repeat():
    assert fit_script("hhrrrrrr")[0] == "..xx...."


def test_batches_between_hooks_are_read_once_and_change_no_weight():
    reads, weights = fit_script("h--h--h--")
    assert reads == ".xx......"
    assert torch.equal(weights[6], weights[8])


def test_replay_is_detected_after_accumulation_with_hooks():
    reads, weights = fit_script("-h-h-r-r")
    assert reads == "x....xxx"
    assert torch.equal(weights[5], weights[6])


def test_end_of_replayed_steps_is_detected_when_proof_is_due():
    reads, weights = fit_script("rrrr----", certify_every=6)
    assert reads == "xx...xxx"
    assert torch.equal(weights[4], weights[7])

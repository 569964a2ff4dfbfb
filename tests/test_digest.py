"""A cached measurement is reused only for the weights that it was computed from."""

import hashlib

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_spectral import KroneckerLinear, TrueNormAuditCallback
from lightning_spectral.layers.bucket import create_buckets
from lightning_spectral.layers.digest import compute_digests
from lightning_spectral.layers.selection import select_layers
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

# Each pair has equal row sums of its int32 bit patterns, modulo 2**32.
COLLISIONS = {
    "sign flips": (torch.tensor([[1.0, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]), torch.ones(4, 4)),
    "permuted rows": (torch.eye(4), torch.eye(4)[:1].repeat(4, 1)),
}


@pytest.mark.parametrize("name", COLLISIONS)
def test_audit_callback_measures_changed_weights_again(name):
    before, after = COLLISIONS[name]
    model, auditor = Regression(nn.Linear(4, 4), lr=0.0), TrueNormAuditCallback(every_n_steps=1)
    model.net.weight.data.copy_(before)

    class ReplaceWeight(pl.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            if batch_idx == 1:
                pl_module.net.weight.data.copy_(after)

    bounds = BatchEndRecorder(lambda module: module.trainer.callback_metrics["audit/net/bound"].item())
    create_trainer(ReplaceWeight(), auditor, bounds).fit(model, create_loader((4,), (4,), batches=2))
    assert bounds.values == pytest.approx([compute_matrix_norm(before), compute_matrix_norm(after)])


def test_digest_format_is_that_of_stored_checkpoints():
    layer = nn.Linear(3, 2)
    (bucket,) = create_buckets(select_layers(layer).layers)
    expected = hashlib.sha256(b"Dense() ((2, 3),) torch.float32" + layer.weight.detach().numpy().tobytes())
    assert compute_digests(bucket, bucket.stack()) == [expected.hexdigest()]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Linear(3, 2), "Dense() ((2, 3),) torch.float32"),
        (nn.Conv1d(4, 2, 3, 2, groups=2), "Convolution(stride=(2,), groups=2, copies=1) ((2, 2, 3),) torch.float32"),
        (KroneckerLinear(4, 4, 1), "KroneckerSum(frozen=None) ((1, 2, 2), (1, 2, 2)) torch.float32"),
    ],
)
def test_signature_format_is_that_of_stored_checkpoints(layer, expected):
    (bucket,) = create_buckets(select_layers(layer).layers)
    assert bucket.signature == expected

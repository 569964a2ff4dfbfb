"""A small model, a silent Trainer, and reference norms computed from a layer's ``forward``."""

import copy

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regression(pl.LightningModule):
    """Fits large targets, so that the cap is active in every layer of ``net``."""

    def __init__(self, net=None, lr=1e-2, optimizer=torch.optim.Adam):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 6)) if net is None else net
        self.lr, self.optimizer = lr, optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        x, y = batch
        return (self(x) - y).abs().square().mean()

    def validation_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return self.optimizer(self.parameters(), lr=self.lr)


def create_loader(inputs=(12,), outputs=(6,), batches=8, batch_size=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randn(batches * batch_size, *shape, generator=generator, dtype=dtype) for shape in (inputs, outputs))
    return DataLoader(TensorDataset(x, 5 * y), batch_size)


def create_trainer(*callbacks, **settings):
    quiet_settings = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(
        callbacks=list(callbacks), **{"accelerator": "cpu", "max_epochs": 1, **quiet_settings, **settings}
    )


def compute_matrix_norm(weight):
    return torch.linalg.matrix_norm(weight.detach().to(torch.promote_types(weight.dtype, torch.float64)), 2).item()


def compute_jacobian_norm(layer, shape):
    """The norm of the matrix that ``layer`` applies to an input of ``shape``, in double precision."""
    dtype = torch.promote_types(next(layer.parameters()).dtype, torch.float64)
    upcast_layer = copy.deepcopy(layer).eval()._apply(lambda tensor: tensor.to(dtype))
    basis = torch.eye(torch.Size(shape).numel(), dtype=dtype).reshape(-1, *shape)
    with torch.no_grad():
        return compute_matrix_norm((upcast_layer(basis) - upcast_layer(0 * basis[:1])).flatten(1))


class BatchEndRecorder(pl.Callback):
    """Records ``compute_value(module)`` after each batch, once the preceding callbacks have run."""

    def __init__(self, compute_value):
        self.compute_value, self.values = compute_value, []

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.values.append(self.compute_value(pl_module))

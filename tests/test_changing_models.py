"""Models whose structure changes during a fit, or whose weights are updated outside a standard optimizer step."""

import pytest
import torch
from torch import nn

from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, MomentSharpCallback, audit
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer


def compute_max_layer_norm(module):
    return max(compute_matrix_norm(layer.weight) for layer in module.modules() if isinstance(layer, nn.Linear))


class Growing(Regression):
    def forward(self, x):
        return self.extra(self.net(x)) if hasattr(self, "extra") else self.net(x)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.extra = nn.Linear(6, 6)
            self.trainer.optimizers[0].add_param_group({"params": self.extra.parameters()})


def test_layer_added_during_fit_is_capped_from_first_batch():
    monitor = BatchEndRecorder(compute_max_layer_norm)
    create_trainer(MomentSharpCallback(0.5), monitor, max_epochs=2).fit(Growing(), create_loader())
    assert max(monitor.values) <= 0.51


def test_layer_added_during_fit_is_penalised():
    def fit(*callbacks):
        torch.manual_seed(0)
        create_trainer(*callbacks, max_epochs=2).fit(model := Growing(), create_loader())
        return compute_matrix_norm(model.extra.weight)

    assert fit(KyFanCertificateCallback(alpha=1.0)) < 0.9 * fit()


class Alternating(Regression):
    def on_train_epoch_start(self):
        self.frozen_factor, trained_factor = (
            (self.net.A, self.net.B) if self.current_epoch % 2 else (self.net.B, self.net.A)
        )
        self.frozen_factor.requires_grad_(False)
        trained_factor.requires_grad_(True)
        self.frozen_value = self.frozen_factor.detach().clone()


def test_frozen_kronecker_factor_is_unchanged():
    model = Alternating(KroneckerLinear(12, 6))
    monitor = BatchEndRecorder(
        lambda m: (torch.equal(m.frozen_factor, m.frozen_value), compute_matrix_norm(m.net.to_dense()))
    )
    create_trainer(MomentSharpCallback(0.5), monitor, max_epochs=3).fit(model, create_loader())
    assert all(is_unchanged and norm <= 0.51 for is_unchanged, norm in monitor.values)


def test_kronecker_factor_outside_optimizer_is_unchanged():
    net = KroneckerLinear(12, 6)
    before = net.A.detach().clone()
    model = Regression(net, optimizer=lambda _, lr: torch.optim.Adam([net.B], lr))
    create_trainer(MomentSharpCallback(0.5)).fit(model, create_loader())
    assert torch.equal(net.A, before)
    assert compute_matrix_norm(net.to_dense()) <= 0.5


class ClearingSGD(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.defaults["lr"] * parameter.grad
            parameter.grad = None


class ManualUpdate(Regression):
    automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        for parameter in self.parameters():
            parameter.data -= self.lr * parameter.grad

    def configure_optimizers(self):
        return None


@pytest.mark.parametrize("model", [Regression, ManualUpdate])
def test_updates_without_gradient_or_optimizer_are_capped(model):
    monitor = BatchEndRecorder(compute_max_layer_norm)
    create_trainer(MomentSharpCallback(0.5, certify_every=1), monitor).fit(
        model(lr=0.3, optimizer=ClearingSGD), create_loader()
    )
    assert 0.48 < max(monitor.values) <= 0.5


class GainLinear(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return super().forward(x) * self.gain


def test_output_gain_changed_during_fit_raises():
    gain_setter = BatchEndRecorder(lambda module: setattr(module.net, "gain", 3.0))
    with pytest.raises(ValueError, match="'net' cannot be controlled"), pytest.warns(match="not proven"):
        create_trainer(MomentSharpCallback(0.5), gain_setter).fit(Regression(GainLinear(12, 6)), create_loader())


def test_matrix_with_bias_in_name_is_listed_as_left_out():
    model = nn.Sequential(nn.Linear(4, 4))
    model.position_bias_table = nn.Parameter(torch.zeros(9, 2))
    assert list(audit(model).left_out) == ["position_bias_table"]


@pytest.mark.parametrize("moments", ["exact", "hutchinson"])
@pytest.mark.parametrize("mode", ["rescale", "penalty"])
def test_initial_compensates_for_moment_bound_looseness(mode, moments):
    net = nn.Linear(96, 80)
    before, callback = compute_matrix_norm(net.weight), MomentSharpCallback("initial", mode, moments=moments, alpha=1.0)
    create_trainer(callback).fit(Regression(net, 1e-2, torch.optim.SGD), create_loader((96,), (80,), 30))
    assert 0.97 * before < compute_matrix_norm(net.weight) < 1.1 * before


def test_penalty_is_effective_when_layer_is_frozen_on_alternate_steps():
    class Alternating(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[2].requires_grad_(batch_idx % 2 == 0)

    net = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    callback = MomentSharpCallback(1.5, "penalty", alpha=1.0)
    create_trainer(callback, max_epochs=50).fit(Alternating(net), create_loader((32,), (32,), 8, 32))
    assert max(compute_matrix_norm(layer.weight) for layer in net[::2]) < 2

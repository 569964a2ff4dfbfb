"""``project_gradients`` in a Trainer, against a plain loop that projects by singular value decompositions."""

import copy
import functools

import pytest
import torch
from torch import nn

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, SpectralController, TrueNormAuditCallback
from lightning_spectral.control.polynomial_clip import correction
from tests.gradient_reference import project_gradients_
from tests.test_graph_replay import capture_user_step, device  # noqa: F401
from tests.test_penalty_strength import SGD, Adversarial, compute_ky_fan_penalty, create_scaler_settings
from tests.test_resume import assert_equal, assert_resumes_exactly, create_mixed_model
from tests.training import Regression, create_loader, create_trainer

CAP = 0.6
create_callback = functools.partial(MomentSharpCallback, CAP, project_gradients=True)


class Float32Regression(Regression):
    def training_step(self, batch):
        with torch.autocast("cpu", enabled=False):
            return super().training_step(batch)


class ManualRegression(Regression):
    """Its optimizer is Lightning's wrapper if ``is_wrapped``."""

    def __init__(self, is_wrapped):
        super().__init__(lr=0.05, optimizer=SGD)
        self.automatic_optimization, self.is_wrapped = False, is_wrapped

    def training_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=self.is_wrapped)
        optimizer.zero_grad()
        for half in zip(*(tensor.chunk(2) for tensor in batch), strict=True):
            self.manual_backward(super().training_step(half) / 2)
        optimizer.step()


def train_reference(model, algorithm, is_projected, accumulation=1, max_gradient_norm=None, penalty_weight=0.0):
    model = copy.deepcopy(model)
    optimizer = model.configure_optimizers()
    with SpectralController(model, optimizer, CAP, algorithm=algorithm, project_gradients=False) as controller:
        for index, batch in enumerate(create_loader(), 1):
            loss = (model(batch[0]) - batch[1]).square().mean()
            loss = loss + penalty_weight * sum(compute_ky_fan_penalty(layer.weight) for layer in model.net[::2])
            (loss / accumulation).backward()
            if index % accumulation:
                continue
            if max_gradient_norm:
                nn.utils.clip_grad_norm_(model.parameters(), max_gradient_norm)
            if is_projected:
                project_gradients_(model, CAP, algorithm)
            optimizer.step()
            optimizer.zero_grad()
        controller.certify_weights()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_matches_reference(model, callbacks, settings, algorithm="polynomial", **reference_settings):
    """The error is small against the whole effect of the projection."""
    expected, unprojected = (train_reference(model, algorithm, x, **reference_settings) for x in (True, False))
    create_trainer(*callbacks, **settings).fit(model, create_loader())
    effect = (expected - unprojected).norm()
    assert effect > 2e-3
    assert (nn.utils.parameters_to_vector(model.parameters()) - expected).norm() < 0.02 * effect


SETTINGS = {
    "plain": (dict, {}),
    "accumulation": (lambda: {"accumulate_grad_batches": 2}, {"accumulation": 2}),
    "clipping": (lambda: {"gradient_clip_val": 1.0}, {"max_gradient_norm": 1.0}),
    "loss scaling": (lambda: create_scaler_settings(growth_interval=2), {}),
}


@pytest.mark.parametrize("algorithm", ["polynomial", "subspace"])
@pytest.mark.parametrize("name", SETTINGS)
def test_trainer_matches_reference(name, algorithm):
    create_settings, reference_settings = SETTINGS[name]
    model, callback = Float32Regression(lr=0.05, optimizer=SGD), create_callback(algorithm=algorithm)
    assert_matches_reference(model, [callback], create_settings(), algorithm, **reference_settings)


def test_fused_optimizer_with_loss_scaling_matches_reference():
    model = Float32Regression(optimizer=functools.partial(torch.optim.AdamW, fused=True))
    assert_matches_reference(model, [create_callback(algorithm="polynomial")], create_scaler_settings())


@pytest.mark.parametrize("is_fused", [False, True])
def test_overflow_skips_the_step(is_fused):
    model = Regression(optimizer=functools.partial(torch.optim.AdamW, fused=is_fused))
    trainer = create_trainer(create_callback(), **create_scaler_settings(init_scale=2.0**60))
    trainer.fit(model, create_loader())
    assert trainer.scaler.get_scale() == 2.0**52
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_wrapped", [None, True, False], ids=["automatic", "manual", "raw optimizer"])
def test_penalty_is_projected_in_any_order_of_callbacks(is_wrapped, order):
    model = Regression(lr=0.05, optimizer=SGD) if is_wrapped is None else ManualRegression(is_wrapped)
    callbacks = [create_callback(algorithm="polynomial"), KyFanCertificateCallback((1, 3), alpha=0.05)]
    assert_matches_reference(model, callbacks[::order], {}, penalty_weight=0.1)


def test_each_optimizer_projects_its_own_layers():
    class Reference(Adversarial):
        def on_before_optimizer_step(self, optimizer):
            is_critic = optimizer is self.trainer.optimizers[1]
            project_gradients_(self.critic if is_critic else self.net, CAP, "polynomial")

    def fit(model_type, option):
        torch.manual_seed(0)
        model, callback = model_type(False), create_callback(algorithm="polynomial", project_gradients=option)
        create_trainer(callback).fit(model, create_loader())
        return nn.utils.parameters_to_vector(model.parameters())

    expected = fit(Reference, False)
    assert (fit(Adversarial, True) - expected).norm() < 0.02 * (fit(Adversarial, False) - expected).norm()


def test_audit_reads_the_unprojected_gradient_in_any_order_of_callbacks():
    def read_norm(callbacks):
        torch.manual_seed(0)
        trainer = create_trainer(*callbacks, log_every_n_steps=1)
        trainer.fit(Regression(), create_loader(batches=1))
        return trainer.callback_metrics["audit/optimizer/gradient_norm"]

    expected = read_norm([create_callback(project_gradients=False), TrueNormAuditCallback()])
    assert all(read_norm([create_callback(), TrueNormAuditCallback()][::order]) == expected for order in (1, -1))


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("algorithm", ["polynomial", "subspace"])
def test_resume_is_exact(algorithm, tmp_path):
    assert_resumes_exactly(tmp_path, lambda: [create_callback(algorithm=algorithm, certify_every=3)])


@pytest.mark.filterwarnings("error:.*without a CUDA graph")
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_replay_equals_eager(precision, device):  # noqa: F811
    device.assert_replay_equals_eager(create_callback, precision=precision)
    assert (device.capture_count, device.replay_count) == (2, 22)


def test_replay_equals_eager_with_shortcuts(device, monkeypatch):  # noqa: F811
    def create_model():
        convolution = nn.Unflatten(1, (32, 4)), nn.Conv1d(32, 32, 3), nn.Flatten()
        return Regression(nn.Sequential(nn.Linear(12, 128), nn.Linear(128, 128), *convolution, nn.Linear(64, 6)), 3e-4)

    monkeypatch.setattr(correction, "MIN_SHORTCUT_FLOPS", 1)
    caps = {"*": 1.1, "net.0": None}
    device.assert_replay_equals_eager(
        functools.partial(MomentSharpCallback, caps, project_gradients=True), create_model, batches=22
    )
    assert device.capture_count >= 4


def test_projection_works_inside_a_users_graph(device, monkeypatch):  # noqa: F811
    def train(is_captured):
        torch.manual_seed(0)
        model = create_mixed_model().to(device.name)
        optimizer, parameters = torch.optim.SGD(model.parameters(), 0.05), list(model.parameters())
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)

        def take_step():
            torch._foreach_copy_([x.grad for x in parameters], [-x.detach() for x in parameters])
            optimizer.step()

        with SpectralController(model, optimizer, CAP, cuda_graph=True, project_gradients=True):
            for _ in range(3):
                take_step()
            replay = capture_user_step(take_step, device, monkeypatch) if is_captured else take_step
            for _ in range(3 - is_captured):
                replay()
        return parameters, [parameter.grad for parameter in parameters]

    assert_equal(train(True), train(False))

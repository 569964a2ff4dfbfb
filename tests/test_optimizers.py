"""Optimizers and loops whose steps differ from a plain ``optimizer.step()`` on the model's own parameters."""

import copy
import functools

import lightning
import pytest
import schedulefree
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from timm.optim import Lookahead
from torch import nn

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, TrueNormAuditCallback
from tests.test_audit_callback import GRADIENT_TAG, compute_gradient_norm, fit_and_collect_logs
from tests.test_changing_models import compute_max_layer_norm
from tests.test_checkpoints import load_checkpoint_norms
from tests.test_penalty_strength import (
    SGD,
    Adversarial,
    ManualOptimization,
    assert_same_strength,
    create_scaler_settings,
)
from tests.test_resume import assert_equal, assert_resumes_exactly, create_mixed_model
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

CAP = 0.5
SCHEDULE_FREE = {
    "AdamW": schedulefree.AdamWScheduleFree,
    "RAdam": lambda parameters, lr: schedulefree.RAdamScheduleFree(parameters, 5 * lr),
    "SGD": lambda parameters, lr: schedulefree.SGDScheduleFree(parameters, 30 * lr),
    "reference": schedulefree.AdamWScheduleFreeReference,
}


class ModeSwitching(LambdaCallback):
    """Puts the averaged iterate into the model for validation, checkpoints and the end of the fit."""

    def __init__(self):
        to_eval = dict.fromkeys(("on_validation_start", "on_save_checkpoint", "on_train_end"), self.set_eval)
        super().__init__(on_train_batch_start=lambda trainer, *_: trainer.optimizers[0].train(), **to_eval)

    def set_eval(self, trainer, *_):
        trainer.optimizers[0].eval()


@pytest.mark.parametrize(("name", "mode"), [*((name, "clip") for name in SCHEDULE_FREE), ("AdamW", "rescale")])
def test_schedule_free_convergence_matches_exact_projections(name, mode, tmp_path):
    left, right = (nn.init.orthogonal_(torch.empty(10, 10)) for _ in range(2))
    values = torch.tensor([4.0, 2.0, *torch.linspace(0.4, 0.1, 8)])
    target, x = left * values @ right, torch.randn(400, 32, 10)
    model = Regression(nn.Linear(10, 10, bias=False), optimizer=SCHEDULE_FREE[name])
    reference = copy.deepcopy(model)
    (optimizer := reference.configure_optimizers()).train()
    for batch in zip(x, x @ target.T, strict=True):
        optimizer.zero_grad()
        reference.training_step(batch).backward()
        optimizer.step()
        for iterate in (reference.net.weight.data, optimizer.state[reference.net.weight]["z"]):
            u, s, vh = torch.linalg.svd(iterate)
            iterate.copy_(u * s.clamp(max=1) @ vh)
    optimizer.eval()
    callbacks = MomentSharpCallback(1.0, mode), ModeSwitching(), ModelCheckpoint(tmp_path, every_n_train_steps=130)
    create_trainer(*callbacks, enable_checkpointing=True).fit(model, zip(x, x @ target.T, strict=True))
    error, expected_error = ((each.net.weight - target).square().sum() for each in (model, reference))
    assert expected_error < 1.2 * (values - 1).relu().square().sum()
    assert error <= (1.02 if mode == "clip" else 1.1) * expected_error
    assert max(compute_matrix_norm(model.net.weight), *load_checkpoint_norms(tmp_path)) <= 1


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("max_norm", [0.6, "initial"])
def test_schedule_free_resume_is_exact(max_norm, tmp_path):
    def create_model():
        return Regression(create_mixed_model().net, optimizer=schedulefree.AdamWScheduleFree)

    assert_resumes_exactly(
        tmp_path, lambda: [MomentSharpCallback(max_norm, certify_every=3), ModeSwitching()], create_model=create_model
    )


class Offloading(torch.optim.Optimizer):
    """Steps float64 copies of the first layer's parameters, and the other parameters themselves."""

    def __init__(self, parameters, lr):
        self.offloaded = (parameters := list(parameters))[:2]
        copies = [parameter.detach().double() for parameter in self.offloaded]
        super().__init__(copies + parameters[2:], {"lr": lr})


@pytest.mark.parametrize("callback", [lambda: MomentSharpCallback(CAP), KyFanCertificateCallback])
def test_optimizer_stepping_parameter_copies_raises(callback):
    with pytest.raises(ValueError, match=r"Offloading steps copies of the weights of 'net\.0', which"):
        create_trainer(callback()).fit(Regression(optimizer=Offloading), create_loader())


class FlatCopy(torch.optim.SGD):
    """Steps one flat copy of all the parameters."""

    def __init__(self, parameters, lr):
        self.originals = list(parameters)
        super().__init__([nn.utils.parameters_to_vector(self.originals).detach()], lr)

    def step(self, closure):
        closure()
        (flat,) = self.param_groups[0]["params"]
        flat -= self.defaults["lr"] * torch.cat([parameter.grad.flatten() for parameter in self.originals])
        nn.utils.vector_to_parameters(flat.clone(), self.originals)
        for parameter in self.originals:
            parameter.grad = None


def step_without_hooks(optimizer):
    """Emulates the replay of a captured step: the arithmetic runs, but no Python hook does."""
    type(optimizer).step.__wrapped__(optimizer)


class Replaying(Regression):
    """Two warm-up steps run the hooks, as they do before a capture."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        super().training_step(batch).backward()
        optimizer.step() if batch_idx < 2 else step_without_hooks(optimizer)
        optimizer.zero_grad()


class ReplayingAutomatically(Regression):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        optimizer.step() if batch_idx < 2 else step_without_hooks(optimizer.optimizer)


class RandomSearch(Regression):
    automatic_optimization = False

    def training_step(self, batch):
        with torch.no_grad():
            for parameter in self.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
            self(batch[0])


@pytest.mark.parametrize(
    ("module", "optimizer"),
    [(Replaying, SGD), (ReplayingAutomatically, SGD), (RandomSearch, SGD), (Regression, FlatCopy)],
)
def test_update_without_hooks_is_capped_at_every_step(module, optimizer):
    monitor, callback = BatchEndRecorder(compute_max_layer_norm), MomentSharpCallback(CAP, include=["net.0", "net.2"])
    create_trainer(callback, monitor).fit(model := module(lr=0.3, optimizer=optimizer), create_loader())
    assert 0.97 * CAP < max(monitor.values) <= 1.02 * CAP
    assert compute_max_layer_norm(model) <= max(callback.bounds.values()) <= CAP


def test_penalty_warns_on_update_without_hooks():
    with pytest.warns(match="cannot add its penalty to an update that runs no Python hook"):
        create_trainer(KyFanCertificateCallback()).fit(Replaying(optimizer=SGD), create_loader())


def create_lookahead(parameters, lr):
    """Its ``defaults`` have ``fused=True``, but Lightning unscales its gradients."""
    return Lookahead(torch.optim.Adam(parameters, lr, fused=True))


def test_wrapped_fused_optimizer_gradient_norm_is_unscaled_once():
    model = Regression(lr=0.0, optimizer=create_lookahead)
    expected = [
        compute_gradient_norm(model.training_step(batch), model.parameters()) for batch in create_loader(batches=3)
    ]
    points = fit_and_collect_logs(
        model, TrueNormAuditCallback(), data=create_loader(batches=3), **create_scaler_settings()
    )
    assert list(points[GRADIENT_TAG].values()) == pytest.approx(expected, rel=1e-2)


def test_wrapped_fused_optimizer_penalty_is_unscaled_once():
    model = ManualOptimization("plain", lambda parameters, lr: Lookahead(SGD(parameters, lr, fused=True)))
    assert_same_strength(model, create_scaler_settings, tolerance=2e-3)


def test_two_optimizers_log_on_same_step_axis_as_loss():
    class Logging(Adversarial):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.log("loss", 0.0)

    def get_steps(model):
        callbacks = MomentSharpCallback(CAP), KyFanCertificateCallback(), TrueNormAuditCallback()
        return {
            tag: list(points) for tag, points in fit_and_collect_logs(model, *callbacks, log_every_n_steps=2).items()
        }

    steps, expected = get_steps(Logging(toggled=True)), get_steps(Regression())
    assert steps["loss"] == [1, 3, 5, 7]
    for tag in ("moment_sharp/net.0/estimate", "moment_sharp/net.0/bound", "ky_fan/net.0/penalty", "audit/max_bound"):
        assert steps[tag] == expected[tag]
    assert steps["audit/optimizer_1/gradient_norm"] == expected[GRADIENT_TAG] == [2, 4, 6, 8]


class CompiledStep(ManualOptimization):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer


@pytest.mark.parametrize("style", ["plain", "raw"])
@pytest.mark.parametrize("compiled", ["module", "optimizer"])
def test_compiled_manual_optimization_matches_eager(style, compiled):
    def fit(module, wrap):
        torch.manual_seed(0)
        torch.compiler.reset()
        callbacks = MomentSharpCallback(CAP), KyFanCertificateCallback(), TrueNormAuditCallback()
        create_trainer(*callbacks).fit(wrap(model := module(style)), create_loader(batches=3))
        return model.state_dict()

    compile_module = functools.partial(torch.compile, backend="eager")
    actual = fit(ManualOptimization, compile_module) if compiled == "module" else fit(CompiledStep, lambda model: model)
    assert_equal(actual, fit(ManualOptimization, lambda model: model))


@pytest.mark.parametrize(
    "callback", [lambda: MomentSharpCallback(CAP), KyFanCertificateCallback, TrueNormAuditCallback]
)
def test_callback_in_fabric_raises(callback):
    fabric, network = lightning.Fabric(accelerator="cpu", callbacks=[callback()]), nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"does not work in Fabric\(callbacks"):
        fabric.setup(network)
    with pytest.raises(TypeError, match=r"does not work in Fabric\(callbacks"):
        fabric.setup_optimizers(SGD(network.parameters(), 0.1)).step()


@pytest.mark.parametrize("callback", [functools.partial(MomentSharpCallback, CAP), KyFanCertificateCallback])
def test_fit_without_controlled_layers_warns_at_start_and_end(callback):
    model = Regression()
    model.net[0].requires_grad_(False)
    with pytest.warns(match="controls no layer"), pytest.warns(match="controlled no layer in this fit"):
        create_trainer(callback(include="net.0")).fit(model, create_loader())


@pytest.mark.parametrize(
    "callback", [MomentSharpCallback(0.1, "penalty", alpha=50), KyFanCertificateCallback(alpha=1e30)]
)
def test_divergence_error_names_penalty_alpha(callback):
    with pytest.raises((FloatingPointError, ValueError), match=f"lower `alpha` of {type(callback).__name__}, which is"):
        create_trainer(callback, max_epochs=20).fit(Regression(lr=0.1, optimizer=SGD), create_loader())


@pytest.mark.parametrize("argument", ["targets", "weights", "ks"])
def test_string_is_rejected_as_sequence_argument(argument):
    with pytest.raises((TypeError, ValueError), match=f"`{argument}` must be .* not 'initial'"):
        KyFanCertificateCallback(**{argument: "initial"})

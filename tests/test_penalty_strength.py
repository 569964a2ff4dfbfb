"""A callback's penalty produces the same updates as the same penalty added to the loss explicitly."""

import copy
import functools

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback
from lightning_spectral.functional.linalg import devices
from tests.training import Regression, create_loader, create_trainer

SGD = functools.partial(torch.optim.SGD, momentum=0.5)


def compute_ky_fan_penalty(weight):
    sums = torch.linalg.svdvals(weight.double()).cumsum(0)
    return 0.5 * (sums[0] ** 2 + (sums[:3][-1] / len(sums[:3])) ** 2)


def compute_excess_penalty(weight):
    squares = torch.linalg.svdvals(weight if weight.is_complex() else weight.double()).square()
    bound = squares.mean() + (len(squares) - 1) ** 0.5 * squares.std(correction=0)
    return 0.2 * (bound - 0.5**2).relu() ** 2


PENALTIES = {
    compute_ky_fan_penalty: lambda **patterns: KyFanCertificateCallback((1, 3), alpha=0.5, **patterns),
    compute_excess_penalty: lambda **patterns: MomentSharpCallback(0.5, "penalty", 2, "exact", alpha=0.2, **patterns),
}


class ExplicitPenaltyRegression(Regression):
    """Adds ``terms`` to its loss for each of its linear layers."""

    terms = ()

    def __init__(self, net=None, optimizer=SGD):
        super().__init__(net, optimizer=optimizer)

    def compute_penalty(self, submodule):
        weights = [layer.weight for layer in submodule.modules() if isinstance(layer, nn.Linear)]
        with torch.autocast(self.device.type, enabled=False):
            return sum(term(weight) for term in self.terms for weight in weights)

    def compute_task_loss(self, batch):
        return (self(batch[0]).double() - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.compute_task_loss(batch) + self.compute_penalty(self.net)


def create_scaler_settings(**options):
    return {
        "plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **{"init_scale": 64, **options}))]
    }


def assert_same_strength(
    model, settings=dict, terms=(compute_ky_fan_penalty,), tolerance=1e-4, patterns=None, wrap=lambda m: m
):
    """The callbacks' weights match the explicit penalty's, within ``tolerance`` times the penalty's total effect."""

    def fit(explicit_terms, *callbacks):
        model_copy, options = copy.deepcopy(model), settings()
        model_copy.terms = explicit_terms
        create_trainer(*callbacks, *options.pop("callbacks", ()), max_epochs=2, **options).fit(
            wrap(model_copy), create_loader(batches=7)
        )
        return nn.utils.parameters_to_vector(model_copy.parameters()).detach().double()

    expected, unpenalized = fit(terms), fit(())
    actual = fit((), *(PENALTIES[term](**patterns or {}) for term in terms))
    assert (expected - unpenalized).norm() > 1e-3
    assert (actual - expected).norm() <= tolerance * (expected - unpenalized).norm()


SETTINGS = {
    "plain": (dict, 1e-4),
    "accumulation with a short last window": (lambda: {"accumulate_grad_batches": 3}, 1e-4),
    "accumulation that changes": (lambda: {"callbacks": [GradientAccumulationScheduler({0: 4, 1: 2})]}, 1e-4),
    "clipping by norm": (lambda: {"gradient_clip_val": 1.0, "accumulate_grad_batches": 2}, 1e-4),
    "clipping by value": (lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}, 1e-4),
    "64-true": (lambda: {"precision": "64-true"}, 1e-10),
    "bf16-mixed": (lambda: {"precision": "bf16-mixed"}, 3e-3),
    "bf16-true": (lambda: {"precision": "bf16-true"}, 3e-2),
    "a scaler that grows": (lambda: create_scaler_settings(growth_interval=2) | {"accumulate_grad_batches": 2}, 1e-3),
    "a scaler that skips steps": (
        lambda: create_scaler_settings(init_scale=2.0**19) | {"gradient_clip_val": 1.0},
        1e-3,
    ),
}


@pytest.fixture(params=["decompositions", "products"], autouse=True)
def select_ky_fan_route(request, monkeypatch):
    monkeypatch.setattr(devices, "is_launch_bound", lambda device: request.param == "products")


@pytest.mark.parametrize("name", SETTINGS)
def test_penalty_strength_under_trainer_settings(name):
    settings, tolerance = SETTINGS[name]
    assert_same_strength(ExplicitPenaltyRegression(), settings, tuple(PENALTIES), tolerance)


@pytest.mark.parametrize("term", PENALTIES)
def test_strength_of_each_penalty(term):
    assert_same_strength(ExplicitPenaltyRegression(), lambda: {"accumulate_grad_batches": 3}, (term,))


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(torch.float32, create_scaler_settings), (torch.bfloat16, dict), (torch.complex64, dict)],
    ids=["scaled", "bfloat16", "complex"],
)
def test_probe_gradient_matches_exact_moment_gradient(dtype, settings):
    class ZeroGradientRegression(Regression):
        def training_step(self, batch):
            return sum((0 * parameter).real.sum() for parameter in self.parameters())

        def on_before_optimizer_step(self, optimizer):
            self.gradients = [weight.grad.clone() for weight in weights]

    sizes = (5, 9), (9, 5), (9, 5), (16, 8192)
    net = nn.ModuleList([nn.MultiheadAttention(6, 1, dtype=dtype), *(nn.Linear(*size, dtype=dtype) for size in sizes)])
    weights, model = [weight for weight in net.parameters() if weight.ndim == 2], ZeroGradientRegression(net, lr=0)
    callback = MomentSharpCallback(0.5, "penalty", 2, probes=4000, alpha=0.2)
    create_trainer(callback, accumulate_grad_batches=2, **settings()).fit(model, create_loader(batches=2))
    for weight, actual in zip(weights, model.gradients, strict=True):
        leaf = weight.detach().to(torch.promote_types(dtype, torch.float64)).requires_grad_()
        (expected,) = torch.autograd.grad(
            sum(map(compute_excess_penalty, leaf.chunk(3 if len(leaf) == 18 else 1))), leaf
        )
        assert (actual - expected).norm() < 0.35 * expected.norm()
        assert (actual.conj() * expected).real.sum() / expected.norm() ** 2 == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("optimizer", [SGD, torch.optim.AdamW])
def test_fused_optimizer_with_grad_scaler(optimizer):
    model = ExplicitPenaltyRegression(optimizer=functools.partial(optimizer, fused=True))
    assert_same_strength(
        model, lambda: create_scaler_settings(growth_interval=2) | {"accumulate_grad_batches": 2}, tolerance=3e-3
    )


class Skipping(ExplicitPenaltyRegression):
    def training_step(self, batch, batch_idx):
        # In windows of three: the first of one window, the last of another, and the whole of a third.
        return None if batch_idx in (0, 5, 6) else super().training_step(batch, batch_idx)


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("settings", [dict, create_scaler_settings])
@pytest.mark.parametrize("window", [1, 3])
def test_training_step_returning_none(window, settings):
    assert_same_strength(Skipping(), lambda: settings() | {"accumulate_grad_batches": window}, tolerance=1e-3)


def test_optimizer_step_bypassing_lightning_wrapper():
    class RawOptimizerStep(ExplicitPenaltyRegression):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
            optimizer.optimizer.step(optimizer_closure)

    assert_same_strength(RawOptimizerStep())


def test_lbfgs():
    model = ExplicitPenaltyRegression(optimizer=functools.partial(torch.optim.LBFGS, max_iter=3))
    assert_same_strength(model, lambda: {"precision": "64-true"}, tolerance=1e-7)


def test_lbfgs_line_search_raises():
    model = Regression(optimizer=functools.partial(torch.optim.LBFGS, line_search_fn="strong_wolfe"))
    with pytest.raises(ValueError, match="line_search_fn=None"):
        create_trainer(KyFanCertificateCallback()).fit(model, create_loader())


def test_sparse_gradients_raise():
    model = Regression(nn.Sequential(nn.Embedding(4, 6, sparse=True)))
    with pytest.raises(ValueError, match=r"'net.0' cannot be controlled: its gradient is sparse"):
        create_trainer(KyFanCertificateCallback(include="net.0")).fit(model, create_loader())


class Checkpointed(ExplicitPenaltyRegression):
    def forward(self, x):
        return checkpoint(self.net, x.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    model = Checkpointed()
    model.reentrant = reentrant
    assert_same_strength(model)


def test_compile():
    assert_same_strength(ExplicitPenaltyRegression(), wrap=functools.partial(torch.compile, backend="eager"))


class SharedAndUnusedLayers(nn.Module):
    """Applies ``twice`` two times in every forward pass, and ``once`` in the first pass only."""

    def __init__(self):
        super().__init__()
        self.twice, self.once, self.head = nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 6)
        self.is_first_pass = True

    def forward(self, x):
        if self.is_first_pass:
            x, self.is_first_pass = self.once(x), False
        return self.head(self.twice(self.twice(x).tanh()))


def test_shared_and_unused_layers():
    assert_same_strength(ExplicitPenaltyRegression(SharedAndUnusedLayers()), lambda: {"accumulate_grad_batches": 3})


class ManualOptimization(ExplicitPenaltyRegression):
    """Steps one optimizer with the method that ``style`` names."""

    def __init__(self, style, optimizer=SGD):
        super().__init__(SharedAndUnusedLayers(), optimizer)
        self.automatic_optimization, self.style = False, style

    def training_step(self, batch, batch_idx):
        getattr(self, self.style)(batch, batch_idx)

    def backward_twice(self, batch, optimizer, **zeroing):
        optimizer.zero_grad(**zeroing)
        self.manual_backward(self.compute_task_loss(batch) / 2)
        self.manual_backward(loss := self.compute_task_loss(batch) / 2 + self.compute_penalty(self.net))
        return loss

    def plain(self, batch, batch_idx):
        self.backward_twice(batch, self.optimizers())
        self.optimizers().step()

    def raw(self, batch, batch_idx):
        self.backward_twice(batch, optimizer := self.optimizers(use_pl_optimizer=False))
        optimizer.step()

    def bare_backward(self, batch, batch_idx):
        (self.compute_task_loss(batch) + self.compute_penalty(self.net)).backward()
        self.optimizers(use_pl_optimizer=False).step()
        self.zero_grad()

    def closure(self, batch, batch_idx):
        self.optimizers().step(lambda: self.backward_twice(batch, self.optimizers()))

    def raw_closure(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.step(lambda: self.backward_twice(batch, optimizer))

    def clipped(self, batch, batch_idx):
        self.backward_twice(batch, self.optimizers())
        self.clip_gradients(self.optimizers(), 1.0, "norm")
        self.optimizers().step()

    def discarded(self, batch, batch_idx):
        self.backward_twice(batch, self.optimizers())
        self.backward_twice(batch, self.optimizers(), set_to_none=False)
        self.optimizers().step()

    def accumulated(self, batch, batch_idx):
        is_last_batch = batch_idx % 3 == 2
        self.manual_backward(self.compute_task_loss(batch) + is_last_batch * self.compute_penalty(self.net))
        if is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()


@pytest.mark.parametrize("style", ["plain", "raw", "bare_backward", "closure", "discarded", "accumulated"])
def test_manual_optimization(style):
    assert_same_strength(ManualOptimization(style), terms=tuple(PENALTIES))


@pytest.mark.parametrize(
    ("style", "optimizer"),
    [("clipped", SGD), ("closure", torch.optim.LBFGS), ("raw_closure", torch.optim.LBFGS)],
)
def test_manual_clipping_and_closures(style, optimizer):
    model = ManualOptimization(
        style, optimizer if optimizer is SGD else functools.partial(optimizer, max_iter=3, tolerance_change=0)
    )
    del model.net.once
    model.net.is_first_pass = False
    assert_same_strength(model, lambda: {"precision": "64-true"}, tolerance=1e-7)


@pytest.mark.parametrize("fused", [False, True])
def test_manual_optimization_with_grad_scaler(fused):
    model = ManualOptimization("plain", functools.partial(SGD, fused=fused))
    assert_same_strength(model, lambda: create_scaler_settings(growth_interval=3), tolerance=2e-3)


class Adversarial(ExplicitPenaltyRegression):
    def __init__(self, toggled):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 6))
        self.automatic_optimization, self.toggled, self.penalises_net = False, toggled, True

    def run_optimizer_step(self, optimizer, *losses):
        if self.toggled:
            self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        for loss in losses:
            self.manual_backward(loss())
        optimizer.step()
        if self.toggled:
            self.untoggle_optimizer(optimizer)

    def training_step(self, batch, batch_idx):
        (x, real), (net_optimizer, critic_optimizer) = batch, self.optimizers()
        for _ in range(2):
            self.run_optimizer_step(
                critic_optimizer,
                lambda: self.critic(self(x).detach()).mean(),
                lambda: self.compute_penalty(self.critic) - self.critic(real).mean(),
            )
        self.run_optimizer_step(
            net_optimizer, lambda: self.penalises_net * self.compute_penalty(self.net) - self.critic(self(x)).mean()
        )

    def configure_optimizers(self):
        return [SGD(submodule.parameters(), lr=self.lr) for submodule in (self.net, self.critic)]


@pytest.mark.parametrize("toggled", [False, True])
@pytest.mark.parametrize("only_critic", [False, True])
def test_two_optimizers_and_several_backward_calls(toggled, only_critic):
    model = Adversarial(toggled)
    model.penalises_net = not only_critic
    assert_same_strength(model, patterns={"include": "critic"} if only_critic else None)


@pytest.mark.parametrize("shape", [(12, 20), (20, 12)])
def test_loss_scale_does_not_overflow_large_estimated_penalty(shape):
    def compute_gradient(**settings):
        torch.manual_seed(0)
        model, recorded = Regression(nn.Linear(*shape)), []
        model.net.weight.data *= 1e9
        model.training_step = lambda *_: model.net.bias.sum() + 0 * model.net.weight.sum()
        monitor = LambdaCallback(on_before_optimizer_step=lambda *_: recorded.append(model.net.weight.grad.clone()))
        create_trainer(MomentSharpCallback(0.2, "penalty", alpha=0.5), monitor, max_steps=1, **settings).fit(
            model, create_loader()
        )
        return recorded[0]

    plain = compute_gradient()
    assert plain.abs().max() > 1e26
    torch.testing.assert_close(
        compute_gradient(**create_scaler_settings(init_scale=2**16)), plain, rtol=1e-3, atol=1e22
    )

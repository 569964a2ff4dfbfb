"""Degenerate, tiny, huge and non-finite weights, and reduced-precision arithmetic."""

import copy
import math

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, MomentSharpCallback
from tests.training import (
    BatchEndRecorder,
    Regression,
    compute_jacobian_norm,
    compute_matrix_norm,
    create_loader,
    create_trainer,
)


def fill_rank_one(weight):
    weight.copy_(torch.outer(torch.randn(len(weight)), torch.randn(weight[0].numel())).view_as(weight))


FILLS = {
    "zero": nn.init.zeros_,
    "identity": lambda weight: nn.init.eye_(weight.view(len(weight), -1)),
    "orthogonal": nn.init.orthogonal_,
    "rank one": fill_rank_one,
    "1e-20": lambda weight: weight.mul_(1e-20),
    "1e20": lambda weight: weight.mul_(1e20),
}

CALLBACKS = {
    "clip": lambda cap: MomentSharpCallback(cap, clip_pretrained=True),
    "rescale": lambda cap: MomentSharpCallback(cap, "rescale", clip_pretrained=True),
    "exact rescale": lambda cap: MomentSharpCallback(cap, "rescale", moments="exact", clip_pretrained=True),
    "penalty": lambda cap: MomentSharpCallback(cap, "penalty"),
    "exact penalty": lambda cap: MomentSharpCallback(cap, "penalty", 2, "exact"),
    "Ky Fan": lambda cap: KyFanCertificateCallback((1, 2)),
    "majorization": lambda cap: KyFanCertificateCallback((1, 8), certificate="majorization"),
}

SHAPES = {"one": (1,), "small": (3,), "tracked": (40,), "convolution": (2, 12), "kronecker": (6,)}


class ZeroGradientModel(Regression):
    """Its loss has zero gradient, so only the callbacks change its weights."""

    def __init__(self, fill):
        layers = nn.Linear(1, 1), nn.Linear(3, 5), nn.Linear(40, 40), nn.Conv1d(2, 3, 3), KroneckerLinear(6, 6, 2)
        super().__init__(nn.ModuleDict(dict(zip(SHAPES, layers, strict=True))), optimizer=torch.optim.Adam)
        self.gradients = []
        with torch.no_grad():
            for name, layer in self.net.items():
                fill(layer.A if name == "kronecker" else layer.weight)
                layer.bias.zero_()

    def training_step(self, batch):
        return sum((0 * parameter).sum() for parameter in self.parameters())

    def on_before_optimizer_step(self, optimizer):
        self.gradients += [parameter.grad.clone() for parameter in self.parameters()]

    def compute_norms(self):
        return {f"net.{name}": compute_jacobian_norm(layer, SHAPES[name]) for name, layer in self.net.items()}


@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("name", CALLBACKS)
def test_degenerate_weights(name, fill):
    model, callback = ZeroGradientModel(FILLS[fill]), CALLBACKS[name](0.5)
    before = model.compute_norms()
    create_trainer(callback).fit(model, create_loader(batches=3))
    assert all(tensor.isfinite().all() for tensor in [*model.gradients, *model.parameters()])
    if not callback.uses_penalty:
        for layer, norm in model.compute_norms().items():
            assert norm <= callback.bounds[layer] <= 0.5
            # The moment estimate of a flat spectrum is loose, but the norm must not drop toward zero.
            assert norm >= (0.9 if name == "clip" else 0.2) * min(before[layer], 0.5)
    elif fill not in ("zero", "1e-20"):
        assert any(gradient.any() for gradient in model.gradients)


@pytest.mark.parametrize("fill", FILLS)
def test_initial_caps_match_norms(fill):
    model, callback = ZeroGradientModel(FILLS[fill]), MomentSharpCallback("initial")
    before = model.compute_norms()
    create_trainer(callback).fit(model, create_loader(batches=2))
    for layer, norm in model.compute_norms().items():
        assert 0.95 * before[layer] <= norm <= callback.caps[layer]
        assert fill == "zero" or before[layer] <= callback.caps[layer] <= 1.1 * before[layer]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.filterwarnings("ignore:The weights that the failed fit leaves")
def test_non_finite_weight_is_named_and_does_not_propagate(name, step, value):
    class NonFiniteInjector(pl.Callback):
        def on_fit_start(self, trainer, pl_module):
            self.on_train_batch_end(trainer, pl_module)

        def on_train_batch_end(self, trainer, pl_module, *_):
            if trainer.global_step == step:
                pl_module.net["broken"].weight.data[1, 2] = value

    model = ZeroGradientModel(nn.init.orthogonal_)
    model.net["broken"] = nn.Linear(40, 40)
    with pytest.raises(FloatingPointError, match=r"the weight of 'net\.broken' holds NaN or infinity"):
        create_trainer(NonFiniteInjector(), CALLBACKS[name](0.5)).fit(model, create_loader(batches=4))
    assert sum(int((~parameter.isfinite()).sum()) for parameter in model.parameters()) == 1


@pytest.mark.parametrize("layer", ["convolution", "kronecker"])
@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.filterwarnings("ignore:The weights that the failed fit leaves")
def test_nan_in_convolution_or_kronecker_weight_is_named(name, layer):
    model = ZeroGradientModel(nn.init.orthogonal_)
    nan_injector = BatchEndRecorder(lambda _: next(model.net[layer].parameters()).data.view(-1)[1:2].fill_(math.nan))
    with pytest.raises(FloatingPointError, match=rf"the weight of 'net\.{layer}' holds NaN"):
        create_trainer(nan_injector, CALLBACKS[name](0.5)).fit(model, create_loader(batches=3))
    assert sum(int(parameter.isnan().sum()) for parameter in model.parameters()) == 1


def test_penalty_does_not_overflow_float16():
    model = ZeroGradientModel(lambda weight: weight.mul_(1000))
    create_trainer(MomentSharpCallback(0.5, "penalty"), precision="16-true", max_steps=1).fit(model, create_loader())
    assert all(gradient.isfinite().all() for gradient in model.gradients)
    assert max(gradient.abs().max() for gradient in model.gradients) > 6e4


@pytest.fixture
def reduced_matmul_precision():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    yield
    assert torch.get_float32_matmul_precision() == "medium"
    torch.set_float32_matmul_precision(before)


@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_proofs_are_sound_under_autocast_and_reduced_matmul_precision(mode, reduced_matmul_precision):
    model = Regression(nn.Sequential(nn.Linear(12, 200), nn.Linear(200, 200), nn.Linear(200, 6)))
    callback = MomentSharpCallback(0.7, mode, certify_every=1)
    margins = BatchEndRecorder(
        lambda _: min(callback.bounds[f"net.{i}"] - compute_matrix_norm(model.net[i].weight) for i in range(3))
    )
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        create_trainer(callback, margins).fit(model, create_loader())
    assert min(margins.values) >= 0
    assert max(callback.bounds.values()) <= 0.7


@pytest.mark.parametrize("name", CALLBACKS)
def test_autocast_does_not_affect_callbacks(name):
    plain = ZeroGradientModel(nn.init.normal_)
    autocast_model = copy.deepcopy(plain)
    create_trainer(CALLBACKS[name](0.5)).fit(plain, create_loader(batches=2))
    with torch.autocast("cpu", torch.bfloat16):
        create_trainer(CALLBACKS[name](0.5)).fit(autocast_model, create_loader(batches=2))
    torch.testing.assert_close(plain.state_dict(), autocast_model.state_dict(), rtol=0, atol=0)

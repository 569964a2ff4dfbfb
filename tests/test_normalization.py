"""With ``include_normalization``, a normalization layer's gain is a diagonal operator with a cap."""

import copy
import functools

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d, LayerNorm2d
from torch import nn
from transformers.models.bailing_hybrid.modeling_bailing_hybrid import BailingHybridRMSNormGated
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lightning_spectral import (
    KyFanCertificateCallback,
    MomentSharpCallback,
    SpectralController,
    TrueNormAuditCallback,
    audit,
    clip_weights,
    register_layer,
    spectral_bound,
)
from lightning_spectral.operators import Diagonal, Weight
from tests.test_graph_replay import Device
from tests.training import BatchEndRecorder, Regression, compute_jacobian_norm, create_loader, create_trainer

CAP = 0.25
WIDTH = 6
INPUTS = 1e4 * torch.tensor([[1.0, -1, 1, -1, 1, -1]], dtype=torch.float64)
"""Normalization maps these to +1 and -1, whether or not it subtracts the mean."""
SETTINGS = {
    "subspace": {},
    "polynomial": {"algorithm": "polynomial", "project_gradients": True},
    "max_update": {"max_update": 0.1, "scaling": "rms"},
    "rescale": {"mode": "rescale"},
}


class SquaredNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return F.rms_norm(x, (WIDTH,)) * self.weight.square()


class AmplifiedNorm(nn.LayerNorm):
    def forward(self, x):
        return 1.5 * super().forward(x)


class LayerNormalization(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.a_2 = nn.Parameter(torch.full(shape, 3.0))

    def forward(self, x):
        return self.a_2 * F.layer_norm(x, x.shape[-1:])


def compute_gains(layer, shape=(1, WIDTH), *arguments):
    """The absolute gain of each channel, from ``forward`` in evaluation mode and in float64."""
    layer, inputs = copy.deepcopy(layer).double().eval(), INPUTS.view(shape)
    with torch.no_grad():
        outputs = (layer(inputs, *arguments) - layer(0 * inputs, *arguments)).flatten().abs()
    return outputs / 1e4 if hasattr(layer, "running_var") else outputs


def compute_max_gain(layer):
    return compute_gains(layer).max().item()


def randomize(layer):
    for tensor in (layer.weight.data, *(x for name, x in layer.named_buffers() if name == "running_var")):
        tensor.uniform_(0.1, 3)
    layer.weight.data[::2].neg_()
    return layer


def create_network(create_norm):
    return nn.Sequential(nn.Linear(12, WIDTH), create_norm(WIDTH))


@pytest.mark.parametrize(
    ("create_layer", "shape"),
    [
        (nn.BatchNorm1d, (1, WIDTH)),
        (functools.partial(nn.BatchNorm2d, eps=0.5), (1, WIDTH, 1, 1)),
        (functools.partial(BatchNormAct2d, apply_act=False), (1, WIDTH, 1, 1)),
        (functools.partial(FrozenBatchNormAct2d, apply_act=False), (1, WIDTH, 1, 1)),
        (nn.LayerNorm, (1, WIDTH)),
        (lambda _: nn.LayerNorm((2, 3)), (1, 2, 3)),
        (LayerNorm2d, (1, WIDTH, 1, 1)),
        (functools.partial(nn.GroupNorm, 1), (1, WIDTH)),
        (nn.RMSNorm, (1, WIDTH)),
        (LlamaRMSNorm, (1, WIDTH)),
        (GemmaRMSNorm, (1, WIDTH)),
    ],
)
def test_bound_audit_and_clip_match_forward(create_layer, shape):
    layer = randomize(create_layer(WIDTH))
    gains, model, rng_state = compute_gains(layer, shape), nn.Sequential(layer), torch.get_rng_state()
    assert spectral_bound(layer).item() == pytest.approx(gains.max().item(), rel=1e-6)
    (report,) = audit(model, include_normalization=True)
    torch.testing.assert_close(report.singular_values, gains.sort(descending=True).values, rtol=1e-6, atol=0)
    cap, buffers = gains.median().item() * 1.001, {x: y.clone() for x, y in layer.named_buffers() if x != "weight"}
    assert clip_weights(model, cap, include_normalization=True)["0"] <= cap
    clipped = compute_gains(layer, shape)
    assert clipped.max() <= cap
    torch.testing.assert_close(clipped, gains.clamp(max=cap), rtol=1e-5, atol=0)
    torch.testing.assert_close({name: layer.get_buffer(name) for name in buffers}, buffers, rtol=0, atol=0)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_activation_and_gate_are_not_part_of_the_gain():
    activated, plain = randomize(BatchNormAct2d(WIDTH, act_layer=nn.SiLU)), nn.BatchNorm2d(WIDTH)
    plain.load_state_dict(activated.state_dict())
    assert spectral_bound(activated).item() == pytest.approx(compute_jacobian_norm(plain, (WIDTH, 1, 1)))
    gated = randomize(BailingHybridRMSNormGated(WIDTH))
    gains = compute_gains(gated, (1, WIDTH), torch.full((1, WIDTH), 100.0))
    assert spectral_bound(gated).item() == pytest.approx(gains.max().item(), rel=1e-5)


def test_gains_are_left_out_by_default():
    assert audit(create_network(nn.BatchNorm1d)).left_out == {"1.weight": "BatchNorm1d is not a supported layer"}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("create_norm", [nn.BatchNorm1d, GemmaRMSNorm])
def test_fit_holds_the_gain_after_every_step(create_norm, setting):
    module = Regression(create_network(create_norm), lr=0.1)
    callback = MomentSharpCallback(CAP, include_normalization=True, **SETTINGS[setting])
    auditor = TrueNormAuditCallback(include_normalization=True)
    recorder = BatchEndRecorder(lambda module: compute_max_gain(module.net[1]))
    create_trainer(callback, auditor, recorder).fit(module, create_loader())
    assert 0.999 * CAP < max(recorder.values) <= CAP
    assert auditor.report["net.1"].norm == pytest.approx(recorder.values[-1], rel=1e-6)
    assert auditor.report["net.1"].status == "proven"


@pytest.mark.parametrize("create_norm", [nn.BatchNorm1d, GemmaRMSNorm])
def test_max_update_limits_the_change_of_the_gain(create_norm):
    layer = randomize(create_norm(WIDTH)).eval()
    before, optimizer = compute_gains(layer), torch.optim.SGD(layer.parameters(), lr=1e3)
    with SpectralController(layer, optimizer, 10.0, include_normalization=True, max_update=0.01):
        layer(INPUTS.float()).abs().sum().neg().backward()
        optimizer.step()
    assert (compute_gains(layer) - before).abs().max().item() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("create_norm", [nn.BatchNorm1d, GemmaRMSNorm])
@pytest.mark.parametrize("moments", ["hutchinson", "exact", None])
def test_penalty_gradient_matches_autograd(create_norm, moments):
    """Without ``moments`` it is the Ky Fan penalty. Of order 1, the moment estimate is the sum of the squared gains."""
    layer = randomize(create_norm(WIDTH)).eval()
    reference, module = copy.deepcopy(layer), Regression(layer, 0.01, torch.optim.SGD)
    module.training_step = lambda batch: 0 * layer.weight.sum()
    gains = (reference(INPUTS.float()) / (1e4 if create_norm is nn.BatchNorm1d else 1)).flatten().abs()
    if moments:
        callback = MomentSharpCallback(1.0, "penalty", 1, moments, alpha=0.1, include_normalization=True)
        (0.1 * (gains.square().sum() - 1) ** 2).backward()
    else:
        callback = KyFanCertificateCallback((2,), 0.1, include_normalization=True)
        (0.1 * (gains.topk(2).values.sum() / 2) ** 2).backward()
    create_trainer(callback).fit(module, create_loader(batches=1))
    torch.testing.assert_close(layer.weight, reference.weight - 0.01 * reference.weight.grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_proof_covers_forward_passes_without_a_step(dtype):
    layer = nn.BatchNorm1d(WIDTH)
    layer.weight.data, layer.bias.data = layer.weight.data.to(dtype), layer.bias.data.to(dtype)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    with SpectralController(layer, optimizer, CAP, include_normalization=True) as controller:
        layer.weight.sum().neg().backward()
        optimizer.step()
        controller.certify_weights()
        for _ in range(20):
            F.batch_norm(torch.randn(8, WIDTH) / 10, layer.running_mean, layer.running_var, training=True)
        variances = layer.running_var.clone()
        assert compute_max_gain(layer) > 2 * CAP
        (bound,) = controller.certify_weights().values()
    assert 0.99 * CAP < compute_max_gain(layer) <= bound * (1 + 1e-12) <= CAP
    assert torch.equal(variances, layer.running_var)


@pytest.mark.parametrize("use_buffers", [True, False])
def test_validation_and_averaged_checkpoint_use_their_own_variance(use_buffers, tmp_path):
    def shrink_variance(trainer, module, *_):
        module.net[1](torch.randn(8, WIDTH) / 100)

    module, hooks, validated = Regression(create_network(nn.BatchNorm1d), lr=0.1), pl.Callback(), []
    hooks.on_train_batch_end = shrink_variance
    module.validation_step = lambda batch: validated.append(compute_max_gain(module.net[1]))
    callbacks = MomentSharpCallback(CAP, include_normalization=True), hooks, WeightAveraging(use_buffers=use_buffers)
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1)
    create_trainer(*callbacks, saver, enable_checkpointing=True).fit(module, create_loader(), create_loader(batches=1))
    checkpoints = [torch.load(path, weights_only=False) for path in tmp_path.iterdir()]
    for state_dict in [x[key] for x in checkpoints for key in ("state_dict", "current_model_state")]:
        module.load_state_dict(state_dict)
        validated.append(compute_max_gain(module.net[1]))
    assert len(validated) == 6
    assert 0.99 * CAP < max(validated) <= CAP


@pytest.mark.parametrize("options", [{"max_update": 0.1}, {"mode": "rescale"}, {"mode": "penalty"}, None])
def test_replayed_graph_equals_eager_step(options, monkeypatch):
    def create_callback(**settings):
        if options is None:
            return KyFanCertificateCallback((1, 2), 0.1, include_normalization=True, **settings)
        return MomentSharpCallback(CAP, include_normalization=True, **options, **settings)

    def create_module():
        return Regression(nn.Sequential(*create_network(nn.BatchNorm1d), GemmaRMSNorm(WIDTH)))

    device = Device("cpu", monkeypatch)
    device.assert_replay_equals_eager(create_callback, create_module, batches=6)
    assert device.replay_count


def test_trained_gains_are_not_lowered_without_permission():
    def step_once(layer, max_norm):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0)
        with SpectralController(layer, optimizer, max_norm, include_normalization=True):
            layer.weight.sum().backward()
            optimizer.step()

    fresh, trained = nn.LayerNorm(64), randomize(nn.LayerNorm(64))
    expected = trained.weight.clone()
    step_once(fresh, CAP)
    assert fresh.weight.max() <= CAP
    step_once(trained, "initial")
    with pytest.raises(ValueError, match="look pretrained"):
        step_once(trained, CAP)
    assert torch.equal(trained.weight, expected)


def test_unknown_gains_are_named():
    model = nn.ModuleDict({"square": SquaredNorm(), "fixed": nn.BatchNorm1d(WIDTH, affine=False)})
    with pytest.raises(ValueError, match=r"(?s)'square' cannot .* not known to multiply .*'fixed' .* affine=False"):
        clip_weights(model, CAP, include_normalization=True)


def test_gain_of_any_name_is_measured():
    layer = LayerNormalization((WIDTH,))
    assert spectral_bound(layer).item() == pytest.approx(compute_max_gain(layer))


@pytest.mark.parametrize(("layer", "reason"), [(AmplifiedNorm(WIDTH), "not known"), (LayerNormalization(()), "scalar")])
def test_gain_that_cannot_be_measured_is_an_error(layer, reason):
    with pytest.raises(ValueError, match=reason):
        clip_weights(nn.Sequential(nn.Linear(WIDTH, WIDTH), layer), CAP, include_normalization=True)


def take_steps(network, optimizer, count, input_scale=1.0):
    for _ in range(count):
        optimizer.zero_grad()
        network(input_scale * torch.randn(16, 12)).sum().backward()
        optimizer.step()


def test_fresh_batch_norm_is_not_pretrained_after_a_forward_pass():
    network = nn.Sequential(nn.Linear(12, 64), nn.BatchNorm1d(64))
    network(10 * torch.randn(16, 12))
    optimizer = torch.optim.Adam(network.parameters())
    with SpectralController(network, optimizer, CAP, include_normalization=True) as controller:
        take_steps(network, optimizer, 1)
        assert controller.certify_weights()["1"] <= CAP


@pytest.mark.parametrize("freezes_variance", [False, True])
def test_frozen_batch_norm_keeps_its_weight_until_it_is_trained_again(freezes_variance, recwarn):
    network = nn.Sequential(nn.Linear(12, 64), norm := nn.BatchNorm1d(64, momentum=1.0))
    optimizer = torch.optim.Adam(network.parameters())
    with SpectralController(network, optimizer, CAP, include_normalization=True) as controller:
        take_steps(network, optimizer, 3, input_scale=100)
        controller.certify_weights()
        weight = norm.requires_grad_(False).train(not freezes_variance).weight.clone()
        take_steps(network, optimizer, 2)
        assert ("1" in controller.certify_weights()) == freezes_variance
        assert torch.equal(norm.weight, weight)
        assert sum("no longer caps 1:" in str(x.message) for x in recwarn) == (not freezes_variance)
        norm.requires_grad_(True)
        take_steps(network, optimizer, 1)
        assert (
            compute_jacobian_norm(norm.eval(), (64,)) <= controller.certify_weights()["1"] * (1 + 1e-6) <= CAP * 1.001
        )


def test_registered_diagonal():
    layer_type = type("Scale", (GemmaRMSNorm,), {})
    register_layer(layer_type, lambda layer: [Weight("weight", Diagonal(offset=1))])
    clip_weights(layer := randomize(layer_type(WIDTH)), CAP)
    assert 0.999 * CAP < compute_max_gain(layer) <= CAP


@pytest.mark.parametrize("attribute", ["weight", "running_var"])
def test_non_finite_gain_raises(attribute):
    getattr(layer := nn.BatchNorm1d(WIDTH), attribute).data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="holds NaN"):
        clip_weights(layer, CAP, include_normalization=True)


@pytest.mark.parametrize("is_state_dict", [False, True])
@pytest.mark.parametrize("create_norm", [nn.BatchNorm1d, GemmaRMSNorm])
def test_update_norm_is_the_change_of_the_gains(create_norm, is_state_dict):
    layer, reference = (randomize(create_norm(WIDTH)) for _ in range(2))
    for each in (layer, reference):
        each.weight.data.abs_()
    other = reference.state_dict() if is_state_dict else reference
    (report,) = audit(layer, reference=other, include_normalization=True)
    expected = (compute_gains(layer) - compute_gains(reference)).abs().max().item()
    assert report.update_norm == pytest.approx(expected, rel=1e-5)
    assert report.reference_norm == pytest.approx(compute_max_gain(reference), rel=1e-5)

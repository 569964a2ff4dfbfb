"""Published models, fine-tuned unmodified. These download weights, so they run only with ``-m pretrained``."""

import copy

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_spectral import MomentSharpCallback, audit, spectral_bound
from tests.training import Regression, compute_jacobian_norm, create_loader, create_trainer

pytestmark = pytest.mark.pretrained


class FineTuning(pl.LightningModule):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model.train(), loss

    def training_step(self, batch):
        return self.loss(self.model, *batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


def load_resnet():
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    data = TensorDataset(torch.randn(8, 3, 64, 64), torch.randint(10, (8,)))
    return FineTuning(model, lambda model, x, y: nn.functional.cross_entropy(model(x), y)), data


def load_distilbert(name="distilbert/distilbert-base-uncased"):
    model_class = pytest.importorskip("transformers").AutoModelForSequenceClassification
    data = TensorDataset(torch.randint(1000, 20000, (8, 16)), torch.randint(2, (8,)))
    model = model_class.from_pretrained(name)
    return FineTuning(model, lambda model, x, y: model(x, labels=y).loss), data


def load_distilgpt2():
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return FineTuning(model, lambda model, x: model(x, labels=x).loss), TensorDataset(torch.randint(20000, (8, 16)))


def compute_layer_norm(layer):
    """A matrix's norm, or that of a convolution on a circular input that gives it 8 x 8 outputs."""
    weight = layer.weight.detach().double()
    if isinstance(layer, nn.Conv2d):
        stride, padding = layer.stride[0], -weight.shape[-1] % layer.stride[0]
        phases = nn.functional.pixel_unshuffle(nn.functional.pad(weight, (0, padding, 0, padding)), stride)
        weight = torch.fft.rfft2(phases, (8, 8) if phases.shape[-1] > 1 else (1, 1)).flatten(2).permute(2, 0, 1)
    wide_matrices = (weight.mT if weight.shape[-2] > weight.shape[-1] else weight).contiguous()
    return torch.linalg.eigvalsh(wide_matrices @ wide_matrices.mH).max().sqrt().item()


@pytest.mark.parametrize(("load", "layer_count"), [(load_resnet, 21), (load_distilbert, 38), (load_distilgpt2, 25)])
def test_fine_tuning_caps_every_layer_at_initial_norm(load, layer_count):
    module, data = load()
    layers = {name: m for name, m in module.named_modules() if type(m).__name__ in ("Linear", "Conv2d", "Conv1D")}
    keys, initial_rows = list(module.state_dict()), {name: m.weight[:8].clone() for name, m in layers.items()}
    before, callback = (
        {name: compute_layer_norm(layer) for name, layer in layers.items()},
        MomentSharpCallback("initial"),
    )
    create_trainer(callback).fit(module, DataLoader(data, 2))
    assert callback.caps.keys() == layers.keys()
    assert len(layers) == layer_count
    for name, layer in layers.items():
        assert 0.9 * before[name] < compute_layer_norm(layer) <= callback.caps[name], name
        assert (
            before[name] <= callback.caps[name] <= (1.1 / 0.969 if load is load_resnet else 1.01 / 0.979) * before[name]
        ), name
        assert not torch.equal(layer.weight[:8], initial_rows[name]), name
    assert list(module.state_dict()) == keys
    if load is load_distilgpt2:
        assert module.model.lm_head.weight is module.model.transformer.wte.weight


@pytest.mark.parametrize("load", [load_resnet, load_distilgpt2])
def test_initial_leaves_weights_bit_identical_at_zero_lr(load):
    module, data = load()
    module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), 0)
    expected = copy.deepcopy(dict(module.named_parameters()))
    create_trainer(MomentSharpCallback("initial")).fit(module, DataLoader(data, 2))
    torch.testing.assert_close(dict(module.named_parameters()), expected, rtol=0, atol=0)


def load_sentiment_model():
    return load_distilbert("distilbert/distilbert-base-uncased-finetuned-sst-2-english")


@pytest.mark.parametrize("load", [load_resnet, load_sentiment_model, load_distilgpt2])
def test_cap_of_two_raises_before_modifying_weights(load):
    module, data = load()
    expected = copy.deepcopy(dict(module.named_parameters()))
    with pytest.raises(ValueError, match=r'look pretrained.*[\d.]+x.*"initial".*clip_pretrained=True'):
        create_trainer(MomentSharpCallback(2.0)).fit(module, DataLoader(data, 2))
    torch.testing.assert_close(dict(module.named_parameters()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_timm_layers_are_capped(mode):
    layers = pytest.importorskip("timm.layers")
    export = pytest.importorskip("timm.layers.conv2d_same").Conv2dSameExport(3, 3, 3, 2)
    net = nn.Sequential(layers.Conv2dSame(2, 3, 3, 2, dilation=2), export, nn.Flatten(), layers.Linear(27, 6))
    create_trainer(MomentSharpCallback(0.3, mode)).fit(Regression(net), create_loader((2, 9, 9)))
    for index, shape in ((0, (2, 9, 9)), (1, (3, 5, 5)), (3, (27,))):
        assert 0.1 < compute_jacobian_norm(net[index], shape) <= 0.3


@pytest.mark.parametrize("name", ["StdConv2d", "StdConv2dSame", "ScaledStdConv2d", "ScaledStdConv2dSame"])
def test_timm_standardised_convolutions_are_audited_but_raise_when_capped(name):
    layer = getattr(pytest.importorskip("timm.layers"), name)(2, 3, 3, 2)
    nn.init.normal_(layer.weight)
    before, expected = copy.deepcopy(layer.state_dict()), compute_jacobian_norm(layer, (2, 25, 25))
    assert expected <= audit(layer).layers[0].norm <= spectral_bound(layer) <= 1.04 * expected
    with pytest.raises(ValueError, match=rf"{name}.forward transforms the weight.*exclude=\['net'\]"):
        create_trainer(MomentSharpCallback(1.0)).fit(Regression(layer), create_loader())
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)

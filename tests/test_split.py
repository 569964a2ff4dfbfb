"""``split`` divides a fused projection into operators with their own caps, and None leaves one of them out."""

import copy

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from lightning_spectral import (
    KyFanCertificateCallback,
    MomentSharpCallback,
    SpectralController,
    TrueNormAuditCallback,
    audit,
    clip_weights,
    spectral_bound,
)
from tests.test_parts import compute_part_norms
from tests.training import Regression, create_loader, create_trainer

CAP = 0.5
LAYERS = {
    "Linear": lambda: (nn.Linear(6, 12), (6,)),
    "Conv1D": lambda: (Conv1D(12, 6), (6,)),
    "Conv1d": lambda: (nn.Conv1d(4, 6, 2, 2), (4, 4)),
}
SETTINGS = {
    "subspace": {},
    "polynomial": {"algorithm": "polynomial"},
    "rescale": {"mode": "rescale"},
    "penalty": {"mode": "penalty"},
    "subspace with gradient projection": {"project_gradients": True, "max_update": 0.05},
    "polynomial with gradient projection": {"algorithm": "polynomial", "project_gradients": True, "max_update": 0.05},
}


def create_model(kind="Linear"):
    layer, shape = LAYERS[kind]()
    nn.init.normal_(layer.weight)
    return nn.ModuleDict({"qkv": layer}), shape


@pytest.mark.parametrize("kind", LAYERS)
def test_audit_and_spectral_bound_measure_each_part(kind):
    model, shape = create_model(kind)
    query, key, value = compute_part_norms(model.qkv, shape)
    report = audit(model, split={"q*": ["query", None, "value"]})
    assert {x.name: x.norm for x in report} == pytest.approx({"qkv.query": query, "qkv.value": value}, rel=1e-4)
    assert report.left_out == {"qkv.weight[part 1]": "its name is None"}
    assert key <= spectral_bound(model.qkv, split=[None, "key", None]) <= 1.02 * key


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("parts", "max_norm"),
    [([None, "key", "value"], CAP), (["query", "key", "value"], {"*": CAP, "*.query": None})],
    ids=["split", "max_norm"],
)
def test_uncapped_part_trains_as_without_controller(kind, setting, parts, max_norm):
    model, shape = create_model(kind)
    reference, inputs = copy.deepcopy(model), torch.randn(8, *shape)
    optimizers = [torch.optim.SGD(x.parameters(), lr=1e-2) for x in (model, reference)]
    options = {"split": {"qkv": parts}, "clip_pretrained": True, **SETTINGS[setting]}
    with SpectralController(model, optimizers[0], max_norm, **options) as controller:
        for _ in range(4):
            for each, optimizer in zip((model, reference), optimizers, strict=True):
                optimizer.zero_grad()
                each.qkv(inputs).square().mean().neg().backward()
                optimizer.step()
        bounds = controller.certify_weights()
    assert list(bounds) == ["qkv.key", "qkv.value"]
    assert torch.equal(*(x.qkv(inputs).chunk(3, 1)[0] for x in (model, reference)))
    norms, free_norms = (compute_part_norms(x.qkv, shape)[1:] for x in (model, reference))
    for norm, free_norm, bound in zip(norms, free_norms, bounds.values(), strict=True):
        assert norm <= bound * (1 + 1e-6) < free_norm
        assert setting == "penalty" or bound <= CAP


def test_callbacks_share_the_part_names():
    split = {"net.0": ["gate", "up"]}
    cap = MomentSharpCallback({"*.gate": CAP, "*": 2 * CAP}, split=split)
    auditor, module = TrueNormAuditCallback(split=split), Regression(lr=0.1)
    create_trainer(cap, KyFanCertificateCallback(split=split), auditor).fit(module, create_loader())
    gate, up = compute_part_norms(module.net[0], (12,), 2)
    assert 0.9 * CAP < gate <= CAP < 1.8 * CAP < up <= 2 * CAP
    assert {x.name: x.cap for x in auditor.report} == {"net.0.gate": CAP, "net.0.up": 2 * CAP, "net.2": 2 * CAP}


def test_split_replaces_known_parts_and_matches_one_of_several_weights():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2), "cell": nn.RNNCell(4, 4)})
    heads = [f"{projection}{head}" for projection in "qk" for head in range(2)]
    split = {"attention": [*heads, None, None], "cell.weight_hh": ["first", "second"]}
    values = model.attention.in_proj_weight[16:].clone()
    expected = [*(f"attention.{head}" for head in heads), "attention.out_proj", "cell.weight_ih"]
    assert list(clip_weights(model, 0.1, split=split)) == [*expected, "cell.weight_hh.first", "cell.weight_hh.second"]
    assert torch.equal(values, model.attention.in_proj_weight[16:])


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (["query", "key"], "must map patterns to part names"),
        ({"qkv": "qk"}, "must be a list of different names"),
        ({"qkv": ["a", "a"]}, "must be a list of different names"),
        ({"qkv": [None, None]}, "must be a list of different names"),
        ({"qvk": ["a", "b"]}, "`split` pattern 'qvk' matches no layer. Nearest names: 'qkv'"),
        ({"cell": ["a", "b"]}, "matches 'cell', which is not a layer with one weight"),
        ({"qkv": ["a", "b"], "q*": ["a", "b", "c"]}, "give it different parts"),
        ({"qkv": list("abcde")}, r"shape \(12, 6\) is not 5 x Dense"),
        ({"attention": ["out_proj", "b", "c"]}, "two operators the name 'attention.out_proj'"),
    ],
)
def test_invalid_split_raises_before_any_write(split, message):
    model = nn.ModuleDict({"qkv": nn.Linear(6, 12), "cell": nn.GRUCell(4, 4), "attention": nn.MultiheadAttention(4, 2)})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        clip_weights(model, 0.1, split=split)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("part", ["query", "value"])
@pytest.mark.parametrize("cap", [CAP, "initial"])
def test_part_loses_and_regains_its_cap_between_steps(part, cap):
    def take_step():
        optimizer.zero_grad()
        model.qkv(torch.eye(6)).square().sum().neg().backward()
        optimizer.step()

    def assert_caps_held(expected_parts):
        model.qkv.weight.data.mul_(2)
        assert list(controller.certify_weights()) == [f"qkv.{name}" for name in parts if name in expected_parts]
        for name, norm in zip(parts, compute_part_norms(model.qkv, shape), strict=True):
            assert (norm <= caps[f"qkv.{name}"]) == (name in expected_parts)

    (model, shape), parts = create_model(), ["query", "key", "value"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with SpectralController(model, optimizer, cap, split={"qkv": parts}) as controller:
        take_step()
        caps, controller.max_norm = controller.caps, {"*": cap, f"*.{part}": None}
        assert_caps_held(set(parts) - {part})
        take_step()
        controller.max_norm = cap
        assert_caps_held(parts)

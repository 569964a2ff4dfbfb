"""A peft layer is measured as one operator, or refused. The references come from its own ``forward``."""

import copy

import peft
import pytest
import torch
from torch import nn

from lightning_spectral import (
    KroneckerLinear,
    KyFanCertificateCallback,
    MomentSharpCallback,
    TrueNormAuditCallback,
    audit,
    clip_weights,
    register_layer,
    spectral_bound,
)
from tests.adapter_cases import (
    ADAPTED,
    CASES,
    compute_applied_matrix,
    compute_distance,
    compute_norm,
    create_config,
    create_model,
    perturb_adapters,
)
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer

UNSUPPORTED_CONFIGS = {
    "ia3": lambda **options: peft.IA3Config(feedforward_modules=[], target_modules=["0"], **options),
    "vera": lambda **options: peft.VeraConfig(r=2, target_modules=["0"], **options),
    "loha": lambda **options: peft.LoHaConfig(r=2, target_modules=["0"], **options),
    "variant": lambda **options: peft.LoraConfig(r=2, init_lora_weights="mica", target_modules=["0"], **options),
    "target_parameters": lambda **options: peft.LoraConfig(r=2, target_parameters=["0.weight"], **options),
}


def create_network(config_fn=lambda **options: create_config("lora", **options)):
    """An adapted layer, then a head that is trained in full."""
    torch.manual_seed(0)
    return peft.get_peft_model(nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 6)), config_fn(modules_to_save=["1"]))


def get_head_norm(model):
    return compute_matrix_norm(model.base_model.model[1].modules_to_save.default.weight)


@pytest.mark.parametrize("name", CASES)
def test_bound_and_audit_match_forward(name):
    model = perturb_adapters(create_model(name))
    layer, expected = model.get_submodule(ADAPTED), compute_norm(model, name)
    # A convolution reaches its norm only on large inputs.
    tolerance = 1.06 if "conv" in name else 1.01
    report = audit(model, caps=tolerance * expected)
    assert [(row.name, row.kind, row.status) for row in report] == [(ADAPTED, "adapted", "proven")]
    assert report[ADAPTED].shape == layer.base_layer.weight.shape
    assert not report.left_out
    for bound in (spectral_bound(layer).item(), report[ADAPTED].bound):
        assert expected <= bound <= tolerance * expected
    model.merge_adapter()
    assert audit(model)[ADAPTED].norm == pytest.approx(report[ADAPTED].norm, rel=1e-4)


def test_bound_follows_active_merged_and_disabled_adapters():
    model = create_model()
    model.add_adapter("other", create_config("lora", r=3))
    layer, norms = perturb_adapters(model).get_submodule(ADAPTED), set()

    def check_bound():
        norms.add(round(expected := compute_norm(model), 3))
        assert expected <= spectral_bound(layer) <= 1.01 * expected

    for names in (["default"], ["other"], ["default", "other"]):
        model.base_model.set_adapter(names)
        check_bound()
    with model.disable_adapter():
        check_bound()
    layer.set_scale("other", 3)
    check_bound()
    layer.merge(adapter_names=["default"])
    check_bound()
    assert len(norms) == 5


def test_bucket_keeps_each_layer_with_its_own_base():
    torch.manual_seed(0)
    base = nn.Sequential(*(nn.Conv1d(3, 3, 3) for _ in range(3)))
    model = perturb_adapters(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "1", "2"])))
    expected = [row.norm for row in audit(copy.deepcopy(model).merge_and_unload())]
    report = audit(model, caps={"base_model.model.1": 1.0001 * expected[1]})
    assert [row.norm for row in report] == pytest.approx(expected, rel=1e-4)
    assert all(row.norm <= row.bound <= 1.02 * row.norm for row in report)


@pytest.mark.parametrize("name", ["lora", "fan_in_fan_out", "dora"])
def test_reference_may_be_the_base_model_or_an_earlier_adapter(name):
    model = create_model(name)
    plain, start = copy.deepcopy(model).unload(), compute_applied_matrix(model, name)
    earlier, middle = copy.deepcopy(perturb_adapters(model)), compute_applied_matrix(model, name)
    end = compute_applied_matrix(perturb_adapters(model), name)
    for reference, matrix in ((plain, start), (earlier, middle)):
        for each in (reference, reference.state_dict()):
            update_norm = audit(model, reference=each)[ADAPTED].update_norm
            assert update_norm == pytest.approx(compute_distance(end, matrix), rel=1e-5)


def test_adapted_embedding_counts_only_when_named():
    torch.manual_seed(0)
    base = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 4))
    model = perturb_adapters(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"])), 2)
    assert [row.name for row in audit(model)] == ["base_model.model.1"]
    layer = model.get_submodule(ADAPTED)
    expected, cap = compute_matrix_norm(layer(torch.arange(50))), 1.5 * compute_matrix_norm(layer.base_layer.weight)
    assert audit(model, include="*.0")[ADAPTED].norm == pytest.approx(expected, rel=1e-5)
    clip_weights(model, cap, include="*.0")
    assert 0.9 * cap < compute_matrix_norm(layer(torch.arange(50))) <= cap < expected


@pytest.mark.parametrize("name", UNSUPPORTED_CONFIGS)
def test_other_adapters_are_refused_before_any_change(name):
    model = create_network(UNSUPPORTED_CONFIGS[name])
    layer, before = model.get_submodule(ADAPTED), copy.deepcopy(model.state_dict())
    for callback in (MomentSharpCallback(0.3), KyFanCertificateCallback(include="*")):
        with pytest.raises(ValueError, match=r"its peft adapter .*merge_and_unload"):
            create_trainer(callback).fit(Regression(model), create_loader())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    report = audit(model)
    assert "peft adapter" in report.left_out[ADAPTED]
    assert not any(row.name.startswith(ADAPTED) for row in report)
    with pytest.raises(ValueError, match=r"(?s)cannot be bounded.*merge_and_unload"):
        spectral_bound(layer)

    create_trainer(MomentSharpCallback(0.3, exclude=f"net.{ADAPTED}")).fit(Regression(model), create_loader(batches=2))
    assert get_head_norm(model) <= 0.3
    layer.requires_grad_(False)
    create_trainer(MomentSharpCallback(0.2)).fit(Regression(model), create_loader(batches=2))
    assert get_head_norm(model) <= 0.2


def test_configurations_that_are_not_modelled_are_refused():
    grouped = create_model(base=nn.Conv1d(4, 4, 3, groups=2))
    dora = create_model("dora")
    dora.add_adapter("other", create_config("lora"))
    dora.base_model.set_adapter(["default", "other"])
    integer = create_model()
    integer.get_submodule(ADAPTED).base_layer.weight = nn.Parameter(torch.ones(80, 96, dtype=torch.int8), False)
    for model, message in ((grouped, "grouped"), (dora, "DoRA beside"), (integer, "cannot be read.*int8")):
        with pytest.raises(ValueError, match=message):
            clip_weights(model, 10.0)
    with pytest.raises(ValueError, match="cannot be split"):
        audit(create_model(), split={"*.0": ["first", "second"]})


def test_trainable_base_is_audited_and_not_capped():
    model = perturb_adapters(create_model())
    model.get_submodule(ADAPTED).base_layer.requires_grad_()
    assert audit(model)[ADAPTED].norm == pytest.approx(compute_norm(model))
    with pytest.raises(ValueError, match="base weight under its adapter requires a gradient"):
        create_trainer(MomentSharpCallback("initial")).fit(Regression(model), create_loader((96,), (80,)))


def test_submodules_named_by_include_are_capped_separately():
    model, callback = create_network(), MomentSharpCallback(0.9, include="*.lora_[AB]")
    layer = model.get_submodule(ADAPTED)
    create_trainer(callback).fit(Regression(model, lr=0.1), create_loader())
    assert list(callback.caps) == [f"net.{ADAPTED}.lora_{factor}.default" for factor in "AB"]
    assert max(compute_matrix_norm(factor.default.weight) for factor in (layer.lora_A, layer.lora_B)) <= 0.9


def test_audit_callback_reports_adapted_layer_and_saved_module():
    model, auditor = create_network(), TrueNormAuditCallback()
    create_trainer(auditor).fit(Regression(model), create_loader())
    head_name = "net.base_model.model.1.modules_to_save.default"
    assert [row.name for row in auditor.report] == [f"net.{ADAPTED}", head_name]
    assert auditor.report[f"net.{ADAPTED}"].norm == pytest.approx(compute_norm(model, "rslora"))


def test_peft_layer_is_not_registered_or_converted_as_its_base():
    layer = create_model().get_submodule(ADAPTED)
    with pytest.raises(ValueError, match="is a peft adapter layer"):
        register_layer(type(layer))
    with pytest.raises(ValueError, match=r"peft\.tuners\.lora\.layer\.Linear"):
        KroneckerLinear.from_linear(layer)

"""torchao's quantized layers: measured by their own forward or rejected with a reason, and never written."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torchao import quantization
from torchao.prototype import quantized_training

from lightning_spectral import (
    CertifiedAccuracy,
    KyFanCertificateCallback,
    MomentSharpCallback,
    TrueNormAuditCallback,
    audit,
    kroneckerize,
    lipschitz_bound,
    spectral_bound,
)
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer


def create_model(config, dtype=torch.float32):
    """The first of two layers is quantized."""
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 6)).to(dtype)
    if config == "nf4":
        model[0].weight = nn.Parameter(quantization.to_nf4(model[0].weight.detach(), 32, 2), requires_grad=False)
    else:
        quantization.quantize_(model[0], config())
    return model


def compute_matrix(layer):
    return layer(torch.eye(64, dtype=layer.weight.dtype)).detach()


WEIGHT_ONLY = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4),
    "float8": quantization.Float8WeightOnlyConfig,
    "nf4": "nf4",
    "int8 training": quantized_training.int8_weight_only_quantized_training,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WEIGHT_ONLY)
def test_weight_only_layer_is_measured_as_its_forward_applies_it(name, dtype):
    model = create_model(WEIGHT_ONLY[name], dtype)
    expected = compute_matrix_norm(compute_matrix(model[0]))
    assert audit(model)["0"].norm == pytest.approx(expected, rel=1e-7)
    assert expected <= spectral_bound(model[0]) <= 1.01 * expected


def create_prescaled_model():
    model = create_model(quantization.Int8WeightOnlyConfig)
    model[0].weight.act_pre_scale = torch.full((64,), 3.0)
    return model


def create_parametrized_model():
    model = create_model(quantization.Int8WeightOnlyConfig)
    parametrize.register_parametrization(model[0], "weight", nn.Identity(), unsafe=True)
    return model


@pytest.mark.parametrize(
    ("create", "reason"),
    [
        (lambda: create_model(quantization.Int8DynamicActivationInt8WeightConfig), "quantizes or rescales its input"),
        (lambda: create_model(quantization.Int8DynamicActivationIntxWeightConfig), "quantizes or rescales its input"),
        (create_prescaled_model, "quantizes or rescales its input"),
        (lambda: create_model(quantized_training.bitnet_training), "has no dequantize"),
        (create_parametrized_model, "parametrization"),
    ],
)
def test_layer_that_is_not_its_dequantized_weight_is_left_out(create, reason):
    model = create()
    report = audit(model)
    assert [row.name for row in report] == ["1"]
    assert reason in report.left_out["0"]
    with pytest.raises(ValueError, match=f"quantized by torchao.*{reason}"):
        spectral_bound(model[0])


def test_mixed_precision_wrapper_is_a_plain_weight():
    model = create_model(quantized_training.Int8MixedPrecisionTrainingConfig)
    assert audit(model)["0"].norm == pytest.approx(compute_matrix_norm(compute_matrix(model[0])), rel=1e-2)


@pytest.mark.parametrize("create_callback", [lambda: MomentSharpCallback(0.5), KyFanCertificateCallback])
def test_callbacks_skip_frozen_layer_and_reject_trained_one(create_callback):
    model, auditor = create_model(WEIGHT_ONLY["int8"]), TrueNormAuditCallback(include="net")
    before = compute_matrix(model[0])
    create_trainer(create_callback(), auditor).fit(Regression(model), create_loader((64,)))
    assert torch.equal(compute_matrix(model[0]), before)
    assert auditor.report["net.0"].norm == pytest.approx(compute_matrix_norm(before))

    model = create_model(WEIGHT_ONLY["int8 training"])
    before = compute_matrix(model[0])
    with pytest.raises(ValueError, match=r"quantized by torchao.*exclude=\['net.0'\]"):
        create_trainer(create_callback()).fit(Regression(model), create_loader((64,)))
    assert torch.equal(compute_matrix(model[0]), before)


def test_kroneckerize_rejects_quantized_layer():
    with pytest.raises(ValueError, match="has a quantized weight"):
        kroneckerize(create_model(WEIGHT_ONLY["int8"]), "0")


@pytest.mark.parametrize("name", ["int8", "int4", "float8"])
def test_whole_model_certificates_cover_weight_only_layers(name):
    model, inputs = create_model(WEIGHT_ONLY[name]), torch.rand(4, 64)
    first, second = compute_matrix(model[0]).T.double(), model[1].weight.double()
    product = compute_matrix_norm(first) * compute_matrix_norm(second)
    assert (1 - 1e-6) * compute_matrix_norm(second @ first) <= lipschitz_bound(model, inputs) <= 1.03 * product
    metric = CertifiedAccuracy(1e-6)
    for _ in range(2):
        assert metric(model, inputs, model(inputs).argmax(1)) == 1

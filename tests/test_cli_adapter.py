"""``lightning-spectral audit`` of a saved peft adapter, against the ``forward`` of the model that saved it."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from lightning_spectral.cli import main
from tests.adapter_cases import (
    ADAPTED,
    CASES,
    compute_applied_matrix,
    compute_distance,
    compute_norm,
    create_model,
    perturb_adapters,
)
from tests.training import compute_jacobian_norm


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_model(model):
    model.save_pretrained("adapter")
    save_file(copy.deepcopy(model).unload().state_dict(), "base.safetensors")
    return model


def run_audit(*options, cap=100):
    status = main(["audit", "adapter", "--max-norm", str(cap), "--json", "report.json", *options])
    report = json.loads(Path("report.json").read_text())
    assert status == (not report["passed"])
    return report | {"layers": {row["name"]: row for row in report["layers"]}}


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("conv2d", "conv3d", "lokr_tucker")])
def test_adapter_is_measured_with_its_base(name):
    expected = compute_norm(save_model(perturb_adapters(create_model(name))), name)
    report = run_audit("--base", "base.safetensors", cap=1.06 * expected)
    assert report["passed"]
    assert list(report["layers"]) == ["0"]
    assert expected <= report["layers"]["0"]["bound"] <= (1.06 if "conv" in name else 1.0001) * expected
    assert not run_audit("--base", "base.safetensors", cap=0.99 * expected)["passed"]


@pytest.mark.parametrize("name", ["rslora", "lokr_both"])
def test_adapter_without_base_reports_its_update_and_fails(name):
    start = compute_applied_matrix(model := create_model(name), name)
    expected = compute_distance(compute_applied_matrix(save_model(perturb_adapters(model)), name), start)
    report = run_audit()
    assert "missing-base" in report["unmeasured"]
    assert "No base weights were read" in report["assumptions"][0]
    row = report["layers"][f"{ADAPTED}.update"]
    assert (row["spectral_norm"], row["status"]) == (pytest.approx(expected, rel=1e-5), None)
    assert not run_audit("--exclude", "missing-base")["passed"]
    compared = run_audit("--base", "base.safetensors", "--reference", "base.safetensors")["layers"]["0"]
    assert compared["update_norm"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_config_gives_local_base_patterns_orientation_and_saved_modules():
    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    transformers.GPT2Model(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).save_pretrained("base")
    patterns = {"rank_pattern": {"c_attn": 3}, "alpha_pattern": {r"h\.1\.attn\.c_proj": 40}}
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["c_attn", "c_proj"], **patterns)
    model = peft.get_peft_model(transformers.GPT2ForSequenceClassification.from_pretrained("base"), config)
    perturb_adapters(model, 0.02).save_pretrained("adapter")
    report = run_audit()
    adapted = {name: row["spectral_norm"] for name, row in report["layers"].items() if row["kind"] == "adapted"}
    layers = {name: model.base_model.model.transformer.get_submodule(name) for name in adapted}
    assert report["passed"]
    assert len(adapted) == 6
    assert adapted == pytest.approx({name: compute_jacobian_norm(x, (x.in_features,)) for name, x in layers.items()})
    assert {"score", "h.0.mlp.c_fc"} <= report["layers"].keys()


@pytest.mark.parametrize(
    "options", [{"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [1]}, {"peft_type": "ADALORA"}]
)
def test_unmodelled_config_fails(options):
    save_model(create_model())
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | options))
    assert "adapter_config.json" in run_audit("--base", "base.safetensors", "--include", "*")["unmeasured"]


@pytest.mark.parametrize(("key", "shape"), [("renamed.weight", (80, 96)), ("0.weight", (80, 95))])
def test_base_that_does_not_fit_fails(key, shape):
    save_model(create_model())
    save_file({key: torch.zeros(shape), "head.weight": torch.eye(2)}, "base.safetensors")
    assert not run_audit("--base", "base.safetensors", "--include", key.partition(".")[0], "--include", "head")[
        "passed"
    ]


def test_adapter_with_a_missing_factor_fails():
    save_model(
        peft.get_peft_model(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), peft.LoraConfig(target_modules=["0"]))
    )
    path = "adapter/adapter_model.safetensors"
    save_file({key: value for key, value in load_file(path).items() if "lora_B" not in key}, path)
    assert "incomplete" in run_audit("--base", "base.safetensors")["unmeasured"]["0.weight"]


def test_invalid_inputs_are_named(capsys):
    save_model(create_model())
    assert main(["audit", "base.safetensors", "--base", "base.safetensors"]) == 2
    assert "--base needs a saved peft adapter" in capsys.readouterr().err
    for content, message in (("{", "is not valid JSON"), ('{"peft_type": "LORA"}', "no valid rank and alpha")):
        Path("adapter/adapter_config.json").write_text(content)
        assert main(["audit", "adapter"]) == 2
        assert message in capsys.readouterr().err

"""`audit` on the command line reads stacked matrices one by one, divides fused ones, and measures gains."""

import pytest
import torch
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.pytorch_utils import Conv1D

from lightning_spectral.cli import main
from tests.architectures import compute_applied_norms, create_model
from tests.test_cli_coverage import configure_model, run_check, use_temporary_directory  # noqa: F401
from tests.test_parts import compute_part_norms
from tests.training import compute_jacobian_norm, compute_matrix_norm

# ruff: noqa: F811


def get_norms(report, excluded="embed"):
    return {layer["name"]: layer["spectral_norm"] for layer in report["layers"] if excluded not in layer["name"]}


@pytest.mark.parametrize("saves_pretrained", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "llama4_text", "aria_text", "granitemoe"])
def test_file_gives_the_norms_that_forward_applies(name, saves_pretrained, run_check):
    model = create_model(name)
    model.save_pretrained("model") if saves_pretrained else torch.save(model.state_dict(), "model")
    expected = sorted(norm for norms in compute_applied_norms(model).values() for norm in norms)
    report, _ = run_check("model", cap=100)
    assert report["passed"]
    assert sorted(get_norms(report).values()) == pytest.approx(expected)


def test_experts_that_may_be_interleaved_are_whole_without_the_model(run_check, configure_model):
    model = create_model("gpt_oss")
    torch.save(model.state_dict(), "model.pt")
    name, applied = "layers.0.mlp.experts.gate_up_proj", compute_applied_norms(model)
    guessed, configured = (run_check("model.pt", *x, cap=100)[0] for x in ((), configure_model(model)))
    assert guessed["passed"]
    assert get_norms(guessed)[f"{name}.1"] == pytest.approx(compute_matrix_norm(model.get_parameter(name)[1]))
    assert list(configured["unmeasured"]) == ["embed_tokens.weight"]
    assert get_norms(configured)[f"{name}.1.gate"] == pytest.approx(applied[f"{name}.gate"][1])


def test_bias_tells_an_ensemble_from_a_convolution(run_check):
    members = [nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 1), nn.Conv1d(3, 2, 1)) for _ in range(2)]
    convolutions = nn.ModuleDict(
        {"experts": nn.Conv1d(4, 4, 4), "more_experts": nn.ModuleList([nn.Conv1d(4, 4, 4, bias=False)])}
    )
    torch.save(torch.func.stack_module_state(members)[0] | convolutions.state_dict(), "model.pt")
    report, _ = run_check("model.pt", cap=100)
    assert report["passed"]
    assert [layer["kind"] for layer in report["layers"][-2:]] == ["convolution"] * 2
    assert any("one layer for each index" in assumption for assumption in report["assumptions"])
    bounds = {layer["name"]: layer["bound"] for layer in report["layers"]}
    for index, member in enumerate(members):
        for position, shape in enumerate([(5,), (4,), (3, 2)]):
            expected = compute_jacobian_norm(member[position], shape)
            assert expected <= bounds[f"{position}.weight.{index}"] <= 1.02 * expected


@pytest.mark.parametrize("layer_type", [nn.Linear, Conv1D])
def test_split_divides_the_outputs_in_every_copy(layer_type, run_check):
    layer = nn.Linear(6, 12) if layer_type is nn.Linear else Conv1D(12, 6)
    state = nn.ModuleDict({"qkv": layer}).state_dict()
    copied = {key: 2 * value for key, value in state.items()}
    torch.save({"state_dict": state, "current_model_state": copied, "pytorch-lightning_version": "2"}, "model.ckpt")
    query, _, value = compute_part_norms(layer, (6,))
    expected = {"qkv.query": query, "qkv.value": value}
    expected |= {f"current_model_state.{name}": 2 * norm for name, norm in expected.items()}
    assert get_norms(run_check("model.ckpt", "--split", "qkv=query,None,value")[0]) == pytest.approx(expected)


def test_gains_are_checked_with_the_model(run_check, configure_model):
    model = nn.Sequential(nn.Linear(4, 4), GemmaRMSNorm(4))
    model[1].weight.data[0] = 1.5
    torch.save(model.state_dict(), "model.pt")
    assert run_check("model.pt", *configure_model(model), cap=2)[0]["passed"]
    report, _ = run_check("model.pt", *configure_model(model), "--include-normalization", cap=2)
    assert (report["passed"], get_norms(report)["1"]) == (False, 2.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--include-normalization"], "requires --config or --model"),
        (["--split", "query,key"], "takes a pattern and part names"),
        (["--split", "0=query,query"], "must be a list of different names"),
        (["--split", "1=query,key"], "`split` pattern '1' matches no layer"),
    ],
)
def test_invalid_flags_are_errors(flags, message, capsys):
    torch.save(nn.Sequential(nn.Linear(4, 4)).state_dict(), "model.pt")
    assert main(["audit", "model.pt", *flags]) == 2
    assert message in capsys.readouterr().err

"""``audit(model, reference=...)`` and ``--reference``, against float64 SVDs."""

import copy
import math
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_spectral import KroneckerLinear, audit
from lightning_spectral.cli import main
from lightning_spectral.operators import kronecker
from tests.test_checkpoint_formats import TiedModel, save_shards
from tests.test_cli_audit import compute_jacobian_norm, compute_matrix_norm, run_audit

REFERENCES = {"model": lambda model: model, "state_dict": nn.Module.state_dict}
with_each_reference = pytest.mark.parametrize("to_reference", REFERENCES.values(), ids=REFERENCES)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def perturb(model, scale=0.02):
    changed = copy.deepcopy(model)
    for parameter in changed.parameters():
        parameter.data += scale * torch.randn_like(parameter)
    return changed


def create_linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


def compute_expected_record(weight, reference):
    weight, reference = (
        x.detach().to(torch.complex128 if x.is_complex() else torch.float64) for x in (weight, reference)
    )
    (vectors, values, _), (reference_vectors, reference_values, _) = (
        torch.linalg.svd(x, full_matrices=False) for x in (weight, reference)
    )
    changes = torch.linalg.svdvals(weight - reference)
    return {
        "spectral_norm": values[0].item(),
        "reference_norm": reference_values[0].item(),
        "update_norm": changes[0].item(),
        "relative_update_norm": (changes[0] / reference_values[0]).item(),
        "update_stable_rank": (changes / changes[0]).square().sum().item(),
        "intruder_count": ((vectors[:, :10].mH @ reference_vectors).abs().amax(1) < 0.5).sum().item(),
    }


def assert_matches_svd(record, weight, reference, tolerance=1e-9):
    expected = compute_expected_record(weight, reference)
    assert {key: record[key] for key in expected} == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("shape", [(90, 90), (150, 70), (70, 150)])
def test_large_low_rank_update_gives_intruders(shape, dtype):
    reference = torch.randn(shape, dtype=dtype)
    weight = reference + torch.randn(shape[0], 3, dtype=dtype) @ torch.randn(3, shape[1], dtype=dtype)
    (record,) = audit(create_linear(weight), reference=create_linear(reference)).records()
    assert_matches_svd(record, weight, reference)
    assert record["intruder_count"] >= 3


def test_repeated_singular_values_give_no_false_intruders():
    reference = nn.init.orthogonal_(torch.empty(120, 100))
    (layer,) = audit(create_linear(reference + 1e-4 * torch.randn(120, 100)), reference={"weight": reference})
    assert layer.intruder_count == 0


@with_each_reference
def test_each_kind_of_layer_matches_its_forward(to_reference):
    base = nn.ModuleList([KroneckerLinear(16, 36, 2), nn.MultiheadAttention(8, 2), nn.Conv1d(2, 3, 3, 2, bias=False)])
    model = perturb(base)
    report = audit(model, reference=to_reference(base))
    records = report.records()
    assert_matches_svd(records[0], model[0].weight, base[0].weight, 1e-5)
    for record, *weights in zip(records[1:4], *(x[1].in_proj_weight.chunk(3) for x in (model, base)), strict=True):
        assert_matches_svd(record, *weights)
    model[2].weight.data -= base[2].weight.data
    assert 1 <= report["2"].update_norm / compute_jacobian_norm(model[2], (2, 120)) <= 1.002
    assert report["2"].intruder_count is None


@with_each_reference
@pytest.mark.parametrize("reparametrize", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_computed_weight_is_compared_as_applied(reparametrize, to_reference):
    plain = nn.Sequential(nn.Linear(12, 14))
    base, model = (nn.Sequential(reparametrize(x[0])).eval() for x in (perturb(plain), perturb(plain)))
    state = copy.deepcopy(model.state_dict())
    for reference in (base, plain):
        (record,) = audit(model, reference=to_reference(reference)).records()
        assert_matches_svd(record, model[0].weight, reference[0].weight)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_pruned_reference_uses_its_own_mask():
    base, model = nn.Linear(12, 14), nn.Linear(12, 14)
    for layer in (base, model):
        prune.random_unstructured(layer, "weight", 0.5)
    assert_matches_svd(audit(model, reference=base.state_dict()).records()[0], model.weight, base.weight)


def test_kronecker_sum_is_compared_with_dense_reference():
    model, base = nn.Sequential(KroneckerLinear(16, 36, 2)), nn.Sequential(nn.Linear(16, 36))
    assert_matches_svd(audit(model, reference=base).records()[0], model[0].weight, base[0].weight, 1e-5)


def test_large_kronecker_sum_gets_estimates(monkeypatch):
    monkeypatch.setattr(kronecker, "MAX_MATERIALIZED_ENTRIES", 100)
    base = KroneckerLinear(64, 64, 2)
    model = perturb(base)
    (record,) = audit(model, reference=base).records()
    assert record["update_norm_estimate"] == pytest.approx(compute_matrix_norm(model.weight - base.weight), rel=1e-3)
    assert audit(base, reference=copy.deepcopy(base)).layers[0].update_norm == 0


def test_table_sorts_by_change_and_figure_overlays_reference():
    weight = torch.diag(torch.tensor([3.0, 2.0, 1.0]))
    scales = {"same": (1, 1), "small": (101, 100), "zero": (1, 0), "large": (1.5, 1), "nan": (1, math.nan)}
    model, base = (nn.ModuleDict({k: create_linear(x[i] * weight) for k, x in scales.items()}) for i in range(2))
    report = audit(model, reference=base)
    assert [layer.name for layer in report] == list(scales)
    rows = [line.split() for line in str(report).splitlines()[1:6]]
    assert [(row[0], row[5]) for row in rows[2:]] == [("large", "50.00%"), ("small", "1.00%"), ("same", "0.00%")]
    assert [row[0] for row in rows[:2]] == ["zero", "nan"]
    assert (report["same"].intruder_count, report["zero"].intruder_count) == (0, 3)
    spectra, changes = report.plot().axes
    (overlay,) = (collection for collection in spectra.collections if collection.get_label() == "reference")
    large_outline = overlay.get_segments()[3]
    assert large_outline[large_outline[:, 1] < 3, 0].max() == pytest.approx(1 / 1.5, abs=1 / 40)
    assert [bar.get_width() for bar in changes.patches] == pytest.approx([0, 0.01, 0, 0.5, 0])


@with_each_reference
@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({}, "no readable weight for head"),
        ({"head": nn.Linear(4, 2, device="meta")}, "no readable weight for head"),
        ({"head": nn.Linear(4, 3)}, r"shape differs for head \(3x4, not 2x4\)"),
        ({"head": nn.Conv1d(4, 2, 1)}, r"head \(2x4x1, not 2x4\)"),
        ({"head": nn.Linear(4, 2), "pooler": nn.Linear(4, 4)}, "model lacks its pooler"),
    ],
)
def test_mismatched_reference_raises_unless_patterns_select_common_layers(others, message, to_reference):
    model = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
    reference = to_reference(nn.ModuleDict({"body": model.body, **others}))
    with pytest.raises(ValueError, match=message):
        audit(model, reference=reference)
    assert [layer.update_norm for layer in audit(model, exclude="head", reference=reference)] == [0]


def create_mlp():
    return nn.ModuleDict({"fc": nn.Linear(6, 8), "head": nn.Linear(8, 4)})


@with_each_reference
@pytest.mark.parametrize("is_model_nested", [False, True])
def test_layers_are_matched_under_prefix_of_either_side(is_model_nested, to_reference):
    inner, outer = create_mlp(), nn.ModuleDict({"wrapper": nn.ModuleDict({"net": create_mlp()})})
    model, reference = (outer, inner) if is_model_nested else (inner, outer)
    weights = [(x.weight, outer.wrapper.net[name].weight) for name, x in inner.items()]
    for record, pair in zip(audit(model, reference=to_reference(reference)).records(), weights, strict=True):
        assert_matches_svd(record, *(pair[::-1] if is_model_nested else pair))


@with_each_reference
def test_ambiguous_prefix_raises_unless_patterns_select_one(to_reference):
    model, base = nn.ModuleDict({"student": create_mlp(), "teacher": create_mlp()}), create_mlp()
    with pytest.raises(ValueError, match="does not match"):
        audit(base, include="fc", reference=to_reference(model))
    with pytest.raises(ValueError, match="does not match"):
        audit(model, reference=to_reference(base))
    records = audit(model, include="teacher", reference=to_reference(base)).records()
    assert_matches_svd(records[0], model.teacher.fc.weight, base.fc.weight)


def test_command_compares_lightning_checkpoint_with_pretrained_directory():
    model, base = create_mlp(), create_mlp()
    torch.save({"state_dict": model.state_dict(prefix="model."), "pytorch-lightning_version": "2"}, "last.ckpt")
    save_shards(base.state_dict())
    _, report = run_audit("last.ckpt", "--reference", "model")
    assert_matches_svd(report["layers"]["model.fc"], model.fc.weight, base.fc.weight)


@with_each_reference
def test_reference_that_shares_all_parameters_raises(to_reference):
    model = create_mlp()
    with pytest.raises(ValueError, match="deepcopy"):
        audit(model, reference=to_reference(model))


@with_each_reference
@pytest.mark.parametrize("is_copied", [False, True])
def test_peft_model_is_compared_with_base_that_it_was_built_from(is_copied, to_reference):
    peft = pytest.importorskip("peft")
    base = create_mlp()
    original = copy.deepcopy(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["fc"], modules_to_save=["head"]))
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * torch.randn_like(parameter)
    merged = copy.deepcopy(model).merge_and_unload()
    report = audit(model, reference=to_reference(original if is_copied else base))
    for name, suffix in {"fc": "", "head": ".modules_to_save.default"}.items():
        expected = compute_matrix_norm(merged[name].weight - original[name].weight)
        assert report[f"base_model.model.{name}{suffix}"].update_norm == pytest.approx(expected, rel=1e-5)


def test_path_is_not_accepted_as_reference():
    with pytest.raises(TypeError, match="`reference` must be"):
        audit(nn.Linear(2, 2), reference="base.pt")


@pytest.mark.parametrize("options", [(), ("--model", "tests.test_checkpoint_formats.TiedModel")])
@pytest.mark.parametrize("paths", [("tied.bin", "model"), ("model", "tied.bin")])
def test_command_compares_formats_that_store_ties_differently(paths, options):
    first, second = TiedModel(), TiedModel()
    torch.save(first.state_dict(), "tied.bin")
    save_shards({"embedding.weight": second.embedding.weight, "head.bias": second.head.bias})
    status, report = run_audit(paths[0], "--reference", paths[1], "--figure", "change.png", *options)
    weights = {"tied.bin": first.head.weight, "model": second.head.weight}
    assert status == 0 and report["layers"]
    for record in report["layers"].values():
        assert_matches_svd(record, *map(weights.get, paths))
    assert Path("change.png").stat().st_size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--reference other.safetensors", "no readable weight for fc. The model lacks its head."),
        ("--reference absent.pt", "No file absent.pt"),
        ("--reference other.safetensors --json other.safetensors", "would overwrite an input"),
        ("--device cuda:99", "`device` is 'cuda:99', but PyTorch finds only cpu"),
        ("--device gpu", "a name such as 'cpu', 'cuda'"),
    ],
)
def test_invalid_option_prints_one_line(options, message, capsys):
    torch.save({"fc.weight": torch.eye(2)}, "model.pt")
    safetensors.torch.save_file({"head.weight": torch.eye(2)}, "other.safetensors")
    assert main(["audit", "model.pt", *options.split()]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error


@pytest.mark.pretrained
def test_distilbert_fine_tune_matches_svd():
    from huggingface_hub import hf_hub_download

    names = ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilbert-base-uncased")
    tuned, base = (Path(hf_hub_download(name, "model.safetensors")) for name in names)
    status, report = run_audit(tuned.parent, "--reference", base.parent, "--include", "distilbert")
    assert (status, len(report["layers"])) == (0, 38)
    weights = [safetensors.torch.load_file(path) for path in (tuned, base)]
    for name, record in report["layers"].items():
        assert_matches_svd(record, *(state[f"{name}.weight"] for state in weights))

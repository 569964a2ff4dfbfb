import copy
import io
import json
import math
import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_spectral import KroneckerLinear, audit
from lightning_spectral.analysis import plots
from lightning_spectral.functional import moment_bound
from lightning_spectral.operators import kronecker
from tests.training import compute_jacobian_norm, compute_matrix_norm


def compute_singular_values(layer, features):
    double_layer = copy.deepcopy(layer).double().eval()
    with torch.no_grad():
        eye = torch.eye(features, dtype=torch.float64)
        return torch.linalg.svdvals(double_layer(eye) - double_layer(0 * eye))


def create_linear(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight)
    return layer


@pytest.mark.parametrize(
    "create_layer", [lambda: nn.Linear(36, 20), lambda: nn.Linear(36, 50), lambda: KroneckerLinear(36, 20)]
)
def test_matrix_measurements_match_svd(create_layer):
    layer = create_layer()
    expected = compute_singular_values(layer, 36)
    (layer_report,) = audit(layer)
    assert layer_report.shape == (layer.out_features, 36)
    torch.testing.assert_close(layer_report.singular_values, expected)
    assert expected[0] <= layer_report.bound <= expected[0] * (1 + 1e-8)
    assert layer_report.stable_rank == pytest.approx(float(expected.square().sum() / expected[0] ** 2))
    assert layer_report.ky_fan == pytest.approx({k: float(expected[:k].sum()) for k in (1, 8, 32)})
    assert layer_report.energy == pytest.approx({k: float(expected[:k].square().sum()) for k in (1, 8, 32)})
    moments = torch.stack([expected.pow(2 * k).sum() for k in (1, 2, 3)])
    expected_looseness = [float(moment_bound(moments[:k], len(expected)).sqrt() / expected[0]) for k in (1, 2, 3)]
    assert layer_report.moment_looseness == pytest.approx(expected_looseness)


def test_kronecker_certificates_are_reported_with_looseness():
    layer = KroneckerLinear(64, 36, summands=3)
    expected = compute_singular_values(layer, 64).cumsum(0)
    pairs = zip(layer.A.detach().double(), layer.B.detach().double(), strict=True)
    paired = sum(torch.outer(torch.linalg.svdvals(a), torch.linalg.svdvals(b)) for a, b in pairs)
    majorization = paired.flatten().sort(descending=True).values.cumsum(0)
    (record,) = audit(layer, ks=[1, 8]).records()
    for k in (1, 8):
        assert record[f"majorization_looseness_{k}"] == pytest.approx(float(majorization[k - 1] / expected[k - 1]))
        assert record[f"looseness_{k}"] == pytest.approx(record[f"certificate_{k}"] / float(expected[k - 1]))
        assert 1 <= record[f"looseness_{k}"] < record[f"majorization_looseness_{k}"]


def test_unproven_values_are_named_estimates_above_size_limit(monkeypatch):
    layer = KroneckerLinear(144, 144)
    expected = compute_singular_values(layer, 144)
    monkeypatch.setattr(kronecker, "MAX_MATERIALIZED_ENTRIES", 100)
    report = audit(layer, ks=[1, 8], caps=0.1)
    scalars = report.layers[0].scalars()
    plain = {key for key in scalars if not key.endswith("_estimate")}
    assert plain == {"bound", "cap", *(f"{m}certificate_{k}" for m in ("", "majorization_") for k in (1, 8))}
    assert scalars["ky_fan_8_estimate"] == pytest.approx(float(expected[:8].sum()), rel=1e-2)
    assert scalars["stable_rank_estimate"] == pytest.approx(float(expected.square().sum() / expected[0] ** 2), rel=1e-2)
    assert scalars["bound"] >= expected[0]
    assert "~ marks an estimate" in str(report)


@pytest.mark.parametrize(
    ("create_layer", "shape"),
    [
        (lambda: nn.Conv1d(3, 4, 5, padding=2), (3, 100)),
        (lambda: nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2), (2, 24, 24)),
        (lambda: nn.ConvTranspose1d(3, 2, 4, stride=2), (3, 100)),
    ],
)
def test_convolution_gets_its_operator_norm_and_no_ky_fan_sums(create_layer, shape):
    layer = create_layer()
    expected = compute_jacobian_norm(layer, shape)
    (layer_report,) = audit(layer)
    assert layer_report.norm == pytest.approx(expected, rel=0.02)
    assert expected <= layer_report.bound <= 1.02 * layer_report.norm
    assert layer_report.moment_looseness[0] >= layer_report.moment_looseness[2] >= 1
    assert not any(key.startswith(("ky_fan", "energy")) for key in layer_report.scalars())


def test_convolution_moments_match_smallest_exact_circular_grid():
    layer = nn.Conv1d(3, 4, 3).double()
    (layer_report,) = audit(layer)
    for order, looseness in enumerate(layer_report.moment_looseness, 1):
        squares = torch.linalg.svdvals(torch.fft.fft(layer.weight.detach(), 2 * order + 1).movedim(2, 0)).square()
        moments = torch.stack([squares.pow(k + 1).sum() for k in range(order)])
        assert looseness * layer_report.norm == pytest.approx(float(moment_bound(moments, squares.numel()).sqrt()))


def test_replicate_padding_reports_bound_and_estimate():
    layer = nn.Conv1d(2, 2, 3, padding=1, padding_mode="replicate")
    nn.init.ones_(layer.weight)
    scalars = audit(layer).layers[0].scalars()
    assert "spectral_norm" not in scalars
    assert scalars["spectral_norm_estimate"] == pytest.approx(6, rel=1e-3)
    assert scalars["bound"] >= max(compute_jacobian_norm(layer, (2, size)) for size in (1, 2, 9))


def test_packed_weights_are_reported_per_operator():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2), "gru": nn.GRUCell(5, 4)})
    blocks = [
        *model.attention.in_proj_weight.chunk(3),
        model.attention.out_proj.weight,
        *model.gru.weight_ih.chunk(3),
        *model.gru.weight_hh.chunk(3),
    ]
    report = audit(model)
    assert [layer.norm for layer in report] == pytest.approx([compute_matrix_norm(block) for block in blocks])
    assert report["attention.k_proj"].shape == (8, 8)


class Standardised(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight / self.weight.std(), self.bias)


def create_stale_pruned_layer():
    layer = prune.l1_unstructured(nn.Linear(7, 5), "weight", 0.5)
    layer.weight_orig.data.mul_(3)
    return layer


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: parametrizations.weight_norm(nn.Linear(7, 5)),
        lambda: parametrizations.spectral_norm(nn.Linear(7, 5), n_power_iterations=1),
        lambda: nn.utils.spectral_norm(nn.Linear(7, 5)),
        lambda: parametrizations.orthogonal(nn.Linear(7, 5)),
        lambda: Standardised(7, 5),
        create_stale_pruned_layer,
    ],
)
def test_computed_weight_is_audited_as_applied_without_side_effects(create_layer):
    layer = create_layer()
    state, rng_state = copy.deepcopy(layer.state_dict()), torch.get_rng_state()
    (layer_report,) = audit(layer)
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert layer.training
    assert layer_report.norm == pytest.approx(compute_matrix_norm(layer.eval()(torch.eye(7)) - layer.bias), rel=1e-5)


def test_every_weight_is_audited_or_listed_with_reason():
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(9, 4),
            "frozen": nn.Linear(4, 4).requires_grad_(False),
            "norm": nn.LayerNorm(4),
            "lazy": nn.LazyLinear(3),
            "head": nn.Linear(4, 9),
        }
    )
    report = audit(model, exclude="head")
    assert [layer.name for layer in report] == ["frozen"]
    reasons = {"embedding.weight": "include", "norm.weight": "LayerNorm", "lazy": "lazy", "head.weight": "excluded"}
    assert report.left_out.keys() == reasons.keys()
    for name, word in reasons.items():
        assert word in report.left_out[name]
        assert f"Left out ({report.left_out[name]}): {name}" in str(report)
    assert audit(model, include="embedding")["embedding"].norm == pytest.approx(
        compute_matrix_norm(model.embedding.weight)
    )


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize(
    ("weight", "norm", "stable_rank"),
    [(torch.zeros(4, 3), 0, 0), (torch.eye(5), 1, 5), (torch.ones(4, 9), 6, 1), (-torch.ones(1, 1), 1, 1)],
)
def test_numerical_edge_cases(weight, norm, stable_rank, scale):
    report = audit(create_linear(scale * weight))
    (layer_report,) = report
    assert layer_report.norm == pytest.approx(scale * norm, rel=1e-6, abs=0)
    assert layer_report.bound >= compute_matrix_norm(scale * weight)
    assert layer_report.stable_rank == pytest.approx(stable_rank)
    assert layer_report.moment_looseness[2] == pytest.approx(1, rel=1e-4)
    assert all(map(math.isfinite, layer_report.scalars().values()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_other_dtypes_are_exact_under_autocast(dtype):
    layer = create_linear(torch.randn(9, 14, dtype=dtype))
    with torch.autocast("cpu"):
        assert audit(layer).layers[0].norm == pytest.approx(compute_matrix_norm(layer.weight), rel=1e-10)


def test_bound_holds_when_summands_cancel():
    layer = KroneckerLinear(16, 16, summands=3).double()
    with torch.no_grad():
        layer.A[0] *= 1e-20
        layer.A[2], layer.B[2] = -layer.A[1], layer.B[1]
    assert audit(layer).layers[0].bound >= compute_matrix_norm(layer.A[0]) * compute_matrix_norm(layer.B[0])


@pytest.mark.parametrize("non_finite_value", [math.nan, -math.inf])
@pytest.mark.parametrize(
    "create_layer", [lambda: nn.Linear(4, 4), lambda: nn.Conv1d(2, 2, 3), lambda: KroneckerLinear(16, 16)]
)
def test_non_finite_weight_does_not_affect_other_reports(create_layer, non_finite_value):
    model = nn.Sequential(create_layer(), create_layer())
    expected_scalars = audit(model)["1"].scalars()
    next(model[0].parameters()).data.view(-1)[1] = non_finite_value
    report = audit(model)
    assert report["0"].status == "not finite"
    assert all(map(math.isnan, report["0"].scalars().values()))
    assert report["1"].scalars() == pytest.approx(expected_scalars)
    assert "not finite" in str(report)
    assert report.plot().axes[0].get_yticklabels()[0].get_text() == "0 (not finite)"


def test_caps_give_each_layer_status():
    model = nn.Sequential(*(create_linear(2 * torch.eye(3)) for _ in range(4)))
    report = audit(model, caps={"0": 2.1, "1": 2.0, "2": 1.9})
    assert [layer.status for layer in report] == ["proven", "unproven", "over", None]
    assert [layer.cap for layer in audit(model, caps=3)] == [3] * 4
    assert audit(model, include="0", caps={"0": 3, "1": 3})["0"].status == "proven"


def test_convolution_just_under_its_cap_is_proven():
    layer = nn.Conv1d(34, 34, 3)
    (uncapped,) = audit(layer)
    (capped,) = audit(layer, caps=uncapped.norm / 0.9899)
    assert capped.status == "proven"
    assert uncapped.norm <= capped.bound <= capped.cap < uncapped.bound


def test_records_are_serializable_and_printed_bound_is_rounded_up():
    report = audit(nn.Sequential(create_linear(1.23441 * torch.eye(2))))
    assert json.loads(json.dumps(report.records())) == report.records()
    assert report.records()[0]["norm"] == pytest.approx(1.23441)
    assert str(report).splitlines()[1].split()[:4] == ["0", "2x2", "1.234", "1.235"]


def test_figure_shows_norms_caps_and_escaped_names():
    name = "$\\frac{$ \x1b[2J\n"
    report = audit(nn.ModuleDict({name: nn.Linear(5, 5), "b": nn.Conv1d(2, 2, 3)}), caps={"b": 4.0})
    figure = report.plot()
    figure.savefig(io.BytesIO(), format="png")
    (axes,) = figure.axes
    assert list(axes.lines[0].get_xdata()) == [layer.norm for layer in report]
    assert [segment[0, 0] for segment in axes.collections[-1].get_segments()] == [4.0]
    assert figure.canvas.manager is None
    assert "$\\\\frac{$ \\x1b[2J\\n" in str(report).splitlines()[1]


@pytest.mark.parametrize("name", ["[red]a[/red] :smile:", "long " * 100 + "name"], ids=["markup", "long"])
def test_table_prints_names_as_plain_text(name, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    header, row, separator, *_ = str(audit(nn.ModuleDict({name: create_linear(torch.eye(2))}))).splitlines()
    assert header.startswith("layer".ljust(len(name)) + "  shape ")
    assert row.startswith(f"{name}  2x2 ")
    assert (len(row), separator) == (len(header), "")


def test_figure_of_large_model_keeps_its_highest_layers(monkeypatch):
    monkeypatch.setattr(plots, "MAX_ROWS", 2)
    (axes,) = audit(nn.Sequential(*(create_linear(size * torch.eye(2)) for size in (3, 1, 5, 2)))).plot().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["0", "2"]
    assert "2 highest of 4" in axes.get_xlabel()


def test_progress_goes_to_standard_error_on_request(capsys):
    audit(nn.Linear(2, 2))
    assert capsys.readouterr() == ("", "")
    audit(nn.Linear(2, 2), progress=True)
    output = capsys.readouterr()
    assert not output.out
    assert "Auditing" in output.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ks": [0]}, "`ks`"),
        ({"ks": []}, "`ks` is empty"),
        ({"include": "haed"}, "Nearest names: 'head'"),
        ({"include": []}, "`include` is empty"),
        ({"exclude": "*"}, "no supported layer"),
        ({"caps": math.nan}, "`caps`"),
        ({"caps": {"head": -1}}, "caps['head']"),
        ({"caps": {"haed": 1}}, "Nearest names: ['head']"),
        ({"model": nn.LazyLinear(3)}, "lazy"),
        ({"model": {"weight": torch.eye(2)}}, "torch.nn.Module"),
    ],
)
def test_invalid_input_is_named_in_error(arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        audit(**{"model": nn.ModuleDict({"head": nn.Linear(2, 2)}), **arguments})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_gives_same_report():
    model = nn.Sequential(nn.Linear(30, 20), nn.Conv2d(3, 4, 3), KroneckerLinear(64, 64))
    for cpu_report, cuda_report in zip(audit(model), audit(copy.deepcopy(model).cuda()), strict=True):
        assert cuda_report.scalars() == pytest.approx(cpu_report.scalars(), rel=0.02)


def test_tight_cap_is_proven_for_reflect_padding():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))
    (loose,) = audit(model)
    cap = min(0.9999 * loose.bound, 2 * 1.0102 * loose.norm)
    (layer,) = audit(model, caps=cap)
    assert layer.status == "proven" and 2 * layer.norm <= layer.bound <= cap

import argparse
import json
import math
import sys
from collections import defaultdict, deque
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch import Trainer
from PIL import Image
from torch import nn

from lightning_spectral import KroneckerLinear, MomentSharpCallback
from lightning_spectral.analysis.auditing import audit
from lightning_spectral.cli import main
from lightning_spectral.recipes import Classifier, ConvNet, DigitsData


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def run_audit(*options):
    status = main(["--traceback", "audit", *map(str, options), "--json", "report.json"])
    report = json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)
    return status, report | {"layers": {layer["name"]: layer for layer in report["layers"]}}


def compute_matrix_norm(matrix):
    return torch.linalg.matrix_norm(matrix.detach().double(), 2).item()


def compute_jacobian_norm(layer, shape):
    example = torch.zeros(shape, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(layer.double(), example, vectorize=True)
    return compute_matrix_norm(jacobian.reshape(-1, example.numel()))


class CodeExecutingObject:
    def __reduce__(self):
        return open, ("executed", "w")


class History(list):
    pass


SAVERS = {
    "state_dict": torch.save,
    "safetensors": safetensors.torch.save_file,
    "nested": lambda weights, path: torch.save({"model": weights, "optimizer": {0: {"m": torch.eye(2)}}}, path),
    "tuple": lambda weights, path: torch.save((weights, {"epoch": 1}), path),
    "history": lambda weights, path: torch.save(
        {
            "model": weights,
            "log": defaultdict(list, a=[1]),
            "last": deque([1, 2]),
            "losses": History([1.0, 0.5]),
            "args": AttributeDict(t=CodeExecutingObject()),
        },
        path,
    ),
    "compiled": lambda weights, path: torch.save({f"_orig_mod.{key}": x for key, x in weights.items()}, path),
    "lightning": lambda weights, path: torch.save(
        {
            "state_dict": weights,
            "pytorch-lightning_version": "2.5.0",
            "current_model_state": weights,
            "hyper_parameters": {
                "args": argparse.Namespace(out=Path("x")),
                "class_weight": torch.eye(2),
                "t": CodeExecutingObject(),
                "heads": nn.ModuleList([nn.ReLU()]),
            },
        },
        path,
    ),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_each_kind_of_file_gives_true_norms_and_runs_no_code(save, capsys):
    model = nn.Sequential(nn.Linear(12, 16), nn.LayerNorm(16), nn.Sequential(KroneckerLinear(16, 36, 2)))
    save(model.state_dict(), "weights.bin")
    status, report = run_audit("weights.bin")
    assert (status, report["passed"]) == (0, None)
    assert list(report["layers"]) == ["0", "2.0"]
    for name, layer in report["layers"].items():
        expected = compute_matrix_norm(model.get_submodule(name).weight)
        assert layer["spectral_norm"] == pytest.approx(expected, rel=1e-6)
        assert expected <= layer["bound"] <= 1.01 * expected
    assert not Path("executed").exists()
    printed = capsys.readouterr()
    assert "may be an embedding" in printed.out
    assert "Auditing" in printed.err


def test_several_models_in_one_file_keep_their_keys():
    torch.save({name: nn.Linear(3, 3).state_dict() for name in ("generator", "critic")}, "gan.pt")
    assert list(run_audit("gan.pt")[1]["layers"]) == ["generator", "critic"]


@pytest.mark.parametrize("options", [(), ("--config", "model.yaml")])
def test_every_copy_of_model_in_file_is_checked(options):
    arguments = {"embed_dim": 4, "num_heads": 1}
    Path("model.yaml").write_text(
        yaml.safe_dump({"model": {"class_path": "torch.nn.MultiheadAttention", "init_args": arguments}})
    )
    small = nn.MultiheadAttention(**arguments).state_dict()
    large = small | {"out_proj.weight": 9 * torch.eye(4)}
    files = {
        "ema.out_proj": {"state_dict": small, "ema": large, "confusion": torch.eye(2)},
        "members.1.out_proj": {"members": [small, large]},
        "net.out_proj" if not options else "out_proj": {f"net.{key}": value for key, value in large.items()},
    }
    for over, content in files.items():
        torch.save(content, "model.pt")
        status, report = run_audit("model.pt", "--max-norm", 5, *options)
        assert (status, [name for name, layer in report["layers"].items() if layer["status"] == "over"]) == (1, [over])


def test_packed_weights_are_split_as_in_real_model():
    layers = [nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2, kdim=4), nn.RNN(3, 4), nn.GRUCell(3, 4)]
    model = nn.ModuleList([*layers, nn.LSTM(3, 6, 2, bidirectional=True, proj_size=2)])
    torch.save(model.state_dict(), "packed.pt")
    norms = {name: layer["spectral_norm"] for name, layer in run_audit("packed.pt")[1]["layers"].items()}
    assert norms == pytest.approx({layer.name: layer.norm for layer in audit(model)})
    assert norms["0.k_proj"] == pytest.approx(compute_matrix_norm(model[0].in_proj_weight[8:16]))


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("geometry", [{}, {"stride": 2}, {"groups": 2}, {"dilation": 2, "stride": 3}])
def test_assumed_geometry_never_understates_zero_padded_convolution(kind, geometry):
    layer = kind(2, 4, 3, padding=1, **geometry)
    torch.save({"conv.weight": layer.weight.detach()}, "conv.pt")
    _, report = run_audit("conv.pt")
    expected = compute_jacobian_norm(layer, (1, 2, 10, 10))
    assert expected <= report["layers"]["conv"]["bound"] <= (math.inf if geometry else 1.15 * expected)
    assert "stride 1" in report["assumptions"][0]


def test_config_gives_real_geometry():
    arguments = {"in_channels": 3, "out_channels": 4, "kernel_size": 2, "stride": 2}
    layer = nn.Conv2d(**arguments)
    torch.save({f"module.{key}": x for key, x in layer.state_dict().items()}, "conv.pt")
    Path("full.yaml").write_text(yaml.safe_dump({"model": {"class_path": "torch.nn.Conv2d", "init_args": arguments}}))
    Path("bare.yaml").write_text(yaml.safe_dump({"model": arguments}))
    for options in (["--config", "full.yaml"], ["--config", "bare.yaml", "--model", "torch.nn.Conv2d"]):
        _, report = run_audit("conv.pt", *options)
        assert report["layers"]["Conv2d"]["spectral_norm"] == pytest.approx(
            compute_jacobian_norm(layer, (1, 3, 4, 4)), rel=1e-5
        )
        assert report["assumptions"] == []


def test_check_passes_just_above_norm_and_fails_just_below(capsys):
    model = nn.ModuleDict({"small": nn.Linear(4, 4), "large": nn.Linear(300, 200)})
    model.large.weight.data *= 5
    torch.save(model.state_dict(), "model.pt")
    norm = compute_matrix_norm(model.large.weight)
    assert run_audit("model.pt", "--max-norm", norm * 1.0001, "--figure", "spectra.png")[0] == 0
    assert Image.open("spectra.png").format == "PNG"
    status, report = run_audit("model.pt", "--max-norm", norm * 0.9999)
    assert (status, report["passed"], report["layers"]["large"]["status"]) == (1, False, "over")
    assert "FAILED, over the cap: large\n" in capsys.readouterr().err
    assert run_audit("model.pt", "--max-norm", norm * 0.9999, "--exclude", "l*")[0] == 0


@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_checkpoint_passes_its_training_cap(mode):
    network = ConvNet([6, 6], input_shape=(1, 8, 8), mean=[0.3], std=[0.4])
    trainer_options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(max_steps=5, callbacks=MomentSharpCallback(0.4, mode), **trainer_options)
    trainer.fit(Classifier(network, lr=0.03, kronecker="*.head"), DigitsData(val_size=0))
    assert run_audit(trainer.checkpoint_callback.best_model_path, "--max-norm", 0.4)[0] == 0


def test_convolution_passes_cap_one_percent_above_its_norm():
    model = nn.Sequential(nn.Conv2d(4, 4, 3))
    torch.save(model.state_dict(), "conv.pt")
    (layer,) = audit(model)
    assert run_audit("conv.pt", "--max-norm", layer.norm * 1.0102)[0] == 0
    assert run_audit("conv.pt", "--max-norm", layer.norm * 0.999)[0] == 1


@pytest.mark.parametrize(
    "weights",
    [
        {"odd.weight": torch.full((3, 3), math.nan)},
        {"odd.weight": torch.ones(3, 3, dtype=torch.int8)},
        {"odd.weight": torch.ones(3, 3).to(torch.float8_e4m3fn)},
        {"odd.weight": CodeExecutingObject()},
        nn.ModuleDict({"odd": nn.utils.spectral_norm(nn.Linear(3, 3))}).state_dict(),
        nn.ModuleDict({"odd": nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))}).state_dict(),
    ],
    ids=["nan", "int8", "float8", "object", "spectral_norm", "weight_norm"],
)
def test_weight_that_cannot_be_measured_fails_check(weights, capsys):
    torch.save({"fine.weight": torch.eye(3), **weights}, "model.pt")
    assert run_audit("model.pt", "--max-norm", 100)[0] == 1
    assert ": odd" in capsys.readouterr().err
    assert run_audit("model.pt", "--max-norm", 100, "--exclude", "odd")[0] == 0


def test_model_from_working_directory_measures_computed_weight(monkeypatch):
    Path("my_normed_model.py").write_text(
        "from torch import nn\n"
        "class Model(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.fc = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))\n"
    )
    model = nn.ModuleDict({"fc": nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))})
    model.fc.parametrizations.weight.original0.data *= 7
    torch.save(model.state_dict(), "model.pt")
    _, report = run_audit("model.pt", "--model", "my_normed_model.Model")
    del sys.modules["my_normed_model"]
    assert report["layers"]["fc"]["spectral_norm"] == pytest.approx(compute_matrix_norm(model.fc.weight))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.pt", "No file missing.pt"),
        (".", "is a directory"),
        ("empty.pt", "empty.pt is empty"),
        ("cut.pt", "cut.pt is truncated"),
        ("cut.safetensors", "cut.safetensors is truncated"),
        ("notes.txt", "not a Lightning, PyTorch or safetensors file"),
        ("module.pt", "state_dict"),
        ("old.pt", "the format of PyTorch before 1.6"),
        ("protocol1.pt", "safe unpickler rejects (Unsupported operand"),
        ("numbers.pt", "holds no state_dict"),
        ("table.pt", "named like a weight"),
        ("good.pt --max-norm nan", "--max-norm must be"),
        ("good.pt --max-norm 0", "--max-norm must be"),
        ("good.pt --include fd", "Nearest names: 'fc'"),
        ("good.pt --json good.pt", "would overwrite"),
        ("good.pt --json no/report.json", "directory that exists"),
        ("good.pt --figure spectra.doc", "must end in"),
        ("good.pt --config digits", "does not fit this Classifier: it lacks network."),
        ("good.pt --config notes.txt", "no `model` section"),
    ],
)
def test_invalid_input_prints_one_line(line, message, capsys):
    weights = {"fc.weight": torch.eye(30)}
    for name, content in {"good": weights, "module": nn.Linear(2, 2), "numbers": {"a": 1}}.items():
        torch.save(content, f"{name}.pt")
    torch.save({"table": torch.eye(2)}, "table.pt")
    torch.save(weights, "old.pt", _use_new_zipfile_serialization=False)
    torch.save(weights, "protocol1.pt", pickle_protocol=1)
    Path("empty.pt").touch()
    Path("notes.txt").write_text("Some notes, and no weights.")
    Path("cut.pt").write_bytes(Path("good.pt").read_bytes()[:-200])
    Path("cut.safetensors").write_bytes(safetensors.torch.save(weights)[:-200])
    assert main(["audit", *line.split()]) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error

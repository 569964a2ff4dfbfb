import inspect
import json
import subprocess
import sys

import lightning.pytorch.cli
import pytest
import pytorch_lightning.cli
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_spectral.cli import main
from lightning_spectral.cli.configs import find_recipes
from lightning_spectral.cli.training import CALLBACKS, SpectralCLI
from lightning_spectral.nn import KroneckerLinear
from lightning_spectral.recipes import Classifier
from tests.test_recipe_data import write_tree

PATTERNS = {
    "include": ["network.*", "0"],
    "exclude": "*.head",
    "split": {"*.qkv": ["query", "key", None]},
    "include_normalization": True,
}
ARGUMENTS = {
    "moment_sharp": {
        "max_norm": {"network.fc1": 1.5, "*.kron": "initial", "*": 3},
        "mode": "rescale",
        "order": 2,
        "moments": "exact",
        "probes": 5,
        "ema": 0.5,
        "alpha": 1e-5,
        "certify_every": 7,
        "clip_pretrained": True,
        "algorithm": "polynomial",
        "cuda_graph": True,
        "project_gradients": False,
        "max_update": 0.1,
        "scaling": "rms",
        "max_attention_logit": 50.0,
        **PATTERNS,
    },
    "ky_fan": {
        "ks": [1, 4],
        "alpha": 0.25,
        "targets": {4: 2.5},
        "weights": {1: 3},
        "certificate": "majorization",
        "cuda_graph": True,
        **PATTERNS,
    },
    "audit": {
        "every_n_steps": 3,
        "gradient_every_n_steps": 2,
        "ks": [2, 5],
        "lipschitz_input_shape": [1, 1, 8, 8],
        **PATTERNS,
    },
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", ["lightning-spectral"])
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # So that what seed_everything sets is undone.
        monkeypatch.setenv(name, "0")


@pytest.fixture
def build_cli(monkeypatch):
    """Runs `fit` up to the point where it would train."""
    built = []
    monkeypatch.setattr(SpectralCLI, "fit", lambda cli, **_: built.append(cli), raising=False)

    def run(*options):
        assert main(["--traceback", "fit", *map(str, options)]) == 0
        return built.pop()

    return run


def format_flags(prefix, arguments):
    return [f"--{prefix}.{name}={x if isinstance(x, str) else json.dumps(x)}" for name, x in arguments.items()]


def assert_callback_arguments(trainer):
    for key, arguments in ARGUMENTS.items():
        assert set(arguments) == set(inspect.signature(CALLBACKS[key]).parameters)
        (callback,) = [callback for callback in trainer.callbacks if type(callback) is CALLBACKS[key]]
        reference = CALLBACKS[key](**arguments)
        assert {name: getattr(callback, name) for name in arguments} == {n: getattr(reference, n) for n in arguments}


def test_every_callback_argument_as_flag_and_in_yaml(build_cli, tmp_path):
    assert_callback_arguments(
        build_cli(*(flag for key in ARGUMENTS for flag in format_flags(key, ARGUMENTS[key]))).trainer
    )
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(ARGUMENTS))
    assert_callback_arguments(build_cli("-c", "digits", "--config=mine.yaml").trainer)


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_every_callback_argument_in_custom_cli(package, tmp_path):
    class Model(package.LightningModule):
        pass

    flags = [
        flag
        for key, arguments in ARGUMENTS.items()
        for flag in (f"--trainer.callbacks+={CALLBACKS[key].__name__}", *format_flags("trainer.callbacks", arguments))
    ]
    listed = [
        {"class_path": f"lightning_spectral.{CALLBACKS[key].__name__}", "init_args": arguments}
        for key, arguments in ARGUMENTS.items()
    ]
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": listed}}))
    for args in (flags, ["--config", "mine.yaml"]):
        assert_callback_arguments(package.cli.LightningCLI(Model, args=args, run=False).trainer)


def test_later_values_replace_earlier_ones(build_cli):
    caps = ["--moment_sharp.max_norm", "{a.b: 1, '0': initial}", "--moment_sharp.max_norm"]
    assert build_cli(*caps, "initial").trainer.callbacks[0].max_norm == "initial"
    assert build_cli(*caps, "{c: 2}").trainer.callbacks[0].max_norm == {"c": 2}
    callbacks = build_cli(
        "--ky_fan=null", "--audit.include=0", "--trainer.callbacks+=LearningRateMonitor"
    ).trainer.callbacks
    names = [type(callback).__name__ for callback in callbacks]
    assert names[:3] == ["MomentSharpCallback", "TrueNormAuditCallback", "LearningRateMonitor"]
    assert callbacks[1].include == ("0",)


def test_demo_trains_reports_and_reloads(tmp_path, capsys):
    assert main(["fit", "--trainer.max_epochs=2", "--model.kronecker=network.fc1", "--model.summands=8"]) == 0
    printed = capsys.readouterr().out
    run = tmp_path / "lightning_logs/version_0"
    (checkpoint,) = run.glob("checkpoints/*.ckpt")
    assert printed.rstrip().endswith("tensorboard --logdir lightning_logs")
    assert str(checkpoint.relative_to(tmp_path)) in printed

    model = Classifier.load_from_checkpoint(checkpoint, weights_only=True)
    assert isinstance(model.network.fc1, KroneckerLinear)
    table = {line.split()[0]: line.split()[2:] for line in printed.splitlines() if line.startswith("network.")}
    assert list(table) == ["network.fc1", "network.kron", "network.head"]
    for name, (cap, bound, norm, status) in table.items():
        expected = torch.linalg.matrix_norm(model.get_submodule(name).weight.double(), 2).item()
        assert float(norm) == pytest.approx(expected, abs=1e-3)
        assert expected <= float(bound) <= float(cap) == 2
        assert status == "proven"
    tags = EventAccumulator(str(run)).Reload().Tags()["scalars"]
    assert {"moment_sharp", "ky_fan", "audit", "train", "val"} <= {tag.split("/")[0] for tag in tags}

    accuracy = float(printed.split("Validation accuracy: ")[1].split("%")[0]) / 100
    assert accuracy > 0.7
    for version, (command, tag) in enumerate([("validate", "val/accuracy"), ("test", "test/accuracy")], start=1):
        assert main([command, "--ckpt_path", str(checkpoint)]) == 0
        (event,) = EventAccumulator(f"lightning_logs/version_{version}").Reload().Scalars(tag)
        assert event.value == pytest.approx(accuracy, abs=1e-3 if command == "validate" else 0.1)


@pytest.mark.parametrize("recipe", ["cifar10-mlp", "cifar10-kronecker", "cifar10-convnet", "cifar10-resnet"])
def test_cifar_recipe_runs(recipe, tmp_path, capsys):
    smaller = {"mlp": "hidden=[16]", "kronecker": "width=16", "convnet": "channels=[4,4]", "resnet": "width=2"}
    data = [f"--data.root={write_tree(tmp_path / 'cifar', per_class=1)}", "--data.val_size=2"]
    network = f"--model.network.{smaller[recipe.removeprefix('cifar10-')]}"
    assert main(["--traceback", "fit", "--config", recipe, *data, network, "--trainer.max_epochs=1"]) == 0
    assert "true norm" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fot", "invalid choice: 'fot'"),
        ("fit --moment_sharp.max_norm 0", "`max_norm` must be a finite number above 0"),
        ("fit --moment_sharp.max_norm .nan", "`max_norm` must be a finite number above 0"),
        ("fit --moment_sharp.max_norm big", "moment_sharp.max_norm: Expected a float or one of ['initial']"),
        ("fit --moment_sharp.mode clamp", "moment_sharp.mode: Expected one of ['clip', 'rescale', 'penalty']"),
        ("fit --moment_sharp.include network.fc9", "matches no layer. Nearest names: 'network.fc1'"),
        ("fit --ky_fan.alhpa 1", "'alhpa'"),
        ("fit --config cifar10-mlp", "is not a directory. Point --data.root"),
        ("fit --config cifar10", "neither a file nor a recipe (cifar10-"),
        ("fit --config broken.yaml", "line 2"),
        ("fit --config after_key.yaml", "line 3: a no-break space"),
        ("fit --config indented.yaml", "line 2: a no-break space"),
        ("fit --trainer.accelerator quantum", "quantum"),
        ("test", "--ckpt_path"),
        ("test --ckpt_path broken.yaml", "broken.yaml is truncated"),
    ],
)
def test_invalid_input_prints_one_line(line, message, tmp_path, capsys):
    (tmp_path / "broken.yaml").write_text("trainer:\n\tmax_epochs: 1\n")
    (tmp_path / "after_key.yaml").write_text("# note:\xa0harmless\ntrainer:\n  max_epochs:\xa01\n", "utf-8")
    (tmp_path / "indented.yaml").write_text("trainer:\n\xa0\xa0max_epochs: 1\n", "utf-8")
    assert main(line.split()) == 2
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert len(error) < 300
    assert not list(tmp_path.rglob("*.ckpt"))


def test_help_names_every_recipe(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    printed = capsys.readouterr().out
    assert all(name in printed for name in [*find_recipes(), "validate", "audit"])


def test_package_imports_nothing_that_only_recipes_need():
    # Lightning's own imports load some of these wherever they are installed, so only ours are counted.
    script = """
import builtins
plain_import, asked = builtins.__import__, set()
def recording(name, globals=None, *rest, **named):
    if (globals or {}).get("__name__", "").startswith("lightning_spectral"):
        asked.add(name)
    return plain_import(name, globals, *rest, **named)
builtins.__import__ = recording
import sys
from lightning_spectral import *
print(*{name.partition(".")[0] for name in asked}, *(name for name in sys.modules if name.count(".") == 1))
"""
    loaded = set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
    assert {"torch", "lightning_spectral.callbacks"} <= loaded
    assert not loaded & {"torchvision", "sklearn", "matplotlib", "PIL", "jsonargparse", "lightning_spectral.recipes"}

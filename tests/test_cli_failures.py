"""Exit statuses, error messages and output files when a command fails."""

import argparse
import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from matplotlib.figure import Figure

from lightning_spectral.cli import main

AUDIT = ["audit", "model.pt", "--max-norm", "2"]
AUDIT_FUNCTION = "lightning_spectral.cli.auditing.audit"


class _PrivateError(Exception):
    pass


class WrapperTensor(torch.Tensor):
    __torch_dispatch__ = classmethod(lambda *arguments, **options: NotImplemented)


@pytest.fixture(autouse=True)
def save_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"fc.weight": torch.eye(3)}, "model.pt")


@pytest.mark.parametrize("flags", [[], ["--traceback"]])
@pytest.mark.parametrize(
    "error",
    [RuntimeError("x"), KeyError("x"), MemoryError(), ValueError("x"), BaseException(), SystemExit(1), SystemExit(0)],
    ids=repr,
)
def test_crash_during_audit_exits_with_2(error, flags, monkeypatch, capsys):
    monkeypatch.setattr(AUDIT_FUNCTION, Mock(side_effect=error))
    assert main([*flags, *AUDIT]) == 2
    lines = capsys.readouterr().err.splitlines()
    assert "Traceback (most recent call last):" in lines if flags else len(lines) == 1


def test_crash_message_names_error_type(monkeypatch, capsys):
    monkeypatch.setattr(AUDIT_FUNCTION, Mock(side_effect=_PrivateError("cause")))
    assert main(AUDIT) == 2
    assert " PrivateError: cause" in capsys.readouterr().err


def test_interrupt_exits_with_130(monkeypatch):
    monkeypatch.setattr(AUDIT_FUNCTION, Mock(side_effect=KeyboardInterrupt()))
    assert main(AUDIT) == 130


@pytest.mark.parametrize(("error", "expected_status"), [(RuntimeError, 2), (KeyboardInterrupt, 130)])
def test_crash_during_fit_does_not_exit_with_1(error, expected_status, monkeypatch):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr("lightning_spectral.recipes.Classifier.training_step", raise_error)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)  # Lightning ignores SIGINT after an interrupt.
    assert main(["fit", "--trainer.max_steps=1"]) == expected_status


def test_process_exits_with_2_under_traceback():
    command = [sys.executable, "-m", "lightning_spectral.cli", "--traceback", "audit", "missing.pt"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "FileNotFoundError" in result.stderr) == (2, True)


@pytest.mark.parametrize(("flag", "name"), [("--json", "report.json"), ("--figure", "spectra.png")])
def test_failed_write_keeps_existing_file(flag, name, capsys):
    resource = pytest.importorskip("resource")
    assert main([*AUDIT, flag, name]) == 0
    expected = Path(name).read_bytes()
    capsys.readouterr()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main([*AUDIT, flag, name])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    output = capsys.readouterr()
    assert (status, "Passed" in output.out, f"Cannot write {name}" in output.err) == (2, False, True)
    assert Path(name).read_bytes() == expected
    assert set(os.listdir()) == {"model.pt", name}


def test_failed_figure_writes_no_report(monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda *arguments, **options: 1 / 0)
    assert main([*AUDIT, "--json", "report.json", "--figure", "spectra.svg"]) == 2
    assert os.listdir() == ["model.pt"]


def test_output_permissions_and_links_match_direct_write():
    Path("reference").touch()
    Path("existing.json").touch()
    Path("existing.json").chmod(0o640)
    Path("link.json").symlink_to("existing.json")
    assert main([*AUDIT, "--json", "link.json", "--figure", "new.PDF"]) == 0
    assert Path("new.PDF").read_bytes().startswith(b"%PDF")
    assert Path("new.PDF").stat().st_mode == Path("reference").stat().st_mode
    assert stat.S_IMODE(Path("existing.json").stat().st_mode) == 0o640
    assert json.loads(Path("existing.json").read_text())["passed"]
    assert Path("link.json").is_symlink()


def test_report_is_written_into_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert main([*AUDIT, "--json", "pipe"]) == 0
        assert json.load(reader)["passed"]


@pytest.mark.parametrize(
    ("line", "expected_status", "expected_text"),
    [
        ("model.pt --include fd", 2, "Nearest names: 'fc'"),
        ("model.pt --exclude fc", 2, "no selected weight"),
        ("model.pt --json a.png --figure a.png", 2, "both name a.png"),
        ("model.safetensors.index.json", 2, "needs a `weight_map`"),
        ("subclass.pt", 2, "holds tensor subclasses"),
        ("root.pt", 0, "Model  3x3"),
        ("object.pt --config linear.yaml", 2, "pickled objects instead of tensors for weight"),
    ],
)
def test_output_names_no_internal_class(line, expected_status, expected_text, capsys):
    torch.save({"weight": torch.eye(3)}, "root.pt")
    torch.save({"weight": torch.Tensor._make_wrapper_subclass(WrapperTensor, (3, 3))}, "subclass.pt")
    torch.save({"state_dict": {"weight": argparse.Namespace(), "bias": torch.ones(3)}}, "object.pt")
    Path("model.safetensors.index.json").write_text('{"weight_map": {}}')
    Path("linear.yaml").write_text("model: {class_path: torch.nn.Linear, init_args: {in_features: 3, out_features: 3}}")
    assert main(["audit", *line.split()]) == expected_status
    output = "".join(capsys.readouterr())
    assert expected_text in output
    assert not re.search(r"\b_[A-Z]|PickledObject", output)

import copy
import math
import os

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_spectral.cli import main
from lightning_spectral.recipes import CharTransformer, LanguageModel, TextData
from lightning_spectral.recipes.optimization import ADAM_BETAS, MuonWithAdamW, compute_lr_factor
from lightning_spectral.recipes.text import MAX_FILE_BYTES, read_tokens
from tests.test_cli_training import use_temporary_directory  # noqa: F401

TEXT = "Où est le café?\nHere, sir.\n" * 40
SMALL_FIT = [
    "fit",
    "--config=shakespeare",
    *("--model.network.width=16", "--model.network.depth=1", "--data.context=8", "--data.batch_size=16"),
    *("--trainer.max_steps=20", "--trainer.val_check_interval=20", "--trainer.enable_progress_bar=false"),
]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "input.txt").write_text(TEXT, "utf-8")
    return tmp_path / "input.txt"


def create_network():
    return CharTransformer(width=8, depth=1, heads=2, context=8)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("saved_as", "read_as"), [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")]
)
def test_saved_form_does_not_change_tokens(path, newline, saved_as, read_as):
    path.write_text(TEXT, saved_as, newline=newline)
    assert read_tokens(path, read_as).tolist() == list(TEXT.encode())


def test_combining_accents_are_composed(path):
    path.write_text("cafe\u0301", "utf-8")
    assert read_tokens(path).tolist() == list("caf\xe9".encode())


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (b"", [], "input.txt is empty"),
        (b"\xef\xbb\xbf", [], "input.txt is empty"),
        (b"To be.\n", [], "input.txt is too short"),
        (TEXT.encode("utf-16"), [], "set --data.encoding"),
        (TEXT.encode("cp1252"), [], "not utf-8 text: invalid start byte at byte 1"),
        ("To be.".encode("utf-16-le"), [], "NUL characters"),
        (b"\x89PNG\r\n\x1a\n\0\0", [], "not utf-8 text"),
        (b"", ["--data.path=."], "is a directory"),
        (b"", ["--data.path=missing.txt"], "missing.txt does not exist"),
        (TEXT.encode(), ["--data.encoding=utf-9"], "not 'utf-9'"),
        (TEXT.encode(), ["--data.val_fraction=1"], "`val_fraction` must be"),
        (TEXT.encode(), ["--data.context=65"], "--model.network.context"),
        (TEXT.encode(), ["--model.network.heads=3"], "`heads` must divide"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gives_one_line(path, capsys, content, options, expected):
    path.write_bytes(content)
    assert main([*SMALL_FIT, *options]) == 2
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert expected in last_line


def test_oversized_file_is_rejected_unread(path, monkeypatch):
    os.truncate(path, MAX_FILE_BYTES + 1)
    monkeypatch.setattr(type(path), "read_text", None)
    with pytest.raises(ValueError, match="above the limit of 1,073,741,824"):
        read_tokens(path)


def test_splits_are_contiguous_and_targets_are_next_tokens(path):
    data, tokens = TextData(path, context=8, val_fraction=0.25), torch.tensor(list(TEXT.encode()))
    for split, expected in zip(data.splits.values(), tokens.tensor_split([len(tokens) * 3 // 4]), strict=True):
        inputs, targets = (torch.cat(windows) for windows in zip(*split, strict=True))
        assert len(expected) - 8 <= len(inputs) < len(expected)
        assert inputs.equal(expected[: len(inputs)])
        assert targets.equal(expected[1 : len(inputs) + 1])


def test_logits_do_not_depend_on_later_tokens():
    network, tokens = create_network(), torch.randint(256, (2, 8))
    torch.testing.assert_close(network(tokens)[:, :5], network(tokens[:, :5]))


def test_validation_loss_is_mean_over_held_out_tokens(path):
    model, data = LanguageModel(create_network()), TextData(path, context=8, batch_size=5)
    (metrics,) = Trainer(logger=False, devices=1, enable_progress_bar=False).validate(model, data, verbose=False)
    inputs, targets = map(torch.stack, zip(*data.splits["val"], strict=True))
    assert len(inputs) % 5
    assert metrics["val/loss"] == pytest.approx(F.cross_entropy(model(inputs).mT, targets).item(), rel=1e-5)


def test_schedule_warms_up_and_decays_to_zero():
    factors = [compute_lr_factor(step, 10, 0.2) for step in (0, 1, 2, 6, 10, 15)]
    assert factors == pytest.approx([0.5, 1, 1, 0.5, 0, 0])
    assert compute_lr_factor(0, 1) == 1


def test_combined_optimizer_matches_separate_ones_across_reload():
    """torch's Muon orthogonalizes in bfloat16, so the steps agree to a few percent."""
    network = create_network()
    expected, start = copy.deepcopy(network), copy.deepcopy(network)
    hidden, others = expected.split_parameters()
    assert len(hidden) == 6
    separate = [
        torch.optim.Muon(hidden, 0.01, 2.0, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 0.01, ADAM_BETAS, weight_decay=0),
    ]
    combined = MuonWithAdamW(*network.split_parameters(), 0.01, 2.0)
    for _ in range(3):
        for actual, reference in zip(network.parameters(), expected.parameters(), strict=True):
            actual.grad = reference.grad = torch.randn_like(actual)
        for optimizer in (combined, *separate):
            optimizer.step()
        state, combined = combined.state_dict(), MuonWithAdamW(*network.split_parameters(), 1.0, 0.0)
        combined.load_state_dict(state)
    for actual, reference, initial in zip(*(x.parameters() for x in (network, expected, start)), strict=True):
        assert (actual - reference).norm() < 0.03 * (reference - initial).norm()
    torch.testing.assert_close(network.split_parameters()[1], others, rtol=0, atol=0)


def test_combined_optimizer_runs_global_hooks_once():
    optimizer, stepped = MuonWithAdamW(*create_network().split_parameters(), 0.01, 0.0), []
    with register_optimizer_step_post_hook(lambda each, *_: stepped.append(each)):
        optimizer.step()
    assert stepped == [optimizer]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_recipe_trains_under_rms_caps_and_resumes(path, capsys, optimizer):
    options = [f"--model.optimizer={optimizer}", "--moment_sharp.max_norm=1", "--moment_sharp.scaling=rms"]
    assert main(["--traceback", *SMALL_FIT, *options]) == 0
    assert float(capsys.readouterr().out.split("Validation loss: ")[1].split()[0]) < math.log(256) - 1
    (checkpoint,) = path.parent.rglob("*step=20.ckpt")
    assert main(["--traceback", "validate", f"--ckpt_path={checkpoint}"]) == 0
    assert main(["--traceback", "fit", f"--ckpt_path={checkpoint}", "--trainer.max_steps=40"]) == 0
    (checkpoint,) = path.parent.rglob("*step=40.ckpt")
    block = LanguageModel.load_from_checkpoint(checkpoint, weights_only=True).network.blocks[0]
    for layer, cap in ((block.up, 2), (block.down, 0.5)):
        assert 0.8 * cap < torch.linalg.matrix_norm(layer.weight.double(), 2) <= cap


@pytest.mark.parametrize(
    ("option", "step_count"),
    [("max_steps=3", 3), ("max_steps=23", 23), ("max_epochs=1", 9), ("limit_val_batches=0", 20)],
)
def test_last_step_is_validated_and_saved(path, capsys, option, step_count):
    assert main(["--traceback", *SMALL_FIT, f"--trainer.{option}"]) == 0
    output = capsys.readouterr().out
    (checkpoint,) = path.parent.rglob("*.ckpt")
    assert checkpoint.name.endswith(f"step={step_count}.ckpt")
    if option != "limit_val_batches=0":
        model = LanguageModel.load_from_checkpoint(checkpoint, weights_only=True)
        windows = TextData(path, context=8).splits["val"]
        expected = model.compute_loss(windows.__getitems__(list(range(len(windows))))).item()
        assert float(output.split("Validation loss: ")[1].split()[0]) == pytest.approx(expected, abs=1e-3)

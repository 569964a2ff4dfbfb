"""`audit --max-norm` passes only if every weight matrix is measured or excluded."""

import argparse
import copy
import enum
import itertools
import json
import re
import shlex
from collections import deque, namedtuple
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn
from torch.nn.utils import prune

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, SpectralController, TrueNormAuditCallback
from lightning_spectral.cli import main
from lightning_spectral.cli.configs import find_recipes
from tests.test_recipe_data import write_tree
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer

Pair = namedtuple("Pair", ["step", "weights"])
Role = enum.Enum("Role", ["TEACHER"])


class Configured(nn.Module):
    """Returns a copy of ``Configured.model``, so that ``--model`` can build any module."""

    model = None

    def __new__(cls):
        return copy.deepcopy(cls.model)


class LoraLinear(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.lora_A, self.lora_B = nn.Parameter(torch.ones(1, 4)), nn.Parameter(torch.ones(4, 1))

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.weight + self.lora_B @ self.lora_A)


class ShadowAverage(pl.Callback):
    state_key = "ShadowAverage[0]"

    def state_dict(self):
        return {"version": 1, "decay": 0.9, "shadow_params": [create_large_matrix()]}


def create_large_matrix():
    return 9 * torch.eye(4)


def create_linear(norm=0.5):
    layer = nn.Linear(4, 4)
    nn.init.orthogonal_(layer.weight, norm)
    return layer


def create_model(norm=0.5, **modules):
    return nn.ModuleDict({"fc": create_linear(norm), **modules})


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_check(capsys):
    def run(path, *options, cap=1):
        """The JSON report and the suggested flags, after asserting that all three verdicts agree."""
        capsys.readouterr()
        status = main(["audit", str(path), "--max-norm", str(cap), "--json", "report.json", *options])
        output = capsys.readouterr()
        assert status in (0, 1), output.err
        report = json.loads(Path("report.json").read_text())
        assert report["passed"] == ("Passed" in output.out) == ("FAILED" not in output.err) == (status == 0)
        assert report["unmeasured"].keys() <= report["left_out"].keys()
        flags = re.search(r"add: (--exclude .*)", output.err)
        return report, shlex.split(flags[1]) if flags else []

    return run


@pytest.fixture
def assert_fails_until_excluded(run_check):
    def check(path, *options, cap=1):
        report, flags = run_check(path, *options, cap=cap)
        assert not report["passed"]
        assert flags
        excluded_report, _ = run_check(path, *options, *flags, cap=cap)
        assert excluded_report["passed"]
        assert get_layer_names(excluded_report, "proven") == get_layer_names(report, "proven") != []
        return report, flags

    return check


@pytest.fixture
def configure_model(monkeypatch):
    def configure(model):
        monkeypatch.setattr(Configured, "model", model)
        return "--model", f"{__name__}.Configured"

    return configure


def get_layer_names(report, status):
    return [layer["name"] for layer in report["layers"] if layer["status"] == status]


def create_cyclic_object():
    owner = argparse.Namespace(table=create_large_matrix())
    owner.child = argparse.Namespace(parent=owner)
    return owner


EXTRA_ENTRIES = {
    "module": (lambda: create_linear(9), "extra.weight"),
    "module_dict": (lambda: create_model(9), "extra.fc.weight"),
    "parameter_list": (lambda: nn.ParameterList([create_large_matrix()]), "extra.0"),
    "shadow_params": (lambda: {"decay": 0.9, "shadow_params": [create_large_matrix()]}, "extra.shadow_params.0"),
    "integer_keys": (lambda: {7: create_large_matrix()}, "extra.7"),
    "enum_keys": (lambda: {Role.TEACHER: create_large_matrix()}, "extra.0"),
    "tensor": (create_large_matrix, "extra"),
    "raw_parameter": (lambda: {"proj": create_large_matrix()}, "extra.proj"),
    "row_vector": (lambda: {"proj": torch.ones(1, 81)}, "extra.proj"),
    "deque": (lambda: deque([create_large_matrix()], maxlen=2), "extra.0"),
    "named_tuple": (lambda: Pair(1, create_large_matrix()), "extra.1"),
    "cyclic_object": (create_cyclic_object, "extra.table"),
    "numpy": (lambda: 9 * np.eye(4), "extra"),
    "sparse": (lambda: [create_large_matrix().to_sparse()], "extra.0"),
    "packed_bytes": (lambda: {"blocks": torch.ones(2, 4, 4, dtype=torch.uint8)}, "extra.blocks"),
    "flat_parameter": (lambda: {"_flat_param": torch.ones(16)}, "extra._flat_param"),
    "numbered_flat_parameter": (lambda: {"flat_param_0": torch.ones(16)}, "extra.flat_param_0"),
    "packed_vector": (lambda: {"fc.weight": torch.ones(8, dtype=torch.uint8)}, "extra.fc.weight"),
    "optimizer_with_average": (
        lambda: {"state": {}, "param_groups": [], "ema": (create_large_matrix(),)},
        "extra.ema.0",
    ),
}


@pytest.mark.parametrize("is_configured", [False, True])
@pytest.mark.parametrize("container", [{}, {"pytorch-lightning_version": "2.6.0"}], ids=["torch", "lightning"])
@pytest.mark.parametrize(("create_entry", "name"), EXTRA_ENTRIES.values(), ids=EXTRA_ENTRIES)
def test_tensor_beside_state_dict_fails(
    create_entry, name, container, is_configured, configure_model, assert_fails_until_excluded
):
    model = create_model()
    torch.save({"extra": create_entry(), "state_dict": model.state_dict(), **container}, "model.pt")
    report, flags = assert_fails_until_excluded("model.pt", *(configure_model(model) if is_configured else ()))
    assert list(report["unmeasured"]) == [name]
    assert flags == ["--exclude", "extra"]


def test_state_dicts_under_integer_keys_are_measured(run_check):
    torch.save({"snapshots": {10: create_model().state_dict(), 20: create_model(3).state_dict()}}, "model.pt")
    report, _ = run_check("model.pt")
    norms = {layer["name"]: layer["spectral_norm"] for layer in report["layers"]}
    assert norms == pytest.approx({"snapshots.10.fc": 0.5, "snapshots.20.fc": 3}, rel=1e-5)
    assert not report["passed"]


@pytest.mark.parametrize(
    "name",
    [
        "proj",
        "fc.proj",
        "w_v",
        "f*",
        "f?",
        "f[c]",
        "[",
        "-x",
        "--json",
        "it's $HOME",
        "a\nb\x1b",
        "é",
        "train.w",
        "a..b",
    ],
)
def test_printed_flag_excludes_only_that_tensor(name, assert_fails_until_excluded):
    torch.save({**create_model().state_dict(), "w_g": torch.ones(4), name: create_large_matrix()}, "model.pt")
    report, _ = assert_fails_until_excluded("model.pt")
    assert list(report["unmeasured"]) == [name]


def test_printed_flags_use_wildcard_only_if_it_matches_no_checked_layer(assert_fails_until_excluded):
    weights = {f"h.{index}.fc.weight": torch.eye(2) / 2 for index in range(12)}
    weights |= {f"h.{index}.{name}": create_large_matrix() for index in range(12) for name in ("proj", "gate")}
    torch.save(weights | {"h.0.mlp.gate.weight": torch.eye(2) / 2}, "model.pt")
    _, flags = assert_fails_until_excluded("model.pt")
    assert flags[1::2] == ["h.*.proj", *(f"h.{index}.gate" for index in range(12))]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "keys",
    [
        ("a.weight", "_orig_mod.a.weight"),
        ("a.weight", "a..weight"),
        ("weight", ".weight"),
        ("a.q_weight", "a.q.weight"),
    ],
)
def test_name_collision_does_not_hide_weight(keys, order, run_check):
    weights = dict(zip(keys, [create_large_matrix(), torch.eye(4) / 2][::order], strict=True))
    torch.save(create_model().state_dict() | weights, "model.pt")
    assert not run_check("model.pt")[0]["passed"]


def test_pattern_that_matches_only_tensor_name_does_not_exclude_layer(run_check):
    torch.save({"fc.weight": create_large_matrix(), "offset": torch.eye(2)}, "model.pt")
    assert get_layer_names(run_check("model.pt", "--exclude", "*t")[0], "over") == ["fc"]


@pytest.mark.parametrize("is_configured", [False, True])
def test_stacked_experts_fail(is_configured, configure_model, run_check):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    model = transformers.MixtralModel(transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2))
    experts = model.layers[1].mlp.experts.down_proj.data.mul_(100)
    assert max(map(compute_matrix_norm, experts)) > 1
    torch.save(model.state_dict(), "model.pt")
    options = configure_model(model) if is_configured else ()
    report, flags = run_check("model.pt", *options)
    assert get_layer_names(report, "over") == [f"layers.1.mlp.experts.down_proj.{i}" for i in range(len(experts))]
    assert not report["passed"]
    assert run_check("model.pt", *options, *flags, "--exclude", "layers.1.mlp.experts")[0]["passed"]


@pytest.mark.parametrize("shape", [(4, 6, 5), (1, 6, 5), (4, 1, 5), (4, 6, 1), (3, 2, 4, 5), (3, 4, 1, 1), (2,) * 5])
@pytest.mark.parametrize("kind", ["random", "cancelling", "single"])
def test_convolution_reading_bounds_every_stacked_matrix(shape, kind, run_check):
    stack = torch.randn(shape)
    if kind == "cancelling":
        stack -= stack.mean(max(range(len(shape)), key=shape.__getitem__), keepdim=True)
    elif kind == "single":
        stack[1:] = 0
    axis_pairs = itertools.combinations(range(stack.ndim), 2)
    expected = max(torch.linalg.matrix_norm(stack.double(), 2, axes).max().item() for axes in axis_pairs)
    torch.save({"layer.weight": stack}, "model.pt")
    report, _ = run_check("model.pt", cap=0.9999 * expected)
    assert report["layers"][0]["bound"] >= expected
    assert not report["passed"]


@pytest.mark.parametrize("is_configured", [False, True])
@pytest.mark.parametrize("options", [(), ("--exclude", "*.lora_?"), ("--include", "*.base_layer", "--include", "*.fc")])
def test_lora_layer_over_cap_fails(options, is_configured, configure_model, run_check, assert_fails_until_excluded):
    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["query"])
    model = peft.inject_adapter_in_model(config, nn.ModuleDict({"net": create_model(query=create_linear())}))
    for factor in (model.net.query.lora_A, model.net.query.lora_B):
        nn.init.orthogonal_(factor["default"].weight, 0.9)
    assert compute_matrix_norm(model.net.query(torch.eye(4)) - model.net.query(torch.zeros(4))) > 5
    torch.save(model.state_dict(), "model.pt")
    configuration = configure_model(model) if is_configured else ()
    is_measured = is_configured and not options
    report, flags = (run_check if is_measured else assert_fails_until_excluded)("model.pt", *options, *configuration)
    assert not report["passed"]
    assert get_layer_names(report, "proven") == ["net.fc"]
    assert get_layer_names(report, "over") == (["net.query"] if is_measured else [])
    assert flags == ([] if is_measured else ["--exclude", "net.query"])


@pytest.mark.parametrize(
    "keys",
    [
        ("q.weight", "q.lora_A", "q.lora_B"),
        ("q.weight", "q.lora_a.weight", "q.lora_b.weight"),
        ("q.weight", "q.lora.down.weight", "q.lora.up.weight"),
        ("q.weight", "q.adapter.linear_in.weight", "q.adapter.linear_out.weight"),
        ("q.weight", "q.down.weight", "q.up.weight"),
        ("q.base_layer.weight",),
        ("processor.to_q_lora.down.weight",),
        ("lora_unet_to_q.lora_down.weight",),
    ],
)
def test_other_adapter_layouts_fail(keys, assert_fails_until_excluded):
    torch.save(create_model().state_dict() | {key: torch.eye(4) / 2 for key in keys}, "model.pt")
    assert set(assert_fails_until_excluded("model.pt")[0]["unmeasured"]) == set(keys)


@pytest.mark.parametrize(
    "path", ["flora", "mlp.up", "adapter.fc", "encoder.adapter", "lora_model.fc", "base_model.model.fc"]
)
def test_layer_with_adapter_like_name_passes(path, run_check):
    torch.save(create_model().state_dict() | {f"{path}.weight": torch.eye(4) / 2}, "model.pt")
    assert run_check("model.pt")[0]["passed"]


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules=["query"], modules_to_save=["fc"]),
        peft.OFTConfig(r=0, oft_block_size=2, target_modules=["query"], modules_to_save=["fc"]),
        peft.FourierFTConfig(n_frequency=2, target_modules=["query"], modules_to_save=["fc"]),
    ],
    ids=["lora", "oft", "fourier"],
)
def test_adapter_only_file_fails(config, assert_fails_until_excluded):
    model = peft.get_peft_model(create_model(query=create_linear(9)), config)
    model.save_pretrained("saved")
    torch.save(peft.get_peft_model_state_dict(model), "renamed.pt")
    copies = {name: peft.get_peft_model_state_dict(copy.deepcopy(model)) for name in ("model", "ema")}
    torch.save(copies, "averaged.pt")
    for path in ("saved/adapter_model.safetensors", "renamed.pt", "averaged.pt"):
        assert "missing-base" in assert_fails_until_excluded(path, cap=2)[0]["unmeasured"]


def test_file_of_only_adapters_fails_with_nothing_to_check(capsys):
    peft.get_peft_model(create_model(), peft.LoraConfig(r=2, target_modules=["fc"])).save_pretrained(".")
    assert main(["audit", "adapter_model.safetensors", "--max-norm", "100"]) == 1
    assert "Nothing would be left to check after: --exclude base_model" in capsys.readouterr().err


def create_index(*file_names):
    return json.dumps({"weight_map": {f"layer{index}.weight": name for index, name in enumerate(file_names)}})


@pytest.mark.parametrize("options", [(), ("--include", "fc")])
@pytest.mark.parametrize(
    ("file_name", "siblings"),
    [
        ("model-00001-of-00002.safetensors", {}),
        ("first.bin", {"model.bin.index.json": create_index("first.bin", "second.bin")}),
        ("first.bin", {"model.bin.index.json": create_index("first.bin", "second.bin")[:-5]}),
        ("consolidated.00.pth", {"consolidated.01.pth": ""}),
        ("mp_rank_01_model_states.pt", {"mp_rank_00_model_states.pt": ""}),
    ],
)
def test_one_shard_fails(file_name, siblings, options, assert_fails_until_excluded):
    safetensors.torch.save_file(create_model().state_dict(), file_name)
    for name, text in siblings.items():
        Path(name).write_text(text)
    Path("link").symlink_to(file_name)
    for path in (file_name, "link"):
        assert assert_fails_until_excluded(path, *options)[1] == ["--exclude", "other-shards"]


@pytest.mark.parametrize(
    ("file_name", "siblings"),
    [
        ("model-00001-of-00001.safetensors", {"a.index.json": create_index("model-00001-of-00001.safetensors")}),
        ("merged.bin", {"model.bin.index.json": create_index("first.bin", "second.bin"), "other.index.json": "[]"}),
        ("consolidated.00.pth", {}),
        ("epoch_1.pt", {"epoch_2.pt": ""}),
    ],
)
def test_complete_file_passes(file_name, siblings, run_check):
    safetensors.torch.save_file(create_model().state_dict(), file_name)
    for name, text in siblings.items():
        Path(name).write_text(text)
    assert run_check(file_name)[0]["passed"]


def test_configured_model_fails_on_every_weight_that_is_left_out(configure_model, assert_fails_until_excluded):
    block = create_model(embedding=nn.Embedding(4, 4), bilinear=nn.Bilinear(4, 4, 4))
    block.proj = nn.Parameter(create_large_matrix())
    block.register_buffer("stored", create_large_matrix())
    block.register_buffer("unsaved", create_large_matrix(), persistent=False)
    block.register_buffer("indices", torch.ones(4, 4, dtype=torch.int64))
    model = create_model(block=block, other=nn.Embedding(4, 4))
    torch.save(model.state_dict(), "model.pt")
    expected = {f"block.{name}" for name in ("proj", "stored", "unsaved", "embedding.weight", "bilinear.weight")}
    report, _ = assert_fails_until_excluded("model.pt", *configure_model(model))
    assert report["unmeasured"].keys() == expected | {"other.weight"}
    report, _ = assert_fails_until_excluded("model.pt", *configure_model(model), "--include", "block")
    assert report["unmeasured"].keys() == expected


def test_configured_model_measures_named_embeddings_and_adapters_in_forward(configure_model, run_check):
    model = nn.ModuleDict({"embedding": nn.Embedding(4, 4), "adapted": LoraLinear()})
    torch.save(model.state_dict(), "model.pt")
    report, _ = run_check("model.pt", *configure_model(model), "--include", "*", cap=100)
    expected = {
        "embedding": compute_matrix_norm(model.embedding.weight),
        "adapted": compute_matrix_norm(model.adapted(torch.eye(4))),
    }
    assert {layer["name"]: layer["spectral_norm"] for layer in report["layers"]} == pytest.approx(expected, rel=1e-5)
    assert report["passed"]


def test_include_selects_raw_parameters(run_check):
    torch.save({**create_model().state_dict(), "proj": create_large_matrix()}, "model.pt")
    assert run_check("model.pt", "--include", "fc")[0]["passed"]
    assert list(run_check("model.pt", "--include", "fc", "--include", "proj")[0]["unmeasured"]) == ["proj"]


def test_tied_embedding_and_pruning_mask_are_covered_by_their_layers(configure_model, run_check):
    model = create_model(embedding=nn.Embedding(4, 4), pruned=prune.identity(create_linear(), "weight"))
    model.pruned.weight = model.pruned.weight.detach()
    model.embedding.weight = model.fc.weight
    torch.save(model.state_dict(), "model.pt")
    assert run_check("model.pt", *configure_model(model))[0]["passed"]
    assert not run_check("model.pt", *configure_model(model), "--exclude", "fc")[0]["passed"]


def test_optimizer_state_and_hyperparameters_pass(run_check):
    model = create_model(attention=nn.MultiheadAttention(4, 1, add_bias_kv=True))
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).mul(1000).backward()
    optimizer.step()
    content = {
        "pytorch-lightning_version": "2.6.0",
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "optimizer": optimizer.state_dict()["state"],
        "pickled_optimizer": optimizer,
        "hyper_parameters": {"costs": create_large_matrix(), "network": model},
    }
    torch.save(content, "model.pt")
    assert run_check("model.pt", cap=3)[0]["passed"]
    content["hyper_parameters"]["teacher"] = create_linear(9)
    torch.save(content, "model.pt")
    assert list(run_check("model.pt", cap=3)[0]["unmeasured"]) == ["hyper_parameters.teacher.weight"]


@pytest.mark.parametrize("is_configured", [False, True])
@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_plain_loop_checkpoint_passes_without_flags(mode, is_configured, configure_model, run_check):
    model = nn.Sequential(nn.Linear(96, 128), nn.Linear(128, 96))
    options = configure_model(copy.deepcopy(model)) if is_configured else ()
    optimizer = torch.optim.Adam(model.parameters())
    with SpectralController(model, optimizer, max_norm=1.0, mode=mode) as controller:
        for _ in range(3):
            model(torch.randn(8, 96)).square().sum().backward()
            optimizer.step()
        controller.certify_weights()
        state = controller.state_dict()
    content = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    for extra in ({"controller": state}, {"extras": [{"spectral": state}]}):
        torch.save(content | extra, "model.pt")
        assert get_layer_names(run_check("model.pt", *options)[0], "proven") == ["0", "1"]
        assert run_check("model.pt", *options)[0]["passed"]
    torch.save(content | {"controller": state | {"ema": create_model(9).state_dict()}}, "model.pt")
    assert not run_check("model.pt")[0]["passed"]


@pytest.mark.parametrize("name", ["_flat_param", "block.flat_param_0", "packed.weight"])
def test_flattened_weight_in_state_dict_fails(name, assert_fails_until_excluded):
    dtype = torch.uint8 if name == "packed.weight" else torch.float32
    torch.save(create_model().state_dict() | {name: torch.ones(16, dtype=dtype)}, "model.pt")
    assert list(assert_fails_until_excluded("model.pt")[0]["unmeasured"]) == [name]


@pytest.mark.parametrize("is_configured", [False, True])
@pytest.mark.parametrize("is_swa", [False, True])
def test_averaged_checkpoint_checks_both_copies(is_swa, is_configured, configure_model, run_check):
    model = Regression(nn.Sequential(nn.Linear(12, 96), nn.Linear(96, 96), nn.Linear(96, 6)))
    options = ("--exclude", "net.2", *(configure_model(copy.deepcopy(model)) if is_configured else ()))
    averager = StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1) if is_swa else WeightAveraging()
    callbacks = MomentSharpCallback(0.3, exclude="net.2"), KyFanCertificateCallback(), TrueNormAuditCallback()
    fitted = create_trainer(averager, *callbacks, max_epochs=2, enable_checkpointing=True)
    fitted.fit(model, create_loader(batches=3))
    path = fitted.checkpoint_callback.best_model_path
    assert run_check(path, *options, cap=0.3)[0]["passed"]

    checkpoint = torch.load(path)
    prefix = "callbacks.StochasticWeightAveraging.average_model_state" if is_swa else "current_model_state"
    weights = checkpoint
    for key in prefix.split("."):
        weights = weights[key]
    weights["net.1.weight"] = torch.eye(96)
    torch.save(checkpoint, "edited.ckpt")
    for selection in ((), ("--include", "net.1")):
        report, _ = run_check("edited.ckpt", *options, *selection, cap=0.3)
        assert get_layer_names(report, "over") == [f"{prefix}.net.1"]


def test_average_in_another_callback_fails(assert_fails_until_excluded):
    fitted = create_trainer(ShadowAverage(), MomentSharpCallback(1.0), max_steps=1, enable_checkpointing=True)
    fitted.fit(Regression(), create_loader())
    report, _ = assert_fails_until_excluded(fitted.checkpoint_callback.best_model_path)
    assert list(report["unmeasured"]) == ["callbacks.ShadowAverage[0].shadow_params.0"]


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("data/*.ckpt")), ids=lambda path: path.stem)
def test_earlier_callback_state_formats_pass(path, run_check):
    assert run_check(path, cap=100)[0]["passed"]


@pytest.mark.parametrize("recipe", find_recipes())
def test_recipe_checkpoint_passes_without_flags(recipe, tmp_path, run_check):
    options = ["--trainer.max_epochs=1", "--trainer.check_val_every_n_epoch=1", "--audit=null"]
    if recipe == "shakespeare":
        (tmp_path / "input.txt").write_text("To be, or not to be.\n" * 40)
        options += ["--trainer.val_check_interval=1"]
    elif recipe != "digits":
        options += [f"--data.root={write_tree(tmp_path / 'cifar', per_class=1)}", "--data.val_size=2"]
    assert main(["--traceback", "fit", "--config", recipe, *options]) == 0
    (path,) = tmp_path.rglob("*.ckpt")
    embedding_options = ("--include", "*") if recipe == "shakespeare" else ()  # A model's embeddings count if named.
    for model_options in ((), ("--config", "lightning_logs/version_0/config.yaml", *embedding_options)):
        assert run_check(path, *model_options, cap=100)[0]["passed"]

"""``audit`` on sharded, distributed and unusually pickled checkpoints."""

import argparse
import enum
import functools
import json
import os
import pickle
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lightning_spectral.analysis.checkpoint.deferred import DeferredTensor
from lightning_spectral.analysis.checkpoint.files import read_file
from lightning_spectral.cli import main
from tests.processes import run_distributed_checks
from tests.test_audit_distributed import STRATEGIES, ParallelRegression
from tests.test_cli_audit import CodeExecutingObject, compute_matrix_norm, run_audit
from tests.training import create_loader, create_trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

INDEX = "model/model.safetensors.index.json"
Mode = enum.Enum("Mode", ["TRAIN"])


class Settings(dict):
    pass


class Losses(list):
    pass


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7)
        self.head.weight = self.embedding.weight


class DirectoryCreatingObject:
    def __reduce__(self):
        return os.mkdir, ("executed",)


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def weights():
    return {
        "first.weight": torch.randn(8, 6),
        "first.bias": torch.randn(8),
        "second.weight": torch.randn(5, 8).bfloat16(),
        "third.weight": torch.randn(5, 5),
    }


def save_shards(weights, directory="model", name="model.safetensors"):
    """One shard for each tensor, named as transformers does."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    stem, suffix = name.split(".")
    weight_map = {key: f"{stem}-{number:05}-of-{len(weights):05}.{suffix}" for number, key in enumerate(weights, 1)}
    for key, file_name in weight_map.items():
        save = torch.save if suffix == "bin" else safetensors.torch.save_file
        save({key: weights[key]}, Path(directory, file_name))
    Path(directory, f"{name}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return weight_map


def save_single_file(weights):
    Path("model").mkdir()
    safetensors.torch.save_file(weights, "model/model.safetensors")
    torch.save({"lr": 1}, "model/training_args.bin")


SAVERS = {
    "single file": save_single_file,
    "safetensors shards": save_shards,
    "bin shards": functools.partial(save_shards, name="pytorch_model.bin"),
    "distributed": lambda weights: dcp.save({"model": weights, "step": 3}, checkpoint_id="model"),
}


def assert_passes_with_true_norms(path, weights, *options):
    status, report = run_audit(path, "--max-norm", 100, *options)
    assert (status, report["unmeasured"]) == (0, {})
    expected = {key.removesuffix(".weight"): compute_matrix_norm(x) for key, x in weights.items() if x.ndim == 2}
    assert {name: layer["spectral_norm"] for name, layer in report["layers"].items()} == pytest.approx(expected, 1e-10)


def get_error(capsys, *options):
    capsys.readouterr()
    assert main(["audit", *options]) == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_directory_is_read_as_one_model(save, weights):
    save(weights)
    assert_passes_with_true_norms("model", weights)


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_only_one_large_layer_is_in_memory(save, monkeypatch):
    weights = {f"layer{index}.weight": torch.randn(8, 40_000) / 10 for index in range(4)}
    save(weights)
    storages, live_counts, create_tensor = [], [], DeferredTensor.__new__

    def read_and_count(read):
        tensor = read()
        storages.append(weakref.ref(tensor.untyped_storage()))
        live_counts.append(sum(storage() is not None for storage in storages))
        return tensor

    def create_counting_tensor(cls, shape, dtype, read, source_id):
        is_counted = getattr(read, "func", None) is read_and_count
        return create_tensor(
            cls, shape, dtype, read if is_counted else functools.partial(read_and_count, read), source_id
        )

    monkeypatch.setattr(DeferredTensor, "__new__", create_counting_tensor)
    assert_passes_with_true_norms("model", weights)
    assert live_counts == [1] * len(weights)


def test_shards_of_hugging_face_cache_may_be_links_to_blobs(weights):
    snapshot, blobs = Path("hub/models--owner--name/snapshots/0123"), Path("hub/models--owner--name/blobs")
    save_shards(weights, snapshot)
    blobs.mkdir()
    for index, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / f"blob{index}")
        path.symlink_to(f"../../blobs/blob{index}")
    for path in (snapshot, snapshot / "model.safetensors.index.json"):
        assert_passes_with_true_norms(path, weights)


def test_tensor_that_index_omits_is_audited(weights):
    weight_map = save_shards(weights)
    weights["extra.weight"] = torch.eye(3)
    shard = {key: weights[key] for key in ("third.weight", "extra.weight")}
    safetensors.torch.save_file(shard, f"model/{weight_map['third.weight']}")
    assert_passes_with_true_norms(INDEX, weights)


@pytest.mark.parametrize(
    ("shard_name", "message"),
    [
        ("absent.safetensors", "shards that are missing: absent.safetensors"),
        ("../outside.safetensors", "outside its directory"),
        ("{directory}/outside.safetensors", "outside its directory"),
        ("link.safetensors", "outside its directory"),
        ("model-00001-of-00004.safetensors", "00001-of-00004.safetensors lacks third.weight"),
        ("copy.safetensors", "both hold first.weight"),
        ("pointer.safetensors", "git lfs pull"),
        (None, "has None for 'third.weight'"),
    ],
)
def test_invalid_shard_is_named(shard_name, message, weights, tmp_path, capsys):
    weight_map = save_shards(weights)
    for path in ("outside.safetensors", "model/copy.safetensors"):
        safetensors.torch.save_file(weights, path)
    Path("model/link.safetensors").symlink_to("../outside.safetensors")
    Path("model/pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    weight_map["third.weight"] = shard_name and shard_name.format(directory=tmp_path)
    Path(INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert message in get_error(capsys, "model")


def test_report_cannot_overwrite_index(weights, capsys):
    save_shards(weights)
    assert "would overwrite an input" in get_error(capsys, "model", "--json", INDEX)


def test_second_model_in_directory_fails_check_until_excluded(weights):
    save_shards(weights)
    save_shards({"linear.weight": 1000 * torch.eye(2)}, "model/2_Dense")
    status, report = run_audit("model", "--max-norm", 100)
    assert status == 1
    assert "2_Dense/model.safetensors.index.json" in report["unmeasured"]["other-models"]
    assert_passes_with_true_norms("model", weights, "--exclude", "other-models")


@pytest.mark.parametrize("name", ["head.safetensors", "mm_projector.bin", "original/consolidated.00.pth"])
def test_unread_weight_file_in_directory_fails_check(weights, name):
    save_shards(weights)
    for ignored in ("optimizer.pt", "training_args.bin", "pytorch_model.bin", "pytorch_model-00001-of-00002.bin"):
        torch.save({}, f"model/{ignored}")
    assert_passes_with_true_norms("model", weights)
    Path("model/original").mkdir()
    Path("model", name).write_bytes(safetensors.torch.save({"head.weight": 1000 * torch.eye(2)}))
    status, report = run_audit("model", "--max-norm", 100)
    assert status == 1
    assert report["unmeasured"]["other-models"].endswith(f"also holds {name}")


def test_tied_head_that_safetensors_dropped_is_restored():
    model = TiedModel()
    safetensors.torch.save_file({"embedding.weight": model.embedding.weight, "head.bias": model.head.bias}, "tied")
    assert_passes_with_true_norms("tied", {"head.weight": model.head.weight}, "--model", f"{__name__}.TiedModel")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_pickle_protocol_with_container_subclasses_is_read(protocol, weights):
    losses = Losses(range(2500))
    losses.unit = "nats"
    plain = {"text": "é" * 600, "bytes": bytes(range(256)), "large": 1 << 70, "dtype": torch.half, "pair": (1.5, None)}
    hyperparameters = Settings(plain, losses=losses, tags={"a"}, frozen=frozenset("b"), mode=Mode.TRAIN)
    hyperparameters |= {"objects": [CodeExecutingObject(), argparse.Namespace(a=1)], "mean": np.ones((2, 2))}
    content = {"state_dict": Settings(weights), "hyper_parameters": hyperparameters, "pytorch-lightning_version": "2"}
    torch.save(content, "model.ckpt", pickle_protocol=protocol)
    assert_passes_with_true_norms("model.ckpt", weights)
    loaded = read_file("model.ckpt")["hyper_parameters"]
    assert {key: loaded[key] for key in plain} == plain
    assert loaded["losses"][:2500] == losses
    assert not Path("executed").exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_matrices_inside_other_objects_fail_check(protocol, weights):
    losses = Losses([torch.eye(2)])
    losses.table = torch.eye(3)
    torch.save({"model": weights, "losses": losses, "array": np.eye(2)}, "model.pt", pickle_protocol=protocol)
    status, report = run_audit("model.pt", "--max-norm", 100)
    assert status == 1
    assert {"array", "losses.0"} <= report["unmeasured"].keys()
    assert any("table" in name for name in report["unmeasured"])


@pytest.mark.parametrize("is_compressed", [False, True])
def test_views_of_one_storage_keep_their_values(is_compressed):
    storage = torch.randn(90, 70)
    weights = {"rows.weight": storage[61:], "strided.weight": storage.T[3::2, 5:50:3]}
    torch.save(weights, "saved.pt")
    with zipfile.ZipFile("saved.pt") as source, zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert_passes_with_true_norms("packed.pt" if is_compressed else "saved.pt", weights)


@pytest.mark.parametrize("payload", [CodeExecutingObject(), DirectoryCreatingObject()])
def test_distributed_checkpoint_runs_no_code(payload, weights):
    dcp.save({"model": weights, "object": payload}, checkpoint_id="values")
    dcp.save({"model": weights}, checkpoint_id="metadata")
    metadata = dcp.FileSystemReader("metadata").read_metadata()
    metadata.storage_meta = payload
    Path("metadata/.metadata").write_bytes(pickle.dumps(metadata))
    for path in ("values", "metadata"):
        assert_passes_with_true_norms(path, weights)
    assert not Path("executed").exists()


def test_damaged_distributed_checkpoint_is_named(weights, capsys):
    dcp.save(weights, checkpoint_id="model")
    shard = Path("model/__0_0.distcp")
    shard.write_bytes(shard.read_bytes()[:100])
    assert "__0_0.distcp is truncated" in get_error(capsys, "model")
    shard.rename("outside.distcp")
    assert "missing: __0_0.distcp" in get_error(capsys, "model")
    metadata = dcp.FileSystemReader("model").read_metadata()
    next(iter(metadata.storage_data.values())).relative_path = "../outside.distcp"
    Path("model/.metadata").write_bytes(pickle.dumps(metadata))
    assert "outside its directory" in get_error(capsys, "model")
    Path("model/.metadata").write_bytes(pickle.dumps(metadata)[:-50])
    assert ".metadata" in get_error(capsys, "model")


def save_parallel_fit(layout, directory):
    model = ParallelRegression(layout)
    model.optimizer = torch.optim.Adam  # Its state has matrices, which are not weights.
    trainer = create_trainer(strategy=STRATEGIES[layout](), devices=2, use_distributed_sampler=False)
    trainer.fit(model, create_loader(batches=2))
    trainer.save_checkpoint(directory / "last.ckpt")
    weights = {key: x.full_tensor() if hasattr(x, "full_tensor") else x for key, x in model.state_dict().items()}
    if trainer.is_global_zero:
        torch.save(weights, directory / "expected.pt")


def test_default_checkpoint_of_model_parallel_strategy_is_read(tmp_path):
    checks = {layout: functools.partial(save_parallel_fit, layout) for layout in ("fsdp2", "tensor")}
    assert run_distributed_checks(checks, 2, tmp_path) == dict.fromkeys(checks, "")
    for layout in checks:
        assert Path(layout, "last.ckpt/__1_0.distcp").is_file()
        assert_passes_with_true_norms(f"{layout}/last.ckpt", torch.load(f"{layout}/expected.pt"))

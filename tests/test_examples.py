"""The examples for loops other than Lightning's Trainer learn their tasks, with float64 norms under their caps."""

import runpy
from pathlib import Path

import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from safetensors.torch import load_file

from tests.processes import all_gather_values, run_distributed_checks
from tests.training import compute_matrix_norm

EXAMPLE_DIRECTORY = Path(__file__).parents[1] / "examples"


def load_example(name):
    return runpy.run_path(str(EXAMPLE_DIRECTORY / f"{name}.py"))


def assert_cap_is_reached_and_held(weights, max_norm):
    assert 0.9 * max_norm < max(compute_matrix_norm(x) for x in weights.values() if x.ndim == 2) <= max_norm


def test_rl_critic():
    example = load_example("rl_critic")
    for network in example["train"](step_count=400):
        assert_cap_is_reached_and_held(network.state_dict(), example["MAX_NORM"])
        assert example["compute_value_error"](network) < 0.25


def check_fabric_loop(output_directory):
    def train(name, epoch_count):
        settings = {"strategy": "ddp", "devices": 2, "plugins": LightningEnvironment()} if dist.is_initialized() else {}
        (fabric := Fabric(accelerator="cpu", **settings)).launch()
        accuracy = example["train"](fabric, output_directory / name, epoch_count)
        return accuracy, torch.load(output_directory / name, weights_only=True)["model"]

    example = load_example("fabric_loop")
    accuracy, expected = train("uninterrupted.ckpt", 3)
    assert accuracy > 0.9
    assert not dist.is_initialized() or all_gather_values(accuracy) == [accuracy] * 2
    assert_cap_is_reached_and_held(expected, example["MAX_NORM"])
    train("resumed.ckpt", 1)
    torch.testing.assert_close(train("resumed.ckpt", 3)[1], expected, rtol=0, atol=0)


def test_fabric_loop(tmp_path):
    check_fabric_loop(tmp_path)


def test_fabric_loop_on_two_processes(tmp_path):
    assert run_distributed_checks({"fabric_loop": check_fabric_loop}, 2, tmp_path) == {"fabric_loop": ""}


def test_transformers_trainer(tmp_path):
    example = load_example("transformers_trainer")
    trainer = example["train"](str(tmp_path), step_count=50)
    assert trainer.state.best_metric < 1
    paths = list(tmp_path.glob("checkpoint-*/model.safetensors"))
    assert len(paths) == 2
    for weights in (trainer.model.state_dict(), *map(load_file, paths)):
        assert_cap_is_reached_and_held({k: x for k, x in weights.items() if ".h." in k}, example["MAX_NORM"])

"""A step that is replayed from a graph equals the eager step: on CUDA, and on a CPU under a simulated capture."""

import functools
import warnings

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, SpectralController
from lightning_spectral.control import controller, cuda_graph, training_monitor
from lightning_spectral.control.polynomial_clip import correction
from lightning_spectral.functional.linalg import devices
from tests.capture import capture
from tests.test_gpu_methods import CUDA
from tests.test_penalty_strength import Adversarial
from tests.test_resume import assert_equal, create_mixed_model
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

CALLBACKS = {
    "clip": functools.partial(MomentSharpCallback, 0.6, certify_every=5),
    "clip, initial": functools.partial(MomentSharpCallback, "initial"),
    "rescale": functools.partial(MomentSharpCallback, 0.6, "rescale", certify_every=5),
    "rescale, initial": functools.partial(MomentSharpCallback, "initial", "rescale"),
    "penalty": functools.partial(MomentSharpCallback, 0.3, "penalty"),
    "Ky Fan": functools.partial(KyFanCertificateCallback, (1, 2), 0.1),
}


def simulate_capture(tasks, device):
    """The simulation executes what it records, which stands for the first replay."""
    graph = capture(lambda: [task() for task in tasks])
    pending = [graph.result]
    return lambda: pending.pop() if pending else graph.replay()


class Device:
    """Counts the captures and the replays on the device ``name``."""

    def __init__(self, name, monkeypatch):
        self.name, self.capture_count, self.replay_count = name, 0, 0
        self.capture_tasks = simulate_capture if name == "cpu" else cuda_graph.capture_tasks
        monkeypatch.setattr(devices, "is_launch_bound", lambda device: True)
        monkeypatch.setattr(cuda_graph, "can_capture", lambda device: True)
        monkeypatch.setattr(cuda_graph, "capture_tasks", self.count_capture)

    def count_capture(self, tasks, device):
        def count_replay():
            self.replay_count += 1
            return replay()

        self.capture_count += 1
        replay = self.capture_tasks(tasks, device)
        return count_replay

    def assert_replay_equals_eager(
        self, create_callback, create_model=create_mixed_model, change=None, batches=12, **settings
    ):
        """``change(callback, module, batch_index)`` runs before each batch."""

        def fit(uses_graph):
            torch.manual_seed(0)
            model, callback, hooks = create_model(), create_callback(cuda_graph=uses_graph), pl.Callback()
            if change:
                hooks.on_train_batch_start = lambda trainer, module, batch, index: change(callback, module, index)
            trainer = create_trainer(hooks, callback, accelerator=self.name, devices=1, **settings)
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                trainer.fit(model, create_loader(batches=batches))
            return model.state_dict()

        assert_equal(fit(True), fit(False))


@pytest.fixture(params=["cpu", CUDA])
def device(request, monkeypatch):
    return Device(request.param, monkeypatch)


@pytest.mark.filterwarnings("error:.*without a CUDA graph")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("name", CALLBACKS)
def test_one_graph_serves_every_step_after_the_first(name, precision, device):
    device.assert_replay_equals_eager(CALLBACKS[name], precision=precision)
    assert (device.capture_count, device.replay_count) == (1, 11)


@pytest.mark.parametrize("name", ["clip", "rescale", "penalty"])
def test_schedule_of_caps_needs_no_new_graph(name, device):
    device.assert_replay_equals_eager(CALLBACKS[name], change=lambda x, *_: setattr(x, "max_norm", 0.98 * x.max_norm))
    assert (device.capture_count, device.replay_count) == (1, 11)


def test_large_drop_of_the_caps_takes_one_eager_step(device):
    device.assert_replay_equals_eager(
        CALLBACKS["clip"], change=lambda x, _, index: index == 6 and setattr(x, "max_norm", 0.2)
    )
    assert (device.capture_count, device.replay_count) == (1, 10)


@pytest.mark.filterwarnings("error:.*without a CUDA graph")
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_schedule_of_max_update_takes_one_graph_for_each_stage(precision, device):
    device.assert_replay_equals_eager(
        functools.partial(CALLBACKS["clip"], max_update=0.03),
        change=lambda x, *_: setattr(x, "max_update", 0.95 * x.max_update),
        precision=precision,
    )
    assert (device.capture_count, device.replay_count) == (3, 33)


def replace_storage(callback, module):
    module.net[4].weight.data = module.net[4].weight.data.clone()


CHANGES = {
    "storage": ("clip", replace_storage),
    "freezing": ("clip", lambda callback, module: module.net[4].requires_grad_(False)),
    "frozen factor": ("clip", lambda callback, module: module.net[0].A.requires_grad_(False)),
    "selection": ("clip", lambda callback, module: setattr(callback, "max_norm", {"*": 0.6, "net.4": None})),
    "initial cap": ("rescale", lambda callback, module: setattr(callback, "max_norm", "initial")),
    "order": ("rescale", lambda callback, module: setattr(callback, "order", 2)),
    "alpha": ("penalty", lambda callback, module: setattr(callback, "alpha", 0.5)),
    "entry of targets": ("Ky Fan", lambda callback, module: callback.targets.update({1: 0.3})),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_change_is_followed_by_a_new_graph(kind, device):
    name, change = CHANGES[kind]
    device.assert_replay_equals_eager(CALLBACKS[name], change=lambda x, module, index: index == 6 and change(x, module))
    assert 2 <= device.capture_count <= 3
    assert device.replay_count >= 9


def test_option_that_changes_at_every_step_is_never_captured(device):
    device.assert_replay_equals_eager(CALLBACKS["penalty"], change=lambda x, *_: setattr(x, "alpha", 1.1 * x.alpha))
    assert device.capture_count == 0


@pytest.mark.parametrize("name", ["clip", "penalty"])
def test_each_optimizer_has_a_graph(name, device):
    device.assert_replay_equals_eager(CALLBACKS[name], functools.partial(Adversarial, True))
    assert device.capture_count == 2


def test_shortcuts_are_captured(device, monkeypatch):
    def create_model():
        convolution = nn.Unflatten(1, (32, 4)), nn.Conv1d(32, 32, 3), nn.Flatten()
        return Regression(nn.Sequential(nn.Linear(12, 128), nn.Linear(128, 128), *convolution, nn.Linear(64, 6)), 3e-4)

    monkeypatch.setattr(correction, "MIN_SHORTCUT_FLOPS", 1)
    create_callback = functools.partial(MomentSharpCallback, {"*": 1.1, "net.0": None})
    device.assert_replay_equals_eager(create_callback, create_model, batches=26)
    assert device.capture_count >= 2
    assert device.replay_count >= 20


def test_failed_capture_warns_once_and_continues_eagerly(device):
    def fail():
        if device.name == "cpu":
            raise RuntimeError("operation not permitted when stream is capturing")
        torch.ones(1, device=device.name).item()

    capture_tasks = device.capture_tasks
    device.capture_tasks = lambda tasks, target: capture_tasks([fail, *tasks], target)
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        device.assert_replay_equals_eager(CALLBACKS["clip"])
    assert sum("without a CUDA graph" in str(record.message) for record in records) == 1
    assert (device.capture_count, device.replay_count) == (1, 0)
    assert torch.randn(1, device=device.name).isfinite()


def capture_user_step(take_step, device, monkeypatch):
    if device.name == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            take_step()
        graph.replay()
        return graph.replay
    with monkeypatch.context() as patch:
        for module in (cuda_graph, controller, training_monitor):
            patch.setattr(module, "is_capturing_user_graph", lambda: True)
        return capture(take_step).replay


@pytest.mark.parametrize(("mode", "max_update"), [("clip", None), ("clip", 0.1), ("rescale", None), ("penalty", None)])
def test_controller_works_inside_a_users_graph(mode, max_update, device, monkeypatch):
    def train(is_captured):
        torch.manual_seed(0)
        model = create_mixed_model().to(device.name)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        with SpectralController(model, optimizer, 0.6, mode, cuda_graph=True, max_update=max_update) as spectral:
            for _ in range(3):
                optimizer.step()
            take_step = capture_user_step(optimizer.step, device, monkeypatch) if is_captured else optimizer.step
            for _ in range(5 - is_captured):
                take_step()
            norm, weights = compute_matrix_norm(model.net[4].weight), nn.utils.parameters_to_vector(model.parameters())
            assert mode != "clip" or 0.58 < norm <= 0.603
            assert mode == "penalty" or max(spectral.certify_weights().values()) <= 0.6
        return weights

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_equal(train(True), train(False))


@pytest.mark.parametrize(("step_count", "message"), [(0, "must see an eager step"), (2, "algorithm='polynomial'")])
def test_step_that_a_users_graph_cannot_hold_raises(step_count, message, device, monkeypatch):
    layer = nn.Linear(4, 4).to(device.name)
    optimizer, layer.weight.grad = torch.optim.SGD(layer.parameters(), 0.05), torch.ones_like(layer.weight)
    with SpectralController(layer, optimizer, 0.6, algorithm="subspace"):
        for _ in range(step_count):
            optimizer.step()
        with pytest.raises(RuntimeError, match=message):
            capture_user_step(optimizer.step, device, monkeypatch)


@needs_cuda
@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize("uses_graph", [False, True])
def test_steps_do_not_synchronize(name, uses_graph):
    hooks, batches = pl.Callback(), [(x.cuda(), y.cuda()) for x, y in create_loader(batches=4)]
    hooks.on_train_batch_start = lambda *args: torch.cuda.set_sync_debug_mode("error" if args[-1] == 2 else "default")
    model = create_mixed_model()
    model.optimizer = functools.partial(torch.optim.AdamW, fused=True)
    trainer = create_trainer(
        hooks, CALLBACKS[name](cuda_graph=uses_graph), accelerator="cuda", devices=1, precision="16-mixed"
    )
    try:
        trainer.fit(model, iter(batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.global_step == 4

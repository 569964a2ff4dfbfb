"""Assigning ``max_norm`` during a fit."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_spectral import MomentSharpCallback
from tests.test_gpu_methods import compute_symbol_norm
from tests.test_resume import assert_equal, assert_resumes_exactly, run_fit
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")


def create_schedule(callback, values, hook="on_train_batch_start"):
    """Assigns ``values[step]`` to ``callback.max_norm``."""

    def assign(trainer, *_):
        if trainer.global_step in values:
            callback.max_norm = values[trainer.global_step]

    return LambdaCallback(**{hook: assign})


def compute_norms(model):
    return [compute_matrix_norm(layer.weight) for layer in model.net if isinstance(layer, nn.Linear)]


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_optimizer_step"])
@pytest.mark.parametrize("cap", [1.9, 1.5, 0.6, 0.01])
def test_lower_cap_is_enforced_from_next_step(hook, cap):
    convolution = nn.Conv1d(48, 48, 3, padding=1)
    layers = nn.Linear(12, 96), nn.Linear(96, 96), nn.Unflatten(1, (48, 2)), convolution, nn.Flatten(), nn.Linear(96, 6)
    callback = MomentSharpCallback(2.0)
    monitor = BatchEndRecorder(
        lambda model: (max(*compute_norms(model), compute_symbol_norm(convolution)), callback.caps)
    )
    schedule = create_schedule(callback, {20: cap}, hook)
    create_trainer(callback, schedule, monitor).fit(Regression(nn.Sequential(*layers), 5e-3), create_loader(batches=24))
    for step, (norm, caps) in enumerate(monitor.values[19:], 19):
        expected = 2.0 if step < 20 else cap
        assert set(caps.values()) == {expected}
        assert 0.95 * expected < norm <= 1.02 * expected
    assert max(callback.bounds.values()) <= cap


@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_higher_cap_allows_norm_growth(mode):
    callback = MomentSharpCallback(0.3, mode)
    create_trainer(callback, create_schedule(callback, {4: 1.0}), max_epochs=3).fit(
        model := Regression(lr=0.1), create_loader()
    )
    assert 0.8 < max(compute_norms(model)) <= 1.0


def test_penalty_uses_assigned_cap():
    def fit(first_cap):
        torch.manual_seed(0)
        callback = MomentSharpCallback(first_cap, "penalty", alpha=1.0)
        create_trainer(callback, create_schedule(callback, {0: 0.5})).fit(model := Regression(), create_loader())
        return model.state_dict()

    assert_equal(fit(100.0), fit(0.5))


def test_assigned_cap_is_enforced_before_validation():
    callback, recorded = MomentSharpCallback(2.0), []
    monitor = LambdaCallback(on_validation_batch_end=lambda _, model, *__: recorded.append(max(compute_norms(model))))
    schedule = create_schedule(callback, {8: 0.4}, "on_train_batch_end")
    create_trainer(callback, schedule, monitor).fit(Regression(), create_loader(), create_loader(batches=1))
    assert recorded[-1] <= 0.4 < recorded[0]


def test_none_removes_cap_and_number_or_initial_restores_it():
    callback = MomentSharpCallback({"net.2": None, "*": 0.5})
    values = {4: {"*": None}, 8: {"net.0": "initial", "*": 0.7}}
    monitor = BatchEndRecorder(lambda model: (callback.caps, compute_norms(model)))
    create_trainer(create_schedule(callback, values), callback, monitor, max_epochs=2).fit(
        Regression(lr=0.1), create_loader()
    )
    caps, norms = zip(*monitor.values, strict=True)
    assert (caps[3], caps[7]) == ({"net.0": 0.5}, {})
    assert norms[3][0] <= 0.51 < min(norms[3][1], norms[7][0])
    assert caps[-1] == {"net.0": pytest.approx(norms[7][0] / 0.979, rel=1e-3), "net.2": 0.7}
    assert all(norm <= 1.02 * cap for norm, cap in zip(norms[8], caps[8].values(), strict=True))


def test_mutating_max_norm_takes_effect_and_mutating_caps_does_not():
    callback = MomentSharpCallback({"*": 1.0})

    def mutate_caps(*_):
        callback.max_norm["net.2"] = 0.4
        callback.caps["net.0"] = 0.1

    create_trainer(callback, BatchEndRecorder(mutate_caps)).fit(model := Regression(lr=0.1), create_loader())
    assert callback.caps == {"net.0": 1.0, "net.2": 0.4}
    assert compute_norms(model) == pytest.approx([0.98, 0.392], rel=0.01)


def test_frozen_layer_keeps_weights_and_cap():
    callback, model, frozen = MomentSharpCallback(1.0), Regression(lr=0.1), []

    def freeze(trainer, _):
        if trainer.current_epoch == 1:
            frozen.append(model.net[0].requires_grad_(False).weight.clone())
            callback.max_norm = 0.4

    create_trainer(callback, LambdaCallback(on_train_epoch_start=freeze), max_epochs=2).fit(
        model, create_loader(), create_loader()
    )
    assert torch.equal(model.net[0].weight, frozen[0])
    assert callback.caps == {"net.0": 1.0, "net.2": 0.4}


@pytest.mark.parametrize("mode", ["clip", "rescale", "penalty"])
@pytest.mark.parametrize(
    "values", [{2: 0.4}, {2: {"net.4": None, "*": 0.4}}, {step: 1 - step / 30 for step in range(15)}]
)
def test_assigned_cap_is_restored_on_resume(mode, values, tmp_path):
    def create_callbacks():
        callback = MomentSharpCallback(0.8, mode)
        return [callback, create_schedule(callback, values)]

    assert_resumes_exactly(tmp_path, create_callbacks)
    run_fit(tmp_path / "third", [third := MomentSharpCallback(0.8, mode)], resume=tmp_path / "resumed/epoch=1.ckpt")
    assert third.max_norm == values[min(max(values), 9)]


def test_changed_max_norm_argument_overrides_stored_assignment(tmp_path):
    first, second = MomentSharpCallback(0.8), MomentSharpCallback(0.6)
    run_fit(tmp_path, [first, create_schedule(first, {2: 0.4})], max_epochs=1)
    run_fit(tmp_path, [second], resume=tmp_path / "epoch=0.ckpt")
    assert set(second.caps.values()) == {0.6}


def test_invalid_assignment_raises():
    callback = MomentSharpCallback(1.0)
    with pytest.raises(ValueError, match="`max_norm` must be a finite number above 0, not -1"):
        callback.max_norm = -1
    assert callback.max_norm == 1.0
    with pytest.raises(ValueError, match="pattern 'head' matches no layer"):
        create_trainer(callback, create_schedule(callback, {2: {"head": 1.0, "*": 1.0}})).fit(
            Regression(), create_loader()
        )

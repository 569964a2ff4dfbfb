"""Weights are under their cap in checkpoints, during validation and at the end of a fit."""

import datetime
import functools

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch import nn

from lightning_spectral import MomentSharpCallback
from lightning_spectral.operators.dense import Dense
from tests.training import (
    BatchEndRecorder,
    Regression,
    compute_jacobian_norm,
    compute_matrix_norm,
    create_loader,
    create_trainer,
)

CAP = 0.3


def compute_max_norm(weights):
    return max(compute_matrix_norm(value) for value in weights.values() if value.ndim == 2)


def create_capped_callback(mode="rescale", **options):
    """With the defaults, the norm often exceeds the cap between proofs, because of ``probes=1`` and ``ema=0.99``."""
    return MomentSharpCallback(CAP, mode, probes=1, ema=0.99, **options)


class NormRecordingRegression(Regression):
    def __init__(self, net=None, lr=0.1, fail_at=None):
        super().__init__(net, lr)
        self.validated, self.training_norms, self.fail_at = [], [], fail_at

    def training_step(self, batch):
        self.training_norms.append(compute_max_norm(self.state_dict()))
        if self.global_step == self.fail_at:
            raise RuntimeError("the data ran dry")
        return super().training_step(batch)

    def validation_step(self, batch):
        self.validated.append(compute_max_norm(self.state_dict()))


def load_checkpoint_norms(directory):
    checkpoints = [torch.load(path, weights_only=True) for path in sorted(directory.glob("*.ckpt"))]
    state_dicts = [checkpoint.get(key) for checkpoint in checkpoints for key in ("state_dict", "current_model_state")]
    for checkpoint in checkpoints:
        state_dicts += [state.get("average_model_state") for state in checkpoint.get("callbacks", {}).values()]
    return [compute_max_norm(weights) for weights in state_dicts if weights]


CHECKPOINT_OPTIONS = {
    "by step": {"every_n_train_steps": 3},
    "by time": {"train_time_interval": datetime.timedelta(microseconds=1)},
    "by epoch": {"save_on_train_epoch_end": True},
    "after validation": {"save_on_train_epoch_end": False},
    "last": {"every_n_train_steps": 5, "save_last": True, "save_top_k": 0},
    "weights only": {"every_n_train_steps": 3, "save_weights_only": True},
}


@pytest.mark.parametrize("name", CHECKPOINT_OPTIONS)
@pytest.mark.parametrize(("mode", "precision"), [("rescale", "32-true"), ("clip", "bf16-true")])
def test_every_checkpoint_trigger_saves_capped_weights(name, mode, precision, tmp_path):
    model, checkpoint_callback = (
        NormRecordingRegression(),
        ModelCheckpoint(tmp_path, **{"save_top_k": -1} | CHECKPOINT_OPTIONS[name]),
    )
    settings = {"max_epochs": 2, "val_check_interval": 5, "precision": precision, "enable_checkpointing": True}
    create_trainer(checkpoint_callback, create_capped_callback(mode), **settings).fit(
        model, create_loader(), create_loader(batches=2)
    )
    assert 0.5 * CAP < max(load_checkpoint_norms(tmp_path)) <= CAP
    assert len(model.validated) == 6
    assert max(model.validated) <= CAP
    assert compute_max_norm(model.state_dict()) <= CAP


def test_weights_exceed_cap_between_proofs():
    """Otherwise the tests in this module would pass without any proof."""
    model = NormRecordingRegression()
    create_trainer(create_capped_callback()).fit(model, create_loader())
    assert max(model.training_norms) > 1.2 * CAP


@pytest.mark.parametrize(
    "hook", ["on_fit_start", "on_train_start", "on_before_backward", "on_train_batch_end", "on_train_end"]
)
@pytest.mark.parametrize("weights_only", [False, True])
def test_manual_save_checkpoint_saves_capped_weights(hook, weights_only, tmp_path):
    def save(self, trainer, *_):
        with torch.inference_mode():
            trainer.save_checkpoint(tmp_path / f"{trainer.global_step}.ckpt", weights_only=weights_only)

    checkpoint_callback = type("Saver", (pl.Callback,), {hook: save})()
    # The callback enforces its cap only from its own on_fit_start onward.
    trainer = create_trainer(
        *[checkpoint_callback, create_capped_callback("clip")][:: -1 if hook == "on_fit_start" else 1], max_steps=3
    )
    trainer.fit(NormRecordingRegression(), create_loader())
    trainer.save_checkpoint(tmp_path / "after.ckpt", weights_only=weights_only)
    assert max(load_checkpoint_norms(tmp_path)) <= CAP
    assert "save_checkpoint" not in vars(trainer).keys() | vars(trainer.strategy).keys()


@pytest.mark.parametrize("save_method", ["ModelCheckpoint", "OnExceptionCheckpoint", "by hand"])
@pytest.mark.parametrize("averaged", [False, True])
def test_checkpoint_on_exception_saves_capped_weights(save_method, averaged, tmp_path):
    checkpoint_callbacks = {
        "ModelCheckpoint": [ModelCheckpoint(tmp_path, save_on_exception=True)],
        "OnExceptionCheckpoint": [OnExceptionCheckpoint(tmp_path)],
    }.get(save_method, [])
    model = NormRecordingRegression(fail_at=5)
    trainer = create_trainer(
        *[WeightAveraging()] * averaged,
        *checkpoint_callbacks,
        create_capped_callback(),
        enable_checkpointing=bool(checkpoint_callbacks),
    )
    with pytest.raises(RuntimeError, match="ran dry"):
        trainer.fit(model, create_loader())
    if not checkpoint_callbacks:
        trainer.save_checkpoint(tmp_path / "failed.ckpt")
    assert model.training_norms[-1] > CAP
    assert max(load_checkpoint_norms(tmp_path)) <= CAP
    assert compute_max_norm(model.state_dict()) <= CAP


def test_validate_outside_fit_leaves_weights_unchanged():
    model, trainer = NormRecordingRegression(fail_at=2), create_trainer(create_capped_callback())
    for _ in ("before a fit", "after a failed fit", "after a whole fit"):
        nn.init.ones_(model.net[0].weight)
        trainer.validate(model, create_loader(), verbose=False)
        assert model.net[0].weight.eq(1).all()
        try:
            trainer.fit(model, create_loader())
        except RuntimeError:
            model.fail_at = None
    assert trainer.state.finished


AVERAGERS = {
    "equal": WeightAveraging,
    "exponential": functools.partial(EMAWeightAveraging, decay=0.8),
    "not yet started": functools.partial(EMAWeightAveraging, update_starting_at_step=100),
    "SWA": functools.partial(StochasticWeightAveraging, 0.1, swa_epoch_start=2, annealing_epochs=1),
}


@pytest.mark.parametrize("name", AVERAGERS)
@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_are_capped(name, order, tmp_path):
    net = nn.Sequential(nn.Linear(12, 20), nn.BatchNorm1d(20), nn.Linear(20, 6))
    model, checkpoint_callback = (
        NormRecordingRegression(net),
        ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1),
    )
    trainer = create_trainer(
        *[AVERAGERS[name](), create_capped_callback()][::order],
        checkpoint_callback,
        max_epochs=3,
        enable_checkpointing=True,
    )
    trainer.fit(model, create_loader(batches=4), create_loader(batches=1))
    assert compute_max_norm(model.state_dict()) <= CAP
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    trainer.validate(model, create_loader(batches=1), verbose=False)
    assert max(load_checkpoint_norms(tmp_path)) <= CAP
    assert max(model.validated) <= CAP


def test_average_first_saved_after_fit_is_capped(tmp_path):
    trainer = create_trainer(create_capped_callback(), EMAWeightAveraging(update_starting_at_step=100))
    trainer.fit(NormRecordingRegression(), create_loader())
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert max(load_checkpoint_norms(tmp_path)) <= CAP


class Exporting(NormRecordingRegression):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["importance"] = {key: 100 + value for key, value in checkpoint["state_dict"].items()}
        checkpoint["state_dict"] = {key: (2 * value).bfloat16() for key, value in checkpoint["state_dict"].items()}


def test_weights_replaced_by_save_hook_are_capped_and_other_tensors_unchanged(tmp_path):
    create_trainer(create_capped_callback("clip"), ModelCheckpoint(tmp_path), enable_checkpointing=True).fit(
        Exporting(), create_loader()
    )
    assert max(load_checkpoint_norms(tmp_path)) <= CAP
    assert torch.load(next(tmp_path.iterdir()))["importance"]["net.0.weight"].min() > 99


def test_two_stored_copies_of_a_layer_are_capped_separately(tmp_path):
    signs = {"state_dict": 1, "current_model_state": -1}

    class StoringTwoCopies(NormRecordingRegression):
        def on_save_checkpoint(self, checkpoint):
            for name, sign in signs.items():
                checkpoint[name] = {key: torch.full_like(value, sign) for key, value in self.state_dict().items()}

    trainer = create_trainer(create_capped_callback("clip"), ModelCheckpoint(tmp_path), enable_checkpointing=True)
    trainer.fit(StoringTwoCopies(), create_loader())
    checkpoint = torch.load(next(tmp_path.iterdir()))
    for name, sign in signs.items():
        assert 0.9 * CAP < compute_max_norm(checkpoint[name]) <= CAP
        assert (checkpoint[name]["net.0.weight"].sign() == sign).all()


@pytest.mark.parametrize("hook", ["on_save_checkpoint", "on_fit_end"])
@pytest.mark.parametrize("owner", ["module", "callback"])
def test_parameters_overwritten_by_hook_are_proven_again(hook, owner, tmp_path):
    def overwrite(*_):
        nn.init.ones_(model.net[0].weight)

    model, other = NormRecordingRegression(), pl.Callback()
    setattr(model if owner == "module" else other, hook, overwrite)
    create_trainer(create_capped_callback("clip"), other, ModelCheckpoint(tmp_path), enable_checkpointing=True).fit(
        model, create_loader()
    )
    assert 0.9 * CAP < max(load_checkpoint_norms(tmp_path)) <= CAP
    assert compute_max_norm(model.state_dict()) <= CAP


def test_weights_modified_outside_optimizer_are_proven_again(tmp_path):
    class WeightScaler(pl.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.net[0].weight.data.mul_(3)

    model = NormRecordingRegression()
    create_trainer(
        create_capped_callback("clip"), WeightScaler(), ModelCheckpoint(tmp_path), enable_checkpointing=True
    ).fit(model, create_loader())
    assert max(load_checkpoint_norms(tmp_path)) <= CAP
    assert compute_max_norm(model.state_dict()) <= CAP


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "16-true"])
def test_clip_stays_within_two_percent_between_proofs(precision):
    net = nn.Sequential(nn.Linear(12, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 6))
    norms = BatchEndRecorder(lambda module: compute_max_norm(module.state_dict()))
    optimizer = functools.partial(torch.optim.Adam, eps=1e-4)
    trainer = create_trainer(MomentSharpCallback(1.0), norms, precision=precision)
    trainer.fit(Regression(net, 3e-3, optimizer), create_loader(batches=80))
    assert 0.97 < max(norms.values) <= 1.02


@pytest.mark.parametrize("mode", ["clip", "rescale"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_certify_every_step(mode, precision):
    net = nn.Sequential(nn.Conv1d(3, 4, 3, padding=1), nn.Flatten(), nn.Linear(32, 6))
    norms = BatchEndRecorder(lambda _: max(compute_jacobian_norm(net[0], (3, 8)), compute_matrix_norm(net[2].weight)))
    create_trainer(create_capped_callback(mode, certify_every=1), norms, precision=precision).fit(
        Regression(net, 0.1), create_loader((3, 8))
    )
    assert max(norms.values) <= CAP


@pytest.mark.parametrize("raw", [False, True])
def test_each_manual_step_is_clipped(raw):
    class MultiStepRegression(NormRecordingRegression):
        def training_step(self, batch):
            optimizer = self.optimizers(use_pl_optimizer=not raw)
            for _ in range(5):
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch))
                optimizer.step()

    model = MultiStepRegression()
    model.automatic_optimization = False
    create_trainer(create_capped_callback("clip")).fit(model, create_loader(batches=3))
    assert len(model.training_norms) == 15
    assert max(model.training_norms) <= 1.02 * CAP
    assert compute_max_norm(model.state_dict()) <= CAP


@pytest.mark.parametrize(("max_norm", "averaged"), [(CAP, False), ("initial", True), (3.0, True)])
def test_no_weights_are_proven_twice(max_norm, averaged, monkeypatch, tmp_path):
    proven_weights, bound = [], Dense.bound

    def record_bound(self, factors, cap=None):
        proven_weights.append(factors[0].numpy().tobytes())
        return bound(self, factors, cap)

    monkeypatch.setattr(Dense, "bound", record_bound)
    callbacks = MomentSharpCallback(max_norm), *[WeightAveraging()] * averaged, ModelCheckpoint(tmp_path)
    create_trainer(*callbacks, max_epochs=2, enable_checkpointing=True).fit(
        NormRecordingRegression(), create_loader(), create_loader(batches=1)
    )
    assert len(set(proven_weights)) == len(proven_weights) > 0

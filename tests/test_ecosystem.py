"""Compatibility of the callbacks with other Lightning features."""

import copy
import csv
import gc
import io
import pickle
import weakref

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, LearningRateFinder, ModelPruning
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn

from examples import gan
from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback
from tests.test_resume import Pretrained, assert_equal, create_mixed_model
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

CAP = 0.5


def create_callbacks(cap=CAP):
    return MomentSharpCallback(cap, certify_every=4), KyFanCertificateCallback(alpha=0.1)


def assert_max_norm_near_cap(model):
    assert 0.9 * CAP < max(compute_matrix_norm(value) for value in model.parameters() if value.ndim == 2) <= CAP


def fit_and_get_weights(*callbacks, before=lambda trainer, model: None, **settings):
    torch.manual_seed(0)
    model, trainer = Regression(), create_trainer(*callbacks, **settings)
    before(trainer, model)
    trainer.fit(model, create_loader())
    return model.state_dict()


def test_pytorch_lightning_namespace(tmp_path):
    class LegacyNamespaceModule(pytorch_lightning.LightningModule):
        forward, training_step = Regression.forward, Regression.training_step
        configure_optimizers = Regression.configure_optimizers

    expected = fit_and_get_weights(*create_callbacks(), pl.callbacks.WeightAveraging())
    torch.manual_seed(0)
    model = LegacyNamespaceModule()
    model.net, model.lr, model.optimizer = Regression().net, 1e-2, torch.optim.Adam
    callbacks = [*create_callbacks(), pytorch_lightning.callbacks.WeightAveraging()]
    trainer = pytorch_lightning.Trainer(callbacks=callbacks, accelerator="cpu", max_epochs=1, default_root_dir=tmp_path)
    trainer.fit(model, create_loader())
    assert_equal(model.state_dict(), expected)
    assert_equal(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"], expected)


def test_loggers_receive_values_at_correct_steps_without_changing_weights(tmp_path):
    loggers = [CSVLogger(tmp_path / name) for name in "ab"]
    assert_equal(
        fit_and_get_weights(*create_callbacks(), logger=loggers, log_every_n_steps=3),
        fit_and_get_weights(*create_callbacks()),
    )
    for logger in loggers:
        with open(f"{logger.log_dir}/metrics.csv") as file:
            rows = list(csv.DictReader(file))
        steps = {tag: [int(row["step"]) for row in rows if row[tag]] for tag in rows[0]}
        assert steps["moment_sharp/net.0/estimate"] == [3, 6]
        assert steps["moment_sharp/net.0/bound"] == [4, 8]
        assert steps["ky_fan/net.2/penalty"] == [0, 3, 6]


def test_barebones():
    assert_equal(fit_and_get_weights(*create_callbacks(), barebones=True), fit_and_get_weights(*create_callbacks()))


def test_fast_dev_run():
    create_trainer(*create_callbacks(), fast_dev_run=True).fit(model := Regression(), create_loader(), create_loader())
    assert_max_norm_near_cap(model)


def test_validate_before_and_after_fit_has_no_side_effects():
    def validate(trainer, model):
        before = copy.deepcopy(model.state_dict())
        trainer.validate(model, create_loader(), verbose=False)
        assert_equal(model.state_dict(), before)

    assert_equal(fit_and_get_weights(*create_callbacks(), before=validate), fit_and_get_weights(*create_callbacks()))
    (trainer := create_trainer(*(callbacks := create_callbacks()))).fit(model := Regression(), create_loader())
    bounds = dict(callbacks[0].bounds)
    validate(trainer, model)
    assert callbacks[0].bounds == bounds != {}


def test_second_fit_continues_from_first():
    def run_first_fit(trainer, model):
        trainer.fit(model, create_loader())
        trainer.fit_loop.max_epochs = 2

    def fit_with_sgd(**settings):
        torch.manual_seed(0)
        # Lightning makes new optimizers for each fit, so this one has no state.
        model, trainer = Regression(optimizer=torch.optim.SGD), create_trainer(*create_callbacks("initial"), **settings)
        if not settings:
            run_first_fit(trainer, model)
        trainer.fit(model, create_loader())
        return model.state_dict()

    assert_equal(fit_with_sgd(), fit_with_sgd(max_epochs=2))


def test_reused_callbacks_reset_state():
    reused_callbacks = create_callbacks("initial")
    create_trainer(*reused_callbacks).fit(create_mixed_model(), create_loader())
    assert_equal(fit_and_get_weights(*reused_callbacks), fit_and_get_weights(*create_callbacks("initial")))


def test_callbacks_from_configure_callbacks():
    model = Regression()
    model.configure_callbacks = create_callbacks
    create_trainer().fit(model, create_loader())
    assert_max_norm_near_cap(model)


@pytest.mark.parametrize("cap", [CAP, "initial"])
def test_tuner_does_not_affect_fit(cap, tmp_path):
    def tune(trainer, model):
        before = copy.deepcopy(model.state_dict())
        Tuner(trainer).lr_find(model, create_loader(), num_training=6, update_attr=False)
        assert_equal(model.state_dict(), before)

    assert_equal(
        fit_and_get_weights(*create_callbacks(cap), before=tune, default_root_dir=tmp_path),
        fit_and_get_weights(*create_callbacks(cap)),
    )


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("cap", [CAP, "initial"])
def test_learning_rate_finder_does_not_affect_fit(cap, order, tmp_path):
    callbacks = [LearningRateFinder(num_training_steps=8, update_attr=False), *create_callbacks(cap)]
    assert_equal(
        fit_and_get_weights(*callbacks[::order], default_root_dir=tmp_path), fit_and_get_weights(*create_callbacks(cap))
    )


@pytest.mark.parametrize("order", [1, -1])
def test_backbone_is_capped_after_unfreezing(order):
    model = Pretrained()
    frozen = model.backbone[0].weight.clone()
    unchanged_recorder = BatchEndRecorder(lambda _: torch.equal(model.backbone[0].weight, frozen))
    norms = BatchEndRecorder(lambda _: compute_matrix_norm(model.backbone[0].weight))
    create_trainer(*[BackboneFinetuning(1), *create_callbacks()][::order], unchanged_recorder, norms, max_epochs=2).fit(
        model, create_loader(), create_loader()
    )
    assert unchanged_recorder.values == [True] * 8 + [False] * 8
    assert max(norms.values[8:]) <= 1.02 * CAP
    assert_max_norm_near_cap(model)


def test_pruning_raises_before_modifying_weights():
    model = Regression()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"ModelPruning turns a weight into a computed one.*`exclude`"):
        create_trainer(*create_callbacks(), ModelPruning("l1_unstructured")).fit(model, create_loader())
    assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("pruned", [0, 2])
def test_pruning_is_allowed_only_on_uncontrolled_layers(pruned, tmp_path):
    model = Regression()
    pruning = ModelPruning("l1_unstructured", [(model.net[pruned], "weight")])
    callbacks = MomentSharpCallback(CAP, exclude="net.0"), pruning
    trainer = create_trainer(*callbacks, max_epochs=2, enable_checkpointing=True, default_root_dir=tmp_path)
    if pruned == 0:
        trainer.fit(model, create_loader())
        assert 0.9 * CAP < compute_matrix_norm(model.net[2].weight) <= CAP
        return
    with pytest.warns(match="not proven"), pytest.raises(ValueError, match=r"'net\.2' cannot be controlled"):
        trainer.fit(model, create_loader())
    assert not list(tmp_path.rglob("*.ckpt"))


def test_copies_made_during_fit_are_independent():
    callbacks, copies = create_callbacks(), []

    def make_copies(model):
        torch.save(model, file := io.BytesIO())
        assert b"lightning_spectral" not in file.getvalue()
        copies.extend([copy.deepcopy(callbacks), pickle.loads(pickle.dumps(callbacks))])
        assert b"Regression" not in pickle.dumps(callbacks)

    expected = fit_and_get_weights(*create_callbacks())
    assert_equal(fit_and_get_weights(*callbacks, BatchEndRecorder(make_copies)), expected)
    for copied in copies[4:6]:
        assert_equal(fit_and_get_weights(*copied), expected)


def test_fit_leaves_no_hooks_or_references_to_model():
    callbacks, model = create_callbacks(), Regression()
    create_trainer(*callbacks).fit(model, create_loader())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    model, weight = weakref.ref(model), weakref.ref(model.net[0].weight)
    for callback in callbacks:
        # Lightning assigns the model's bound logging methods to every callback.
        del callback.log, callback.log_dict
    gc.collect()
    assert model() is None
    assert weight() is None


@pytest.mark.parametrize("mode", ["clip", "rescale", "penalty"])
def test_global_rng_state_is_unchanged(mode):
    def record_rng_states(*callbacks):
        torch.manual_seed(0)
        recorded = BatchEndRecorder(lambda _: torch.get_rng_state())
        create_trainer(*callbacks, recorded, precision="bf16-true").fit(
            create_mixed_model(), create_loader(batches=3), create_loader(batches=1)
        )
        return [*recorded.values, torch.get_rng_state()]

    assert_equal(record_rng_states(MomentSharpCallback(CAP, mode), KyFanCertificateCallback((1,))), record_rng_states())


def test_gan_example_caps_only_discriminator():
    model = gan.train(batches=12)
    norms = {
        part: [compute_matrix_norm(layer.weight) for layer in getattr(model, part) if isinstance(layer, nn.Linear)]
        for part in ("generator", "discriminator")
    }
    assert 0.9 * gan.CAP < max(norms["discriminator"]) <= gan.CAP < max(norms["generator"])

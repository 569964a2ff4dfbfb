"""Pretrained weights far above their cap raise an error; untrained, narrow and resumed layers are projected."""

import copy
import functools

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, OnExceptionCheckpoint
from torch import nn

from lightning_spectral import KroneckerLinear, MomentSharpCallback
from tests.test_resume import assert_equal
from tests.test_untrained_weights import add_rank_one_terms
from tests.training import Regression, compute_matrix_norm, create_loader, create_trainer

PRETRAINED_ERROR_PATTERN = r'look pretrained.*net\.\d [\d.]+x.*max_norm="initial".*clip_pretrained=True'


def create_network():
    return nn.Sequential(nn.Linear(12, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 48), nn.Linear(48, 6))


@functools.cache
def train_network():
    torch.manual_seed(0)
    create_trainer(max_epochs=10).fit(model := Regression(create_network()), create_loader())
    return model.net


def create_pretrained():
    return Regression(copy.deepcopy(train_network()))


def compute_max_norm(model):
    return max(compute_matrix_norm(parameter) for parameter in model.parameters() if parameter.ndim == 2)


@pytest.mark.filterwarnings("ignore:The weights that the failed fit")
@pytest.mark.parametrize("mode", ["clip", "rescale"])
def test_pretrained_weights_raise_before_modification(mode, tmp_path):
    model = create_pretrained()
    expected, ratio = copy.deepcopy(model.state_dict()), compute_matrix_norm(model.net[1].weight) / 0.5
    callbacks = MomentSharpCallback(0.5, mode), OnExceptionCheckpoint(tmp_path)
    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN) as error:
        create_trainer(*callbacks, enable_checkpointing=True).fit(model, create_loader(), create_loader())
    assert f"net.1 {ratio:.3g}x" in str(error.value)
    assert_equal(model.state_dict(), expected)
    assert_equal(torch.load(tmp_path / "on_exception.ckpt")["state_dict"], expected)
    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN):
        create_trainer(MomentSharpCallback(0.5, mode)).fit(
            model, create_loader(), ckpt_path=tmp_path / "on_exception.ckpt"
        )


def test_clip_pretrained_and_initial_accept_pretrained_weights():
    create_trainer(MomentSharpCallback(0.5, clip_pretrained=True)).fit(model := create_pretrained(), create_loader())
    assert 0.48 < compute_max_norm(model) <= 0.5
    create_trainer(MomentSharpCallback("initial")).fit(model := create_pretrained(), create_loader())
    assert compute_max_norm(model) > 0.9 * compute_max_norm(train_network())


def test_small_excess_is_projected():
    cap = compute_max_norm(train_network()) / 1.08
    create_trainer(MomentSharpCallback(cap)).fit(model := create_pretrained(), create_loader())
    assert compute_max_norm(model) <= cap


INITIALIZERS = {
    "normal": nn.init.normal_,
    "uniform with a mean": nn.init.uniform_,
    "orthogonal": functools.partial(nn.init.orthogonal_, gain=3),
    "constant": functools.partial(nn.init.constant_, val=0.1),
    "truncated normal": nn.init.trunc_normal_,
    "ICNR": lambda weight: weight.data.copy_(torch.randn_like(weight)[torch.arange(len(weight)) // 4]),
    "kaiming": nn.init.kaiming_normal_,
}


@pytest.mark.parametrize("name", INITIALIZERS)
def test_untrained_weights_are_projected(name):
    convolution = nn.Unflatten(1, (32, 2)), nn.Conv1d(32, 32, 3, padding=1), nn.Flatten()
    layers = nn.Linear(12, 64), *convolution, KroneckerLinear(64, 1024), KroneckerLinear(1024, 1024, 1)
    model = Regression(nn.Sequential(*layers, nn.Linear(1024, 32), nn.Linear(32, 32), nn.Linear(32, 6)))
    for weight in (parameter for parameter in model.parameters() if parameter.ndim > 1):
        INITIALIZERS[name](weight)
    create_trainer(callback := MomentSharpCallback(0.5), max_steps=1).fit(model, create_loader())
    assert len(callback.bounds) == 7
    assert compute_max_norm(model) <= 0.5


def test_untrained_head_on_pretrained_backbone_is_projected():
    model = create_pretrained()
    model.net[3] = nn.Linear(64, 48)
    create_trainer(MomentSharpCallback({"net.[34]": 0.5, "*": "initial"})).fit(model, create_loader())
    assert compute_matrix_norm(model.net[3].weight) <= 0.5


def test_pretrained_layers_among_untrained_layers_raise():
    model = create_pretrained()
    model.net[2] = nn.Sequential(*(nn.Linear(64, 64) for _ in range(6)))
    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN):
        create_trainer(MomentSharpCallback(0.5)).fit(model, create_loader())


def test_narrow_layers_are_projected():
    model = Regression(add_rank_one_terms(Regression().net))
    create_trainer(MomentSharpCallback(0.5)).fit(model, create_loader())
    assert compute_max_norm(model) <= 0.5


def test_cap_added_on_resume_skips_pretrained_check(tmp_path):
    (first := create_trainer()).fit(create_pretrained(), create_loader())
    first.save_checkpoint(tmp_path / "last.ckpt")
    model = Regression(create_network())
    create_trainer(MomentSharpCallback(0.5), max_epochs=2).fit(model, create_loader(), ckpt_path=tmp_path / "last.ckpt")
    assert compute_max_norm(model) <= 0.5


@pytest.mark.filterwarnings("ignore:The weights that the failed fit")
def test_pretrained_backbone_raises_on_unfreeze_and_after_resume(tmp_path):
    class Unfreezing(Regression):
        def on_train_epoch_start(self):
            self.net[:4].requires_grad_(self.current_epoch > 0)

    for checkpoint in (None, "last"):
        model = Unfreezing(create_pretrained().net)
        model.net[:4].requires_grad_(False)
        trainer = create_trainer(
            MomentSharpCallback(0.5), max_epochs=2, enable_checkpointing=True, default_root_dir=tmp_path
        )
        with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN):
            trainer.fit(model, create_loader(), ckpt_path=checkpoint and next(tmp_path.rglob("*.ckpt")))
        assert_equal(model.net[:4].state_dict(), train_network()[:4].state_dict())


def test_weights_loaded_in_on_train_start_count_as_initial():
    class LoadingLate(Regression):
        def on_train_start(self):
            self.net.load_state_dict(train_network().state_dict())

    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN):
        create_trainer(MomentSharpCallback(0.5)).fit(
            model := LoadingLate(create_network()), create_loader(), create_loader()
        )
    assert_equal(model.net.state_dict(), train_network().state_dict())
    create_trainer(MomentSharpCallback("initial")).fit(
        model := LoadingLate(create_network(), lr=0), create_loader(), create_loader()
    )
    assert_equal(model.net.state_dict(), train_network().state_dict())


def test_learning_rate_finder_does_not_skip_pretrained_check(tmp_path):
    callbacks = MomentSharpCallback(0.5), LearningRateFinder(num_training_steps=3, update_attr=False)
    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN):
        create_trainer(*callbacks, default_root_dir=tmp_path).fit(model := create_pretrained(), create_loader())
    assert_equal(model.net.state_dict(), train_network().state_dict())


def test_fit_without_batches_warns_and_leaves_weights_unchanged():
    with pytest.warns(match="controlled no layer"):
        create_trainer(callback := MomentSharpCallback(0.5), max_epochs=0).fit(
            model := create_pretrained(), create_loader()
        )
    assert_equal(model.net.state_dict(), train_network().state_dict())
    assert callback.caps == {}


def test_single_pretrained_layer_raises():
    model = Regression(nn.Sequential(nn.Linear(12, 64), train_network()[1], *create_network()[1:]))
    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN):
        create_trainer(MomentSharpCallback(0.5)).fit(copy.deepcopy(model), create_loader())


@pytest.mark.filterwarnings("ignore:The weights that the failed fit")
def test_pretrained_backbone_capped_on_unfreeze_raises():
    class Unfreezing(Regression):
        def on_train_epoch_start(self):
            self.net[:4].requires_grad_(self.current_epoch > 0)
            callback.max_norm = 0.5 if self.current_epoch else callback.max_norm

    callback, model = MomentSharpCallback({"net.4": 0.5, "*": None}), Unfreezing(create_pretrained().net)
    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN):
        create_trainer(callback, max_epochs=2).fit(model, create_loader())
    assert_equal(model.net[:4].state_dict(), train_network()[:4].state_dict())

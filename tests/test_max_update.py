"""``max_update`` through a Trainer, against a plain loop that takes a float64 SVD of each step."""

import copy
import functools
import math
import warnings

import lightning.pytorch as pl
import pytest
import schedulefree
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import LBFGS, SGD, Adam, AdamW

from lightning_spectral import KroneckerLinear, MomentSharpCallback, SpectralController
from tests.test_audit_callback import RecordingLogger
from tests.test_optimizers import Replaying, create_lookahead
from tests.test_resume import assert_equal, assert_resumes_exactly, create_mixed_model
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

CAP, MAX_UPDATE = 4.0, 0.01
"""No layer reaches this cap, so every change of a weight is a limited step."""
LIMIT = CAP * MAX_UPDATE


def create_callback(max_norm=CAP, **options):
    return MomentSharpCallback(max_norm, **{"max_update": MAX_UPDATE} | options)


def get_weights(model):
    return [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)]


def copy_weights(model):
    return [weight.detach().to(torch.float64, copy=True) for weight in get_weights(model)]


def step_with_exact_limit(model, optimizer, closure=None):
    previous = copy_weights(model)
    optimizer.step(closure)
    for weight, start in zip(get_weights(model), previous, strict=True):
        if (norm := compute_matrix_norm(weight - start)) > LIMIT:
            weight.data.copy_(start + (weight - start) * LIMIT / norm)


def compute_gradients(model, batches):
    model.zero_grad()
    loss = sum(map(model.training_step, batches)) / len(batches)
    loss.backward()
    return loss


def assert_close_to_reference(actual, expected, start):
    """An estimated norm is up to 1% too large, so the distance travelled may differ by about that."""
    for first, second, origin in zip(*map(copy_weights, (actual, expected, start)), strict=True):
        assert compute_matrix_norm(first - second) < 0.02 * compute_matrix_norm(second - origin)


def fit(model, *callbacks, batches=8, **settings):
    create_trainer(*callbacks, **settings).fit(model, create_loader(batches=batches))
    return model


def compute_step_norms(model, *callbacks, **settings):
    """``(batches, layers)``: the norm of each batch's change."""
    start, recorder = copy_weights(model), BatchEndRecorder(copy_weights)
    fit(model, *callbacks, recorder, **settings)
    pairs = zip([start, *recorder.values], recorder.values, strict=False)
    return torch.tensor([[compute_matrix_norm(y - x) for x, y in zip(*pair, strict=True)] for pair in pairs])


OPTIMIZERS = {
    "SGD": SGD,
    "Adam": Adam,
    "fused AdamW": functools.partial(AdamW, fused=True),
    "weight decay": functools.partial(SGD, weight_decay=5.0),
    "LBFGS": functools.partial(LBFGS, max_iter=3, history_size=1, tolerance_change=0),
}


@pytest.mark.parametrize(
    ("name", "options", "accumulation"),
    [(name, {}, 1) for name in OPTIMIZERS]
    + [("Adam", {"algorithm": "polynomial"}, 1), ("Adam", {"mode": "rescale"}, 1), ("SGD", {}, 2)],
)
def test_fit_matches_exactly_limited_loop(name, options, accumulation):
    start, batches = Regression(lr=0.1, optimizer=OPTIMIZERS[name]), list(create_loader(batches=4))
    actual = fit(copy.deepcopy(start), create_callback(**options), batches=4, accumulate_grad_batches=accumulation)
    optimizer = (expected := copy.deepcopy(start)).configure_optimizers()
    for index in range(0, len(batches), accumulation):
        closure = functools.partial(compute_gradients, expected, batches[index : index + accumulation])
        step_with_exact_limit(expected, optimizer, closure)
    assert_close_to_reference(actual, expected, start)


@pytest.mark.parametrize("uses_closure", [False, True])
def test_controller_matches_exactly_limited_loop(uses_closure):
    start = Regression(lr=0.1)
    actual, expected = copy.deepcopy(start), copy.deepcopy(start)
    optimizer, expected_optimizer = actual.configure_optimizers(), expected.configure_optimizers()
    with SpectralController(actual, optimizer, CAP, max_update=MAX_UPDATE):
        for batch in create_loader(batches=4):
            closure = functools.partial(compute_gradients, actual, [batch])
            optimizer.step(closure) if uses_closure else (closure(), optimizer.step())
            step_with_exact_limit(expected, expected_optimizer, functools.partial(compute_gradients, expected, [batch]))
    assert_close_to_reference(actual, expected, start)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "64-true"])
@pytest.mark.parametrize("options", [{}, {"algorithm": "polynomial"}, {"mode": "rescale"}, {"project_gradients": True}])
def test_steps_under_the_limit_are_bit_identical(options, precision):
    def train(max_update):
        torch.manual_seed(0)
        callback = create_callback(0.6, max_update=max_update, certify_every=3, **options)
        return fit(create_mixed_model(), callback, precision=precision).state_dict()

    assert_equal(train(2.0), train(None))


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_resume_is_exact_and_stores_no_copy(precision, tmp_path):
    assert_resumes_exactly(tmp_path, lambda: [create_callback(0.6, max_update=0.03)], precision=precision)
    fit(create_mixed_model(), callback := create_callback(0.6, algorithm="polynomial"))
    leaves = torch.utils._pytree.tree_leaves(callback.state_dict())
    assert not any(isinstance(leaf, torch.Tensor) and leaf.numel() > 100 for leaf in leaves)


def test_training_survives_100_times_the_learning_rate():
    def compute_final_loss(lr, max_update):
        torch.manual_seed(0)
        teacher = nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 6)).requires_grad_(False)
        sizes, inputs = [(12, 48), (48, 48), (48, 6)], torch.randn(101, 64, 12)
        layers = [module for size in sizes for module in (nn.Linear(*size, bias=False), nn.ReLU())]
        model, (held_out, *batches) = Regression(nn.Sequential(*layers[:-1]), lr), [(x, teacher(x)) for x in inputs]
        create_trainer(create_callback(1.5, max_update=max_update)).fit(model, iter(batches))
        return model.training_step(held_out).item()

    tuned_loss = compute_final_loss(0.01, None)
    assert compute_final_loss(1.0, 0.02) < 1.5 * tuned_loss
    assert compute_final_loss(1.0, None) > 4 * tuned_loss


def test_logged_fraction_counts_the_steps_since_the_last_log():
    def set_learning_rate(trainer, module, batch, index):
        trainer.optimizers[0].param_groups[0]["lr"] = 1.0 if index in (0, 4, 5, 7) else 1e-5

    logger, schedule = RecordingLogger(), pl.callbacks.LambdaCallback(on_train_batch_start=set_learning_rate)
    fit(Regression(optimizer=SGD), schedule, create_callback(), batches=12, logger=logger, log_every_n_steps=4)
    for name in ("net.0", "net.2"):
        assert logger.points[f"moment_sharp/{name}/limited_fraction"] == {4: 0.25, 8: 0.75, 12: 0.0}


def test_assignment_takes_effect_at_the_next_step():
    callback, values = create_callback(max_update=None), [None, 0.01, 0.02, None, 0.005]
    schedule = pl.callbacks.LambdaCallback(
        on_train_batch_start=lambda *x: setattr(callback, "max_update", values[x[3]])
    )
    norms = compute_step_norms(Regression(lr=0.05), callback, schedule, batches=len(values))
    for value, row in zip(values, norms, strict=True):
        assert row.min() > 0.1 if value is None else row.tolist() == pytest.approx([0.995 * value * CAP] * 2, rel=0.02)


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_before_backward", "on_before_optimizer_step"])
def test_change_outside_the_step_is_kept(hook):
    def negate_weights(trainer, module, *_):
        for weight in get_weights(module):
            weight.data.neg_()
        written.append(copy_weights(module))

    written, recorder = [], BatchEndRecorder(copy_weights)
    fit(Regression(lr=0.1), create_callback(), pl.callbacks.LambdaCallback(**{hook: negate_weights}), recorder)
    for before, after in zip(written, recorder.values, strict=True):
        assert all(0.97 * LIMIT < compute_matrix_norm(y - x) < 1.02 * LIMIT for x, y in zip(before, after, strict=True))


def test_validation_of_averaged_weights_changes_no_step():
    def train(*callbacks):
        torch.manual_seed(0)
        model, recorder = Regression(lr=0.1), BatchEndRecorder(copy_weights)
        trainer = create_trainer(*callbacks, create_callback(), recorder, val_check_interval=2)
        trainer.fit(model, create_loader(), create_loader(batches=1))
        return recorder.values

    assert_equal(train(EMAWeightAveraging(decay=0.9)), train())


@pytest.mark.parametrize("is_fused", [False, True])
def test_step_that_the_scaler_skips_changes_nothing(is_fused):
    class Overflowing(Regression):
        def training_step(self, batch):
            return super().training_step(batch) * (math.inf if self.trainer.fit_loop.batch_idx % 3 == 1 else 1)

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0))
    model = Overflowing(lr=0.1, optimizer=functools.partial(AdamW, fused=is_fused))
    norms = compute_step_norms(model, create_callback(), plugins=plugin, batches=6)
    assert not norms[[1, 4]].any()
    assert ((norms[[0, 2, 3, 5]] / LIMIT - 0.995).abs() < 0.02).all()


class TwoOptimizers(Regression):
    """Each batch takes two steps of each layer's optimizer, and records their norms."""

    def __init__(self, is_raw):
        super().__init__(lr=0.1)
        self.automatic_optimization, self.is_raw, self.norms = False, is_raw, []

    def training_step(self, batch):
        for optimizer in 2 * self.optimizers(use_pl_optimizer=not self.is_raw):
            previous = copy_weights(self)
            self.manual_backward(super().training_step(batch))
            optimizer.step()
            optimizer.zero_grad()
            self.norms += [compute_matrix_norm(y - x) for x, y in zip(previous, get_weights(self), strict=True)]

    def configure_optimizers(self):
        return [Adam(self.net[index].parameters(), self.lr) for index in (0, 2)]


@pytest.mark.parametrize("is_raw", [False, True])
def test_each_manual_step_of_each_optimizer_is_limited(is_raw):
    model = fit(TwoOptimizers(is_raw), create_callback(), batches=2)
    assert model.norms == pytest.approx([0.995 * LIMIT, 0, 0, 0.995 * LIMIT] * 4, rel=0.02)


class SharpnessAware(torch.optim.Optimizer):
    """Evaluates its closure at perturbed weights, and restores them before the inner step."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {})
        self.inner = Adam(self.param_groups, lr)
        self.param_groups = self.inner.param_groups

    def step(self, closure):
        for sign in (1, -1):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(sign * 0.1)
            if sign > 0:
                closure()
        self.inner.step()


@pytest.mark.parametrize("optimizer", [SharpnessAware, create_lookahead])
def test_inner_step_of_a_wrapping_optimizer_is_limited(optimizer):
    norms = compute_step_norms(Regression(lr=0.1, optimizer=optimizer), create_callback(), batches=2)
    assert ((norms[0] / LIMIT - 0.995).abs() < 0.02).all()


def test_untrained_and_frozen_weights_keep_their_bits():
    class PartlyTrained(Regression):
        def __init__(self):
            super().__init__(nn.Sequential(KroneckerLinear(12, 12), *(nn.Linear(12, x) for x in (12, 12, 6))), 0.1)
            self.unused = nn.Linear(12, 12)
            self.net[0].A.requires_grad_(False), self.net[1].requires_grad_(False)

    model = PartlyTrained()
    start = copy.deepcopy(model.state_dict())
    changed = {name for name, x in fit(model, create_callback()).state_dict().items() if not x.equal(start[name])}
    assert changed == {"net.0.B", "net.0.bias", "net.2.weight", "net.2.bias", "net.3.weight", "net.3.bias"}


def test_update_without_hooks_warns_once():
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        fit(Replaying(), create_callback())
    assert sum("cannot apply `max_update`" in str(record.message) for record in records) == 1


def test_schedule_free_optimizer_raises():
    with pytest.raises(ValueError, match="cannot limit the schedule-free AdamWScheduleFree"):
        fit(Regression(optimizer=schedulefree.AdamWScheduleFree), create_callback())


@pytest.mark.parametrize("value", [0, -0.1, 0.004, math.nan, math.inf, True, "0.1"])
def test_invalid_value_raises(value):
    with pytest.raises(ValueError, match="`max_update` must be"):
        create_callback(max_update=value)


def test_penalty_mode_raises():
    with pytest.raises(ValueError, match="`max_update` requires mode='clip'"):
        create_callback(mode="penalty")
    with pytest.raises(ValueError, match="`max_update` requires mode='clip'"):
        MomentSharpCallback(CAP, "penalty").max_update = 0.1

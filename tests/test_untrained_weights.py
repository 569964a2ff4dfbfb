"""A weight that training does not update stays bit-identical, regardless of ``requires_grad`` and the optimizer."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    LambdaCallback,
    LearningRateFinder,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_spectral import KyFanCertificateCallback, MomentSharpCallback, TrueNormAuditCallback
from tests.test_resume import assert_equal, assert_resumes_exactly
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

CAP = 0.5
CALLBACKS = {
    "clip": lambda: [MomentSharpCallback(CAP, certify_every=3)],
    "rescale": lambda: [MomentSharpCallback(CAP, "rescale")],
    "penalty": lambda: [MomentSharpCallback(CAP, "penalty", alpha=1.0)],
    "initial": lambda: [MomentSharpCallback("initial")],
    "Ky Fan": lambda: [KyFanCertificateCallback(alpha=0.1)],
    "all": lambda: [MomentSharpCallback(CAP), KyFanCertificateCallback(), TrueNormAuditCallback()],
}


def create_network(width=20):
    return nn.Sequential(nn.Linear(12, width), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 6))


def add_rank_one_terms(network, norm=9.0):
    """Add an outlying singular value to each matrix, as the pretrained-weight check expects of trained weights."""
    for weight in (parameter for parameter in network.parameters() if parameter.ndim == 2):
        left, right = (nn.functional.normalize(torch.randn(size), dim=0) for size in weight.shape)
        weight.data += norm * left.outer(right)
    return network


class Distillation(Regression):
    """The optimizer holds the teacher's parameters too, and the teacher has the student's shapes."""

    def __init__(self, width=20, usage="no_grad"):
        super().__init__(create_network(width))
        self.teacher, self.usage = add_rank_one_terms(create_network(width)), usage
        self.validated_norms, self.targets = [], []

    def training_step(self, batch, batch_idx):
        if self.usage == "skipped first batch" and self.global_step == 0:
            with torch.no_grad():
                self.teacher(batch[0])
            return None
        if self.usage == "never" or (self.usage == "late" and self.global_step < 4):
            return super().training_step(batch)
        with torch.set_grad_enabled(self.usage == "detached"):
            targets = self.teacher(batch[0]).detach()
        self.targets.append(targets)
        return super().training_step((batch[0], targets))

    def validation_step(self, batch):
        self.validated_norms.append(max(compute_matrix_norm(self.net[index].weight) for index in (0, 1, 3)))


class ManualDistillation(Distillation):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        super().training_step(batch, batch_idx).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", CALLBACKS)
@pytest.mark.parametrize(
    ("module", "width", "training"),
    [(Distillation, 20, True), (Distillation, 64, False), (ManualDistillation, 20, False)],
)
def test_teacher_is_treated_as_frozen(name, module, width, training, tmp_path):
    model = module(width)
    model.teacher.train(training)
    reference = copy.deepcopy(model)
    reference.teacher.requires_grad_(False)
    for each in (reference, model):
        checkpoint_callback = ModelCheckpoint(tmp_path / str(each is model), every_n_train_steps=1, save_top_k=-1)
        create_trainer(*CALLBACKS[name](), checkpoint_callback, enable_checkpointing=True).fit(
            each, create_loader(), create_loader(batches=1)
        )
    assert_equal(model.teacher.state_dict(), reference.teacher.state_dict())
    # Layers too narrow to look pretrained are projected until the first batch shows that they get no gradient.
    assert_equal(model.targets[1:], reference.targets[1:])
    for path in tmp_path.glob("True/*.ckpt"):
        assert_equal(torch.load(path)["state_dict"]["teacher.1.weight"], reference.teacher[1].weight.data)
    assert name not in ("clip", "rescale") or max(model.validated_norms) <= CAP


@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("name", ["clip", "all"])
@pytest.mark.parametrize("usage", ["detached", "late", "never", "skipped first batch"])
def test_layer_without_gradient_is_unchanged_and_uncapped(name, usage, capsys):
    model, callbacks = Distillation(usage=usage), CALLBACKS[name]()
    expected = copy.deepcopy(model.teacher.state_dict())
    monitor = BatchEndRecorder(lambda _: assert_equal(model.teacher.state_dict(), expected))
    create_trainer(*callbacks, monitor, accumulate_grad_batches=1 + (usage == "late")).fit(
        model, create_loader(), create_loader(batches=1)
    )
    assert_equal(model.teacher.state_dict(), expected)
    assert list(callbacks[0].caps) == list(callbacks[0].bounds) == ["net.0", "net.1", "net.3"]
    assert max(model.validated_norms) <= CAP
    assert "teacher.0, teacher.1, teacher.3" in capsys.readouterr().out.split("until they get a gradient")[1]


def test_pretrained_teacher_is_unchanged_during_sanity_check():
    model = Distillation(64)
    expected, recorded = model.teacher[1].weight.clone(), []
    monitor = LambdaCallback(on_validation_batch_end=lambda *_: recorded.append(model.teacher[1].weight.clone()))
    create_trainer(MomentSharpCallback(CAP), monitor, max_steps=1).fit(model, create_loader(), create_loader(batches=1))
    assert_equal(recorded[0], expected)


def test_moving_average_in_optimizer_is_not_projected():
    class Polyak(Distillation):
        def on_train_start(self):
            self.teacher.load_state_dict(add_rank_one_terms(create_network()).state_dict())
            self.expected = copy.deepcopy(self.teacher)

        def on_train_batch_end(self, *_):
            for target in (self.teacher, self.expected):
                for average, parameter in zip(target.parameters(), self.net.parameters(), strict=True):
                    average.data.lerp_(parameter.data, 0.01)

    create_trainer(MomentSharpCallback(CAP, certify_every=2)).fit(
        model := Polyak(), create_loader(), create_loader(batches=1)
    )
    assert_equal(model.teacher.state_dict(), model.expected.state_dict())


def test_student_also_run_under_no_grad_gets_gradient_at_projected_weights():
    class Bootstrapping(Regression):
        def training_step(self, batch):
            prediction = self(batch[0])
            with torch.no_grad():
                target = self(2 * batch[0])
            return (prediction - target).square().mean()

        def on_before_optimizer_step(self, optimizer):
            reference = copy.deepcopy(self.net)
            x = next(iter(create_loader()))[0]
            (reference(x) - reference(2 * x).detach()).square().mean().backward()
            torch.testing.assert_close(self.net[0].weight.grad, reference[0].weight.grad)
            assert compute_matrix_norm(self.net[0].weight) <= CAP

    create_trainer(MomentSharpCallback(CAP), max_steps=1).fit(Bootstrapping(), create_loader())


@pytest.mark.parametrize("create_other", [EMAWeightAveraging, lambda: LearningRateFinder(num_training_steps=3)])
@pytest.mark.parametrize("order", [1, -1])
def test_teacher_is_unchanged_with_weight_swapping_callbacks(create_other, order, tmp_path):
    model = Distillation(usage="detached")
    expected = copy.deepcopy(model.teacher.state_dict())
    if isinstance(other := create_other(), LearningRateFinder):
        other._update_attr = False
    create_trainer(*[MomentSharpCallback(CAP), other][::order], default_root_dir=tmp_path).fit(
        model, create_loader(), create_loader()
    )
    # Averaging equal values introduces rounding error.
    torch.testing.assert_close(model.teacher.state_dict(), expected)


@pytest.mark.parametrize("hook", ["validation_step", "training_step"])
def test_failure_before_first_gradient_leaves_weights_unchanged(hook, tmp_path):
    model = Distillation()
    expected = copy.deepcopy(model.state_dict())
    setattr(model, hook, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit = create_trainer(OnExceptionCheckpoint(tmp_path), MomentSharpCallback(CAP), enable_checkpointing=True).fit
        fit(model, create_loader(), create_loader())
    assert_equal(model.state_dict(), expected)
    assert_equal(torch.load(tmp_path / "on_exception.ckpt")["state_dict"], expected)
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def test_trained_layer_has_projected_weights_in_first_no_grad_pass():
    class Rollout(Regression):
        def training_step(self, batch):
            with torch.no_grad():
                old_output = self(batch[0])
            output = checkpoint(self.net, batch[0].requires_grad_(), use_reentrant=True)
            assert_equal(output.detach(), old_output)
            assert compute_matrix_norm(self.net[0].weight) <= CAP
            return output.square().mean()

    create_trainer(MomentSharpCallback(CAP), max_steps=1).fit(Rollout(), create_loader())


def test_copy_made_in_first_batch_has_no_hooks():
    def copy_network(_, module, *__):
        copies.append(copy.deepcopy(module.net))

    copies = []
    create_trainer(MomentSharpCallback(CAP), LambdaCallback(on_train_batch_start=copy_network)).fit(
        Distillation(), create_loader()
    )
    assert compute_matrix_norm(pickle.loads(pickle.dumps(copies[0]))[0].weight) <= CAP


def test_layer_updated_through_autograd_grad_is_capped():
    class Mixed(Regression):
        def training_step(self, batch):
            (gradient,) = torch.autograd.grad(super().training_step(batch), self.net[0].weight)
            self.net[0].weight.data -= gradient
            return (self.net[2](self.net[:2](batch[0]).detach()) - batch[1]).square().mean()

    norms = BatchEndRecorder(lambda model: compute_matrix_norm(model.net[0].weight))
    create_trainer(MomentSharpCallback(CAP), norms).fit(model := Mixed(), create_loader())
    assert 0.97 * CAP < max(norms.values) <= 1.02 * CAP
    assert not any(parameter._backward_hooks for parameter in model.parameters())


class Intermittent(Distillation):
    """``early`` runs only at step 0, and ``late`` only at the first step after the resume."""

    def __init__(self):
        super().__init__()
        self.early, self.late = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        return {0: self.early, 5: self.late}.get(self.global_step, nn.Identity())(self.net(x))


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("name", ["clip", "all"])
def test_resume_is_exact_with_intermittent_gradients(name, tmp_path):
    assert_resumes_exactly(tmp_path, CALLBACKS[name], create_model=Intermittent)


def test_compiled_model_has_no_graph_break():
    torch.compiler.reset()
    model = Distillation()
    expected = copy.deepcopy(model.teacher.state_dict())
    create_trainer(MomentSharpCallback(CAP)).fit(torch.compile(model, backend="eager", fullgraph=True), create_loader())
    assert_equal(model.teacher.state_dict(), expected)

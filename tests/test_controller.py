"""``SpectralController`` in plain loops, against the Trainer and against float64 SVDs; and ``clip_weights``."""

import copy
import functools
import gc
import io
import weakref

import lightning
import pytest
import torch
from schedulefree import AdamWScheduleFree
from timm.optim import Lookahead
from torch import nn

from lightning_spectral import MomentSharpCallback, SpectralController, clip_weights
from tests.test_penalty_strength import SGD, compute_excess_penalty
from tests.test_pretrained_guard import PRETRAINED_ERROR_PATTERN, create_pretrained, train_network
from tests.test_resume import assert_equal, create_mixed_model
from tests.test_untrained_weights import Distillation
from tests.training import Regression, compute_jacobian_norm, compute_matrix_norm, create_loader, create_trainer

CAP = 0.6
MODES = ["clip", "rescale", "penalty"]
INPUT_SHAPES = {0: (12,), 2: (4, 6), 4: (48,), 6: (40,)}
EXACT_PENALTY = {"max_norm": 0.5, "mode": "penalty", "order": 2, "moments": "exact", "alpha": 0.2}


def take_steps(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model.training_step(batch).backward()
        optimizer.step()


def compute_max_norm(module):
    return max(compute_matrix_norm(parameter) for parameter in module.parameters() if parameter.ndim == 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_norm", [CAP, "initial", {"net.4": None, "*": CAP}])
def test_plain_loop_matches_trainer(mode, max_norm):
    expected = copy.deepcopy(model := create_mixed_model())
    create_trainer(callback := MomentSharpCallback(max_norm, mode, certify_every=3), max_epochs=2).fit(
        expected, create_loader()
    )
    optimizer = model.configure_optimizers()
    with SpectralController(model, optimizer, max_norm, mode, certify_every=3) as controller:
        for _ in range(2):
            take_steps(model, optimizer, create_loader())
            bounds = controller.certify_weights()
    assert_equal(model.state_dict(), expected.state_dict())
    assert controller.caps == callback.caps
    for name, bound in bounds.items():
        index = int(name.removeprefix("net."))
        assert compute_jacobian_norm(model.net[index], INPUT_SHAPES[index]) <= bound
        assert mode == "penalty" or bound <= controller.caps[name]


def test_plain_loop_with_two_optimizers_matches_trainer():
    class Alternating(Regression):
        automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.Adam(self.net[index].parameters(), 0.05) for index in (0, 2)]

        def take_steps(self, batch, optimizers):
            for optimizer in optimizers:
                optimizer.zero_grad()
                super().training_step(batch).backward()
                optimizer.step()

        def training_step(self, batch):
            self.take_steps(batch, self.optimizers())

    expected = copy.deepcopy(model := Alternating())
    create_trainer(MomentSharpCallback(CAP)).fit(expected, create_loader())
    controller = SpectralController(model, optimizers := model.configure_optimizers(), CAP)
    for batch in create_loader():
        model.take_steps(batch, optimizers)
    controller.certify_weights()
    assert_equal(model.state_dict(), expected.state_dict())


def step_plainly(optimizer, compute_loss, *_):
    optimizer.zero_grad()
    compute_loss().backward()
    optimizer.step()


def step_with_accumulation(optimizer, compute_loss, *_):
    optimizer.zero_grad()
    for _ in range(3):
        (compute_loss() / 3).backward()
    optimizer.step()


def step_with_closure(optimizer, compute_loss, *_):
    def closure():
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        return loss

    optimizer.step(closure)


def step_with_scaler(optimizer, compute_loss, scaler, _):
    optimizer.zero_grad()
    scaler.scale(compute_loss()).backward()
    scaler.step(optimizer)
    scaler.update()


def step_with_clipping(optimizer, compute_loss, scaler, controller):
    optimizer.zero_grad()
    scaler.scale(compute_loss()).backward()
    scaler.unscale_(optimizer)
    if controller:
        controller.add_penalty_gradients()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    scaler.step(optimizer)
    scaler.update()


def step_with_late_unscaling(optimizer, compute_loss, scaler, controller):
    """Fabric and accelerate unscale and clip in one call."""
    optimizer.zero_grad()
    scaler.scale(compute_loss()).backward()
    if controller:
        controller.add_penalty_gradients(loss_scale=scaler.get_scale())
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    scaler.step(optimizer)
    scaler.update()


SCALED_STEPS = (step_with_scaler, step_with_clipping, step_with_late_unscaling)


@pytest.mark.parametrize(
    ("step", "create_optimizer"),
    [
        (step_plainly, SGD),
        (step_with_accumulation, SGD),
        (step_with_closure, SGD),
        (step_with_closure, functools.partial(torch.optim.LBFGS, max_iter=3, tolerance_change=0)),
        *((step, functools.partial(SGD, fused=x)) for step in SCALED_STEPS for x in (0, True)),
    ],
)
def test_penalty_matches_term_in_loss(step, create_optimizer):
    def train(how):
        torch.manual_seed(0)
        model = Regression().double()
        optimizer, scaler = create_optimizer(model.parameters(), 0.01), torch.amp.GradScaler("cpu", growth_interval=2)
        controller = SpectralController(model, optimizer, **EXACT_PENALTY) if how == "controller" else None
        for index, batch in enumerate(create_loader(dtype=torch.float64)):
            # The scaler skips the step whose loss overflows.
            factor = torch.inf if index == 3 and step in SCALED_STEPS else 1

            def compute_loss(batch=batch, factor=factor):
                penalty = (
                    sum(compute_excess_penalty(layer.weight) for layer in model.net[::2]) if how == "written" else 0
                )
                return factor * model.training_step(batch) + penalty

            step(optimizer, compute_loss, scaler, controller)
        return nn.utils.parameters_to_vector(model.parameters())

    expected = train("written")
    assert (train("controller") - expected).norm() <= 1e-5 * (train("without") - expected).norm()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_norm", [CAP, "initial"])
@pytest.mark.parametrize("certifies", [False, True])
@pytest.mark.parametrize("order", ["weights, create, state", "create, weights, state", "create, state, weights"])
def test_resume_is_exact(mode, max_norm, certifies, order):
    batches, model = list(create_loader()), create_mixed_model()
    optimizer = model.configure_optimizers()
    controller = SpectralController(model, optimizer, max_norm, mode, certify_every=3)
    take_steps(model, optimizer, batches[:4])
    if certifies:
        controller.certify_weights()
    torch.save([each.state_dict() for each in (model, optimizer, controller)], file := io.BytesIO())
    weights, optimizer_state, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    take_steps(model, optimizer, batches[4:])

    resumed = create_mixed_model()
    (resumed_optimizer := resumed.configure_optimizers()).load_state_dict(optimizer_state)
    for action in order.split(", "):
        if action == "create":
            resumed_controller = SpectralController(resumed, resumed_optimizer, max_norm, mode, certify_every=3)
        else:
            resumed.load_state_dict(weights) if action == "weights" else resumed_controller.load_state_dict(state)
    assert resumed_controller.caps == controller.caps
    take_steps(resumed, resumed_optimizer, batches[4:])
    assert resumed_controller.certify_weights() == controller.certify_weights()
    assert_equal(resumed.state_dict(), model.state_dict())


def test_only_given_optimizer_is_hooked_and_close_removes_hooks():
    model, other = Regression(lr=0.3), Regression(lr=0.3)
    optimizer, rng_state = model.configure_optimizers(), torch.get_rng_state()
    with SpectralController(nn.ModuleList([model, other]), optimizer, CAP) as controller:
        assert torch.equal(torch.get_rng_state(), rng_state)
        take_steps(model, optimizer, create_loader())
        take_steps(other, other.configure_optimizers(), create_loader())
        assert compute_max_norm(model) <= 1.02 * CAP < compute_max_norm(other)
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
    assert not any(parameter._backward_hooks for parameter in model.parameters())
    take_steps(model, optimizer, create_loader())
    assert compute_max_norm(model) > 1.1 * CAP
    assert list(controller.caps) == ["0.net.0", "0.net.2"]
    with pytest.raises(RuntimeError, match="is closed"):
        controller.certify_weights()
    weight = weakref.ref(model.net[0].weight)
    del model, optimizer, controller
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_teacher_is_unchanged_also_if_cast_after_creation(dtype):
    model = Distillation()
    expected, optimizer = copy.deepcopy(model.teacher).to(dtype), model.configure_optimizers()
    controller = SpectralController(model, optimizer, CAP)
    model.to(dtype)
    for index, batch in enumerate(create_loader(dtype=dtype)):
        optimizer.zero_grad()
        model.training_step(batch, index).backward()
        optimizer.step()
        assert_equal(model.teacher.state_dict(), expected.state_dict())
    assert list(controller.certify_weights()) == ["net.0", "net.1", "net.3"]


def test_inner_optimizer_with_shared_parameter_groups_is_hooked():
    model = Regression(lr=0.3)
    controller = SpectralController(model, Lookahead(inner := model.configure_optimizers()), CAP)
    take_steps(model, inner, create_loader())
    assert 0.97 * CAP < compute_max_norm(model) <= 1.02 * CAP
    assert len(controller.caps) == 2


def test_update_without_step_hook_does_not_raise_initial_caps():
    model = Regression(lr=0.3)
    caps = (controller := SpectralController(model, model.configure_optimizers(), "initial")).caps
    take_steps(model, model.configure_optimizers(), create_loader())
    assert list(controller.certify_weights()) == list(caps)
    assert controller.caps == caps
    assert compute_max_norm(model) <= max(caps.values())


def test_second_controller_on_same_weights_is_refused_until_first_is_closed():
    optimizer = (model := Regression()).configure_optimizers()
    with SpectralController(model, optimizer, CAP, include="net.0"):
        SpectralController(model, optimizer, CAP, include="net.2").close()
        with pytest.raises(ValueError, match=r"another SpectralController caps the same weights: \['net.0'\]"):
            SpectralController(model, optimizer, 4.0)
    assert set(SpectralController(model, optimizer, 4.0).caps.values()) == {4.0}


def test_weights_that_are_certified_before_the_first_step_stay_proven():
    model = Regression()
    with SpectralController(model, model.configure_optimizers(), CAP) as controller, torch.no_grad():
        model(torch.ones(12))
        controller.certify_weights()
        model(torch.ones(12))
        assert compute_max_norm(model) <= CAP
    assert compute_max_norm(model) <= CAP


@pytest.mark.parametrize("first_call", ["step", "certify_weights"])
@pytest.mark.parametrize("loads_late", [False, True])
def test_pretrained_weights_are_refused(first_call, loads_late):
    model = create_pretrained()
    if loads_late:
        model.net[1].reset_parameters(), model.net[3].reset_parameters()
    controller = SpectralController(model, optimizer := model.configure_optimizers(), CAP)
    model.net.load_state_dict(train_network().state_dict()) if loads_late else None
    with pytest.raises(ValueError, match=PRETRAINED_ERROR_PATTERN), controller:
        take_steps(model, optimizer, create_loader()) if first_call == "step" else controller.certify_weights()
    assert_equal(model.net.state_dict(), train_network().state_dict())


def test_max_norm_can_be_assigned_and_the_model_converted_after_creation():
    model = Regression(lr=0.1, optimizer=AdamWScheduleFree)
    (optimizer := model.configure_optimizers()).train()
    controller = SpectralController(model, optimizer, 2.0)
    take_steps(model.double(), optimizer, create_loader(dtype=torch.float64))
    controller.max_norm = CAP
    take_steps(model, optimizer, create_loader(batches=1, dtype=torch.float64))
    assert set(controller.caps.values()) == {CAP}
    assert 0.97 * CAP < compute_max_norm(model) <= 1.02 * CAP
    assert compute_matrix_norm(optimizer.state[model.net[0].weight]["z"]) <= 1.02 * CAP


def test_log_fn_gets_estimates_and_proofs_at_their_steps():
    model, logged = Regression(), {}
    options = {"log_fn": lambda scalars, step: logged.setdefault(step, {}).update(scalars), "log_every_n_steps": 3}
    SpectralController(model, optimizer := model.configure_optimizers(), CAP, certify_every=8, **options)
    take_steps(model, optimizer, create_loader())
    assert list(logged) == [3, 6, 8]
    assert logged[6]["moment_sharp/net.0/estimate"] == pytest.approx(CAP, rel=0.03)
    assert compute_matrix_norm(model.net[0].weight) <= logged[8]["moment_sharp/net.0/bound"] <= CAP


@pytest.mark.parametrize("compiles", [False, True])
def test_fabric_and_compile_wrappers_give_same_weights(compiles):
    expected = copy.deepcopy(model := Regression())
    SpectralController(expected, optimizer := expected.configure_optimizers(), CAP)
    take_steps(expected, optimizer, create_loader())
    fabric = lightning.Fabric(accelerator="cpu")
    network = torch.compile(model.net, backend="eager", fullgraph=True) if compiles else model.net
    network, optimizer = fabric.setup(network, model.configure_optimizers())
    controller = SpectralController(network, optimizer, CAP)
    for x, y in create_loader():
        optimizer.zero_grad()
        fabric.backward((network(x) - y).abs().square().mean())
        optimizer.step()
    assert list(controller.caps) == ["0", "2"]
    assert_equal(model.state_dict(), expected.state_dict())


class HooklessOptimizer(torch.optim.Optimizer):
    """It skips ``Optimizer.__init__``, which makes ``step`` run hooks for every instance of the class."""

    def __init__(self):
        pass

    def step(self):
        pass


@pytest.mark.parametrize(
    ("replace", "error", "message"),
    [
        (lambda optimizer: {"model": optimizer}, TypeError, "`model` must be a torch.nn.Module, not a Adam"),
        (lambda optimizer: {"optimizer": 2.0}, TypeError, "`optimizer` must be .* not a float"),
        (lambda _: {"optimizer": HooklessOptimizer()}, TypeError, "not a HooklessOptimizer. If it wraps"),
        (lambda optimizer: {"optimizer": []}, ValueError, "use clip_weights"),
        (lambda optimizer: {"model": nn.Linear(2, 2)}, ValueError, "none of its supported layers is being trained"),
        (lambda optimizer: {"mode": "clamp"}, ValueError, "`mode` must be one of"),
        (lambda optimizer: {"include": "head"}, ValueError, "pattern 'head' matches no layer"),
    ],
)
def test_invalid_argument_raises_before_any_change(replace, error, message):
    model = Regression()
    expected, optimizer = copy.deepcopy(model.state_dict()), model.configure_optimizers()
    with pytest.raises(error, match=message):
        SpectralController(**{"model": model, "optimizer": optimizer, "max_norm": CAP} | replace(optimizer))
    assert_equal(model.state_dict(), expected)
    assert not optimizer._optimizer_step_post_hooks


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_clip_weights_proves_every_kind_of_layer_even_if_frozen(dtype):
    network = create_mixed_model().net.to(dtype).requires_grad_(False)
    bounds = clip_weights(network, 0.3)
    for index, shape in INPUT_SHAPES.items():
        assert 0.85 * 0.3 < compute_jacobian_norm(network[index], shape) <= bounds[str(index)] <= 0.3
    expected = copy.deepcopy(network.state_dict())
    assert max(clip_weights(network, 0.3).values()) <= 0.3
    assert_equal(network.state_dict(), expected)


def test_clip_weights_changes_only_the_selected_singular_values_over_the_cap():
    network = copy.deepcopy(train_network())
    cap = 0.6 * compute_matrix_norm(network[1].weight)
    assert list(clip_weights(network, {"1": cap, "0": None, "*": 100.0}, exclude="4")) == ["1", "3"]
    expected = torch.linalg.svdvals(train_network()[1].weight.double()).clamp(max=0.98 * cap)
    torch.testing.assert_close(torch.linalg.svdvals(network[1].weight.double()), expected, rtol=0, atol=0.01 * cap)
    del network[1]
    assert_equal(list(network.parameters()), [p for index in (0, 3, 4) for p in train_network()[index].parameters()])


@pytest.mark.parametrize(
    ("damage", "max_norm", "message"),
    [
        (lambda layer: None, "initial", "takes numbers"),
        (nn.utils.parametrizations.weight_norm, 0.1, r"'2' cannot be controlled.*exclude=\['2'\]"),
        (lambda layer: layer.weight.data[0].fill_(torch.nan), 0.1, "weight of '2' holds NaN"),
    ],
)
def test_clip_weights_raises_before_any_change(damage, max_norm, message):
    damage((network := Regression().net)[2])
    expected = network[0].weight.clone()
    with pytest.raises((ValueError, FloatingPointError), match=message):
        clip_weights(network, max_norm)
    assert_equal(network[0].weight.data, expected.data)

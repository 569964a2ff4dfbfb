"""``lipschitz_bound`` on whole models: against gradient ascent, and with hooks and other side effects."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from lightning_spectral.analysis import NoLipschitzBoundError, lipschitz_bound
from lightning_spectral.nn import KroneckerLinear
from tests.test_lipschitz_rules import Function, compute_linear_norm


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def compute_matrix_norm(weight):
    return torch.linalg.matrix_norm(weight.detach().double(), 2).item()


def search_max_jacobian_norm(model, shape, steps):
    """Alternate a power iteration on the Jacobian with a gradient step on the point where it is taken."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    x = torch.randn(shape, requires_grad=True)
    optimizer = torch.optim.Adam([x], lr=0.1, maximize=True)
    left, max_norm = torch.randn_like(model(x)), 0.0
    for _ in range(steps):
        left = (left / left.norm()).requires_grad_()
        (input_gradient,) = torch.autograd.grad(model(x), x, left, create_graph=True)
        max_norm = max(max_norm, input_gradient.norm().item())
        left, x.grad = torch.autograd.grad(input_gradient.norm(), (left, x), materialize_grads=True)
        optimizer.step()
    return max_norm


def randomize_batch_norm(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight)
            layer.running_var.uniform_(0.2, 2)
    return model


def test_gradient_ascent_stays_under_bound_of_mlp():
    model = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 7), nn.SiLU(), nn.Dropout(), nn.Linear(7, 3))
    for index in (0, 2, 5):
        nn.init.orthogonal_(model[index].weight, gain=3)  # The bound is then nearly reachable.
    bound = lipschitz_bound(model, torch.zeros(1, 6))
    assert bound.dtype == torch.float64 and bound.shape == ()
    assert 0.8 * bound < search_max_jacobian_norm(model, (1, 6), steps=100) <= bound


def test_gradient_ascent_stays_under_bound_of_conv_net():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(4), nn.GELU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(4, 6, 3, stride=2, padding=1), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 3)),
    )
    bound = lipschitz_bound(randomize_batch_norm(model), torch.zeros(1, 2, 8, 8))
    assert bound / 50 < search_max_jacobian_norm(model, (1, 2, 8, 8), steps=40) <= bound


def test_gradient_ascent_stays_under_bound_of_resnet18():
    model = randomize_batch_norm(pytest.importorskip("torchvision.models").resnet18())
    assert (
        0
        < search_max_jacobian_norm(model, (1, 3, 32, 32), steps=4)
        <= lipschitz_bound(model, torch.zeros(1, 3, 32, 32))
        < 1e20
    )


def test_bound_is_tight_for_residual_block_with_shared_layer():
    layer = nn.Linear(4, 4).double()
    layer.weight.data = layer.weight @ layer.weight.T
    model = Function(lambda x: x + layer(layer(x)))
    model.layer = layer
    expected = compute_linear_norm(model, (4,))
    assert expected <= lipschitz_bound(model, torch.zeros(4).double()) <= 1.021 * expected


def test_kronecker_layer_is_bounded_as_one_operator_with_its_hook():
    layer = KroneckerLinear(24, 36, summands=3)
    layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    expected = 2 * compute_matrix_norm(layer.to_dense())
    assert expected <= lipschitz_bound(layer, torch.zeros(2, 24)) <= 1.02 * expected
    assert "forward" not in vars(layer)


def test_hooks_and_parametrizations_are_part_of_model():
    normed, pruned = parametrizations.spectral_norm(nn.Linear(5, 5)), nn.Linear(5, 3)
    prune.l1_unstructured(pruned, "weight", 0.5)
    pruned.weight_orig.data *= 7  # The `weight` attribute is stale until the next forward pass.
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 5)), normed, pruned)
    model.register_forward_pre_hook(lambda module, inputs: (3 * inputs[0],))
    state = copy.deepcopy(model.state_dict())
    bound = lipschitz_bound(model, torch.zeros(1, 4))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.eval()
    expected = compute_matrix_norm(3 * (pruned.weight_orig * pruned.weight_mask) @ normed.weight @ model[0].weight)
    assert expected * (1 - 1e-6) <= bound <= expected * 1.01


@pytest.mark.parametrize("fails", [False, True])
def test_modes_buffers_example_and_rng_state_are_unchanged(fails):
    last = Function(torch.exp if fails else torch.tanh)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.Sequential(nn.Dropout(), nn.Dropout()), last)
    model[2].eval()[1].train()
    example = -torch.ones(2, 3)
    modes, state, rng_state = (
        [m.training for m in model.modules()],
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    if fails:
        with pytest.raises(NoLipschitzBoundError, match=r"exp in '3' \(Function\)"):
            lipschitz_bound(model, example)
    else:
        assert lipschitz_bound(model, example) == pytest.approx(1, rel=1e-4)
    assert [m.training for m in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert example.eq(-1).all() and torch.equal(torch.get_rng_state(), rng_state)


def test_autocast_and_inference_mode_change_nothing():
    model = nn.Sequential(parametrizations.orthogonal(nn.Linear(8, 8)), nn.AvgPool1d(2))
    plain = lipschitz_bound(model, torch.zeros(2, 8))
    with torch.inference_mode(), torch.autocast("cpu"):
        assert lipschitz_bound(model, torch.zeros(2, 8)) == plain


def test_bfloat16_weights_are_bounded_as_stored():
    layer = nn.Linear(9, 5).bfloat16()
    assert (
        compute_matrix_norm(layer.weight)
        <= lipschitz_bound(layer, torch.zeros(9).bfloat16())
        <= 1.01 * compute_matrix_norm(layer.weight)
    )


@pytest.mark.parametrize(
    ("function", "expected", "tolerance"),
    [
        (lambda x, y: torch.cat([x, y]), 1, 1),
        (lambda x, y: x + y, math.sqrt(2), math.sqrt(2)),
        (lambda x, y: {"a": x, "b": [3 * x, torch.ones(2)]}, math.sqrt(10), 1),
    ],
)
def test_several_inputs_and_outputs_count_as_one_vector(function, expected, tolerance):
    example = torch.zeros(3)
    assert expected <= lipschitz_bound(Function(function), (example, example)) <= expected * tolerance * (1 + 1e-6)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x):
        return x * self.calls.add_(1)


class PowerIteration(nn.Module):
    """Updates ``vector`` in every forward pass, through a parametrization or through ``.data``."""

    def __init__(self, is_parametrized):
        super().__init__()
        self.vector = nn.Parameter(torch.ones(4), requires_grad=False)
        if is_parametrized:
            identity = nn.Identity()
            identity.right_inverse = lambda value: value
            parametrize.register_parametrization(self, "vector", identity)

    def forward(self, x):
        if parametrize.is_parametrized(self):
            self.vector = 2 * self.vector
        else:
            self.vector.data = 2 * self.vector
        return x * self.vector


@pytest.mark.parametrize("is_parametrized", [False, True])
def test_assignment_in_eval_mode_is_named_and_undone(is_parametrized):
    model = PowerIteration(is_parametrized)
    with pytest.raises(NoLipschitzBoundError, match=r"^The model writes to \S*vector\S* in eval mode, so"):
        lipschitz_bound(model, torch.zeros(2, 4))
    assert model.vector.eq(1).all()


def write_through_data(x):
    y = x + 1
    y.data.mul_(5)
    return y


def replace_data(x):
    y = x + 1
    y.data = 5 * x
    return y


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Function(lambda x: x if x.sum() > 0 else 9 * x), "branches on a tensor's values"),
        (Function(lambda x: torch.from_numpy(9 * x.numpy())), "cannot trace"),
        (Function(lambda x: x * x.max().item()), "Python value"),
        (Function(lambda x: x[x > 0]), "gt in"),
        (Function(lambda x: x.topk(3, sorted=False)[0]), "topk in .*sorted=False"),
        (Function(write_through_data), "cannot trace|does not reproduce"),
        (Function(replace_data), "cannot trace|does not reproduce"),
        (Function(lambda x: x if torch.compiler.is_exporting() else 9 * x), "does not reproduce"),
        (Counting(), "writes to calls in eval mode"),
        (nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False)), r"'0' \(BatchNorm1d\).*track_running_stats"),
        (nn.TransformerEncoderLayer(4, 2, 8), r"'self_attn' \(MultiheadAttention\).*attention"),
        (nn.Linear(5, 2), "runs on the example input"),
    ],
)
def test_unprovable_model_raises(model, message):
    with pytest.raises(NoLipschitzBoundError, match=message):
        lipschitz_bound(model, torch.zeros(2, 4))


def test_invalid_arguments_are_named_in_error():
    with pytest.raises(TypeError, match=r"torch\.int64.*token ids"):
        lipschitz_bound(nn.Embedding(4, 2), torch.zeros(3, dtype=torch.long))
    with pytest.raises(TypeError, match="floating-point tensor, got int"):
        lipschitz_bound(nn.Linear(4, 2), (1, 4))
    with pytest.raises(TypeError, match="model must be"):
        lipschitz_bound(torch.relu, torch.zeros(3))
    with pytest.raises(ValueError, match="is empty"):
        lipschitz_bound(nn.Linear(4, 2), torch.zeros(0, 4))

"""The bounds that are tighter than the product of norms: valid on random graphs, and as tight as their formulas."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.certified import find_adversarial_examples
from lightning_spectral import spectral_bound
from lightning_spectral.analysis import certified_radius, lipschitz_bound
from lightning_spectral.analysis.lipschitz.propagation import propagate_bounds
from tests.random_graphs import RandomGraph, search_jacobian_norm
from tests.test_lipschitz import compute_matrix_norm
from tests.test_lipschitz_rules import Function, compute_bounds, compute_linear_norm, create_noise

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def create_mlp(widths, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(*pair).double() for pair in itertools.pairwise(widths)]
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))[:-1], layers


def bound_layer(layer, input_shape):
    is_zero_padded = getattr(layer, "padding_mode", None) == "zeros"
    return float(spectral_bound(layer, input_size=input_shape[2:] if is_zero_padded else None))


@pytest.mark.parametrize("axis_count", [0, 1, 2])
def test_random_graph_bounds_lie_between_jacobian_norm_and_norm_product(axis_count):
    graphs = [RandomGraph(seed, axis_count, step_count=2 + seed % 9) for seed in range(30)]
    model = Function(lambda *inputs: [graph(x) for graph, x in zip(graphs, inputs, strict=True)])
    model.graphs = nn.ModuleList(graphs)
    traced, values = propagate_bounds(model, [torch.zeros(graph.input_shape).double() for graph in graphs])
    ratios = []
    for seed, (graph, node) in enumerate(zip(graphs, traced.outputs, strict=True)):
        bound, product = values[node].bound, graph.compute_norm_product(bound_layer)
        assert search_jacobian_norm(graph, graph.input_shape) <= bound <= product * (1 + 1e-6), seed
        ratios.append(bound / product)
    assert sum(ratio < 0.9 for ratio in ratios) >= 10


def test_relu_chain_matches_eclipse_fast_recursion():
    model, layers = create_mlp([48] * 11)
    inverse = torch.eye(48).double()
    for layer in layers:
        gram = layer.weight.detach() @ inverse @ layer.weight.detach().T
        multiplier = 2 / compute_matrix_norm(gram)
        inverse = torch.linalg.inv(multiplier * torch.eye(48) - multiplier**2 * gram / 4)
    expected = compute_matrix_norm(gram) ** 0.5
    assert expected <= lipschitz_bound(model, torch.zeros(3, 2, 48).double()) <= 1.001 * expected
    assert expected < 0.125 * math.prod(compute_matrix_norm(layer.weight) for layer in layers)


@pytest.mark.parametrize("slopes", [(0.0, 1.0), (-0.5, 1.0), (0.6, 1.0), (1.0, 3.0)])
@pytest.mark.parametrize("has_skip", [False, True])
def test_bound_covers_every_pattern_of_slopes(slopes, has_skip):
    """The Jacobian's norm is convex in each slope, so its maximum is at one of the extreme patterns."""
    first, second, third = create_noise(3, 3, 3, seed=7)
    (negative_slope,) = set(slopes) - {1.0}

    def forward(x):
        hidden = F.leaky_relu(x @ first.T, negative_slope)
        return F.leaky_relu(hidden @ second.T, negative_slope) @ third.T + (hidden if has_skip else 0)

    patterns = torch.cartesian_prod(*[torch.tensor(slopes, dtype=torch.float64)] * 3).diag_embed()
    jacobians = (third @ patterns[:, None] @ second + has_skip * torch.eye(3)) @ patterns @ first
    expected = torch.linalg.matrix_norm(jacobians, 2).max()
    assert expected <= lipschitz_bound(Function(forward), torch.zeros(3).double()) <= 1.6 * expected


def test_zero_padding_between_convolutions_is_not_ignored():
    """Each pair would cancel against the identity if the first kernel's outputs continued over the padding."""
    left, right = torch.eye(3).double()[[0, 2], None, None]

    def shift_and_return(x, activation):
        return x - F.conv1d(activation(F.conv1d(x, left, padding=1)), right, padding=1)

    functions = {
        "linear": lambda x: shift_and_return(x, lambda y: y),
        "slope 1": lambda x: shift_and_return(x, lambda y: F.leaky_relu(y, 1.0)),
        "circular": lambda x: F.conv1d(F.pad(x, (1, 1), "circular"), left) - F.conv1d(x, left, padding=1),
        "circular, no padding": lambda x: (
            F.conv1d(F.pad(x, (1, 1), "circular"), left)
            - F.conv1d(F.conv1d(F.pad(x, (0, 0), "circular"), left[..., :1]), left, padding=1)
        ),
    }
    bounds = compute_bounds(functions, (1, 1, 5))
    for name, function in functions.items():
        assert 1 == compute_linear_norm(function, (1, 1, 5)) <= bounds[name], name
    assert bounds["linear"] < 1.03


def test_rounding_of_cancelling_layers_is_covered():
    first, second = torch.tensor([[1.0, 1.0], [1.0, 1.0]]).double(), torch.tensor([[1.0, 2.0**-60]] * 2).double()
    # In float64 the branch is `first`, and the sum is 2^-100 times it. Exactly, it is over 2^-60 times it.
    model = Function(lambda x: x @ first.T @ second.T - x @ first.T + x @ (2.0**-100 * first))
    assert 2.0**-59 <= lipschitz_bound(model, torch.zeros(2).double()) < 1e-6


@pytest.mark.parametrize("scale", [1e-170, 1e-45, 0.0, 1e45, 1e170])
def test_extreme_weight_scales_keep_bound_valid(scale):
    model, layers = create_mlp([3, 3, 3, 3])
    for layer in layers:
        nn.init.eye_(layer.weight), nn.init.zeros_(layer.bias)
    layers[0].weight.data *= scale
    layers[1].weight.data /= scale or 1
    expected = 1.0 if scale else 0.0
    assert expected * (1 - 1e-12) <= lipschitz_bound(model, torch.zeros(3).double()) <= expected + 1e-3


def test_layers_past_size_limit_get_norm_product():
    model, layers = create_mlp([2, 2**19 + 1, 2])
    product = math.prod(compute_matrix_norm(layer.weight) for layer in layers)
    assert product <= lipschitz_bound(model, torch.zeros(2).double()) <= 1.0201 * product


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("has_skip", [False, True])
def test_search_changes_no_certified_prediction_of_relu_network(has_skip):
    model, layers = create_mlp([4, 8, 8, 8, 5])
    if has_skip:
        model = nn.Sequential(*model[:2], Residual(*model[2:5]), model[6])
    model.requires_grad_(False)
    inputs = 3 * create_noise(300, 4)
    model[-1].bias -= model(inputs).mean(0)
    predicted, radii = certified_radius(model, inputs)
    radius = radii.quantile(0.7).item()
    is_changed = find_adversarial_examples(model, inputs, predicted, radius, steps=20, restarts=3)
    assert is_changed.any() and not is_changed[radii > radius].any()

    # Each margin's gradient stays under its bound, which is lower than the row distance times the features' bound.
    top_logits, top_classes = model(inputs).topk(2)
    jacobians = torch.func.vmap(torch.func.jacrev(model))(inputs)
    rows = torch.arange(len(inputs))[:, None]
    margins, gradient_norms = -top_logits.diff()[:, 0], jacobians[rows, top_classes].diff(dim=1).norm(dim=(1, 2))
    assert (radii <= margins / gradient_norms).all()
    distances = layers[-1].weight[top_classes].diff(dim=1).norm(dim=(1, 2))
    feature_bound = lipschitz_bound(model[:-1], inputs)
    assert (radii * distances * feature_bound / margins).median() > 1.05

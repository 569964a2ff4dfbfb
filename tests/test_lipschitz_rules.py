"""Each rule of ``lipschitz_bound`` against the norm of the operation's own Jacobian."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_spectral.analysis import NoLipschitzBoundError, lipschitz_bound
from lightning_spectral.analysis.lipschitz.propagation import propagate_bounds
from lightning_spectral.analysis.lipschitz.rearranging import compute_joint_bound


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def create_noise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def compute_linear_norm(function, shape):
    """The norm of an affine map, from its forward pass alone."""
    units = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    origin = function(torch.zeros(shape, dtype=torch.float64))
    return torch.linalg.matrix_norm(torch.stack([(function(x) - origin).flatten() for x in units]), 2).item()


def compute_jacobian_norm(function, x):
    jacobian = torch.autograd.functional.jacobian(lambda x: function(x.clone()), x, vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(-1, x.numel()), 2).item()


def compute_bounds(functions, shape):
    """Every function's bound from one trace, which is the slow part."""
    model = Function(lambda x: [function(x.clone()) for function in functions.values()])
    traced, values = propagate_bounds(model, (create_noise(*shape),))
    return {name: compute_joint_bound([values[node]]) for name, node in zip(functions, traced.outputs, strict=True)}


def scale_in_place(x):
    x[:, 1].mul_(5)
    return x


def change_through_an_alias(x):
    alias = x.view(-1)
    alias.mul_(3)
    return x


def add_to_itself_later(x):
    y = x
    x += x
    return x + y


def fill_a_buffer(x):
    out = x.new_zeros(3, *x.shape)
    out[0], out[2] = x, x
    return out


IMAGE = (1, 2, 6, 7)
W, V, STACK = create_noise(5, 7, seed=1), create_noise(4, 6, seed=2), create_noise(3, 1, 7, 4, seed=3)
KERNEL, GROUPED, SCALES = (
    create_noise(4, 2, 3, 3, seed=4),
    create_noise(2, 2, 3, 2, seed=5),
    torch.tensor([1, -8, 0.1, 2]).double(),
)
MASK = create_noise(6, 7) > 0
ROWS = torch.tensor([0, 3, 3, 3, 1])


def batch_norm(x):
    return F.batch_norm(x, SCALES, SCALES.abs().flip(0), SCALES, SCALES)


# Each affine map, and how far above its true norm the bound may be.
AFFINE = {
    "reshapes": (lambda x: x.permute(0, 3, 1, 2).reshape(7, -1).T.flip(0).roll(2, 1)[1:, None], 1),
    "unshuffle": (lambda x: F.pixel_unshuffle(x[..., :6], 2), 1),
    "constants": (lambda x: (1 - x * -3) / 4 + W[0], 1),
    "alpha": (lambda x: torch.add(x, x, alpha=3), 1),
    "reversed alpha": (lambda x: torch.rsub(x, 1.0, alpha=3), 1),
    "alpha on a constant": (lambda x: torch.sub(x, W[0], alpha=0.1), 1),
    "broadcast sum": (lambda x: x[:, :1, :1] + torch.zeros_like(x), 1),
    "broadcast sum of two": (lambda x: x[:, :1] + x, 1.4),
    "broadcast product": (lambda x: x[..., :1] * W[0], 1),
    "broadcast quotient": (lambda x: x[..., :1, :] / W, 1),
    "broadcast choice": (lambda x: torch.where(MASK, x[..., :1, :1], 0.0), 1.6),
    "mask": (lambda x: x.masked_fill(MASK, 2.0), 1),
    "expand": (lambda x: x.expand(3, -1, -1, -1), 1),
    "repeat": (lambda x: x.repeat(1, 2, 1, 3).repeat_interleave(2, 1), 1),
    "index": (lambda x: x[:, :, ROWS].index_select(3, ROWS), 1),
    "unfold": (lambda x: F.unfold(x, 3, stride=2), 1),
    "cat": (lambda x: torch.cat([x, 2 * x, torch.ones_like(x), x], 1), 1),
    "stack": (lambda x: torch.stack([x, x]), 1),
    "disjoint pieces": (lambda x: torch.cat(x.chunk(3, 2)[::-1], 3), 1),
    "overlapping pieces": (lambda x: torch.cat([x[..., :4], x[..., 3:]], 3), 1),
    "scale in place": (scale_in_place, 1.02),
    "alias": (change_through_an_alias, 1),
    "sum in place": (add_to_itself_later, 1),
    "buffer": (fill_a_buffer, 1),
    "sum": (lambda x: x.sum((1, 3)), 1),
    "mean": (lambda x: x.mean(), 1),
    "cumsum": (lambda x: x.cumsum(3), 1.2),
    "reflect": (lambda x: F.pad(x, (4, 4, 1, 0), "reflect"), 1),
    "replicate": (lambda x: F.pad(x, (2, 3, 1, -1), "replicate"), 1),
    "circular": (lambda x: F.pad(x, (5, 5, 1, 1), "circular"), 1),
    "constant pad": (lambda x: F.pad(x, (1, 2), value=3.0), 1),
    "average": (lambda x: F.avg_pool2d(x, 2), 1),
    "average, overlapping": (lambda x: F.avg_pool2d(x, 3, 1, 1), 1.2),
    "average, ceil": (lambda x: F.avg_pool2d(x, 5, ceil_mode=True), 1),
    "average, pad not counted": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), 1.3),
    "average, divisor": (lambda x: F.avg_pool2d(x, 2, divisor_override=-1), 1),
    "average, 1d": (lambda x: F.avg_pool1d(x[0], 3, 2, 1, True), 1.3),
    "average, 3d": (lambda x: F.avg_pool3d(x, 2, 2, 1, True, False), 1),
    "adaptive average": (lambda x: F.adaptive_avg_pool2d(x, (4, 9)), 1.2),
    "global average": (lambda x: F.adaptive_avg_pool2d(x, 1), 1),
    "nearest": (lambda x: F.interpolate(x, scale_factor=(3, 2.3)), 1),
    "nearest, tall": (lambda x: F.interpolate(x, scale_factor=(30, 2.1)), 1),
    "nearest-exact": (lambda x: F.interpolate(x, size=(13, 5), mode="nearest-exact"), 1),
    "linear": (lambda x: F.interpolate(x[0], scale_factor=2.5, mode="linear"), 1),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=(1.1, 1.7), mode="bilinear"), 1),
    "bilinear, corners": (lambda x: F.interpolate(x, size=(1, 20), mode="bilinear", align_corners=True), 1),
    "bicubic": (lambda x: F.interpolate(x, scale_factor=(1.1, 2.0), mode="bicubic"), 1),
    "bicubic, antialias": (lambda x: F.interpolate(x, size=(4, 9), mode="bicubic", antialias=True), 1),
    "bilinear, antialias": (lambda x: F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True), 1),
    "bicubic, antialias, one axis": (lambda x: F.interpolate(x, None, (2.1, 1.0), "bicubic", antialias=True), 1),
    "trilinear": (lambda x: F.interpolate(x[None], size=(3, 6, 10), mode="trilinear"), 1),
    "area": (lambda x: F.interpolate(x, size=(3, 7), mode="area"), 1),
    "dense over the last axis": (lambda x: F.linear(x, W, W[:, 0]), 1.01),
    "dense from the left": (lambda x: V @ x, 1.01),
    "vector": (lambda x: x @ W[0], 1.01),
    "stack of matrices": (lambda x: x @ STACK, 1.5),
    "addmm": (lambda x: torch.addmm(W[:, 0], x[0, 0], W.T, alpha=-2), 1.01),
    "einsum": (lambda x: torch.einsum("bchw,oh->bcow", x, V), 1.01),
    "dense, scaled by feature": (lambda x: F.linear(x, W[:4]) * SCALES, 1.01),
    "dense, BatchNorm on another axis": (lambda x: batch_norm(F.linear(x.view(3, 4, 7), W[:4])), 1.01),
    "dense, BatchNorm": (lambda x: batch_norm(F.linear(x.view(-1, 7), W[:4])), 1.01),
    "InstanceNorm": (lambda x: F.instance_norm(x, SCALES[:2], SCALES[2:], SCALES[:2], use_input_stats=False), 1),
    "convolution": (lambda x: F.conv2d(x, KERNEL, padding="same"), 1.2),
    "convolution, BatchNorm": (lambda x: batch_norm(F.conv2d(x, KERNEL, stride=2, padding=2)), 1.2),
    "convolution, no batch": (lambda x: F.conv2d(x[0], KERNEL, padding=2) * SCALES[:, None, None], 1.2),
    "convolution, scaled by column": (lambda x: F.conv2d(x[..., :6], KERNEL) * SCALES, 2),
    "grouped, BatchNorm": (lambda x: batch_norm(F.conv2d(x, KERNEL[:, :1], groups=2, dilation=2, padding=4)), 1.4),
    "transposed, BatchNorm": (lambda x: batch_norm(F.conv_transpose2d(x, GROUPED, stride=2, groups=2)), 1.2),
    "convolution, circular": (lambda x: F.conv2d(F.pad(x, [1] * 4, "circular"), KERNEL), 1.1),
    "convolution, wrapped twice": (lambda x: F.conv2d(F.pad(x, [6] * 4, "circular"), KERNEL), 1.4),
    "convolution, odd wrap": (lambda x: F.conv2d(F.pad(x, [1] * 4, "circular"), KERNEL.abs(), stride=2), 2),
    "convolution, reflect": (lambda x: F.conv2d(F.pad(x, [1] * 4, "reflect"), KERNEL), 2.2),
    "centring": (lambda x: x - x.mean((2, 3), keepdim=True), 1),
    "centring, reshaped": (lambda x: x - x.mean((0, 2, 3)).view(1, 2, 1, 1).expand_as(x), 1),
    "centring, by a sum": (lambda x: -x.sum(1) / 2 + x, 1),
    "mean added": (lambda x: x + 2 * x.mean(), 1),
    "mean of the other channel": (lambda x: x - x.mean((2, 3), keepdim=True).flip(1), 1),
    "mean along the other axis": (lambda x: x[..., :6] - x[..., :6].mean(3)[:, :, None], 1.42),
    "two dense layers": (lambda x: (x @ W.T + 1) @ W[:, :3], 1.01),
    "dense skip connection": (lambda x: x - F.linear(F.linear(x, W), W.T) / 20, 1.01),
    "identity and convolution": (lambda x: x - F.conv2d(x, KERNEL[:2], padding=1) / 4, 1.1),
    "identity and even kernel": (lambda x: x - F.conv2d(x, GROUPED[:, :1], padding="same", groups=2), 1.1),
    "identity and circular": (lambda x: x - F.conv2d(F.pad(x, (2, 0, 1, 1), "circular"), KERNEL[:2]) / 4, 1.1),
    "parallel convolutions": (
        lambda x: F.conv2d(x, KERNEL, None, 2, 1) - F.conv2d(x, KERNEL[..., :1, :1], None, 2),
        1.2,
    ),
    "convolution and pointwise": (lambda x: F.conv2d(F.conv2d(x, KERNEL, padding=1), V[:, :4, None, None]), 1.15),
    "two convolutions": (lambda x: F.conv2d(F.conv2d(x, KERNEL[:2], padding=2), KERNEL), 1.15),
    "two padded convolutions": (lambda x: F.conv2d(F.conv2d(x, KERNEL[:2], padding=1), KERNEL, padding=1), 1.4),
    "scaled input": (lambda x: F.conv2d(x * SCALES[:2, None, None], KERNEL, padding=1), 1.1),
}


@pytest.fixture(scope="module")
def affine_bounds():
    return compute_bounds({name: function for name, (function, _) in AFFINE.items()}, IMAGE)


@pytest.mark.parametrize("name", AFFINE)
def test_affine_maps(name, affine_bounds):
    function, tolerance = AFFINE[name]
    expected = compute_linear_norm(function, IMAGE)
    # Interpolation ends in a matrix proof, which may be 1% over on each axis.
    max_ratio = 1.031 if any(word in name for word in ("linear", "cubic")) else tolerance * (1 + 1e-6)
    assert expected <= affine_bounds[name] <= max_ratio * expected


ACTIVATIONS = {
    layer.__class__.__name__ + str(index): layer.eval().double()
    for index, layer in enumerate(
        [
            *(nn.ReLU(inplace=True), nn.ReLU6(), nn.Hardtanh(-2, 3), nn.Threshold(0.5, 0.5)),
            *(nn.LeakyReLU(0.2), nn.LeakyReLU(-3.0), nn.PReLU(init=2.5), nn.RReLU(), nn.RReLU(2.0, 4.0)),
            *(nn.ELU(), nn.ELU(2.0), nn.CELU(3.0), nn.SELU(), nn.Softplus(beta=2), nn.LogSigmoid()),
            *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(inplace=True), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid()),
            *(nn.Sigmoid(), nn.Tanh(), nn.Dropout(), nn.AlphaDropout()),
        ]
    )
} | {"Softsign": nn.Softsign(), "Softsign, offset": lambda x: x / (0.25 + x.abs())}
ACTIVATIONS |= {"Swish": lambda x: x * (x * SCALES[3]).sigmoid_(), "Swish, negative": lambda x: (-3 * x).sigmoid() * x}
ACTIVATIONS |= {
    function.__name__: function for function in (torch.abs, torch.sin, torch.cos, torch.erf, torch.atan, torch.asinh)
}


@pytest.fixture(scope="module")
def activation_bounds():
    return compute_bounds(ACTIVATIONS, (3,))


@pytest.mark.parametrize("name", ACTIVATIONS)
@torch.no_grad()
def test_activation_bounds_match_lipschitz_constants(name, activation_bounds):
    x = torch.linspace(-9, 9, 180_001, dtype=torch.float64)
    max_gain = (ACTIVATIONS[name](x.clone()).diff() / x.diff()).abs().max().item()
    assert max_gain <= activation_bounds[name] <= 1.001 * max_gain


def test_activation_slopes_stay_in_their_ranges():
    traced, values = propagate_bounds(Function(lambda x: [f(x.clone()) for f in ACTIVATIONS.values()]), (W[0],))
    x = torch.linspace(-9, 9, 18_001, dtype=torch.float64)
    for (name, function), node in zip(ACTIVATIONS.items(), traced.outputs, strict=True):
        low, high = values[node].relation.slopes or (1, 1)
        slopes = function(x.clone()).diff() / x.diff()
        assert low - 1e-9 <= slopes.min() and slopes.max() <= high + 1e-9, name


def sort_in_place(x):
    first, second = x[:, :1], x[:, 1:]
    result = x.clone()
    result[:, :1], result[:, 1:] = torch.maximum(first, second), torch.minimum(first, second)
    return result


def sort_into_buffer(x):
    result = torch.empty_like(x)
    result[:, 0] = torch.maximum(x[:, 0], x[:, 1])
    result[:, 1] = torch.minimum(x[:, 1], x[:, 0])
    return result


def overwrite_one_channel(x):
    result = x.clone()
    result[:, 0] = torch.maximum(x[:, 0], x[:, 1])
    return result


def join_pair(function):
    return lambda x: torch.stack(function(*x.unbind(1)))


def max_min(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.max(a, b), torch.min(a, b)], 1)


def max_twice(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.maximum(a, b), torch.minimum(a, b), torch.maximum(a, b)], 1)


NONLINEAR = {
    "max pool": lambda x: F.max_pool2d(x, 2, ceil_mode=True),
    "max pool, overlapping": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max pool, stride 1": lambda x: F.max_pool2d(x, (3, 2), 1, return_indices=True)[0],
    "max pool, dilated": lambda x: F.max_pool2d(x, 2, 2, dilation=2, ceil_mode=True),
    "max pool, 1d": lambda x: F.max_pool1d(x[0], 3, 1),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, (4, 9)),
    "global max": lambda x: x.amax((2, 3)),
    "max over channels": lambda x: x.max(1).values,
    "sort": lambda x: x.sort(3).values,
    "MaxMin": max_min,
    "MaxMin and one more": max_twice,
    "sort by min and max": lambda x: torch.cat([x.min(1, keepdim=True)[0], x.max(1, keepdim=True).values], 1),
    "sort by amin and amax": lambda x: torch.cat([x.amin(1).flatten(1), x.amax(-3).flatten(1)], 1),
    "sort by aminmax": lambda x: torch.stack(x.aminmax(dim=1)),
    "sort in place": sort_in_place,
    "sort into a buffer": sort_into_buffer,
    "sort by where": join_pair(lambda a, b: [torch.where(a > b, a, b), torch.where(b <= a, b, a)]),
    "sort by relu": join_pair(lambda a, b: [b + (a - b).relu(), a - (a - b).relu()]),
    "sort by abs": join_pair(lambda a, b: [(a + b + (a - b).abs()) / 2, 0.5 * (a + b - (b - a).abs())]),
    "sort by negation": join_pair(lambda a, b: [torch.maximum(a, b), -torch.maximum(-a, -b)]),
    "max twice": join_pair(lambda a, b: [torch.maximum(a, b), -torch.minimum(-a, -b)]),
    "max and min of one entry": lambda x: torch.stack([x.amax(0), x.amin(0)]),
    "max and the entry that it replaces": overwrite_one_channel,
    "max of halves": lambda x: torch.maximum(*x.unbind(1)),
    "broadcast max": lambda x: torch.maximum(x[..., :1], W[0]),
    "broadcast clamp": lambda x: x[..., :1].clamp(min=W[0]),
    "half abs": lambda x: torch.cat([x[:, :1].abs(), x[:, 1:]], 1),
    "abs beside the input": lambda x: torch.cat([x.abs(), x], 1),
}


@pytest.fixture(scope="module")
def nonlinear_bounds():
    return compute_bounds(NONLINEAR, IMAGE)


@pytest.mark.parametrize("name", NONLINEAR)
@torch.no_grad()
def test_piecewise_linear_maps_reach_their_bounds_at_spike(name, nonlinear_bounds):
    function = NONLINEAR[name]
    spikes = 10 * torch.eye(math.prod(IMAGE), dtype=torch.float64).view(-1, *IMAGE)
    max_gain = max((function(2 * x) - function(x)).norm().item() / 10 for x in spikes)
    assert (
        max(max_gain, compute_jacobian_norm(function, create_noise(*IMAGE)))
        <= nonlinear_bounds[name]
        <= (1 + 1e-6) * max_gain
    )


def test_max_and_min_over_different_axes_are_not_a_pair():
    def join(x):
        return torch.cat([x.amax(0), x.amin(1)])

    saddle = torch.tensor([[1.0, 2.0], [0.0, 3.0]], dtype=torch.float64)
    assert compute_jacobian_norm(join, saddle) == pytest.approx(math.sqrt(2))
    assert lipschitz_bound(Function(join), saddle) >= math.sqrt(2)


def test_softmax_and_layer_norm_bounds_match_max_jacobian_norm():
    functions = {
        "softmax": lambda x: x.softmax(0),
        "log_softmax": lambda x: x.log_softmax(0),
        "layer_norm": lambda x: F.layer_norm(x, (4,), SCALES.sign() * 3, eps=0.01),
        "rms_norm": lambda x: F.rms_norm(x, (4,), SCALES, eps=0.01),
        "rms_norm, default eps": lambda x: F.rms_norm(x, (4,)),
        "rms_norm, written out": lambda x: SCALES * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01)),
        "rms_norm, as a quotient": lambda x: x / ((x * x).mean(0, keepdim=True) + 0.04).sqrt(),
        "group_norm": lambda x: F.group_norm(x[None], 2, eps=0.01),
    }
    points = {"softmax": [30, 30, 0, 0], "log_softmax": [30, 0, 0, 0]}
    for name, bound in compute_bounds(functions, (4,)).items():
        max_gain = compute_jacobian_norm(functions[name], torch.tensor(points.get(name, [0] * 4), dtype=torch.float64))
        assert max_gain <= bound <= 1.001 * max_gain, name


def test_one_error_names_every_unbounded_operation():
    unbounded = {
        "mul in .*product of two activations": lambda x: x * (x + 1).sigmoid(),
        "matmul in .*attention": lambda x: x @ x.mT,
        "scaled_dot_product_attention in": lambda x: F.scaled_dot_product_attention(x, x, x),
        "div in .*dividing by an activation": lambda x: 1 + x / (x.abs() - 1),
        "exp in": torch.exp,
        "gt in .*torch.bool": lambda x: torch.where(x > 0, x, 1.0),
        "argmax in .*torch.int64": lambda x: W[x.argmax(1)],
        "native_dropout in .*random": F.dropout,
        "linear in .*`weight` depends": lambda x: F.linear(W, x[0, 0]),
        "floor in": torch.floor,
    }
    with pytest.raises(NoLipschitzBoundError) as error_info:
        lipschitz_bound(Function(lambda x: [function(x) for function in unbounded.values()]), create_noise(*IMAGE))
    for message in unbounded:
        error_info.match(message)


def test_unbounded_options_of_supported_operations_raise():
    unbounded = {
        "threshold in .*discontinuous": lambda x: F.threshold(x, 1.0, 0.0),
        "softplus in .*discontinuous": lambda x: F.softplus(x, threshold=1),
        "celu in .*exponentially": lambda x: F.celu(x, -1.0),
        "div in .*rounding": lambda x: x.div(2, rounding_mode="floor"),
        "div in .*infinity": lambda x: x / (0 * W[0]),
        "_to_copy in .*torch.int32": lambda x: x.int().double(),
        "view in .*bits": lambda x: x.view(torch.float32),
        "layer_norm in .*eps": lambda x: F.layer_norm(x, (7,), eps=0),
        "linear in .*NaN": lambda x: F.linear(x, W * math.nan),
        "randn_like in .*random": lambda x: x + torch.randn_like(x),
    }
    with pytest.raises(NoLipschitzBoundError) as error_info:
        lipschitz_bound(Function(lambda x: [function(x) for function in unbounded.values()]), create_noise(*IMAGE))
    for message in unbounded:
        error_info.match(message)


def test_antialiasing_to_one_column_is_bounded_or_raises():
    def resize(x):
        return F.interpolate(x, size=(8, 1), mode="bilinear", antialias=True)

    try:
        assert lipschitz_bound(Function(resize), create_noise(*IMAGE)) >= compute_linear_norm(resize, IMAGE)
    except NoLipschitzBoundError as error:
        assert "each axis on its own" in str(error)

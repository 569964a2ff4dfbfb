"""``spectral_bound`` against the Jacobian of each layer's own forward."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_spectral import KroneckerLinear, spectral_bound
from lightning_spectral.operators import convolution_bound
from tests.training import compute_jacobian_norm, compute_matrix_norm

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

PLAIN = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
COPYING = ("circular", "reflect", "replicate")
KERNELS = {
    "gaussian": torch.randn_like,
    "positive": torch.rand_like,
    "ones": torch.ones_like,
    "one tap": lambda weight: (torch.arange(weight[0].numel()) == 0).view(weight.shape[1:]).expand_as(weight),
}


def limit_examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


@st.composite
def convolutions(draw, modes=("zeros", "transposed", *COPYING), axes=(1, 2, 3)):
    """A layer, and a spatial size that it accepts."""
    count, mode, groups = draw(st.sampled_from(axes)), draw(st.sampled_from(modes)), draw(st.integers(1, 3))

    def draw_per_axis(minimum, maxima):
        return tuple(draw(st.integers(minimum, maxima[count - 1])) for _ in range(count))

    kernel, stride, dilation = draw_per_axis(1, (6, 4, 3)), draw_per_axis(1, (4, 3, 2)), draw_per_axis(1, (4, 3, 2))
    options = {"padding": draw_per_axis(0, (6, 3, 1)), "groups": groups, "dilation": dilation}
    if mode == "transposed":
        limits = map(max, stride, dilation, strict=True)
        options["output_padding"] = tuple(draw(st.integers(0, limit - 1)) for limit in limits)
    else:
        options["padding_mode"] = mode
        options["padding"] = draw(st.sampled_from([options["padding"]] * 3 + ["same", "valid"]))
        stride = 1 if options["padding"] == "same" else stride
    channels = [groups * draw(st.integers(1, 2)) for _ in range(2)]
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.float64, torch.complex64]))
    layer = (TRANSPOSED if mode == "transposed" else PLAIN)[count - 1](
        *channels, kernel, stride, dtype=dtype, **options
    )
    torch.manual_seed(draw(st.integers(0, 99)))
    with torch.no_grad():
        layer.weight.copy_(KERNELS[draw(st.sampled_from(sorted(KERNELS)))](layer.weight))
    if count > 1 and draw(st.booleans()):
        layer.to(memory_format=torch.channels_last if count == 2 else torch.channels_last_3d)
    size = draw_per_axis(1, (14, 6, 3))
    for attempt in range(8):
        if accepts_size(layer, size := tuple(n + bool(attempt) for n in size)):
            return layer, size
    return assume(False)


def accepts_size(layer, size):
    try:
        return layer(torch.zeros(1, layer.in_channels, *size, dtype=layer.weight.dtype)).numel() > 0
    except RuntimeError, AssertionError:
        return False


def compute_circular_norm(layer, periods):
    """The norm of the layer's kernel as a circular convolution, by FFT of its responses to impulses."""
    count, inputs = len(periods), layer.weight.shape[1] * layer.groups
    weight = layer.weight.detach().to(torch.promote_types(layer.weight.dtype, torch.float64))
    impulses = torch.eye(inputs * math.prod(layer.stride), dtype=weight.dtype).view(-1, inputs, *layer.stride)
    x = F.pad(impulses, [side for n, s in zip(periods[::-1], layer.stride[::-1], strict=True) for side in (0, n - s)])
    for axis, (n, k, d) in enumerate(zip(periods, layer.kernel_size, layer.dilation, strict=True)):
        x = x.index_select(2 + axis, torch.arange(n + d * (k - 1)) % n)
    responses = (F.conv1d, F.conv2d, F.conv3d)[count - 1](
        x, weight, None, layer.stride, 0, layer.dilation, layer.groups
    )
    symbols = torch.fft.fftn(responses, dim=tuple(range(2, 2 + count))).flatten(2).permute(2, 0, 1)
    return torch.linalg.matrix_norm(symbols, 2).max().item()


@given(convolutions())
@limit_examples(300)
def test_no_convolution_has_a_bound_below_its_jacobian(case):
    layer, size = case
    assume(layer.in_channels * math.prod(size) <= 300)
    exact_norm = compute_jacobian_norm(layer, (layer.in_channels, *size))
    assert spectral_bound(layer) >= exact_norm
    assert spectral_bound(layer, size) >= exact_norm


@pytest.mark.parametrize("mode", COPYING)
def test_copied_inputs_are_counted_for_every_small_geometry(mode):
    # A single tap and equal taps are the kernels that gain the most from copies.
    for kernel, stride, dilation in [(1, 1, 1), (1, 2, 1), (2, 1, 3), (3, 1, 1), (3, 2, 1), (3, 2, 2), (4, 3, 1)]:
        for padding in (1, 2, 4, *["same"] * (stride == 1)):
            layer = nn.Conv1d(2, 2, kernel, stride, padding, dilation, 2, padding_mode=mode, dtype=torch.float64)
            for taps in (torch.ones(kernel), torch.eye(kernel)[0], torch.eye(kernel)[-1]):
                layer.weight.data[:] = taps
                sizes = [n for n in range(1, 8) if accepts_size(layer, (n,))]
                matrices = [layer(torch.eye(2 * n).double().view(-1, 2, n)) - layer.bias[:, None] for n in sizes]
                assert (
                    spectral_bound(layer) >= max(compute_matrix_norm(matrix.flatten(1)) for matrix in matrices) - 1e-12
                )


@pytest.mark.parametrize(("mode", "gain"), [("circular", 1), ("reflect", 2), ("replicate", 2)])
def test_padding_gain_is_attained_by_a_kernel(mode, gain):
    layer = nn.Conv2d(1, 1, 3, padding=1, padding_mode=mode)
    layer.weight.data = KERNELS["one tap"](layer.weight).float()
    assert compute_jacobian_norm(layer, (1, 5, 5)) == pytest.approx(gain)
    assert gain <= spectral_bound(layer) <= 1.02 * gain


@given(convolutions(("zeros", "transposed"), (1, 2)))
@limit_examples(50)
def test_zero_padding_is_within_two_percent_of_the_supremum_over_sizes(case):
    layer, _ = case
    # 127 and 37 are prime, so no dilation reduces their number of frequencies.
    periods = [s * (127 if len(layer.stride) == 1 else 37) for s in layer.stride]
    max_norm = compute_circular_norm(layer, periods)
    assert max_norm <= spectral_bound(layer) <= 1.02 * max_norm


@given(convolutions(("zeros", "transposed")))
@limit_examples(60)
def test_one_size_is_within_two_percent_of_its_circular_embedding(case):
    layer, size = case
    periods = []
    for n, k, s, d in zip(size, layer.kernel_size, layer.stride, layer.dilation, strict=True):
        periods.append(s * math.ceil((((n - 1) * s + 1 if layer.transposed else n) + d * (k - 1)) / s))
    bound = spectral_bound(layer, size)
    assert bound <= 1.02 * compute_circular_norm(layer, periods) + 1e-5
    assert bound == convolution_bound(layer.weight, layer.stride, layer.dilation, layer.groups, size, layer.transposed)


def test_long_input_norm_is_within_two_percent_of_bound():
    for layer in (nn.Conv1d(2, 3, 5, 2, 2, 3), nn.ConvTranspose1d(2, 2, 4, 2, 1, 1, groups=2)):
        exact_norm = compute_jacobian_norm(layer, (2, 200))
        assert exact_norm <= spectral_bound(layer) <= 1.02 * exact_norm


@pytest.mark.parametrize("stride", [1, 2])
def test_circular_padding_is_tight_at_a_size_that_the_stride_divides(stride):
    layer = nn.Conv2d(2, 3, 3, stride, 1, padding_mode="circular")
    exact_norm = compute_jacobian_norm(layer, (2, 4, 6))
    assert exact_norm <= spectral_bound(layer, (4, 6)) <= 1.02 * exact_norm


def test_edited_layer_is_bounded_with_current_geometry():
    unstrided, wrapped, narrowed = nn.Conv2d(2, 4, 3, 2), nn.Conv2d(1, 1, 3, padding=2), nn.Conv1d(1, 1, 5, 1, 2)
    unstrided.stride, unstrided.dilation = 1, (1,)
    wrapped.padding_mode, wrapped.padding = "replicate", (0, 0)
    narrowed.padding_mode, narrowed.weight = "circular", nn.Parameter(torch.ones(1, 1, 1))
    for layer, shape in ((unstrided, (2, 9, 9)), (wrapped, (1, 1, 1)), (narrowed, (1, 2))):
        layer.weight.data.abs_()
        assert spectral_bound(layer) >= compute_jacobian_norm(layer, shape)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_matrix_bound_is_within_one_percent(dtype):
    layer = nn.Linear(17, 9, dtype=dtype)
    before, exact_norm = copy.deepcopy(layer), compute_jacobian_norm(layer, (17,))
    with torch.autocast("cpu"):
        bound = spectral_bound(layer)
    assert exact_norm <= bound <= 1.01 * exact_norm
    assert (bound.shape, bound.dtype, bound.requires_grad) == ((), torch.float64, False)
    assert torch.equal(layer.weight, before.weight)


def test_autocast_changes_no_bound():
    for layer in (nn.Linear(300, 280), nn.Conv2d(40, 40, 3), nn.Conv2d(4, 4, 3, groups=4), KroneckerLinear(36, 36)):
        with torch.autocast("cpu"):
            bound = spectral_bound(layer)
        assert bound == spectral_bound(layer)
        assert not bound.requires_grad


def test_other_layers_are_within_one_percent_of_their_largest_matrix():
    attention, lstm, table = nn.MultiheadAttention(6, 2), nn.LSTM(5, 4), nn.Embedding(9, 4)
    kronecker, linear = KroneckerLinear(12, 6, 2), nn.Linear(3, 4)
    attention.out_proj.weight.data *= 5
    for layer, exact_norm in (
        (attention, compute_matrix_norm(attention.out_proj.weight)),
        (lstm, max(map(compute_matrix_norm, (*lstm.weight_ih_l0.chunk(4), *lstm.weight_hh_l0.chunk(4))))),
        (table, compute_matrix_norm(table(torch.arange(9)))),
        (kronecker, compute_jacobian_norm(kronecker, (12,))),
        (torch.compile(linear, backend="eager"), compute_jacobian_norm(linear, (3,))),
    ):
        assert exact_norm <= spectral_bound(layer) <= 1.01 * exact_norm


def test_input_size_accepts_integers_and_sequences():
    layer = nn.Conv2d(2, 2, 3)
    sizes = (5, (5, 5), [5, 5], torch.Size([5, 5]), np.int64(5), np.array([5, 5]))
    assert len({spectral_bound(layer, size).item() for size in sizes}) == 1


@pytest.mark.parametrize("size", [(2, 5, 5), (5,), 0, (5, -1), 5.0, True, "55"])
def test_invalid_input_size_raises(size):
    with pytest.raises(ValueError, match="input_size must be 2 positive integers"):
        spectral_bound(nn.Conv2d(2, 2, 3), size)


def test_huge_input_size_falls_back_to_bound_for_every_size():
    layer = nn.Conv3d(2, 2, 3)
    assert spectral_bound(layer, 10**6).item() == pytest.approx(spectral_bound(layer).item(), rel=0.02)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("create_layer", [nn.Linear, nn.GRU, KroneckerLinear, lambda *sizes: nn.Conv1d(*sizes, 3)])
def test_non_finite_weight_raises(create_layer, value):
    layer = create_layer(16, 16)
    next(layer.parameters()).data.view(-1)[-1] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        spectral_bound(layer)


def test_unsupported_layer_error_gives_reason():
    quantised = nn.Linear(2, 2)
    quantised.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    for layer, reason in (
        (nn.Sequential(nn.Linear(2, 2)), "lipschitz_bound"),
        (nn.LazyLinear(3), "lazy"),
        (nn.Linear(2, 2, device="meta"), "meta device"),
        (quantised, "torch.int8"),
    ):
        with pytest.raises(ValueError, match=reason):
            spectral_bound(layer)
    with pytest.raises(TypeError, match="takes a layer"):
        spectral_bound(torch.eye(3))

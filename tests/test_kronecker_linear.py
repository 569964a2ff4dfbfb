import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from lightning_spectral.functional.kronecker.cost_model import is_dense_faster
from lightning_spectral.nn import KroneckerLinear
from tests.kronecker_cases import materialize_with_kron

# One that materializes its matrix, one that does so for large batches, and one that never does.
SIZES = [(60, 48, 2), (192, 160, 4), (240, 360, 2)]


@pytest.fixture(params=SIZES, ids=str)
def layer(request):
    return KroneckerLinear(*request.param)


def compute_reference(layer, x):
    return F.linear(x.double(), materialize_with_kron(layer.A, layer.B), layer.bias.double()).float()


@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 4), (0,), (3, 0), (2, 1200)])
def test_any_leading_axes_match_dense_layer(layer, leading):
    x = torch.randn(*leading, layer.in_features, requires_grad=True)
    inputs = [x, *layer.parameters()]
    actual, dense = layer(x), compute_reference(layer, x)
    assert_close(actual, dense)
    assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (actual, dense)), rtol=1e-3, atol=1e-2)


def test_strided_input(layer):
    for x in (torch.randn(layer.in_features, 3, 4).permute(2, 1, 0), torch.randn(5, 2 * layer.in_features)[:, ::2]):
        assert_close(layer(x), compute_reference(layer, x))


def test_gradcheck(layer):
    layer.double()

    def forward(x, A, B, bias):
        return torch.func.functional_call(layer, {"A": A, "B": B, "bias": bias}, x)

    inputs = [torch.randn(3, layer.in_features, dtype=torch.float64, requires_grad=True), *layer.parameters()]
    assert torch.autograd.gradcheck(forward, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(forward, inputs, fast_mode=True)


def test_autocast_gives_bfloat16_output_and_float32_gradients(layer):
    x = torch.randn(4, layer.in_features)
    with torch.autocast("cpu"):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, layer.A.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y.float(), compute_reference(layer, x), rtol=0.02, atol=0.03)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_to_one_graph(backend):
    model = nn.Sequential(KroneckerLinear(192, 160), KroneckerLinear(160, 360, 2))
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 3000):
        x = torch.randn(rows, 192)
        actual, eager = (torch.autograd.grad(run(x).square().mean(), model.parameters()) for run in (compiled, model))
        assert_close(actual, eager)


def test_exports_for_every_batch_size(layer):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(layer, (torch.randn(4, 3, layer.in_features),), dynamic_shapes=shapes)
    x = torch.randn(900, 3, layer.in_features)
    assert_close(program.module()(x), compute_reference(layer, x))


def test_meta_device_then_materialise():
    with torch.device("meta"):
        layer = KroneckerLinear(1024, 512)
        assert layer(torch.empty(7, 1024)).shape == (7, 512)
    layer.to_empty(device="cpu").reset_parameters()
    assert 0.4 < layer(torch.randn(7, 1024)).std() < 0.8


@pytest.mark.parametrize("sizes", [(1024, 1024, 4), (768, 3072, 1), (512, 128, 8)])
def test_output_variance_starts_as_in_nn_linear(sizes):
    x = torch.randn(64, sizes[0])
    assert_close(KroneckerLinear(*sizes)(x).var(), nn.Linear(*sizes[:2])(x).var(), rtol=0.15, atol=0)


def test_wide_layer_does_quarter_of_dense_arithmetic():
    with FlopCounterMode(display=False) as counter:
        KroneckerLinear(1024, 1024)(torch.randn(8, 1024))
    assert counter.get_total_flops() == 2 * 8 * 1024 * 1024 // 4


@pytest.mark.parametrize("summands", [4, 16, 64])
@pytest.mark.parametrize("row_count", [1, 8, 128, 511])
def test_arithmetic_is_at_most_that_of_forming_matrix(summands, row_count):
    layer, x = KroneckerLinear(192, 768, summands), torch.randn(row_count, 192)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() <= 2 * 192 * 768 * (summands + row_count)


@pytest.mark.parametrize(
    ("device", "size", "summands", "row_count", "expected"),
    [
        ("cpu", 1024, 64, 1, False),
        ("cpu", 1024, 64, 128, True),
        ("cpu", 1024, 4, 4096, False),
        ("meta", 1024, 4, 4096, True),
        ("meta", 8192, 4, 128, False),
    ],
)
def test_route_depends_on_device_and_sizes(device, size, summands, row_count, expected):
    layer = KroneckerLinear(size, size, summands, device=device)
    assert is_dense_faster(layer.A, layer.B, row_count) == expected


@pytest.mark.filterwarnings("ignore:A .* Kronecker layer")
@pytest.mark.parametrize(
    ("sizes", "a", "b"),
    [
        ((1024, 1024), (32, 32), (32, 32)),
        ((768, 3072), (64, 24), (48, 32)),
        ((3072, 768), (32, 48), (24, 64)),
        ((512, 512), (32, 16), (16, 32)),
        ((1024, 10), (5, 16), (2, 64)),
        ((97, 10), (10, 1), (1, 97)),
        ((1000, 1), (1, 25), (1, 40)),
        ((1, 1), (1, 1), (1, 1)),
    ],
)
def test_checkpoint_format_is_fixed(sizes, a, b):
    layer = KroneckerLinear(*sizes)
    shapes = {name: tensor.shape for name, tensor in layer.state_dict().items()}
    assert shapes == {"A": (4, *a), "B": (4, *b), "bias": (sizes[1],)}
    x = torch.randn(3, sizes[0])
    assert_close(layer(x), compute_reference(layer, x))


def test_copies_and_pickles_without_bias():
    layer, x = KroneckerLinear(240, 360, bias=False), torch.randn(2, 240)
    assert list(layer.state_dict()) == ["A", "B"]
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(duplicate(x), layer(x))


def test_inefficient_sizes_warn():
    with pytest.warns(UserWarning, match="saves nothing: it has 392 weights, and a dense one 97"):
        KroneckerLinear(97, 1)
    with pytest.warns(UserWarning, match="rank at most 4, where a dense one has 10"):
        KroneckerLinear(97, 10)


def test_large_layer_runs_but_weight_access_raises():
    layer = KroneckerLinear(65536, 65536)
    assert layer(torch.randn(1, 65536)).shape == (1, 65536)
    with pytest.raises(RuntimeError, match="would materialize a 65536 x 65536 matrix"):
        layer.weight  # noqa: B018


@pytest.mark.parametrize(
    "arguments",
    [
        {"in_features": 0},
        {"out_features": 6.0},
        {"summands": -1},
        {"summands": True},
        {"factor_shapes": ((8, 8), (8, 4))},
        {"factor_shapes": ((-8, -8), (-8, -8))},
        {"factor_shapes": (8, 8)},
    ],
    ids=str,
)
def test_invalid_arguments_are_named_in_error(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` must be"):
        KroneckerLinear(**{"in_features": 64, "out_features": 64, **arguments})


def test_wrong_input_size_is_named(layer):
    with pytest.raises(ValueError, match=f"last axis must have size {layer.in_features}"):
        layer(torch.randn(layer.in_features, 2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_cpu(layer):
    x = torch.randn(600, layer.in_features)
    expected = compute_reference(layer, x)
    assert_close(layer.cuda()(x.cuda()).cpu(), expected, rtol=1e-2, atol=1e-2)

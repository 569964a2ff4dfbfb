"""``max_update`` on each operator, against the Jacobian of the layer's own ``forward``; and the copy's rounding."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

from lightning_spectral import KroneckerLinear, SpectralController
from lightning_spectral.control.options import MIN_MAX_UPDATE
from lightning_spectral.control.update_limit.snapshot import Snapshot
from lightning_spectral.functional.linalg import devices
from lightning_spectral.operators import kronecker
from tests.training import compute_jacobian_norm, compute_matrix_norm

CAP, MAX_UPDATE = 5.0, 0.01
LIMIT = CAP * MAX_UPDATE


@pytest.fixture(params=["adaptive", "fixed", "float16 operands"], autouse=True)
def estimator(request, monkeypatch):
    """The last two are how an accelerator estimates the norm."""
    monkeypatch.setattr(devices, "is_launch_bound", lambda device: request.param != "adaptive")
    if request.param == "float16 operands":
        get_dtype = devices.get_operand_dtype
        monkeypatch.setattr(
            devices, "get_operand_dtype", lambda x: torch.half if x.dtype == torch.float else get_dtype(x)
        )


class Difference(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        return self.first(x) - self.second(x)


def take_steps(model, lr, count=1, cap=CAP, max_update=MAX_UPDATE, **options):
    """SGD on the present gradients, or on random ones. Returns the logged values."""
    optimizer, logged = torch.optim.SGD(model.parameters(), lr), {}
    options |= {"log_fn": lambda scalars, _: logged.update(scalars), "log_every_n_steps": count}
    with SpectralController(model, optimizer, cap, max_update=max_update, **options):
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.randn_like(parameter)
        for _ in range(count):
            optimizer.step()
    return logged


def create_kronecker_sum(frozen=None):
    layer = KroneckerLinear(12, 24)
    if frozen:
        getattr(layer, frozen).requires_grad_(False)
    return layer


# Each has its input's shape, and the range of the limited step's norm over the limit.
LAYERS = {
    "wide": (lambda: nn.Linear(40, 16), (40,), 0.98, 1.01),
    "tall": (lambda: nn.Linear(16, 40), (16,), 0.98, 1.01),
    "one row": (lambda: nn.Linear(16, 1), (16,), 0.98, 1.01),
    "float64": (lambda: nn.Linear(16, 8, dtype=torch.float64), (16,), 0.98, 1.01),
    "complex": (lambda: nn.Linear(16, 8, dtype=torch.complex64), (16,), 0.98, 1.01),
    "1 x 1": (lambda: nn.Conv2d(4, 6, 1), (4, 2, 2), 0.98, 1.01),
    "3 x 3": (lambda: nn.Conv2d(3, 4, 3, padding=1), (3, 11, 11), 0.9, 1.05),
    "channels last": (lambda: nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last), (3, 13, 13), 0.9, 1.05),
    "strided": (lambda: nn.Conv1d(4, 6, 5, 2), (4, 64), 0.95, 1.05),
    "grouped": (lambda: nn.Conv1d(6, 6, 3, groups=3), (6, 48), 0.95, 1.05),
    "transposed": (lambda: nn.ConvTranspose1d(4, 3, 4, 2), (4, 32), 0.95, 1.05),
    "long kernel": (lambda: nn.Conv1d(1, 1, 65, padding=64), (1, 400), 0.93, 1.05),
    "Kronecker sum": (create_kronecker_sum, (12,), 0.95, 1.01),
    "frozen A": (functools.partial(create_kronecker_sum, "A"), (12,), 0.98, 1.01),
    "frozen B": (functools.partial(create_kronecker_sum, "B"), (12,), 0.98, 1.01),
}


@pytest.mark.parametrize("lr", [0.1, 1e6])
@pytest.mark.parametrize("name", LAYERS)
def test_change_of_the_operator_has_the_norm_of_the_limit(name, lr):
    create_layer, shape, lower, upper = LAYERS[name]
    start = copy.deepcopy(layer := create_layer())
    take_steps(layer, lr)
    assert lower < compute_jacobian_norm(Difference(layer, start), shape) / LIMIT < upper


def test_kronecker_sum_that_is_not_materialized(monkeypatch):
    monkeypatch.setattr(kronecker, "MAX_MATERIALIZED_ENTRIES", 1)
    start = copy.deepcopy(layer := create_kronecker_sum())
    take_steps(layer, 0.1, mode="rescale")
    assert 0.95 < compute_jacobian_norm(Difference(layer, start), (12,)) / LIMIT < 1.03


@pytest.mark.parametrize("spectrum", ["Gaussian", "orthogonal", "rank one", "one entry", "spike"])
def test_large_matrix_is_limited_for_any_spectrum(spectrum):
    layer, gaussian = nn.Linear(256, 256, bias=False), torch.randn(256, 256)
    rank_one, one_entry = torch.outer(gaussian[0], gaussian[1]) / 256, torch.zeros(256, 256)
    one_entry[3, 5], orthogonal = 1, torch.linalg.qr(gaussian).Q
    gradients = {"Gaussian": gaussian, "orthogonal": orthogonal, "rank one": rank_one, "one entry": one_entry}
    layer.weight.grad, start = gradients.get(spectrum, gaussian + 24 * rank_one), layer.weight.detach().clone()
    take_steps(layer, 1.0)
    assert compute_matrix_norm(layer.weight - start) == pytest.approx(LIMIT, rel=0.025)


def test_flat_step_just_under_the_limit_is_unchanged():
    layer = nn.Linear(64, 64, bias=False)
    layer.weight.grad = torch.linalg.qr(torch.randn(64, 64)).Q
    expected = layer.weight.detach().add(layer.weight.grad, alpha=-0.97 * LIMIT)
    assert take_steps(layer, 0.97 * LIMIT)["moment_sharp/Linear/limited_fraction"] == 0
    assert torch.equal(layer.weight, expected)


def test_packed_parts_are_limited_separately():
    attention = nn.MultiheadAttention(8, 2)
    weight, sizes = attention.in_proj_weight, torch.tensor([1.0, 1e-3, 30.0]).repeat_interleave(8)
    weight.grad, start = sizes[:, None] * torch.randn(24, 8), weight.detach().clone()
    take_steps(attention, 1.0)
    norms = list(map(compute_matrix_norm, (weight - start).chunk(3)))
    assert norms[::2] == pytest.approx([LIMIT] * 2, rel=0.015)
    assert torch.equal(weight[8:16], (start - weight.grad)[8:16])


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_step_does_not_spread(value):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(2)))
    start, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 1.0)
    with SpectralController(model, optimizer, CAP, algorithm="polynomial", max_update=MAX_UPDATE) as controller:
        for layer in model:
            layer.weight.grad = torch.randn(8, 8)
        model[0].weight.grad[2, 3] = value
        optimizer.step()
        assert model[0].weight.isfinite().sum() == 63
        assert compute_matrix_norm(model[1].weight - start[1].weight) == pytest.approx(LIMIT, rel=0.015)
        with pytest.raises(FloatingPointError, match="the weight of '0' holds NaN"):
            controller.certify_weights()


STARTS = {
    "orthogonal": lambda size: torch.linalg.qr(torch.randn(size, size)).Q,
    "identity": torch.eye,
    "constant": lambda size: torch.ones(size, size) / size,
}


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("name", STARTS)
def test_rounding_alone_never_reaches_the_least_limit(name, scale):
    layer = nn.Linear(96, 96, bias=False)
    layer.weight.data = start = 0.93 * scale * STARTS[name](96)
    layer.weight.grad, expected = torch.randn(96, 96), start.clone()
    logged = take_steps(layer, 0.0, 3, scale, MIN_MAX_UPDATE, clip_pretrained=True)
    assert logged["moment_sharp/Linear/limited_fraction"] == 0
    assert torch.equal(layer.weight, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_steps_under_the_rounding_unit_add_up(dtype):
    """Each limited step moves most entries by a sixth of float16's spacing, which rounding to nearest would discard."""
    layer, step_count = nn.Linear(64, 64, bias=False, dtype=dtype), 40
    layer.weight.data = torch.randn(64, 64).sign().mul(0.046).to(dtype)
    direction, start = torch.full((64, 64), 1e-3), layer.weight.detach().to(torch.float64, copy=True)
    direction[0] = 0.125
    layer.weight.grad = -direction.to(dtype)
    take_steps(layer, 1e3, step_count, 1.0, MIN_MAX_UPDATE, clip_pretrained=True)
    expected = step_count * MIN_MAX_UPDATE * 1e-3 / compute_matrix_norm(direction)
    assert (layer.weight - start)[1:].mean().item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("chunk_entries", [1024, 400])
def test_copy_is_unbiased_and_takes_two_bytes_for_each_entry(chunk_entries, monkeypatch):
    monkeypatch.setattr("lightning_spectral.control.update_limit.snapshot._CPU_CHUNK_ENTRIES", chunk_entries)
    snapshot, values, errors = Snapshot(["layer"], torch.float32), torch.randn(1, 32, 32), []
    for index in range(400):
        values[0, 0, 0] = index / 401
        snapshot.store((values,))
        errors.append((snapshot.restore()[0] - values).flatten()[1:] / values.flatten()[1:])
    errors = torch.stack(errors)
    assert errors.abs().max() <= 2**-10
    assert errors.mean(0).square().mean().sqrt() < 0.07 * errors.square().mean().sqrt()
    assert sum(stored.nbytes for stored in snapshot._copies) == 2 * values.numel()

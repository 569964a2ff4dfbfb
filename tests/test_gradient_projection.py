"""What ``project_gradients`` does to one gradient, against singular value decompositions in double precision."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_spectral import KroneckerLinear, MomentSharpCallback, SpectralController
from lightning_spectral.control.polynomial_clip import correction
from lightning_spectral.control.polynomial_clip.state import WINDOW_SIZE
from lightning_spectral.functional.linalg import devices
from tests.gradient_reference import compute_projected_gradients, get_weights
from tests.test_gpu_methods import CUDA

CAP = 0.4


def freeze_first_factor(layer):
    layer.A.requires_grad_(False)
    return layer


LAYERS = {
    "wide": lambda: nn.Linear(20, 12),
    "tall": lambda: nn.Linear(12, 20),
    "square": lambda: nn.Linear(12, 12),
    "vector": lambda: nn.Linear(12, 1),
    "complex": lambda: nn.Linear(7, 9, dtype=torch.complex64),
    "float64": lambda: nn.Linear(9, 7, dtype=torch.float64),
    "convolution": lambda: nn.Conv1d(6, 5, 3),
    "tall convolution": lambda: nn.Conv1d(4, 7, 3),
    "groups": lambda: nn.Conv1d(6, 4, 3, groups=2),
    "Kronecker": lambda: KroneckerLinear(12, 20, 2),
    "frozen factor": lambda: freeze_first_factor(KroneckerLinear(12, 20, 2)),
}


@pytest.fixture(params=["polynomial", "subspace"])
def algorithm(request):
    return request.param


@pytest.fixture(params=["cpu", CUDA])
def accelerator(request, monkeypatch):
    """A device with staged gradients and float16 operands."""
    if request.param == "cpu":
        monkeypatch.setattr(devices, "get_operand_dtype", lambda weights: torch.float16)
        monkeypatch.setattr(devices, "is_launch_bound", lambda device: True)
    return request.param


def create_optimizer(model, algorithm, lr=0.0, max_norm=CAP):
    """A first step has brought the layers to their caps."""
    optimizer = torch.optim.SGD(model.parameters(), lr)
    SpectralController(model, optimizer, max_norm, algorithm=algorithm, project_gradients=True)
    set_gradients(model, 0, 0)
    optimizer.step()
    return optimizer


def set_gradients(model, outward=1.0, noise=0.02):
    """Descent multiplies the weights by more than 1 if ``outward`` is positive. Returns copies."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.grad = noise * torch.randn_like(weight) - outward * weight.detach()
    return [weight.grad.clone() for weight in weights]


def assert_matches_reference(layer, optimizer, algorithm, tolerance, scale=1.0):
    """``tolerance`` is a fraction of the component that is to be removed."""
    set_gradients(layer, scale, 0.2 * scale * get_weights(layer)[0].std().item())
    weights = [weight for weight in get_weights(layer) if weight.requires_grad]
    originals, expected = [x.grad.clone() for x in weights], compute_projected_gradients(layer, CAP, algorithm)
    optimizer.step()
    for weight, original, projected in zip(weights, originals, expected, strict=True):
        assert (original - projected).norm() > 0.05 * original.norm()
        assert (weight.grad - projected).norm() <= tolerance * (original - projected).norm()


@pytest.mark.parametrize("name", LAYERS)
def test_gradient_matches_reference(name, algorithm):
    layer = LAYERS[name]()
    # The subspace clip skips the frequencies that are well under the cap.
    tolerance = 0.02 if algorithm == "subspace" and isinstance(layer, nn.Conv1d) else 1e-3
    assert_matches_reference(layer, create_optimizer(layer, algorithm), algorithm, tolerance)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("name", ["tall", "convolution", "Kronecker"])
def test_half_precision_operands_suit_any_loss_scale(name, scale, accelerator):
    layer = LAYERS[name]().to(accelerator)
    assert_matches_reference(layer, create_optimizer(layer, "polynomial"), "polynomial", 0.03, scale)


@pytest.mark.parametrize("shape", [(160, 128), (128, 160), (96, 80, 3), (80, 96, 3)])
def test_subspace_gives_the_full_rank_result(shape, algorithm, monkeypatch):
    monkeypatch.setattr(correction, "MIN_SHORTCUT_FLOPS", 1)
    layer = nn.Linear(*shape) if len(shape) == 2 else nn.Conv1d(*shape)
    with torch.no_grad():
        # One singular value reaches the cap, at every frequency.
        first_tap = layer.weight.mul_(0.02 * CAP).view(*layer.weight.shape[:2], -1)[..., 0]
        first_tap += 2 * CAP * F.normalize(torch.outer(*map(torch.randn, first_tap.shape)), dim=(0, 1))
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    controller = SpectralController(
        layer, optimizer, CAP, algorithm=algorithm, project_gradients=True, clip_pretrained=True
    )
    set_gradients(layer, 0, 0)
    for _ in range(WINDOW_SIZE + 1):
        optimizer.step()
    (tensors,) = (row["tensors"] for row in controller.state_dict()["layers"].values())
    assert (tensors["polynomial"] if algorithm == "polynomial" else tensors["clip"]["subspace"])["bases"].numel()
    # An interleaved step takes 4 or 5 of the 9 frequencies.
    is_interleaved = "positions" in tensors["polynomial"]
    assert_matches_reference(layer, optimizer, algorithm, 0.2 if is_interleaved else 0.03)


@pytest.mark.parametrize("name", ["tall", "convolution", "Kronecker"])
def test_layer_under_its_cap_keeps_its_gradient(name, algorithm):
    optimizer = create_optimizer(layer := LAYERS[name](), algorithm, max_norm=10.0)
    expected = set_gradients(layer, noise=0.002)
    optimizer.step()
    assert all(torch.equal(x.grad, y) for x, y in zip(layer.parameters(), expected, strict=True))


@pytest.mark.parametrize("name", ["tall", "convolution", "Kronecker"])
def test_symmetric_noise_has_no_mean_after_projection(name, algorithm):
    optimizer = create_optimizer(layer := LAYERS[name](), algorithm)
    weight, projected = get_weights(layer)[0], []
    noise, state = set_gradients(layer, outward=0), copy.deepcopy(layer.state_dict())
    for sign in (1, -1):
        layer.load_state_dict(state)
        for parameter, gradient in zip(layer.parameters(), noise, strict=True):
            parameter.grad = sign * gradient
        optimizer.step()
        projected.append(weight.grad)
    assert sum(projected).norm() < 0.01 * (projected[0] - noise[0]).norm()


@pytest.mark.parametrize("optimizer_type", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize(("size", "reversed_count"), [(12, 12), (12, 1), (1, 1)])
def test_layer_at_its_cap_follows_a_reversed_objective(size, reversed_count, optimizer_type, algorithm):
    """The rows that are not reversed keep pushing outwards."""
    layer, target = nn.Linear(size, size, bias=False), nn.init.orthogonal_(torch.empty(size, size))
    optimizer = optimizer_type(layer.parameters(), 0.01)
    SpectralController(layer, optimizer, CAP, algorithm=algorithm, project_gradients=True)
    for _ in range(2):
        for _ in range(200):
            layer.weight.grad = layer.weight.detach() - target
            optimizer.step()
        assert (target * layer.weight).sum(1).min() > 0.9 * CAP
        target[:reversed_count] *= -1


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("name", ["tall", "convolution", "Kronecker"])
def test_non_finite_gradient_is_unchanged_and_does_not_spread(name, value, algorithm):
    first, second = model = nn.ModuleList([LAYERS[name](), LAYERS[name]()])
    optimizer = create_optimizer(model, algorithm)
    set_gradients(model)
    gradient = get_weights(first)[0].grad
    gradient.view(-1)[3] = value
    original, expected = gradient.clone(), compute_projected_gradients(second, CAP, algorithm)
    optimizer.register_step_pre_hook(lambda *_: setattr(get_weights(first)[0], "grad", None))
    optimizer.step()
    torch.testing.assert_close(gradient, original, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close([x.grad for x in get_weights(second)], expected, rtol=0, atol=2e-3)


def test_frozen_unused_and_sparse_layers_are_unchanged(algorithm):
    frozen, unused, trained = (nn.Linear(12, 12, bias=False) for _ in range(3))
    model = nn.ModuleList([frozen, unused, trained, embedding := nn.Embedding(12, 12, sparse=True)])
    optimizer = create_optimizer(model, algorithm)
    original, *_ = set_gradients(model)
    frozen.requires_grad_(False)
    unused.weight.grad, embedding.weight.grad = None, original.to_sparse()
    expected = compute_projected_gradients(trained, CAP, algorithm)
    optimizer.step()
    assert unused.weight.grad is None
    assert torch.equal(frozen.weight.grad, original)
    assert torch.equal(embedding.weight.grad.to_dense(), original)
    torch.testing.assert_close([trained.weight.grad], expected, rtol=0, atol=1e-4)


def test_packed_weight_is_projected_by_part(algorithm):
    attention, parts = nn.MultiheadAttention(12, 2), [nn.Linear(12, 12) for _ in range(3)]
    optimizer = create_optimizer(attention, algorithm)
    set_gradients(attention)
    packed = attention.in_proj_weight
    for part, weight, gradient in zip(parts, packed.detach().chunk(3), packed.grad.chunk(3), strict=True):
        part.weight.data, part.weight.grad = weight, gradient
    expected = torch.cat([compute_projected_gradients(part, CAP, algorithm)[0] for part in parts])
    optimizer.step()
    torch.testing.assert_close(packed.grad, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("has_closure", [False, True])
def test_step_inside_a_step_projects_once(has_closure, algorithm):
    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)

    layer = LAYERS["tall"]()
    # Creating an instance makes the parent's step run the hooks too.
    torch.optim.SGD(layer.parameters())
    optimizer = Nested(layer.parameters(), 0.0)
    SpectralController(layer, optimizer, CAP, algorithm=algorithm, project_gradients=True)
    optimizer.step = functools.partial(optimizer.step, (lambda: None) if has_closure else None)
    for _ in range(2):
        assert_matches_reference(layer, optimizer, algorithm, 1e-3)


def test_invalid_uses_raise():
    with pytest.raises(ValueError, match="requires mode='clip', not mode='rescale'"):
        MomentSharpCallback(1.0, "rescale", project_gradients=True)
    with pytest.raises(ValueError, match="requires mode='clip', not mode='penalty'"):
        MomentSharpCallback(1.0, "penalty").project_gradients = True
    with pytest.raises(TypeError, match="`project_gradients` must be True or False"):
        MomentSharpCallback(1.0, project_gradients="yes")
    layer = LAYERS["tall"]()
    with pytest.raises(ValueError, match="LBFGS estimates curvature"):
        SpectralController(layer, torch.optim.LBFGS(layer.parameters()), 1.0, project_gradients=True)


CONVOLUTIONS = {
    "stride": lambda: nn.Conv2d(3, 8, 4, 2),
    "pointwise": lambda: nn.Conv2d(6, 4, 1),
    "separate groups": lambda: nn.Conv2d(8, 16, 3, groups=2),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, groups=4),
    "transposed": lambda: nn.ConvTranspose2d(4, 3, 3, 2),
    "reflection": lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"),
    "circular stride": lambda: nn.Conv1d(4, 4, 3, 2, padding=1, padding_mode="circular"),
    "long": lambda: nn.Conv1d(2, 2, 600),
    "complex": lambda: nn.Conv1d(3, 4, 3, dtype=torch.complex64),
    "channels last": lambda: nn.Conv2d(4, 5, 3).to(memory_format=torch.channels_last),
    "bfloat16": lambda: nn.Conv2d(4, 5, 3, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_any_convolution_loses_part_of_an_outward_gradient(name, algorithm):
    optimizer = create_optimizer(layer := CONVOLUTIONS[name](), algorithm)
    original, _ = set_gradients(layer, noise=0)
    optimizer.step()
    removed, remaining = original - layer.weight.grad, layer.weight.grad
    assert removed.norm() > 0.1 * original.norm()
    # The step is at most that of an exact line search, which leaves the two parts orthogonal.
    assert (removed.conj() * remaining).real.sum() > -1e-2 * original.norm() ** 2


def test_step_after_a_failed_closure_is_projected(algorithm):
    optimizer = create_optimizer(layer := LAYERS["tall"](), algorithm)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert_matches_reference(layer, optimizer, algorithm, 1e-3)

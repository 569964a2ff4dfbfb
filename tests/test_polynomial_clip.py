"""``algorithm="polynomial"``, against singular values in float64."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_spectral import KroneckerLinear, MomentSharpCallback, SpectralController
from lightning_spectral.control.polynomial_clip import correction
from lightning_spectral.control.polynomial_clip.clipping import MATRIX_TARGET, clip_factors_, clip_matrices_
from lightning_spectral.control.polynomial_clip.state import WINDOW_SIZE, PolynomialState
from lightning_spectral.functional.linalg import devices
from lightning_spectral.layers.bucket import create_buckets
from lightning_spectral.layers.selection import select_layers
from tests.test_gpu_methods import CUDA
from tests.test_long_kernels import LargestTensor
from tests.test_resume import assert_resumes_exactly
from tests.training import (
    BatchEndRecorder,
    Regression,
    compute_jacobian_norm,
    compute_matrix_norm,
    create_loader,
    create_trainer,
)


@pytest.fixture(params=["cpu", "cpu, float16 operands", CUDA])
def device(request, monkeypatch):
    if request.param == "cpu, float16 operands":
        monkeypatch.setattr(devices, "get_operand_dtype", lambda weights: torch.float16)
    return request.param.partition(",")[0]


@pytest.fixture(params=["cpu", CUDA])
def native_device(request):
    return request.param


@pytest.fixture
def shortcuts(monkeypatch):
    """Small layers count as large."""
    monkeypatch.setattr(correction, "MIN_SHORTCUT_FLOPS", 1)


def create_matrices(spectra, columns, dtype=torch.float32):
    size = spectra.shape[-1]
    left, right = (torch.linalg.qr(torch.randn(rows, size, dtype=dtype)).Q for rows in (size, columns))
    return (left * spectra[..., None, :]) @ right.mH


def create_spectra(size):
    """Flat, linear, a plateau, a spike over a bulk, and rank one. Each has the maximum 1."""
    ramp = torch.linspace(1, 0, size)
    return torch.stack([ramp * 0 + 1, ramp, (ramp * 4 / 3).clamp(max=1), ramp.where(ramp == 1, 0.3 * ramp), ramp // 1])


def clip_matrices(matrices, cap=1.0):
    caps = torch.full((len(matrices),), cap, dtype=torch.float64, device=matrices.device)
    return clip_matrices_(list(matrices), caps, PolynomialState(), matrices.shape[1] > matrices.shape[2])


def clip_layers(*layers):
    (bucket,) = create_buckets(select_layers(nn.Sequential(*layers)).layers)
    factors, caps = bucket.stack(), torch.ones(len(layers), dtype=torch.float64, device=bucket.device)
    with torch.no_grad():
        return factors, clip_factors_(bucket.operator, factors, caps, PolynomialState())


def get_shortcuts(controller):
    rows = controller.state_dict()["layers"]
    return {name: PolynomialState(**row["tensors"]["polynomial"]).shortcuts for name, row in rows.items()}


def compute_symbol_norm(layer, points=64):
    spectrum = torch.fft.rfft(layer.weight.detach().cpu().double(), points)
    return torch.linalg.matrix_norm(spectrum.movedim(2, 0), 2).max().item()


@pytest.mark.parametrize("start", [1.001, 1.02, 1.2, 1.5, 10])
@pytest.mark.parametrize("cap", [1e-6, 1.0, 1e6])
def test_one_clip_holds_the_cap_for_any_spectrum(start, cap, device):
    wide = create_matrices(start * cap * create_spectra(48), 70).to(device)
    for matrices in (wide.mT.contiguous(), wide):
        estimates = clip_matrices(matrices, cap)
        assert all(0.98 < compute_matrix_norm(matrix) / cap <= 1.002 for matrix in matrices)
        assert estimates.tolist() == pytest.approx([MATRIX_TARGET * cap] * len(matrices))


def test_small_excess_gives_nearly_the_exact_projection(device):
    spectra = 1.02 * create_spectra(48)
    torch.manual_seed(0)
    matrices = create_matrices(spectra, 70).to(device)
    torch.manual_seed(0)
    expected = create_matrices(spectra.clamp(max=MATRIX_TARGET), 70)
    clip_matrices(matrices)
    assert (torch.linalg.matrix_norm(matrices.cpu() - expected) < 0.01 * torch.linalg.matrix_norm(expected)).all()


@pytest.mark.parametrize("norm", [0, 1e-2, 0.5, 0.97])
def test_matrix_under_the_cap_is_unchanged_and_estimated_closely(norm, device):
    matrices = create_matrices(norm * create_spectra(48), 70).to(device)
    before, estimates = matrices.clone(), clip_matrices(matrices)
    assert torch.equal(matrices, before)
    assert ((0.999 * norm <= estimates) & (estimates <= 1.016 * norm)).all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(
    "create_layer",
    [lambda: nn.Linear(9, 7), lambda: nn.Conv2d(4, 6, 3, groups=2), lambda: KroneckerLinear(12, 24)],
    ids=["dense", "convolution", "kronecker"],
)
def test_layer_that_is_not_finite_is_flagged_and_not_written(create_layer, value, device):
    layers = [create_layer().requires_grad_(False).to(device) for _ in range(2)]
    for layer in layers:
        next(layer.parameters()).mul_(8)
    next(layers[0].parameters()).view(-1)[3] = value
    before = [parameter.clone() for parameter in layers[0].parameters()]
    factors, estimates = clip_layers(*layers)
    assert estimates.isnan().tolist() == [True, False]
    for factor, expected in zip(factors, before, strict=False):
        torch.testing.assert_close(factor[0], expected, rtol=0, atol=0, equal_nan=True)
    assert not torch.equal(factors[0][1], next(layers[1].parameters()))
    if isinstance(layers[0], nn.Linear):
        matrices = torch.stack([layer.weight for layer in layers])
        assert clip_matrices(matrices).isnan().tolist() == [True, False]
        torch.testing.assert_close(matrices[0], before[0], rtol=0, atol=0, equal_nan=True)


# Each layer, and the shape of one input.
OPERATORS = {
    "dense": (lambda: nn.Linear(24, 40), (24,)),
    "one output": (lambda: nn.Linear(24, 1), (24,)),
    "float64": (lambda: nn.Linear(24, 10, dtype=torch.float64), (24,)),
    "complex": (lambda: nn.Linear(12, 20, dtype=torch.complex64), (12,)),
    "convolution": (lambda: nn.Conv2d(3, 4, 3, padding=1), (3, 10, 10)),
    "channels last": (lambda: nn.Conv2d(4, 3, 3, padding=1).to(memory_format=torch.channels_last), (4, 8, 8)),
    "pointwise": (lambda: nn.Conv2d(4, 6, 1, groups=2), (4, 2, 2)),
    "strided": (lambda: nn.Conv2d(2, 6, 3, 2, 1), (2, 12, 12)),
    "depthwise": (lambda: nn.Conv1d(4, 4, 5, padding=2, groups=4), (4, 40)),
    "transposed": (lambda: nn.ConvTranspose1d(3, 4, 4, 2), (3, 30)),
    "complex convolution": (lambda: nn.Conv1d(3, 2, 3, dtype=torch.complex64), (3, 30)),
    "circular": (lambda: nn.Conv1d(3, 4, 5, 2, 1, padding_mode="circular"), (3, 31)),
    "kronecker": (lambda: KroneckerLinear(24, 30, 3), (24,)),
}


@pytest.mark.parametrize("lr", [5e-3, 0.1])
@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_is_under_its_cap_after_every_step(name, lr, native_device):
    create_layer, shape = OPERATORS[name]
    layer, cap = create_layer(), 0.5
    dtype = next(layer.parameters()).dtype
    loader = create_loader(shape, layer(torch.zeros(1, *shape, dtype=dtype)).shape[1:], 10, dtype=dtype)
    norms = BatchEndRecorder(lambda module: compute_jacobian_norm(copy.deepcopy(module.net).cpu(), shape) / cap)
    callback = MomentSharpCallback(cap, algorithm="polynomial")
    create_trainer(callback, norms, accelerator=native_device, devices=1).fit(Regression(layer, lr), loader)
    is_convolution = isinstance(layer, nn.modules.conv._ConvNd)
    assert (0.7 if is_convolution else 0.98) < max(norms.values) <= (1.02 if is_convolution else 1.005)
    assert compute_jacobian_norm(layer.cpu(), shape) <= callback.bounds["net"] <= cap


def test_long_kernel_is_under_its_cap_after_every_step(native_device):
    layer = nn.Conv1d(2, 3, 801, padding=400)
    norms = BatchEndRecorder(lambda module: compute_symbol_norm(module.net, 2**14))
    trainer = create_trainer(
        MomentSharpCallback(1.0, algorithm="polynomial"), norms, accelerator=native_device, devices=1
    )
    trainer.fit(Regression(layer, 3e-3), create_loader((2, 500), (3, 500), 4, 2))
    assert 0.96 < min(norms.values) <= max(norms.values) <= 1.02


@pytest.mark.parametrize("initialize", [nn.init.orthogonal_, nn.init.normal_, nn.init.zeros_])
def test_initial_cap_leaves_the_starting_weights_unchanged(initialize, device):
    layers = nn.ModuleList([nn.Linear(128, 128), nn.Conv1d(8, 8, 3), nn.Conv1d(8, 8, 3), nn.Conv2d(4, 4, 3, groups=4)])
    for layer in layers:
        initialize(layer.weight)
    nn.init.dirac_(layers[1].weight)
    optimizer, before = torch.optim.SGD(layers.to(device).parameters(), 0.0), copy.deepcopy(layers.state_dict())
    for parameter in layers.parameters():
        parameter.grad = torch.ones_like(parameter)
    with SpectralController(layers, optimizer, "initial", algorithm="polynomial") as controller:
        for _ in range(3):
            optimizer.step()
        bounds = controller.certify_weights()
    torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0)
    assert all(cap <= 1.05 * bounds[name] for name, cap in controller.caps.items() if bounds[name])


def test_cap_that_overflows_float32_changes_nothing(device):
    matrices = torch.randn(2, 4, 6, device=device)
    expected = matrices.clone()
    clip_matrices(matrices, cap=1e39)
    assert torch.equal(matrices, expected)


def test_packed_projections_are_clipped_apart(native_device):
    attention = nn.MultiheadAttention(16, 2).to(native_device)
    optimizer = torch.optim.SGD([attention.in_proj_weight], 0.1)
    with SpectralController(attention, optimizer, 2.0, algorithm="polynomial"):
        query, key, value = attention.in_proj_weight.detach().chunk(3)
        before = key.clone()
        attention.in_proj_weight.grad = torch.cat([-query, 0 * key, -value])
        for _ in range(12):
            optimizer.step()
    assert torch.equal(key, before)
    assert all(1.96 < compute_matrix_norm(part) <= 2.01 for part in (query, value))


def test_frozen_kronecker_factor_is_unchanged(native_device):
    layer = KroneckerLinear(12, 6)
    before = layer.A.requires_grad_(False).clone()
    callback = MomentSharpCallback(0.5, algorithm="polynomial")
    norms = BatchEndRecorder(lambda module: compute_matrix_norm(module.net.to_dense()))
    create_trainer(callback, norms, accelerator=native_device, devices=1).fit(Regression(layer, 0.1), create_loader())
    assert torch.equal(layer.A.cpu(), before)
    assert 0.49 < max(norms.values) <= 0.5025


def test_large_drop_of_the_cap_lowers_only_the_values_over_it(native_device):
    layer, values = nn.Linear(30, 20, bias=False), torch.linspace(2.5, 0.1, 20)
    layer.weight.data = create_matrices(values, 30).to(native_device)
    optimizer, layer.weight.grad = torch.optim.SGD(layer.parameters(), 0.0), torch.zeros_like(layer.weight)
    with SpectralController(layer, optimizer, 3.0, algorithm="polynomial") as controller:
        for cap in (3.0, 3.0, 3.0, 1.0, 1.0):
            controller.max_norm = cap
            optimizer.step()
    torch.testing.assert_close(torch.linalg.svdvals(layer.weight.cpu()), values.clamp(max=0.98), atol=0.01, rtol=0)


def train_classifier(network, optimizers, shape, compute_norm, step_count, before_step=lambda step: None):
    """The norm after each step over a cap of 2, and each layer's shortcuts before it."""
    device, norms, history = next(network.parameters()).device, [], []
    teacher = torch.randn(math.prod(shape), 10, device=device)
    with SpectralController(network, optimizers, 2.0, algorithm="polynomial", certify_every=1000) as controller:
        for step in range(step_count):
            before_step(step)
            inputs = torch.randn(32, *shape, device=device)
            network.zero_grad()
            F.cross_entropy(network(inputs), (inputs.flatten(1) @ teacher).argmax(1)).backward()
            for optimizer in optimizers:
                optimizer.step()
            norms.append(compute_norm() / 2)
            history.append(get_shortcuts(controller)["0"])
    return norms, history


def create_classifier(device):
    network = nn.Sequential(nn.Linear(160, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    network[0].weight.data *= 1.9 / compute_matrix_norm(network[0].weight)
    return network


@pytest.mark.usefixtures("shortcuts")
@pytest.mark.parametrize("scenario", ["AdamW", "Muon", "orthogonal start"])
def test_subspace_widens_before_it_saturates(scenario, native_device):
    network = create_classifier(native_device)
    weight = network[0].weight
    if scenario == "orthogonal start":
        nn.init.orthogonal_(weight, 1.95)
    optimizer = torch.optim.Muon([weight], 0.02, weight_decay=0) if scenario == "Muon" else torch.optim.AdamW([weight])
    norms, history = train_classifier(network, [optimizer], (160,), lambda: compute_matrix_norm(weight), 150)
    assert 0.98 < max(norms) <= 1.005
    ranks = [rank or 128 for rank, _ in history]
    assert ranks[:WINDOW_SIZE] == [128] * WINDOW_SIZE
    assert min(ranks) == 128 if scenario == "orthogonal start" else ranks[WINDOW_SIZE] <= 48
    assert not any(is_interleaved for _, is_interleaved in history)
    assert scenario != "Muon" or ranks[-1] > ranks[WINDOW_SIZE]


@pytest.mark.usefixtures("shortcuts")
@pytest.mark.parametrize(("kind", "size"), [("rank one", 0.1), ("rank one", 0.3), ("flat", 0.03), ("flat", 0.05)])
def test_sudden_growth_outside_the_subspace_is_clipped(kind, size, native_device):
    layer, orthogonal = nn.Linear(256, 256, bias=False), nn.init.orthogonal_(torch.empty(256, 256))
    layer.weight.data = (
        0.8 * orthogonal if kind == "flat" else 0.9 / compute_matrix_norm(layer.weight) * layer.weight.data
    )
    direction = orthogonal if kind == "flat" else torch.outer(orthogonal[0], orthogonal[1])
    optimizer, norms = torch.optim.SGD(layer.to(native_device).parameters(), 1.0), []
    with SpectralController(nn.Sequential(layer), optimizer, 1.0, algorithm="polynomial") as controller:
        for step in range(WINDOW_SIZE + 14):
            layer.weight.grad = -size * (step > WINDOW_SIZE) * direction.to(native_device)
            optimizer.step()
            norms.append(compute_matrix_norm(layer.weight))
            assert step != WINDOW_SIZE or get_shortcuts(controller)["0"][0] <= 32
    assert 0.98 < max(norms) <= 1.02


@pytest.mark.parametrize("axis_count", [1, 2, 3])
def test_peak_between_the_sampled_frequencies_stays_within_two_percent(axis_count, native_device):
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axis_count - 1](2, 2, 3, bias=False, device=native_device)
    offsets = sum(torch.meshgrid([torch.arange(3.0, device=native_device)] * axis_count, indexing="ij"))
    phases, optimizer, norms = (
        torch.exp(-1j * math.tau * 4.5 / 16 * offsets),
        torch.optim.Adam([layer.weight], 0.02),
        [],
    )
    with SpectralController(layer, optimizer, 1.0, algorithm="polynomial"):
        for _ in range(40):
            optimizer.zero_grad()
            (-(norm := torch.linalg.matrix_norm((layer.weight * phases).flatten(2).sum(2), 2))).backward()
            optimizer.step()
            norms.append(norm.item())
    assert 0.96 < max(norms) <= 1.02


def test_depthwise_clip_needs_memory_in_proportion_to_its_symbols():
    with torch.device("meta"):
        layers = [nn.Conv2d(512, 512, 7, groups=512) for _ in range(4)]
    with LargestTensor() as largest:
        clip_layers(*layers)
    # Two float32 values for each channel and frequency.
    assert 0 < largest.byte_count <= 4 * 512 * (48**2 // 2 + 2) * 8


@pytest.mark.usefixtures("shortcuts")
def test_convolution_ends_its_shortcuts_when_the_steps_grow(native_device):
    network = nn.Sequential(nn.Conv1d(40, 40, 3), nn.ReLU(), nn.Flatten(), nn.Linear(160, 10)).to(native_device)
    network[0].weight.data *= 1.94 / compute_symbol_norm(network[0])
    optimizer = torch.optim.AdamW(network[0].parameters(), 5e-4)

    def raise_learning_rate(step):
        optimizer.param_groups[0]["lr"] *= 1.35 if step >= 40 else 1

    norms, history = train_classifier(
        network, [optimizer], (40, 6), lambda: compute_symbol_norm(network[0]), 60, raise_learning_rate
    )
    assert 0.96 < max(norms) <= 1.02
    assert (history[0], history[39], history[-1]) == ((None, False), (16, True), (None, False))


@pytest.mark.usefixtures("shortcuts")
def test_interleaving_starts_in_inference_mode(native_device):
    layer = nn.Conv1d(2, 2, 3).to(native_device)
    optimizer, layer.weight.grad = torch.optim.SGD(layer.parameters(), 0.1), torch.zeros_like(layer.weight)
    with SpectralController(nn.Sequential(layer), optimizer, 5.0, algorithm="polynomial") as controller:
        with torch.inference_mode():
            for _ in range(WINDOW_SIZE + 1):
                optimizer.step()
        optimizer.step()
        assert get_shortcuts(controller)["0"] == (None, True)


@pytest.mark.usefixtures("shortcuts")
def test_resume_is_exact_with_shortcuts(native_device, tmp_path):
    def create_model():
        convolution = nn.Unflatten(1, (32, 4)), nn.Conv1d(32, 32, 3), nn.Flatten()
        return Regression(nn.Sequential(nn.Linear(12, 128), nn.Linear(128, 128), *convolution, nn.Linear(64, 6)), 3e-4)

    def create_callbacks():
        callbacks.append(MomentSharpCallback({"*": 1.1, "net.3": 1.15, "net.0": None}, algorithm="polynomial"))
        return callbacks[-1:]

    callbacks, settings = [], {"accelerator": native_device, "devices": 1, "max_epochs": 2}
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_resumes_exactly(tmp_path, create_callbacks, create_model=create_model, batches=21, **settings)
    assert None not in [get_shortcuts(callbacks[-1])[name][0] for name in ("net.1", "net.3")]
    assert get_shortcuts(callbacks[-1])["net.3"][1]


@pytest.mark.parametrize("has_logger", [False, True])
def test_weight_that_is_not_finite_raises_at_the_next_log_or_proof(has_logger, native_device):
    layer = nn.Linear(6, 6).to(native_device)
    optimizer, layer.weight.grad = torch.optim.SGD(layer.parameters(), 0.1), torch.zeros_like(layer.weight)
    settings = {"log_fn": print if has_logger else None, "log_every_n_steps": 5, "certify_every": 8}
    with SpectralController(nn.Sequential(layer), optimizer, 0.5, algorithm="polynomial", **settings):
        layer.weight.grad[0, 0] = math.nan
        for _ in range(4 if has_logger else 7):
            optimizer.step()
        with pytest.raises(FloatingPointError, match="'0' holds NaN"):
            optimizer.step()
    assert layer.weight.isnan().sum() == 1

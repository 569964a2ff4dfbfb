"""Long kernels: results against dense FFTs and Jacobians, memory that is linear in the taps, and the size limit."""

import math
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_spectral import (
    KyFanCertificateCallback,
    MomentSharpCallback,
    TrueNormAuditCallback,
    audit,
    lipschitz_bound,
    spectral_bound,
)
from lightning_spectral.functional.bounds.convolution import bound_convolution_norm, estimate_convolution_norm
from lightning_spectral.functional.fourier import long_symbols, symbol_grid
from lightning_spectral.functional.fourier.symbol_grid import SymbolGrid
from lightning_spectral.operators import convolution_bound
from tests.test_convolution_proof import SHAPES, assert_tight, compute_grid_norms, compute_suprema, draw_gaussian
from tests.training import BatchEndRecorder, Regression, compute_jacobian_norm, create_loader, create_trainer


class LargestTensor(TorchDispatchMode):
    """Records the largest storage, in bytes, that an operation returns."""

    byte_count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.byte_count = max(self.byte_count, result.untyped_storage().nbytes())
        return result


class GrowingWeight(Regression):
    """Increases the weight's Frobenius norm, with no forward pass."""

    def training_step(self, batch):
        return -self.net.weight.abs().square().sum()


def fit_layer(layer, *callbacks, batches=1, lr=1e-5):
    create_trainer(*callbacks).fit(GrowingWeight(layer, lr=lr), create_loader(batches=batches))


def compute_sampled_norm(layer):
    """A ``Conv1d``'s largest symbol norm at 128 frequencies for each tap: within 1e-4 of the supremum."""
    weight = layer.weight.detach().unflatten(0, (layer.groups, -1)).cdouble()
    symbols = torch.fft.fft(weight, 128 * weight.shape[-1]).movedim(-1, 1)
    return torch.linalg.eigvalsh(symbols @ symbols.mH).max().sqrt().item()


@pytest.fixture
def all_kernels_are_long(monkeypatch):
    monkeypatch.setattr(long_symbols, "_MAX_SHORT_TAPS", 0)
    monkeypatch.setattr(long_symbols, "_BATCH_ENTRIES", 2**12)


@pytest.mark.usefixtures("all_kernels_are_long")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize(
    "shape", [shape for shape in SHAPES if shape[2] < 40 and len(shape) < 7] + [(1, 1, 2, 2, 4, 4, 4)], ids=str
)
def test_cosets_bound_the_supremum_and_decide_caps(shape, dtype):
    taps = draw_gaussian(*shape, dtype=dtype)
    expected = compute_suprema(taps)
    assert_tight(bound_convolution_norm(taps), expected)
    for ratio in (1.0102, math.inf):
        bounds = bound_convolution_norm(taps, expected * ratio)
        assert ((expected <= bounds) & (bounds <= expected * ratio)).all()
    assert_tight(bound_convolution_norm(taps, expected * 0.9999), expected)
    torch.testing.assert_close(estimate_convolution_norm(taps), expected, atol=0, rtol=2e-4)


@pytest.mark.usefixtures("all_kernels_are_long")
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("grid", [(1, 1), (2, 3), (4, 4), (9, 16), (3, 500), (115, 226)], ids=str)
def test_cosets_bound_a_given_grid(grid, rows):
    taps = draw_gaussian(2, 2, rows, 3, 3, 4)
    assert_tight(bound_convolution_norm(taps, grid=grid), compute_grid_norms(taps, grid).flatten(1).amax(1))


@pytest.mark.parametrize("channels", [1, 2])
def test_sharpest_peak_of_a_long_kernel_is_bounded_at_any_offset(channels):
    taps = torch.zeros(24, 1, channels, channels, 513, dtype=torch.complex128)
    taps[..., 0] = torch.eye(channels) / 2
    taps[..., -1] = taps[..., 0] * torch.exp(1j * draw_gaussian(24, 1, 1, 1))
    assert_tight(bound_convolution_norm(taps), torch.ones(24, dtype=torch.float64))


def test_flat_and_zero_long_kernels_are_bounded():
    taps = torch.zeros(2, 1, 3, 3, 600)
    taps[1, 0, :, :, 7] = torch.eye(3)
    expected = torch.tensor([0.0, 1.0], dtype=torch.float64)
    assert_tight(bound_convolution_norm(taps), expected)
    torch.testing.assert_close(estimate_convolution_norm(taps), expected)


def test_long_kernel_bound_is_above_the_jacobian():
    layer = nn.Conv1d(2, 2, 900, 2, 450)
    expected = compute_jacobian_norm(layer, (2, 300))
    assert expected <= min(spectral_bound(layer), spectral_bound(layer, 300))


@pytest.mark.parametrize(("dtype", "halved"), [(torch.float64, True), (torch.float64, False), (torch.cdouble, False)])
@pytest.mark.parametrize(("extent", "points"), [((5,), (16,)), ((1, 4), (1, 7)), ((3, 2, 4), (5, 8, 6))], ids=str)
def test_fft_matches_the_table_of_phases(extent, points, dtype, halved, monkeypatch):
    taps, vectors = (
        draw_gaussian(2, 2, 3, 2, *extent, dtype=dtype),
        draw_gaussian(2, 2, 4, 2 * math.prod(points), dtype=dtype),
    )

    def compute_results():
        grid = SymbolGrid(extent, points, halved, dtype, taps.device)
        assert grid.evaluate(taps).shape[1] == grid.count
        selections = slice(None), slice(1, 3), torch.tensor([[3, 0], [1, 2]])
        symbols = [grid.evaluate(taps, indices) for indices in selections]
        adjoints = map(grid.apply_adjoint, symbols, selections, strict=True)
        return grid.uses_fft, [*symbols, *adjoints, grid.convolve(taps, vectors)]

    table_uses_fft, expected = compute_results()
    monkeypatch.setattr(symbol_grid, "CHUNK_ENTRIES", 1)
    monkeypatch.setattr(symbol_grid, "_MAX_DIRECT_TAPS", 1)
    uses_fft, actual = compute_results()
    assert (table_uses_fft, uses_fft) == (False, True)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("groups", [1, 2])
def test_clip_keeps_a_long_kernel_near_its_cap(groups):
    layer, norms = nn.Conv1d(2, 2, 1024, groups=groups), BatchEndRecorder(lambda model: compute_sampled_norm(model.net))
    assert audit(layer).layers[0].norm == pytest.approx(compute_sampled_norm(layer), rel=3e-4)
    fit_layer(layer, MomentSharpCallback(1.0), norms, batches=4, lr=3e-4)
    assert max(norms.values) <= 1.02
    assert 0.95 <= compute_sampled_norm(layer) <= 1


ENTRY_POINTS = {
    "spectral_bound": spectral_bound,
    "audit": audit,
    "lipschitz_bound": lambda layer: lipschitz_bound(layer, torch.zeros(1, 2, *layer.kernel_size)),
    "clip": lambda layer: fit_layer(layer, MomentSharpCallback("initial")),
    "rescale": lambda layer: fit_layer(layer, MomentSharpCallback(0.5, "rescale")),
    "penalty": lambda layer: fit_layer(layer, MomentSharpCallback(0.5, "penalty")),
    "exact penalty": lambda layer: fit_layer(layer, MomentSharpCallback(0.5, "penalty", moments="exact")),
    "ky fan": lambda layer: fit_layer(layer, KyFanCertificateCallback()),
    "audit callback": lambda layer: fit_layer(layer, TrueNormAuditCallback()),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("kernel_size", "groups"), [((2048,), 2), ((2048,), 1), ((31, 31), 2), ((8, 8, 8), 2)], ids=str
)
def test_no_tensor_grows_with_the_square_of_the_taps(entry_point, kernel_size, groups):
    # A table of phases for the smallest of these kernels takes over 100 MB.
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel_size) - 1](2, 2, kernel_size, groups=groups)
    with LargestTensor() as largest:
        ENTRY_POINTS[entry_point](layer)
    assert 0 < largest.byte_count < 16 * 2**20


@pytest.mark.parametrize("kernel_size", [(2**21 + 1,), (513, 512), (33, 32, 32)], ids=str)
def test_kernel_over_the_size_limit_raises_with_the_layer_name(kernel_size):
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(kernel_size) - 1](1, 1, kernel_size)
    model, ones = nn.ModuleDict({"filter": layer, "head": nn.Linear(2, 2)}), (1,) * len(kernel_size)
    message = f"{math.prod(kernel_size):,} taps .* over the limit"
    with pytest.raises(ValueError, match=message):
        spectral_bound(layer)
    with pytest.raises(ValueError, match=message):
        convolution_bound(layer.weight, ones, ones, 1)
    with pytest.raises(ValueError, match=f"filter.*{message}"):
        lipschitz_bound(nn.Sequential(OrderedDict(filter=layer)), torch.zeros(1, 1, *kernel_size))
    assert "over the limit" in audit(model).left_out["filter"]
    for callback in (MomentSharpCallback(1.0), KyFanCertificateCallback()):
        with pytest.raises(ValueError, match=f"(?s)net.filter.*{message}|{message}.*net.filter"):
            create_trainer(callback).fit(Regression(model), create_loader())

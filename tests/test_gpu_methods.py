"""The methods used on a GPU. They run on the CPU too, so that CI covers them."""

import hashlib
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_spectral import MomentSharpCallback, audit, spectral_bound
from lightning_spectral.functional.bounds.control_points import find_unproven_kernels
from lightning_spectral.functional.bounds.convolution import bound_convolution_norm, estimate_convolution_norm
from lightning_spectral.functional.bounds.matrix import bound_matrix_norm
from lightning_spectral.functional.bounds.symbol_grams import SymbolGrams
from lightning_spectral.functional.linalg import devices, gram
from lightning_spectral.functional.linalg.subspace import orthonormalize
from lightning_spectral.functional.linalg.top_eigenvalue import bound_by_chebyshev
from lightning_spectral.layers.bucket import create_buckets
from lightning_spectral.layers.digest import compute_digests
from lightning_spectral.layers.selection import select_layers
from tests import test_convolution_proof as convolution_proof
from tests.capture import get_rejection_reason
from tests.test_matrix_proof import (
    assert_tight,
    compute_exact_norms,
    create_edge_case_matrices,
    create_with_spectrum,
    draw_gaussian,
)
from tests.training import BatchEndRecorder, Regression, compute_matrix_norm, create_loader, create_trainer

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", CUDA])
def device(request, monkeypatch):
    monkeypatch.setattr(devices, "is_launch_bound", lambda device: True)
    return request.param


class CallCounter(TorchDispatchMode):
    """Counts the calls other than views, and those of them that synchronize on CUDA."""

    def __init__(self):
        super().__init__()
        self.call_count = self.read_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call_count += not func.is_view
        self.read_count += get_rejection_reason(func, args, kwargs or {}) is not None
        return func(*args, **kwargs or {})


def compute_symbol_norm(layer, points=64):
    spectrum = torch.fft.rfftn(layer.weight.detach().cpu().double(), s=[points] * len(layer.kernel_size))
    return compute_exact_norms(spectrum.flatten(2).permute(2, 0, 1)).max().item()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("size", "columns"), [(1, 1), (1, 7), (5, 5), (33, 50), (300, 311)])
def test_bounds_are_valid_and_tight_on_edge_case_spectra(size, columns, dtype, device):
    matrices = create_edge_case_matrices(size, columns, dtype)
    exact_value, on_device = compute_exact_norms(matrices), matrices.to(device)
    assert_tight(bound_matrix_norm(on_device).cpu(), exact_value)
    assert_tight(bound_matrix_norm(on_device.mH, 0.995 * exact_value).cpu(), exact_value)
    bounds = bound_matrix_norm(on_device, cap := exact_value * (1 + 1.1e-6)).cpu()
    assert ((exact_value <= bounds) & (bounds <= cap)).all()


@pytest.mark.parametrize(("dtype", "power"), [(torch.float32, -140), (torch.float32, 125), (torch.float64, 1015)])
def test_extreme_scales(dtype, power, device):
    matrices = draw_gaussian(2, 40, 40, dtype=dtype) * 2.0**power
    assert_tight(
        bound_matrix_norm(matrices.to(device)).cpu(), compute_exact_norms(matrices.double() / 2.0**power) * 2.0**power
    )


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("cap", [None, torch.full((2,), 99.0), torch.full((2,), math.inf)])
def test_only_the_non_finite_matrix_gives_nan(non_finite_value, cap, device):
    matrices = draw_gaussian(2, 40, 40, dtype=torch.float32)
    matrices[0, 3, 4] = non_finite_value
    assert bound_matrix_norm(matrices.to(device), cap).isnan().tolist() == [True, False]


def test_orthogonal_layer_bound_is_exact(device):
    layer = nn.Linear(300, 200)
    exact_value = compute_matrix_norm(nn.init.orthogonal_(layer.weight))
    assert exact_value <= spectral_bound(layer.to(device)) <= exact_value * (1 + 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("size", "columns"), [(1, 1), (2, 7), (33, 50), (300, 311)])
def test_chebyshev_polynomial_proves_a_limit_only_above_the_top_eigenvalue(size, columns, dtype, device):
    matrices = create_edge_case_matrices(size, columns, dtype)[1:]
    grams, top = gram.Grams.from_matrices(matrices.to(device)), compute_exact_norms(matrices).square().to(device)
    for ratio in (0.0, 1e-30, 0.5, 1 - 1e-12):
        assert (bound_by_chebyshev(grams, top * ratio) >= top).all()
    bounds = bound_by_chebyshev(grams, limits := top / 0.997**2)
    assert ((top <= bounds) & (bounds <= limits)).all()
    assert bound_by_chebyshev(grams, top * math.inf).isfinite().all()


def test_each_matrix_of_a_batch_gets_its_own_decision(device):
    matrices = draw_gaussian(4, 50, 60, dtype=torch.float32)
    exact_value = compute_exact_norms(matrices)
    cap = exact_value * torch.tensor([1.005, 0.9999, 1.00001, 1e6])
    bounds = bound_matrix_norm(matrices.to(device), cap).cpu()
    assert_tight(bounds[:3], exact_value[:3])
    assert (bounds <= cap).tolist() == [True, False, True, True]
    assert exact_value[3] <= bounds[3] <= 50**0.25 * exact_value[3]


def test_proof_of_clipped_matrices_takes_few_calls_and_one_read(device):
    matrix = create_with_spectrum(torch.linspace(0, 2, 256, dtype=torch.float64).clamp(max=0.995), 1024)
    matrices, cap = matrix.float().repeat(12, 1, 1).to(device), torch.ones(12, dtype=torch.float64, device=device)
    with CallCounter() as counter:
        bounds = bound_matrix_norm(matrices, cap)
    assert (bounds <= cap).all()
    assert counter.call_count <= 40
    assert counter.read_count == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("shape", convolution_proof.SHAPES, ids=str)
def test_convolution_bound_decision_and_norm_against_the_supremum(shape, dtype, device):
    taps = draw_gaussian(*shape, dtype=dtype)
    exact_value, taps = convolution_proof.compute_suprema(taps), taps.to(device)
    convolution_proof.assert_tight(bound_convolution_norm(taps).cpu(), exact_value)
    for ratio in (1.0102, 1.03, math.inf):
        bounds = bound_convolution_norm(taps, cap := exact_value * ratio).cpu()
        assert ((exact_value <= bounds) & (bounds <= cap)).all()
    for ratio in (1.003, 0.9999, 0.0):
        convolution_proof.assert_tight(bound_convolution_norm(taps, exact_value * ratio).cpu(), exact_value)
    torch.testing.assert_close(estimate_convolution_norm(taps).cpu(), exact_value, atol=0, rtol=2e-4)


@pytest.mark.parametrize("chunk_entries", [2**21, 500])
@pytest.mark.parametrize("extent", [(2,), (3,), (6,), (2, 2), (3, 3), (1, 5), (2, 2, 3)], ids=str)
def test_control_matrices_dominate_a_peak_at_any_frequency(extent, chunk_entries, device, monkeypatch):
    """Taps of equal modulus, on all of an axis or at its ends alone, whose phases put a peak of 1 off the grid."""
    monkeypatch.setattr(gram, "CHUNK_ENTRIES", chunk_entries)
    kernel = torch.ones(60, dtype=torch.complex128)
    for k in extent:
        moduli = torch.ones(60, k, dtype=torch.float64)
        moduli[::2, 1:-1] = 0
        phases = torch.exp(2j * math.pi * torch.rand(60, 1, dtype=torch.float64) * torch.arange(k))
        kernel = torch.einsum("l...,lk->l...k", kernel, phases * moduli / moduli.sum(1, keepdim=True))
    grams = SymbolGrams(torch.einsum("rc,l...->lrc...", torch.eye(2, dtype=kernel.dtype), kernel).to(device))
    is_too_low = torch.arange(60, device=device) % 3 > 0
    targets = torch.full((60,), 1.015, dtype=torch.float64, device=device).masked_fill(is_too_low, 1 - 1e-9)
    assert grams.samples
    assert torch.equal(find_unproven_kernels(grams, targets), is_too_low.nonzero()[:, 0])


def test_each_convolution_of_a_batch_gets_its_own_decision(device, monkeypatch):
    monkeypatch.setattr(gram, "CHUNK_ENTRIES", 5000)
    taps = draw_gaussian(5, 2, 4, 6, 3, 3, dtype=torch.float32)
    exact_value = convolution_proof.compute_suprema(taps)[:4]
    cap = exact_value * torch.tensor([1.5, 0.9999, 1.0102, 0.5])
    taps[4, 1, 2, 3, 1, 1] = math.nan
    with torch.autocast(device):
        bounds = bound_convolution_norm(taps.to(device), torch.cat([cap, cap[:1]])).cpu()
    convolution_proof.assert_tight(bounds[1:4], exact_value[1:])
    assert (bounds[:4] <= cap).tolist() == [True, False, True, False]
    assert bounds[4].isnan()


@pytest.mark.parametrize(("channels", "size"), [(8, 3), (96, 3), (96, 2)])
def test_proof_of_clipped_convolutions_takes_few_calls_and_reads(channels, size, device):
    taps = draw_gaussian(1, 1, channels, channels, size, size, dtype=torch.float32)
    taps *= 0.975 / convolution_proof.compute_grid_norms(taps, [8 * (size - 1)] * 2).max()
    taps, cap = taps.repeat(3, 1, 1, 1, 1, 1).to(device), torch.ones(3, dtype=torch.float64, device=device)
    # The first call caches the control weights.
    bound_convolution_norm(taps, cap)
    with CallCounter() as counter:
        bounds = bound_convolution_norm(taps, cap)
    assert (bounds <= cap).all()
    assert counter.call_count <= 120
    assert counter.read_count <= 3


def test_audit_of_equal_layers_takes_the_reads_of_one(device):
    model, read_counts = nn.Sequential(*(nn.Linear(2100, 130) for _ in range(4))).to(device), []
    for module in (model[:1], model):
        with CallCounter() as counter:
            report = audit(module)
        read_counts.append(counter.read_count)
    assert read_counts[1] <= read_counts[0]
    assert [layer.norm for layer in report] == pytest.approx([compute_matrix_norm(layer.weight) for layer in model])


def test_threaded_digests_have_the_stored_format(device):
    model = nn.Sequential(*(nn.Linear(300, 256) for _ in range(5)))
    header = b"Dense() ((256, 300),) torch.float32"
    expected = [hashlib.sha256(header + layer.weight.detach().numpy().tobytes()).hexdigest() for layer in model]
    (bucket,) = create_buckets(select_layers(model.to(device)).layers)
    assert compute_digests(bucket, bucket.stack()) == expected


def test_a_wide_convolution(device):
    layer = nn.Conv1d(70, 60, 3).to(device)
    exact_value = compute_symbol_norm(layer, 1024)
    assert exact_value <= spectral_bound(layer) <= 1.02 * exact_value
    assert next(iter(audit(layer))).norm == pytest.approx(exact_value, rel=3e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float64])
def test_a_basis_is_orthonormal_and_spans_its_rows_in_order(dtype, device):
    rows = draw_gaussian(5, 8, 30, dtype=dtype)
    rows[1] *= torch.logspace(-15, 15, 8)[:, None]
    rows[2], rows[3, 4:], rows[4, :, 2:] = 0, rows[3, :4], 0
    basis = orthonormalize(rows.to(device)).cpu()
    assert (compute_exact_norms(basis) <= 1 + 1e-6).all()
    torch.testing.assert_close(basis[:4] @ basis[:4].mH, torch.eye(8, dtype=dtype).expand(4, 8, 8), atol=1e-5, rtol=0)
    residual = rows - (rows @ basis.mH).tril() @ basis
    assert (residual.norm(dim=2) <= 1e-5 * rows.norm(dim=2)).all()


@pytest.mark.parametrize("kind", ["dense", "convolution"])
def test_bucketed_layers_stay_near_their_caps_between_proofs(kind, device):
    layers = [nn.Linear(96, 96) if kind == "dense" else nn.Conv1d(48, 48, 3, padding=1) for _ in range(3)]
    shape, norm = (
        ((96,), lambda layer: compute_matrix_norm(layer.weight)) if kind == "dense" else ((48, 6), compute_symbol_norm)
    )
    monitor, callback = BatchEndRecorder(lambda _: max(map(norm, layers))), MomentSharpCallback(1.5)
    model = Regression(nn.Sequential(*layers), lr=2e-3)
    create_trainer(callback, monitor, accelerator=device, devices=1, max_epochs=10).fit(
        model, create_loader(shape, shape, batches=3)
    )
    assert 0.95 * 1.5 < max(monitor.values) <= 1.02 * 1.5
    assert all(norm(layer) <= callback.bounds[f"net.{index}"] <= 1.5 for index, layer in enumerate(layers))

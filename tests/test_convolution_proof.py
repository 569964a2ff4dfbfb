import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from lightning_spectral.functional.bounds import refinement, symbol_grams
from lightning_spectral.functional.bounds.convolution import bound_convolution_norm, estimate_convolution_norm
from lightning_spectral.functional.linalg import gram


def draw_gaussian(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def compute_grid_norms(taps, grid):
    """``(L, groups, *grid)``, by explicit Fourier sums and SVD."""
    values = taps.cdouble()
    for n, k in zip(grid, taps.shape[4:], strict=True):
        angles = -2 * math.pi / n * torch.outer(torch.arange(k), torch.arange(n)).double()
        values = values.movedim(4, -1) @ torch.exp(1j * angles)
    return torch.linalg.svdvals(values.movedim((2, 3), (-2, -1)))[..., 0]


def compute_suprema(taps):
    """SciPy's local search from the best local maxima of a grid."""
    extent = taps.shape[4:]
    grid = [max(1, 10 * (k - 1)) for k in extent]
    offsets = np.indices(extent).reshape(len(extent), -1)

    def compute_negated_norm(turns, kernel):
        phases = np.exp(-2j * np.pi * (turns / grid) @ offsets)
        left, values, right = np.linalg.svd(kernel @ phases, full_matrices=False)
        terms = np.einsum("r,rct,c->t", left[:, 0].conj(), kernel, right[0].conj(), optimize=True) * phases
        return -values[0], -2 * np.pi * (offsets @ terms.imag) / grid

    maxima = []
    for layer, values in zip(taps.cdouble().flatten(4).numpy(), compute_grid_norms(taps, grid), strict=True):
        peaks = values >= 0.96 * values.max()
        for axis in range(1, values.ndim):
            peaks &= (values >= values.roll(1, axis)) & (values >= values.roll(-1, axis))
        starts = peaks.nonzero()[values[peaks].argsort(descending=True)[:8]].numpy()
        maxima.append(
            max(
                -minimize(compute_negated_norm, start[1:], (layer[start[0]],), jac=True, tol=1e-7).fun
                for start in starts
            )
        )
    return torch.tensor(maxima, dtype=torch.float64)


def assert_tight(bounds, exact_value):
    assert bounds.dtype == torch.float64
    assert (bounds >= exact_value).all()
    assert (bounds <= 1.02 * exact_value).all()


SHAPES = [
    (3, 1, 4, 6, 3, 3),
    (2, 3, 5, 2, 2, 3),
    (2, 2, 3, 3, 1, 5),
    (1, 1, 40, 37, 3, 3),
    (2, 1, 35, 50, 4),
    (1, 1, 6, 3, 7, 7),
    (2, 1, 2, 3, 100),
    (1, 2, 3, 2, 3, 2, 3),
    (2, 60, 1, 1, 3, 3),
    (1, 2, 1, 1, 15, 15),
    (2, 2, 1, 4, 2, 2, 2),
    (2, 1, 5, 1, 300),
    (2, 3, 4, 5, 1, 1),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_bound_decision_and_norm_against_the_supremum(shape, dtype):
    taps = draw_gaussian(*shape, dtype=dtype)
    exact_value = compute_suprema(taps)
    assert_tight(bound_convolution_norm(taps), exact_value)
    for ratio in (1.0102, 2.0, math.inf):
        bounds = bound_convolution_norm(taps, exact_value * ratio)
        assert (bounds >= exact_value).all()
        assert (bounds <= exact_value * ratio).all()
    for ratio in (1.003, 0.9999, 0.3):
        assert_tight(bound_convolution_norm(taps, exact_value * ratio), exact_value)
    norms = estimate_convolution_norm(taps)
    assert (norms <= exact_value * (1 + 1e-9)).all()
    assert (norms >= exact_value * (1 - 2e-4)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("grid", [(1, 1), (2, 3), (4, 4), (9, 16), (31, 58), (3, 500), (115, 226)], ids=str)
def test_bound_on_a_grid(grid, channels, dtype):
    taps = draw_gaussian(2, 2, channels, 2, 3, 4, dtype=dtype)
    exact_value = compute_grid_norms(taps, grid).flatten(1).amax(1)
    assert_tight(bound_convolution_norm(taps, grid=grid), exact_value)
    assert_tight(bound_convolution_norm(taps, exact_value * 0.999, grid), exact_value)
    assert (bound_convolution_norm(taps, exact_value * 1.0102, grid) <= exact_value * 1.0102).all()


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("extent", [(2,), (6,), (3, 3), (2, 5), (2, 2, 3)], ids=str)
def test_sharpest_peaks_are_bounded_at_any_frequency(extent, channels):
    """Taps at the kernel's corners alone attain Bernstein's inequality; their phases move the peak off the grid."""
    layers = 60
    turns = torch.rand(layers, len(extent), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    kernel = torch.ones(layers, dtype=torch.complex128)
    for k, turn in zip(extent, turns.T, strict=True):
        ends = torch.zeros(layers, k, dtype=torch.complex128)
        ends[:, 0], ends[:, -1] = 0.5, 0.5 * torch.exp(2j * math.pi * turn)
        kernel = torch.einsum("l...,lk->l...k", kernel, ends)
    taps = torch.einsum("rc,l...->lrc...", torch.eye(channels, dtype=torch.complex128), kernel)[:, None]
    exact_value = torch.ones(layers, dtype=torch.float64)
    assert_tight(bound_convolution_norm(taps), exact_value)
    assert_tight(bound_convolution_norm(taps, exact_value * (1 - 1e-6)), exact_value)
    assert (bound_convolution_norm(taps, exact_value * 1.0102) <= 1.0102).all()
    assert (estimate_convolution_norm(taps) >= 1 - 2e-4).all()


@pytest.mark.parametrize("channels", [1, 2])
def test_a_cap_is_decided_on_a_grid_that_straddles_the_peak(channels):
    taps = torch.eye(channels, dtype=torch.float64)[None, None, :, :, None] * torch.tensor([1.0, 0, -1.0])
    for points in range(6, 80, 4):
        cap = 1.0102 * compute_grid_norms(taps, (points,)).max()[None]
        assert bound_convolution_norm(taps, cap, (points,)) <= cap


@pytest.mark.parametrize("channels", [1, 3, 40])
def test_zero_identity_and_constant_kernels(channels):
    taps = torch.zeros(3, 1, channels, channels, 3, 3)
    taps[1, 0, :, :, 1, 1], taps[2] = torch.eye(channels), 1
    exact_value = torch.tensor([0, 1, 9 * channels], dtype=torch.float64)
    assert_tight(bound_convolution_norm(taps), exact_value)
    assert_tight(bound_convolution_norm(taps, grid=(8, 8)), exact_value)
    assert_tight(bound_convolution_norm(taps, exact_value / 2), exact_value)
    torch.testing.assert_close(estimate_convolution_norm(taps), exact_value)


@pytest.mark.parametrize("channels", [1, 2])
def test_a_symbol_that_vanishes_on_the_grid(channels):
    taps = draw_gaussian(1, 1, channels, channels, 1) * torch.tensor([1.0, -1.0])
    assert 0 <= bound_convolution_norm(taps, grid=(1,)) < 1e-4


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.bfloat16, 1.0),
        (torch.float16, 2.0**13),
        (torch.float32, 2.0**-66),
        (torch.float32, 2.0**125),
        (torch.float64, 2.0**-1000),
        (torch.complex128, 2.0**1015),
    ],
)
def test_dtypes_and_scales(channels, dtype, scale):
    taps = draw_gaussian(1, 2, channels, channels, 3, 2, dtype=dtype)
    exact_value = compute_suprema(taps) * scale
    assert_tight(bound_convolution_norm(taps * scale), exact_value)
    assert_tight(bound_convolution_norm(taps * scale, exact_value * 1.011), exact_value)
    torch.testing.assert_close(estimate_convolution_norm(taps * scale), exact_value, atol=0, rtol=2e-4)


@pytest.mark.parametrize("shape", [(3, 2, 1, 1, 3), (3, 2, 3, 3, 3), (3, 2, 3, 3, 1)], ids=str)
def test_only_non_finite_layers_give_nan(shape):
    taps = draw_gaussian(*shape)
    exact_value = compute_suprema(taps[:1])
    taps[1, 0, 0, 0, 0], taps[2, 1, 0, 0, 0] = torch.nan, torch.inf
    for bounds in (bound_convolution_norm(taps), bound_convolution_norm(taps, (exact_value * 1.011).expand(3))):
        assert bounds[1:].isnan().all()
        assert_tight(bounds[:1], exact_value)
    assert estimate_convolution_norm(taps).isnan().tolist() == [False, True, True]


def test_empty_taps_and_a_bad_grid():
    assert bound_convolution_norm(torch.zeros(2, 1, 0, 3, 3)).tolist() == [0, 0]
    assert estimate_convolution_norm(torch.zeros(2, 1, 3, 0, 3)).tolist() == [0, 0]
    with pytest.raises(ValueError, match="each of the 2 spatial axes"):
        bound_convolution_norm(torch.ones(1, 1, 2, 2, 3, 3), grid=(8,))


def test_autocast_and_inference_mode_give_the_same_bits():
    taps = draw_gaussian(2, 1, 40, 40, 3, dtype=torch.float32).requires_grad_()
    baseline = bound_convolution_norm(taps)
    assert not baseline.requires_grad
    with torch.autocast("cpu"), torch.inference_mode():
        assert torch.equal(bound_convolution_norm(taps), baseline)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_interpolation_in_single_precision_stays_within_its_error(dtype):
    kernels = draw_gaussian(2, 40, 45, 3, 2, dtype=dtype) + 1
    turns = torch.rand(7, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    offsets = torch.cartesian_prod(torch.arange(3), torch.arange(2)).double()
    phases = torch.exp(-2j * math.pi * (offsets @ turns.T))
    symbols = torch.einsum("mrct,tf->mfrc", kernels.cdouble().flatten(3), phases)
    exact = (symbols @ symbols.mH).flatten(0, 1)
    ((_, _, grams),) = symbol_grams.SymbolGrams(kernels, torch.float32).evaluate(
        turns, torch.ones(2, 7, dtype=torch.bool)
    )
    assert (torch.linalg.matrix_norm(grams.materialize() - exact) <= grams.error).all()
    assert (grams.error <= 1e-4 * torch.linalg.matrix_norm(exact, 2).max()).all()


@pytest.mark.parametrize("grid", [(2,), (5,), (40,)], ids=str)
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_wide_symbols_on_a_grid(grid, scale):
    taps = draw_gaussian(2, 2, 36, 36, 3, dtype=torch.float32) * scale
    exact_value = compute_grid_norms(taps, grid).flatten(1).amax(1)
    assert_tight(bound_convolution_norm(taps, grid=grid), exact_value)
    assert_tight(bound_convolution_norm(taps, exact_value * (1 - 1e-9), grid), exact_value)
    for ratio in (1.0102, math.inf):
        assert (bound_convolution_norm(taps, exact_value * ratio, grid) <= exact_value * ratio).all()


def test_bound_is_tight_despite_low_estimates(monkeypatch):
    taps = draw_gaussian(2, 2, 3, 4, 3)
    for module in (refinement, symbol_grams):
        monkeypatch.setattr(module, "estimate_norms", lambda grams, *_: (grams.compute_traces() / grams.size).sqrt())
    assert_tight(bound_convolution_norm(taps), compute_suprema(taps))


@pytest.mark.parametrize("chunk", [50, 400])
def test_small_chunks_give_the_same_results(monkeypatch, chunk):
    taps = draw_gaussian(2, 2, 4, 5, 3, 3)
    bounds, norms = bound_convolution_norm(taps), estimate_convolution_norm(taps)
    monkeypatch.setattr(gram, "CHUNK_ENTRIES", chunk)
    torch.testing.assert_close(bound_convolution_norm(taps), bounds, atol=0, rtol=0.0075)
    torch.testing.assert_close(estimate_convolution_norm(taps), norms)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_cuda(shape):
    taps = draw_gaussian(*shape, dtype=torch.float32)
    exact_value = compute_suprema(taps)
    assert_tight(bound_convolution_norm(taps.cuda()).cpu(), exact_value)
    torch.testing.assert_close(estimate_convolution_norm(taps.cuda()).cpu(), exact_value, atol=0, rtol=2e-4)

import pytest
import torch

from lightning_spectral.functional.bounds import matrix as matrix_bounds
from lightning_spectral.functional.bounds.matrix import bound_matrix_norm, compute_singular_values
from lightning_spectral.functional.linalg import cholesky, gram, single_precision, top_eigenvalue


def draw_gaussian(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def create_with_spectrum(values, columns, dtype=torch.float64):
    left = torch.linalg.qr(draw_gaussian(len(values), len(values), dtype=dtype, seed=1)).Q
    right = torch.linalg.qr(draw_gaussian(columns, len(values), dtype=dtype, seed=2)).Q
    return (left * values) @ right.mH


def compute_exact_norms(matrices):
    return torch.linalg.matrix_norm(matrices.cdouble() if matrices.is_complex() else matrices.double(), 2)


def assert_tight(bounds, exact_value):
    assert bounds.dtype == torch.float64
    assert (bounds >= exact_value).all()
    assert (bounds <= 1.01 * exact_value).all()


def create_edge_case_matrices(size, columns, dtype):
    ramp = torch.linspace(0, 1, size, dtype=torch.float64)
    spectra = [ramp * 0, ramp * 0 + 1, ramp == 1, ramp, 1 + 1e-3 * ramp, ramp.clamp(max=0.7) + 0.02 * (ramp == 1)]
    synthetic = [create_with_spectrum(values, columns, dtype) for values in spectra]
    constant = [torch.eye(size, columns, dtype=dtype), torch.ones(size, columns, dtype=dtype)]
    return torch.stack([*synthetic, *constant, draw_gaussian(size, columns, dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("size", "columns"), [(1, 1), (1, 7), (5, 5), (33, 50), (150, 161)])
def test_bounds_are_valid_and_tight_on_edge_case_spectra(size, columns, dtype):
    matrices = create_edge_case_matrices(size, columns, dtype)
    exact_value = compute_exact_norms(matrices)
    assert_tight(bound_matrix_norm(matrices), exact_value)
    assert_tight(bound_matrix_norm(matrices.mH), exact_value)
    assert_tight(torch.cat([bound_matrix_norm(matrix[None]) for matrix in matrices]), exact_value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex64])
def test_narrow_dtypes(dtype):
    matrices = draw_gaussian(3, 170, 100, dtype=dtype)
    assert_tight(bound_matrix_norm(matrices), compute_exact_norms(matrices))


@pytest.mark.parametrize("size", [6, 150, 200])
@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (torch.float32, 2.0**-22),
        (torch.float32, 2.0**7),
        (torch.float32, 2.0**-140),
        (torch.float32, 2.0**-66),
        (torch.float32, 2.0**66),
        (torch.float32, 2.0**125),
        (torch.float64, 2.0**-1000),
        (torch.float64, 2.0**1015),
        (torch.complex128, 2.0**1015),
    ],
)
def test_extreme_scales(size, dtype, scale):
    matrices = draw_gaussian(2, size, size, dtype=dtype) * scale
    exact_value = compute_exact_norms(matrices.cdouble() / scale) * scale
    assert_tight(bound_matrix_norm(matrices), exact_value)
    assert_tight(bound_matrix_norm(matrices, exact_value * 1.001), exact_value)
    torch.testing.assert_close(compute_singular_values(matrices)[:, 0], exact_value, atol=0, rtol=1e-12)


def test_a_subnormal_bound_rounds_up():
    smallest = 2.0**-1074
    assert bound_matrix_norm(torch.full((1, 1, 2), smallest, dtype=torch.float64)).item() == 2 * smallest


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_sides(shape):
    assert bound_matrix_norm(torch.zeros(shape)).tolist() == [0.0] * shape[0]
    assert compute_singular_values(torch.zeros(shape)).shape == (shape[0], min(shape[1:]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("size", [1, 9, 150])
def test_a_cap_is_decided(size, dtype):
    matrices = create_edge_case_matrices(size, size + 3, dtype)
    exact_value = compute_exact_norms(matrices)
    for ratio in (1 + 1.1e-6, 1.5, 1e300):
        bounds = bound_matrix_norm(matrices, exact_value * ratio)
        assert (bounds >= exact_value).all()
        assert (bounds <= exact_value * ratio).all()
    for ratio in (1 - 1e-12, 0.995, 0.0):
        assert_tight(bound_matrix_norm(matrices, exact_value * ratio), exact_value)


@pytest.mark.parametrize("size", [20, 200])
def test_a_bound_passes_as_its_own_cap(size):
    matrices = draw_gaussian(3, size, size, dtype=torch.float32)
    bounds = bound_matrix_norm(matrices)
    assert (bound_matrix_norm(matrices, bounds) <= bounds).all()


def test_separated_top_value_gets_a_tighter_bound():
    matrix = create_with_spectrum(torch.linspace(0.01, 1, 200, dtype=torch.float64).reciprocal(), 200)
    assert 100 <= bound_matrix_norm(matrix[None]) <= 100.01


@pytest.mark.parametrize("size", [150, 200])
@pytest.mark.parametrize("fraction", [0.97, 0.5, 1e-3])
def test_bound_is_tight_despite_a_low_estimate(monkeypatch, fraction, size):
    matrices = draw_gaussian(2, size, size, dtype=torch.float32)
    exact_value = compute_exact_norms(matrices)
    monkeypatch.setattr(
        top_eigenvalue, "estimate_top_eigenvalues", lambda grams: (fraction * exact_value**2, torch.zeros(2))
    )
    assert_tight(bound_matrix_norm(matrices), exact_value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("size", [4, 150, 200])
def test_only_non_finite_matrices_give_nan(size, dtype):
    matrices = draw_gaussian(4, size, size, dtype=dtype)
    exact_value = compute_exact_norms(matrices[:1])
    matrices[1, 0, 1], matrices[2, -1, 0], matrices[3, 2, 2] = torch.nan, torch.inf, -torch.inf
    for cap in (None, (exact_value * 1.001).expand(4), (exact_value / 2).expand(4)):
        bounds = bound_matrix_norm(matrices, cap)
        assert bounds[1:].isnan().all()
        assert_tight(bounds[:1], exact_value)
    assert bound_matrix_norm(matrices[2:3]).isnan().all()
    assert compute_singular_values(matrices).isnan().all(1).tolist() == [False, True, True, True]


def test_bound_holds_under_autocast_and_reduced_matmul_precision():
    matrices = create_edge_case_matrices(150, 150, torch.float64).float().requires_grad_()
    exact_value = compute_exact_norms(matrices.detach())
    state, precision = torch.get_rng_state(), torch.get_float32_matmul_precision()
    baseline = bound_matrix_norm(matrices)
    assert not baseline.requires_grad
    with torch.autocast("cpu"), torch.inference_mode():
        assert torch.equal(bound_matrix_norm(matrices), baseline)
    try:
        torch.set_float32_matmul_precision("medium")
        assert_tight(bound_matrix_norm(matrices), exact_value)
    finally:
        torch.set_float32_matmul_precision(precision)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_chunked_computation_matches_svd(monkeypatch, dtype):
    monkeypatch.setattr(gram, "CHUNK_ENTRIES", 5000)
    matrices = draw_gaussian(3, 301, 173, dtype=dtype)
    exact_value = torch.linalg.svdvals(matrices.cdouble())
    torch.testing.assert_close(compute_singular_values(matrices), exact_value, atol=0, rtol=1e-11)
    cap = exact_value[:, 0] * torch.tensor([0.5, 1.00001, 0.999])
    bounds = bound_matrix_norm(matrices, cap)
    assert_tight(bounds, exact_value[:, 0])
    assert (bounds <= cap).tolist() == [False, True, False]


needs_single_precision = pytest.mark.skipif(
    not single_precision.has_ieee_products(torch.device("cpu")), reason="proofs run in float64 here"
)


@needs_single_precision
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("length", [100, 512, 1000, 8192, 20000])
def test_pairwise_matmul_error_bound_holds_for_terms_below_roundoff(count, length):
    left = torch.full((count, 16, length), 0.99 * 2.0**-24)
    left[:, :, 0] = 1
    exact = left.double().sum(2, keepdim=True)
    fraction = single_precision.bound_relative_error(single_precision.count_roundings(length, 128), is_complex=False)
    assert (
        (single_precision.matmul_pairwise(left, torch.ones(count, length, 16)) - exact).abs() <= fraction * exact
    ).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(("size", "columns"), [(192, 192), (270, 400)])
def test_single_precision_on_edge_case_spectra(size, columns, dtype):
    matrices = (0.7 * create_edge_case_matrices(size, columns, torch.promote_types(dtype, torch.float64))[1:]).to(dtype)
    exact_value = compute_exact_norms(matrices)
    assert_tight(bound_matrix_norm(matrices), exact_value)
    assert_tight(torch.cat([bound_matrix_norm(matrix.mH[None]) for matrix in matrices]), exact_value)
    for ratio in (1 + 1.1e-6, 1.02, 1e300):
        bounds = bound_matrix_norm(matrices, exact_value * ratio)
        assert ((bounds >= exact_value) & (bounds <= exact_value * ratio)).all()
    assert_tight(bound_matrix_norm(matrices, exact_value * (1 - 1e-12)), exact_value)


@needs_single_precision
def test_ordinary_weights_need_no_double_precision(monkeypatch):
    monkeypatch.delattr(matrix_bounds, "_bound_in_double_precision")
    matrices = draw_gaussian(2, 300, 1100, dtype=torch.float32)
    exact_value = compute_exact_norms(matrices)
    assert_tight(bound_matrix_norm(matrices), exact_value)
    assert (bound_matrix_norm(matrices, exact_value / 0.98) <= exact_value / 0.98).all()
    assert_tight(bound_matrix_norm(matrices, exact_value * 0.98), exact_value)


@needs_single_precision
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("part", ["products", "factorisation"])
def test_threshold_below_the_top_eigenvalue_never_passes(monkeypatch, part, dtype):
    """With no allowance, some of these factorisations succeed."""
    monkeypatch.setattr(cholesky, "get_allowance", lambda size, is_complex: 0.0)
    matrices = draw_gaussian(40, 48, 300, dtype=dtype) + torch.linspace(0, 3, 40)[:, None, None]
    monkeypatch.setattr(gram, "get_panel_height", lambda size, count, device: 16)
    grams = gram.Grams.from_single_precision(matrices, 128)
    top = compute_exact_norms(matrices).square()
    if part == "factorisation":
        grams.error.zero_()
        top = torch.linalg.eigvalsh(gram.upcast(grams.materialize()), UPLO="U")[:, -1]
    assert not grams.is_below(top * (1 - 1e-10)).any()
    assert grams.is_below(top * (1 + 1e-6) + 2 * grams.error).all()


@pytest.mark.parametrize("setting", ["autocast", "medium", "per backend"])
def test_entries_that_bfloat16_rounds_down(setting):
    matrices = torch.full((1, 256, 256), 1 + 0.99 * 2.0**-8)
    exact_value, precision = compute_exact_norms(matrices), torch.get_float32_matmul_precision()
    try:
        if setting == "medium":
            torch.set_float32_matmul_precision("medium")
        elif setting == "per backend":
            torch.backends.mkldnn.matmul.fp32_precision = "bf16"
        with torch.autocast("cpu", enabled=setting == "autocast"):
            assert_tight(bound_matrix_norm(matrices), exact_value)
            assert_tight(bound_matrix_norm(matrices, exact_value * 0.999), exact_value)
    finally:
        torch.set_float32_matmul_precision(precision)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda():
    matrices = draw_gaussian(2, 1100, 1200, dtype=torch.float32)
    assert_tight(bound_matrix_norm(matrices.cuda()).cpu(), compute_exact_norms(matrices))

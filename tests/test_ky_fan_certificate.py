import random

import pytest
import torch
from torch.testing import assert_close

from lightning_spectral.functional import ky_fan_certificate
from lightning_spectral.functional.kronecker import ky_fan
from lightning_spectral.functional.kronecker.factors import balance_factors, bound_rounding_error
from lightning_spectral.functional.kronecker.ky_fan import METHODS, can_decompose_factors, compute_ky_fan_step_values
from lightning_spectral.functional.kronecker.ky_fan_factors import bound_by_cauchy_schwarz
from lightning_spectral.functional.kronecker.ky_fan_moments import bound_ky_fan_by_moments
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from tests.kronecker_cases import EDGE_CASES, compute_exact_ky_fan, create_edge_case_factors, draw_factors

KS = (1, 2, 5, 13, 1000)


@pytest.fixture(params=["high moments", "as for a large layer"])
def trace_budget(request, monkeypatch):
    if request.param == "as for a large layer":
        monkeypatch.setattr(ky_fan, "_MAX_TRACE_COST", 10_000)


def compute_step_values(A, B, ks, method="tightest", seed=0):
    is_proven = can_decompose_factors(A, B)
    tracker = None if is_proven else SubspaceTracker({}, lambda: torch.Generator().manual_seed(seed))
    return compute_ky_fan_step_values(A, B, ks, method, tracker), is_proven


def test_bounds_hold_and_are_ordered_on_random_shapes(trace_budget):
    rng = random.Random(0)
    for _ in range(100):
        p, q, r, s = (rng.randint(1, 7) for _ in range(4))
        dtype = rng.choice([torch.float32, torch.float64, torch.complex128])
        A, B = draw_factors(rng.randint(1, 5), (p, q), (r, s), dtype, layers=(3,))
        A, B = A * torch.randn_like(A).abs() ** rng.randint(0, 4), B + rng.choice([0, 1])
        tightest, (step_bounds, is_proven) = ky_fan_certificate(A, B, KS), compute_step_values(A, B, KS)
        assert is_proven
        assert (compute_exact_ky_fan(A, B, KS) <= tightest).all()
        assert (tightest <= step_bounds * (1 + 1e-6)).all()
        assert (compute_exact_ky_fan(A, B, KS) <= step_bounds).all()
        assert (step_bounds <= ky_fan_certificate(A, B, KS, "majorization") * (1 + 1e-9)).all()


def test_majorization_is_the_sorted_sum_of_paired_singular_values():
    A, B = draw_factors(3, (5, 4), (3, 6))
    paired = sum(torch.kron(torch.linalg.svdvals(a), torch.linalg.svdvals(b)) for a, b in zip(A, B, strict=True))
    expected = paired.sort(descending=True).values.cumsum(0)[[0, 1, 4, -1, -1]]
    assert_close(ky_fan_certificate(A, B, KS, "majorization"), expected, rtol=1e-10, atol=0)
    assert_close(compute_step_values(A, B, KS, "majorization")[0], expected, rtol=1e-10, atol=0)


def test_step_values_reach_the_row_column_bound_of_the_explicit_blocks():
    A, B = (factor / factor.norm(dim=(1, 2), keepdim=True) for factor in draw_factors(4, (7, 6), (5, 8)))
    eye, ks = torch.eye, (1, 3, 9, 20)
    orders = [
        ([torch.kron(a, eye(5)) for a in A], [torch.kron(eye(6), b) for b in B]),
        ([torch.kron(eye(7), b) for b in B], [torch.kron(a, eye(8)) for a in A]),
    ]
    expected = ky_fan_certificate(A, B, ks, "majorization")
    for row, column in orders:
        products = torch.linalg.svdvals(torch.cat(row, 1))[:20] * torch.linalg.svdvals(torch.cat(column))[:20]
        expected = expected.minimum(products.cumsum(0)[[k - 1 for k in ks]])
    assert expected[0] < ky_fan_certificate(A, B, (1,), "majorization")
    assert_close(compute_step_values(A, B, ks)[0], expected)


def test_one_summand_is_exact():
    A, B = draw_factors(1, (5, 4), (3, 6))
    assert_close(ky_fan_certificate(A, B, KS), compute_exact_ky_fan(A, B, KS), rtol=1e-10, atol=0)


@pytest.mark.parametrize("kind", ["gaussian", "orthogonal"])
def test_a_1024_wide_layer_is_within_ten_percent_of_the_exact_value(kind):
    A, B = draw_factors(4, (32, 32), (32, 32))
    if kind == "orthogonal":
        A, B = torch.linalg.qr(A).Q, torch.linalg.qr(B).Q
    looseness = ky_fan_certificate(A, B, (1, 8, 32)) / compute_exact_ky_fan(A, B, (1, 8, 32))
    assert ((looseness >= 1) & (looseness <= 1.1)).all()


def test_without_high_moments_the_norm_stays_close(monkeypatch):
    monkeypatch.setattr(ky_fan, "_MAX_TRACE_COST", 0)
    A, B = draw_factors(4, (24, 24), (24, 24))
    assert 1 <= ky_fan_certificate(A, B, (1,)) / compute_exact_ky_fan(A, B, (1,)) <= 1.25


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_cauchy_schwarz_bound_is_attained_by_conjugate_factors(dtype):
    A = torch.randn(20, 3, 5, 4, dtype=dtype)
    A, B, _ = balance_factors(A, A.conj())
    looseness = (bound_by_cauchy_schwarz(A, B) + bound_rounding_error(A, B)) / compute_exact_ky_fan(A, B, (1,))[:, 0]
    assert ((looseness >= 1) & (looseness < 1.01)).all()


@pytest.mark.parametrize("order", range(1, 9))
def test_moment_bound_holds_for_any_spectrum_and_wrong_moments(order):
    values = torch.rand(400, 30, dtype=torch.float64) ** torch.logspace(-2, 2, 400)[:, None]
    values[::2] = (values[::2] * 3).round() / 3 + 1e-3
    moments = (values[..., None] ** torch.arange(2, 2 * order + 1, 2)).sum(1)
    errors = 1e-7 * moments
    bounds = bound_ky_fan_by_moments(
        moments + errors * torch.randn_like(errors).sign(), 1.01 * errors, 30, torch.arange(1.0, 31).double()
    )
    assert (bounds >= values.sort(descending=True).values.cumsum(1)).all()


def test_moment_bound_is_sharp_when_the_moments_fix_the_spectrum():
    values = torch.tensor([3.0] * 4 + [2.0] * 10 + [1.0] * 50, dtype=torch.float64)
    moments = (values[:, None] ** torch.arange(2, 9, 2)).sum(0)
    bound = bound_ky_fan_by_moments(moments, 1e-15 * moments, 64, torch.tensor([4.0], dtype=torch.float64))
    assert 12 <= bound <= 12 * (1 + 1e-6)


@pytest.mark.parametrize("name", EDGE_CASES)
def test_edge_case_factors_give_sound_values_and_finite_gradients(name, trace_budget):
    A, B = (factor.requires_grad_() for factor in create_edge_case_factors()[name])
    exact_value = compute_exact_ky_fan(A, B, KS)
    for method in METHODS:
        for bounds in (ky_fan_certificate(A, B, KS, method), compute_step_values(A, B, KS, method)[0]):
            assert (bounds >= exact_value).all()
            assert name == "nearly cancelling" or (bounds <= 3 * exact_value).all()
            assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(bounds.square().sum(), (A, B)))


@pytest.mark.parametrize(("scale_a", "scale_b"), [(1e-20, 1e-20), (1e20, 1e20), (1e-20, 1e20), (1e-30, 1)])
def test_scale_only_scales_the_result(scale_a, scale_b, trace_budget):
    A, B = draw_factors(3, (5, 4), (3, 6), torch.float32)
    expected = ky_fan_certificate(A, B, KS) * scale_a * scale_b
    assert_close(ky_fan_certificate(A * scale_a, B * scale_b, KS), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_autocast_changes_nothing(dtype, trace_budget):
    A, B = draw_factors(3, (5, 4), (3, 6), dtype)
    with torch.autocast("cpu"):
        autocast_bounds = ky_fan_certificate(A, B, KS)
    assert autocast_bounds.dtype == torch.float64
    assert torch.equal(autocast_bounds, ky_fan_certificate(A, B, KS))
    assert (autocast_bounds >= compute_exact_ky_fan(A, B, KS)).all()


def test_gradients_match_finite_differences(trace_budget):
    factors = [factor.requires_grad_() for factor in draw_factors(3, (5, 4), (3, 6))]
    for bound in (ky_fan_certificate, lambda *arguments: compute_step_values(*arguments)[0]):
        assert torch.autograd.gradcheck(bound, [*factors, KS], eps=1e-5, atol=1e-3, fast_mode=True)


def test_layers_and_ks_are_independent(trace_budget):
    A, B = draw_factors(3, (5, 4), (3, 6), layers=(3,))
    A[0, 1, 2, 3], B[1, 0, 0, 0] = torch.nan, torch.inf
    for bounds in (ky_fan_certificate(A, B, KS), compute_step_values(A, B, KS)[0]):
        assert bounds[:2].isnan().all()
    assert_close(ky_fan_certificate(A, B, KS)[2, [3, 1]], ky_fan_certificate(A[2], B[2], (13, 2)))
    assert_close(ky_fan_certificate(A[2], B[2], (15,)), ky_fan_certificate(A[2], B[2], (10**12,)))


@pytest.mark.parametrize("method", METHODS)
def test_large_factors_get_a_close_estimate_from_the_given_generator(method):
    A, B = (factor.requires_grad_() for factor in draw_factors(2, (257, 260), (4, 3)))
    state = torch.get_rng_state()
    values, is_proven = compute_step_values(A, B, (1, 8), method)
    assert not is_proven
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(values, compute_step_values(A, B, (1, 8), method)[0])
    assert not torch.equal(values, compute_step_values(A, B, (1, 8), method, seed=1)[0])
    exact, is_proven = compute_step_values(A[:, :256], B, (1, 8), method)
    assert is_proven
    assert_close(values, exact, rtol=0.03, atol=0)
    assert all(gradient.isfinite().all() and gradient.any() for gradient in torch.autograd.grad(values.sum(), (A, B)))


@pytest.mark.parametrize("ks", [(), (0,), (1, -2), (1.5,), 8, "18"])
def test_invalid_ks_raise(ks):
    with pytest.raises(ValueError, match="`ks` must be a sequence of positive integers"):
        ky_fan_certificate(*draw_factors(2, (2, 2), (2, 2)), ks)


def test_an_unknown_method_lists_the_known_ones():
    with pytest.raises(ValueError, match="'tightest', 'majorization'"):
        ky_fan_certificate(*draw_factors(2, (2, 2), (2, 2)), (1,), "exact")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_cpu(trace_budget):
    A, B = draw_factors(3, (5, 4), (3, 6), torch.float32)
    with torch.autocast("cuda"):
        assert_close(ky_fan_certificate(A.cuda(), B.cuda(), KS).cpu(), ky_fan_certificate(A, B, KS))
    A, B = draw_factors(2, (257, 260), (4, 3))
    assert_close(compute_step_values(A.cuda(), B.cuda(), KS)[0].cpu(), compute_step_values(A, B, KS)[0])

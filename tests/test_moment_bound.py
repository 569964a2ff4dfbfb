import doctest
import itertools
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.optimize import root

from lightning_spectral.functional import moment_bound
from lightning_spectral.functional.linalg import moments
from lightning_spectral.functional.linalg.moments import compute_power_sums


def draw_uniform(*shape, seed=0):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def sum_powers(spectra, order=3):
    return torch.stack([spectra.pow(k).sum(-1) for k in range(1, order + 1)], -1)


def compute_bound_by_enumeration(sums, dim, starts=20):
    """The largest value over all multiplicities of ``len(sums)`` distinct positive values; the rest are zeros."""
    powers = np.arange(1, len(sums) + 1)[:, None]
    guesses = np.random.default_rng(0).uniform(0, sums[-1] ** (1 / len(sums)), (starts, len(sums)))
    best = 0.0
    for counts in itertools.combinations_with_replacement(range(1, dim + 1), len(sums)):
        if sum(counts) > dim:
            continue

        def compute_residual_and_jacobian(values, counts=np.array(counts)):  # noqa: B008
            return values**powers @ counts - sums, powers * values ** (powers - 1) * counts

        for guess in guesses:
            values = root(compute_residual_and_jacobian, guess, jac=True, tol=1e-14).x
            if values.min() >= 0 and np.abs(compute_residual_and_jacobian(values)[0]).max() < 1e-11:
                best = max(best, values.max())
    return best


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("dim", [3, 4, 6, 9])
def test_matches_the_enumeration_of_multiplicities(dim, order):
    sums = sum_powers(draw_uniform(6, dim) ** torch.tensor([0.3, 1, 1, 2, 3, 5])[:, None], order)
    expected = torch.tensor([compute_bound_by_enumeration(row, dim) for row in sums.numpy()])
    torch.testing.assert_close(moment_bound(sums, dim), expected, atol=0, rtol=1e-8)


@pytest.mark.parametrize("dim", [3, 10, 1000, 100_000])
def test_extremal_spectra_are_attained(dim):
    for block in {1, dim // 3, dim - 2}:
        spectrum = torch.tensor([2.5] + [1.0] * block + [0.4], dtype=torch.float64)
        assert 2.5 <= moment_bound(sum_powers(spectrum), dim) <= 2.5 * (1 + 1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [1, 2, 3, 4, 7, 50, 600])
def test_bound_is_finite_and_never_below_the_exact_value(dim, dtype):
    exponents = torch.tensor([0, 1e-9, 1e-7, 1e-5, 1e-3, 0.1, 1, 5, 50], dtype=torch.float64)[:, None, None]
    spectra = draw_uniform(9, 60, dim) ** exponents
    spectra = torch.cat([spectra, spectra * (draw_uniform(9, 60, dim, seed=1) > 0.5), spectra.clamp(max=0.5) * 0.7])
    exact_value = spectra.amax(-1)
    sums = sum_powers(spectra).to(dtype).requires_grad_()
    bounds = [moment_bound(sums[..., :order], dim) for order in (1, 2, 3)]
    for bound in bounds:
        assert bound.dtype == dtype
        assert ((bound >= exact_value) | (sums[..., 0] == 0)).all()
        assert bound.isfinite().all()
        assert torch.autograd.grad(bound.sum(), sums)[0].isfinite().all()
    assert (bounds[0] >= bounds[1]).all()
    assert (bounds[1] >= bounds[2]).all()


def test_exact_sums_that_round_to_a_flat_spectrum():
    """One value is 1e-9 above the others, which float64 power sums cannot resolve."""
    for dim, top in itertools.product((2, 5, 64, 4096), (1 + 1e-9, 1 + 3e-8, 1 + 1e-6)):
        exact = [float(Fraction(top) ** k + dim - 1) for k in (1, 2, 3)]
        for order, zeros in itertools.product((2, 3), (0, 3)):
            assert top <= moment_bound(torch.tensor(exact[:order], dtype=torch.float64), dim + zeros * (order - 2))


@pytest.mark.parametrize("order", [2, 3])
def test_flat_and_zero_spectra(order):
    for weight, exact_value in ((torch.eye(8), 1.0), (torch.zeros(8, 8), 0.0), (torch.ones(8, 8), 64.0)):
        weight = weight.double().requires_grad_()
        bound = moment_bound(compute_power_sums(weight, order), 8)
        assert exact_value <= bound <= exact_value * (1 + 1e-6)
        # The bound is homogeneous of degree 2, and no steeper than a squared norm.
        (gradient,) = torch.autograd.grad(bound, weight)
        assert (gradient * weight).sum().item() == pytest.approx(2 * exact_value, rel=1e-5)
        assert gradient.norm() <= 2.001 * exact_value**0.5


@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 10.0**e) for e in (-30, -15, 15, 30)] + [(torch.float64, 1e-200)]
)
def test_power_sums_that_underflow_or_overflow_only_loosen_it(dtype, scale):
    spectra = draw_uniform(20, 9) * scale
    sums = sum_powers(spectra).to(dtype).requires_grad_()
    bound = moment_bound(sums, 9)
    assert (bound >= spectra.amax(-1)).all()
    assert (bound <= spectra.sum(-1) * 1.00001).all()
    assert torch.autograd.grad(bound.sum(), sums)[0].isfinite().all()


@pytest.mark.parametrize("scale", [1e-100, 1e-40, 1e40, 1e100])
def test_bound_is_homogeneous(scale):
    spectra = draw_uniform(20, 9)
    torch.testing.assert_close(
        moment_bound(sum_powers(spectra * scale), 9) / scale, moment_bound(sum_powers(spectra), 9)
    )


@pytest.mark.parametrize("order", [1, 2, 3])
def test_gradients_match_finite_differences(order):
    sums = sum_powers(draw_uniform(8, 12) ** 2, order).requires_grad_()
    assert torch.autograd.gradcheck(lambda sums: moment_bound(sums, torch.tensor([[12], [40]])), sums)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("exponent", [0, 1, 30])
def test_noisy_sums_stay_between_the_mean_and_the_trace(order, exponent):
    sums = (
        sum_powers(draw_uniform(500, 10) ** exponent, order) * (0.5 + draw_uniform(500, order, seed=1))
    ).requires_grad_()
    bound = moment_bound(sums, 10)
    assert (bound >= sums[:, 0] / 10).all()
    assert (bound <= sums[:, 0] * (1 + 1e-12)).all()
    # Shrinking the spectrum shrinks the bound in proportion, so a penalty gradient always has the right sign.
    (gradient,) = torch.autograd.grad(bound.sum(), sums)
    torch.testing.assert_close((gradient * sums * torch.arange(1, order + 1)).sum(1), bound)


def test_a_tensor_of_sizes_broadcasts():
    sums = sum_powers(draw_uniform(4, 5))
    batched = moment_bound(sums, torch.tensor([[5], [6], [50]]))
    assert torch.equal(batched, torch.stack([moment_bound(sums, dim) for dim in (5, 6, 50)]))


def test_function_transforms_agree_with_plain_calls():
    sums = torch.rand(5, 7, 1, dtype=torch.float64).pow(torch.arange(1, 4)).sum(1).requires_grad_()
    bounds = moment_bound(sums, 7)
    torch.testing.assert_close(torch.vmap(lambda column: moment_bound(column, 7), 1)(sums.T), bounds)
    gradients = torch.vmap(torch.func.grad(lambda row: moment_bound(row, 7)))(sums)
    torch.testing.assert_close(gradients, torch.autograd.grad(bounds.sum(), sums)[0])


def test_nan_stays_nan():
    assert moment_bound(torch.ones(3, 3).fill_diagonal_(torch.nan), 4).isnan().all()


@pytest.mark.parametrize(
    ("sums", "dim", "error", "message"),
    [
        (torch.ones(4), 3, ValueError, "1, 2 or 3 power sums"),
        (torch.tensor(1.0), 3, ValueError, "1, 2 or 3 power sums"),
        (torch.ones(2), 0, ValueError, "positive integer"),
        (torch.ones(2), 2.5, ValueError, "positive integer"),
        (torch.ones(2, dtype=torch.long), 3, TypeError, "floating-point"),
        ([1.0, 1.0], 3, TypeError, "got list"),
    ],
)
def test_bad_input(sums, dim, error, message):
    with pytest.raises(error, match=message):
        moment_bound(sums, dim)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("shape", [(2, 3, 4, 7), (7, 4)])
def test_power_sums_match_svd_under_autocast(shape, dtype):
    matrices = torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    double = matrices.to(torch.promote_types(dtype, torch.float64)).requires_grad_()
    for order in (1, 2, 3):
        with torch.autocast("cpu"):
            torch.testing.assert_close(
                compute_power_sums(matrices, order), sum_powers(torch.linalg.svdvals(double) ** 2, order)
            )
    assert torch.autograd.gradcheck(lambda double: compute_power_sums(double, 3), double, fast_mode=True)
    with pytest.raises(ValueError, match="order"):
        compute_power_sums(matrices, 4)


def test_export_caches_no_fake_constant():
    class MomentBound(torch.nn.Module):
        def forward(self, sums):
            # No other test uses this number of eigenvalues, so its constants are not cached yet.
            return moment_bound(sums, 7919)

    sums = sum_powers(torch.tensor([3.0, 1.0, 1.0], dtype=torch.float64))
    with torch.no_grad():
        exported = torch.export.export(MomentBound(), (sums,)).module()
        bound = MomentBound()(sums)
        assert type(bound) is torch.Tensor
        assert bound.item() == exported(sums).item() == pytest.approx(3)


def test_the_docstring_example():
    assert doctest.testmod(moments) == (0, 3)

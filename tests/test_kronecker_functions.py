import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_spectral.functional.kronecker import product as kronecker_product
from lightning_spectral.functional.kronecker import traces as kronecker_traces
from lightning_spectral.functional.kronecker.sums import (
    apply_kronecker,
    compute_kronecker_moments,
    estimate_kronecker_singular_values,
    fit_kronecker_sum,
    materialize_kronecker,
)
from lightning_spectral.functional.linalg import lanczos
from tests.kronecker_cases import EDGE_CASES, create_edge_case_factors, draw_factors, materialize_with_kron

SHAPES = [((5, 4), (3, 6)), ((3, 6), (5, 4)), ((1, 7), (4, 1)), ((6, 2), (5, 3)), ((1, 1), (1, 1))]
DTYPES = [torch.float64, torch.complex128]


@pytest.fixture(params=["AVX2", "AVX512"])
def cpu_capability(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)


@pytest.fixture
def small_blocks(cpu_capability, monkeypatch):
    monkeypatch.setattr(kronecker_product, "_BLOCK_BYTES", 250)


@pytest.mark.parametrize("layers", [(), (2,), (2, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("a", "b"), SHAPES)
def test_matrix_product_and_moments_match_torch_kron(a, b, dtype, layers):
    A, B = draw_factors(3, a, b, dtype, layers)
    matrix = materialize_with_kron(A, B)
    x = torch.randn(*layers, 7, matrix.shape[-1], dtype=dtype)
    assert_close(materialize_kronecker(A, B), matrix)
    assert_close(apply_kronecker(A, B, x), x @ matrix.mT)
    powers = torch.linalg.svdvals(matrix)[..., None] ** torch.arange(2, 13, 2)
    for order in (1, 2, 3, 6):
        assert_close(compute_kronecker_moments(A, B, order), powers.sum(-2)[..., :order], rtol=1e-10, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("a", "b"), [((2, 3), (2, 2)), ((2, 2), (2, 3))])
def test_blocked_product_has_every_derivative(small_blocks, a, b, dtype):
    A, B = draw_factors(2, a, b, dtype)
    inputs = [t.requires_grad_() for t in (A, B, torch.randn(23, 6, dtype=dtype))]
    assert_close(apply_kronecker(*inputs), inputs[2] @ materialize_with_kron(A, B).T)
    assert torch.autograd.gradcheck(
        apply_kronecker, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(apply_kronecker, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("trained", range(3))
def test_large_batches_give_the_dense_gradient_for_any_one_input(trained, dtype, cpu_capability):
    inputs = [*draw_factors(4, (16, 16), (16, 16), dtype), torch.randn(256, 2100, dtype=dtype).T]
    inputs[trained].requires_grad_()
    actual, dense = apply_kronecker(*inputs), inputs[2].double() @ materialize_with_kron(*inputs[:2]).T
    assert "Block" in actual.grad_fn.name()
    (gradient,), (expected,) = (torch.autograd.grad(y.square().sum(), inputs[trained]) for y in (actual, dense))
    assert (gradient - expected).norm() < 20 * torch.finfo(dtype).eps * expected.norm()


def test_blocked_product_works_under_vmap(small_blocks):
    A, B = draw_factors(2, (2, 3), (2, 2), torch.float32, layers=(3,))
    x, matrix = torch.randn(40, 6), materialize_with_kron(A, B).float()
    assert_close(torch.vmap(apply_kronecker, (0, 0, None))(A, B, x), x @ matrix.mT)
    jacobian = torch.autograd.functional.jacobian(lambda x: apply_kronecker(A[0], B[0], x).sum(0), x, vectorize=True)
    assert_close(jacobian[:, -1], matrix[0])


def test_blocked_product_in_float32_has_second_and_per_sample_derivatives(small_blocks):
    A, B = draw_factors(2, (2, 3), (2, 2), torch.float32)
    x = torch.randn(3, 40, 6)

    def compute_derivatives(product):
        gradients = torch.func.grad(lambda A, B, x: product(A, B, x).float().sin().sum(), (0, 1, 2))
        second = torch.func.grad(lambda *inputs: sum(g.sin().sum() for g in gradients(*inputs)), (0, 1, 2))
        return torch.vmap(gradients, (None, None, 0))(A, B, x), second(A, B, x[0])

    expected = compute_derivatives(lambda A, B, x: x.double() @ materialize_with_kron(A, B).T)
    assert_close(compute_derivatives(apply_kronecker), expected, rtol=1e-3, atol=1e-2)


def test_blocked_product_can_go_backward_inside_autocast(small_blocks):
    inputs = [t.requires_grad_() for t in (*draw_factors(2, (2, 3), (2, 2), torch.float32), torch.randn(40, 6))]
    loss = apply_kronecker(*inputs).square().sum()
    with torch.autocast("cpu"):
        actual = torch.autograd.grad(loss, inputs)
    dense = torch.autograd.grad((inputs[2].double() @ materialize_with_kron(*inputs[:2]).T).square().sum(), inputs)
    for gradient, expected in zip(actual, dense, strict=True):
        assert (gradient - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("order", [2, 6])
def test_moments_are_differentiable(order):
    factors = [factor.div(2).requires_grad_() for factor in draw_factors(2, (3, 2), (2, 3))]
    assert torch.autograd.gradcheck(lambda A, B: compute_kronecker_moments(A, B, order), factors)


@pytest.mark.parametrize("words", [True, False])
def test_moment_errors_cover_the_rounding_of_cancelling_summands(monkeypatch, words):
    monkeypatch.setattr(kronecker_traces, "_should_use_words", lambda *_: words)
    # Integers times powers of two, so that Python's integers give the exact moments.
    a, b = (torch.randint(-(2**25), 2**25, (1, 3, 3)) for _ in range(2))
    A, B = torch.cat([a, torch.randint(-(2**18), 2**18, a.shape) - a]), torch.cat([b, b])
    matrix = sum(np.kron(x.numpy().astype(object), y.numpy().astype(object)) for x, y in zip(A, B, strict=True))
    exact = torch.tensor(
        [np.trace(np.linalg.matrix_power(matrix.T @ matrix, j)) / 2 ** (92 * j) for j in (1, 2, 3)], dtype=torch.float64
    )
    A, B = A.double() / 2**23, B.double() / 2**23
    assert torch.linalg.matrix_norm(materialize_with_kron(A, B), 2) < 1
    moments = kronecker_traces.compute_traces(A, B, 3)
    errors = kronecker_traces.bound_trace_errors(A, B, moments)
    assert (moments != exact).any()
    assert ((moments - exact).abs() <= errors).all()
    assert errors[0] < 1e-6 * exact[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16])
@pytest.mark.parametrize(("a", "b", "k"), [((20, 16), (12, 18), 12), ((9, 20), (20, 14), 1), ((3, 2), (2, 4), 50)])
def test_top_values_match_the_svd(a, b, k, dtype):
    A, B = draw_factors(3, a, b, dtype, layers=(2,))
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        values = estimate_kronecker_singular_values(A, B, k)
    assert_close(values, torch.linalg.svdvals(materialize_with_kron(A, B))[..., :k], rtol=2e-3, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", EDGE_CASES)
def test_top_values_of_edge_case_spectra(name):
    A, B = create_edge_case_factors(3, (16, 14), (12, 15))[name]
    exact_value = torch.linalg.svdvals(materialize_with_kron(A, B))[:10]
    assert_close(
        estimate_kronecker_singular_values(A, B, 10), exact_value, rtol=2e-3, atol=1e-7 * exact_value[0].item()
    )


def test_top_values_match_the_svd_after_restarts(monkeypatch):
    monkeypatch.setattr(lanczos, "_MAX_BASIS_ENTRIES", 1)
    A, B = draw_factors(4, (20, 20), (20, 20), torch.float32)
    assert_close(
        estimate_kronecker_singular_values(1e20 * A, 1e20 * B, 8),
        1e40 * torch.linalg.svdvals(materialize_with_kron(A, B))[:8],
        rtol=5e-3,
        atol=0,
    )


def test_top_values_of_a_diverged_layer_are_nan():
    A, B = draw_factors(2, (12, 12), (12, 12), layers=(2,))
    A[0, 0, 0, 0] = torch.inf
    assert estimate_kronecker_singular_values(A, B, 2).isnan().tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("a", "b"), [((3, 4), (5, 2)), ((12, 13), (14, 11))])
def test_nearest_sum_reaches_the_eckart_young_error(a, b, dtype):
    matrix = torch.randn(a[0] * b[0], a[1] * b[1], dtype=dtype)
    blocks = torch.stack([block.flatten() for row in matrix.split(b[0]) for block in row.split(b[1], 1)])
    error = (materialize_with_kron(*fit_kronecker_sum(matrix, 3, a)) - matrix).norm()
    assert_close(error, torch.linalg.svdvals(blocks)[3:].norm(), rtol=1e-7, atol=0)


def test_bad_arguments_are_named():
    A, B = draw_factors(2, (3, 4), (5, 2))
    with pytest.raises(ValueError, match=r"same leading axes.*\(2, 3, 4\) and \(1, 5, 2\)"):
        materialize_kronecker(A, B[:1])
    with pytest.raises(ValueError, match="last axis must have size 8"):
        apply_kronecker(A, B, torch.ones(8, 4))
    with pytest.raises(ValueError, match="`order`"):
        compute_kronecker_moments(A, B, 0)
    with pytest.raises(ValueError, match="`k`"):
        estimate_kronecker_singular_values(A, B, 0)

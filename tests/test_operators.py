"""Each operator's moments against an explicit matrix, and the rules that use them."""

import pytest
import torch
from torch import nn

from lightning_spectral import MomentSharpCallback, SpectralController
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.moment_rule import MomentRule
from lightning_spectral.functional import moment_bound
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.operators import Convolution, Dense, KroneckerSum
from tests.training import BatchEndRecorder, Regression, create_loader, create_trainer


def create_circular_matrix(kernel, stride, outputs):
    size, overlap = stride * outputs, kernel.shape[-1] - 1
    basis = torch.eye(kernel.shape[1] * size**2, dtype=kernel.dtype).reshape(-1, kernel.shape[1], size, size)
    return nn.functional.conv2d(nn.functional.pad(basis, [0, overlap] * 2, "circular"), kernel, stride=stride).flatten(
        1
    )


def create_example(kind, dtype):
    """An operator, its factors and its explicit matrix."""

    def draw(*shape):
        return torch.randn(shape, dtype=dtype)

    if kind in ("wide", "tall"):
        weight = draw(5, 9) if kind == "wide" else draw(9, 5)
        return Dense(), (weight[None],), weight
    if kind == "kronecker":
        A, B = draw(3, 2, 4), draw(3, 5, 3)
        return KroneckerSum(), (A[None], B[None]), sum(map(torch.kron, A, B, strict=True))
    kernel, stride, outputs = (draw(4, 2, 3, 3), 1, 7) if kind == "convolution" else (draw(3, 2, 3, 3), 2, 4)
    return Convolution((stride, stride)), (kernel[None],), create_circular_matrix(kernel, stride, outputs)


def compute_power_sums_by_svd(matrix):
    squares = torch.linalg.svdvals(matrix.detach().to(torch.complex128)).square()
    return torch.stack([(squares**k).sum() for k in (1, 2, 3)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("kind", ["wide", "tall", "kronecker", "convolution", "strided"])
def test_exact_and_estimated_moments_match_explicit_matrix(kind, dtype):
    operator, factors, matrix = create_example(kind, dtype)
    expected = compute_power_sums_by_svd(matrix)
    assert operator.count_eigenvalues(factors, 3) == min(matrix.shape)
    torch.testing.assert_close(operator.compute_moments(factors, 3)[0, 0], expected)
    estimated = operator.estimate_moments(factors, 3, 4000, CounterRng("layer", 0, factors[0].device))
    torch.testing.assert_close(estimated[0, 0], expected, rtol=0.06, atol=0)


def test_convolution_moment_bound_holds_between_grid_frequencies():
    for _ in range(50):
        kernel = torch.randn(1, 1, 1, 4, dtype=torch.float64)
        peak = torch.fft.rfft(kernel.flatten(), 4096).abs().max()
        for order in (1, 2, 3):
            operator = Convolution((1,))
            assert operator.bound_squared_norm(operator.compute_moments((kernel,), order), (kernel,)) >= peak**2


def test_rescale_updates_moving_average():
    # Rademacher probes are exact on a diagonal matrix.
    layer = nn.Linear(4, 4)
    layer.weight.data = torch.diag(torch.tensor([4.0, 2.0, 1.0, 1.0]))
    layer.weight.grad, optimizer = torch.zeros(4, 4), torch.optim.SGD(layer.parameters(), 0)
    controller = SpectralController(layer, optimizer, 5.0, "rescale", probes=4, ema=0.75)

    def step():
        optimizer.step()
        return controller.state_dict()["layers"]["Linear"]["tensors"]["moments"][0, 0]

    step()
    controller.max_norm = 1.0
    moments, before = step(), compute_power_sums_by_svd(layer.weight.data)
    assert layer.weight.max() <= 1
    torch.testing.assert_close(moments, before, rtol=1e-5, atol=0)
    layer.weight.data *= 0.5
    torch.testing.assert_close(
        step(), 0.75 * before + 0.25 * compute_power_sums_by_svd(layer.weight.data), rtol=1e-5, atol=0
    )


def test_grouped_penalty_gradient_is_nonzero_only_in_max_group():
    kernel = torch.randn(1, 6, 2, 1, dtype=torch.float64) * torch.tensor([1, 1, 1, 3, 3, 3]).view(1, 6, 1, 1)
    squares, pullback = MomentRule(1, None, 0).estimate_with_pullback(Convolution((1,), 2), (kernel,), BucketState([]))
    (gradient,) = pullback(torch.ones_like(squares))
    torch.testing.assert_close(squares[0], kernel[0, 3:].square().sum())
    torch.testing.assert_close(gradient[0], torch.cat([0 * kernel[0, :3], 2 * kernel[0, 3:]]))


@pytest.mark.parametrize("order", [1, 2, 3])
def test_rescale_mode_scales_weight_by_moment_bound(order):
    before, after = (BatchEndRecorder(lambda module: module.net.weight.detach().clone()) for _ in range(2))
    callback = MomentSharpCallback(0.5, "rescale", order, moments="exact")
    create_trainer(before, callback, after).fit(Regression(nn.Linear(12, 6), lr=0.1), create_loader())
    factors = [
        (0.25 / moment_bound(compute_power_sums_by_svd(w)[:order], 6)).sqrt().clamp_max(1).item() for w in before.values
    ]
    assert min(factors) < 0.9
    for stepped, factor, rescaled in zip(before.values, factors, after.values, strict=True):
        torch.testing.assert_close(rescaled, stepped * factor)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("kind", ["wide", "tall", "kronecker", "strided"])
def test_estimated_gradient_is_unbiased(kind, dtype):
    operator, factors, _ = create_example(kind, dtype)
    leaves = tuple(factor.clone().requires_grad_() for factor in factors)
    for grad_output in torch.eye(3, dtype=torch.float64).view(3, 1, 1, 3):
        estimated = operator.estimate_moments_with_pullback(
            factors, 3, 8000, CounterRng("layer", 0, factors[0].device)
        ).pullback(grad_output)
        exact = torch.autograd.grad(operator.compute_moments(leaves, 3), leaves, grad_output)
        for actual, expected in zip(
            [estimated.materialize()] if isinstance(estimated, LowRankProduct) else estimated, exact, strict=True
        ):
            assert (actual - expected).norm() < 0.07 * expected.norm()

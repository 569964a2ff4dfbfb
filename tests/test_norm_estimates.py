"""``Operator.estimate_norms``, which gives the audit callback's ``update_norm_estimate``."""

import pytest
import torch

from lightning_spectral.operators.convolution import Convolution
from lightning_spectral.operators.dense import Dense
from tests.test_convolution_proof import compute_suprema, draw_gaussian


def assert_close_from_below(estimates, expected):
    assert (estimates <= expected * (1 + 1e-6)).all()
    assert (estimates >= expected * 0.99).all()


@pytest.mark.parametrize("shape", [(3, 5, 9), (3, 400, 200)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.float32, 1e-30), (torch.complex64, 1), (torch.float64, 1e200), (torch.float32, 0)]
)
def test_dense_estimate_matches_svd(shape, dtype, scale):
    matrices = draw_gaussian(*shape, dtype=dtype)
    expected = torch.linalg.matrix_norm(matrices.cdouble(), 2) * scale
    assert_close_from_below(Dense().estimate_norms((matrices * scale,)), expected)


@pytest.mark.parametrize("shape", [(3, 4, 6, 3, 3), (2, 40, 48, 3), (2, 1, 3, 5)], ids=str)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-30), (torch.complex64, 1), (torch.float32, 0)])
def test_convolution_estimate_matches_supremum(shape, dtype, scale):
    kernels = draw_gaussian(*shape, dtype=dtype)
    estimates = Convolution((1,) * (len(shape) - 3)).estimate_norms((kernels * scale,))
    assert_close_from_below(estimates, compute_suprema(kernels[:, None]) * scale)

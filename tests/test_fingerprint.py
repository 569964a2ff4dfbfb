"""The hash by which ranks compare their replicas."""

import pytest
import torch

from lightning_spectral.distributed.replicas import compute_fingerprint


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_fingerprint_depends_on_values_and_positions_but_not_on_strides(dtype):
    weight = torch.randn(6, 5, dtype=dtype)
    assert compute_fingerprint(weight) == compute_fingerprint(weight.mT.contiguous().mT)
    assert compute_fingerprint(weight) != compute_fingerprint(weight.flip(0))


def test_opposite_rounding_errors_do_not_cancel():
    weight = torch.ones(40)
    fingerprints = {compute_fingerprint(weight).item()}
    for first, second in torch.combinations(torch.arange(40)).tolist():
        perturbed = weight.clone()
        perturbed.view(torch.int32)[[first, second]] += torch.tensor([1, -1], dtype=torch.int32)
        fingerprints.add(compute_fingerprint(perturbed).item())
    assert len(fingerprints) == 1 + 40 * 39 // 2

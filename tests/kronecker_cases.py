"""Factors to test on, and their matrix by ``torch.kron``."""

import torch


def draw_factors(m, a, b, dtype=torch.float64, layers=()):
    return torch.randn(*layers, m, *a, dtype=dtype), torch.randn(*layers, m, *b, dtype=dtype)


def materialize_with_kron(A, B):
    if A.ndim > 3:
        return torch.stack([materialize_with_kron(a, b) for a, b in zip(A, B, strict=True)])
    dtype = torch.promote_types(A.dtype, torch.float64)
    return sum(torch.kron(a.to(dtype).contiguous(), b.to(dtype).contiguous()) for a, b in zip(A, B, strict=True))


def compute_exact_ky_fan(A, B, ks):
    sums = torch.linalg.svdvals(materialize_with_kron(A, B)).cumsum(-1)
    return sums[..., [min(k, sums.shape[-1]) - 1 for k in ks]]


def create_edge_case_factors(m=3, a=(5, 4), b=(3, 6)):
    """Spectra and scalings on which bounds, gradients and iterations tend to break, by name."""
    A, B = draw_factors(m, a, b)
    ramp = torch.logspace(-8, 8, m, dtype=torch.float64)[:, None, None]
    is_nonzero = (torch.arange(m) > 0)[:, None, None]
    return {
        "zero": (0 * A, 0 * B),
        "one side zero": (0 * A, B),
        "one summand zero": (A * is_nonzero, B * 1e6**~is_nonzero),
        "identity": (torch.eye(*a).double().repeat(m, 1, 1), torch.eye(*b).double().repeat(m, 1, 1)),
        "orthogonal": tuple(
            svd.U @ svd.Vh for svd in (torch.linalg.svd(factor, full_matrices=False) for factor in (A, B))
        ),
        "ones": (torch.ones_like(A), torch.ones_like(B)),
        "rank one": (A[..., :1] @ A[..., :1, :], B[..., :1] @ B[..., :1, :]),
        "positive": (A.abs(), B.abs()),
        "repeated summand": (A[:1].repeat(m, 1, 1), B[:1].repeat(m, 1, 1)),
        "nearly cancelling": (torch.stack([A[0], 1e-6 * A[1] - A[0]]), B[:1].repeat(2, 1, 1)),
        "unbalanced": (A * ramp, B / ramp),
        "one summand dominant": (A * ramp, B),
        "same factors": (A, A.clone()),
    }


EDGE_CASES = list(create_edge_case_factors())

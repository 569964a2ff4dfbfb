"""Moments from random probes (Hutchinson, 1989)."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.moments import get_exponents
from lightning_spectral.functional.linalg.subspace import Matvec


class ProbeProducts(NamedTuple):
    """Probes after alternating products with ``W`` and ``W^H``.

    Attributes:
        moments: Unbiased estimates ``(..., order)`` of ``tr (W^H W)^k``, in float64.
        inputs: The operand of each product: the probes, then the previous output, normalized and detached.
        outputs: The result of each product.
        norms: The Frobenius norm of each output, ``(..., order)``.
    """

    moments: Tensor
    inputs: list[Tensor]
    outputs: list[Tensor]
    norms: Tensor

    def compute_grad_outputs(self, grad_moments: Tensor) -> list[Tensor]:
        """Gradients of ``outputs``, whose pullback to ``W`` estimates that of ``grad_moments`` without bias.

        The gradient of ``tr (W^H W)^k`` is ``2k W (W^H W)^(k-1)``: ``2k`` times the expected outer product of the
        ``k``-th product's output and input. So no gradient has to pass through the earlier products.
        """
        exponents = get_exponents(len(self.outputs), self.norms.device)
        weights = grad_moments.view_as(self.norms) * exponents * self.moments / self.norms.square()
        columns = weights.to(self.outputs[0].dtype.to_real())[..., None, None].unbind(-3)
        return [output.detach() * column for output, column in zip(self.outputs, columns, strict=True)]


def multiply_probes(apply: Matvec, adjoint: Matvec, probes: Tensor, order: int) -> ProbeProducts:
    """``z^H (W^H W)^k z`` is the squared norm of ``z`` after ``k`` alternating products with ``W`` and ``W^H``.

    Args:
        apply: The product with ``W``, along the last axis.
        adjoint: The product with ``W^H``.
        probes: Rademacher vectors, ``(..., count, size)``.
        order: The highest power.
    """
    inputs, outputs, norms = [probes], [], []
    double = torch.promote_types(probes.dtype, torch.float64)
    for power in range(order):
        outputs.append((adjoint if power % 2 else apply)(inputs[-1]))
        vectors = outputs[-1].detach()
        norms.append(torch.linalg.vector_norm(vectors, dim=(-2, -1), dtype=double))
        if power + 1 < order:
            # Powers of a very large or very small W would leave the range of float32.
            inputs.append((vectors / norms[-1].to(probes.dtype.to_real())[..., None, None]).nan_to_num_(0))
    stacked = torch.stack(norms, -1)
    return ProbeProducts(stacked.cumprod(-1).square_().div_(probes.shape[-2]), inputs, outputs, stacked)

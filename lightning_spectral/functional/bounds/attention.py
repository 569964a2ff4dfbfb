"""The largest logit that an attention head gives to any pair of normalized tokens. docs/attention.md derives it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.matrix import bound_matrix_norm

_DOUBLE = torch.finfo(torch.float64)
_DOUBLE_SQUARING_COUNT = 4
"""It gives the power 256, at which the estimate for a head of size 128 is at most 0.6% low."""


class HeadWeights(NamedTuple):
    """Maps ``z -> weight (gain * z + shift) + bias`` on the vectors with ``||z||^2 <= width``. None is no such term.

    ``weight`` is ``(..., head_size, width)``, ``bias`` is ``(..., head_size, 1)``, and ``gain`` and ``shift`` are
    ``(..., 1, width)``. With ``centered``, the entries of ``z`` sum to zero.
    """

    weight: Tensor
    bias: Tensor | None
    gain: Tensor | None
    shift: Tensor | None
    centered: bool


class _Ellipsoid(NamedTuple):
    """The vectors ``A u + center`` with ``||u|| <= 1``, where ``gram = A A^T``.

    ``error`` bounds rounding: the product of two ellipsoids' errors exceeds that of their largest inner product.
    """

    gram: Tensor
    center: Tensor | None
    error: Tensor | float = 0.0


def bound_logits(query: HeadWeights, key: HeadWeights, rotary: bool) -> Tensor:
    """A bound on ``|q . R k|`` for each head, rounding included. It is NaN or infinite if a weight is.

    All tensors are float64. ``R`` is any orthogonal matrix if ``rotary``, and otherwise the identity.
    """
    return _compute_logits(_create_enclosure(query), _create_enclosure(key), rotary, _bound_product_norm)


def estimate_logits(query: HeadWeights, key: HeadWeights, rotary: bool) -> Tensor:
    """An estimate of ``bound_logits`` in the dtype of the weights, by a fixed number of products and no host read."""
    return _compute_logits(_create_ellipsoid(query), _create_ellipsoid(key), rotary, _estimate_product_norm)


def _compute_logits(
    query: _Ellipsoid, key: _Ellipsoid, rotary: bool, compute_product_norm: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    def compute_inner_product(first: _Ellipsoid, second: _Ellipsoid) -> Tensor:
        """``|(A u + a) . (B v + b)| <= ||A^T B|| + ||A^T b|| + ||B^T a|| + |a . b|``."""
        total = compute_product_norm(first.gram, second.gram) + first.error * second.error
        for gram, center in ((first.gram, second.center), (second.gram, first.center)):
            if center is not None:
                total += (center * (gram @ center)).sum((-2, -1)).abs_().sqrt_()
        if first.center is not None and second.center is not None:
            total += (first.center * second.center).sum((-2, -1)).abs_()
        return total

    if rotary:
        return compute_inner_product(query, query).sqrt_() * compute_inner_product(key, key).sqrt_()
    return compute_inner_product(query, key)


def _create_ellipsoid(head: HeadWeights) -> _Ellipsoid:
    matrix = head.weight if head.gain is None else head.weight * head.gain
    if head.centered:
        matrix = matrix - matrix.mean(-1, keepdim=True)
    center = head.bias
    if head.shift is not None:
        image = (head.weight * head.shift).sum(-1, keepdim=True)
        center = image if center is None else image.add_(center)
    return _Ellipsoid((matrix @ matrix.mT).mul_(matrix.shape[-1]), center)


def _create_enclosure(head: HeadWeights) -> _Ellipsoid:
    """``_create_ellipsoid`` with margins for rounding.

    Each sum has at most ``width`` or ``2 head_size`` terms, so ``relative`` is several times its relative error. The
    diagonal shift covers the Gram product, its Cholesky factorization and its quadratic forms, whose errors are
    relative to the trace. ``error`` covers all other operations, whose errors are relative to ``magnitude``.
    """
    gram, center, _ = _create_ellipsoid(head)
    head_size, width = head.weight.shape[-2:]
    relative, diagonal = 8 * (width + head_size + 8) * _DOUBLE.eps, gram.diagonal(0, -2, -1)
    diagonal += relative * diagonal.sum(-1, keepdim=True) + width * _DOUBLE.tiny
    norm = torch.linalg.matrix_norm
    magnitude = width**0.5 * norm(head.weight if head.gain is None else head.weight * head.gain)
    if head.shift is not None:
        magnitude += norm(head.weight) * norm(head.shift)
    if head.bias is not None:
        magnitude += norm(head.bias)
    return _Ellipsoid(gram, center, relative**0.5 * magnitude)


def _bound_product_norm(first: Tensor, second: Tensor) -> Tensor:
    """``||A^T B|| <= ||L^T M||`` wherever ``L L^T >= A A^T`` and ``M M^T >= B B^T``."""
    (left, left_info), (right, right_info) = map(torch.linalg.cholesky_ex, (first, second))
    product = left.mT @ right
    bounds = bound_matrix_norm(product.flatten(0, -3)).view(product.shape[:-2])
    return bounds.masked_fill((left_info | right_info) != 0, torch.nan)


def _estimate_product_norm(first: Tensor, second: Tensor) -> Tensor:
    """``||A^T B||^2`` is the top eigenvalue of ``P = A A^T B B^T``, and the limit of ``tr(P^(n + 1)) / tr(P^n)``."""
    product = first @ second
    matrices = power = product.flatten(0, -3)
    for _ in range(_DOUBLE_SQUARING_COUNT):
        power = power / torch.linalg.vector_norm(power, dim=(1, 2), keepdim=True)
        power = torch.bmm(power := torch.bmm(power, power), power)
    eigenvalues = (power * matrices.mT).sum((1, 2)) / power.diagonal(0, 1, 2).sum(1)
    # The trace is an upper bound, and replaces the 0 / 0 of a zero matrix.
    return eigenvalues.fmin(matrices.diagonal(0, 1, 2).sum(1)).abs_().sqrt_().view(product.shape[:-2])

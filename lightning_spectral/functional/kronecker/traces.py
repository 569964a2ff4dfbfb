"""The traces ``m_j = tr (W^H W)^j`` of a Kronecker sum, and their rounding error.

``m_j`` is the squared Frobenius norm of the alternating product ``H_j = ... W W^H W`` of ``j`` terms. Two routes
reach it, and the cheaper is taken:

- *Words.* ``H_j`` is itself a Kronecker sum, over the ``m^j`` words in the summands. Its norm needs only the words'
  inner products, whatever the size of ``W``, at a cost that grows as ``m^(2j)``.
- *Columns.* Blocks of basis vectors pass through the factors ``j`` times, at a cost linear in ``m`` and ``j``.

Every function here takes double-precision factors from ``orient_tall``.
"""

import torch
from torch import Tensor

from lightning_spectral.functional.kronecker.factors import bound_rounding_error, get_dense_shape
from lightning_spectral.functional.kronecker.product import count_multiply_adds, multiply
from lightning_spectral.functional.linalg.moments import EPS

_BLOCK_ENTRIES = 2**19


def get_trace_cost(A: Tensor, B: Tensor, order: int) -> int:
    """The multiply-adds that ``compute_traces`` spends on one layer."""
    return min(_get_word_cost(A, B, order), _get_column_cost(A, B, order))


def compute_traces(A: Tensor, B: Tensor, order: int) -> Tensor:
    """``m_1, ..., m_order``."""
    return (_compute_by_words if _should_use_words(A, B, order) else _compute_by_columns)(A, B, order)


@torch.no_grad()
def bound_trace_errors(A: Tensor, B: Tensor, moments: Tensor) -> Tensor:
    """Bounds on the absolute errors of ``moments = compute_traces(A, B, order)``, provided that ``||W|| <= 1``."""
    order = moments.shape[-1]
    j = torch.arange(1, order + 1, dtype=moments.dtype, device=moments.device)
    frobenius = _sum_norm_products(A, B, "fro")
    rows, columns = get_dense_shape(A, B)
    if _should_use_words(A, B, order):
        # Each of a word's products adds an error relative to the Frobenius norm of the factor that it multiplies.
        spectral = _sum_norm_products(A, B, 2)
        words = frobenius * spectral ** (j - 1)
        word_errors = frobenius * ((spectral + bound_rounding_error(A, B) * frobenius) ** (j - 1) - spectral ** (j - 1))
        terms = sum(max(X.shape[-2:]) * X.shape[-1] for X in (A, B)) + A.shape[-3] ** (2 * j)
        return 2 * (words + word_errors) * word_errors + 4 * EPS * terms * (words + word_errors) ** 2
    vector_error = columns**0.5 * torch.expm1(j * torch.log1p(bound_rounding_error(A, B) * frobenius))
    return 2 * moments.sqrt() * vector_error + vector_error**2 + 2 * EPS * rows * columns * moments


def _sum_norm_products(A: Tensor, B: Tensor, norm: str | int) -> Tensor:
    return (torch.linalg.matrix_norm(A, norm) * torch.linalg.matrix_norm(B, norm)).sum(-1, keepdim=True).clamp(min=1)


def _should_use_words(A: Tensor, B: Tensor, order: int) -> bool:
    return _get_word_cost(A, B, order) <= _get_column_cost(A, B, order)


def _get_word_cost(A: Tensor, B: Tensor, order: int) -> int:
    words = A.shape[-3] ** order
    return sum(words * max(X.shape[-2:]) * X.shape[-1] * (words + min(X.shape[-2:]) * (order > 1)) for X in (A, B))


def _get_column_cost(A: Tensor, B: Tensor, order: int) -> int:
    return order * get_dense_shape(A, B)[1] * count_multiply_adds(A, B)


def _compute_by_words(A: Tensor, B: Tensor, order: int) -> Tensor:
    a, b = A, B
    moments = []
    for length in range(order):
        if length:
            a, b = (_extend_words(words, X.mH if length % 2 else X) for words, X in ((a, A), (b, B)))
        u, v = a.flatten(-2), b.flatten(-2)
        moments.append(((u @ u.mH) * (v @ v.mH)).sum((-2, -1)).real)
    return torch.stack(moments, -1).clamp(min=0)


def _extend_words(words: Tensor, factors: Tensor) -> Tensor:
    return torch.einsum("...lab,...ubc->...luac", factors, words).flatten(-4, -3)


def _compute_by_columns(A: Tensor, B: Tensor, order: int) -> Tensor:
    rows, columns = get_dense_shape(A, B)
    index = torch.arange(columns, device=A.device)
    blocks = []
    for chunk in index.split(max(1, _BLOCK_ENTRIES // rows)):
        vectors = (chunk[:, None] == index).to(A.dtype).expand(*A.shape[:-3], -1, -1)
        squares = []
        for length in range(order):
            vectors = multiply(A.mH, B.mH, vectors) if length % 2 else multiply(A, B, vectors)
            squares.append(torch.linalg.vector_norm(vectors, dim=(-2, -1)).square())
        blocks.append(torch.stack(squares, -1))
    return torch.stack(blocks).sum(0)

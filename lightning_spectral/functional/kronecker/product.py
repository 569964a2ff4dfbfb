"""A Kronecker sum times many vectors, as two matrix products.

A vector is read as a ``q x s`` matrix ``X`` and goes to ``sum_l A_l X B_l^T``. With the ``B_l`` stacked (``right``,
``m r x s``) and the columns of the ``A_l`` interleaved (``left``, ``p x q m``), the first product's result is already
laid out as the second needs it.
"""

import math
from collections.abc import Callable
from typing import Any, override

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv1d_weight, conv2d_weight

# The intermediate is m times the input. On a CPU, work in blocks that keep it in the cache.
_BLOCK_BYTES = 2**21


def count_multiply_adds(A: Tensor, B: Tensor) -> int:
    """The arithmetic that ``multiply`` spends on one vector."""
    return A.shape[-3] * min(_get_ordered_cost(B, A), _get_ordered_cost(A, B))


def count_transferred_entries(A: Tensor, B: Tensor) -> int:
    """The reads and writes of intermediate entries for one vector, including one more pass over the result."""
    (m, p, q), (r, s) = A.shape[-3:], B.shape[-2:]
    if _get_ordered_cost(A, B) < _get_ordered_cost(B, A):
        return count_transferred_entries(B, A) + 2 * (q * s + p * r)
    return 2 * (m * q * r + p * r)


def multiply(A: Tensor, B: Tensor, x: Tensor) -> Tensor:
    """``x @ W.mT`` for ``x (..., n, q * s)`` with the factors' leading axes."""
    (p, q), (r, s) = A.shape[-2:], B.shape[-2:]
    if _get_ordered_cost(A, B) < _get_ordered_cost(B, A):
        return _transpose_rows(multiply(B, A, _transpose_rows(x, q, s)), r, p)
    left, right = A.movedim(-3, -1).flatten(-2), B.flatten(-3, -2)
    if A.ndim > 3:
        intermediate = (x.unflatten(-1, (q, s)) @ right.mT.unsqueeze(-3)).reshape(*x.shape[:-1], left.shape[-1], r)
        return torch.einsum("...pk,...nkr->...npr", left, intermediate).flatten(-2)
    if x.is_cpu and not torch.compiler.is_compiling() and not torch.is_autocast_enabled("cpu"):
        max_rows = max(1, _BLOCK_BYTES // (left.shape[1] * max(p, r) * x.element_size()))
        # Blocks cost one more product. With BLAS they are faster only from five blocks on.
        if x.shape[0] > max_rows * (1 if _should_convolve(x) else 4):
            block_count = math.ceil(len(x) / max_rows)
            return _BlockProduct.apply(left, right, x, q, math.ceil(len(x) / block_count))
    intermediate = F.linear(x.unflatten(1, (q, s)), right).reshape(x.shape[0], left.shape[1], r)
    return _bmm_broadcast(left, intermediate).flatten(1)


def _get_ordered_cost(first: Tensor, second: Tensor) -> int:
    return second.shape[-1] * first.shape[-2] * (first.shape[-1] + second.shape[-2])


def _transpose_rows(x: Tensor, rows: int, columns: int) -> Tensor:
    return x.unflatten(-1, (rows, columns)).mT.flatten(-2)


def _compute_intermediate(right: Tensor, x: Tensor, q: int, width: int) -> Tensor:
    return _multiply_right(x.reshape(len(x), q, -1), right).reshape(len(x), width, -1)


def _should_convolve(stack: Tensor) -> bool:
    """With AVX-512, 1x1 convolutions have the faster kernels for these thin shapes. With AVX2, BLAS has."""
    return stack.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _multiply_right(stack: Tensor, matrix: Tensor) -> Tensor:
    """``stack @ matrix.T``."""
    if not _should_convolve(stack):
        return F.linear(stack, matrix)
    return F.conv2d(_view_as_image(stack), matrix[..., None, None]).movedim(1, 3)[0]


def _compute_right_gradient(stack: Tensor, grad: Tensor) -> Tensor:
    if not _should_convolve(grad):
        return grad.reshape(-1, grad.shape[2]).T @ stack.reshape(-1, stack.shape[2])
    shape = grad.shape[2], stack.shape[2]
    return conv2d_weight(_view_as_image(stack), (*shape, 1, 1), _view_as_image(grad)).reshape(shape)


def _multiply_left(matrix: Tensor, stack: Tensor) -> Tensor:
    """``matrix @ stack``."""
    return F.conv1d(stack, matrix[..., None]) if _should_convolve(stack) else _bmm_broadcast(matrix, stack)


def _compute_left_gradient(stack: Tensor, grad: Tensor) -> Tensor:
    if not _should_convolve(stack):
        return (grad @ stack.mT).sum(0, dtype=torch.promote_types(stack.dtype, torch.float32))
    return conv1d_weight(stack, (grad.shape[1], stack.shape[1], 1), grad)[..., 0]


def _view_as_image(stack: Tensor) -> Tensor:
    return stack[None].movedim(3, 1)


def _bmm_broadcast(matrix: Tensor, stack: Tensor) -> Tensor:
    # `matrix @ stack` would copy the stack into another layout.
    return torch.bmm(matrix.expand(stack.shape[0], -1, -1), stack)


def _map_blocks(compute_fn: Callable[[slice], Tensor], count: int, block_size: int) -> Tensor:
    """Concatenate ``compute_fn`` over blocks of the ``count`` rows, with one result in memory at a time."""
    first = compute_fn(slice(0, block_size))
    result = first.new_empty(count, first.shape[1])
    result[:block_size] = first
    for start in range(block_size, count, block_size):
        result[start : start + block_size] = compute_fn(slice(start, start + block_size))
    return result


class _BlockProduct(torch.autograd.Function):
    """Recomputes each block's intermediate in the backward pass, which is faster than fetching it from memory."""

    generate_vmap_rule = True

    @staticmethod
    @override
    def forward(left: Tensor, right: Tensor, x: Tensor, q: int, block_size: int) -> Tensor:
        def forward_block(rows: slice) -> Tensor:
            return _multiply_left(left, _compute_intermediate(right, x[rows], q, left.shape[1])).flatten(1)

        return _map_blocks(forward_block, len(x), block_size)

    @staticmethod
    @override
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.sizes = inputs[3:]

    @staticmethod
    @override
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right, x = (saved.conj() for saved in ctx.saved_tensors)
        q, block_size = ctx.sizes
        needs_left, needs_right, needs_x = ctx.needs_input_grad[:3]
        grad_left: Any = 0
        grad_right: Any = 0
        sum_dtype = torch.promote_types(x.dtype, torch.float32)

        def backward_block(rows: slice) -> Tensor:
            nonlocal grad_left, grad_right
            inputs = x[rows]
            grad_block = grad[rows].reshape(len(inputs), len(left), -1).contiguous()
            if needs_left:
                intermediate = _compute_intermediate(right, inputs, q, left.shape[1])
                grad_left = grad_left + _compute_left_gradient(intermediate, grad_block)
                del intermediate
            # One intermediate at a time: with two, the allocator releases and maps pages again for each block.
            intermediate = _multiply_left(left.T, grad_block).reshape(len(inputs), q, -1)
            if needs_right:
                gradient = _compute_right_gradient(inputs.reshape(len(inputs), q, -1), intermediate)
                grad_right = grad_right + gradient.to(sum_dtype)
            return _multiply_right(intermediate, right.T).reshape(inputs.shape) if needs_x else inputs[:, :0]

        grad_x = _map_blocks(backward_block, len(x), block_size)
        gradients = (grad_left, grad_right, grad_x, None, None)
        return tuple(grad if needed else None for grad, needed in zip(gradients, ctx.needs_input_grad, strict=True))

    @staticmethod
    @override
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        left, right, x = ctx.saved_tensors
        first, second, third = (
            _BlockProduct.apply(*operands, *ctx.sizes)
            for operands in ((tangents[0], right, x), (left, tangents[1], x), (left, right, tangents[2]))
        )
        return first + second + third

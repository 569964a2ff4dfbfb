"""The largest eigenvalue that a spectrum's first power sums allow. docs/maths.md derives the formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.constants import get_constant
from lightning_spectral.functional.linalg.devices import get_work_device

EPS = torch.finfo(torch.float64).eps

_SQRT_HALF = math.sqrt(0.5)


class MomentSolution(NamedTuple):
    """The bound, and a function that returns its partial derivatives by the moments."""

    bound: Tensor
    compute_gradient: Callable[[], Tensor]


def compute_power_sums(matrices: Tensor, order: int) -> Tensor:
    """``tr (W^H W)^k`` for ``k = 1..order`` of the matrices ``(..., n, m)``: ``(..., order)`` in float64."""
    return compute_power_sums_with_pullback(matrices, order)[0]


def compute_power_sums_with_pullback(matrices: Tensor, order: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """``compute_power_sums``, and its vector-Jacobian product: ``2k (W W^H)^(k-1) W`` for each ``k``."""
    if order not in (1, 2, 3):
        raise ValueError(f"order must be 1, 2 or 3, got {order!r}.")
    double = matrices.to(torch.promote_types(matrices.dtype, torch.float64))
    is_wide = double.shape[-2] <= double.shape[-1]
    if order == 1:
        powers, sums = [], [(double.conj() * double).real.sum((-2, -1))]
    else:
        gram = double @ double.mH if is_wide else double.mH @ double
        powers = [gram, gram @ gram] if order == 3 else [gram]
        sums = [gram.diagonal(0, -2, -1).real.sum(-1), *((gram.conj() * x).real.sum((-2, -1)) for x in powers)]

    def pull_back(grad_output: Tensor) -> Tensor:
        first, *others = (grad_output * get_exponents(order, matrices.device))[..., None, None].unbind(-3)
        if not powers:
            return (first * double).to(matrices.dtype)
        polynomial = powers[0] * others[0]
        if order == 3:
            polynomial.addcmul_(powers[1], others[1])
        polynomial.diagonal(0, -2, -1).add_(first[..., 0])
        return (polynomial @ double if is_wide else double @ polynomial).to(matrices.dtype)

    return torch.stack(sums, -1), pull_back


def get_exponents(order: int, device: torch.device) -> Tensor:
    """The degree ``2k`` in ``W`` of each moment ``tr (W^H W)^k``."""
    return get_constant((2, 4, 6)[:order], device)


def moment_bound(moments: Tensor, dim: int | Tensor) -> Tensor:
    """The largest value that ``dim`` non-negative eigenvalues with these power sums can hold.

    The bound is sharp: some spectrum attains it. It also holds for every spectrum whose power sums are within two units
    in the last place of ``moments``, or underflow or overflow to them. On a flat spectrum that costs about
    ``sqrt(6 * dim * eps)``, so prefer float64.

    Noisy moments that no spectrum has give the bound of nearby ones that some spectrum has, always between the mean
    and the trace, and a gradient along the trace. It is differentiable once, with finite gradients.

    Args:
        moments: ``moments[..., k - 1]`` is the sum of the eigenvalues' ``k``-th powers, for ``k = 1..K``, ``K <= 3``.
        dim: The number of eigenvalues, or a tensor of them that broadcasts against ``moments[..., 0]``. A tensor's
            values are not checked.

    Example:
        >>> spectrum = torch.tensor([3.0, 1.0, 1.0, 0.5], dtype=torch.float64)
        >>> moments = torch.stack([spectrum.pow(k).sum() for k in (1, 2, 3)])
        >>> [round(moment_bound(moments[:k], 4).item(), 3) for k in (1, 2, 3)]
        [5.5, 3.038, 3.0]
    """
    if not isinstance(moments, Tensor) or not moments.is_floating_point():
        found = moments.dtype if isinstance(moments, Tensor) else type(moments).__name__
        raise TypeError(f"moments must be a real floating-point tensor, got {found}.")
    if moments.ndim == 0 or not 1 <= moments.shape[-1] <= 3:
        raise ValueError(f"moments must hold 1, 2 or 3 power sums on its last axis, got shape {tuple(moments.shape)}.")
    if not isinstance(dim, Tensor) and not (dim >= 1 and dim % 1 == 0):
        raise ValueError(f"dim is the number of eigenvalues and must be a positive integer, got {dim!r}.")
    if isinstance(dim, Tensor):
        traces, dim = torch.broadcast_tensors(moments[..., 0], dim)
        moments = moments.expand(*traces.shape, -1)
    if torch.is_grad_enabled():
        return _MomentBound.apply(moments, dim)[0]
    return _solve_in_own_precision(moments, dim).bound


class _MomentBound(torch.autograd.Function):
    """The bound, with its partial derivatives in closed form."""

    @staticmethod
    @override
    def forward(moments: Tensor, dim: int | Tensor) -> tuple[Tensor, Tensor]:
        solution = _solve_in_own_precision(moments, dim)
        return solution.bound, solution.compute_gradient()

    @staticmethod
    @override
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(output[1])

    @staticmethod
    @override
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor, None]:
        return grad_output.unsqueeze(-1) * ctx.saved_tensors[0], None

    @staticmethod
    @override
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Any, tuple[int, int]]:
        batched = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(inputs, in_dims, strict=True)]
        return _MomentBound.apply(*batched), (0, 0)


def solve_moment_problem(moments: Tensor, dim: int) -> MomentSolution:
    """``moment_bound`` for each training step: float64 only, with no checks and no allowance for underflow.

    The bound is not finite where the first moment is not.
    """
    return _solve(moments.unbind(-1), dim, 2 * EPS)


def _solve_in_own_precision(moments: Tensor, dim: int | Tensor) -> MomentSolution:
    """``_solve`` for ``moments`` of any dtype, which may have underflowed or be negative."""
    precision, device = torch.finfo(moments.dtype), get_work_device(moments.device)
    underflow = 2 * precision.tiny * precision.eps
    values = moments.detach().to(device).double().clamp_min(0)
    trace, *others = values.unbind(-1)
    # The minimum is NaN if any moment is.
    trace = trace.add(trace.sign(), alpha=underflow).maximum(values.amin(-1))
    min_second = (others[0] - underflow).clamp_min(0) if len(others) == 2 else None
    count = dim.detach().to(device).double() if isinstance(dim, Tensor) else dim
    bound, compute_gradient = _solve([trace, *(x + underflow for x in others)], count, 2 * precision.eps, min_second)
    return MomentSolution(bound.to(moments), lambda: compute_gradient().to(moments).nan_to_num_(0.0))


def _solve(sums: Sequence[Tensor], dim: int | Tensor, error: float, min_second: Tensor | None = None) -> MomentSolution:
    """The bound for ``sums`` with a relative ``error``. ``min_second`` is the least that ``sums[1]`` may stand for.

    Each operation here is a kernel on a few numbers, so constant factors are fused into ``addcmul`` and ``addcdiv``.
    """
    trace, margin = sums[0], error + 8 * EPS
    zero = get_constant(0, trace.device)
    if len(sums) == 1:
        return MomentSolution(trace * (1 + 2 * margin), lambda: torch.ones_like(trace).unsqueeze(-1))
    two = _solve_two_moments(trace, sums[1], dim, margin)
    fraction = two.fraction
    if len(sums) == 3:
        fits, three = _solve_three_moments(trace, sums[1] if min_second is None else min_second, sums[2], dim, margin)
        is_tighter = fits & (three.fraction < fraction)
        fraction = three.fraction.where(is_tighter, fraction)

    def compute_gradient() -> Tensor:
        zeros = [zero.expand_as(trace)] * (len(sums) - 1)
        is_feasible, derivatives = two.differentiate()
        gradient = torch.stack(derivatives + zeros[1:], -1)
        if len(sums) == 3:
            is_feasible_third, derivatives = three.differentiate()
            is_feasible = is_feasible_third.where(is_tighter, is_feasible)
            gradient = torch.stack(derivatives, -1).where(is_tighter.unsqueeze(-1), gradient)
        return gradient.where(is_feasible.unsqueeze(-1), torch.stack([fraction, *zeros], -1))

    # The second margin covers rounding to nearest in a cast of the result.
    return MomentSolution(torch.addcmul(zero, fraction, trace, value=1 + 2 * margin), compute_gradient)


class _Extremum(NamedTuple):
    """The top eigenvalue's fraction of the trace, and a function for the bound's derivatives and where they hold."""

    fraction: Tensor
    differentiate: Callable[[], tuple[Tensor, list[Tensor]]]


def _solve_two_moments(m1: Tensor, m2: Tensor, dim: Any, margin: float) -> _Extremum:
    """The spectrum in which all eigenvalues but the top one are equal."""

    def to_tensor(value: float | Tensor) -> Tensor:
        return value if isinstance(value, Tensor) else get_constant(value, m1.device)

    zero, one, mean = to_tensor(0), to_tensor(1), to_tensor(1 / dim)
    purity = torch.addcdiv(zero, m2 / m1, m1, value=1 + 3 * margin)
    spread = torch.addcmul(to_tensor(1 - dim), purity.fmin(one), to_tensor(dim * (dim - 1))).clamp_min(0).sqrt()

    def differentiate() -> tuple[Tensor, list[Tensor]]:
        half_sensitivity = to_tensor((dim - 1) / 2) / spread
        derivatives = [torch.addcmul(mean, half_sensitivity, mean, value=-2), half_sensitivity / m1]
        return (spread > zero) & (purity < to_tensor(1 + 6 * margin)), derivatives

    return _Extremum(torch.addcmul(mean, spread, mean), differentiate)


def _solve_three_moments(m1: Tensor, m2: Tensor, m3: Tensor, dim: Any, margin: float) -> tuple[Tensor, _Extremum]:
    """The spectrum of one top value, a block of equal values, one lower value and zeros; and where it fits in ``dim``.

    Eigenvalues are measured in units of ``m2 / m1``, which makes the first two moments both equal to ``rank``.
    """
    zero, one, minus_one, three = (get_constant(value, m1.device) for value in (0, 1, -1, 3))
    unit = torch.addcdiv(zero, m2, m1, value=1 - 2 * margin)
    rank = torch.addcdiv(zero, m1, unit, value=1 + margin)
    variance = torch.addcdiv(minus_one, m3 / m2, unit, value=1 + 2 * margin).clamp_min(EPS)
    relaxed = _solve_relaxed_block_size(rank - one, variance)
    block = relaxed.floor().clamp_min(1)

    count = block.add(one, alpha=2)
    mean, rank_deficit = rank / count, (count - rank) / count
    spread = mean * rank_deficit
    radius = (spread / (block + one)).sqrt()
    skewness = torch.addcdiv(rank_deficit - mean, variance, rank_deficit) / (block * radius)
    offset = (skewness.clamp(-1, 1).asin() / three).sin() * radius
    block_offset = block * offset
    midpoint = mean + block_offset
    # The top and the lower value are ``midpoint +- scaled_gap / sqrt(2)``.
    scaled_gap = (torch.addcmul(spread, block_offset, offset, value=-2) * count).sqrt()
    top = midpoint.add(scaled_gap, alpha=_SQRT_HALF)

    def differentiate() -> tuple[Tensor, list[Tensor]]:
        middle, low = mean.sub(offset, alpha=2), midpoint.sub(scaled_gap, alpha=_SQRT_HALF)
        sensitivity = get_constant(_SQRT_HALF, m1.device) / ((top - middle) * scaled_gap)
        per_unit = sensitivity / unit
        derivatives = [
            sensitivity * middle * low,
            torch.addcmul(zero, per_unit, middle + low, value=-1 / 2),
            torch.addcdiv(zero, per_unit, unit, value=1 / 3),
        ]
        return (relaxed >= one) & (skewness > minus_one) & (top > middle), derivatives

    return (relaxed > zero) & (relaxed < dim - 1), _Extremum(top / rank, differentiate)


def _solve_relaxed_block_size(remaining_rank: Tensor, variance: Tensor) -> Tensor:
    """The block's size, rounded up a little, when it need not be an integer.

    The top value is ``1 + t``, where ``t^2 (1 + t) = variance * (remaining_rank - t)``. The cubic is solved for
    ``remaining_rank / t``, its dominant root, which the closed form gives to full precision even near a double root.
    """
    zero, one, three = (get_constant(value, variance.device) for value in (0, 1, 3))
    coupling = remaining_rank / variance
    size = one.add(coupling, alpha=3)
    scale = size.sqrt()
    argument = torch.addcmul(one, coupling, one.add(remaining_rank, alpha=3), value=4.5) / (size * scale)
    cosine = (torch.complex(argument, zero).acosh() / three).cosh().real
    third_of_t = remaining_rank / torch.addcmul(one, scale, cosine, value=2)
    block_value = torch.addcdiv(one, variance, third_of_t, value=-1 / 3).clamp_min(0)
    return torch.addcdiv(zero, remaining_rank.sub(third_of_t, alpha=3), block_value, value=1 + 1e-12)

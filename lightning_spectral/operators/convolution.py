"""A convolution, over every input size."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import override

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.convolution import bound_convolution_norm, estimate_convolution_norm
from lightning_spectral.functional.bounds.matrix import compute_singular_values
from lightning_spectral.functional.bounds.peaks import COARSE_SEARCH
from lightning_spectral.functional.fourier.long_symbols import get_size_error
from lightning_spectral.functional.fourier.symbol_grid import SymbolGrid, count_points, get_grid
from lightning_spectral.functional.fourier.symbols import split_phases
from lightning_spectral.functional.linalg.constants import get_constant
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.functional.linalg.hutchinson import ProbeProducts, multiply_probes
from lightning_spectral.functional.linalg.moments import compute_power_sums, compute_power_sums_with_pullback
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import SubspaceTracker
from lightning_spectral.operators.base import (
    ClipSettings,
    Excess,
    Factors,
    KyFanValues,
    MatrixIndices,
    MatrixLayout,
    Operator,
    Spectrum,
    Vjp,
    apply_polyak_step_,
    compute_vjp,
    track_gradients,
)

_CHUNK_ENTRIES = 1 << 22
_MIN_SPLIT_CHANNELS = 8
"""With fewer output channels in a group, its own clip state would be much larger than its weights."""
_CLIP_DENSITY = 8
"""Frequencies per axis for each tap after the first. The norm can exceed the largest sample by 1.9% per axis."""


@dataclass(frozen=True)
class Convolution(Operator):
    """A convolution with a kernel ``(out, in / groups, *size)``, or its transpose, which has the same norm.

    Args:
        stride: One for each spatial axis. With a dilation ``d``, give ``stride // gcd(stride, d)``: dilation changes
            nothing else about the norm.
        groups: The number of channel groups.
        copies: The maximum number of times that padding can repeat one input; 1 for zero padding.
        applied_strides: The strides that the layers apply, if ``stride`` only bounds them. ``audit`` reports the
            largest of their norms.
    """

    stride: tuple[int, ...]
    groups: int = 1
    copies: int = 1
    applied_strides: frozenset[tuple[int, ...]] = field(default=frozenset(), repr=False, kw_only=True)

    kind = "convolution"

    @property
    @override
    def key(self) -> str:
        return f"Convolution(stride={self.stride}, groups={self.groups}, copies={self.copies})"

    def compute_taps(self, kernel: Tensor) -> Tensor:
        """The stride-1 kernel with the same norm as this one, times the gain that padding can add."""
        taps = split_phases(kernel, _clamp_stride(self.stride, kernel), self.groups)
        return taps if self.copies == 1 else taps * math.sqrt(self.copies)

    @override
    def get_factor_ndims(self) -> tuple[int, ...]:
        return (2 + len(self.stride),)

    @override
    def bound(self, factors: Factors, cap: Tensor | None = None, grid: Sequence[int] | None = None) -> Tensor:
        # The gain is not multiplied into the kernel, where it would be rounded.
        gain = 1.0 if self.copies == 1 else math.sqrt(self.copies) * (1 + 1e-12)
        taps = (self if self.copies == 1 else replace(self, copies=1)).compute_taps(factors[0])
        return gain * bound_convolution_norm(taps, None if cap is None else cap / gain, grid)

    @override
    def compute_spectrum(self, factors: Factors, min_count: int) -> Spectrum:
        all_taps, exact = self._compute_applied_taps(factors[0])
        norm, taps = torch.stack(list(map(estimate_convolution_norm, all_taps))).amax(0), all_taps[0]
        samples = [compute_singular_values(chunk.flatten(0, 1)) for chunk in _iterate_symbols(taps, 1, 1)]
        values = torch.cat([sample.reshape(len(taps), -1) for sample in samples], -1).sort(descending=True).values
        energy = compute_row_norms(taps.flatten(1)).square()
        return Spectrum(norm, values, energy, exact=exact, ordered=False)

    @override
    def estimate_norms(self, factors: Factors) -> Tensor:
        all_taps, _ = self._compute_applied_taps(factors[0])
        return torch.stack([estimate_convolution_norm(taps, COARSE_SEARCH) for taps in all_taps]).amax(0)

    @override
    def get_max_rank(self, factors: Factors) -> float:
        return math.inf

    @override
    def count_eigenvalues(self, factors: Factors, order: int) -> int:
        shape = _get_taps_shape(self, factors[0].shape)
        return min(shape[2:4]) * math.prod(count_points(shape[4:], order, 1))

    @override
    def compute_moments(self, factors: Factors, order: int) -> Tensor:
        chunks = self._iterate_moment_symbols(factors[0], order)
        return functools.reduce(torch.add, (weights @ compute_power_sums(chunk, order) for chunk, weights in chunks))

    @override
    def compute_moments_with_pullback(self, factors: Factors, order: int) -> Vjp[Factors]:
        with track_gradients(factors) as leaves:
            chunks, weights = zip(*self._iterate_moment_symbols(leaves[0], order), strict=True)
        sums, pullbacks = zip(*(compute_power_sums_with_pullback(x.detach(), order) for x in chunks), strict=True)

        def pull_back(grad: Tensor) -> Factors:
            grads = [
                pullback(grad.unsqueeze(2) * x.unsqueeze(1)) for pullback, x in zip(pullbacks, weights, strict=True)
            ]
            return torch.autograd.grad(chunks, leaves, grads)

        return Vjp(functools.reduce(torch.add, map(torch.matmul, weights, sums, strict=True)), pull_back)

    @override
    def multiply_probes(self, factors: Factors, order: int, probes: int, rng: CounterRng) -> ProbeProducts:
        taps = self.compute_taps(factors[0])
        grid = get_grid(taps, order, 1)
        adjoint = taps.transpose(2, 3).flip(list(range(4, taps.ndim))).conj()
        first, second = (taps, adjoint) if taps.shape[3] <= taps.shape[2] else (adjoint, taps)
        signs = rng.draw_signs((*taps.shape[:2], probes, first.shape[3] * grid.count), taps.dtype)
        return multiply_probes(
            functools.partial(grid.convolve, first), functools.partial(grid.convolve, second), signs, order
        )

    @override
    def compute_ky_fan_values(
        self, factors: Factors, ks: Sequence[int], method: str, tracker: SubspaceTracker
    ) -> KyFanValues:
        def estimate_values(kernel: Tensor) -> Tensor:
            chunks = _iterate_symbols(self.compute_taps(kernel), 2, 0, halved=True)
            norms = [compute_row_norms(tracker.project(x, 1, index).image) for index, x in enumerate(chunks)]
            peaks = functools.reduce(torch.maximum, (chunk.flatten(1).max(1, keepdim=True).values for chunk in norms))
            # On a large input, any number of singular values are arbitrarily close to the norm.
            return peaks * get_constant(tuple(ks), kernel.device)

        return KyFanValues(*compute_vjp(estimate_values, factors))

    @override
    def get_layout(self, factors: Factors) -> MatrixLayout:
        taps = self.compute_taps(factors[0][:0])
        grid = _get_clip_grid(taps)
        # Each call by FFT transforms the whole grid, so a pass makes at most four. Any other call reads all taps.
        min_chunk_size = math.ceil(grid.count / 4) if grid.uses_fft else math.prod(grid.extent)
        return MatrixLayout(grid.count, self.groups, taps.shape[2], taps.shape[3], min_chunk_size)

    @override
    def compute_matrices(self, factors: Factors, indices: MatrixIndices) -> Tensor:
        return next(self.iterate_matrices(factors, [indices]))

    @override
    def iterate_matrices(self, factors: Factors, chunks: Iterable[MatrixIndices]) -> Iterator[Tensor]:
        taps = self.compute_taps(factors[0])
        grid = _get_clip_grid(taps)
        if grid.count > 1 and not grid.uses_fft:
            taps = taps.to(torch.promote_types(taps.dtype, torch.complex64))
        return (grid.evaluate(taps, indices) for indices in chunks)

    @override
    def compute_equivalent_taps(self, *factors: Tensor) -> Tensor:
        return self.compute_taps(factors[0])

    @override
    def get_size_error(self, shapes: Sequence[Sequence[int]]) -> str | None:
        return get_size_error([math.ceil(k / s) for k, s in zip(shapes[0][2:], self.stride, strict=True)])

    @override
    def subtract_excess_(self, factors: Factors, excess: Sequence[Excess]) -> None:
        taps, pullback = compute_vjp(self.compute_taps, factors)
        grid = _get_clip_grid(taps)
        gradient = functools.reduce(Tensor.add_, (_compute_tap_gradient(grid, term) for term in excess))
        apply_polyak_step_(factors, pullback(gradient.contiguous().view(taps.shape)), excess)

    @override
    def split_groups(self, factors: Factors) -> tuple[Convolution, Factors]:
        (kernel,) = factors
        if self.groups == 1 or kernel.shape[1] < _MIN_SPLIT_CHANNELS * self.groups:
            return self, factors
        return replace(self, groups=1), (kernel.view(len(kernel) * self.groups, -1, *kernel.shape[2:]),)

    @override
    def get_clip_settings(self, factors: Factors) -> ClipSettings:
        # Where windows overlap, the peak can lie between the sampled frequencies.
        axis_count = sum(k > s for k, s in zip(factors[0].shape[3:], self.stride, strict=True))
        if not axis_count:
            return ClipSettings()
        return ClipSettings(0.97, 0.997 if axis_count == 1 else 0.992, is_exact=False, max_unchecked_excess=0.035)

    @override
    def compute_change_norms(self, change: Factors) -> Tensor:
        kernel, ungrouped = change[0].flatten(1, 2).unsqueeze(1), replace(self, groups=1)
        left = right = kernel
        if kernel.shape[2] > (tap_count := math.prod(kernel.shape[3:])):
            # A symbol's squared norm is a quadratic form in the taps' inner products, which are fewer than the weights.
            by_channel, shape = kernel.flatten(3), (-1, 1, tap_count, *kernel.shape[3:])
            left = (by_channel.mH @ by_channel).view(shape)
            right = torch.eye(tap_count, dtype=kernel.dtype, device=kernel.device).view(shape)
        symbols = [ungrouped.compute_matrices((each,), slice(None)).flatten(2) for each in dict.fromkeys([left, right])]
        squared_norms: Tensor = torch.linalg.vecdot(symbols[-1], symbols[0]).real
        return squared_norms.abs().sqrt_()

    @override
    def find_dominating_operator(self, other: Operator) -> Operator | None:
        if not isinstance(other, Convolution) or other.groups != self.groups:
            return None
        if other == self:
            return self
        stride = tuple(map(math.gcd, self.stride, other.stride, strict=True))
        applied = self._get_applied_strides() | other._get_applied_strides()
        applied = frozenset() if stride in applied else applied
        return Convolution(stride, self.groups, max(self.copies, other.copies), applied_strides=applied)

    def _compute_applied_taps(self, kernel: Tensor) -> tuple[list[Tensor], bool]:
        """The taps for each applied stride that may have the largest norm, and ``Spectrum.exact``."""
        # On large inputs a layer comes arbitrarily close to its zero-padded norm, with any padding mode.
        strides = sorted({_clamp_stride(stride, kernel) for stride in self._get_applied_strides()})
        exact = self.copies == 1 and _clamp_stride(self.stride, kernel) in strides
        # A stride that divides all the others sorts first, and has the largest norm.
        return [split_phases(kernel, stride, self.groups) for stride in (strides[:1] if exact else strides)], exact

    def _iterate_moment_symbols(self, kernel: Tensor, order: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Symbols ``(layers, groups, frequencies, rows, columns)`` in double precision, and their multiplicities."""
        # This grid integrates the moments exactly, so they are those of the shifted grid that contains the peak too.
        taps = self.compute_taps(upcast(kernel))
        multiplicities = get_grid(taps, order, 1, halved=True).multiplicities.split(_get_chunk_size(taps))
        chunks = (x.unflatten(1, (self.groups, -1)) for x in _iterate_symbols(taps, order, 1, halved=True))
        return zip(chunks, multiplicities, strict=True)

    def _get_applied_strides(self) -> frozenset[tuple[int, ...]]:
        return self.applied_strides or frozenset([self.stride])


def _clamp_stride(stride: Sequence[int], kernel: Tensor) -> tuple[int, ...]:
    """A stride above the kernel size only skips inputs, which does not change the norm."""
    return tuple(map(min, stride, kernel.shape[3:], strict=True))


@functools.cache
def _get_taps_shape(operator: Convolution, shape: torch.Size) -> torch.Size:
    return operator.compute_taps(torch.empty(shape, device="meta")).shape


def _compute_tap_gradient(grid: SymbolGrid, excess: Excess) -> Tensor:
    """The adjoint of ``grid.evaluate``, applied to ``excess``: ``(layers, channels, taps)``."""
    (indices, left, right), tap_count = excess, math.prod(grid.extent)
    if grid.count == 1 or grid.uses_fft or grid.dtype.is_complex or left.shape[3] * tap_count > left.shape[4]:
        return grid.apply_adjoint(left.mH @ right, indices).mT
    # At a low rank, one real product is faster than materializing the symbols.
    identity = torch.eye(tap_count, dtype=grid.dtype, device=grid.device).view(1, 1, 1, tap_count, *grid.extent)
    weighted = right[..., None] * grid.evaluate(identity, indices)[..., None, :].conj()
    operands = (torch.view_as_real(operand.resolve_conj()) for operand in (left, weighted))
    return torch.einsum("lfgkrp,lfgkctp->lgrct", *operands).flatten(1, 3)


def _get_clip_grid(taps: Tensor) -> SymbolGrid:
    return get_grid(taps, _CLIP_DENSITY, 0, halved=True)


def _get_chunk_size(taps: Tensor) -> int:
    """The number of frequencies in a chunk of symbols."""
    return max(1, _CHUNK_ENTRIES // math.prod(taps.shape[:4]))


def _iterate_symbols(taps: Tensor, density: int, extra: int, halved: bool = False) -> Iterator[Tensor]:
    """The symbols on a grid, ``(layers, groups * frequencies, rows, columns)``, in chunks that fit in memory."""
    grid, step = get_grid(taps, density, extra, halved), _get_chunk_size(taps)
    chunks = (
        grid.evaluate(taps).split(step, 1)
        if grid.uses_fft
        else (grid.evaluate(taps, slice(start, start + step)) for start in range(0, grid.count, step))
    )
    return (chunk.transpose(1, 2).flatten(1, 2) for chunk in chunks)

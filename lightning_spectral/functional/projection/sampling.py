"""Taps ``(layers, groups, rows, columns, *extent)`` as the real matrices that the polynomial clip works on.

The matrices are ``(layers * groups * count, rows, columns)``, with twice the rows if they are complex.
"""

import functools
import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_spectral.functional.fourier.symbol_grid import SymbolGrid, get_grid
from lightning_spectral.functional.fourier.symbols import compute_tap_phases, create_frequency_grid

_ALIGNMENT = 8
"""Tensor cores need an inner dimension that is a multiple of this."""


class Sampler(Protocol):
    """A linear map from taps to ``count`` matrices for each group, which repeats every ``period`` steps."""

    @property
    def count(self) -> int: ...

    @property
    def period(self) -> int: ...

    @property
    def is_complex(self) -> bool: ...

    def at(self, position: Tensor) -> Sampler:
        """The sampler for one step. ``position`` is an index ``(1,)`` under ``period``, on the device."""

    def evaluate(self, taps: Tensor, divisors: Tensor) -> Tensor:
        """The matrices of ``taps``, with each layer divided by its entry of ``divisors``."""

    def apply_adjoint(self, matrices: Tensor, coefficients: Tensor, out: Tensor) -> None:
        """Write the adjoint of ``evaluate`` for ``coefficients * matrices``, and no divisor, to the taps ``out``.

        It may overwrite ``matrices``.
        """


def get_sampler(taps: Tensor, density: int, is_interleaved: bool, dtype: torch.dtype) -> Sampler:
    """The sampler of ``density * (k - 1)`` frequencies on an axis of ``k`` taps, for matrices of ``dtype``.

    If ``is_interleaved``, a step takes every second frequency of each axis, and the steps cycle through the offsets.
    """
    return _create_sampler(get_grid(taps, density, 0, halved=True), is_interleaved, dtype)


@functools.cache
def _create_sampler(grid: SymbolGrid, is_interleaved: bool, dtype: torch.dtype) -> Sampler:
    """The cache is unbounded, because a CUDA graph may hold the address of any table."""
    if grid.uses_fft:
        return _FourierSampler(grid, dtype)
    if grid.count == 1 and not grid.dtype.is_complex:
        return _MatrixSampler(dtype)
    frequencies = create_frequency_grid(grid.points, torch.device("cpu"), halved=grid.halved)
    offsets = (frequencies * frequencies.new_tensor(grid.points) / math.tau).round() % (2 if is_interleaved else 1)
    subgrids = [frequencies[(offsets == offset).all(1)] for offset in offsets.unique(dim=0)]
    phases = pad_sequence([compute_tap_phases(grid.extent, subgrid) for subgrid in subgrids], batch_first=True)
    if grid.dtype.is_complex:
        phases = torch.stack([phases, 1j * phases], -1).flatten(-2)
    table = torch.view_as_real(phases).mT.flatten(1, 2)
    return _TableSampler(F.pad(table, (0, -table.shape[2] % _ALIGNMENT)).contiguous().to(grid.device, dtype))


@dataclass(frozen=True)
class _MatrixSampler:
    """Real taps of extent 1 are the matrices themselves."""

    dtype: torch.dtype
    count, period, is_complex = 1, 1, False

    def at(self, position: Tensor) -> Sampler:
        return self

    def evaluate(self, taps: Tensor, divisors: Tensor) -> Tensor:
        matrices = taps.view(taps.shape[:4])
        scaled = torch.div(matrices, divisors.view(-1, 1, 1, 1), out=torch.empty_like(matrices, dtype=self.dtype))
        return scaled.flatten(0, 1)

    def apply_adjoint(self, matrices: Tensor, coefficients: Tensor, out: Tensor) -> None:
        shape = out.shape[:2]
        torch.mul(matrices.unflatten(0, shape), coefficients.unflatten(0, shape), out=out.view(out.shape[:4]))


@dataclass(frozen=True)
class _TableSampler:
    """One real product with ``table (period, 2 * count, taps)``. The subgrids and the taps are padded with zeros."""

    table: Tensor
    is_complex = True

    @property
    def count(self) -> int:
        return self.table.shape[1] // 2

    @property
    def period(self) -> int:
        return len(self.table)

    def at(self, position: Tensor) -> Sampler:
        return _TableSampler(self.table.index_select(0, position))

    def evaluate(self, taps: Tensor, divisors: Tensor) -> Tensor:
        real = _view_by_tap(taps)
        layers, groups, tap_count, rows, columns = real.shape
        padded = self.table.new_zeros(layers, groups, self.table.shape[2], rows, columns)
        torch.div(real, divisors.view(-1, 1, 1, 1, 1), out=padded[:, :, :tap_count])
        return _multiply(self.table[0], padded.flatten(3).flatten(0, 1)).view(-1, 2 * rows, columns)

    def apply_adjoint(self, matrices: Tensor, coefficients: Tensor, out: Tensor) -> None:
        real = _view_by_tap(out)
        layers, groups, tap_count, rows, columns = real.shape
        weights = coefficients.view(layers * groups, -1, 1, 1)
        # With weights that sum to 1, the product stays in the range of its operands.
        totals = weights.sum(1, keepdim=True).add_(torch.finfo(weights.dtype).tiny)
        matrices = matrices.view(layers * groups, self.count, 2, -1)
        if rows * columns < self.table.shape[2]:
            # The matrices are smaller than a weighted copy of the table for each group would be.
            sums = _multiply(self.table[0].mT, matrices.mul_(weights / totals).flatten(1, 2))
        else:
            table = self.table.new_empty(*matrices.shape[:3], self.table.shape[2])
            torch.mul(self.table.view(table.shape[1:]), weights / totals, out=table)
            sums = torch.bmm(table.flatten(1, 2).mT, matrices.flatten(1, 2))
        sums = sums.view(layers, groups, -1, rows, columns)[:, :, :tap_count]
        torch.mul(sums, totals.view(layers, groups, 1, 1, 1), out=real)


@dataclass(frozen=True)
class _FourierSampler:
    """For a kernel whose table would be too large. An FFT gives the whole grid, so nothing is interleaved."""

    grid: SymbolGrid
    dtype: torch.dtype
    period, is_complex = 1, True

    @property
    def count(self) -> int:
        return self.grid.count

    def at(self, position: Tensor) -> Sampler:
        return self

    def evaluate(self, taps: Tensor, divisors: Tensor) -> Tensor:
        symbols = self.grid.evaluate(taps / divisors.view(-1, *[1] * (taps.ndim - 1))).transpose(1, 2).flatten(0, 2)
        return torch.cat([symbols.real, symbols.imag], 1).to(self.dtype)

    def apply_adjoint(self, matrices: Tensor, coefficients: Tensor, out: Tensor) -> None:
        symbols = torch.complex(*(matrices * coefficients).chunk(2, 1)).unflatten(0, (*out.shape[:2], -1))
        out.copy_(self.grid.apply_adjoint(symbols.transpose(1, 2), slice(None)).mT.reshape(out.shape))


def _multiply(table: Tensor, stack: Tensor) -> Tensor:
    """``table @ stack``. A stack of single columns is one matrix product."""
    if stack.shape[2] == 1:
        return torch.mm(stack[..., 0], table.mT)[..., None]
    return torch.bmm(table.expand(len(stack), -1, -1), stack)


def _view_by_tap(taps: Tensor) -> Tensor:
    """``(layers, groups, taps, rows, columns)``. A complex tap is two real ones. It is a view if the taps are dense."""
    return (torch.view_as_real(taps) if taps.is_complex() else taps).flatten(4).movedim(4, 2)

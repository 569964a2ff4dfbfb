"""A convolution's symbol on equally spaced frequencies: from a table of phases, or by FFT if that would be large.

The table has an entry for each frequency and tap, so it grows with the square of the kernel. The FFT grows linearly.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_spectral.functional.fourier.long_symbols import is_long
from lightning_spectral.functional.fourier.symbols import (
    compute_mirror_indices,
    compute_tap_phases,
    create_frequency_grid,
    select_frequencies,
)
from lightning_spectral.functional.linalg.gram import CHUNK_ENTRIES

_MAX_DIRECT_TAPS = 128
"""A direct convolution takes time, and in float64 memory, in proportion to the taps times the frequencies."""


def count_points(extent: Sequence[int], density: int, extra: int) -> tuple[int, ...]:
    """``density * (k - 1) + extra`` frequencies for each axis of ``k`` taps, and at least one."""
    return tuple(max(1, density * (k - 1) + extra) for k in extent)


@dataclass(frozen=True)
class SymbolGrid:
    """The frequencies of ``create_frequency_grid``, for taps of one ``extent``, dtype and device."""

    extent: tuple[int, ...]
    points: tuple[int, ...]
    halved: bool
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def count(self) -> int:
        total = math.prod(self.points)
        return (total + math.prod(2 - n % 2 for n in self.points)) // 2 if self.halved else total

    @cached_property
    def uses_fft(self) -> bool:
        return is_long(self.extent) or self.count * math.prod(self.extent) > CHUNK_ENTRIES

    @cached_property
    def multiplicities(self) -> Tensor:
        """For each frequency, how many of the full grid it represents: 1 or 2, in float64."""
        with torch.inference_mode(False):
            indices = select_frequencies(self.points, halved=self.halved)
            is_paired = (compute_mirror_indices(self.points)[indices] != indices) & self.halved
            return (1 + is_paired).to(self.device, torch.float64)

    def evaluate(self, taps: Tensor, indices: Tensor | slice = slice(None)) -> Tensor:
        """The symbols at ``indices``, a slice or ``(layers, count)``: ``(layers, count, groups, rows, columns)``."""
        if not self.uses_fft:
            phases = self._phases[indices]
            return (phases @ taps.flatten(4).flatten(1, 3).mT.to(phases.dtype)).unflatten(2, taps.shape[1:4])
        positions = self._positions[indices].unsqueeze(-2)
        symbols = []
        for values in taps.flatten(1, 3).split(max(1, CHUNK_ENTRIES // (len(taps) * self.count)), 1):
            # One axis at a time skips the zero padding of the others. A halved grid ends halfway along its first axis.
            for axis, n in enumerate(self.points, 2):
                values = (torch.fft.rfft if self.halved and axis == 2 else torch.fft.fft)(values, n, axis)
            symbols.append(values.flatten(2).gather(2, positions.expand(*values.shape[:2], -1)).mT)
        return torch.cat(symbols, 2).unflatten(2, taps.shape[1:4])

    def apply_adjoint(self, symbols: Tensor, indices: Tensor | slice) -> Tensor:
        """The adjoint of ``evaluate``, with flattened channels: ``(layers, taps, channels)``, real for real taps."""
        if self.uses_fft:
            positions = self._positions[indices].unsqueeze(-2)
            chunks = symbols.flatten(2).mT.split(max(1, CHUNK_ENTRIES // (len(symbols) * self.count)), 1)
            taps = torch.cat([self._apply_inverse_fft(chunk, positions) for chunk in chunks], 1).mT
        else:
            taps = self._phases[indices].mH @ symbols.flatten(2)
        return taps if self.dtype.is_complex else taps.real

    def convolve(self, taps: Tensor, vectors: Tensor) -> Tensor:
        """Each group's circular convolution of ``vectors (layers, groups, count, columns * points)``, up to a shift."""
        layers, groups, count = vectors.shape[:3]
        if math.prod(self.extent) > _MAX_DIRECT_TAPS:
            axes, real = tuple(range(4, taps.ndim)), not taps.is_complex()
            forward, inverse = (torch.fft.rfftn, torch.fft.irfftn) if real else (torch.fft.fftn, torch.fft.ifftn)
            spectra = forward(vectors.unflatten(3, (-1, *self.points)), dim=axes)
            products = torch.einsum("lgrc...,lgnc...->lgnr...", forward(taps.conj(), self.points, axes).conj(), spectra)
            return inverse(products, self.points, axes).flatten(3)
        images, positions = vectors.movedim(2, 0).reshape(-1, math.prod(self.points)), self._wrapped_positions
        wrapped = images.index_select(1, positions.flatten()).view(count, -1, *positions.shape)
        convolve = (F.conv1d, F.conv2d, F.conv3d)[len(self.points) - 1]
        outputs = convolve(wrapped, taps.flatten(0, 2), groups=layers * groups)
        return outputs.reshape(count, layers, groups, -1).movedim(0, 2)

    def _apply_inverse_fft(self, samples: Tensor, positions: Tensor) -> Tensor:
        """From ``samples (layers, channels, count)`` to ``(layers, channels, taps)``."""
        shape = (self.points[0] // 2 + 1 if self.halved else self.points[0], *self.points[1:])
        values = samples.new_zeros(*samples.shape[:2], math.prod(shape))
        values = values.scatter_(2, positions.expand_as(samples), samples).unflatten(2, shape)
        for axis in range(-1, -1 - len(shape), -1):
            values = torch.fft.ifft(values, self.points[axis], axis, "forward").narrow(axis, 0, self.extent[axis])
        return values.flatten(2).clone()

    @cached_property
    def _positions(self) -> Tensor:
        with torch.inference_mode(False):
            return select_frequencies(self.points, halved=self.halved).to(self.device)

    @cached_property
    def _wrapped_positions(self) -> Tensor:
        """The flat index of each entry of an image after circular padding by ``extent - 1``."""
        with torch.inference_mode(False):
            positions = torch.arange(math.prod(self.points), device=self.device).view(self.points)
            for axis, (n, k) in enumerate(zip(self.points, self.extent, strict=True)):
                positions = positions.index_select(axis, torch.arange(n + k - 1, device=self.device) % n)
            return positions

    @cached_property
    def _phases(self) -> Tensor:
        dtype = self.dtype if max(self.extent) == 1 else torch.promote_types(self.dtype, torch.complex64)
        # A tensor that was created in inference mode could not be used by autograd in a later fit.
        with torch.inference_mode(False):
            phases = compute_tap_phases(
                self.extent, create_frequency_grid(self.points, self.device, halved=self.halved)
            )
            return (phases if dtype.is_complex else phases.real).to(dtype)


_get_cached_grid = functools.cache(SymbolGrid)
"""It never evicts, since a captured CUDA graph keeps using the addresses of a grid's tables."""


def get_grid(taps: Tensor, density: int, extra: int, halved: bool = False) -> SymbolGrid:
    """The grid of ``count_points`` for ``taps``. Only real taps are ``halved``."""
    extent = tuple(taps.shape[4:])
    points = count_points(extent, density, extra)
    return _get_cached_grid(extent, points, halved and not taps.is_complex(), taps.dtype, taps.device)

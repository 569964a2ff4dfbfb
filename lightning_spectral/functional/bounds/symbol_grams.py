"""The Gram matrices of a convolution's symbol, at any frequencies, without a matrix product for each."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.fourier.long_symbols import is_long
from lightning_spectral.functional.fourier.symbols import compute_tap_phases
from lightning_spectral.functional.linalg import cholesky
from lightning_spectral.functional.linalg.gram import Grams, get_chunk_entries, get_panel_height, upcast
from lightning_spectral.functional.linalg.moments import EPS
from lightning_spectral.functional.linalg.single_precision import bound_relative_error, is_in_range, matmul_pairwise
from lightning_spectral.functional.linalg.top_eigenvalue import estimate_norms


def get_single_precision_margin(size: int, extent: Sequence[int]) -> float:
    """The largest rounding margin in float32, relative to the norm, on a grid of at least ``2k - 1`` points an axis."""
    lag_count = math.prod(2 * k - 1 for k in extent)
    peak_over_grid = 2 ** sum(k > 1 for k in extent)
    interpolation = 2 * bound_relative_error(lag_count + 2, is_complex=False) * math.sqrt(lag_count * size)
    return (interpolation * peak_over_grid + cholesky.get_allowance(size, is_complex=True)) / 2


class SampleWeights(NamedTuple):
    """The weights ``(count, samples)`` of the stored samples' real parts, and of their imaginary parts."""

    even: Tensor
    odd: Tensor


def create_nodes(tap_count: int, device: torch.device) -> Tensor:
    """The frequencies, in turns, at which ``SymbolGrams`` samples an axis of ``tap_count`` taps."""
    return torch.arange(1 - tap_count, tap_count, dtype=torch.float64, device=device) / (2 * tap_count - 1)


def fold_weights(weights: Tensor, is_real: bool) -> SampleWeights:
    """From ``weights (count, lag_count)`` for all nodes to those for the half of them that real kernels store."""
    if not is_real:
        return SampleWeights(weights, weights)
    centre = weights.shape[1] // 2
    direct, mirrored = weights[:, centre:], weights[:, : centre + 1].flip(1)
    mirrored[:, 0] = 0
    return SampleWeights(direct + mirrored, direct - mirrored)


class SymbolGrams:
    """``G(w) = S(w) S(w)^H`` for the symbols of ``kernels (count, rows, columns, *extent)``, with rows <= columns.

    ``G`` is a trigonometric polynomial of degree ``k - 1`` on an axis of ``k`` taps, so its samples at ``2k - 1``
    frequencies an axis give it everywhere, as a weighted sum. Real kernels need half of them: ``G(-w)`` is the
    conjugate of ``G(w)``. Frequencies are in turns here, with period 1.

    The samples are stored in ``dtype``, or in float64 if they are out of float32's safe range.
    """

    def __init__(self, kernels: Tensor, dtype: torch.dtype = torch.float64) -> None:
        self.kernel_count, self.size, self.columns, *self.extent = kernels.shape
        self.is_real, self.device = not kernels.is_complex(), kernels.device
        self.taps = upcast(kernels.flatten(3).flatten(1, 2).mT.contiguous())
        self.energy = torch.linalg.vector_norm(self.taps, dim=(1, 2)).square()
        self.chunk_entries = get_chunk_entries(self.device)
        self.height = get_panel_height(self.size, max(1, 2 * self.chunk_entries // self.size**2), self.device)

        self.nodes = [create_nodes(k, self.device) for k in self.extent]
        turns = torch.cartesian_prod(*self.nodes).reshape(-1, len(self.nodes))
        self.lag_count = len(turns)
        self.sample_turns = turns[self.lag_count // 2 :] if self.is_real else turns
        # Each matrix is multiplied out if the samples would take much more memory than the taps, or quadratic time.
        entries = len(self.sample_turns) * self.kernel_count * self.size**2
        stores_samples = 2 * entries <= 12 * self.chunk_entries + kernels.numel() and not is_long(self.extent)
        self.is_single = dtype == torch.float32 and stores_samples and is_in_range(self.energy)
        self.samples = self._compute_samples() if stores_samples else []
        self.error = self._bound_interpolation_error() if self.is_single else None

    def bound_rounding_error(self) -> Tensor:
        """For each kernel, a bound on the float64 rounding error of a top eigenvalue, or of its moment bound."""
        return self.energy * (256 * EPS * math.sqrt(self.size) * self.lag_count * (self.lag_count + self.columns))

    def compute_limits(self, thresholds: Tensor, rounding: Tensor) -> Tensor:
        """The eigenvalues to test so that a passing symbol's norm is at most ``thresholds``, despite ``rounding``."""
        return thresholds.square() / (1 + 2 * self.size * (self.size + 8) * EPS) - rounding

    def evaluate(self, turns: Tensor, mask: Tensor, is_direct: bool = False) -> Iterator[tuple[Tensor, Tensor, Grams]]:
        """Batches of the matrices in ``mask (kernel_count, len(turns))``, after their kernel and frequency indices.

        With ``is_direct`` they are computed from the taps in float64, whatever the dtype of the samples.
        """
        points, uses_samples = mask.any(0).nonzero()[:, 0], self.samples and not is_direct
        step = self._get_chunk_size(int(mask.any(1).sum()) or 1, self.size if uses_samples else 2 * self.columns)
        if self.is_single and self.size > 64:
            # Twice as many fit in the same memory, and batches of large matrices are otherwise too small.
            step *= 2
        for chunk in points.split(step) if len(points) else ():
            chunk_mask = mask[:, chunk]
            used = chunk_mask.any(1).nonzero()[:, 0]
            selection = used if len(used) < self.kernel_count else slice(None)
            grams = (self._interpolate if uses_samples else self._multiply)(turns[chunk], selection)
            kernel_index, point_index = chunk_mask.nonzero().unbind(1)
            yield kernel_index, chunk[point_index], grams.select(chunk_mask[selection].flatten())

    def estimate_norms(self, turns: Tensor, mask: Tensor | None = None, steps: int = 20) -> Tensor:
        """The symbols' norms from below, ``(kernel_count, len(turns))``; 0 outside ``mask``."""
        norms = turns.new_zeros(self.kernel_count, len(turns))
        for kernel_index, point_index, grams in self.evaluate(turns, norms == 0 if mask is None else mask):
            norms[kernel_index, point_index] = estimate_norms(grams, steps)
        return norms

    def _get_chunk_size(self, kernel_count: int, width: int) -> int:
        return max(1, self.chunk_entries // max(2 * kernel_count * self.size * width, self.lag_count))

    def _multiply(self, turns: Tensor, selection: Tensor | slice) -> Grams:
        phases, taps = compute_tap_phases(self.extent, 2 * math.pi * turns), self.taps[selection]
        phases = phases.expand(len(taps), -1, -1)
        symbols = torch.complex(phases.real.bmm(taps), phases.imag.bmm(taps)) if self.is_real else phases.bmm(taps)
        return Grams.from_matrices(symbols.view(-1, self.size, self.columns), height=self.height)

    def _compute_samples(self) -> list[Tensor]:
        """Each panel's real and imaginary parts at ``sample_turns``: ``(2, kernel_count, samples, height, width)``."""
        count, step = len(self.sample_turns), self._get_chunk_size(self.kernel_count, 2 * self.columns)
        dtype = torch.float32 if self.is_single else torch.float64
        samples = [
            self.sample_turns.new_empty(2, self.kernel_count, count, min(self.height, width), width, dtype=dtype)
            for width in range(self.size, 0, -self.height)
        ]
        for start in range(0, count, step):
            grams = self._multiply(self.sample_turns[start : start + step], slice(None))
            for sample, panel in zip(samples, grams.panels, strict=True):
                parts = torch.view_as_real(panel.unflatten(0, (self.kernel_count, -1)))
                sample[:, :, start : start + step] = parts.movedim(-1, 0)
        return samples

    def _bound_interpolation_error(self) -> Tensor:
        """For each kernel, a bound on the Frobenius error of a weighted sum of its samples in single precision."""
        row_norms = torch.cat([torch.linalg.vector_norm(sample, dim=4) for sample in self.samples], 3)
        norms = torch.linalg.vector_norm(row_norms.double(), dim=(0, 2, 3))
        return 2 * bound_relative_error(len(self.sample_turns) + 2, is_complex=False) * norms

    def _interpolate(self, turns: Tensor, selection: Tensor | slice) -> Grams:
        weights = turns.new_ones(len(turns), 1)
        for axis, nodes in enumerate(self.nodes):
            offset = turns[:, axis, None] - nodes
            angle = offset.sub_(offset.round()).mul_(math.pi)
            dirichlet = (len(nodes) * angle).sin_().div_(angle.sin_()).div_(len(nodes)).nan_to_num_(1.0)
            weights = (weights[:, :, None] * dirichlet[:, None]).flatten(1)
        return self.combine(fold_weights(weights, self.is_real), selection)

    def combine(self, weights: SampleWeights, selection: Tensor | slice) -> Grams:
        """Weighted sums of the stored samples, by selected kernel and then by row of ``weights``."""
        even, odd = (part.to(self.samples[0].dtype) for part in weights)
        panels = []
        for sample in self.samples:
            real, imaginary = sample[:, selection].flatten(3)
            shape = (len(real), -1, -1)
            parts = matmul_pairwise(even.expand(shape), real), matmul_pairwise(odd.expand(shape), imaginary)
            panels.append(torch.complex(*parts).view(-1, *sample.shape[3:]))
        return Grams(panels, None if self.error is None else self.error[selection].repeat_interleave(len(even)))

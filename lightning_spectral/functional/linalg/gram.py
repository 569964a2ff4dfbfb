"""Batches of Gram matrices, and what can be proven about their largest eigenvalues."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_spectral.functional.linalg import cholesky, devices, single_precision
from lightning_spectral.functional.linalg.moments import moment_bound

CHUNK_ENTRIES = 2**21
"""The number of entries in one temporary tensor, which limits the memory of a proof."""


def get_chunk_entries(device: torch.device) -> int:
    """``CHUNK_ENTRIES``, or more where small batches would leave ``device`` waiting for launches."""
    return 4 * CHUNK_ENTRIES if devices.is_launch_bound(device) else CHUNK_ENTRIES


def upcast(values: Tensor) -> Tensor:
    """``values`` in float64 or complex128, which neither autocast nor a reduced matmul precision touches."""
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def compute_safe_scales(values: Tensor) -> Tensor | None:
    """Powers of two, one for each of ``values[i]``, that bring them near 1; None if they cannot overflow float64."""
    if values.dtype not in (torch.float64, torch.complex128):
        return None
    parts = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    axes = tuple(range(1, parts.ndim))
    largest = torch.maximum(parts.amax(axes), -parts.amin(axes)).nan_to_num(1.0, 1.0).clamp(2.0**-1000, 2.0**1000)
    return largest / torch.frexp(largest).mantissa


def restore_scale(bounds: Tensor, scales: Tensor | None) -> Tensor:
    """``bounds * scales``, rounded up where the product is subnormal and so inexact."""
    if scales is None:
        return bounds
    scaled = bounds * scales
    return torch.where(scaled / scales < bounds, scaled.nextafter(scales.new_tensor(math.inf)), scaled)


def get_panel_height(size: int, count: int, device: torch.device) -> int:
    """The rows of one panel. Smaller panels skip more of the lower triangle, but need more calls."""
    if devices.is_launch_bound(device):
        return 2048
    panels = max(1.0, min(16.0, size * count ** (1 / 3) / 80))
    return min(256, 16 * math.ceil(size / panels / 16)) if size > 16 else size


@dataclass
class Grams:
    """Hermitian matrices, as the block rows of their upper triangles.

    Each panel is ``(count, height, width)`` and starts with its diagonal block. Products and factorisations on panels
    need half the arithmetic and half the memory of the full matrices.

    Panels in single precision come with an ``error``: for each matrix, a bound on its Frobenius distance from the exact
    one. Every bound then holds for the exact matrix.
    """

    panels: list[Tensor]
    error: Tensor | None = None

    @classmethod
    def from_single_precision(cls, matrices: Tensor, run_length: int) -> Grams:
        """``W W^H`` for the float32 or complex64 matrices ``(count, n, m)``, summed in runs of ``run_length`` terms."""
        count, size, length = matrices.shape
        height = single_precision.RUN_LENGTH
        if count > 1:
            height = min(height, get_panel_height(size, count, matrices.device))
        elif size <= 2 * height:
            height = size
        adjoint = matrices.conj().resolve_conj().mT
        pairs = [(matrices[:, row : row + height], adjoint[:, :, row:]) for row in range(0, size, height)]
        grams = cls([single_precision.matmul_pairwise(*pair, run_length) for pair in pairs])
        roundings = single_precision.count_roundings(length, run_length)
        grams.error = grams.compute_traces() * single_precision.bound_relative_error(roundings, matrices.is_complex())
        return grams

    @classmethod
    def from_matrices(cls, matrices: Tensor, scales: Tensor | None = None, height: int | None = None) -> Grams:
        """``W W^H`` in double precision for the matrices ``(count, n, m)``, each first divided by its scale."""
        count, size, length = matrices.shape
        height = height or get_panel_height(size, count, matrices.device)
        panels: list[Tensor] = []
        step = max(1, 2 * get_chunk_entries(matrices.device) // (count * size))
        for start in range(0, length, step):
            block = upcast(matrices[:, :, start : start + step])
            if scales is not None:
                block = block / scales[:, None, None]
            adjoint = block.conj().resolve_conj().mT
            pairs = [(block[:, row : row + height], adjoint[:, :, row:]) for row in range(0, size, height)]
            if panels:
                for panel, pair in zip(panels, pairs, strict=True):
                    panel.baddbmm_(*pair)
            else:
                panels = [torch.bmm(*pair) for pair in pairs]
        return cls(panels)

    def __len__(self) -> int:
        return self.panels[0].shape[0]

    @property
    def size(self) -> int:
        return self.panels[0].shape[2]

    def select(self, mask: Tensor) -> Grams:
        index = mask.nonzero()[:, 0]
        if len(index) == len(self):
            return self
        error = None if self.error is None else self.error[index]
        return Grams([panel.index_select(0, index) for panel in self.panels], error)

    def materialize(self, dtype: torch.dtype | None = None, scales: Tensor | None = None) -> Tensor:
        """The whole matrices, optionally times ``scales`` and in a narrower ``dtype``. Do not write to them."""
        first = self.panels[0]
        if len(self.panels) == 1 and dtype is None and scales is None:
            return first
        full = first.new_empty(len(self), self.size, self.size, dtype=dtype)
        for panel in self.panels:
            row, height = self.size - panel.shape[2], panel.shape[1]
            block = full[:, row : row + height, row:]
            block.copy_(panel if scales is None else panel * scales[:, None, None])
            full[:, row + height :, row : row + height] = block[:, :, height:].mH
        return full

    def compute_traces(self) -> Tensor:
        diagonals = [panel.diagonal(0, 1, 2).real for panel in self.panels]
        return (diagonals[0] if len(diagonals) == 1 else torch.cat(diagonals, 1)).sum(1, dtype=torch.float64)

    def compute_eigenvalues(self) -> Tensor:
        """All eigenvalues, ascending. The matrices must be finite."""
        return torch.linalg.eigvalsh(self.materialize())

    def compute_norms(self) -> Tensor:
        """``||W||`` for each finite ``G = W W^H``, from its eigenvalues."""
        return self.compute_eigenvalues()[:, -1].clamp(min=0).sqrt()

    def compute_rayleigh_quotients(self, vectors: Tensor) -> Tensor:
        """``v G v^H / (v v^H)`` for the row vectors ``(count, 1, size)``."""
        terms = []
        for panel in self.panels:
            tail, height = vectors[:, :, self.size - panel.shape[2] :], panel.shape[1]
            products = (torch.bmm(tail[:, :, :height], panel) * tail.conj()).real
            terms += [products, products[:, :, height:]]
        return torch.cat(terms, 2).sum((1, 2)) / torch.linalg.vector_norm(vectors, dim=(1, 2)).square()

    def bound_by_moments(self) -> Tensor:
        """``lambda_max(G) <= moment_bound([tr G, tr G^2], size)`` for ``G >= 0``, with the rounding of both sums."""
        squares = []
        for panel in self.panels:
            parts = torch.view_as_real(panel).flatten(2) if panel.is_complex() else panel
            squares.append(torch.linalg.vector_norm(parts, dim=2))
            if panel.shape[1] < panel.shape[2]:
                mirrored = parts[:, :, parts.shape[2] // panel.shape[2] * panel.shape[1] :]
                squares.append(torch.linalg.vector_norm(mirrored, dim=2))
        eps = torch.finfo(squares[0].dtype).eps
        second_moment = torch.cat(squares, 1).double().square().sum(1) * (1 + 8 * (self.size + 2) * eps)
        bounds = moment_bound(torch.stack([self.compute_traces(), second_moment], 1), self.size)
        return bounds if self.error is None else bounds + math.sqrt(self.size) * self.error

    def subtract_margin(self, thresholds: Tensor) -> Tensor:
        """``thresholds`` less the margin of ``is_below``: about a lower bound for a matrix that fails it."""
        if self.error is None:
            return thresholds
        allowance = cholesky.get_allowance(self.size, self.panels[0].is_complex())
        return ((thresholds - self.error) / (1 + allowance)).clamp_(max=2.0**60)

    def is_below(self, thresholds: Tensor) -> Tensor:
        """Whether the Cholesky factorisation of ``threshold * I - G`` succeeds.

        Where it does, ``lambda_max(G) <= threshold * (1 + size * (size + 4) * EPS)``.
        """
        if self.error is None:
            return cholesky.is_positive_definite(self.panels, thresholds)
        limits, reduced = thresholds - self.error, self.subtract_margin(thresholds)
        bounds = cholesky.bound_in_single_precision(self.panels, reduced, self.compute_traces())
        passed, undecided = bounds <= limits, bounds > limits
        if undecided.any():
            panels = [upcast(panel) for panel in self.select(undecided).panels]
            passed[undecided] = cholesky.is_positive_definite(panels, limits[undecided])
        return passed

"""The top singular values of an operator's matrices: by a warm-started block Krylov step, or by full decomposition.

Each matrix is transposed to be wide, so its singular vectors lie on its *short* side or on its *long* side.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_spectral.control.subspace_clip.selection import Array, MatrixSelection
from lightning_spectral.control.subspace_clip.state import Subspace
from lightning_spectral.functional.linalg.devices import get_batch_entries, is_launch_bound
from lightning_spectral.functional.linalg.low_rank import matmul_row_blocked
from lightning_spectral.functional.linalg.subspace import compute_left_svd, compute_ritz_triplets, orthonormalize
from lightning_spectral.operators.base import Excess, Factors, MatrixLayout, SupportsClip

_NEGLIGIBLE_VALUE = 2e-4
"""As a fraction of the cap. Singular vectors are never normalized by less."""
_INITIAL_ACTIVE_COUNT = 5
_PROBE_COUNT = 2
_CACHED_ENTRIES = 1 << 18
"""A chunk is read four times, so on a CPU it should stay in the cache."""


class PartialSVD(NamedTuple):
    """The top singular values of the selected matrices, and their singular vectors as rows."""

    selection: MatrixSelection
    values: Array
    short_vectors: Tensor
    long_vectors: Tensor
    is_transposed: bool

    def get_excess(self, amounts: Array) -> Excess:
        """The low-rank term whose subtraction reduces the leading singular values by ``amounts``."""
        count = min(np.count_nonzero(amounts.any((0, 1, 2))), self.short_vectors.shape[-2])
        is_used = amounts.any((0, 2, 3))
        used: Any = slice(None) if is_used.all() else is_used.nonzero()[0]
        short, long = (vectors[..., :count, :][:, used] for vectors in (self.short_vectors, self.long_vectors))
        left, right = (long.conj(), short.conj()) if self.is_transposed else (short, long)
        weights = _to_tensor(amounts[..., :count, None][:, used], right)
        return Excess(self.selection.get_matrix_indices(right.device, used), left, right * weights)


def join_values(svds: list[PartialSVD]) -> Array:
    """The values of all chunks, ``(layers, matrices, groups, values)``, padded with zeros."""
    if len(svds) == 1:
        return svds[0].values
    count = max(svd.values.shape[3] for svd in svds)
    return np.concatenate([np.pad(x.values, [(0, 0)] * 3 + [(0, count - x.values.shape[3])]) for x in svds], 1)


def get_block_sizes(svds: list[PartialSVD]) -> Array:
    """For each matrix, the number of start vectors of its Krylov step: half of the number of its Ritz values."""
    return np.repeat([svd.values.shape[3] // 2 for svd in svds], [svd.selection.count for svd in svds])


def _compute_rank(active_counts: Array) -> Array:
    """The number of vectors to track for a matrix that has so many values over the threshold."""
    return 2 * np.maximum(active_counts, 1)


@dataclass
class Tracker:
    """Decomposes the matrices of ``factors``, and maintains their ``subspace``."""

    operator: SupportsClip
    factors: Factors
    subspace: Subspace
    generator: torch.Generator

    @functools.cached_property
    def layout(self) -> MatrixLayout:
        return self.operator.get_layout(self.factors)

    @property
    def max_rank(self) -> int:
        """Above this rank a full decomposition is about as fast, and needs no state."""
        return self.layout.max_rank // 4 - _PROBE_COUNT

    def reset(self, *, starts_randomly: bool) -> int:
        """Empty the subspace, or fill it randomly, which spares most large matrices a full decomposition.

        Returns the active count that its rank suits.
        """
        self._resize(0)
        if starts_randomly and self.max_rank >= 2 * _INITIAL_ACTIVE_COUNT:
            self._resize(2 * _INITIAL_ACTIVE_COUNT)
        return self.subspace.rank // 2

    def iterate(
        self, selected: Factors, selection: MatrixSelection, caps: Array, active_counts: Array
    ) -> Iterator[PartialSVD]:
        """Ritz triplets, chunk by chunk. ``selected`` and ``caps (layers, 1)`` hold only the selected layers."""
        for chunk, wide, floor in self._iterate_chunks(selected, selection, caps):
            basis = self._build_search_basis(wide, chunk, int(_compute_rank(active_counts[chunk.index]).max()))
            values, short, long = compute_ritz_triplets(wide, basis, floor)
            yield PartialSVD(chunk, values.numpy(force=True), short, long, self.layout.is_tall)

    def decompose_fully(
        self, selected: Factors, selection: MatrixSelection, caps: Array, threshold: float
    ) -> Iterator[PartialSVD]:
        """As ``iterate``, but all singular values, with the vectors of those that may be clipped or tracked."""
        for chunk, wide, floor in self._iterate_chunks(selected, selection, caps):
            values, short = compute_left_svd(wide)
            host_values = values.numpy(force=True)
            excess_rank = int((host_values > threshold * caps[..., None, None]).sum(-1).max())
            short = short[..., : max(excess_rank, self.max_rank), :].clone()
            long = short @ wide / torch.maximum(values[..., : short.shape[-2]], floor)[..., None].to(floor.dtype)
            yield PartialSVD(chunk, host_values, short, long, self.layout.is_tall)

    def update(self, svds: list[PartialSVD], active_counts: Array) -> None:
        """Store the vectors of ``svds``, at a rank that suits all ``active_counts``; none if that rank is too high."""
        ranks = _compute_rank(active_counts)
        # Starting to track costs several passes over all frequencies, so it waits for a rank that is likely to last.
        max_rank = self.max_rank if self.subspace.rank or self.layout.matrix_count == 1 else self.max_rank // 2
        self._resize(rank if (rank := int(ranks.max())) <= max_rank else 0)
        for svd in svds if self.subspace.rank else ():
            vectors, index = svd.long_vectors, svd.selection.index
            count = min(int(ranks[index].max()), vectors.shape[-2])
            basis = vectors[..., :count, :].clone()
            # The last vector can stall among many equal values. The next ones rotate it towards a growing one.
            basis[..., -1, :] += vectors[..., count : count + _PROBE_COUNT, :].sum(-2)
            self.subspace.bases[..., :count, :][index] = basis

    def _iterate_chunks(
        self, selected: Factors, selection: MatrixSelection, caps: Array
    ) -> Iterator[tuple[MatrixSelection, Tensor, Tensor]]:
        """Each chunk's selection, its wide matrices, and a negligible singular value for each layer."""
        _, groups, rows, columns, min_chunk_size = self.layout
        device, floor = selected[0].device, _to_tensor(_NEGLIGIBLE_VALUE * caps[..., None, None], selected[0])
        entry_count = get_batch_entries(device) if is_launch_bound(device) else _CACHED_ENTRIES
        chunk_size = entry_count // (len(caps) * groups * rows * columns)
        chunks = list(selection.split(max(chunk_size, min_chunk_size)))
        all_matrices = self.operator.iterate_matrices(selected, [chunk.get_matrix_indices(device) for chunk in chunks])
        for chunk, matrices in zip(chunks, all_matrices, strict=True):
            yield chunk, matrices.mT if self.layout.is_tall else matrices, floor

    def _resize(self, rank: int) -> None:
        """Truncate the bases to ``rank``, or extend them with random vectors that all matrices share."""
        subspace = self.subspace
        if not (added := rank - subspace.rank):
            return
        if not rank:
            vars(subspace).update(vars(Subspace()))
            return
        if not subspace.rank:
            layout, like = self.layout, self.operator.compute_matrices(self.factors, slice(0, 1))
            batch_shape = len(like), layout.matrix_count, layout.groups
            subspace.bases = like.new_zeros(*batch_shape, 0, max(layout.rows, layout.columns))
            subspace.sketches = like.new_zeros(*batch_shape, _PROBE_COUNT, layout.max_rank)
        bases = subspace.bases
        rows = torch.randn(max(added, 0), bases.shape[-1], generator=self.generator, dtype=bases.dtype, device="cpu")
        subspace.bases = torch.cat([bases[..., :rank, :], rows.to(bases).expand(*bases.shape[:3], -1, -1)], -2)

    def _build_search_basis(self, wide: Tensor, selection: MatrixSelection, rank: int) -> Tensor:
        """An orthonormal basis of ``X`` and ``X W W^H``, where ``X`` is the stored basis' image and the probe vectors.

        A direction that training has just begun to grow can be orthogonal to the stored basis, so iteration alone
        would find it late. The probe vectors, the change in a few sums of columns since the last pass, point along it.
        """
        index, sketches = selection.index, self.subspace.sketches
        stored = self.subspace.bases[..., :rank, :][index]
        weights = _get_column_weights(wide.shape[-1], wide.dtype, wide.device)
        rows = _multiply_by_adjoint(torch.cat([stored, weights.expand(*stored.shape[:3], -1, -1)], -2), wide)
        probe_vectors = rows[..., -_PROBE_COUNT:, :]
        new_sketches = probe_vectors.clone()
        probe_vectors -= sketches[index]
        sketches[index] = new_sketches
        # The scale keeps the third powers of the singular values from overflowing.
        scale = torch.linalg.vector_norm(rows.real, math.inf, (-2, -1), keepdim=True).clamp_min_(1e-37)
        image = matmul_row_blocked(rows / scale, wide).div_(scale)
        return orthonormalize(torch.cat([rows, _multiply_by_adjoint(image, wide)], -2))


def _multiply_by_adjoint(rows: Tensor, matrices: Tensor) -> Tensor:
    """``rows @ matrices.mH``, without the conjugated copy of ``matrices`` that a batched product would make."""
    if not rows.is_complex():
        return matmul_row_blocked(rows, matrices.mT)
    return matmul_row_blocked(rows.conj_physical(), matrices.mT).conj_physical_()


def _to_tensor(values: Array, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, like.dtype.to_real())


@functools.lru_cache(maxsize=64)
def _get_column_weights(columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``_PROBE_COUNT`` rows that each sum a range of columns."""
    sums = torch.eye(_PROBE_COUNT, dtype=dtype, device="cpu").repeat_interleave(math.ceil(columns / _PROBE_COUNT), 1)
    return sums[:, :columns].to(device)

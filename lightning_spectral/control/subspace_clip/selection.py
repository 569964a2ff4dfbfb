"""A rectangular subset of a bucket's matrices, which one batched call can process."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_spectral.operators.base import Factors, MatrixIndices

type Array = NDArray[Any]
"""Values in host memory. A NumPy call on a few of them takes a fraction of the time of a torch call."""

_ALL = slice(None)


@dataclass
class MatrixSelection:
    """Some layers, and ``count`` matrices of each. Slices avoid copies when all are selected."""

    layers: Array | slice
    matrices: Array | slice
    count: int

    @classmethod
    def from_priorities(cls, priorities: Array) -> MatrixSelection | None:
        """At least the matrices with positive ``priorities (layers, matrices)``, or None if there are none."""
        counts = (priorities > 0).sum(1)
        if not (count := int(counts.max())):
            return None
        layers = _ALL if counts.all() else counts.nonzero()[0]
        if count == priorities.shape[1]:
            return cls(layers, _ALL, count)
        return cls(layers, np.argsort(-priorities[layers], kind="stable")[:, :count], count)

    @property
    def index(self) -> Any:
        """Indexes an array or a tensor that starts with the axes ``(layers, matrices)``."""
        if isinstance(self.matrices, slice):
            return self.layers, self.matrices
        layers = np.arange(len(self.matrices)) if isinstance(self.layers, slice) else self.layers
        return layers[:, None], self.matrices

    def get_matrix_indices(self, device: torch.device, columns: Array | slice = _ALL) -> MatrixIndices:
        """The indices for an operator, of all selected matrices or of those in ``columns``."""
        if not isinstance(self.matrices, slice):
            return torch.from_numpy(self.matrices[:, columns]).to(device)
        if isinstance(columns, slice):
            return self.matrices
        return torch.from_numpy(columns[None] + (self.matrices.start or 0)).to(device)

    def split(self, chunk_size: int) -> Iterator[MatrixSelection]:
        for start in range(0, self.count, chunk_size):
            chunk = slice(start, start + chunk_size)
            matrices = chunk if isinstance(self.matrices, slice) else self.matrices[:, chunk]
            yield MatrixSelection(self.layers, matrices, min(chunk_size, self.count - start))

    def gather(self, factors: Factors) -> Factors:
        """The selected layers' rows of ``factors``: a copy, unless they are consecutive."""
        rows = self._get_rows()
        return factors if rows is _ALL else tuple(factor[rows] for factor in factors)

    def scatter_(self, factors: Factors, gathered: Factors) -> None:
        """The inverse of ``gather``."""
        if not isinstance(rows := self._get_rows(), slice):
            for factor, values in zip(factors, gathered, strict=True):
                factor[rows] = values

    def _get_rows(self) -> Any:
        layers = self.layers
        if isinstance(layers, slice) or layers[-1] - layers[0] >= len(layers):
            return layers
        return slice(int(layers[0]), int(layers[-1]) + 1)

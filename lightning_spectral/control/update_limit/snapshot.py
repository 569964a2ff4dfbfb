"""An unbiased half-precision copy of stacked weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.rounding import round_mantissas_, round_stochastically_
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.counter_rng import CounterRng
from lightning_spectral.layers.bucket import view_as_real
from lightning_spectral.operators.base import Factors

_MAX_EXPONENT = 14
"""A layer's largest entry is scaled to this binade, the highest from which float16 can round up."""
_DROPPED_BIT_COUNT = 13
"""The mantissa bits that float32 has and float16 lacks."""
_CPU_CHUNK_ENTRIES = 2**18
"""Temporaries of this size stay in the cache, and are allocated without page faults."""


class Snapshot:
    """Half-precision weights are copied exactly. Others are scaled by a power of two and rounded stochastically.

    The dither is seeded by a checksum of the values. So replicas and resumed runs round alike with no stored state,
    and the projector's random stream is that of a run without a snapshot.

    Args:
        dtype: That of the parameters. The factors are in float32 or wider.
    """

    def __init__(self, names: list[str], dtype: torch.dtype) -> None:
        self._dtype, self._rng_state = dtype, BucketState(names)
        self._is_exact = dtype.itemsize == 2
        self._copies: list[Tensor] = []
        self._scales: list[Tensor] = []

    def store(self, factors: Factors) -> None:
        """Only the first call allocates the copy."""
        reals = list(map(view_as_real, factors))
        if not self._copies:
            self._copies = [torch.empty_like(x, dtype=self._dtype if self._is_exact else torch.float16) for x in reals]
            self._scales = [x.new_ones(len(x), *[1] * (x.ndim - 1)) for x in reals]
        for values, copy, scales in zip(reals, self._copies, self._scales, strict=True):
            if self._is_exact or not values.numel():
                copy.copy_(values)
                continue
            exponents = compute_max_magnitudes(values).log2_().floor_().sub_(_MAX_EXPONENT)
            torch.exp2(exponents.view_as(scales), out=scales).clamp_(min=torch.finfo(scales.dtype).tiny)
            count = 1 if devices.is_launch_bound(values.device) else math.ceil(values.numel() / _CPU_CHUNK_ENTRIES)
            rng = self._seed_rng([values.float()])
            for source, target in zip(values.chunk(count, 1), copy.chunk(count, 1), strict=True):
                scaled = (source / scales).float()
                round_mantissas_(scaled, _DROPPED_BIT_COUNT, rng)
                target.copy_(scaled)

    def restore(self) -> Factors:
        """New tensors like the stored factors."""
        reals = [copy.to(scales.dtype).mul_(scales) for copy, scales in zip(self._copies, self._scales, strict=True)]
        return tuple(map(torch.view_as_complex, reals) if self._dtype.is_complex else reals)

    def round_to_parameter_dtype_(self, factors: Factors) -> None:
        if self._is_exact and all(factor.numel() for factor in factors):
            self._seed_rng(factors)
            round_stochastically_(factors, self._dtype, self._rng_state)

    def _seed_rng(self, tensors: Sequence[Tensor]) -> CounterRng:
        rng = self._rng_state.get_rng(tensors[0].device)
        rng.counter.copy_(tensors[0].view(torch.int32).sum(dtype=torch.int32))
        return rng


def compute_max_magnitudes(values: Tensor) -> Tensor:
    """The largest absolute real or imaginary part in each layer: ``(layers,)``. It makes no temporary copy."""
    reals = view_as_real(values)
    if not reals.numel():
        return reals.new_zeros(len(reals))
    axes = tuple(range(1, reals.ndim))
    return torch.maximum(reals.amax(axes), reals.amin(axes).neg_())

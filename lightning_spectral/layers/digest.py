"""Digests of weights, which tie a cached result to the values that it was computed from."""

import functools
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from lightning_spectral.functional.linalg import devices
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.base import Factors

_MIN_THREADED_BYTES = 2**18
"""A smaller layer takes about as long to hash as a thread takes to start."""


def compute_digests(bucket: Bucket, factors: Factors) -> list[str]:
    """SHA-256 of each layer's operator, shape, dtype and values. Checkpoints store these, so the format is fixed."""
    header = f"{bucket.operator.key} {bucket.shapes} {bucket.working_dtype}".encode()
    hash_layer, layer_count = functools.partial(_hash_arrays, header), len(bucket.names)
    if constants := bucket.operator.get_constant_weights():
        stored = (weight.detach().contiguous().view(torch.uint8) for weight in constants)
        return [hash_layer(x.numpy(force=True) for x in rows) for rows in zip(*factors, stored, strict=True)]
    is_large = sum(factor.nbytes for factor in factors) >= layer_count * _MIN_THREADED_BYTES
    if layer_count > 1 and is_large and devices.is_launch_bound(bucket.device):
        # This thread, whose stream wrote the factors, copies each layer while the pool hashes the earlier ones.
        copies = ([row.numpy(force=True) for row in rows] for rows in zip(*factors, strict=True))
        with ThreadPoolExecutor() as pool:
            return list(pool.map(hash_layer, copies))
    return list(map(hash_layer, zip(*(factor.numpy(force=True) for factor in factors), strict=True)))


def _hash_arrays(header: bytes, arrays: Iterable[np.ndarray]) -> str:
    hasher = hashlib.sha256(header)
    for array in arrays:
        hasher.update(array)
    return hasher.hexdigest()

"""Finding the replicas of a weight that differ between ranks, and overwriting them with the first rank's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_spectral.distributed.communicator import Communicator
from lightning_spectral.functional.linalg.devices import get_batch_entries
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import get_local_tensor

_MIXING_MULTIPLIERS = (0xFF51AFD7ED558CCD - (1 << 64), 0xC4CEB9FE1A85EC53 - (1 << 64))
"""Those of MurmurHash3's 64-bit finalizer, as signed integers."""


def compute_fingerprint(tensor: Tensor) -> Tensor:
    """A 64-bit hash of the entries' bit patterns and positions, on their device.

    A plain sum would not do: two rounding errors of opposite signs cancel in it.
    """
    entries = tensor.resolve_conj().contiguous().view(-1)
    words = entries.view(torch.int16 if entries.element_size() == 2 else torch.int32)
    fingerprint, chunk_size = words.new_zeros((), dtype=torch.int64), get_batch_entries(tensor.device)
    for start in range(0, len(words), chunk_size):
        chunk = words[start : start + chunk_size]
        keys = torch.arange(start, start + len(chunk), device=chunk.device).mul_(1 << 32).add_(chunk)
        for multiplier in _MIXING_MULTIPLIERS:
            keys ^= keys.mul_(multiplier) >> 33
        fingerprint += keys.sum()
    return fingerprint


def synchronize_replicas(communicator: Communicator, layers: Sequence[Layer]) -> set[Layer]:
    """Give every rank the first rank's weights of the unsharded ``layers``. Returns those that had to be sent."""
    if communicator.world_size == 1 or not layers:
        return set()
    weights = [(layer, get_local_tensor(parameter)) for layer in layers for parameter in layer.parameters]
    fingerprints = torch.stack([compute_fingerprint(weight).to(communicator.device) for _, weight in weights])
    # The complement reverses the order, so one reduction finds both the maximum and the minimum.
    extremes = communicator.all_reduce_max(torch.stack([fingerprints, ~fingerprints]))
    diverged = set()
    for (layer, weight), differs in zip(weights, (extremes[0] != ~extremes[1]).tolist(), strict=True):
        if differs:
            communicator.broadcast_(weight)
            diverged.add(layer)
    return diverged


def share_running_variances(communicator: Communicator, layers: Sequence[Layer]) -> None:
    """Each rank's forward passes update its own running variances. Give all ranks the minimum, in one reduction."""
    variances = [x.variance for x in layers if x.variance] if communicator.world_size > 1 else []
    if not variances:
        return
    with torch.inference_mode(False):
        buffers = [variance.get_buffer() for variance in variances]
        minima = communicator.all_reduce_max(torch.cat([buffer.flatten() for buffer in buffers]).neg_()).neg_()
        targets = []
        for variance, buffer in zip(variances, buffers, strict=True):
            # It is updated in place, because a CUDA graph may hold its address.
            if variance.shared_minimum is None:
                variance.shared_minimum = torch.empty_like(buffer)
            targets.append(variance.shared_minimum.view(-1))
        torch._foreach_copy_(targets, minima.split([buffer.numel() for buffer in buffers]))

"""Attention layers of one shape, stacked so that one call measures or scales all their heads."""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from torch.distributed.tensor import distribute_tensor

from lightning_spectral.functional.bounds.attention import HeadWeights, bound_logits, estimate_logits
from lightning_spectral.functional.linalg.devices import get_batch_entries, get_work_device
from lightning_spectral.layers.attention.layer import AttentionLayer, Projection
from lightning_spectral.layers.bucket import disable_grad_and_autocast
from lightning_spectral.layers.shards import gather_full_tensor, get_local_tensor, is_sharded


class AttentionBucket:
    """Values for its heads are shaped ``(layers, key heads, query heads per key head)``.

    With sharded weights, every rank must make the same calls, and each gathers the bucket's weights to measure them.
    """

    def __init__(self, layers: Sequence[AttentionLayer]) -> None:
        self.layers, self.names = layers, [layer.name for layer in layers]
        self.parameters = [parameter for layer in layers for parameter in layer.parameters]
        weight = layers[0].query.weight
        self.device, self._dtype = _get_device(weight), torch.promote_types(weight.dtype, torch.float32)
        with torch.inference_mode(False):
            self._scales = torch.tensor([[[x.scale]] for x in layers], dtype=self._dtype, device=self.device)

    def bound_logits(self, device: torch.device | None = None) -> Tensor:
        """A proven bound for each head, in float64 on the CPU. It is NaN or infinite if a weight is."""
        with disable_grad_and_autocast(device := device or get_work_device(self.device)):
            bounds = bound_logits(*self._stack(device, torch.float64), self.layers[0].rotary).cpu()
        return bounds * bounds.new_tensor([[[layer.scale]] for layer in self.layers])

    def estimate_logits(self) -> Tensor:
        return estimate_logits(*self._stack(self.device, self._dtype), self.layers[0].rotary).mul_(self._scales)

    def scale_logits_(self, factors: Tensor) -> None:
        """Multiply each head's logits by its factor, which is at most 1, through the scalable projections.

        A head whose factor is 1 keeps its logits, unless only a key head that it shares is scalable.
        """
        factors, first = factors.to(self._dtype).to(self.device), self.layers[0]
        if first.key.is_scalable:
            # An even split keeps queries and keys at the same magnitude, and so at the same relative step size.
            is_split = first.query.is_scalable
            key_factors = factors.amax(2, keepdim=True).sqrt_() if is_split else factors.amin(2, keepdim=True)
            self._scale_heads_([layer.key for layer in self.layers], key_factors)
            factors = factors / key_factors
        if first.query.is_scalable:
            self._scale_heads_([layer.query for layer in self.layers], factors)

    def _scale_heads_(self, projections: Sequence[Projection], factors: Tensor) -> None:
        row_factors = factors.unsqueeze(3).expand(-1, -1, -1, self.layers[0].head_size).flatten(1)
        for projection, own in zip(projections, row_factors, strict=True):
            _scale_rows_(projection.weight, projection.axis, projection.rows, own)
            if projection.bias is not None:
                _scale_rows_(projection.bias, 0, projection.rows, own)

    def _stack(self, device: torch.device, dtype: torch.dtype) -> tuple[HeadWeights, HeadWeights]:
        """The queries' and the keys' weights."""
        full = {id(x): gather_full_tensor(x.detach().to(self.device)) for x in self.parameters}
        first, layer_count = self.layers[0], len(self.layers)

        def stack(tensors: list[Tensor], *shape: int) -> Tensor:
            return torch.stack(tensors).to(device).to(dtype).view(layer_count, *shape)

        def stack_rows(projections: list[Projection], attribute: str, axis: int, width: int) -> Tensor:
            rows = [full[id(getattr(x, attribute))].narrow(axis, x.rows.start, len(x.rows)) for x in projections]
            shape = len(first.key.rows) // first.head_size, -1, first.head_size, width
            return stack([x.mT for x in rows] if axis else rows, *shape)

        def stack_features(attribute: str) -> Tensor | None:
            tensors = [getattr(layer.norm, attribute) for layer in self.layers]
            return None if tensors[0] is None else stack([full[id(x)] for x in tensors], 1, 1, 1, -1)

        gain, shift, heads = stack_features("weight"), stack_features("bias"), []
        if gain is not None and first.norm.weight_offset:
            gain += first.norm.weight_offset
        for projections in ([x.query for x in self.layers], [x.key for x in self.layers]):
            axis = projections[0].axis
            weight = stack_rows(projections, "weight", axis, projections[0].weight.shape[1 - axis])
            bias = None if projections[0].bias is None else stack_rows(projections, "bias", 0, 1)
            heads.append(HeadWeights(weight, bias, gain, shift, first.norm.centered))
        return heads[0], heads[1]


def create_attention_buckets(layers: Iterable[AttentionLayer]) -> list[AttentionBucket]:
    kinds: dict[Hashable, list[AttentionLayer]] = {}
    for layer in layers:
        norm = layer.norm.weight is None, layer.norm.bias is None, layer.norm.centered, layer.norm.weight_offset
        projections = (
            (x.weight.shape, x.weight.dtype, x.weight.device, x.bias is None, x.axis, len(x.rows), x.is_scalable)
            for x in (layer.query, layer.key)
        )
        kinds.setdefault((layer.head_size, layer.rotary, norm, *projections), []).append(layer)
    buckets = []
    for members in kinds.values():
        weight = members[0].query.weight
        size = max(1, get_batch_entries(weight.device) // weight.numel())
        buckets += [AttentionBucket(batch) for batch in itertools.batched(members, size, strict=False)]
    return buckets


def _get_device(tensor: Any) -> torch.device:
    """A shard that has been moved to the CPU returns to the device of its mesh, whose collectives need it there."""
    return torch.device(tensor.device_mesh.device_type) if is_sharded(tensor) else tensor.device


def _scale_rows_(tensor: Any, axis: int, rows: range, factors: Tensor) -> None:
    target, shape = get_local_tensor(tensor), (-1, 1) if tensor.ndim - axis == 2 else (-1,)
    if is_sharded(tensor):
        factors = F.pad(factors, (rows.start, tensor.shape[axis] - rows.stop), value=1.0).view(shape)
        shards = distribute_tensor(
            factors.expand(tensor.shape), tensor.device_mesh, tensor.placements, src_data_rank=None
        )
        target.mul_(shards.to_local().to(target.device))
    else:
        target.narrow(axis, rows.start, len(rows)).mul_(factors.view(shape).to(target.device))

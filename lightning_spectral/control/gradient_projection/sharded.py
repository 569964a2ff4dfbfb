"""The outward components of sharded layers. Every rank must make the same calls."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.gradient_projection.polynomial import compute_matrix_components
from lightning_spectral.control.gradient_projection.step import OutwardStep
from lightning_spectral.control.step import Gradients
from lightning_spectral.distributed.matrix_shards import ShardBucket
from lightning_spectral.distributed.regions import find_local_region
from lightning_spectral.layers.bucket import create_buckets
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import gather_full_tensor, get_local_tensor, is_sharded


def compute_on_shards(bucket: ShardBucket, state: BucketState, caps: Tensor, due_ids: Container[int]) -> Gradients:
    """From all-reduced Gram matrices or thin products, as the clip of the same bucket."""
    shards, dtype = bucket.shards, bucket.working_dtype
    weights = shards.read_blocks(bucket.get_matrices()).to(dtype)
    weights = weights.mT if shards.is_transposed else weights
    stack = torch.stack([get_local_tensor(_get_gradient(p, due_ids)) for p in bucket.parameters]).to(dtype)
    with shards.edit_blocks(stack.unbind()) as blocks:
        directions, coefficients = compute_matrix_components(
            weights.unbind(), torch.stack(list(blocks)), caps, state.polynomial, shards.is_transposed, shards.reduce
        )
        torch._foreach_copy_(list(blocks), (directions * coefficients).unbind())
    return list(zip(bucket.parameters, stack, strict=True))


def compute_gathered(layer: Layer, step: OutwardStep) -> Gradients:
    """Every rank gathers the layer, and works at full rank, because only its owner has the clip's state."""
    (bucket,) = create_buckets([layer])
    factors = bucket.stack([map(gather_full_tensor, layer.parameters)])
    gradients = bucket.stack([[gather_full_tensor(_get_gradient(p, step.gradients)) for p in layer.parameters]])
    components: Any = step.compute_components(bucket, factors, gradients, BucketState(bucket.names))
    full_tensors: Any = bucket.unstack(components)[0]
    return [
        (p, full[find_local_region(p).index].reshape(get_local_tensor(p).shape) if is_sharded(p) else full)
        for p, full in zip(layer.parameters, full_tensors, strict=True)
    ]


def _get_gradient(parameter: Any, due_ids: Container[int]) -> Tensor:
    return parameter.grad if id(parameter) in due_ids else torch.zeros_like(parameter)

"""Reading and writing a weight that may be sharded over ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_ADDRESSABLE_DEVICE_TYPES = frozenset({"cpu", "cuda", "xpu", "mps"})
"""The devices on which ``data_ptr()`` identifies memory. On XLA it is 0 or arbitrary."""


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def gather_full_tensor(tensor: Any) -> Tensor:
    """``tensor``, gathered from all ranks if it is sharded."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def is_same_view(first: Any, second: Any) -> bool:
    """Whether both tensors are known to read the same memory in the same order; for DTensors, on this rank.

    It is False where addresses prove nothing: on XLA, and for wrapper subclasses, whose ``data_ptr()`` is 0.
    """
    if type(first) is not Tensor or type(second) is not Tensor:
        first, second = (x.detach().to_local() if is_sharded(x) else x for x in (first, second))
    device = first.device
    return (
        device.type in _ADDRESSABLE_DEVICE_TYPES
        and first.data_ptr() == second.data_ptr() != 0
        and (device, first.dtype, first.shape) == (second.device, second.dtype, second.shape)
        and (first.is_conj(), first.is_neg()) == (second.is_conj(), second.is_neg())
        # The stride of an axis of size 1 is arbitrary.
        and ((first.is_contiguous() and second.is_contiguous()) or first.stride() == second.stride())
    )


def get_local_tensor(tensor: Any) -> Tensor:
    """This rank's part of ``tensor``, sharing its memory and outside autograd."""
    return tensor.detach().to_local().data if is_sharded(tensor) else tensor.data


def write_weights(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Set this rank's shard of each of ``parameters``, in one kernel launch where the device has one for that."""
    targets = list(map(get_local_tensor, parameters))
    if values[0].device != targets[0].device:
        values = [value.to(targets[0].device) for value in values]
    if not all(map(is_same_view, targets, values, strict=True)):
        torch._foreach_copy_(targets, list(values))


def reshard(model: nn.Module) -> None:
    """Drop FSDP2's temporary unsharded parameters, which hide the real ones and would miss a write to them."""
    for module in model.modules():
        if hasattr(type(module), "set_reshard_after_backward"):
            module.reshard()  # type: ignore[operator]

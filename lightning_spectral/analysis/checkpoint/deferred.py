"""Tensors that stay in their file until an operation needs their values."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, override

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


class DeferredTensor(Tensor):
    """Has a shape and a dtype, and holds no data. It is read-only, and can be wrapped in an ``nn.Parameter``.

    Every operation except ``detach``, views included, calls ``read`` again and returns an ordinary tensor.

    Attributes:
        read: Returns the values, on the CPU.
        source_id: Equal for tensors that read the same values.
    """

    read: Callable[[], Tensor]
    source_id: Hashable

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor], source_id: Hashable) -> Self:
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.read, tensor.source_id = read, source_id
        return tensor

    @classmethod
    @override
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].shape, args[0].dtype, args[0].read, args[0].source_id)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{func} cannot write to a tensor that is still in its file. Clone the tensor first.")
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.read(), (args, kwargs or {}))
        return func(*args, **kwargs)


def is_plain_tensor(value: Any) -> bool:
    """Whether ``value`` is a dense tensor with its own values, and not a subclass such as a ``DTensor``."""
    return type(value) in (Tensor, nn.Parameter, DeferredTensor) and value.layout == torch.strided and not value.is_meta


def get_tensor_id(value: Any) -> Hashable:
    """A key that is equal for identical views of one storage."""
    if isinstance(value, DeferredTensor):
        return value.source_id
    if is_plain_tensor(value):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return id(value)

"""CUDA graph capture, simulated on any device: ``capture(function)`` rejects what a graph cannot hold, and replays.

On the meta device it also detects every copy from the host, which on a CPU can be a no-op.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_HOST_METHODS = {"tolist", "numpy", "cpu", "item", "__array__", "new_tensor", "tensor", "as_tensor", "from_numpy"}
_HOST_READS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_SYNCHRONIZING = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_qr", "linalg_eig", "_linalg_eigvals"}
_SYNCHRONIZING |= {"linalg_eigvals", "_linalg_solve_ex", "linalg_inv_ex", "linalg_lstsq", "linalg_pinv", "geqrf"}
_SYNCHRONIZING |= {"linalg_matrix_exp", "cholesky_solve", "cholesky_inverse", "linalg_lu_factor_ex"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class CaptureError(AssertionError):
    """An operation would fail, synchronize or be frozen in a CUDA graph."""


class Call(NamedTuple):
    operation: Any
    args: tuple
    kwargs: dict
    outputs: list[Tensor]


@dataclasses.dataclass
class Graph:
    """``calls`` excludes views and allocations, so its length is about the number of kernels."""

    calls: list[Call]
    result: Any

    def replay(self) -> Any:
        """Repeat the calls on the same memory, with none of the function's Python code. It overwrites ``result``."""
        with torch.no_grad():
            for operation, args, kwargs, outputs in self.calls:
                values = _get_tensors(operation(*args, **kwargs))
                if not operation._schema.is_mutable:
                    for output, value in zip(outputs, values, strict=True):
                        output.copy_(value)
        return self.result


def capture(function: Callable[[], Any]) -> Graph:
    """Record one call of ``function``. Unlike a capture on CUDA, this also executes it.

    Raises:
        CaptureError: At a host read, a copy from the host, a synchronizing operation or a draw from a generator.
    """
    with _HostMethodGuard(), _Recorder() as recorder:
        result = function()
    return Graph(recorder.calls, result)


def describe_state(value: Any) -> Any:
    """The Python values and tensor addresses reachable from ``value``. A captured step must leave them equal."""
    if isinstance(value, Tensor):
        return value.untyped_storage()._cdata, value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return {key: describe_state(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(describe_state, value))
    return describe_state(vars(value)) if hasattr(value, "__dict__") else value


class _HostMethodGuard(TorchFunctionMode):
    """Rejects the methods that reach no dispatcher on a CPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        targets = [*args[1:], kwargs.get("device")] if name == "to" else [kwargs.get("device")]
        if name in _HOST_METHODS or any(isinstance(target, str) and target == "cpu" for target in targets):
            raise CaptureError(f"{name} moves data between the host and the device")
        return func(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if reason := get_rejection_reason(func, args, kwargs):
            raise CaptureError(f"{func} {reason}")
        result = func(*args, **kwargs)
        storages = {tensor.untyped_storage()._cdata for tensor in _get_tensors((args, kwargs))}
        is_view = not func._schema.is_mutable and all(
            tensor.untyped_storage()._cdata in storages for tensor in _get_tensors(result)
        )
        if not (is_view or torch.Tag.inplace_view in func.tags or name in _ALLOCATIONS):
            # An alias keeps its shape if a later call reshapes the tensor in place.
            aliases = tree_map_only(Tensor, _create_alias, (args, kwargs, _get_tensors(result)))
            self.calls.append(Call(func, *aliases))
        return result


def get_rejection_reason(func, args, kwargs) -> str | None:
    name, tensors = func.overloadpacket.__name__, _get_tensors((args, kwargs))
    if name in _HOST_READS or (name in _INDEXING and any(x.dtype == torch.bool for x in _get_tensors(args[1]))):
        return "reads the device"
    if name in _SYNCHRONIZING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        return "synchronizes on CUDA"
    if torch.Tag.nondeterministic_seeded in func.tags:
        return "draws from a generator"
    target = kwargs.get("device") if name == "_to_copy" else None
    devices = {x.device.type for x in tensors if x.ndim or name in ("copy_", "_to_copy")}
    if name == "lift_fresh" or len(devices | ({target.type} if target else set())) > 1:
        return "copies between the host and the device"
    return None


def _create_alias(tensor: Tensor) -> Tensor:
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _get_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

"""Counts of host reads, kernels and matrix-product FLOPs, on any device."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_spectral.functional.linalg.devices import DelayedRead

# The decompositions check their status on the host.
_READ_OPERATIONS = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "_unique2"}
_READ_OPERATIONS |= {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
_READ_METHODS = {"tolist", "numpy", "__array__"}


@contextlib.contextmanager
def count_calls() -> Iterator[Counter[str]]:
    """Counts "reads", "delayed reads", which wait only for an earlier step, and "kernels": all other tensor work."""
    counts, get_values = Counter(), DelayedRead.get_values

    def get_counted_values(reading: DelayedRead) -> list[float]:
        read_count, values = counts["reads"], get_values(reading)
        counts["reads"] = read_count
        counts["delayed reads"] += 1
        return values

    class MethodCounter(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            counts["reads"] += getattr(function, "__name__", "") in _READ_METHODS
            return function(*args, **(kwargs or {}))

    class OperationCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            is_metadata = function.is_view or torch.Tag.inplace_view in function.tags or name == "_unsafe_view"
            counts["reads"] += name in _READ_OPERATIONS
            counts["kernels"] += function.namespace == "aten" and not (is_metadata or "empty" in name)
            return function(*args, **(kwargs or {}))

    with mock.patch.object(DelayedRead, "get_values", get_counted_values), MethodCounter(), OperationCounter():
        yield counts


def create_flop_counter() -> FlopCounterMode:
    """torch's counter, with the in-place products that it omits."""

    def count_product(_: torch.Size, left: torch.Size, right: torch.Size, *__: object, **___: object) -> int:
        return 2 * math.prod(left) * right[-1]

    in_place_products = torch.ops.aten.addmm_, torch.ops.aten.baddbmm_
    return FlopCounterMode(display=False, custom_mapping=dict.fromkeys(in_place_products, count_product))

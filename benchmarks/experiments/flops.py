"""Counting floating-point operations. torch's own counter omits decompositions and complex arithmetic."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "dot", "vdot"}
# Textbook counts, in units of entries times the shorter side.
_DECOMPOSITIONS = {"_linalg_eigh": 9, "linalg_qr": 4, "_linalg_slogdet": 2 / 3, "linalg_cholesky_ex": 1 / 3}


class FlopCounter(TorchDispatchMode):
    """Products, convolutions and decompositions. Work that is linear in a tensor's size is not counted."""

    flops = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in _PRODUCTS:
            count = 2 * result.numel() * args[-2].shape[-1]
        elif name in _DECOMPOSITIONS:
            count = _DECOMPOSITIONS[name] * args[0].numel() * min(args[0].shape[-2:])
        elif name == "linalg_solve_triangular":
            count = result.numel() * args[0].shape[-1]
        elif name.startswith("convolution"):
            count = flop_registry[func.overloadpacket](*args, out_val=result)
        else:
            return result
        self.flops += count * (4 if torch.is_complex(args[0]) else 1)
        return result

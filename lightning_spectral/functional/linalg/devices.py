"""Cost model and capabilities of a device. Arithmetic limits a CPU; launches and synchronizations limit a GPU."""

import functools

import torch
from torch import Tensor


def is_launch_bound(device: torch.device) -> bool:
    return device.type != "cpu"


def get_batch_entries(device: torch.device) -> int:
    """The preferred number of tensor entries for one batched call on ``device``."""
    return 1 << (24 if is_launch_bound(device) else 22)


@functools.cache
def get_work_device(device: torch.device) -> torch.device:
    """The device that measures and projects tensors stored on ``device``: itself, or the CPU if it lacks float64.

    XLA accepts float64 but may compute it in float32, and the in-place updates here need views that alias.
    """
    if device.type == "xla":
        return torch.device("cpu")
    if device.type not in ("cpu", "cuda", "meta"):
        try:
            torch.ones(1, dtype=torch.float64, device=device)
        except TypeError, RuntimeError:
            return torch.device("cpu")
    return device


def get_operand_dtype(weights: Tensor) -> torch.dtype:
    """The real dtype of the products that estimate a correction of ``weights``, which are in float32 or wider.

    float16 runs on the same tensor cores as bfloat16, on more GPUs, and rounds 8 times finer.
    """
    dtype = weights.dtype.to_real()
    return torch.float16 if dtype == torch.float32 and weights.device.type in ("cuda", "xpu") else dtype


class DelayedRead:
    """A copy of a small tensor to the host, which waits only for the work that was queued before its creation."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._event = values.to("cpu", non_blocking=True), None
        if not values.is_cpu:
            self._event = torch.accelerator.current_stream(values.device).record_event()

    def get_values(self) -> list[float]:
        if self._event is not None:
            self._event.synchronize()
        return self._values.tolist()

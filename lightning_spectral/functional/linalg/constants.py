"""Constants on the device. The cache never evicts, since a captured CUDA graph keeps using their addresses."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor


def _cache_unless_tracing[**Parameters](create: Callable[Parameters, Tensor]) -> Callable[Parameters, Tensor]:
    """Under ``torch.export`` the result is a fake tensor, which later calls must not get."""
    cached: Callable[..., Tensor] = functools.cache(create)

    @functools.wraps(create)
    def get_tensor(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Tensor:
        return (create if torch.compiler.is_compiling() else cached)(*args, **kwargs)

    return get_tensor


@_cache_unless_tracing
def get_constant(values: float | tuple[float, ...], device: torch.device) -> Tensor:
    """``values`` in float64. Only the first call copies them from the host. Do not write to the result."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float64, device=device)


@_cache_unless_tracing
def get_prefix_masks(size: int, counts: tuple[int, ...], device: torch.device) -> Tensor:
    """``M (size, len(counts))`` in float64, such that ``values @ M`` sums the first ``counts[j]`` values."""
    with torch.inference_mode(False):
        limits = torch.tensor([min(count, size) for count in counts], device=device)
        return (torch.arange(size, device=device)[:, None] < limits).double()


@_cache_unless_tracing
def get_random_vectors(count: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gaussian vectors ``(count, size)``, the same in every process."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        return torch.randn(count, size, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

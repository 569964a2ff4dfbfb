"""Random numbers from a counter on the device, which a CUDA graph replays with no ``torch.Generator``."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor


def create_cpu_generator(key: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(key.encode()))


class CounterRng:
    """Each entry of a draw is ``((a + b * counter) ^ c) * d`` modulo ``2^32``, with its own random coefficients.

    ``b`` and ``d`` are odd, so an entry takes each value once in ``2^32`` draws. The coefficients depend only on
    ``key`` and the shape, so all devices draw the same values. The first draw of a shape copies them from the host.
    """

    def __init__(self, key: str, counter: int, device: torch.device) -> None:
        self._key = key
        self._coefficients: dict[tuple[int, ...], tuple[Tensor, ...]] = {}
        with torch.inference_mode(False):
            self.counter = torch.tensor(counter, dtype=torch.int32, device=device)
            self._one = torch.ones((), dtype=torch.float32, device=device)

    def draw_integers(self, shape: Sequence[int]) -> Tensor:
        """Uniform int32 values. Use their high bits: the low ones have short periods."""
        offset, increment, mask, multiplier = self._get_coefficients(tuple(shape))
        self.counter.add_(1)
        return torch.addcmul(offset, increment, self.counter).bitwise_xor_(mask).mul_(multiplier)

    def draw_signs(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Rademacher values: -1 or 1."""
        return torch.copysign(self._one, self.draw_integers(shape)).to(dtype)

    def _get_coefficients(self, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
        if shape not in self._coefficients:
            generator = create_cpu_generator(f"{self._key} {shape}")
            with torch.inference_mode(False):
                values = torch.randint(-(2**31), 2**31, (4, *shape), generator=generator, device="cpu")
                values[1::2] |= 1
                self._coefficients[shape] = values.to(self.counter).unbind()
        return self._coefficients[shape]

"""BatchNorm's running variance, which its gain depends on and which forward passes change."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class RunningVariance:
    """The buffer is only read. It is looked up each time, because moving or casting a module replaces it.

    Attributes:
        get_buffer: Returns this rank's buffer.
        shared_minimum: With several ranks, the entrywise minimum of their buffers at the last exchange. Under it the
            gain holds on every rank, and all replicas of the weight get the same correction.
    """

    get_buffer: Callable[[], Tensor]
    shared_minimum: Tensor | None = None

    def read(self) -> Tensor:
        buffer = self.get_buffer()
        return buffer if self.shared_minimum is None else buffer.minimum(self.shared_minimum.to(buffer.device))

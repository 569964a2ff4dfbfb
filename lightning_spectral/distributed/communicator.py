"""The collectives of one process group. With one rank, none of them sends anything."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Communicator:
    """Every rank of ``group`` must make the same calls.

    Args:
        device: The device of the tensors that are sent.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        self.device, self.group = device, group
        self.world_size, self.rank = (1, 0) if group is None else (group.size(), group.rank())

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's ``value``. It pickles and synchronizes with the host, so an ordinary step must not call it."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def all_gather_or_raise(self, value: Any, error: Exception | None) -> list[Any]:
        """As ``all_gather``. If any rank has an ``error``, all raise that of the first such rank."""
        values, errors = zip(*self.all_gather((value, error)), strict=True)
        for rank, any_error in enumerate(errors):
            if any_error is not None:
                raise error if error and rank == self.rank else any_error
        return list(values)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """The entrywise sum over the ranks. It may overwrite ``tensor``."""
        return self._all_reduce(tensor, "SUM")

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        """The entrywise maximum over the ranks. It may overwrite ``tensor``."""
        return self._all_reduce(tensor, "MAX")

    def all_reduce_any(self, flags: Tensor | Sequence[bool]) -> list[bool]:
        """Whether each of ``flags`` is set on any rank. It synchronizes with the device."""
        if self.world_size == 1 and not isinstance(flags, Tensor):
            return list(flags)
        return self.all_reduce_max(torch.as_tensor(flags, dtype=torch.uint8, device=self.device)).bool().tolist()

    def broadcast_(self, tensor: Tensor, source_rank: int = 0) -> None:
        """Overwrite ``tensor`` with that of ``source_rank``."""
        if self.world_size > 1:
            dist.broadcast(buffer := self._to_buffer(tensor), group=self.group, group_src=source_rank)
            if buffer is not tensor and self.rank != source_rank:
                tensor.copy_(buffer)

    def exchange(self, sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]]) -> None:
        """Run all these transfers concurrently. Each is a tensor and the peer's rank.

        Two ranks list the transfers between them in the same order. A received tensor is contiguous and on ``device``.
        """
        transfers: list[tuple[Any, Tensor, int]] = [(dist.isend, self._to_buffer(x), rank) for x, rank in sends]
        transfers += [(dist.irecv, tensor, rank) for tensor, rank in receives]
        operations = [
            dist.P2POp(kind, x, group=self.group, group_peer=rank) for kind, x, rank in transfers if x.numel()
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()

    def _all_reduce(self, tensor: Tensor, reduction: str) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor := self._to_buffer(tensor), getattr(dist.ReduceOp, reduction), self.group)
        return tensor

    def _to_buffer(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device).resolve_conj().contiguous()

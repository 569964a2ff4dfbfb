"""A step of sharded layers on the ranks that own them, with tensor transfers only and no host read."""

from collections.abc import Callable, Mapping, Sequence, Set

import torch
from torch import Tensor

from lightning_spectral.distributed.executor import BucketResult, Executor, WriteFunction, materialize_tensors
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.shards import write_weights
from lightning_spectral.operators.base import Factors

GatheredResult = tuple[Mapping[str, Tensor], Factors | LowRankProduct | None]
"""One value for each layer under each tag, and the tensors to write, if any."""
Reports = dict[str, dict[str, float]]
"""The values to log, by layer name and tag."""


class GatheredStep:
    """The other ranks could learn of an owner's outcome only by a host read, so the owner always sends a result.

    If it has none, that is the weights themselves for ``write_weights``, and zeros for any other ``write_fn``. Its
    error is deferred to the next logged step or ``raise_deferred_error``. Every rank must make the same calls.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._error: Exception | None = None
        self._tags: dict[str, list[str]] = {}

    def run(
        self,
        layers: Sequence[Layer],
        compute_fn: Callable[[Bucket, Factors], GatheredResult],
        write_fn: WriteFunction,
        due_names: Set[str],
        is_logged: bool,
    ) -> Reports:
        """Step the sharded ``layers`` that are in ``due_names``. Returns their values if ``is_logged``."""

        def compute(bucket: Bucket, factors: Factors) -> BucketResult:
            tensors = None
            try:
                scalars[bucket.key], tensors = compute_fn(bucket, factors)
            except Exception as error:
                self._error = self._error or error
            if tensors is None:
                tensors = factors if write_fn is write_weights else tuple(map(torch.zeros_like, factors))
            return BucketResult(tensors=materialize_tensors(tensors))

        scalars: dict[str, Mapping[str, Tensor]] = {}
        buckets = self._executor.run_unchecked(layers, compute, write_fn, lambda x: not due_names.isdisjoint(x.names))
        if self._executor.world_size == 1 or any(bucket.key not in self._tags for bucket in buckets):
            for tags in self._all_gather_or_raise({key: list(values) for key, values in scalars.items()}):
                self._tags |= tags
        return self._reduce_values(buckets, scalars) if is_logged and buckets else {}

    def raise_deferred_error(self) -> None:
        """Raise, on every rank, the error of an earlier step on any rank."""
        if self._tags and self._executor.all_reduce_any([self._error is not None])[0]:
            self._all_gather_or_raise({})

    def _all_gather_or_raise(self, tags: dict[str, list[str]]) -> list[dict[str, list[str]]]:
        error, self._error = self._error, None
        return self._executor.all_gather_or_raise(tags, error)

    def _reduce_values(self, buckets: Sequence[Bucket], scalars: Mapping[str, Mapping[str, Tensor]]) -> Reports:
        self.raise_deferred_error()
        columns = [(bucket, tag) for bucket in buckets for tag in self._tags[bucket.key]]
        sizes = [len(bucket.names) for bucket, _ in columns]
        values = torch.zeros(sum(sizes), dtype=torch.float64, device=buckets[0].device)
        for (bucket, tag), column in zip(columns, values.split(sizes), strict=True):
            if bucket.key in scalars:
                column.copy_(scalars[bucket.key][tag])
        keys = [(name, tag) for bucket, tag in columns for name in bucket.names]
        reports: Reports = {}
        for (name, tag), value in zip(keys, self._executor.all_reduce_sum(values).tolist(), strict=True):
            reports.setdefault(name, {})[tag] = value
        return reports

"""The interface of the work that is done on each bucket at every step."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.functional.linalg.low_rank import LowRankProduct
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.operators.base import Factors

Gradients = list[tuple[Tensor, Tensor | LowRankProduct]]
"""Parameters, each with this rank's shard of its penalty's gradient."""


class StepResult(NamedTuple):
    """One value to log for each layer under each tag, and a penalty's gradients."""

    scalars: Mapping[str, Tensor]
    gradients: Gradients


class BucketStep(ABC):
    """What a projector or a penalty does to one bucket at every step.

    The contract of graph capture: when ``prepare`` has returned the same value twice in a row, ``run`` reads nothing
    from the device, copies nothing to it, has fixed shapes, and changes only tensors, in place.
    """

    @abstractmethod
    def compute(
        self, bucket: Bucket, factors: Factors, state: BucketState
    ) -> tuple[Mapping[str, Tensor], Factors | LowRankProduct | None]:
        """The whole step on stacked ``factors``: the values to log, and the new weights or the gradients, if any."""

    @abstractmethod
    def run(self, bucket: Bucket, state: BucketState) -> StepResult:
        """The step on the bucket's own weights, between ``prepare`` and ``finish``."""

    def is_capturable(self, bucket: Bucket) -> bool:
        return True

    def prepare(self, bucket: Bucket, state: BucketState) -> Hashable | None:
        """Make the host's decisions. Returns all that ``run`` takes from them, or None if this step must be eager."""
        return True

    def finish(self, bucket: Bucket, state: BucketState) -> None:  # noqa: B027
        """Queue what the next ``prepare`` needs."""

"""The polynomial clip of sharded matrices, from all-reduced Gram matrices or thin products."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.clip import Clip
from lightning_spectral.control.polynomial_clip.clipping import clip_matrices_
from lightning_spectral.control.rounding import round_stochastically_
from lightning_spectral.distributed.communicator import Communicator
from lightning_spectral.distributed.matrix_shards import ShardBucket
from lightning_spectral.layers.bucket import disable_grad_inference_and_autocast
from lightning_spectral.layers.shards import write_weights


class ShardedClip:
    """Every rank keeps the whole state, and must make the same calls."""

    def __init__(self, clip: Clip, caps: CapTable, communicator: Communicator) -> None:
        self._clip, self._caps, self._communicator = clip, caps, communicator

    def supports(self, bucket: ShardBucket) -> bool:
        return self._clip.uses_polynomial(bucket) and bucket.parameters[0].device == bucket.device

    def run(self, bucket: ShardBucket, state: BucketState, project_gathered: Callable[[], object]) -> Tensor:
        """Clip this rank's shards in place, and return the estimates of the layers' norms.

        Args:
            project_gathered: Projects the whole matrices, which a large drop of a cap requires.
        """
        if self._caps.has_dropped(bucket):
            project_gathered()
            self._caps.clear_drops(bucket)
        with disable_grad_inference_and_autocast(bucket.device):
            self._clip.prepare(bucket, state)
            estimates = self._clip_shards(bucket, state)
            if (peaks := state.polynomial.peaks) is not None:
                # Processes that rounded differently could choose subspaces, and so collectives, of different sizes.
                peaks.copy_(self._communicator.all_reduce_max(peaks))
            self._clip.finish(bucket, state)
        return estimates

    def _clip_shards(self, bucket: ShardBucket, state: BucketState) -> Tensor:
        shards, caps, matrices = bucket.shards, self._caps.get_tensor(bucket), bucket.get_matrices()
        upcast = None if bucket.dtype == bucket.working_dtype else torch.stack(matrices).to(bucket.working_dtype)
        with shards.edit_blocks(matrices if upcast is None else upcast.unbind()) as blocks:
            estimates = clip_matrices_(
                blocks, caps, state.polynomial, shards.is_transposed, shards.reduce, max(bucket.shapes[0])
            )
        if upcast is not None:
            round_stochastically_((upcast,), bucket.dtype, state)
            write_weights(bucket.parameters, upcast.unbind())
        return estimates

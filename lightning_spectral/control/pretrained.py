"""Telling trained weights from fresh ones, before a cap rewrites them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_spectral.control.runner import BucketRunner
from lightning_spectral.distributed.executor import BucketResult
from lightning_spectral.functional.bounds.matrix import bound_matrix_norm
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.layer import Layer
from lightning_spectral.nn.patterns import format_list
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Factors
from lightning_spectral.operators.diagonal import Diagonal

MAX_EXCESS = 1.1
"""The largest bound / cap at which a trained layer is projected without ``clip_pretrained``."""

_MIN_WIDTH = 32
_MAX_EDGE_RATIO = 1.25
"""A matrix of independent entries has a norm near the Marchenko-Pastur edge, rms * (sqrt(rows) + sqrt(columns)). At
``_MIN_WIDTH`` the standard deviation is about 3%. Training adds correlations that lift the norm above the edge."""
_MAX_GAIN_SPREAD = 0.05
"""Fresh gains are equal, or have a standard deviation of 2% of their size, as in DCGAN. Training spreads them."""


class PretrainedGuard:
    """Finds the trained layers that a cap would rewrite. They get no cap until a gradient shows that they need one.

    Args:
        trained: ``ControlState.trained``.
        is_resumed: Whether the weights come from earlier steps of this run. Such layers are exempt.

    Attributes:
        deferred: Bound over cap for each such layer, by name.
    """

    def __init__(self, runner: BucketRunner, trained: Mapping[str, bool], is_resumed: Callable[[], bool]) -> None:
        self._runner, self._trained, self._is_resumed = runner, trained, is_resumed
        self.deferred: dict[str, float] = {}
        self._exempt_ids: set[str] | None = None

    def initialize_exemptions(self, layers: Iterable[Layer]) -> None:
        """Only the first call counts. It must follow the load of a checkpoint, and precede the first gradient."""
        if self._exempt_ids is None:
            is_resumed = bool(self._trained) or self._is_resumed()
            self._exempt_ids = {layer.id for layer in layers if self._trained.get(layer.id, is_resumed)}

    def exempt(self, layers: Iterable[Layer]) -> None:
        self._exempt_ids = {layer.id for layer in layers}.union(self._exempt_ids or ())

    def is_exempt(self, layer: Layer) -> bool:
        return layer.id in (self._exempt_ids or ())

    def defer_pretrained(self, layers: Sequence[Layer], excess: Mapping[str, float]) -> list[Layer]:
        """Record and return the ``layers`` that look trained and have an ``excess`` above ``MAX_EXCESS``."""
        far_over = {name for name, ratio in excess.items() if ratio > MAX_EXCESS}
        judged = [layer for layer in layers if not self.is_exempt(layer) and not far_over.isdisjoint(layer.names)]
        names = {name for name, verdict in self._runner.run(judged, _classify_weights).items() if verdict} & far_over
        self.deferred |= {name: excess[name] for name in names}
        return [layer for layer in judged if not names.isdisjoint(layer.names)]

    def describe_deferred(self, layers: Iterable[Layer]) -> list[str]:
        """The error for those of ``layers`` that are deferred, if there are any."""
        names = [name for layer in layers for name in layer.names if name in self.deferred]
        ratios = [f"{name} {self.deferred[name]:.3g}x" for name in sorted(names, key=lambda x: -self.deferred[x])]
        error = (
            f"its weights look pretrained and start far over their caps (bound / cap): {format_list(ratios)}. Lowering "
            'them would discard what they have learned. Pass max_norm="initial" to hold each layer at its present '
            "norm, or clip_pretrained=True to lower them."
        )
        return [error] if names else []


def _classify_weights(bucket: Bucket, factors: Factors) -> BucketResult:
    """Report whether each layer looks trained."""
    if isinstance(bucket.operator, Adapted):
        factors = bucket.operator.materialize(factors)[:1]
    if isinstance(bucket.operator, Diagonal):
        # One forward pass already spreads the running variance of a fresh layer.
        gains = factors[0].flatten(1) + bucket.operator.offset
        is_spread = gains.std(1, correction=0) > _MAX_GAIN_SPREAD * gains.abs().mean(1)
        verdicts = (is_spread & (gains.shape[1] >= _MIN_WIDTH)).tolist()
    else:
        verdicts = [any(map(exceeds_edge, tensors)) for tensors in zip(*factors, strict=True)]
    return BucketResult(dict(zip(bucket.names, verdicts, strict=True)))


def exceeds_edge(weight: Tensor) -> bool:
    # ICNR and constant initializations repeat rows, which is no sign of training. Equal rows have equal sums.
    sums = (torch.view_as_real(weight) if weight.is_complex() else weight).flatten(1).sum(1)
    if 2 * len(sums.unique()) <= len(sums):
        return False
    # The most nearly square matrix that keeps the order of the axes.
    row_counts = [math.prod(weight.shape[:split]) for split in range(1, weight.ndim)]
    matrix = weight.reshape(1, min(row_counts, key=lambda count: max(count, weight.numel() // count)), -1)
    _, row_count, column_count = matrix.shape
    if min(row_count, column_count) < _MIN_WIDTH:
        return False
    # A distribution with a mean, such as uniform_(0, 1), adds a rank-one term that is no sign of training either.
    # Subtracting an entry first makes a constant matrix exactly zero.
    centered = matrix - matrix[0, 0, 0]
    centered -= centered.mean()
    threshold = _MAX_EDGE_RATIO * compute_row_norms(centered.flatten(1)) * (row_count**-0.5 + column_count**-0.5)
    return bool(bound_matrix_norm(centered, threshold) > threshold > 0)

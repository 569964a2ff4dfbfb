"""Auditing a model repeatedly while it trains, on any number of ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.nn.parameter import is_lazy

from lightning_spectral.analysis.attention import audit_attention
from lightning_spectral.analysis.auditing import create_report, measure_bucket
from lightning_spectral.analysis.lipschitz import lipschitz_bound
from lightning_spectral.analysis.report import AuditReport, LayerReport
from lightning_spectral.analysis.weight_snapshot import WeightSnapshot
from lightning_spectral.distributed.executor import BucketResult, Executor
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.digest import compute_digests
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.operators.base import Factors


@dataclass
class _BucketAudit:
    """The last audit of a bucket, on the rank that owns it. Only a bucket that is being trained has a ``snapshot``."""

    step: int
    digests: list[str]
    caps: list[float | None]
    reports: dict[str, LayerReport]
    snapshot: WeightSnapshot | None = None
    update_norms: Sequence[float] = ()


class TrainingAuditor:
    """Measures a bucket again only if its weights or caps have changed. Every rank must make the same calls.

    Attributes:
        update_norms: By layer name, an estimate of the operator norm of the change between the last two audits.
    """

    def __init__(
        self, tracker: LayerTracker, executor: Executor, ks: Sequence[int], lipschitz_input_shape: Sequence[int] | None
    ) -> None:
        self.tracker, self._executor, self._ks, self._input_shape = tracker, executor, ks, lipschitz_input_shape
        self._audits: dict[str, _BucketAudit] = {}
        self.update_norms: dict[str, float] = {}
        tracker.reselect()
        errors = list(tracker.selection.errors)
        if lipschitz_input_shape and tracker.is_sharded:
            errors.append("a sharded model cannot be traced. Omit `lipschitz_input_shape`, and bound a checkpoint.")
        tracker.raise_errors(errors or tracker.find_empty_selection_errors())

    def audit_layers(self, caps: Mapping[str, float], step: int) -> AuditReport:
        """A report on the layers that ``include`` names, or else on those that an optimizer holds."""

        def audit_bucket(bucket: Bucket, factors: Factors) -> BucketResult:
            is_trained = not optimized.isdisjoint(bucket.layers)
            audit = self._audit_bucket(bucket, factors, previous.pop(bucket.key, None), caps, step, is_trained)
            self._audits[bucket.key] = audit
            update_norms = dict(zip(bucket.names, audit.update_norms, strict=False))
            return BucketResult({name: (report, update_norms.get(name)) for name, report in audit.reports.items()})

        tracker = self.tracker
        tracker.refresh_and_trace()
        optimized = set(tracker.get_optimized_layers())
        layers = [x for x in tracker.selection.layers if x in tracker.readable and (tracker.include or x in optimized)]
        # A bucket that is regrouped, or that moves to another rank, leaves no stale snapshot.
        previous, self._audits = self._audits, {}
        results = self._executor.run(layers, audit_bucket)
        self.update_norms = {name: norm for name, (_, norm) in results.items() if norm is not None}
        attention = audit_attention(tracker.model, tracker.include, tracker.exclude)
        return create_report(tracker.selection, {name: report for name, (report, _) in results.items()}, attention)

    def compute_model_scalars(self) -> dict[str, float]:
        """The whole model's ``lipschitz_bound`` if it has an input shape: NaN if a weight is not finite."""
        model = self.tracker.model
        if not self._input_shape or any(map(is_lazy, model.parameters())):
            return {}
        try:
            bound = float(lipschitz_bound(model, next(model.parameters()).new_zeros(self._input_shape)))
        except ValueError:
            if all(tensor.isfinite().all() for tensor in (*model.parameters(), *model.buffers())):
                raise
            bound = math.nan
        return {"lipschitz_bound": bound}

    def _audit_bucket(
        self,
        bucket: Bucket,
        factors: Factors,
        previous: _BucketAudit | None,
        caps: Mapping[str, float],
        step: int,
        is_trained: bool,
    ) -> _BucketAudit:
        digests, own_caps = compute_digests(bucket, factors), list(map(caps.get, bucket.names))
        if previous and (previous.digests, previous.caps) == (digests, own_caps):
            audit = _BucketAudit(step, digests, own_caps, previous.reports)
        else:
            audit = _BucketAudit(step, digests, own_caps, measure_bucket(bucket, factors, self._ks, caps))
        if previous and previous.digests == digests:
            audit.snapshot = previous.snapshot
            # Several hooks may audit at one step, and all report that step's change.
            audit.update_norms = previous.update_norms if previous.step == step else [0.0] * len(digests)
        elif previous and previous.snapshot:
            norms = previous.snapshot.estimate_update_norms(bucket.operator, factors)
            audit.update_norms = [
                0.0 if x == y else z for x, y, z in zip(digests, previous.digests, norms, strict=True)
            ]
        if is_trained and audit.snapshot is None:
            audit.snapshot = WeightSnapshot.from_factors(factors)
        return audit

"""Proving that weights are under their caps, and caching each bound by the digest of its weights."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.projectors import Projector
from lightning_spectral.control.runner import BucketRunner
from lightning_spectral.control.state import ControlState
from lightning_spectral.distributed.executor import BucketResult, Executor, has_shards
from lightning_spectral.layers.bucket import Bucket
from lightning_spectral.layers.digest import compute_digests
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.running_variance import RunningVariance
from lightning_spectral.layers.shards import is_same_view, write_weights
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Factors, require_finite

_CACHED_PROOF_COUNT = 2
"""For the trained weights, and for an average of them."""


class Proof(NamedTuple):
    """A bound on a layer's norm, and the digest of its weights if one was computed."""

    digest: str | None
    bound: float


class Certifier:
    """Weights can change in ways that no hook sees, so a cached bound is valid only for its digest.

    Each method that takes ``layers`` must be called on every rank. With no ``projector``, it only measures.
    """

    def __init__(self, runner: BucketRunner, caps: CapTable, state: ControlState, projector: Projector | None) -> None:
        self._runner, self._caps, self._state, self.projector = runner, caps, state, projector

    def measure(self, layers: Sequence[Layer]) -> dict[str, Proof]:
        """Bound ``layers`` as they are. Weights that are known to be under their caps cost only a digest."""
        return self._record(self._runner.run(layers, self._measure_bucket))

    def find_min_idle_caps(self, layers: Sequence[Layer], names: Set[str]) -> dict[str, float]:
        """``Projector.find_min_idle_caps`` for the buckets of the measured ``layers`` that hold one of ``names``."""

        def measure_bucket(bucket: Bucket, factors: Factors) -> BucketResult:
            assert self.projector is not None
            bounds = factors[0].new_tensor([self._state.bounds[name] for name in bucket.names], dtype=torch.float64)
            caps = self.projector.find_min_idle_caps(bucket, factors, bounds)
            return BucketResult(dict(zip(bucket.names, caps.tolist(), strict=True)))

        if not (names and self.projector):
            return {}
        return self._runner.run(layers, measure_bucket, is_due=lambda bucket: not names.isdisjoint(bucket.names))

    def lower(self, layers: Sequence[Layer], measured: Mapping[str, Proof]) -> None:
        """Project those of ``layers`` whose ``measured`` bound exceeds their cap."""

        def lower_bucket(bucket: Bucket, factors: Factors) -> BucketResult:
            return self._lower_bucket(bucket, factors, measured)

        self._record(self._runner.run(layers, lower_bucket, write_weights, lambda x: self._exceeds_cap(x, measured)))

    def prove_stepped(self, layers: Sequence[Layer], *, cache: bool) -> dict[str, Proof]:
        """Prove the buckets of ``layers`` that hold an unproven layer. Caching the bounds costs their digests."""

        def prove_bucket(bucket: Bucket, factors: Factors, state: BucketState) -> BucketResult:
            assert self.projector is not None
            bounds, changed = self.projector.prove_(bucket, factors, state)
            proofs = _create_proofs(bucket, compute_digests(bucket, factors) if cache else None, bounds)
            # The proof is about the shards that this rank has gathered, and their other replicas may differ.
            return BucketResult(proofs, factors if changed or has_shards(bucket.layers[0]) else None)

        unproven = self._state.unproven
        proofs = (
            self._record(self._runner.run_with_state(layers, prove_bucket, write_weights, unproven)) if unproven else {}
        )
        unproven.clear()
        return proofs

    def prove_others(self, layers: Sequence[Layer], proven: Mapping[str, Proof]) -> dict[str, Proof]:
        """Prove the buckets of ``layers`` that are not in ``proven``. Anything may have changed their weights."""
        self._runner.synchronize_replicas([layer for layer in layers if layer.id not in proven])
        return self._record(
            self._runner.run(layers, self._check_bucket, write_weights, lambda x: x.names[0] not in proven)
        )

    def prove_inactive_adapters(self, layers: Sequence[Layer]) -> None:
        """Prove ``layers`` without recording their bounds, which are those of the active adapters."""
        self._prove_versions(layers, self._runner.executor.group)

    def prove_state_dicts(self, model: nn.Module, layers: Sequence[Layer], state_dicts: Sequence[Any]) -> None:
        """Prove, in place, the weights that ``state_dicts`` hold for ``layers``, and this rank's own replicas."""
        copies, executor = find_stored_layers(model, layers, state_dicts), self._runner.executor
        if len(set(executor.all_gather(tuple(layer.names for layer in copies)))) == 1:
            self._cache(self._prove_versions(copies, executor.group))
        if executor.world_size > 1:
            # A hook may have changed the weights on one rank alone, and any rank may be the one that writes the file.
            self._prove_versions([layer for layer in (*layers, *copies) if not has_shards(layer)], None)

    def _prove_versions(self, layers: Sequence[Layer], group: ProcessGroup | None) -> dict[str, Proof]:
        """``layers`` may hold several versions of one layer. A bucket needs distinct names, so each has its own run."""
        versions = defaultdict(list)
        for layer in layers:
            versions[layer.id].append(layer)
        # Another executor keeps the plans of the selected layers.
        executor, proofs = Executor(self._runner.executor.device, group), dict[str, Proof]()
        check = self._runner.add_layer_names_to_errors(self._check_bucket)
        for distinct in itertools.zip_longest(*versions.values()):
            proofs |= executor.run(list(filter(None, distinct)), check, write_weights)
        return proofs

    def _measure_bucket(self, bucket: Bucket, factors: Factors) -> BucketResult:
        digests, caps = compute_digests(bucket, factors), None
        if all(name in self._state.caps for name in bucket.names):
            cached = {
                name: Proof(digest, self._state.proofs.get(name, {}).get(digest, float("inf")))
                for name, digest in zip(bucket.names, digests, strict=True)
            }
            if not self._exceeds_cap(bucket, cached):
                return BucketResult(cached)
            caps = self._caps.get_tensor(bucket)
        require_finite(bounds := bucket.operator.bound(factors, caps))
        return BucketResult(_create_proofs(bucket, digests, bounds))

    def _check_bucket(self, bucket: Bucket, factors: Factors) -> BucketResult:
        measured = self._measure_bucket(bucket, factors)
        return (
            self._lower_bucket(bucket, factors, measured.report)
            if self._exceeds_cap(bucket, measured.report)
            else measured
        )

    def _lower_bucket(self, bucket: Bucket, factors: Factors, measured: Mapping[str, Proof]) -> BucketResult:
        assert self.projector is not None
        bounds = self._caps.get_tensor(bucket).new_tensor([measured[name].bound for name in bucket.names])
        bounds = self.projector.lower_(bucket, factors, bounds)
        return BucketResult(_create_proofs(bucket, compute_digests(bucket, factors), bounds), factors)

    def _exceeds_cap(self, bucket: Bucket, proofs: Mapping[str, Proof]) -> bool:
        return any(proofs[name].bound > self._state.caps[name] for name in bucket.names)

    def _record(self, proofs: dict[str, Proof]) -> dict[str, Proof]:
        self._state.bounds |= {name: proof.bound for name, proof in proofs.items()}
        self._cache(proofs)
        return proofs

    def _cache(self, proofs: Mapping[str, Proof]) -> None:
        for name, (digest, bound) in proofs.items():
            if digest is not None:
                earlier = [entry for entry in self._state.proofs.get(name, {}).items() if entry[0] != digest]
                self._state.proofs[name] = dict([*earlier, (digest, bound)][-_CACHED_PROOF_COUNT:])


def _create_proofs(bucket: Bucket, digests: Sequence[str | None] | None, bounds: Tensor) -> dict[str, Proof]:
    proofs = map(Proof, digests or [None] * len(bucket.names), bounds.tolist(), strict=True)
    return dict(zip(bucket.names, proofs, strict=True))


def find_stored_layers(model: nn.Module, layers: Sequence[Layer], state_dicts: Sequence[Any]) -> list[Layer]:
    """Copies of ``layers`` on the other tensors that ``state_dicts`` hold for their weights, such as an average."""
    keys: dict[int, list[str]] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        keys.setdefault(id(value), []).append(key)
    copies = []
    for layer in layers:
        sources = (*layer.parameters, layer.variance.get_buffer()) if layer.variance else layer.parameters
        live_bases = layer.operator.get_constant_weights()
        seen: list[Sequence[Any]] = [(*sources, *live_bases)]
        for weights in state_dicts:
            # An adapter may be stored without its base, or beside an averaged or rounded copy of it.
            bases = [
                next((weights[key] for key in keys.get(id(x), ()) if _can_replace(weights.get(key), x)), x)
                for x in live_bases
            ]
            for names in zip(*(keys.get(id(source), ()) for source in sources), strict=False):
                tensors = tuple(map(weights.get, names))
                if not all(map(_can_replace, tensors, sources, strict=True)):
                    continue
                if not any(all(map(is_same_view, (*tensors, *bases), other, strict=True)) for other in seen):
                    seen.append((*tensors, *bases))
                    variance = layer.variance and RunningVariance(tensors[-1].detach)
                    copy = dataclasses.replace(layer, parameters=tensors[: len(layer.parameters)], variance=variance)
                    if isinstance(layer.operator, Adapted):
                        copy.operator = layer.operator.with_base(*bases)
                    copies.append(copy)
    return copies


def _can_replace(stored: Any, parameter: Tensor) -> bool:
    is_inexact = isinstance(stored, Tensor) and (stored.is_floating_point() or stored.is_complex())
    return is_inexact and stored.shape == parameter.shape

"""Giving each layer its cap: before the first step, when it is unfrozen, and when ``max_norm`` is assigned."""

from collections.abc import Mapping, Sequence

from lightning_spectral.control.adapters.base_check import BaseCheck
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.caps import CapRules, compute_initial_cap
from lightning_spectral.control.certifier import Certifier
from lightning_spectral.control.options import CapOptions
from lightning_spectral.control.pretrained import PretrainedGuard
from lightning_spectral.control.provisional import ProvisionalLayers, copy_weights
from lightning_spectral.control.state import ControlState
from lightning_spectral.control.training_monitor import TrainingMonitor
from lightning_spectral.distributed.executor import Executor
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.optimizers import find_stepped_before
from lightning_spectral.layers.tracker import LayerTracker


class Admission:
    """Measures each layer before its first step, sets its cap, and projects it if it starts over that.

    Attributes:
        starting_excess: Bound over cap, for each layer that was over its cap when it was admitted.
    """

    def __init__(
        self,
        options: CapOptions,
        state: ControlState,
        tracker: LayerTracker,
        monitor: TrainingMonitor,
        caps: CapTable,
        certifier: Certifier,
        guard: PretrainedGuard,
        executor: Executor,
        base_check: BaseCheck,
    ) -> None:
        self._base_check = base_check
        self._options, self._state, self._tracker, self._monitor = options, state, tracker, monitor
        self._caps, self._certifier, self.guard, self._executor = caps, certifier, guard, executor
        self.provisional = ProvisionalLayers(caps, monitor)
        self.starting_excess: dict[str, float] = {}
        self._outdated_ids: set[str] = set()
        tracker.filter_selection = lambda selection: caps.rules.narrow(selection)

    def has_admitted_all(self) -> bool:
        """Whether ``admit_layers`` has nothing to do, whatever is unfrozen."""
        layers = self._tracker.selection.layers
        name_count = self._tracker.get_or_compute("name count", lambda: sum(len(layer.names) for layer in layers))
        return len(self._state.caps) == name_count and not self._outdated_ids and not self.provisional.ids

    def allows_empty_selection(self) -> bool:
        """A schedule may start with None, or end with it."""
        return not all(self._caps.rules.capped_patterns.values())

    def apply_max_norm(self) -> bool:
        """Notice a change of ``scaling``, of ``max_norm`` or inside its dictionary. Returns whether it reselected."""
        if (self._options.max_norm, self._options.scaling) == (self._caps.rules.max_norm, self._caps.rules.scaling):
            return False
        previous, self._caps.rules = self._caps.rules, CapRules(self._options.max_norm, self._options.scaling)
        if reselects := previous.capped_patterns != self._caps.rules.capped_patterns:
            selected = self._reselect_layers()
            self.provisional.release(self.provisional.ids - selected)
            self._caps.remove_caps(self._state.caps.keys() - selected)
            if not self._monitor.in_first_batch:
                self.guard.exempt(find_stepped_before(self._tracker.get_optimizers(), self._tracker.selection.layers))
        self._outdated_ids, self.guard.deferred = set(self._state.caps), {}
        self._outdated_ids &= {layer.id for layer in self._tracker.selection.layers}
        return reselects

    def admit_layers(self) -> tuple[tuple[Layer, ...], list[Layer]]:
        """Returns the trained layers, each with a current cap, and those of them whose cap has just been lowered."""
        self.guard.initialize_exemptions(self._tracker.selection.layers)
        layers = self._monitor.get_trained_layers()
        if self.has_admitted_all():
            return layers, []
        lowered = self._update_caps([layer for layer in layers if layer.id in self._outdated_ids])
        if new := [layer for layer in (*layers, *self._find_presumed_layers()) if layer.id not in self._state.caps]:
            self._admit(new)
        return layers, lowered

    def get_admitted_layers(self) -> list[Layer]:
        """The layers that have a cap, frozen since or not."""
        layers = [x for x in self._tracker.selection.layers if x.id in self._state.caps and not x.unsupported_reason]
        # Once the first batch has started, a proof must not change a provisional layer, which may be restored.
        return [layer for layer in layers if not self.provisional.has_batch_started or self._monitor.is_trained(layer)]

    def release_frozen_gains(self, controlled: Sequence[Layer]) -> list[str]:
        """Remove the cap of each frozen gain that its running variance has raised above it. Returns their names."""
        layers = [x for x in self.get_admitted_layers() if x.variance and self._monitor.is_trained(x)]
        frozen = [layer for layer in layers if layer not in controlled]
        proofs = self._certifier.measure(frozen)
        names = [name for name, proof in proofs.items() if proof.bound > self._state.caps[name]]
        self._caps.remove_caps(names)
        self.guard.exempt(layer for layer in frozen if layer.id in names)
        return names

    def readmit_provisional_layers(self) -> None:
        """Before the first batch, start over with the layers whose weights or ``max_norm`` have been replaced."""
        if self.provisional.has_batch_started or not self.provisional.ids:
            return
        ids = self.provisional.find_overwritten_ids()
        ids = ids.union(*self._executor.all_gather(ids), self._outdated_ids & self.provisional.ids)
        for layer in self.provisional.release(ids):
            for name in () if self.guard.is_exempt(layer) else layer.names:
                self._state.initial_norms.pop(name, None)

    def _reselect_layers(self) -> set[str]:
        """Returns the names that keep their caps. A weight that gains or loses a capped part is admitted again."""
        previous = {_get_weight_key(layer): layer for layer in self._tracker.selection.layers}
        self._tracker.reselect()
        names: set[str] = set()
        for layer in self._tracker.selection.layers:
            earlier = previous.get(_get_weight_key(layer), layer)
            if earlier.grid.omitted == layer.grid.omitted:
                names.update(layer.names)
            elif self._monitor.is_trained(earlier):
                self._monitor.mark_trained([layer])  # Its `id` may be new.
        return names

    def _update_caps(self, layers: Sequence[Layer]) -> list[Layer]:
        """A frozen layer is not among ``layers``: it keeps its cap, and so its weights, until it is trained again."""
        if not layers:
            return []
        self._outdated_ids.difference_update(layer.id for layer in layers)
        caps, previous, rules = self._state.caps, dict(self._state.caps), self._caps.get_rules(layers)
        self._caps.set_caps(layers)
        self._tracker.raise_errors(self._base_check.find_errors(layers))
        for layer in layers:
            is_unmeasured = any("initial" in rules[x] and x not in self._state.initial_norms for x in layer.names)
            if is_unmeasured or (self._monitor.in_first_batch and not self.guard.is_exempt(layer)):
                self._caps.remove_caps(layer.names)
        return [x for x in layers if x.id in caps and any(caps[name] < previous[name] for name in x.names)]

    def _find_presumed_layers(self) -> list[Layer]:
        candidates = self._monitor.get_candidate_layers() if self._monitor.in_first_batch else ()
        return [
            x for x in candidates if x.id not in self._state.trained and self.guard.deferred.keys().isdisjoint(x.names)
        ]

    def _admit(self, layers: Sequence[Layer]) -> None:
        state, rules = self._state, self._caps.get_rules(layers)
        self._outdated_ids -= rules.keys()
        self._caps.set_caps(layers)
        if errors := self._base_check.find_errors(layers):
            self._caps.remove_caps(rules)
            self._tracker.raise_errors(errors)
        measured = self._certifier.measure(layers)
        unmeasured = {name for name, caps in rules.items() if "initial" in caps and name not in state.initial_norms}
        min_caps = self._certifier.find_min_idle_caps(layers, unmeasured)
        for layer in layers:
            for name in (name for name in layer.names if name in unmeasured):
                state.initial_norms[name] = max(compute_initial_cap(layer, state.bounds[name]), min_caps.get(name, 0))
        self._caps.set_caps(layers)
        excess = {
            name: state.bounds[name] / state.caps[name] for name in rules if state.bounds[name] > state.caps[name]
        }
        self.starting_excess |= excess
        originals = {}
        if self._certifier.projector and excess:
            layers = self._defer_pretrained(layers, excess)
            over_cap = [layer for layer in layers if not excess.keys().isdisjoint(layer.names)]
            originals = {layer: copy_weights(layer) for layer in over_cap if not self._monitor.is_trained(layer)}
            # A run that was saved between two proofs resumes exactly only if it has no further one here.
            self._certifier.lower([layer for layer in layers if layer.id not in state.unproven], measured)
        for layer in layers:
            self._monitor.refresh_checksum(layer)
            if not self._monitor.is_trained(layer):
                self.provisional.add(layer, originals.get(layer))

    def _defer_pretrained(self, layers: Sequence[Layer], excess: Mapping[str, float]) -> Sequence[Layer]:
        """``layers`` without the pretrained ones that are far over their caps. Raises if one of those is trained."""
        deferred = [] if self._options.clip_pretrained else self.guard.defer_pretrained(layers, excess)
        if any(map(self._monitor.is_trained, deferred)):
            self._caps.remove_caps(name for layer in layers for name in layer.names)
            self._state.trained.update((layer.id, False) for layer in deferred)
            self._monitor.in_first_batch = False
            self.provisional.release(self.provisional.ids)
            self._tracker.raise_errors(self.guard.describe_deferred(filter(self._monitor.is_trained, deferred)))
        self._caps.remove_caps(name for layer in deferred for name in layer.names)
        return [layer for layer in layers if layer not in deferred]


def _get_weight_key(layer: Layer) -> tuple[object, ...]:
    return layer.paths[0], *map(id, layer.parameters)

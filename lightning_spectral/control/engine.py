"""The stages of a training step. ``SpectralController`` and the Lightning callbacks only decide when each one runs.

In order: ``begin_batch``, (forward and backward), ``detect_gradients``, ``penalty_gradients``, ``begin_step``,
(the optimizer's step), ``record_step``, ``detect_unreported_updates``, ``end_first_batch``, ``finish_step``. The last
one projects the weights and proves them if that is due. Every rank must make the same calls.
"""

import contextlib
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from lightning_spectral.control.adapters.base_check import BaseCheck
from lightning_spectral.control.adapters.projector import AdapterProjector
from lightning_spectral.control.admission import Admission
from lightning_spectral.control.attention.limiter import AttentionLimiter
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.caps import ZERO_LAYER_CAP, CapRules
from lightning_spectral.control.certifier import Certifier, Proof
from lightning_spectral.control.clip import Clip
from lightning_spectral.control.closures import StepArguments
from lightning_spectral.control.gathered_step import Reports
from lightning_spectral.control.gradient_projection.stage import GradientProjection
from lightning_spectral.control.loop import TrainingLoop
from lightning_spectral.control.options import NO_NORM_CAP, CapOptions, KyFanOptions
from lightning_spectral.control.penalties import KyFanPenalty, MomentPenalty, Penalty
from lightning_spectral.control.penalty_gradients import PenaltyGradients, PenaltyStep
from lightning_spectral.control.pretrained import PretrainedGuard
from lightning_spectral.control.projectors import Projector
from lightning_spectral.control.rescale import MomentRescale
from lightning_spectral.control.runner import BucketRunner
from lightning_spectral.control.sharded_clip import ShardedClip
from lightning_spectral.control.state import ControlState
from lightning_spectral.control.step import Gradients
from lightning_spectral.control.step_runner import StepRunner
from lightning_spectral.control.summary import format_names, format_summary
from lightning_spectral.control.training_monitor import TrainingMonitor
from lightning_spectral.control.update_limit.limiter import UpdateLimiter
from lightning_spectral.distributed.executor import Executor
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.layer_options import LayerOptions
from lightning_spectral.layers.optimizers import (
    create_iterate_layer,
    find_copied_layers,
    get_optimizer_layout,
    get_second_iterates,
)
from lightning_spectral.layers.stack_tags import reduce_stack_scalars
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn.patterns import format_list

_NORM_CAP_OPTIONS = ("max_update", "project_gradients", "split", "include_normalization")


class ControlEngine:
    """Controls one model for one run of a loop. All that outlasts it is in ``options`` and ``state``.

    It has either a ``projector`` or a ``penalty``. With ``CapOptions`` it also has an ``admission`` and a certifier.

    Args:
        owner: The class name that messages start with.

    Raises:
        ValueError: With every reason why the model cannot be controlled. No weight has been read or changed then.
    """

    def __init__(
        self,
        owner: str,
        model: nn.Module,
        loop: TrainingLoop,
        executor: Executor,
        options: CapOptions | KyFanOptions,
        state: ControlState,
    ) -> None:
        self.options, self.state, self.executor, self._loop = options, state, executor, loop
        patterns = options.include or (), options.exclude
        layer_options = LayerOptions.parse(options.split, options.include_normalization)
        self.tracker = LayerTracker(owner, model, loop.get_optimizers, *patterns, state.unproven, layer_options)
        self.monitor = TrainingMonitor(self.tracker, executor, state.trained, self._get_unsupported_reason)
        self._runner = BucketRunner(self.tracker, executor, state.layers, loop.get_penalty_strengths)
        self.penalty_gradients = PenaltyGradients(self.update_controlled_layers, self._compute_penalty_gradients)
        self.projector: Projector | None = None
        self.penalty: Penalty | None = None
        self.admission: Admission | None = None
        self._limiter: UpdateLimiter | None = None
        self._gradient_projection: GradientProjection | None = None
        self._attention: AttentionLimiter | None = None
        caps = None
        if isinstance(options, KyFanOptions):
            self.penalty = KyFanPenalty(options)
        else:
            caps = CapTable(CapRules(options.max_norm, options.scaling), state)
            state.starting_max_norm = state.starting_max_norm or caps.rules.max_norm
            if options.mode == "penalty":
                self.penalty = MomentPenalty(caps, options)
            else:
                self.projector = (Clip if options.mode == "clip" else MomentRescale)(caps, options)
            if isinstance(self.projector, Clip):
                self._runner.sharded_clip = ShardedClip(self.projector, caps, executor)
                self._gradient_projection = GradientProjection(
                    options, self.projector, caps, self.tracker, self._runner, self.update_controlled_layers, self._warn
                )
            self.projector = self.projector and AdapterProjector(self.projector, caps, options)
            self._certifier = Certifier(self._runner, caps, state, self.projector)
            self._limiter = UpdateLimiter(self.tracker, self._runner, options, caps, self._warn)
            if options.max_attention_logit is not None:
                self._attention = AttentionLimiter(self.tracker, loop, executor, options, state, self._warn)
            guard = PretrainedGuard(self._runner, state.trained, loop.is_resumed)
            base_check = BaseCheck(self._runner, caps, state)
            self.admission = Admission(
                options, state, self.tracker, self.monitor, caps, self._certifier, guard, executor, base_check
            )
        if self.penalty:
            state.unproven.clear()
        self.trackers = [self.tracker, self._attention.tracker] if self._attention else [self.tracker]
        step = PenaltyStep(self.penalty) if self.penalty else self.projector
        assert step is not None
        self._steps = StepRunner(step, self._runner, options, caps, self._warn)
        self._unprojected_ids: set[str] = set()
        self._iterates: dict[int, Tensor] = {}
        self._reports: Reports = {}
        self._has_stepped = False
        self._refreshed_at: object = None
        self._hooks = contextlib.ExitStack()
        self.tracker.reselect()
        self._validate()
        if self.projector:
            for module in {x.module for x in self.tracker.selection.layers if any(map(is_lazy, x.parameters))}:
                self._admit_when_materialized(module)

    def start(self) -> None:
        """Admit the layers, and print which ones are controlled."""
        if self._attention:
            self._attention.reset_before_first_batch()
        self.update_controlled_layers()
        if self._attention:
            self._prove_attention()
            self._loop.print(self._attention.format_summary())
            if isinstance(self.options, CapOptions) and self.options.max_norm == NO_NORM_CAP:
                if names := [name for name in _NORM_CAP_OPTIONS if getattr(self.options, name)]:
                    self._warn(f"has no `max_norm`, without which {names} have no effect.")
                return
        action, notes = "penalises", {}
        if self.admission and isinstance(self.options, CapOptions):
            scaling = "" if self.options.scaling == "none" else f", scaling={self.options.scaling!r}"
            action = f"({self.options.mode}, max_norm={self.options.max_norm!r}{scaling}) controls"
            excess = sorted(self.admission.starting_excess.items(), key=lambda entry: -entry[1])
            zero = [name for name in self.state.caps if self.state.initial_norms.get(name) == 0]
            notes["over the cap at the start (bound / cap)"] = [f"{name} {max(x, 1.01):.3g}x" for name, x in excess]
            notes[f"zero at the start, so capped at {ZERO_LAYER_CAP:g}"] = zero
            notes["pretrained and far over the cap, so refused if they get a gradient"] = [
                *self.admission.guard.deferred
            ]
        self.monitor.register_gradient_hooks()
        self._loop.print(format_summary(self.tracker, action, notes))
        if not self.tracker.get_optimized_layers():
            self._warn(
                "controls no layer: `include`, `exclude` and `max_norm` select only frozen layers, or none. "
                "It has no effect until a selected layer is trained."
            )

    def update_controlled_layers(self) -> tuple[Layer, ...]:
        """Return the layers to project or penalize now, after admitting any new one, which may lower its weights."""
        if not self.admission:
            return self.monitor.get_trained_layers()
        self._apply_max_norm()
        layers, lowered = self.admission.admit_layers()
        self._mark_changed({layer.id for layer in lowered})
        return layers

    def begin_batch(self, epoch: int = 0) -> None:
        # Layers can be added at the start of an epoch, or with a parameter group.
        occasion = (epoch, get_optimizer_layout(self._loop.get_optimizers()))
        if occasion != self._refreshed_at or self.tracker.has_new_frozen_factors():
            self._refreshed_at = occasion
            for tracker in self.trackers:
                tracker.refresh()
        self.tracker.refresh_adapters()
        proves_attention = self._attention and self._attention.reset_before_first_batch()
        if self.admission:
            self._apply_max_norm()
            self.admission.readmit_provisional_layers()
            self.admit_new_layers()
            self.admission.provisional.has_batch_started = True
        if proves_attention:
            self._prove_attention()
        self.monitor.register_gradient_hooks()
        verifies = (self.state.step_count + 1) % self.options.certify_every == 0
        self.monitor.begin_batch(epoch, calls_step_hooks=self._loop.calls_step_hooks(), verifies=verifies)
        if self._attention:
            self._attention.begin_batch(epoch, calls_step_hooks=self._loop.calls_step_hooks(), verifies=verifies)

    def detect_gradients(self, *, on_any_rank: bool = False) -> None:
        """Start to control the layers that have their first gradient. ``on_any_rank`` allows for unreduced ones."""
        self.tracker.refresh_adapters()
        if self.monitor.detect_gradients(on_any_rank=on_any_rank):
            self.update_controlled_layers()
        if self._attention:
            self._attention.detect_gradients(on_any_rank=on_any_rank)

    def admit_new_layers(self) -> None:
        if self.admission and not self.admission.has_admitted_all():
            self.update_controlled_layers()

    def begin_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> StepArguments | None:
        """A step pre-hook for any optimizer. It projects the gradients, and copies the weights for ``max_update``."""
        arguments = self._gradient_projection.begin_step(optimizer, args, kwargs) if self._gradient_projection else None
        if not self._limiter:
            return arguments
        args, kwargs = arguments or (args, kwargs)
        return self._limiter.begin_step(optimizer, args, kwargs, self._admit_stepped_layers) or arguments

    def record_step(self, optimizer: Optimizer) -> None:
        """``optimizer`` has taken a step. It may be one that holds none of the selected layers."""
        if self._limiter:
            self._limiter.end_step(optimizer)
        self._apply_max_norm()
        self.penalty_gradients.reset(optimizer)
        if self._gradient_projection:
            self._gradient_projection.end_step(optimizer)
        if ids := self.monitor.record_step(self.tracker.find_stepped_ids(optimizer)):
            self._mark_changed(ids)
            self._has_stepped = True
            self._iterates |= get_second_iterates(optimizer)
        if self._attention:
            self._has_stepped |= self._attention.record_step(optimizer)

    def detect_unreported_updates(self) -> None:
        """Find the layers that this batch has updated with no call of ``record_step``."""
        if self._attention:
            self._has_stepped |= self._attention.detect_unreported_updates()
        layers = self.monitor.find_unreported_updates()
        if layers and self.projector:
            if self._limiter and any(map(self.monitor.is_trained, layers)):
                self._limiter.warn_of_unreported_updates()
            self.monitor.mark_trained(layers)
            self._mark_changed({layer.id for layer in layers})
            self._has_stepped = True
        elif layers and not (self._steps.is_in_user_graph or any(map(self.penalty_gradients.is_applied_to, layers))):
            self._warn(
                "cannot add its penalty to an update that runs no Python hook, such as a replayed CUDA graph. "
                "Use manual_backward and optimizer.step, or write the penalty into the loss."
            )

    def end_first_batch(self) -> None:
        """Release the layers that were presumed to be trained and were not. Later calls do nothing."""
        if not self.monitor.in_first_batch:
            return
        self.update_controlled_layers()
        if names := [name for layer in self.monitor.end_first_batch() for name in layer.names]:
            owner = self.tracker.owner
            self._loop.print(f"{owner} leaves these layers unchanged until they get a gradient: {format_names(names)}")
        if self._attention:
            self._attention.monitor.end_first_batch()
        self.release_untrained_layers()

    def finish_step(self) -> None:
        """Project the weights that have been stepped, log, and prove them every ``certify_every`` steps."""
        if not self._has_stepped:
            return
        self.project_weights()
        self.state.step_count, self._has_stepped = self.state.step_count + 1, False
        reports, self._reports = self._reports, {}
        if self._limiter and self._loop.should_log(self.state.step_count):
            self._limiter.add_limited_fractions(reports)
        self._log(reports)
        if self.state.step_count % self.options.certify_every == 0:
            self.check_penalized_weights()
            if self.projector:
                self.tracker.refresh()
                self._log_proofs(self._prove_stepped(cache=False))
                self._prove_attention()

    def check_penalized_weights(self) -> None:
        """Raise if they are not finite, and make them identical on all ranks. Under a cap, a proof does both."""
        if self.penalty:
            layers = list(filter(self.monitor.is_trained, self.tracker.selection.layers))
            self._runner.raise_if_non_finite(layers)
            self._runner.synchronize_replicas(layers)

    def project_weights(self) -> None:
        """The cheap, unproven projection of the layers that have changed since the last one."""
        if self._unprojected_ids:
            layers, is_logged = self.update_controlled_layers(), self._loop.should_log(self.state.step_count + 1)
            self._reports |= self._steps.run(layers, self._unprojected_ids, is_logged)[0]
            self._project_iterates(layers)
        if self._attention:
            self._reports |= self._attention.project(self._loop.should_log(self.state.step_count + 1))

    def prove_stepped_layers(self) -> None:
        """Prove the layers that have been stepped since their last proof."""
        if self.projector:
            self.tracker.refresh()
            self._log_proofs(self._prove_stepped(cache=True))
            self._prove_attention()

    def prove_all_layers(self) -> None:
        """Prove every layer that has a cap. One that is unchanged since its last proof costs only a digest."""
        if not (self.projector and self.admission):
            return
        self.tracker.refresh_and_trace()
        adapters, admitted = self.tracker.adapters, self.admission.get_admitted_layers()
        self._certifier.prove_inactive_adapters(adapters.find_inactive(admitted))
        adapters.remove_superseded(admitted)
        proofs = self._prove_stepped(cache=True)
        has_stepped, layers = bool(proofs), self.update_controlled_layers()
        controlled = set(layers)
        for group in (layers, [layer for layer in self.admission.get_admitted_layers() if layer not in controlled]):
            proofs |= self._certifier.prove_others(group, proofs)
        self._log_proofs(proofs if has_stepped else {})
        self._prove_attention()

    def prove_state_dicts(self, state_dicts: Sequence[Any]) -> None:
        """Prove, in place, the other versions of the weights that ``state_dicts`` hold, such as their average."""
        while self.projector and self.admission:
            layers = self.admission.get_admitted_layers()
            layers = [*self.tracker.adapters.find_inactive(layers), *layers]
            self._certifier.prove_state_dicts(self.tracker.model, layers, state_dicts)
            if not (self._attention and self._attention.prove_state_dicts(state_dicts)):
                return

    def measure_all_layers(self) -> None:
        """Update ``state.bounds`` and change no weight."""
        if self.admission:
            self.tracker.refresh_and_trace()
            self.update_controlled_layers()
            self._certifier.measure(self.admission.get_admitted_layers())

    def raise_if_pretrained_unproven(self) -> None:
        """Before the first batch ends, nothing shows that a pretrained layer far over its cap may stay unproven."""
        if self.admission and self.monitor.in_first_batch:
            self.tracker.raise_errors(self.admission.guard.describe_deferred(self.tracker.selection.layers))

    def release_untrained_layers(self) -> None:
        """Give each layer that is not known to be trained its original weights. It involves no other rank."""
        self.monitor.in_first_batch = False
        if self._attention:
            self._attention.release_untrained()
        if self.admission:
            self.admission.provisional.release_untrained()

    def warn_if_idle(self) -> None:
        if not any(self.state.trained.values()):
            self._warn(
                "controlled no layer in this fit: none of the selected layers was trained. "
                "Check `include`, `exclude` and which layers get gradients."
            )

    def remove_hooks(self) -> None:
        self._hooks.close()
        self.monitor.remove_gradient_hooks()
        if self._attention:
            self._attention.monitor.remove_gradient_hooks()

    def close(self) -> None:
        """Remove every hook from the model, and every reference to it from ``state``."""
        self.remove_hooks()
        self._steps.release_graphs()
        if self._attention:
            self._attention.release_graphs()
        if self._limiter:
            self._limiter.release_memory()
        if self._gradient_projection:
            self._gradient_projection.steps.release_graphs()
        self.state.layers.release_buckets()

    def _validate(self) -> None:
        tracker = self.tracker
        errors = tracker.selection.errors + self.monitor.find_unsupported_errors(tracker.get_optimized_layers())
        for optimizer in self._loop.get_optimizers():
            if copied := find_copied_layers(optimizer, tracker.model, tracker.selection.layers):
                errors.append(
                    f"{type(optimizer).__name__} steps copies of the weights of "
                    f"{format_list([repr(layer.id) for layer in copied])}, which cannot be controlled. Use an "
                    "optimizer that holds the model's own parameters, or leave these layers out with `exclude`."
                )
            if self.penalty and isinstance(optimizer, LBFGS) and optimizer.defaults["line_search_fn"]:
                errors.append(
                    "LBFGS's line search reads the loss, to which the penalty is not added. "
                    "Pass line_search_fn=None, or write the penalty into the loss."
                )
        errors += self._limiter.find_errors(self._loop.get_optimizers()) if self._limiter else []
        errors += self._gradient_projection.find_errors() if self._gradient_projection else []
        errors += self._attention.find_errors() if self._attention else []
        tracker.raise_errors([*dict.fromkeys(errors + [x for y in self.trackers for x in self._loop.find_errors(y)])])
        if not (self.admission and self.admission.allows_empty_selection()):
            tracker.raise_errors(tracker.find_empty_selection_errors())

    def _get_unsupported_reason(self, layer: Layer) -> str | None:
        is_sparse = self.penalty and getattr(layer.module, "sparse", None) is True
        return "its gradient is sparse, and a penalty's is not" if is_sparse else layer.unsupported_reason

    def _apply_max_norm(self) -> None:
        if self.admission and self.admission.apply_max_norm():
            self._validate()

    def _admit_when_materialized(self, module: nn.Module) -> None:
        @torch.compiler.disable
        def admit(called: nn.Module, _: Any) -> None:
            if called is module:
                handle.remove()
                self.update_controlled_layers()

        handle = self._hooks.enter_context(module.register_forward_pre_hook(admit))

    def _admit_stepped_layers(self, ids: Set[str]) -> tuple[Layer, ...]:
        self.monitor.detect_gradients(ids)
        return self.update_controlled_layers()

    def _mark_changed(self, ids: Set[str]) -> None:
        if self.projector:
            self.state.unproven.update(ids)
            self._unprojected_ids.update(ids)

    def _project_iterates(self, layers: tuple[Layer, ...]) -> None:
        """Project the second iterate that a schedule-free optimizer keeps of each changed layer, which ends a step."""
        due_ids, self._unprojected_ids, iterates = self._unprojected_ids, set(), self._iterates
        if due_ids and iterates:
            copies = self.tracker.get_or_compute(
                ("iterates", layers, *map(id, iterates.values())),
                lambda: {
                    x.id: create_iterate_layer(x, iterates) for x in layers if iterates.keys() & map(id, x.parameters)
                },
            )
            self._steps.run(list(copies.values()), {copy.id for key, copy in copies.items() if key in due_ids}, False)

    def _prove_stepped(self, *, cache: bool) -> dict[str, Proof]:
        assert self.admission is not None
        if self._attention:
            self._attention.reset_before_first_batch()
        self._apply_max_norm()
        self.admission.readmit_provisional_layers()
        layers = self.update_controlled_layers()
        self._project_iterates(layers)
        if names := self.admission.release_frozen_gains(layers):
            self._warn(
                f"no longer caps {format_names(names)}: the weight is frozen, and the running variance has raised the "
                "gain above its cap. Put a frozen BatchNorm in evaluation mode, so that its variance is frozen too."
            )
        return self._certifier.prove_stepped(layers, cache=cache)

    def _prove_attention(self) -> None:
        """It follows the proofs of the norms, and repeats them after a scaling, whose rounding could raise a norm."""
        if self._attention and self.admission:
            previous = self.state.attention_bounds
            while self._attention.prove():
                self._certifier.prove_others(self.admission.get_admitted_layers(), {})
            if self.state.step_count and self.state.attention_bounds != previous:
                self._log(self._attention.get_proof_reports())

    def _compute_penalty_gradients(self, parameter_ids: set[int]) -> Gradients:
        layers, is_logged = self.update_controlled_layers(), self._loop.should_log(self._loop.get_logger_step())
        reports, gradients = self._steps.run(layers, self.tracker.find_layer_ids(frozenset(parameter_ids)), is_logged)
        self._log(reports)
        return [pair for pair in gradients if id(pair[0]) in parameter_ids]

    def _log_proofs(self, proofs: Mapping[str, Proof]) -> None:
        self._log({name: {"bound": proof.bound, "cap": self.state.caps[name]} for name, proof in proofs.items()})

    def _log(self, reports: Reports) -> None:
        prefix = "moment_sharp" if self.admission else "ky_fan"
        if scalars := {f"{name}/{tag}": x for name, report in reports.items() for tag, x in report.items()}:
            self._loop.log_scalars({f"{prefix}/{x}": y for x, y in reduce_stack_scalars(scalars, self.tracker).items()})

    def _warn(self, message: str) -> None:
        if self.executor.rank == 0:
            warnings.warn(f"{self.tracker.owner} {message}", stacklevel=2)

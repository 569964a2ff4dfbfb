"""Which attention layers ``max_attention_logit`` scales, and when."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_spectral.analysis.attention import BOUND_TAG
from lightning_spectral.control.attention.scaling import bound_heads, lower_heads_, project_heads_
from lightning_spectral.control.certifier import find_stored_layers
from lightning_spectral.control.cuda_graph import is_capturing_user_graph
from lightning_spectral.control.gathered_step import Reports
from lightning_spectral.control.graph_cache import GraphCache
from lightning_spectral.control.loop import TrainingLoop
from lightning_spectral.control.options import CapOptions
from lightning_spectral.control.pretrained import MAX_EXCESS, exceeds_edge
from lightning_spectral.control.provisional import ProvisionalLayer, copy_weights
from lightning_spectral.control.state import ControlState
from lightning_spectral.control.summary import format_names
from lightning_spectral.control.training_monitor import TrainingMonitor
from lightning_spectral.distributed.communicator import Communicator
from lightning_spectral.distributed.executor import Executor
from lightning_spectral.distributed.replicas import synchronize_replicas
from lightning_spectral.functional.linalg.devices import get_work_device
from lightning_spectral.layers.attention.bucket import AttentionBucket, create_attention_buckets
from lightning_spectral.layers.attention.layer import AttentionLayer, Projection
from lightning_spectral.layers.attention.selection import AttentionSelection, select_attention
from lightning_spectral.layers.bucket import disable_grad_and_autocast
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.optimizers import get_second_iterates
from lightning_spectral.layers.selection import LayerSelection
from lightning_spectral.layers.shards import gather_full_tensor, is_sharded
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn.patterns import format_list
from lightning_spectral.operators.dense import Dense

_USER_GRAPH_BUCKETS: list[AttentionBucket] = []
"""A user's graph holds the addresses of their tensors, and may be replayed at any later time."""


class AttentionLimiter:
    """Holds every trained attention's logit bound under ``max_attention_logit``. Every rank makes the same calls.

    Attributes:
        tracker: Its selection has one ``Layer`` for each parameter that an attention's logits depend on.
        monitor: Which of those parameters are trained. ``ControlState.trained`` stores its findings.
    """

    def __init__(
        self,
        norm_tracker: LayerTracker,
        loop: TrainingLoop,
        executor: Executor,
        options: CapOptions,
        state: ControlState,
        warn: Callable[[str], None],
    ) -> None:
        assert options.max_attention_logit is not None
        self._limit, self._options, self._state = options.max_attention_logit, options, state
        self._loop, self._executor, self._graphs = loop, executor, GraphCache(warn)
        # The pattern skips the selection of weight matrices, which the filter replaces.
        self.tracker = LayerTracker(norm_tracker.owner, norm_tracker.model, loop.get_optimizers, (), ("*",), set())
        self.tracker.filter_selection = lambda _: self._select_parameters()
        self.monitor = TrainingMonitor(self.tracker, executor, state.trained, lambda x: x.unsupported_reason)
        self._selection = AttentionSelection()
        self._parameter_layers: dict[int, Layer] = {}
        self._provisional: list[ProvisionalLayer] = []
        self._admitted_names: set[str] = set()
        self._stepped_ids: set[str] = set()
        self._trained_ids: set[str] = set()
        self._iterates: dict[int, Tensor] = {}
        self._has_batch_started = False
        self.tracker.reselect()

    def find_errors(self) -> list[str]:
        optimized = self.tracker.get_optimized_layers()
        if errors := self.monitor.find_unsupported_errors(optimized) + self._find_unscalable_errors(optimized):
            return errors
        if not self._selection.layers:
            return [
                "`max_attention_logit` finds no attention. Check `include` and `exclude`, or see `register_attention`."
            ]
        if not (optimized or self._options.include):
            return [
                "`max_attention_logit` has no effect, since every query and key projection is frozen. Name those to be "
                "unfrozen later in `include`."
            ]
        return []

    def format_summary(self) -> str:
        names = [name for bucket in self._get_buckets() for name in bucket.names]
        lines = [f"{self.tracker.owner} holds attention logits under {self._limit:g} in: {format_names(names)}"]
        others = [x.name for x in self._selection.layers if x.name not in names] + [*self._selection.unsupported]
        return "\n".join(lines + [f"  not trained, so not limited: {format_names(others)}"] * bool(others))

    def reset_before_first_batch(self) -> bool:
        """Undo the provisional scaling and check the weights, which may have been replaced. Returns whether it did.

        It precedes the norm cap's own check for replaced weights, to which the scaling would look like one.
        """
        if resets := self.monitor.in_first_batch and not self._has_batch_started:
            self._restore_untrained()
            self.tracker.reselect()
            is_resumed, trained = self._loop.is_resumed(), self._state.trained
            self._admitted_names = {
                layer.name
                for layer in self._selection.layers
                if any(trained.get(x.id, is_resumed) for x in self._get_parameter_layers(layer.parameters))
            }
            self._admit()
            self.monitor.register_gradient_hooks()
        return resets

    def begin_batch(self, epoch: int, *, calls_step_hooks: bool, verifies: bool) -> None:
        self._has_batch_started = True
        self._admit()
        self.monitor.register_gradient_hooks()
        self.monitor.begin_batch(epoch, calls_step_hooks=calls_step_hooks, verifies=verifies)

    def detect_gradients(self, *, on_any_rank: bool) -> None:
        if self.monitor.detect_gradients(on_any_rank=on_any_rank):
            self._raise_if_pretrained()

    def record_step(self, optimizer: Optimizer) -> bool:
        """Returns whether ``optimizer`` has stepped a trained parameter of an attention."""
        if ids := self.monitor.record_step(self.tracker.find_stepped_ids(optimizer)):
            self._stepped_ids |= ids
            self._trained_ids |= ids
            self._iterates |= get_second_iterates(optimizer)
        return bool(ids)

    def detect_unreported_updates(self) -> bool:
        self.monitor.mark_trained(layers := self.monitor.find_unreported_updates())
        self._stepped_ids.update(layer.id for layer in layers)
        self._trained_ids |= self._stepped_ids
        return bool(layers)

    def release_untrained(self) -> None:
        """Give the parameters that are not known to be trained their original values. It involves no other rank."""
        self.monitor.in_first_batch = False
        for name in self._restore_untrained():
            self._state.attention_bounds.pop(name, None)

    def project(self, is_logged: bool) -> Reports:
        """The unproven scaling of the buckets that have been stepped since the last one."""
        if not (stepped_ids := frozenset(self._stepped_ids)):
            return {}
        buckets = self._get_buckets()

        def find_due_buckets() -> tuple[Any, ...]:
            due = [x for x in buckets if any(y.id in stepped_ids for y in self._get_parameter_layers(x.parameters))]
            # A schedule-free optimizer's second iterate would otherwise grow without limit.
            layers = [y for x in due for y in x.layers if self._iterates.keys() & map(id, y.parameters)]
            return *create_attention_buckets(x.replace_parameters(self._iterates) for x in layers), *due

        def find_deferred_ids() -> set[str]:
            covered = {id(parameter) for bucket in buckets for parameter in bucket.parameters}
            return {layer.id for key, layer in self._parameter_layers.items() if key not in covered}

        due = self.tracker.get_or_compute((buckets, stepped_ids, *map(id, self._iterates.values())), find_due_buckets)
        # An attention whose projections `toggle_optimizer` has frozen stays due until the batch ends.
        self._stepped_ids &= self.tracker.get_or_compute(("deferred", buckets), find_deferred_ids)
        tasks: list[Any] = [functools.partial(project_heads_, bucket, self._limit) for bucket in due]
        results: Any = None
        if is_capturing_user_graph():
            is_logged = False
            _USER_GRAPH_BUCKETS.extend(due)
        elif due and self._options.cuda_graph and not self.tracker.is_sharded:
            results = self._graphs.replay(due, self._limit, lambda: tasks)
        results = results or [task() for task in tasks]
        if not is_logged:
            return {}
        estimates = [zip(x.names, y.tolist(), strict=True) for x, y in zip(due, results, strict=True)]
        return {name: {"attention_logit_estimate": value} for pairs in estimates for name, value in pairs}

    def prove(self) -> bool:
        """Prove the bounds, and record them in ``ControlState.attention_bounds``. Returns whether a weight changed."""
        self.tracker.refresh()
        self.monitor.detect_gradients(on_any_rank=True)
        self._admit()
        has_changed, proven = False, dict[str, float]()
        for bucket in self._get_buckets():
            layers = self._get_parameter_layers(bucket.parameters)
            replicas = [x for x in layers if self.monitor.is_trained(x) and not is_sharded(x.parameters[0])]
            synchronize_replicas(self._executor, replicas)
            bounds = bound_heads(bucket, self._executor)
            if bounds.max() > self._limit:
                presumed = layers if self.monitor.in_first_batch else ()
                originals = {x: copy_weights(x) for x in presumed if not self.monitor.is_trained(x)}
                bounds, has_changed = lower_heads_(bucket, bounds, self._limit, self._executor), True
                self._provisional += [ProvisionalLayer(*entry) for entry in originals.items()]
                for layer in layers:
                    self.monitor.refresh_checksum(layer)
            proven |= zip(bucket.names, bounds.amax((1, 2)).tolist(), strict=True)
        self._state.attention_bounds = proven
        return has_changed

    def get_proof_reports(self) -> Reports:
        return {name: {BOUND_TAG: bound} for name, bound in self._state.attention_bounds.items()}

    def prove_state_dicts(self, state_dicts: Sequence[Mapping[str, Any]]) -> bool:
        """Prove, in place, the other versions of the weights in ``state_dicts``. Returns whether one changed."""
        owners: dict[str, tuple[AttentionLayer, Layer]] = {}
        for layer in (layer for bucket in self._get_buckets() for layer in bucket.layers):
            # A checkpoint may omit the frozen parameters, which are then read from the model.
            trained = [x for x in layer.parameters if x.requires_grad or self.tracker.is_sharded]
            for parameters in (trained, layer.parameters):
                name = f"{layer.name} {len(parameters)}"
                owners[name] = layer, Layer((name,), [], self.tracker.model, Dense(), tuple(parameters))
        has_changed = False
        for stored in find_stored_layers(self.tracker.model, [x for _, x in owners.values()], state_dicts):
            layer, source = owners[stored.id]
            tensors = dict(zip(map(id, source.parameters), stored.parameters, strict=True))
            bucket = AttentionBucket([layer.replace_parameters(tensors)])
            # Only shards are certain to be in the checkpoint of every rank.
            communicator = (
                self._executor if any(map(is_sharded, stored.parameters)) else Communicator(torch.device("cpu"))
            )
            bounds = bound_heads(bucket, communicator)
            has_changed |= lower_heads_(bucket, bounds, self._limit, communicator) is not bounds
        return self._executor.all_reduce_any([has_changed])[0]

    def release_graphs(self) -> None:
        self._graphs.clear()

    def _select_parameters(self) -> LayerSelection:
        model, layers = self.tracker.model, dict[int, Layer]()
        self._selection = select_attention(model, self._options.include or (), self._options.exclude)
        for attention in self._selection.layers:
            for index, parameter in enumerate(attention.parameters):
                names = (f"{attention.name} (logit parameter {index})",)
                layers.setdefault(id(parameter), Layer(names, [attention.name], model, Dense(), (parameter,)))
        self._parameter_layers = layers
        unsupported = [
            Layer(
                (f"{name} ({key})",),
                [name],
                module,
                Dense(),
                (x,),
                None,
                f"`max_attention_logit` has no bound: {reason}",
            )
            for name, (module, reason) in self._selection.unsupported.items()
            for key, x in module.named_parameters()
        ]
        return LayerSelection([*layers.values(), *unsupported])

    def _get_parameter_layers(self, parameters: Sequence[Tensor]) -> list[Layer]:
        return [self._parameter_layers[id(parameter)] for parameter in parameters]

    def _get_active_layers(self) -> tuple[Layer, ...]:
        """The parameters that are being trained, or that are presumed to be."""
        if not self.monitor.in_first_batch:
            return self.monitor.get_trained_layers()
        candidates = self.monitor.get_candidate_layers()
        return tuple(x for x in candidates if self.monitor.is_trained(x) or x.id not in self._state.trained)

    def _get_buckets(self) -> tuple[AttentionBucket, ...]:
        """The attention that can be scaled. One that is frozen after its training keeps its limit, for an average."""
        active = self._get_active_layers()

        def create_buckets() -> tuple[AttentionBucket, ...]:
            active_ids = {id(x.parameters[0]) for x in active}
            trained_ids = {key for key, x in self._parameter_layers.items() if x.id in self._trained_ids}
            layers = [
                x.restrict_scaling(trained_ids if active_ids.isdisjoint(map(id, x.parameters)) else active_ids)
                for x in self._selection.layers
            ]
            return tuple(create_attention_buckets(x for x in layers if x.is_scalable))

        return self.tracker.get_or_compute(("attention buckets", active, len(self._trained_ids)), create_buckets)

    def _find_unscalable_errors(self, active: Sequence[Layer]) -> list[str]:
        ids = {id(layer.parameters[0]) for layer in active}
        trained = [x for x in self._selection.layers if not ids.isdisjoint(map(id, x.parameters))]
        names = [x.name for x in trained if not x.restrict_scaling(ids).is_scalable]
        error = (
            f"`max_attention_logit` cannot scale {format_list(list(map(repr, names)))}: training changes its logits, "
            "but its query and key projections each have a frozen weight or bias, or are not selected. Train one of "
            f"them whole, or pass exclude={names}."
        )
        return [error] if names else []

    def _admit(self) -> None:
        """Not for the middle of a batch, where ``toggle_optimizer`` may have frozen the projections."""
        active = self._get_active_layers()
        self.tracker.raise_errors(self.tracker.get_or_compute(active, lambda: self._find_unscalable_errors(active)))
        self._raise_if_pretrained()

    def _raise_if_pretrained(self) -> None:
        """Check each attention once, before its first scaling."""
        new = [y for x in self._get_buckets() for y in x.layers if y.name not in self._admitted_names]
        pretrained: dict[str, float] = {}
        for bucket in () if self._options.clip_pretrained else create_attention_buckets(new):
            bounds = bound_heads(bucket, self._executor).amax((1, 2)).tolist()
            for layer, bound in zip(bucket.layers, bounds, strict=True):
                if (
                    bound > MAX_EXCESS * self._limit
                    and self._executor.all_reduce_any([_looks_trained(layer, bucket.device)])[0]
                ):
                    pretrained[layer.name] = bound
        entries = [f"{name} {pretrained[name]:.4g}" for name in sorted(pretrained, key=lambda x: -pretrained[x])]
        error = (
            f"its attention looks pretrained, and its logit bounds start far over max_attention_logit={self._limit:g}: "
            f"{format_list(entries)}. Scaling these heads would discard what they have learned. Pass a limit above "
            "the largest bound, or clip_pretrained=True to scale them."
        )
        self.tracker.raise_errors([error] if entries else [])
        self._admitted_names.update(layer.name for layer in new)

    def _restore_untrained(self) -> set[str]:
        """Returns the names of the attention layers whose provisional scaling it has undone."""
        entries, self._provisional = [x for x in self._provisional if not self.monitor.is_trained(x.layer)], []
        for entry in reversed(entries):
            entry.restore()
        return {entry.layer.paths[0] for entry in entries}


def _looks_trained(layer: AttentionLayer, device: torch.device) -> bool:
    def read_rows(projection: Projection) -> Tensor:
        weight = gather_full_tensor(projection.weight.detach().to(device)).to(get_work_device(device))
        return weight.narrow(projection.axis, projection.rows.start, len(projection.rows)).float()

    with disable_grad_and_autocast(device):
        return any(map(exceeds_edge, [read_rows(layer.query), read_rows(layer.key)]))

"""Capping a model's layers from the step hooks of its optimizers, in any training loop."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_spectral.control.caps import Cap, MaxNorm
from lightning_spectral.control.closures import extend_closure, get_closure
from lightning_spectral.control.cuda_graph import is_capturing_user_graph
from lightning_spectral.control.engine import ControlEngine
from lightning_spectral.control.options import CapOptions, Option
from lightning_spectral.control.state import ControlState
from lightning_spectral.distributed.executor import Executor
from lightning_spectral.distributed.wrappers import create_executor, unwrap_model
from lightning_spectral.layers.layer_options import Split
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn import checks

LogFunction = Callable[[dict[str, float], int], None]
_OPEN_CONTROLLERS: weakref.WeakSet[SpectralController] = weakref.WeakSet()


class SpectralController:
    """Holds every layer's true operator norm under ``max_norm``, by hooking into each step of ``optimizer``.

    Create it once the model has its starting weights and its parallel wrappers. Call ``certify_weights`` before you
    evaluate or save. With several processes, every rank must create it, take the same steps, and call
    ``certify_weights`` and ``load_state_dict``. It is a context manager that calls ``close``.

    The arguments before ``process_group``, from ``max_norm`` on, are those of ``MomentSharpCallback``.

    Args:
        model: The module whose layers are capped. It may be wrapped by DDP, Fabric or ``torch.compile``.
        optimizer: One optimizer or several. A step of any of them counts towards ``certify_every``.
        process_group: The ranks that train this model. The default is the group of its DDP wrapper or device mesh.
            With neither, this process works alone.
        log_fn: Called on the first rank with the scalars by tag, and the number of steps taken.
        log_every_n_steps: The number of steps between logged estimates. Each proof is logged too.

    Attributes:
        max_norm: Assign to it, on every rank, to change the caps from the next step on.
    """

    max_norm = Option[MaxNorm]()
    max_update = Option[float | None]()

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        max_norm: Cap | dict[str, Cap | None] | None = None,
        mode: Literal["clip", "rescale", "penalty"] = "clip",
        order: int = 3,
        moments: Literal["hutchinson", "exact"] = "hutchinson",
        probes: int = 8,
        ema: float = 0.9,
        alpha: float = 1e-2,
        certify_every: int = 100,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        clip_pretrained: bool = False,
        algorithm: Literal["auto", "polynomial", "subspace"] = "auto",
        cuda_graph: bool = False,
        project_gradients: bool = False,
        max_update: float | None = None,
        scaling: Literal["none", "rms"] = "none",
        split: Split | None = None,
        include_normalization: bool = False,
        max_attention_logit: float | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        log_fn: LogFunction | None = None,
        log_every_n_steps: int = 50,
    ) -> None:
        self.options = CapOptions.from_arguments(locals())
        self._model, self._executor = unwrap_model(model), create_executor(model, process_group)
        self._state, optimizers = ControlState(), _unwrap_optimizers(optimizer)
        log_period = checks.require_count(log_every_n_steps, "log_every_n_steps")
        self._loop = _PlainLoop(optimizers, self.options, self._state, self._executor, log_fn, log_period)
        self._engine: ControlEngine | None = self._create_engine()
        self._engine.start()
        self._hooks = contextlib.ExitStack()
        _OPEN_CONTROLLERS.add(self)
        self._hooks.callback(_OPEN_CONTROLLERS.discard, self)
        for each in optimizers:
            self._hooks.enter_context(each.register_step_pre_hook(self._before_step))
            self._hooks.enter_context(each.register_step_post_hook(self._after_step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def caps(self) -> dict[str, float]:
        """A copy of each controlled layer's cap, by name."""
        return dict(self._state.caps)

    @property
    def bounds(self) -> dict[str, float]:
        """A copy of the last proven bound on each controlled layer's norm, by name."""
        return dict(self._state.bounds)

    @property
    def attention_bounds(self) -> dict[str, float]:
        """A copy of the last proven bound on the logits of each attention under ``max_attention_logit``, by name."""
        return dict(self._state.attention_bounds)

    def certify_weights(self) -> dict[str, float]:
        """Prove every controlled layer to be under its cap, lowering it if need be, and return the bounds by name.

        In ``penalty`` mode it changes no weight, and a bound may exceed its cap. It also proves
        ``max_attention_logit``, and updates ``attention_bounds``.
        """
        engine = self._get_engine()
        # Training that runs no step hook must not pass for a load of new starting weights.
        if self._stepped_optimizers or engine.monitor.detect_gradients(on_any_rank=True):
            engine.end_first_batch()
        engine.check_penalized_weights()
        engine.prove_all_layers() if engine.projector else engine.measure_all_layers()
        engine.raise_if_pretrained_unproven()
        self._is_certified = True
        self._state.layers.consolidate(self._executor)
        return self.bounds

    def add_penalty_gradients(self, optimizer: Optimizer | None = None, *, loss_scale: float | Tensor = 1.0) -> None:
        """Add the penalty to the gradients now, so that gradient clipping includes it. Otherwise the step adds it.

        Call it once for each step, after the last backward pass. It does nothing outside ``penalty`` mode.

        Args:
            optimizer: The one that steps next. The default is all of them.
            loss_scale: The factor that the gradients carry: ``GradScaler.get_scale()`` until they are unscaled. A
                scalar tensor, such as ``scaler.scale(torch.ones((), device=device))``, does not wait for the device.
        """
        engine = self._get_engine()
        for each in self._loop.optimizers if optimizer is None else _unwrap_optimizers(optimizer):
            # A step that GradScaler skipped has run no hook to do this.
            engine.penalty_gradients.reset(each)
            self._prepare_gradients(each, loss_scale)

    def state_dict(self) -> dict[str, Any]:
        """The state for an exact resume. Any one rank can call it; with several, call ``certify_weights`` first."""
        return self._state.to_dict(self.options)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue from ``state_dict``, before or after the model's weights are loaded."""
        previous = self._get_engine()
        self._state.load_dict(state_dict, self.options, type(self).__name__)
        previous.release_untrained_layers()
        previous.close()
        self._engine = self._create_engine()
        self._engine.update_controlled_layers()

    def close(self) -> None:
        """Remove every hook. It proves nothing. ``caps``, ``bounds`` and ``state_dict`` remain available."""
        self._hooks.close()
        if engine := self._engine:
            if self._stepped_optimizers or not self._is_certified:
                engine.release_untrained_layers()
            engine.close()
            self._engine = None
            if self._stepped_optimizers:
                engine.warn_if_idle()

    def _create_engine(self) -> ControlEngine:
        self._stepped_optimizers: set[Optimizer] = set()
        self._is_certified = False
        return ControlEngine(type(self).__name__, self._model, self._loop, self._executor, self.options, self._state)

    def _get_engine(self) -> ControlEngine:
        if self._engine is None:
            raise RuntimeError(f"This {type(self).__name__} is closed. Create a new one, or use clip_weights.")
        return self._engine

    @torch.compiler.disable
    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_capturing_user_graph() and optimizer not in self._stepped_optimizers:
            raise RuntimeError(
                f"{type(self).__name__} must see an eager step of each optimizer before that step is captured in a "
                "CUDA graph. Create it before the warm-up steps."
            )
        engine = self._get_engine()
        if not self._stepped_optimizers:
            # The model may have moved to another device or dtype since this was created.
            self._executor.device = next(self._model.parameters()).device
            engine.tracker.reselect()
        engine.begin_batch()
        if get_closure(args, kwargs) is None:
            self._prepare_gradients(optimizer)
            return engine.begin_step(optimizer, args, kwargs)

        def prepare_gradients() -> None:
            self._prepare_gradients(optimizer)
            engine.penalty_gradients.reset(optimizer)

        arguments = extend_closure(args, kwargs, prepare_gradients)
        return engine.begin_step(optimizer, *arguments) or arguments

    def _prepare_gradients(self, optimizer: Optimizer, loss_scale: float | Tensor | None = None) -> None:
        engine = self._get_engine()
        engine.detect_gradients()
        if engine.penalty:
            # GradScaler sets this on a fused optimizer, which unscales the gradients inside its step.
            loss_scale = getattr(optimizer, "grad_scale", None) if loss_scale is None else loss_scale
            engine.penalty_gradients.add_to_remaining(optimizer, 1.0 if loss_scale is None else loss_scale)

    @torch.compiler.disable
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        engine, is_repeated = self._get_engine(), optimizer in self._stepped_optimizers
        self._stepped_optimizers.add(optimizer)
        engine.record_step(optimizer)
        if is_capturing_user_graph():
            engine.project_weights()
            return
        engine.detect_unreported_updates()
        # A loop has no batch hook, so its first batch ends when all optimizers have stepped, or one steps again.
        if is_repeated or len(self._stepped_optimizers) == len(self._loop.optimizers):
            engine.end_first_batch()
        engine.finish_step()


@dataclass
class _PlainLoop:
    """The ``TrainingLoop`` of a user's own loop."""

    optimizers: list[Optimizer]
    options: CapOptions
    state: ControlState
    executor: Executor
    log_fn: LogFunction | None
    log_period: int

    def get_optimizers(self) -> Sequence[Optimizer]:
        return self.optimizers

    def is_resumed(self) -> bool:
        return self.state.step_count > 0

    def calls_step_hooks(self) -> bool:
        return True

    def find_errors(self, tracker: LayerTracker) -> list[str]:
        """Each controller would report its own cap, and the lower one would hold."""
        others = [
            x for x in _OPEN_CONTROLLERS if x._loop is not self and set(x._loop.optimizers) & set(self.optimizers)
        ]
        others = [x for x in others if not (x.options.uses_penalty or self.options.uses_penalty)]
        trackers = [each for x in others for each in x._get_engine().trackers]
        if shared := tracker.find_shared_layers(trackers):
            return [f"another SpectralController caps the same weights: {shared}. Call its close(), or use `exclude`."]
        return []

    def get_penalty_strengths(self) -> Mapping[str, float]:
        return {SpectralController.__name__: self.options.alpha} if self.options.uses_penalty else {}

    def get_logger_step(self) -> int:
        return self.state.step_count

    def should_log(self, step: int) -> bool:
        # A logged step has collectives, so all ranks must agree on it, though some may have been given no `log_fn`.
        return (self.log_fn is not None or self.executor.world_size > 1) and step % self.log_period == 0

    def log_scalars(self, scalars: Mapping[str, float]) -> None:
        if self.log_fn and self.executor.rank == 0:
            self.log_fn(dict(scalars), self.state.step_count)

    def print(self, message: str) -> None:
        if self.executor.rank == 0:
            print(message)


def _unwrap_optimizers(given: Any) -> list[Optimizer]:
    """The optimizers inside the wrappers of Fabric, Lightning and accelerate, whose own steps run no hooks."""
    optimizers = []
    for optimizer in given if isinstance(given, list | tuple) else [given]:
        while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizer.optimizer
        # SAM and Lookahead share their parameter groups with an inner optimizer, and may step only that one.
        inner = [x for x in getattr(optimizer, "__dict__", {}).values() if isinstance(x, Optimizer)]
        optimizer = next((x for x in inner if x.param_groups is optimizer.param_groups), optimizer)
        if not isinstance(optimizer, Optimizer) or not getattr(type(optimizer).step, "hooked", False):
            raise TypeError(
                f"`optimizer` must be a torch.optim.Optimizer whose step runs hooks, or a list of them, not a "
                f"{type(optimizer).__name__}. If it wraps an optimizer that holds the model's parameters, pass that."
            )
        optimizers.append(optimizer)
    if not optimizers:
        raise ValueError("`optimizer` is empty. To project weights that no optimizer steps, use clip_weights.")
    return list(dict.fromkeys(optimizers))

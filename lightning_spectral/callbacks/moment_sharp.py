"""Holding each layer's operator norm under a cap."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, override

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_spectral.callbacks.base import ControlCallback, Patterns
from lightning_spectral.callbacks.saving import (
    collect_averages,
    get_averaging_callbacks,
    get_model_states,
    intercept_saves,
)
from lightning_spectral.callbacks.trainer_loop import get_callbacks
from lightning_spectral.control.caps import Cap, MaxNorm
from lightning_spectral.control.options import CapOptions, Option
from lightning_spectral.layers.layer_options import Split
from lightning_spectral.layers.tracker import LayerTracker


class MomentSharpCallback(ControlCallback):
    """Holds every layer's true operator norm under ``max_norm``.

    In ``clip`` and ``rescale`` modes, the weights that validation sees, that any checkpoint holds and that a fit
    leaves are proven to be under their caps.

    Args:
        max_norm: The cap; or ``"initial"``, just above the norm that each layer starts with; or a dictionary from
            shell-style patterns to either or to None (no cap), in which the most specific pattern wins. It may be
            omitted if ``max_attention_logit`` is given.
        mode: ``"clip"`` lowers only the singular values that are too large. ``"rescale"`` shrinks the whole layer
            by ``U``, the moments' estimate of its squared norm. ``"penalty"`` adds
            ``alpha * max(0, U - max_norm**2)**2`` to the loss, and guarantees nothing.
        order: How many moments ``U`` uses: 1, 2 or 3.
        moments: Whether ``U`` comes from random probes or from exact moments.
        probes: The number of Rademacher probes a step.
        ema: The decay of the moving average of the probes' moments.
        alpha: The strength of the penalty.
        certify_every: The number of steps between proofs, besides those before validation and checkpoints.
        include: Shell-style patterns for the modules to act on. The default is every supported layer being trained.
        exclude: Patterns for the modules to leave alone.
        clip_pretrained: Whether to lower trained weights that start more than 10% over their caps. By default they
            raise a ``ValueError``.
        algorithm: How ``clip`` works between proofs. ``"polynomial"`` uses matrix products alone and does not wait
            for them. ``"subspace"`` adapts its work to the weights, which suits a CPU. ``"auto"`` chooses by device.
        cuda_graph: Whether to replay each step's work as one CUDA graph, where the weights are on a CUDA device.
        project_gradients: In ``clip`` mode, whether to remove most of the gradient's component along the singular
            values at the cap, before each optimizer step. It follows gradient clipping, and does not work with
            LBFGS. It may help where a cap costs loss and no uncontrolled gain can offset the cap.
        max_update: The largest norm of the change that one optimizer step makes to a layer, as a fraction of its cap,
            from 0.005 up. A larger change is scaled down. It keeps a half-precision copy of the controlled weights,
            needs ``clip`` or ``rescale`` mode, and may be assigned during a fit.
        scaling: ``"rms"`` multiplies each numeric cap by ``sqrt(fan_out / fan_in)``, so that ``max_norm`` limits the
            RMS-to-RMS operator norm. ``caps``, ``bounds`` and the logs are plain operator norms either way.
        split: Divides fused projections into equal blocks of outputs, each an operator with its own name and cap:
            ``{"*.c_attn": ["query", "key", "value"]}``. None instead of a name leaves that part uncapped.
        include_normalization: Whether to cap the gains of BatchNorm, LayerNorm and RMSNorm too, as diagonal operators.
        max_attention_logit: A cap on the absolute logits of every attention head, for any input. The query and key
            rows of a head that could exceed it are scaled down. It is proven wherever ``max_norm`` is.

    Attributes:
        max_norm: Assign to it during a fit, on every rank, to change the caps from the next step on.
        caps: Each controlled layer's cap, by name.
        bounds: The last proven bound on each one's norm, by name.
    """

    max_norm, mode, order, moments = Option[MaxNorm](), Option[str](), Option[int](), Option[str]()
    probes, ema, certify_every, clip_pretrained = Option[int](), Option[float](), Option[int](), Option[bool]()
    algorithm, scaling, max_attention_logit = Option[str](), Option[str](), Option[float | None]()
    project_gradients = Option[bool]()
    max_update = Option[float | None]()

    def __init__(
        self,
        max_norm: Cap | dict[str, Cap | None] | None = None,
        mode: Literal["clip", "rescale", "penalty"] = "clip",
        order: int = 3,
        moments: Literal["hutchinson", "exact"] = "hutchinson",
        probes: int = 8,
        ema: float = 0.9,
        alpha: float = 1e-2,
        certify_every: int = 100,
        include: Patterns = None,
        exclude: Patterns = None,
        clip_pretrained: bool = False,
        algorithm: Literal["auto", "polynomial", "subspace"] = "auto",
        cuda_graph: bool = False,
        project_gradients: bool = False,
        max_update: float | None = None,
        scaling: Literal["none", "rms"] = "none",
        split: Split | None = None,
        include_normalization: bool = False,
        max_attention_logit: float | None = None,
    ) -> None:
        super().__init__(CapOptions.from_arguments(locals()))

    @property
    def caps(self) -> dict[str, float]:
        """A copy of each controlled layer's cap, by name."""
        return dict(self.state.caps)

    @property
    def bounds(self) -> dict[str, float]:
        """A copy of the last proven bound on each controlled layer's norm, by name."""
        return dict(self.state.bounds)

    @property
    def attention_bounds(self) -> dict[str, float]:
        """A copy of the last proven bound on the logits of each attention under ``max_attention_logit``, by name."""
        return dict(self.state.attention_bounds)

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        assert self.fit is not None
        if not self.uses_penalty:
            self.fit.save_hooks.enter_context(intercept_saves(trainer, self._before_weights_are_read))
            self.fit.save_hooks.enter_context(intercept_saves(trainer.strategy, self._before_checkpoint_is_written))

    @override
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # With a proof here, a run takes the same course whether or not it saves at the ends of epochs.
        self.get_engine().prove_stepped_layers()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.get_engine().prove_all_layers()
        if get_averaging_callbacks(trainer):
            # The averages replace the weights in a checkpoint that is saved after the fit.
            self.get_engine().prove_state_dicts(get_model_states(collect_averages(trainer)))
        super().on_train_end(trainer, pl_module)

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        # A callback later in the list may have put averaged weights in during on_train_end.
        self.get_engine().prove_all_layers()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # The module's own on_fit_end comes after that of every callback.
        if self.fit:
            self.fit.engine.prove_all_layers()
        super().teardown(trainer, pl_module, stage)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        # A fit that fails before any layer has a cap, as a refused one does, leaves the weights as they came.
        if self.fit and (self.state.caps or self.state.attention_bounds) and not self.fit.engine.tracker.is_sharded:
            self._before_weights_are_read()

    @override
    def find_errors(self, trainer: Trainer, tracker: LayerTracker) -> list[str]:
        errors = super().find_errors(trainer, tracker)
        if self.uses_penalty:
            return errors
        others = [x for x in get_callbacks(trainer) if isinstance(x, MomentSharpCallback) and x is not self]
        trackers = [each for x in others if x.fit and not x.uses_penalty for each in x.fit.engine.trackers]
        if shared := tracker.find_shared_layers(trackers):
            errors.append(
                f"another {type(self).__name__} would cap the same weights: {shared}. Separate them with `include` and "
                "`exclude`, or give one callback a dictionary as `max_norm`."
            )
        if tracker.is_sharded and (averaging := get_averaging_callbacks(trainer)):
            errors.append(
                f"{type(averaging[0]).__name__} does not support a sharded model, so its average cannot be proven. "
                "Use DDP, or average the checkpoints after the fit."
            )
        return errors

    def _before_weights_are_read(self, *_: Any, **__: Any) -> None:
        self._prove_or_warn(self.get_engine().prove_all_layers)

    def _before_checkpoint_is_written(self, checkpoint: Mapping[str, Any], *_: Any, **__: Any) -> None:
        # The checkpoint shares the parameters' memory, to which an on_save_checkpoint hook may have written.
        self._before_weights_are_read()
        self._prove_or_warn(lambda: self.get_engine().prove_state_dicts(get_model_states(checkpoint)))

    def _prove_or_warn(self, prove: Callable[[], None]) -> None:
        """After a failure the other ranks may be gone, and a second error would hide the first."""
        assert self.fit is not None
        if not self.fit.loop.trainer.interrupted:
            prove()
            return
        self.fit.engine.release_untrained_layers()
        if not self.fit.engine.tracker.is_sharded:
            self.fit.engine.executor.leave_group()
        try:
            prove()
        except Exception as error:
            rank_zero_warn(f"The weights that the failed fit leaves are not proven to be under their caps: {error}")


def get_caps(trainer: Trainer) -> dict[str, float]:
    """The caps of all the Trainer's callbacks. Where a penalty and a hard cap share a layer, the hard cap counts."""
    callbacks = [callback for callback in get_callbacks(trainer) if isinstance(callback, MomentSharpCallback)]
    callbacks.sort(key=lambda callback: not callback.uses_penalty)
    return {name: cap for callback in callbacks for name, cap in callback.caps.items()}

"""One proven projection of a model, outside training."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch.distributed as dist
from torch import nn

from lightning_spectral.control.adapters.base_check import BaseCheck
from lightning_spectral.control.adapters.projector import AdapterProjector
from lightning_spectral.control.cap_table import CapTable
from lightning_spectral.control.caps import CapRules
from lightning_spectral.control.certifier import Certifier
from lightning_spectral.control.projectors import SubspaceClip
from lightning_spectral.control.runner import BucketRunner
from lightning_spectral.control.state import ControlState
from lightning_spectral.control.summary import describe_unsupported
from lightning_spectral.distributed.wrappers import create_executor, unwrap_model
from lightning_spectral.layers.layer_options import LayerOptions, Split
from lightning_spectral.layers.tracker import LayerTracker
from lightning_spectral.nn.patterns import parse_include, parse_patterns


def clip_weights(
    model: nn.Module,
    max_norm: float | Mapping[str, float | None],
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    *,
    scaling: Literal["none", "rms"] = "none",
    split: Split | None = None,
    include_normalization: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> dict[str, float]:
    """Lower, in place, the singular values of each selected layer that exceed its cap, and prove the result.

    It acts on frozen and pretrained layers too. A layer that is proven to be under its cap stays bit-identical.

    Args:
        model: Any module. If it is sharded or wrapped by DDP, every rank must call this.
        max_norm: The cap, or a dictionary from shell-style patterns to a cap or None.
        include: Shell-style patterns for the modules to act on. The default is every supported layer.
        exclude: Patterns for the modules to leave alone.
        scaling: As for ``MomentSharpCallback``. The returned bounds are plain operator norms.
        split: As for ``MomentSharpCallback``.
        include_normalization: Whether to cap the gains of normalization layers too.
        process_group: As for ``SpectralController``.

    Returns:
        A proven bound on each layer's norm, at most its cap, by name.

    Raises:
        ValueError: If a pattern matches nothing or a selected layer is not supported. No weight has changed then.
        FloatingPointError: If a weight holds NaN or infinity. No weight has changed then.
    """
    state = ControlState()
    caps = CapTable(CapRules(max_norm, scaling), state)
    patterns = parse_include(include), parse_patterns(exclude, "exclude")
    options = LayerOptions.parse(split, include_normalization)
    tracker = LayerTracker("clip_weights", unwrap_model(model), list, *patterns, set(), options)
    tracker.filter_selection = caps.rules.narrow
    tracker.reselect()
    layers = tracker.selection.layers
    if any("initial" in rules for rules in caps.get_rules(layers).values()):
        raise ValueError("`max_norm` of clip_weights takes numbers. Under 'initial' no weight would change.")
    reasons = (
        (x, x.unsupported_reason or x.unreadable_reason) for x in layers if x.unsupported_reason or not x.readable
    )
    tracker.raise_errors(tracker.selection.errors + describe_unsupported(reasons))
    tracker.raise_errors([] if layers else tracker.find_empty_selection_errors())
    caps.set_caps(layers)
    runner = BucketRunner(tracker, create_executor(model, process_group), state.layers)
    tracker.raise_errors(BaseCheck(runner, caps, state).find_errors(layers))
    certifier = Certifier(runner, caps, state, AdapterProjector(SubspaceClip(caps), caps))
    certifier.lower(layers, certifier.measure(layers))
    return {name: state.bounds[name] for layer in layers for name in layer.names}

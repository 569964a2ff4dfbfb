"""Measuring every layer of a model."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from lightning_spectral.analysis.attention import AttentionReport, audit_attention
from lightning_spectral.analysis.comparison import compare_bucket
from lightning_spectral.analysis.reference import Reference, match_reference
from lightning_spectral.analysis.report import AuditReport, LayerReport, compute_looseness
from lightning_spectral.functional.linalg import devices
from lightning_spectral.layers.bucket import Bucket, create_buckets, disable_grad_and_autocast, find_finite_layers
from lightning_spectral.layers.layer import Layer
from lightning_spectral.layers.layer_options import LayerOptions, Split
from lightning_spectral.layers.selection import LayerSelection, raise_if_errors, select_layers
from lightning_spectral.layers.shards import is_sharded
from lightning_spectral.nn import checks
from lightning_spectral.nn.patterns import format_class_name, parse_include, parse_patterns
from lightning_spectral.operators.base import Factors, Operator, Spectrum

_ORDERS = (1, 2, 3)
_MAX_BUCKET_ENTRIES, _MAX_LAUNCH_BOUND_BUCKET_ENTRIES = 1 << 18, 1 << 23
"""A CPU stacks only small layers, so the largest alone sets the peak memory. On a GPU, stacking saves launches."""
_NO_LAYERS = "it has no supported layer that is selected. Check `exclude`, or see `register_layer`."


def audit(
    model: nn.Module,
    ks: Sequence[int] = (1, 8, 32),
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    caps: float | Mapping[str, float] | None = None,
    progress: bool = False,
    *,
    reference: Reference | None = None,
    device: torch.device | str | None = None,
    split: Split | None = None,
    include_normalization: bool = False,
) -> AuditReport:
    """Measure each supported layer of ``model``, frozen or not, and change nothing.

    Args:
        model: Any module.
        ks: Which Ky Fan norms to give. A ``k`` above a layer's rank counts as its rank.
        include: Shell-style patterns for the modules to audit. The default is every supported layer.
        exclude: Patterns for the modules to leave out.
        caps: One cap for every layer, or caps by layer name, such as ``MomentSharpCallback.caps``.
        progress: Whether to show a progress bar on standard error.
        reference: A model or a ``state_dict`` with the same layers, such as the one that ``model`` was fine-tuned from.
            Each layer's report then describes the difference between the two weights.
        device: Where to compute, such as ``"cuda"``. Layers are copied there a few at a time. The default is each
            weight's own device.
        split: As for ``MomentSharpCallback``.
        include_normalization: Whether to audit the gains of normalization layers too.

    Returns:
        An ``AuditReport``, with a ``LayerReport`` for each layer, and bounds on the attention logits.

    Raises:
        ValueError: If a pattern or a name in ``caps`` matches nothing, no layer can be audited, or
            ``reference`` has other layers or shapes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}.")
    ks = checks.require_counts(ks, "ks")
    work_device = None if device is None else parse_device(device)
    options = LayerOptions.parse(split, include_normalization)
    patterns = parse_include(include), parse_patterns(exclude, "exclude")
    selection = select_layers(model, *patterns, options)
    layers = [layer for layer in selection.layers if layer.readable]
    subject = f"This {format_class_name(type(model))} cannot be audited"
    raise_if_errors(subject, selection.errors)
    if not layers:
        reasons = [f"{layer.names[0]!r}: {layer.unreadable_reason}." for layer in selection.layers]
        raise_if_errors(subject, reasons or [_NO_LAYERS])
    if any(is_sharded(parameter) for layer in layers for parameter in layer.parameters):
        raise ValueError(f"{subject} by one process, since it is sharded. Use TrueNormAuditCallback.")
    caps = _parse_caps(caps, [name for layer in layers for name in layer.names], model, options)
    is_partial = bool(include or exclude)
    references = {} if reference is None else match_reference(model, layers, reference, options, is_partial)

    measured: dict[str, LayerReport] = {}
    buckets = create_buckets(layers, max_entries=_get_max_bucket_entries(layers, work_device))
    buckets = [dataclasses.replace(bucket, device=work_device or bucket.device) for bucket in buckets]
    console = Console(stderr=True)
    for bucket in track(buckets, "Auditing", console=console, transient=console.is_terminal) if progress else buckets:
        with disable_grad_and_autocast(bucket.device):
            factors = bucket.stack()
            measured |= measure_bucket(bucket, factors, ks, caps)
            measured |= compare_bucket(bucket, factors, references, measured)
            del factors  # Otherwise two buckets would be in memory at once.
    return create_report(selection, measured, audit_attention(model, *patterns, work_device))


def parse_device(device: torch.device | str) -> torch.device:
    """The device that does the work requested on ``device``, which must be present."""
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"`device` must be a name such as 'cpu', 'cuda' or 'cuda:1', not {device!r}.") from error
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = (
        [f"{accelerator.type}:{index}" for index in range(torch.accelerator.device_count())] if accelerator else []
    )
    if parsed.type != "cpu" and f"{parsed.type}:{parsed.index or 0}" not in present:
        raise ValueError(
            f"`device` is '{parsed}', but PyTorch finds only {', '.join(['cpu', *present])} on this machine."
        )
    return devices.get_work_device(parsed)


def measure_bucket(
    bucket: Bucket, factors: Factors, ks: Sequence[int], caps: Mapping[str, float]
) -> dict[str, LayerReport]:
    """A report on each layer of ``bucket``. Its layers share their host synchronizations."""
    operator = bucket.operator
    finite = find_finite_layers(factors).cpu()
    if not finite.all():
        # The decompositions raise on NaN, which would prevent the reports on the bucket's finite layers.
        factors = tuple(factor.nan_to_num(0, 0, 0) for factor in factors)

    def to_host(values: Tensor) -> Tensor:
        return values.cpu().masked_fill(~finite.view(-1, *[1] * (values.ndim - 1)), math.nan)

    def to_dicts(values: Tensor) -> list[dict[int, float]]:
        return [dict(zip(ks, row, strict=False)) for row in to_host(values).tolist()]

    spectrum = operator.compute_spectrum(factors, max(ks))
    norms = to_host(spectrum.norm).tolist()
    bounds = to_host(
        _compute_bounds(operator, factors, spectrum, [caps.get(name, math.inf) for name in bucket.names])
    ).tolist()
    stable_ranks = to_host((spectrum.energy / spectrum.norm.square()).nan_to_num(0)).tolist()
    moment_bounds = to_host(_compute_moment_bounds(operator, factors, spectrum)).tolist()
    indices = [min(k, spectrum.values.shape[1]) - 1 for k in ks] if spectrum.ordered else []
    ky_fan, energy = (to_dicts(spectrum.values.pow(power).cumsum(1)[:, indices]) for power in (1, 2))
    certificates = {method: to_dicts(values) for method, values in operator.compute_ky_fan_bounds(factors, ks).items()}
    values = to_host(spectrum.values)
    return {
        name: LayerReport(
            name=name,
            kind=operator.kind,
            shape=operator.get_weight_shape(bucket.shapes),
            exact=spectrum.exact,
            norm=norms[row],
            bound=bounds[row],
            stable_rank=stable_ranks[row],
            ky_fan=ky_fan[row],
            energy=energy[row],
            certificates={method: rows[row] for method, rows in certificates.items()},
            moment_looseness=tuple(compute_looseness(norm, norms[row]) for norm in moment_bounds[row]),
            singular_values=values[row].clone(),
            cap=caps.get(name),
        )
        for row, name in enumerate(bucket.names)
    }


def create_report(
    selection: LayerSelection, measured: Mapping[str, LayerReport], attention: AttentionReport
) -> AuditReport:
    """The reports in the model's order, and why each other weight has none."""
    layers, left_out = [], {}
    for layer in selection.layers:
        for name in layer.names:
            if name in measured:
                layers.append(measured[name])
            else:
                left_out[name] = "it is not being trained" if layer.readable else layer.unreadable_reason
    return AuditReport(layers, left_out | {name: reason for name, (_, reason) in selection.left_out.items()}, attention)


def _get_max_bucket_entries(layers: Sequence[Layer], device: torch.device | None) -> int:
    work_devices = {device or devices.get_work_device(x.device) for layer in layers for x in layer.parameters}
    return _MAX_LAUNCH_BOUND_BUCKET_ENTRIES if all(map(devices.is_launch_bound, work_devices)) else _MAX_BUCKET_ENTRIES


def _compute_bounds(operator: Operator, factors: Factors, spectrum: Spectrum, caps: Sequence[float]) -> Tensor:
    if spectrum.bound is not None:
        return spectrum.bound
    bounds = operator.bound(factors)
    limits = bounds.new_tensor(caps)
    # A proof that targets the cap can succeed where the general bound is just above it.
    is_near_cap = (spectrum.norm <= limits) & (limits < bounds)
    if operator.can_materialize(factors) and is_near_cap.any():
        bounds = bounds.minimum(operator.bound(factors, limits.where(is_near_cap, 2 * bounds)))
    return bounds


def _compute_moment_bounds(operator: Operator, factors: Factors, spectrum: Spectrum) -> Tensor:
    """The largest norm that the first 1, 2 and 3 moments allow: ``(layers, 3)``."""
    max_order = _ORDERS[-1]
    if spectrum.exact and spectrum.ordered:
        # The whole spectrum gives the moments directly, and in units of the norm no power overflows.
        unit = spectrum.norm.unsqueeze(1)
        relative = (spectrum.values / unit).nan_to_num(0).unsqueeze(1)
        moments = torch.stack([relative.pow(2 * order).sum(-1) for order in _ORDERS], -1)
    else:
        unit, moments = torch.ones_like(spectrum.norm).unsqueeze(1), operator.compute_moments(factors, max_order)
    # A lower order may sum over fewer eigenvalues, whose means are the same.
    means = moments / operator.count_eigenvalues(factors, max_order)
    sums = [means[..., :order] * operator.count_eigenvalues(factors, order) for order in _ORDERS]
    return torch.stack([operator.bound_squared_norm(moment_sums, factors) for moment_sums in sums], -1).sqrt() * unit


def _parse_caps(
    caps: float | Mapping[str, float] | None, names: Sequence[str], model: nn.Module, options: LayerOptions
) -> dict[str, float]:
    if not isinstance(caps, Mapping):
        return {} if caps is None else dict.fromkeys(names, checks.require_positive(caps, "caps"))
    if unknown := set(caps).difference(names):
        # A cap for a layer that the patterns exclude is not an error.
        all_layers = select_layers(model, ["*"], (), LayerOptions(options.split, include_normalization=True)).layers
        known = [name for layer in all_layers for name in layer.names]
        errors = [
            f"{name!r} is not a layer. Nearest names: {get_close_matches(str(name), known, cutoff=0)}."
            for name in sorted(unknown.difference(known), key=str)
        ]
        raise_if_errors("`caps` takes the exact names of layers", errors)
    return {name: checks.require_positive(cap, f"caps[{name!r}]") for name, cap in caps.items()}

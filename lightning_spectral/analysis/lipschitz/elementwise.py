"""Rules for activations, normalisation over one input, and elementwise arithmetic."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_spectral.analysis.lipschitz.kernels import create_kernel, create_local_windows
from lightning_spectral.analysis.lipschitz.patterns import (
    find_centring_factor,
    find_softsign_offset,
    is_swish_gate,
)
from lightning_spectral.analysis.lipschitz.rearranging import compute_joint_bound
from lightning_spectral.analysis.lipschitz.relations import Relation
from lightning_spectral.analysis.lipschitz.signals import (
    Call,
    DeferredLayer,
    NoLipschitzBoundError,
    Signal,
    register_rule,
)

# The range of each function's derivative, rounded outwards.
_SLOPES = {
    **dict.fromkeys(("relu", "relu6", "hardtanh", "tanh", "log_sigmoid", "atan", "asinh"), (0.0, 1.0)),
    **dict.fromkeys(("abs", "sin", "cos"), (-1.0, 1.0)),
    "sigmoid": (0.0, 0.25),
    "hardsigmoid": (0.0, 0.16666668),
    "hardswish": (-0.5, 1.5),
    "silu": (-0.0998394, 1.0998394),
    "mish": (-0.1126, 1.0884982),
    "selu": (0.0, 1.7580994),
    "erf": (0.0, 1.1283792),
}
_GELU_SLOPES = {"none": (-0.1289042, 1.1289042), "tanh": (-0.1289931, 1.1289931)}
_SOFTPLUS_THRESHOLD = 20


def _get_max_magnitude(value: Any) -> float:
    return float(torch.as_tensor(value, dtype=torch.float64, device="cpu").abs().max())


@register_rule(*_SLOPES)
def _bound_activation(call: Call) -> Signal:
    return call.apply_slopes(*_SLOPES[call.name])


@register_rule("gelu")
def _bound_gelu(call: Call) -> Signal:
    return call.apply_slopes(*_GELU_SLOPES[call["approximate"]])


@register_rule("leaky_relu", "prelu", "rrelu")
def _bound_leaky_relu(call: Call) -> Signal:
    source = call.source
    if call.name == "rrelu":
        slope = (call["lower"] + call["upper"]) / 2
    else:
        slope = call["weight" if call.name == "prelu" else "negative_slope"]
    low, high = torch.as_tensor(slope, dtype=torch.float64, device="cpu").aminmax()
    return call.apply_slopes(float(low), float(high), 1.0, source=source)


@register_rule("elu", "celu")
def _bound_elu(call: Call) -> Signal:
    rate = call["input_scale"] if call.name == "elu" else 1 / call["alpha"]
    if rate < 0:
        raise NoLipschitzBoundError("with a negative rate it grows exponentially")
    scale = call.arguments.get("scale", 1.0)
    return call.apply_slopes(0.0, scale, scale * call["alpha"] * rate)


@register_rule("softplus")
def _bound_softplus(call: Call) -> Signal:
    # It switches to the identity at the threshold. From 20 up, that step is under float32's resolution there.
    if call["threshold"] < _SOFTPLUS_THRESHOLD:
        raise NoLipschitzBoundError(
            f"it is discontinuous at its threshold: increase that to {_SOFTPLUS_THRESHOLD} or more"
        )
    return call.apply_slopes(0.0, 1.0)


@register_rule("threshold")
def _bound_threshold(call: Call) -> Signal:
    if call["threshold"] != call["value"]:
        raise NoLipschitzBoundError("it is discontinuous at its threshold, unless `value` equals it")
    return call.apply_slopes(0.0, 1.0)


@register_rule("softmax", "_softmax")
def _bound_softmax(call: Call) -> Signal:
    """Its Jacobian is a covariance of indicator variables."""
    return call.apply_gain(0.5)


@register_rule("log_softmax", "_log_softmax")
def _bound_log_softmax(call: Call) -> Signal:
    """The Jacobian I - 1 p^T is a projection, so its norm is that of 1 p^T."""
    return call.apply_gain(math.sqrt(call.shape[call["dim"]] if call.shape else 1))


@register_rule("layer_norm", "group_norm", "rms_norm")
def _bound_normalization(call: Call) -> Signal:
    """x / sqrt(mean(x^2) + eps), after any centring, has its largest derivative at 0, where it is 1 / sqrt(eps)."""
    source = call.source
    if call["eps"] <= 0:
        raise NoLipschitzBoundError("without a positive eps its derivative is unbounded")
    return call.apply_gain(
        _get_max_magnitude(1 if call["weight"] is None else call["weight"]) / math.sqrt(call["eps"]), source
    )


@register_rule("clamp", "clip", "clamp_min", "clamp_max")
def _bound_clamp(call: Call) -> Signal:
    if call.source.shape == call.shape:
        return call.apply_slopes(0.0, 1.0)
    return call.create_signal(call.broadcast_bound(call.source))


@register_rule("maximum", "minimum", "max.other", "min.other", "where", "masked_fill")
def _bound_choice(call: Call) -> Signal:
    """Each entry changes by no more than one of its two candidates does."""
    candidates = list(dict.fromkeys(value for value in call.arguments.values() if isinstance(value, Signal)))
    if all(candidate.shape == call.shape for candidate in candidates):
        return call.create_signal(compute_joint_bound(candidates))
    return call.create_signal(math.hypot(*map(call.broadcast_bound, candidates)))


@register_rule("add", "sub", "rsub")
def _bound_add(call: Call) -> Signal:
    plain, scaled = (call["other"], call["self"]) if call.name == "rsub" else (call["self"], call["other"])
    if not isinstance(scaled, Signal):
        return call.pass_through(plain)
    factor = float(call["alpha"] if call.name == "add" else -call["alpha"])
    terms = ((1.0, plain), (factor, scaled)) if isinstance(plain, Signal) else ((factor, scaled),)
    for (source_factor, source), (mean_factor, mean) in (terms, terms[::-1]) if len(terms) == 2 else ():
        if source.shape == call.shape and (centring_factor := find_centring_factor(source, mean)) is not None:
            # Broadcasting the mean is an orthogonal projection, with the eigenvalues 0 and 1.
            return call.apply_slopes(source_factor, source_factor + mean_factor * centring_factor, source=source)
    bound = call.broadcast_bound(plain) + abs(factor) * call.broadcast_bound(scaled)
    is_broadcast = any(operand.shape != call.shape for _, operand in terms)
    return Signal(call.shape, bound, None if is_broadcast else Relation(terms))


@register_rule("neg")
def _bound_negate(call: Call) -> Signal:
    return call.source.scale(-1.0)


@register_rule("mul")
def _bound_multiply(call: Call) -> Signal:
    left, right = call["self"], call["other"]
    if isinstance(left, Signal) and isinstance(right, Signal):
        for source, gate in ((left, right), (right, left)):
            if is_swish_gate(source, gate):  # The derivative of x sigmoid(b x) is that of SiLU at b x.
                return call.apply_slopes(*_SLOPES["silu"], source=source)
        raise NoLipschitzBoundError("a product of two activations has no finite global bound")
    return bound_scaling(call, left, right) if isinstance(left, Signal) else bound_scaling(call, right, left)


@register_rule("div", "true_divide")
def _bound_divide(call: Call) -> Signal:
    if call.arguments.get("rounding_mode") is not None:
        raise NoLipschitzBoundError("rounding makes it discontinuous")
    if isinstance(call["other"], Signal):
        if offset := find_softsign_offset(call["self"], call["other"]):
            return call.apply_slopes(0.0, 1 / offset, source=call["self"])
        raise NoLipschitzBoundError("dividing by an activation has no finite global bound")
    return bound_scaling(call, call["self"], 1 / torch.as_tensor(call["other"], dtype=torch.float64, device="cpu"))


def bound_scaling(call: Call, source: Signal, factors: Tensor | float) -> Signal:
    """``source * factors``. One factor per channel is folded into the layer of ``source``, which is tighter."""
    factors = torch.as_tensor(factors, dtype=torch.float64, device="cpu")
    if not factors.isfinite().all():
        raise NoLipschitzBoundError("it scales by infinity or NaN: check its constants")
    factors = factors.reshape((1,) * (len(call.shape) - factors.ndim) + factors.shape)
    if source.shape != call.shape:
        return call.apply_gain(factors.square().expand(call.shape).sum_to_size(source.shape).max().sqrt(), source)
    # Margin bounds use the layer's rows, so a layer stays deferred only under one factor for each row.
    if factors.numel() == 1:
        return source.scale(float(factors))
    relation, layer = source.relation, source.layer
    if relation and layer and factors.numel() == factors.shape[layer.channel_axis]:
        folded = layer.fold(layer.weight.double(), factors.flatten().to(layer.weight.device))
        return replace(source, relation=replace(relation, layer=replace(layer, weight=folded)))
    if factors.numel() in factors.shape:
        return call.apply_layer(_create_diagonal_layer(call, factors), source)
    return call.apply_gain(_get_max_magnitude(factors), source)


def _create_diagonal_layer(call: Call, factors: Tensor) -> DeferredLayer:
    """Scaling by ``factors``, which vary along one axis, as a convolution with one tap and one group per channel."""
    axis = factors.shape.index(factors.numel())
    windows = create_local_windows(call.shape[axis + 1 :])
    return DeferredLayer(
        factors.reshape(-1, 1, *[1] * len(windows)).to(call.device, copy=True),
        lambda weight: weight.abs().max(),
        axis,
        lambda weight, scales: weight * scales.view_as(weight),
        lambda weight, norm: create_kernel(weight, norm, windows, groups=len(weight)),
    )

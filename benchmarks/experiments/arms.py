"""The training configurations that the experiments compare."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
from torch import nn

from benchmarks.experiments.baselines import AmGmRescale, DenseSpectralPenalty, LowRankLinear, PowerNormalization
from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, MomentSharpCallback


@dataclass(frozen=True)
class Arm:
    """``control`` creates a callback from one of ``strengths``. With no control, the strength is the weight decay.

    ``projection(width)`` creates the layer that replaces the Kronecker MLP's ``kron`` layer.
    """

    strengths: tuple[float, ...]
    control: Callable[..., pl.Callback] | None = None
    projection: Callable[[int], nn.Module] | None = None


def _create_ky_fan_callback(certificate: str, alpha: float) -> pl.Callback:
    return KyFanCertificateCallback(alpha=alpha, certificate=certificate, include="network.kron")


def _create_summand_arm(summand_count: int) -> Arm:
    return Arm(
        _ALPHAS[:1],
        partial(_create_ky_fan_callback, "tightest"),
        lambda width: KroneckerLinear(width, width, summand_count),
    )


_ALPHAS = (1e-3, 1e-2, 1e-1)
_DEFAULT_DECAY = (0.01,)

UNREGULARISED = "no regularisation"
KY_FAN_ARMS = {
    UNREGULARISED: Arm(_DEFAULT_DECAY),
    "dense spectral penalty": Arm(_ALPHAS, DenseSpectralPenalty),
    "majorization": Arm(_ALPHAS, partial(_create_ky_fan_callback, "majorization")),
    "tightest": Arm(_ALPHAS, partial(_create_ky_fan_callback, "tightest")),
    "tightest, m = 1": _create_summand_arm(1),
    "tightest, m = 2": _create_summand_arm(2),
    "tightest, m = 8": _create_summand_arm(8),
    # Four summands of width n have 8 n parameters, and take 8 n sqrt(n) multiplications.
    "low rank, equal parameters": Arm(_DEFAULT_DECAY, None, lambda width: LowRankLinear(width, 4)),
    "low rank, equal FLOPs": Arm(_DEFAULT_DECAY, None, lambda width: LowRankLinear(width, 4 * math.isqrt(width))),
    "full dense": Arm(_DEFAULT_DECAY, None, lambda width: nn.Linear(width, width)),
}

SHARED_CAP = 4.0
"""Every control runs at this cap. A looser bound also gets higher caps, so that the true norms overlap."""

_TIGHT_CAPS, _SHARP_CAPS, _LOOSE_CAPS = (1.0, 1.5, 2.0, 4.0), (2.0, 3.0, 4.0, 8.0), (4.0, 8.0, 16.0, 32.0)

WEIGHT_DECAY_ONLY = "weight decay"
MOMENT_ARMS = {
    WEIGHT_DECAY_ONLY: Arm((0.01, 0.1, 0.5, 2.0)),
    "power iteration": Arm(_TIGHT_CAPS, PowerNormalization),
    "trace": Arm(_LOOSE_CAPS, partial(MomentSharpCallback, mode="rescale", order=1)),
    "AM-GM": Arm(_LOOSE_CAPS, AmGmRescale),
    "rescale, K = 2": Arm(_SHARP_CAPS, partial(MomentSharpCallback, mode="rescale", order=2)),
    "rescale, K = 3": Arm(_SHARP_CAPS, partial(MomentSharpCallback, mode="rescale", order=3)),
    "penalty, K = 2": Arm(_SHARP_CAPS, partial(MomentSharpCallback, mode="penalty", order=2)),
    "penalty, K = 3": Arm(_SHARP_CAPS, partial(MomentSharpCallback, mode="penalty", order=3)),
    "clip": Arm(_TIGHT_CAPS, MomentSharpCallback),
}

ARMS = KY_FAN_ARMS | MOMENT_ARMS

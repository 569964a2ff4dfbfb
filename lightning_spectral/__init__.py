"""PyTorch Lightning callbacks that hold every layer's true operator norm under a cap, and prove it."""

from lightning_spectral.analysis import CertifiedAccuracy, audit, lipschitz_bound
from lightning_spectral.callbacks import KyFanCertificateCallback, MomentSharpCallback, TrueNormAuditCallback
from lightning_spectral.control import SpectralController, clip_weights
from lightning_spectral.layers.bound import spectral_bound
from lightning_spectral.nn import KroneckerLinear, kroneckerize
from lightning_spectral.operators import register_attention, register_layer

__all__ = [
    "CertifiedAccuracy",
    "KroneckerLinear",
    "KyFanCertificateCallback",
    "MomentSharpCallback",
    "SpectralController",
    "TrueNormAuditCallback",
    "audit",
    "clip_weights",
    "kroneckerize",
    "lipschitz_bound",
    "register_attention",
    "register_layer",
    "spectral_bound",
]

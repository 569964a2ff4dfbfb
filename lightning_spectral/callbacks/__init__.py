"""When things happen in a fit, and logging."""

from lightning_spectral.callbacks.audit import TrueNormAuditCallback
from lightning_spectral.callbacks.ky_fan import KyFanCertificateCallback
from lightning_spectral.callbacks.moment_sharp import MomentSharpCallback

__all__ = ["KyFanCertificateCallback", "MomentSharpCallback", "TrueNormAuditCallback"]

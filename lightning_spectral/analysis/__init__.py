"""Audits, Lipschitz bounds and certified accuracy of a model."""

from lightning_spectral.analysis.attention import AttentionReport
from lightning_spectral.analysis.auditing import audit
from lightning_spectral.analysis.certified_accuracy import CertifiedAccuracy, certified_radius
from lightning_spectral.analysis.divergence_report import DivergedLayer, DivergenceReport
from lightning_spectral.analysis.lipschitz import NoLipschitzBoundError, lipschitz_bound
from lightning_spectral.analysis.report import AuditReport, LayerReport

__all__ = [
    "AttentionReport",
    "AuditReport",
    "CertifiedAccuracy",
    "DivergedLayer",
    "DivergenceReport",
    "LayerReport",
    "NoLipschitzBoundError",
    "audit",
    "certified_radius",
    "lipschitz_bound",
]

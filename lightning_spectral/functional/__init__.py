"""Tensors in, tensors out."""

from lightning_spectral.functional.kronecker.ky_fan import ky_fan_certificate
from lightning_spectral.functional.linalg.moments import moment_bound

__all__ = ["ky_fan_certificate", "moment_bound"]

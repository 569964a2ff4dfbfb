"""Layers whose weight is a sum of Kronecker products, and conversion to them."""

from lightning_spectral.nn.conversion import Conversion, kroneckerize
from lightning_spectral.nn.kronecker_linear import KroneckerLinear

__all__ = ["Conversion", "KroneckerLinear", "kroneckerize"]

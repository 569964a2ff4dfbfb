"""Capping and penalizing layers while they train, in any training loop."""

from lightning_spectral.control.controller import SpectralController
from lightning_spectral.control.one_shot import clip_weights

__all__ = ["SpectralController", "clip_weights"]

"""A proven Lipschitz bound for a whole model, from one rule per operation of its traced graph."""

from lightning_spectral.analysis.lipschitz.propagation import lipschitz_bound
from lightning_spectral.analysis.lipschitz.signals import NoLipschitzBoundError

__all__ = ["NoLipschitzBoundError", "lipschitz_bound"]

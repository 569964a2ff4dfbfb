"""Removing the outward component of each gradient before the optimizer's step, for ``project_gradients``."""

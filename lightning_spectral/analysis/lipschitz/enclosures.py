"""Sets that contain a tensor's change, and are smaller than a ball. docs/maths.md proves each operation on them."""

import math
from dataclasses import dataclass

import torch

from lightning_spectral.analysis.lipschitz.kernels import (
    Kernel,
    add_kernels,
    compose_kernels,
    create_identity,
    create_local_windows,
    is_within_limits,
)

# Each rule works in float64. This factor exceeds its rounding error by orders of magnitude.
ROUND_UP = 1 + 1e-9
_UNDERFLOW_MARGIN = 1e-200
_ELLIPSOID_MARGIN = 1e-5
"""Added to the diagonal of an ellipsoid's matrix, whose norm is 1 and whose rounding error is under 1e-6."""
_MIN_LINEAR_FRACTION = 0.24
"""A chain ends at an activation that leaves less than this fraction of its bound in the linear term."""


@dataclass(frozen=True, eq=False)
class Enclosure:
    """If the model's input changes by ``dx``, the tensor changes by ``scale * kernel(u) + e``.

    ``|u| <= |dx|`` and ``|e| <= remainder * |dx|``. A ``kernel`` of None is the identity. With ``covers_padding``, that
    also holds for the tensor padded with any number of zeros, with the outputs of ``kernel`` continued over them.
    """

    scale: float
    kernel: Kernel | None = None
    remainder: float = 0.0
    covers_padding: bool = False

    @property
    def linear_bound(self) -> float:
        return abs(self.scale) * (1.0 if self.kernel is None else self.kernel.norm)

    @property
    def bound(self) -> float:
        return (self.linear_bound + self.remainder) * ROUND_UP

    @property
    def magnitude(self) -> float:
        """The rounding error of an operation on the linear term is at most ``ROUND_UP - 1`` times this."""
        return abs(self.scale) * (1.0 if self.kernel is None else self.kernel.magnitude)

    @property
    def is_local(self) -> bool:
        return self.kernel is None or self.kernel.is_local


def _round_up(remainder: float, magnitude: float) -> float:
    return remainder * ROUND_UP + (ROUND_UP - 1) * magnitude + _UNDERFLOW_MARGIN


def scale_enclosure(enclosure: Enclosure, factor: float, extra_remainder: float = 0.0) -> Enclosure:
    """``factor`` times the tensor, plus any tensor of its shape whose bound is ``extra_remainder``."""
    remainder = _round_up(abs(factor) * enclosure.remainder + extra_remainder, abs(factor) * enclosure.magnitude)
    return Enclosure(factor * enclosure.scale, enclosure.kernel, remainder, enclosure.covers_padding)


def apply_kernel(outer: Kernel, enclosure: Enclosure) -> Enclosure | None:
    """The result of ``outer`` on the tensor, or None if the two kernels cannot be composed."""
    kernel = outer if enclosure.kernel is None else compose_kernels(outer, enclosure.kernel)
    if kernel is None:
        return None
    if enclosure.is_local or not any(window.reads_padding for window in outer.windows):
        gain = outer.norm
    else:
        # `outer` reads zeros where the composed kernel reads further outputs of the inner one. That mask is an
        # activation with the slopes 0 and 1.
        gain = outer.padded_norm
        if not enclosure.covers_padding:
            enclosure = linearize_activation(enclosure, (0.0, 1.0), enclosure.bound)
    remainder = _round_up(gain * enclosure.remainder, outer.magnitude * enclosure.magnitude)
    return Enclosure(enclosure.scale, kernel, remainder, enclosure.covers_padding and outer.is_local)


def add_enclosures(left: Enclosure, right: Enclosure) -> Enclosure | None:
    """The sum of two tensors of one shape whose enclosures have the same ``u``."""
    remainder = _round_up(left.remainder + right.remainder, left.magnitude + right.magnitude)
    if not (like := left.kernel or right.kernel):
        return Enclosure(left.scale + right.scale, None, remainder)
    if not 0 < (scale := abs(left.scale) + abs(right.scale)) < math.inf:
        return None
    left_kernel, right_kernel = (each.kernel or create_identity(like) for each in (left, right))
    kernel = add_kernels(left_kernel, left.scale / scale, right_kernel, right.scale / scale)
    return None if kernel is None else Enclosure(scale, kernel, remainder)


def _compute_center_and_radius(low: float, high: float) -> tuple[float, float]:
    return (low + high) / 2, (high - low) / 2 + (ROUND_UP - 1) * max(abs(low), abs(high))


def linearize_activation(enclosure: Enclosure, slopes: tuple[float, float], bound: float) -> Enclosure:
    """An activation of a ``bound``-Lipschitz tensor as its mean slope times the tensor, plus a remainder.

    ``u`` stays the same, so the result can be added to a skip connection.
    """
    if enclosure.is_local:
        center, radius = _compute_center_and_radius(*slopes)
        return scale_enclosure(enclosure, center, radius * bound)
    center, radius = _compute_center_and_radius(min(*slopes, 0.0), max(*slopes, 0.0))  # Padding has the slope 0.
    result = scale_enclosure(enclosure, center, radius * enclosure.bound)
    return Enclosure(result.scale, result.kernel, result.remainder, covers_padding=True)


def apply_activation(enclosure: Enclosure, slopes: tuple[float, float]) -> Enclosure | None:
    """An activation with ``slopes`` between two values, or None if a ball would be nearly as tight.

    After a matrix this is one step of ECLipsE-Fast (Xu and Sivaranjani, 2024), extended to any range of slopes. It
    replaces ``u``.
    """
    kernel, bound = enclosure.kernel, enclosure.bound
    center, radius = _compute_center_and_radius(*slopes)
    gain = abs(center) + radius
    if kernel is None or not 0 < gain * bound < math.inf:
        return None
    linear_fraction, center_fraction = enclosure.linear_bound / bound, abs(center) / gain
    if linear_fraction * center_fraction < _MIN_LINEAR_FRACTION:
        return None
    width = len(kernel.taps)
    if any(window.extent > 1 for window in kernel.windows) or not is_within_limits(width, width):
        return linearize_activation(enclosure, slopes, bound)

    # `gram` describes the activation's input and `ellipsoid` its output, each in units of its bound.
    matrix = kernel.taps.flatten(1) / kernel.norm
    identity = torch.eye(width, dtype=matrix.dtype, device=matrix.device)
    gram = torch.addmm(identity, matrix, matrix.T, beta=1 - linear_fraction, alpha=linear_fraction)
    solution = torch.cholesky_solve(gram, torch.linalg.cholesky(identity - (1 - center_fraction) * gram))
    ellipsoid = center_fraction**2 * solution + (1 - center_fraction + _ELLIPSOID_MARGIN) * identity
    factor = torch.linalg.cholesky((ellipsoid + ellipsoid.T) / 2)
    windows = create_local_windows([window.output_size for window in kernel.windows])
    result = Kernel(factor.reshape(width, width, *[1] * len(windows)), windows, known_norm=1 + _ELLIPSOID_MARGIN)
    return Enclosure(_round_up(gain * bound, 0.0), result)

"""The outward component on the matrices and in the subspace of the last polynomial clip. Nothing is read or stored."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_spectral.control.gradient_projection.linearization import compute_tangent, scale_directions
from lightning_spectral.control.polynomial_clip.clipping import MATRIX_TARGET, Grid, stack_operands
from lightning_spectral.control.polynomial_clip.correction import get_basis
from lightning_spectral.control.polynomial_clip.state import PolynomialState
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.projection.contraction import Contraction
from lightning_spectral.functional.projection.outward import compute_outward_component
from lightning_spectral.functional.projection.polynomial import GAIN, ScaledProduct, normalize_matrices
from lightning_spectral.operators.base import Factors, SupportsClip, compute_vjp


def compute_matrix_components(
    weights: Sequence[Tensor],
    gradients: Tensor,
    caps: Tensor,
    state: PolynomialState,
    is_transposed: bool,
    reduce: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Two tensors whose product is to be subtracted from the stacked ``gradients``. See ``clip_matrices_``."""
    stack, contraction = (
        stack_operands(weights, (caps * MATRIX_TARGET).to(weights[0].dtype)),
        Contraction(reduce=reduce),
    )
    directions, scales = normalize_matrices(gradients, contraction, stack.dtype)
    matrices, directions = (stack.mT, directions.mT) if is_transposed else (stack, directions)
    component = _compute_tracked_component(matrices, directions, contraction, state, None)
    torch.bmm(component.left, component.right, out=matrices)
    return stack, scales.mul_(component.coefficients).nan_to_num_(0, 0, 0)


def compute_factor_components(
    operator: SupportsClip, factors: Factors, gradients: Factors, caps: Tensor, state: PolynomialState
) -> Factors:
    """What to subtract from ``gradients``."""
    taps, pullback = compute_vjp(operator.compute_equivalent_taps, factors)
    tangent = compute_tangent(operator, operator.compute_equivalent_taps, factors, gradients)
    grid = Grid(taps, caps, state)
    scales = compute_row_norms(tangent.flatten(1)).div_(GAIN).to(grid.targets.dtype)

    def compute_component(position: Tensor | None, matrices: Tensor) -> ScaledProduct:
        directions = grid.evaluate(tangent, scales, position)
        return _compute_tracked_component(matrices, directions, grid.contraction, state, position)

    tap_components, norms = grid.apply_adjoint(taps, compute_component)
    return scale_directions(operator, pullback(tap_components), norms, scales)


def _compute_tracked_component(
    matrices: Tensor, gradients: Tensor, contraction: Contraction, state: PolynomialState, position: Tensor | None
) -> ScaledProduct:
    if state.bases is None:
        return compute_outward_component(matrices, gradients, contraction)
    basis = get_basis(state.bases, position, matrices)
    component = compute_outward_component(torch.bmm(basis, matrices), torch.bmm(basis, gradients), contraction)
    return component._replace(left=torch.bmm(basis.mT, component.left))

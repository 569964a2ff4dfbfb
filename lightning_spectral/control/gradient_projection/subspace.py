"""The outward component on the matrices that the subspace clip has found near their caps, and in its subspace."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_spectral.control.gradient_projection.linearization import compute_tangent, scale_directions
from lightning_spectral.control.subspace_clip.selection import Array, MatrixSelection
from lightning_spectral.control.subspace_clip.state import ClipState
from lightning_spectral.functional.linalg.devices import get_batch_entries
from lightning_spectral.functional.linalg.low_rank import LowRankProduct, matmul_row_blocked
from lightning_spectral.functional.linalg.subspace import compute_row_norms, orthonormalize
from lightning_spectral.functional.projection.contraction import Contraction
from lightning_spectral.functional.projection.outward import compute_outward_component
from lightning_spectral.operators.base import ClipSettings, Factors, SupportsClip, broadcast_per_layer, compute_vjp

_MIN_NORM_RATIO = 0.88
"""A matrix whose norm is under this fraction of the clip's threshold is skipped. Its weight would be under 1.3%."""
_MAX_MATRIX_COUNT = 32
"""A layer is projected at this many frequencies at most: those nearest the cap."""


def project_matrix_gradients_(
    weights: Sequence[Tensor], gradients: Sequence[Tensor | None], caps: Tensor, state: ClipState
) -> None:
    """Subtract the outward components from the ``gradients`` of real matrices, with no stacked copy of a large one."""
    targets = caps * ClipSettings().threshold
    priorities = _compute_priorities(state, targets, 1)[:, 0]
    if not (selected := {i: x for i, x in enumerate(gradients) if x is not None and priorities[i] > 0}):
        return
    rows, targets = list(selected), targets[list(selected)].to(weights[0].dtype).view(-1, 1, 1)
    operands, bases = [[weights[i] for i in rows], list(selected.values())], _get_bases(state, (rows, 0, 0))
    if (weights[0].shape[0] > weights[0].shape[1]) == (bases is None):
        operands = [[x.mT for x in each] for each in operands]
    images = operands if bases is None else [list(map(matmul_row_blocked, bases, x, strict=True)) for x in operands]
    components = compute_components(torch.stack(images[0]).div_(targets), torch.stack(images[1]))
    if bases is None:
        torch._foreach_sub_(operands[1], components.unbind())
        return
    for gradient, basis, component in zip(operands[1], bases.split(1), components.split(1), strict=True):
        if gradient.is_contiguous():
            LowRankProduct(basis, component).add_to(gradient[None], -1)
        else:
            LowRankProduct(component, basis).add_to(gradient.mT[None], -1)


def compute_factor_components(
    operator: SupportsClip, factors: Factors, gradients: Factors, caps: Tensor, state: ClipState
) -> Factors | None:
    """What to subtract from ``gradients``, or None if no matrix is near its cap."""
    originals, gradients = factors, operator.split_groups(gradients)[1]
    threshold, (operator, factors) = operator.get_clip_settings(factors).threshold, operator.split_groups(factors)
    targets, layout = threshold * caps.repeat_interleave(len(factors[0]) // len(caps)), operator.get_layout(factors)
    if not (selection := MatrixSelection.from_priorities(_compute_priorities(state, targets, layout.matrix_count))):
        return None
    layers: Any = selection.layers
    selected, gradients, targets = selection.gather(factors), selection.gather(gradients), targets[layers]
    matrix_entries = len(targets) * layout.groups * layout.rows * layout.columns
    terms, norms = [], []
    for chunk in selection.split(max(get_batch_entries(caps.device) // matrix_entries, layout.min_chunk_size)):
        compute = functools.partial(_compute_matrices, operator, chunk)
        matrices, pullback = compute_vjp(compute, selected)
        operands = [matrices, compute_tangent(operator, compute, selected, gradients)]
        bases = _get_bases(state, chunk.index)
        if is_transposed := layout.is_tall == (bases is None):
            operands = [x.mT for x in operands]
        images = operands if bases is None else [bases @ x for x in operands]
        components = compute_components(images[0] / broadcast_per_layer(targets, matrices), images[1])
        norms.append(compute_row_norms(components.flatten(1).view(components.dtype.to_real())))
        components = components if bases is None else bases.mH @ components
        terms.append(pullback(components.mT if is_transposed else components))
    directions = tuple(functools.reduce(torch.add, column) for column in zip(*terms, strict=True))
    scaled = scale_directions(operator, directions, compute_row_norms(torch.stack(norms, 1)))
    results = tuple(map(torch.zeros_like, factors))
    for result, values in zip(results, scaled, strict=True):
        result[layers] = values
    return tuple(map(Tensor.view_as, results, originals, strict=True))


def _compute_matrices(operator: SupportsClip, selection: MatrixSelection, *factors: Tensor) -> Tensor:
    return operator.compute_matrices(factors, selection.get_matrix_indices(factors[0].device))


def compute_components(matrices: Tensor, gradients: Tensor) -> Tensor:
    """``compute_outward_component`` as one tensor, for real or complex operands with any leading axes."""
    is_complex, operands = matrices.is_complex(), [matrices.flatten(0, -3), gradients.flatten(0, -3)]
    if is_complex:
        operands = [torch.cat([x.real, x.imag], 1) for x in operands]
    component = compute_outward_component(operands[0], operands[1], Contraction(is_complex))
    product = torch.bmm(component.left.mul_(component.coefficients), component.right)
    return (torch.complex(*product.chunk(2, 1)) if is_complex else product).view(matrices.shape)


def _compute_priorities(state: ClipState, targets: Tensor, matrix_count: int) -> Array:
    """``(layers, matrices)``, positive where a norm may be near its target. Before the first clip, all may be."""
    if state.max_singular_values.shape != (len(targets), matrix_count):
        return np.ones((len(targets), matrix_count))
    priorities = state.max_singular_values.numpy(force=True) / targets.numpy(force=True)[:, None] - _MIN_NORM_RATIO
    np.put_along_axis(priorities, np.argsort(-priorities, kind="stable")[:, _MAX_MATRIX_COUNT:], 0, 1)
    return priorities


def _get_bases(state: ClipState, index: Any) -> Tensor | None:
    """Orthonormal rows that multiply the matrices at ``index`` from the left, when their long side comes first."""
    return orthonormalize(state.subspace.bases[index].conj()) if state.subspace.rank else None

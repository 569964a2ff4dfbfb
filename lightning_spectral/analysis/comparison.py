"""Measuring how a layer's weight W differs from its reference W0."""

import dataclasses
import math

import torch
from torch import Tensor

from lightning_spectral.analysis.report import LayerReport
from lightning_spectral.functional.linalg.gram import upcast
from lightning_spectral.layers.bucket import Bucket, create_buckets, find_finite_layers
from lightning_spectral.layers.layer import Layer
from lightning_spectral.operators import Dense, Diagonal, KroneckerSum
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.base import Factors, Operator

# The definition of Shuttleworth et al., "LoRA vs Full Fine-tuning: An Illusion of Equivalence".
_TOP_VECTOR_COUNT = 10
_MIN_COSINE = 0.5

_RESOLUTION = 1e-5
"""Singular values closer than this fraction of the norm count as equal: rounding alone can mix their vectors."""


def compare_bucket(
    bucket: Bucket, factors: Factors, references: dict[Layer, Layer], reports: dict[str, LayerReport]
) -> dict[str, LayerReport]:
    """``reports`` with the comparison added, for each layer of ``bucket`` that is in ``references``."""
    compared = {}
    for layer in filter(references.__contains__, bucket.layers):
        (reference,) = create_buckets([references[layer]])
        reference_factors = dataclasses.replace(reference, device=bucket.device).stack()
        for part, name in enumerate(layer.names):
            own = _select_row(bucket.operator, factors, bucket.names.index(name))
            others = _select_row(reference.operator, reference_factors, part)
            compared[name] = _compare_operators(reports[name], *own, *others)
    return compared


def compute_update(
    operator: Operator, factors: Factors, reference_operator: Operator, reference: Factors
) -> tuple[Operator, Factors]:
    """W - W0 for each layer of a stack, as an operator and its factors."""
    operator, factors = _merge_adapters(operator, factors)
    reference_operator, reference = _merge_adapters(reference_operator, reference)
    has_same_shapes = [factor.shape for factor in factors] == [factor.shape for factor in reference]
    if isinstance(operator, KroneckerSum) and has_same_shapes and not operator.can_materialize(factors):
        # A x B - A0 x B0 = (A - A0) x B + A0 x (B - B0), in which no large terms cancel.
        (A, B), (first, second) = factors, reference
        return operator, (torch.cat([A - first, first], 1), torch.cat([B, B - second], 1))
    if isinstance(operator, Diagonal) and isinstance(reference_operator, Diagonal):
        return Diagonal(), (operator.compute_gains(factors) - reference_operator.compute_gains(reference),)
    if len(factors) == len(reference) == 1:
        return operator, (factors[0] - reference[0],)
    return Dense(), (_materialize(operator, factors)[0] - _materialize(reference_operator, reference)[0],)


def _select_row(operator: Operator, factors: Factors, row: int) -> tuple[Operator, Factors]:
    operator = operator.select_layer(row) if isinstance(operator, Adapted) else operator
    return _merge_adapters(operator, tuple(upcast(factor[row : row + 1]) for factor in factors))


def _merge_adapters(operator: Operator, factors: Factors) -> tuple[Operator, Factors]:
    """Adapted layers as the plain layers that merging would give. Any others are unchanged."""
    if not isinstance(operator, Adapted):
        return operator, factors
    weights = operator.materialize(factors)[0]
    return operator.inner, (weights.mT if operator.is_transposed else weights,)


def _compare_operators(
    report: LayerReport, operator: Operator, factors: Factors, reference_operator: Operator, reference: Factors
) -> LayerReport:
    if not find_finite_layers(factors + reference).item():
        return dataclasses.replace(report, update_norm=math.nan, reference_norm=math.nan, update_stable_rank=math.nan)
    update_operator, update = compute_update(operator, factors, reference_operator, reference)
    if update_operator == Dense():
        factors, reference = _materialize(operator, factors), _materialize(reference_operator, reference)
    elif isinstance(reference_operator, Diagonal):
        reference = (reference_operator.compute_gains(reference),)
    operator = update_operator
    before, change = (operator.compute_spectrum(x, len(report.singular_values)) for x in (reference, update))
    return dataclasses.replace(
        report,
        update_norm=change.norm.item(),
        reference_norm=before.norm.item(),
        update_stable_rank=(change.energy / change.norm.square()).nan_to_num(0).item(),
        intruder_count=_count_intruders(factors[0][0], reference[0][0]) if operator == Dense() else None,
        reference_singular_values=before.values[0].cpu(),
    )


def _materialize(operator: Operator, factors: Factors) -> Factors:
    return (operator.compute_matrices(factors, slice(None))[:, 0, 0],)


def _count_intruders(weight: Tensor, reference: Tensor) -> int:
    """The number of top left singular vectors of ``weight`` that are far from all those of ``reference``.

    Every unit vector in the span of a repeated singular value's vectors is a singular vector too, so the cosine is
    taken with that span. Orthogonal and clipped weights have such values.
    """
    _, vectors = _compute_left_vectors(weight, _TOP_VECTOR_COUNT)
    values, reference_vectors = _compute_left_vectors(reference, min(reference.shape))
    if not len(values):
        return vectors.shape[1]
    cumulative = torch.nn.functional.pad((vectors.mH @ reference_vectors).abs().square().cumsum(1), (1, 0))
    ends = torch.searchsorted(values, values + _RESOLUTION * values[-1])
    squared_cosines = (cumulative[:, ends] - cumulative[:, :-1]).amax(1)
    return int((squared_cosines < _MIN_COSINE**2).sum())


def _compute_left_vectors(matrix: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """The largest nonzero singular values, ascending and in any unit, and their left vectors as columns."""
    matrix = matrix / torch.linalg.vector_norm(matrix, math.inf).clamp(min=torch.finfo(torch.float64).tiny)
    is_tall = len(matrix) > matrix.shape[1]
    squares, vectors = torch.linalg.eigh(matrix.mH @ matrix if is_tall else matrix @ matrix.mH)
    values = squares.clamp(min=0).sqrt()
    start = len(values) - min(max_count, int((values > _RESOLUTION * values[-1]).sum()))
    values, vectors = values[start:], vectors[:, start:]
    return values, matrix @ (vectors / values) if is_tall else vectors

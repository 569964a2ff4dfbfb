"""Skipping the base of a LoRA layer, or those of a convolution's frequencies, that cannot have reached the cap.

By Weyl's inequality, a norm is at most its last measurement plus the norm of the adapter's change since.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_spectral.control.adapters.subspace import TRACKED_KEYS
from lightning_spectral.control.projectors import Projection
from lightning_spectral.functional.linalg.tracker import Bases
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.adapted.products import AdaptedProducts
from lightning_spectral.operators.base import Factors

_NORMS = len(TRACKED_KEYS)
"""The key in the stored state of the norms ``(layers, frequencies)``. The factors that they are for have the next."""

type ProjectFunction = Callable[[AdaptedProducts, Bases], Projection]
"""It corrects the factors in place, and its norms are ``(layers, frequencies)``."""


def project_due_frequencies_(
    operator: Adapted, factors: Factors, bases: Bases, limits: Tensor, project_fn: ProjectFunction
) -> Projection:
    """Call ``project_fn`` on the frequencies whose norm may be over ``limits``, until no other one may be."""
    products, limits, changed = AdaptedProducts(operator, factors), limits[:, None], False
    norms = limits.new_full((len(limits), products.layout.matrix_count), math.inf)
    if _NORMS in bases:
        previous = tuple(bases[_NORMS + 1 + index] for index in range(len(factors)))
        norms = bases[_NORMS] + products.estimate_change_norms(previous, factors)
        if (norms <= limits).all():
            return Projection(bases[_NORMS].amax(1), False)
    is_due = ~(norms <= limits).all(0)
    while not is_due.all():
        frequencies, previous = is_due.nonzero()[:, 0], tuple(map(torch.clone, factors))
        tracked = {key: bases[key][:, frequencies] for key in TRACKED_KEYS if key in bases}
        projection = project_fn(AdaptedProducts(operator, factors, frequencies[None]), tracked)
        for key, vectors in tracked.items():
            bases[key][:, frequencies] = vectors
        changed |= projection.changed
        norms += products.estimate_change_norms(previous, factors)
        norms[:, frequencies] = projection.norms
        if not (is_new := ~(is_due | (norms <= limits).all(0))).any():
            break
        is_due |= is_new
    else:
        norms, is_corrected = project_fn(products, bases)
        changed |= is_corrected
    bases.update(enumerate((norms, *map(torch.clone, factors)), _NORMS))
    return Projection(norms.amax(1), changed)

"""The subspace of inputs in which an adapted layer is measured and corrected. Every value here is an estimate."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_spectral.functional.linalg.small_grams import (
    compute_gram,
    compute_positive_part,
    create_identity,
    estimate_top_eigenvalues,
    find_top_subspace,
    is_positive_definite,
    orthonormalize_rows,
)
from lightning_spectral.functional.linalg.subspace import compute_row_norms
from lightning_spectral.functional.linalg.tracker import Bases
from lightning_spectral.operators.adapted.products import AdaptedProducts
from lightning_spectral.operators.base import Factors, broadcast_per_layer, compute_polyak_step_sizes, compute_vjp

_OVERSAMPLING = 4
_WARMUP_ITERATIONS = 8
_RESTART_WEIGHT = 1e-6
"""A multiple of a random vector that is added to each tracked one, so that a zero row recovers."""
_BISECTION_STEPS = 10
TRACKED_KEYS = _VECTORS, _IMAGES = 0, 1
"""The keys in the stored state of the tracked vectors, and of their last images."""


class AdapterSubspace:
    """An update of rank ``r`` lifts at most ``r`` singular values above the base's norm, so that many are tracked.

    The subspace is spanned by the tracked vectors, a power step from them, and the rows of ``A`` and ``B^H W``. Those
    rows span the range of the change that LoRA makes to ``W^H W``, so a new direction is seen in the step that adds it.

    Args:
        factors: The corrections change them in place.
        bases: The state between steps, which is updated in place.
        decompose: Whether the small matrices may be decomposed, and values read on the host.

    Attributes:
        images: The products of the subspace's basis with the layer, as of the last ``advance`` or correction.
    """

    def __init__(self, products: AdaptedProducts, factors: Factors, bases: Bases, *, decompose: bool) -> None:
        self._products, self._factors, self._bases, self._decompose = products, factors, bases, decompose
        self._count, layout = products.rank + _OVERSAMPLING, products.layout
        self.is_complete = layout.columns <= 2 * (self._count + products.rank)
        if self.is_complete:
            self._set_vectors(products.create_vectors(None, layout.columns))
            return
        self._random = products.create_vectors(self._count, layout.columns)
        if _VECTORS not in bases or bases[_VECTORS].shape != self._random.shape:
            bases[_VECTORS] = orthonormalize_rows(self._random)
            bases[_IMAGES] = products.multiply(factors, bases[_VECTORS]).nan_to_num_(0, 0, 0)
            for _ in range(_WARMUP_ITERATIONS):
                self.advance()

    def use_tracked_vectors(self) -> None:
        """Restrict the subspace to the tracked vectors, and leave the state as it is."""
        if not self.is_complete:
            self._set_vectors(self._bases[_VECTORS])

    def advance(self) -> None:
        """Extend the tracked vectors to a new subspace, and track the top singular vectors within that."""
        if self.is_complete:
            return
        products, factors, bases = self._products, self._factors, self._bases
        output_probes = products.create_vectors(products.rank, products.layout.rows)
        outputs = products.multiply_updates(factors, self._random[..., : products.rank, :])
        directions = [
            bases[_VECTORS].add(self._random, alpha=_RESTART_WEIGHT),
            products.multiply_updates(factors, output_probes, adjoint=True),
            products.multiply(factors, torch.cat([bases[_IMAGES], outputs], -2), adjoint=True),
        ]
        self._set_vectors(orthonormalize_rows(torch.cat(directions, -2)))
        rotation = find_top_subspace(self._gram.nan_to_num(0, 0, 0), self._count, decompose=self._decompose)
        for key, rows in ((_VECTORS, self._vectors), (_IMAGES, self.images)):
            bases[key].copy_((rotation.to(rows.dtype) @ rows).nan_to_num_(0, 0, 0))

    def compute_images(self, *factors: Tensor) -> Tensor:
        return self._products.compute_images(factors, self._vectors, self._base_images)

    def estimate_norms(self) -> Tensor:
        """From below, ``(layers,)``; NaN for a layer that is not finite."""
        return self.estimate_frequency_norms().amax(1)

    def estimate_frequency_norms(self) -> Tensor:
        return estimate_top_eigenvalues(self._gram).amax(2).sqrt()

    def estimate_previous_norms(self) -> Tensor:
        """``estimate_norms`` as of the last ``advance``, which may have been in an earlier step."""
        if self.is_complete:
            return self.estimate_norms()
        return compute_row_norms(self._bases[_IMAGES]).flatten(1).amax(1)

    def is_under(self, limits: Tensor) -> Tensor:
        """Whether each layer's norm in the subspace is under its entry of ``limits``."""
        return _is_dominated(self._gram, _create_diagonals(limits.square(), self._gram))

    def compute_targets(self, caps: Tensor, threshold: float) -> Tensor:
        """The matrices that the Gram matrices are held under: ``(threshold * cap)^2 I``, or more if the base needs it.

        In a direction where the base is near the cap, the target is halfway between them, so a zero adapter meets it.
        """
        gram = compute_gram(self._compute_frozen_images()).nan_to_num(0, 0, 0)
        squared_caps = _create_diagonals(caps.square(), gram)
        excess = compute_positive_part(gram - (2 * threshold**2 - 1) * squared_caps, decompose=self._decompose)
        return threshold**2 * squared_caps + excess / 2

    def subtract_excess_(self, targets: Tensor) -> None:
        """One Polyak step on the factors, for the distance of the Gram matrices from those under ``targets``."""
        operator, difference = self._products.operator, (targets - self._gram).nan_to_num(0, 0, 0)
        excess = compute_positive_part(-difference, decompose=self._decompose)
        excess *= ~is_positive_definite(difference)[..., None, None]
        # Unit norms keep the gradients within the range of float32.
        norms = compute_row_norms(excess.flatten(1))
        directions = (excess / broadcast_per_layer(norms, excess)).nan_to_num(0).to(self.images.dtype)
        pullback = compute_vjp(self.compute_images, self._factors).pullback
        gradients = operator.drop_frozen(pullback(2 * directions @ self.images))
        step_sizes = (norms * compute_polyak_step_sizes(gradients, torch.ones_like(norms))).nan_to_num(0, 0, 0)
        for factor, gradient in zip(operator.drop_frozen(self._factors), gradients, strict=True):
            factor.sub_((gradient * broadcast_per_layer(step_sizes, factor)).nan_to_num_(0, 0, 0))
        self._update_images()

    def scale_under_(self, targets: Tensor, margins: Tensor) -> None:
        """Scale the trained adapters by the largest factor, up to 1, that meets ``targets + margins I``."""
        limits = targets + _create_diagonals(margins, targets)
        if self._decompose and _is_dominated(self._gram, limits).all():
            return
        frozen = self._compute_frozen_images()
        constant, quadratic = compute_gram(frozen), compute_gram(self.images - frozen)
        linear, is_finite = self._gram - constant - quadratic, self._gram.isfinite().flatten(1).all(1)

        def is_feasible(scales: Tensor) -> Tensor:
            scales = broadcast_per_layer(scales, linear)
            return _is_dominated(constant + scales * (linear + scales * quadratic), limits) | ~is_finite

        self._products.operator.scale_(self._factors, find_max_scales(is_feasible, margins))
        self._update_images()

    def _set_vectors(self, vectors: Tensor) -> None:
        self._vectors, self._base_images = vectors, self._products.multiply_base(vectors)
        self._update_images()

    def _update_images(self) -> None:
        self.images = self.compute_images(*self._factors)
        self._gram = compute_gram(self.images)

    def _compute_frozen_images(self) -> Tensor:
        return self._products.compute_frozen_images(self._factors, self._vectors, self._base_images)


def find_max_scales(is_feasible: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """For each layer, 1 if it is feasible; else the largest feasible scale that bisection finds, or 0."""
    lower = is_feasible(torch.ones_like(like)).to(like.dtype)
    for step in range(1, _BISECTION_STEPS + 1):
        candidates = (lower + 0.5**step).clamp(max=1)
        lower = candidates.where(is_feasible(candidates), lower)
    return lower


def _create_diagonals(values: Tensor, like: Tensor) -> Tensor:
    return broadcast_per_layer(values, like) * create_identity(like)


def _is_dominated(grams: Tensor, limits: Tensor) -> Tensor:
    return is_positive_definite(limits - grams).flatten(1).all(1)

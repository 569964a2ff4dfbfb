"""Branch and bound over frequencies: prove that no symbol exceeds a target, and raise the target when one does."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_spectral.functional.bounds.control_points import find_unproven_kernels
from lightning_spectral.functional.bounds.lattice import Lattice, compute_deficit, count_even_points
from lightning_spectral.functional.bounds.symbol_grams import SymbolGrams, get_single_precision_margin
from lightning_spectral.functional.linalg import devices
from lightning_spectral.functional.linalg.single_precision import has_ieee_products
from lightning_spectral.functional.linalg.top_eigenvalue import estimate_norms

_MAX_DEFICIT, _SMALL_DEFICIT, _FINAL_DEFICIT = 0.3, 0.02, 0.0043


class Level(NamedTuple):
    """A ``lattice`` whose cell around the maximum has a corner of at least ``1 - deficit`` times that maximum."""

    lattice: Lattice
    deficit: float


class Refinement:
    """Holds a lower bound on each layer's norm, which determines the layer's target.

    A target never decreases, so what was proven under an earlier one stays proven.
    """

    def __init__(self, taps: Tensor, cap: Tensor | None, grid: Sequence[int] | None) -> None:
        layer_count, _, size, _, *extent = taps.shape
        self.cap = cap
        self.lower = taps.new_zeros(layer_count, dtype=torch.float64)
        # Small symbols have distinct peaks and cheap tests, so a tighter bound costs little.
        self.tolerance = 1.0075 if size <= 32 else 1.0195
        self.points = tuple(grid or count_even_points(extent, _FINAL_DEFICIT))
        margin = get_single_precision_margin(size, extent)
        is_dense_grid = all(n >= 2 * k - 1 for n, k in zip(self.points, extent, strict=True))
        is_single = size > 32 and margin < 0.005 and is_dense_grid and has_ieee_products(taps.device)
        self.dtype = torch.float32 if is_single else torch.float64
        # A symbol that fails a test has a norm of at least this fraction of the threshold.
        self.failure_ratio = 1 - margin if is_single else 1.0
        self.levels: list[Level] = []
        for stride in (2**power for power in range(max(self.points).bit_length())):
            if grid is None:
                deficit = compute_deficit(extent, [stride / n for n in self.points])
            else:
                deficit = _compute_grid_deficit(extent, self.points, stride)
            if deficit <= _FINAL_DEFICIT:
                self.levels.clear()
            if deficit <= _MAX_DEFICIT:
                self.levels.insert(0, Level(Lattice(self.points, stride, not taps.is_complex(), taps.device), deficit))

    def compute_targets(self) -> Tensor:
        """Each layer's cap while that can still be proven, and otherwise ``tolerance`` times its lower bound."""
        tight = self.lower * self.tolerance
        if self.cap is None:
            return tight
        return torch.where(self.lower < self.cap * (1 - self.levels[-1].deficit) * self.failure_ratio, self.cap, tight)

    def prove(self, kernels: Tensor, layers: Tensor) -> None:
        """Afterwards ``sup_w ||S(w)|| <= compute_targets()[layers[i]]`` for the symbol ``S`` of each ``kernels[i]``."""
        grams = SymbolGrams(kernels, self.dtype)
        if self.cap is not None and devices.is_launch_bound(grams.device):
            unproven = find_unproven_kernels(grams, self.compute_targets()[layers])
            if not len(unproven):
                return
            if len(unproven) < len(layers):
                grams, layers = SymbolGrams(kernels[unproven], self.dtype), layers[unproven]
        self._raise_lower(layers, 2 * grams.bound_rounding_error().sqrt())
        levels = self._select_levels(grams, layers)
        failed = layers.new_ones(len(layers), len(levels[0].lattice.frequencies[0]), dtype=torch.bool)
        for index, level in enumerate(levels):
            if index:
                failed = level.lattice.refine_mask(levels[index - 1].lattice, failed)
            while True:
                targets = self.compute_targets()
                failed = self._test_corners(grams, layers, level, failed)
                if not failed.any():
                    return
                # Repeat a coarse level only if a target has increased, since its corners may now pass.
                if level is not levels[-1] and not (failed.any(1) & (self.compute_targets() > targets)[layers]).any():
                    break

    def _select_levels(self, grams: SymbolGrams, layers: Tensor) -> list[Level]:
        """Estimate the symbols at a few frequencies, and skip the coarse levels at which most cells would fail."""
        points = grams.sample_turns.new_tensor(self.points)
        turns = ((grams.sample_turns * points).round() / points).unique(dim=0)
        # With no level to skip, fewer frequencies give a good enough first target.
        norms = grams.estimate_norms(turns[::4] if len(self.levels) == 1 else turns)
        self._raise_lower(layers, norms.amax(1))
        ratios = norms / self.compute_targets()[layers, None]
        skipped = sum(bool((ratios > 1 - level.deficit).double().mean() > 0.2) for level in self.levels[:-1])
        return self.levels[skipped:]

    def _test_corners(self, grams: SymbolGrams, layers: Tensor, level: Level, mask: Tensor) -> Tensor:
        """The corners in ``mask`` whose norm cannot be proven to be under ``1 - deficit`` times their target."""
        failed, rounding, is_fine = torch.zeros_like(mask), grams.bound_rounding_error(), level.deficit < _SMALL_DEFICIT
        for kernel_index, point_index, batch in grams.evaluate(level.lattice.frequencies[0], mask):
            layer = layers[kernel_index]
            threshold = self.compute_targets()[layer] * (1 - level.deficit)
            limit = grams.compute_limits(threshold, rounding[kernel_index])
            # The moment bound of a large symbol is too loose to pass a corner that is near a coarser level's failure.
            skips_moments = grams.is_single and is_fine
            over = torch.ones_like(limit, dtype=torch.bool) if skips_moments else batch.bound_by_moments() > limit
            if over.any():
                over = over.masked_scatter(over, ~batch.select(over).is_below(limit[over]))
            if not over.any():
                continue
            failed[kernel_index, point_index] = over
            self._raise_lower(layer[over], threshold[over] * self.failure_ratio)
            # A corner that fails at a fine level may be a new peak. Under the cap that only matters at the last level.
            if level is not self.levels[-1] and self.cap is not None:
                over &= (self.compute_targets() > self.cap)[layer]
            if is_fine and over.any():
                self._raise_lower(layer[over], estimate_norms(batch.select(over)))
        return failed

    def _raise_lower(self, layers: Tensor, values: Tensor) -> None:
        self.lower.scatter_reduce_(0, layers, values, "amax")


def _compute_grid_deficit(extent: Sequence[int], points: Sequence[int], stride: int) -> float:
    """The deficit of every ``stride``-th frequency, relative to the maximum over the grid of ``points``."""
    # Nothing between grid points counts, but the curvature is still that of the supremum.
    gaps = [1 / n if min(stride, n // 2) > 1 else 0.0 for n in points]
    grid_deficit = compute_deficit(extent, gaps)
    return compute_deficit(extent, [stride * gap for gap in gaps]) / (1 - grid_deficit) if grid_deficit < 1 else 1.0

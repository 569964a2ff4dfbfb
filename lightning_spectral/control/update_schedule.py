"""Predicting whether a batch that ran no optimizer hook has updated a layer, which saves reading its checksum."""

from dataclasses import dataclass

_MIN_UNREPORTED_COUNT = 2
_MAX_PREDICTED_GAP = 64
"""A longer pause is no pattern, and predicting it again would hide that many updates if the hooks stopped."""


@dataclass
class UpdateSchedule:
    """One layer's history. Two patterns are predicted, and any other is read at each batch that runs no hook.

    - Every batch updates the layer with no hook, as a replayed CUDA graph does.
    - Only hooks update it, with some batches between them, as in a GAN or in manual gradient accumulation.

    Attributes:
        unreported_count: The number of checks that found a change.
        has_idled: Whether a check has found none.
        gap: The number of batches since the last hook.
        max_gap: The largest ``gap`` that a hook has ended.
    """

    unreported_count: int = 0
    has_idled: bool = False
    gap: int = 0
    max_gap: int = 0

    def predict_update(self) -> bool | None:
        """Whether the present batch updates the layer if it runs no hook, or None if that has to be checked."""
        if self.unreported_count:
            return True if self.unreported_count >= _MIN_UNREPORTED_COUNT and not self.has_idled else None
        return False if self.gap < self.max_gap <= _MAX_PREDICTED_GAP else None

    def record_hook(self) -> None:
        self.gap, self.max_gap = 0, max(self.gap, self.max_gap)

    def record_batch_without_hook(self, has_changed: bool | None) -> None:
        """``has_changed`` is None if the batch was not checked."""
        self.gap += 1
        self.unreported_count += has_changed is True
        self.has_idled |= has_changed is False

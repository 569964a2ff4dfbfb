"""What the engine needs from the training loop that drives it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch.optim import Optimizer

from lightning_spectral.layers.tracker import LayerTracker


class TrainingLoop(Protocol):
    def get_optimizers(self) -> Sequence[Optimizer]: ...

    def is_resumed(self) -> bool:
        """Whether the model's weights come from earlier steps of this run."""

    def calls_step_hooks(self) -> bool:
        """Whether an optimizer that has run its step hooks once runs them in every step."""

    def find_errors(self, tracker: LayerTracker) -> list[str]:
        """Why the loop's own settings do not work with the selected layers."""

    def get_penalty_strengths(self) -> Mapping[str, float]:
        """The ``alpha`` of each penalty on the model, by the name of the class that adds it."""

    def get_logger_step(self) -> int:
        """The number of completed steps, as the loggers count them."""

    def should_log(self, step: int) -> bool: ...

    def log_scalars(self, scalars: Mapping[str, float]) -> None: ...

    def print(self, message: str) -> None:
        """Print on the first rank."""

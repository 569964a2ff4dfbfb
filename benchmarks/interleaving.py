"""Runs several fits on one thread, switching between them every ``STEPS_PER_SLICE`` steps.

A shared machine's speed varies over time by more than a callback's overhead. That variation biases sequential
fits, but affects interleaved fits equally.
"""

import time
from collections.abc import Callable, Sequence

import lightning.pytorch as pl
from greenlet import getcurrent, greenlet

from benchmarks.fitting import FitTimer

STEPS_PER_SLICE = 10


class InterleavedFitTimer(FitTimer):
    """A timer for a fit under ``run_interleaved``. It is paused while the other fits run."""

    def on_train_batch_end(self, trainer: pl.Trainer, *arguments) -> None:
        super().on_train_batch_end(trainer, *arguments)
        if trainer.global_step % STEPS_PER_SLICE == 0:
            # Optimizer hooks are global. A callback that is removed from its Trainer ignores the other fits' steps.
            callbacks, trainer.callbacks = trainer.callbacks, []
            with self.pause_timer(trainer):
                getcurrent().parent.switch()
            trainer.callbacks = callbacks


def end_step(step_count: int) -> None:
    """For a fit without a Lightning Trainer: let the other fits run, if ``step_count`` completes a slice."""
    if step_count % STEPS_PER_SLICE == 0:
        getcurrent().parent.switch()


def run_interleaved(fits: Sequence[Callable[[], None]]) -> list[float]:
    """Returns the seconds for which each fit ran."""
    seconds = dict.fromkeys(map(greenlet, fits), 0.0)
    running = list(seconds)
    while running:
        for fit in running:
            start = time.perf_counter()
            fit.switch()
            seconds[fit] += time.perf_counter() - start
        # Fits end in reverse order, so that each Trainer restores the signal handlers that it replaced.
        running = [fit for fit in reversed(seconds) if not fit.dead]
    return list(seconds.values())

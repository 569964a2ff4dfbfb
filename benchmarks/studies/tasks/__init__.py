"""The training tasks, by the name in ``Trial.task``."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.experiments.runner import Result
from benchmarks.studies.tasks.classifiers import train_classifier
from benchmarks.studies.tasks.datasets import Datasets
from benchmarks.studies.tasks.gan import train_gan
from benchmarks.studies.tasks.pendulum import train_agent
from benchmarks.studies.tasks.transformer import train_transformer
from benchmarks.studies.trial import Trial


@dataclass(frozen=True)
class Task:
    """``initial_lr`` and ``initial_scale`` start the searches for the rate and for the scale of ``spectral_norm``."""

    train: Callable[[Datasets, Trial], Result]
    metric: str
    digits: int
    is_maximized: bool
    steps: int
    initial_lr: float
    initial_scale: float


TASKS = {
    "transformer": Task(train_transformer, "loss", 3, False, steps=400, initial_lr=0.01, initial_scale=2.0),
    "constrained": Task(
        partial(train_transformer, is_constrained=True), "loss", 3, False, steps=400, initial_lr=0.01, initial_scale=2.0
    ),
    "mlp": Task(train_classifier, "accuracy", 1, True, steps=400, initial_lr=0.004, initial_scale=1.5),
    "resnet": Task(train_classifier, "accuracy", 1, True, steps=300, initial_lr=0.016, initial_scale=1.5),
    "convnet": Task(train_classifier, "accuracy", 1, True, steps=300, initial_lr=0.008, initial_scale=1.5),
    "gan": Task(train_gan, "Frechet distance", 2, False, steps=600, initial_lr=0.008, initial_scale=1.0),
    "pendulum": Task(train_agent, "return", 1, True, steps=1500, initial_lr=0.004, initial_scale=2.0),
}

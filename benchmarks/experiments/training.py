"""Trains one trial with a real Trainer, and records its metrics."""

import math
import statistics
import time
from collections.abc import Callable, Iterable

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from benchmarks.experiments.arms import ARMS
from benchmarks.experiments.flops import FlopCounter
from benchmarks.experiments.runner import Result, Trial, Workspace
from benchmarks.fitting import create_quiet_trainer
from lightning_spectral.analysis.gradient_history import GradientHistory
from lightning_spectral.recipes import Classifier

CPU = torch.device("cpu")
_WINDOW = 8
_EXPLODED_LOSS = 2 * math.log(10)
_CURVE_POINTS = 22


def create_network(workspace: Workspace, trial: Trial) -> nn.Module:
    torch.manual_seed(trial.seed)
    network = workspace.size.settings[trial.network].network()
    if projection := ARMS[trial.arm].projection:
        network.kron = projection(network.kron.in_features)
    # With AVX-512, torch 2.16 corrupts the heap in the backward pass of a channels-last, strided 1x1 convolution with
    # few input channels. One channels-last weight passes that layout on to every later layer.
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    if any(max(layer.kernel_size) == 1 < max(layer.stride) for layer in convolutions):
        return network
    return network.to(memory_format=torch.channels_last)


def fit_network(workspace: Workspace, trial: Trial, network: nn.Module, monitors: Iterable[pl.Callback] = ()) -> None:
    control = ARMS[trial.arm].control
    model = Classifier(network, lr=trial.lr) if control else Classifier(network, None, trial.lr, trial.strength)
    callbacks = [control(trial.strength, **dict(trial.options))] if control else []
    workspace.data.batch_size = workspace.size.settings[trial.network].batch_size
    loader = workspace.data.train_dataloader()
    # Every arm gets the same batches, regardless of its use of the global RNG.
    loader.sampler.generator = torch.Generator().manual_seed(trial.seed)
    create_quiet_trainer(CPU, [*callbacks, *monitors], max_steps=trial.steps).fit(model, loader)


def load_split(workspace: Workspace, name: str, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The images and labels of a split, or ``count`` that are spread evenly through it."""
    images = workspace.data.splits[name]
    return images.__getitems__(list(range(0, len(images), max(1, len(images) // count) if count else 1)))


@torch.no_grad()
def compute_accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    """In percent."""
    logits = torch.cat([network(part) for part in images.split(250)])
    return 100 * (logits.argmax(1) == labels).double().mean().item()


class _TrainingRecorder(pl.Callback):
    """Records the task loss and the gradient norm at each step. Raises if the loss is not finite."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.gradient_norms: list[float] = []

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        self.losses.append(loss.item())
        if not math.isfinite(self.losses[-1]):
            raise FloatingPointError

    def on_before_optimizer_step(self, trainer: pl.Trainer, pl_module: pl.LightningModule, _) -> None:
        gradients = [parameter.grad.flatten() for parameter in pl_module.parameters()]
        self.gradient_norms.append(math.sqrt(sum(gradient.dot(gradient) for gradient in gradients)))


def train_network(
    workspace: Workspace, trial: Trial, network: nn.Module, monitors: Iterable[pl.Callback] = ()
) -> Result:
    """A run has exploded if, after its first tenth, eight consecutive steps average twice the chance-level loss."""
    recorder = _TrainingRecorder()
    try:
        fit_network(workspace, trial, network, [recorder, *monitors])
    except FloatingPointError:
        return {"exploded": True, "validation": 10.0, "test": 10.0, "spikes": math.nan, "gradient_variance": math.nan}
    losses, history = torch.tensor(recorder.losses), GradientHistory()
    history.extend(recorder.gradient_norms)
    return {
        "exploded": bool(losses.unfold(0, _WINDOW, 1)[trial.steps // 10 :].mean(1).max() > _EXPLODED_LOSS),
        "validation": compute_accuracy(network, *load_split(workspace, "val")),
        "test": compute_accuracy(network, *load_split(workspace, "test")),
        "losses": [part.mean().item() for part in losses.chunk(_CURVE_POINTS)],
        "spikes": history.spikes,
        "gradient_variance": statistics.pvariance(recorder.gradient_norms),
        "gradient_mean": statistics.fmean(recorder.gradient_norms),
    }


def trained(workspace: Workspace, trial: Trial) -> Result:
    return train_network(workspace, trial, create_network(workspace, trial))


class _StepCostMeter(pl.Callback):
    """The mean increase of ``read_counter()`` per step, excluding the fit's setup and teardown."""

    def __init__(self, read_counter: Callable[[], float]) -> None:
        self.read_counter = read_counter
        self.samples: list[float] = []

    def on_train_batch_end(self, *_) -> None:
        self.samples.append(self.read_counter())

    def measure_cost(self, workspace: Workspace, trial: Trial) -> Result:
        fit_network(workspace, trial, create_network(workspace, trial), [self])
        return {"cost": (self.samples[-1] - self.samples[0]) / (len(self.samples) - 1)}


def timed(workspace: Workspace, trial: Trial) -> Result:
    return _StepCostMeter(time.perf_counter).measure_cost(workspace, trial)


def counted(workspace: Workspace, trial: Trial) -> Result:
    with FlopCounter() as counter:
        return _StepCostMeter(lambda: counter.flops).measure_cost(workspace, trial)

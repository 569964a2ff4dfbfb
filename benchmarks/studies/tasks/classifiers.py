"""Image classification, with every convolution and dense layer controlled."""

import math
from functools import partial

import torch

from benchmarks.experiments.baselines import get_weighted_layers
from benchmarks.experiments.runner import Result
from benchmarks.experiments.training import compute_accuracy
from benchmarks.studies.tasks.datasets import IMAGE_SHAPE, Datasets
from benchmarks.studies.tasks.supervised import evaluate_network, fit_network
from benchmarks.studies.trial import Trial
from lightning_spectral.recipes import CifarResNet, ConvNet, ImageMLP

_BATCH_SIZE = 64
_CHANCE_ACCURACY, _DIVERGED_ACCURACY = 10.0, 15.0

NETWORKS = {
    "mlp": partial(ImageMLP, (96,) * 5, input_shape=IMAGE_SHAPE),
    "resnet": partial(CifarResNet, depth=8, width=4, batch_norm=False, input_shape=IMAGE_SHAPE),
    "convnet": lambda: ConvNet((12, 12, 16, 16), input_shape=IMAGE_SHAPE).to(memory_format=torch.channels_last),
}


def train_classifier(datasets: Datasets, trial: Trial) -> Result:
    """A run has diverged if its loss is not finite, or its test accuracy ends under 15%."""
    network = NETWORKS[trial.task]()
    layers = get_weighted_layers(network)
    if not fit_network(trial, network, layers, datasets.images["train"], _BATCH_SIZE):
        return {"validation": _CHANCE_ACCURACY, "test": _CHANCE_ACCURACY, "norms": [math.inf], "diverged": True}
    result = evaluate_network(network, layers, datasets.images, compute_accuracy)
    return result | {"diverged": result["test"] < _DIVERGED_ACCURACY}

"""Sample quality, as the Frechet distance in the features of a small classifier."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.experiments.baselines import get_weighted_layers
from benchmarks.studies.tasks.datasets import IMAGE_SHAPE, Datasets
from benchmarks.studies.tasks.supervised import fit_network
from benchmarks.studies.trial import Trial
from lightning_spectral.recipes import ConvNet


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """The squared 2-Wasserstein distance between the Gaussians fitted to two sets of rows."""
    first, second = first.double(), second.double()
    first_covariance, second_covariance = first.T.cov(), second.T.cov()
    cross_trace = torch.linalg.eigvals(first_covariance @ second_covariance).real.clamp(min=0).sqrt().sum()
    mean_term = (first.mean(0) - second.mean(0)).square().sum()
    return (mean_term + first_covariance.trace() + second_covariance.trace() - 2 * cross_trace).item()


class SampleScorer:
    """Trains the classifier for ``steps`` steps. The features are its last activations, pooled to 2 x 2."""

    def __init__(self, datasets: Datasets, steps: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network = ConvNet((16, 16, 32, 32), input_shape=IMAGE_SHAPE).to(memory_format=torch.channels_last)
        trial = Trial("features", steps, lr=0.005)
        fit_network(trial, network, get_weighted_layers(network), datasets.images["train"], batch_size=64)
        self.trunk = nn.Sequential(*list(network.children())[:-2])
        self.references = {name: self.compute_features(datasets.images[name][0]) for name in ("validation", "test")}

    @torch.no_grad()
    def compute_features(self, images: Tensor) -> Tensor:
        return torch.cat([F.adaptive_avg_pool2d(self.trunk(part), 2).flatten(1) for part in images.split(250)])

    def score_samples(self, images: Tensor) -> dict[str, float]:
        """The distance to the validation images and to the test images."""
        features = self.compute_features(images)
        return {name: round(compute_frechet_distance(features, real), 4) for name, real in self.references.items()}


get_sample_scorer = functools.cache(SampleScorer)

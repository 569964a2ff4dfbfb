"""A convolutional GAN with the hinge loss. Every layer of the discriminator is controlled."""

import statistics

import torch
from torch import Tensor, nn

from benchmarks.experiments.baselines import get_weighted_layers
from benchmarks.experiments.runner import Result
from benchmarks.studies.control import compute_true_norms, control_layers
from benchmarks.studies.tasks.datasets import Datasets, sample_batch
from benchmarks.studies.tasks.frechet import get_sample_scorer
from benchmarks.studies.trial import Trial

_NOISE_FEATURES, _BATCH_SIZE = 32, 32
_BETAS = (0.0, 0.9)


def create_generator() -> nn.Module:
    """From noise to 16 x 16 images in [-1, 1]."""
    return nn.Sequential(
        nn.Linear(_NOISE_FEATURES, 32 * 4 * 4),
        nn.Unflatten(1, (32, 4, 4)),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.ConvTranspose2d(16, 3, 4, stride=2, padding=1),
        nn.Tanh(),
    )


def create_discriminator() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.LeakyReLU(0.1),
        nn.Conv2d(8, 16, 4, stride=2, padding=1),
        nn.LeakyReLU(0.1),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.LeakyReLU(0.1),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.LeakyReLU(0.1),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 1),
    ).to(memory_format=torch.channels_last)


def train_gan(datasets: Datasets, trial: Trial) -> Result:
    """Both networks use Adam at ``trial.lr``, with a linear decay to 0. ``hinge_loss`` averages the last quarter."""
    generator, discriminator = create_generator(), create_discriminator()
    layers, rng = get_weighted_layers(discriminator), torch.Generator().manual_seed(trial.seed)
    hinge_losses = []

    def create_optimizer(*parameter_lists: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.Adam([each for part in parameter_lists for each in part], trial.lr, _BETAS)

    def generate_images(count: int) -> Tensor:
        return generator(torch.randn(count, _NOISE_FEATURES, generator=rng))

    generator_parameters = list(generator.parameters())
    generator_optimizer = create_optimizer(generator_parameters)
    with control_layers(trial, discriminator, layers, create_optimizer) as discriminator_optimizer:
        for step in range(trial.steps):
            for optimizer in (generator_optimizer, discriminator_optimizer):
                optimizer.param_groups[0]["lr"] = trial.lr * (1 - step / trial.steps)
                optimizer.zero_grad()
            real, fake = (
                2 * sample_batch(datasets.images["train"], _BATCH_SIZE, rng)[0] - 1,
                generate_images(_BATCH_SIZE),
            )
            real_scores, fake_scores = discriminator(torch.cat([real, fake.detach()])).chunk(2)
            hinge_loss = (1 - real_scores).relu().mean() + (1 + fake_scores).relu().mean()
            hinge_loss.backward()
            discriminator_optimizer.step()
            hinge_losses.append(hinge_loss.item())
            (-discriminator(fake).mean()).backward(inputs=generator_parameters)
            generator_optimizer.step()
    generator.eval()
    with torch.no_grad():
        samples = (generate_images(len(datasets.images["test"][0]) // 4) + 1) / 2
    return get_sample_scorer(datasets, trial.steps).score_samples(samples) | {
        "norms": compute_true_norms(layers),
        "hinge_loss": round(statistics.fmean(hinge_losses[3 * trial.steps // 4 :]), 4),
    }

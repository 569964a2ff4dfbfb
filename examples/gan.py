"""A small GAN that learns a ring of eight clusters, with only its discriminator capped: ``python examples/gan.py``."""

import math

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_spectral import MomentSharpCallback, spectral_bound

CAP = 2.0
NOISE_FEATURES, WIDTH, BATCH_SIZE = 8, 64, 128
CENTRES = torch.view_as_real(torch.polar(torch.tensor(2.0), torch.arange(8) * math.pi / 4))


def create_mlp(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, out_features),
    )


class GAN(pl.LightningModule):
    """An ordinary GAN: no code in it refers to the cap."""

    def __init__(self) -> None:
        super().__init__()
        self.generator, self.discriminator = create_mlp(NOISE_FEATURES, 2), create_mlp(2, 1)
        self.automatic_optimization = False

    def sample(self, count: int) -> Tensor:
        return self.generator(torch.randn(count, NOISE_FEATURES, device=self.device))

    def training_step(self, real: Tensor) -> None:
        generator_optimizer, discriminator_optimizer = self.optimizers()
        fake = self.sample(len(real))

        discriminator_optimizer.zero_grad()
        self.manual_backward(F.softplus(-self.discriminator(real)).mean())
        self.manual_backward(F.softplus(self.discriminator(fake.detach())).mean())
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        self.manual_backward(F.softplus(-self.discriminator(fake)).mean())
        generator_optimizer.step()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        networks = self.generator, self.discriminator
        return [torch.optim.Adam(network.parameters(), lr=2e-3, betas=(0.5, 0.99)) for network in networks]


def train(batches: int = 2000) -> GAN:
    torch.manual_seed(0)
    points = CENTRES[torch.randint(8, (batches * BATCH_SIZE,))] + 0.1 * torch.randn(batches * BATCH_SIZE, 2)
    trainer = pl.Trainer(
        callbacks=[MomentSharpCallback(CAP, include="discriminator")],
        max_epochs=1,
        devices=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model := GAN(), DataLoader(points, BATCH_SIZE))
    return model


if __name__ == "__main__":
    gan = train()
    distances, nearest = torch.cdist(gan.sample(4000).detach(), CENTRES).min(1)
    print("samples within 0.3 of each cluster, of 4000:", nearest[distances < 0.3].bincount(minlength=8).tolist())
    for name, layer in gan.named_modules():
        if isinstance(layer, nn.Linear):
            print(f"{name}: norm at most {spectral_bound(layer):.3f}")

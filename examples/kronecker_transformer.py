"""Train a small transformer on scikit-learn's digits: dense, with Kronecker projections, and with those penalised.

Needs the ``demo`` extra and no download. Run it with ``python examples/kronecker_transformer.py``.
"""

import argparse
import logging

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_spectral import KroneckerLinear, KyFanCertificateCallback, TrueNormAuditCallback
from lightning_spectral.recipes import Classifier, DigitsData

WIDTH, HEAD_COUNT = 64, 4
PROJECTIONS = "network.blocks.*"


class Block(nn.Module):
    def __init__(self, linear_class: type[nn.Module]) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (linear_class(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = linear_class(WIDTH, 4 * WIDTH), linear_class(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        heads = (
            layer(normed).unflatten(2, (HEAD_COUNT, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    """Each of an image's eight rows is a token."""

    def __init__(self, linear_class: type[nn.Module]) -> None:
        super().__init__()
        self.embed = nn.Linear(8, WIDTH)
        self.position = nn.Parameter(0.5 * torch.randn(8, WIDTH))
        self.blocks = nn.Sequential(Block(linear_class), Block(linear_class))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(images[:, 0]) + self.position)).mean(1))


def train(linear_class: type[nn.Module], penalised: bool, epochs: int) -> dict[str, str]:
    torch.manual_seed(0)
    model, data = Classifier(Transformer(linear_class), lr=1e-2), DigitsData(val_size=0)
    audit = TrueNormAuditCallback(include=PROJECTIONS)
    penalties = [KyFanCertificateCallback(include=PROJECTIONS)] if penalised else []
    trainer = pl.Trainer(
        max_epochs=epochs,
        devices=1,
        callbacks=[*penalties, audit],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    looseness = [ratio for layer in audit.report for ratio in layer.looseness().values()]
    return {
        "parameters": f"{sum(parameter.numel() for parameter in model.parameters()):,}",
        "test accuracy": f"{trainer.test(model, data, verbose=False)[0]['test/accuracy']:.1%}",
        "largest true norm": f"{max(layer.norm for layer in audit.report):.2f}",
        "largest true Ky Fan 8": f"{max(layer.ky_fan[8] for layer in audit.report):.2f}",
        "worst certificate / truth": f"{max(looseness):.2f}" if looseness else "-",
    }


def main(epochs: int) -> dict[str, dict[str, str]]:
    results = {
        "dense": train(nn.Linear, False, epochs),
        "Kronecker": train(KroneckerLinear, False, epochs),
        "Kronecker, penalised": train(KroneckerLinear, True, epochs),
    }
    print()
    print(f"{'projections':<20}", *results["dense"], sep="  ")
    for name, cells in results.items():
        print(f"{name:<20}", *(cell.rjust(len(heading)) for heading, cell in cells.items()), sep="  ")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    main(parser.parse_args().epochs)

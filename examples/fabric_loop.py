"""A capped classifier under Lightning Fabric, with checkpoints: ``python examples/fabric_loop.py``.

For two DDP processes: ``fabric run --accelerator cpu --devices 2 examples/fabric_loop.py``. A run continues from
``fabric_loop.ckpt`` if that file exists.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from lightning import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_spectral import SpectralController

MAX_NORM = 3.0


def train(fabric: Fabric, checkpoint_path: Path, epoch_count: int = 10) -> float:
    """Train until ``epoch_count`` epochs are complete, and return the accuracy on the training set."""
    torch.manual_seed(0)
    points = torch.randn(1024, 2)
    labels = (points.prod(1) > 0).long()
    loader = fabric.setup_dataloaders(DataLoader(TensorDataset(points, labels), batch_size=32))
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=1e-2))

    with SpectralController(model, optimizer, MAX_NORM, log_fn=fabric.log_dict) as controller:
        state = {"model": model, "optimizer": optimizer, "controller": controller, "epoch": 0}
        if checkpoint_path.exists():
            fabric.load(checkpoint_path, state, weights_only=True)
        while state["epoch"] < epoch_count:
            for inputs, targets in loader:
                optimizer.zero_grad()
                fabric.backward(F.cross_entropy(model(inputs), targets))
                optimizer.step()
            state["epoch"] += 1
            bounds = controller.certify_weights()
            fabric.save(checkpoint_path, state)
            fabric.print(f"epoch {state['epoch']}: every layer's norm is at most {max(bounds.values()):.4f}")

    with torch.no_grad():
        return (model(points.to(fabric.device)).argmax(1).cpu() == labels).float().mean().item()


if __name__ == "__main__":
    fabric = Fabric()
    fabric.print(f"accuracy: {train(fabric, Path('fabric_loop.ckpt')):.1%}")

"""How large the experiments are: in full on CIFAR-10, and in a quick version on scikit-learn's digits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from lightning_spectral.recipes import CifarResNet, ImageMLP, KroneckerMLP
from lightning_spectral.recipes.networks import ImageNetwork


@dataclass(frozen=True)
class Setting:
    """A network, the length of its training, and the learning rates to choose from."""

    network: Callable[..., ImageNetwork]
    batch_size: int
    steps: int
    learning_rates: tuple[float, ...]
    sweeps_hyperparameters: bool = False
    """Whether values near the defaults are trained too. Set for one network, to keep the total near three hours."""


@dataclass(frozen=True)
class Size:
    settings: Mapping[str, Setting]
    seed_count: int
    stability_seed_count: int
    sweep: slice
    """The slice of each arm's ``strengths`` that is run."""


FULL = Size(
    {
        "kronecker": Setting(KroneckerMLP, 128, 704, (3e-4, 1e-3, 3e-3)),
        "mlp": Setting(
            partial(ImageMLP, hidden=(256,) * 5), 128, 1056, (3e-4, 1e-3, 3e-3), sweeps_hyperparameters=True
        ),
        "resnet": Setting(partial(CifarResNet, depth=8, width=8, batch_norm=False), 64, 704, (3e-3, 1e-2, 3e-2)),
    },
    seed_count=3,
    stability_seed_count=5,
    sweep=slice(None),
)

_DIGITS = {"input_shape": (1, 8, 8), "mean": [0.3], "std": [0.4]}

QUICK = Size(
    {
        "kronecker": Setting(partial(KroneckerMLP, width=64, **_DIGITS), 64, 24, (3e-2,)),
        "mlp": Setting(partial(ImageMLP, hidden=(32,) * 5, **_DIGITS), 64, 24, (3e-2,), sweeps_hyperparameters=True),
        "resnet": Setting(partial(CifarResNet, depth=8, width=4, batch_norm=False, **_DIGITS), 64, 8, (1e-1,)),
    },
    seed_count=2,
    stability_seed_count=1,
    sweep=slice(None, None, 3),
)

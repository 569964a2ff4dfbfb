"""Computation uses the weights' device, regardless of ``torch.set_default_device``. "meta" substitutes for a GPU."""

import pytest
import torch
from torch import nn

from lightning_spectral import audit, lipschitz_bound, spectral_bound
from tests.test_resume import CALLBACKS, assert_equal, create_mixed_model
from tests.training import create_loader, create_trainer


@pytest.mark.parametrize("name", ["clip", "several of each"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_fit_ignores_default_device(name, precision):
    def fit_weights(default):
        torch.manual_seed(0)
        model, batches, trainer = (
            create_mixed_model(),
            list(create_loader()),
            create_trainer(*CALLBACKS[name](), precision=precision),
        )
        model.optimizer = torch.optim.SGD
        with torch.device(default):
            trainer.fit(model, iter(batches))
        return model.state_dict()

    assert_equal(fit_weights("meta"), fit_weights("cpu"))


@pytest.mark.parametrize("size", [None, (9, 9)])
@pytest.mark.parametrize("channels, groups", [(4, 1), (4, 4), (64, 1)])
def test_convolution_bound_ignores_default_device(channels, groups, size):
    layer = nn.Conv2d(channels, channels, 3, groups=groups)
    with torch.device("meta"):
        bound = spectral_bound(layer, size)
    assert bound == spectral_bound(layer, size)


def test_model_analysis_ignores_default_device():
    model, inputs = create_mixed_model().net, torch.zeros(1, 12)

    def compute_results():
        return lipschitz_bound(model, inputs), audit(model).records()

    with torch.device("meta"):
        actual = compute_results()
    assert actual == compute_results()

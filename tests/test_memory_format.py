"""With AVX-512, torch 2.16 corrupts the heap in the backward pass of a channels-last, strided 1x1 convolution."""

import pytest
import torch
from torch import nn

from benchmarks.experiments.runner import Trial, Workspace
from benchmarks.experiments.training import create_network
from lightning_spectral.recipes import CifarResNet
from lightning_spectral.recipes.data import ImageBatches


def assert_shortcuts_are_channels_first(network, augment):
    images = torch.zeros(4, *network.input_shape, dtype=torch.uint8)
    pixels, _ = ImageBatches(images, torch.zeros(4), augment=augment).__getitems__([0, 1, 2, 3])
    is_channels_first = []
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1):
            layer.register_forward_hook(lambda _, inputs, output: is_channels_first.append(output.is_contiguous()))
    network(pixels)
    assert is_channels_first == [True, True]


@pytest.mark.parametrize("root", [None, "cifar"], ids=["quick", "full"])
def test_experiment_shortcuts_are_channels_first(root, tmp_path):
    network = create_network(Workspace(tmp_path, root), Trial("resnet", "clip", 1.0, 0.1, 1))
    assert_shortcuts_are_channels_first(network, augment=False)


@pytest.mark.parametrize("augment", [False, True])
def test_recipe_shortcuts_are_channels_first(augment):
    assert_shortcuts_are_channels_first(CifarResNet(depth=8, width=4), augment)

"""A convolutional network, a loss and a module for training to a certified radius under a cap of 1."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, cast, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_spectral.analysis.certified_accuracy import CertifiedAccuracy
from lightning_spectral.recipes.certified_layers import BatchCentring, HalfAbs, MaxMin, ResidualConv
from lightning_spectral.recipes.classifier import Classifier
from lightning_spectral.recipes.networks import CIFAR10_MEAN, CIFAR10_SHAPE, ImageNetwork

_ACTIVATIONS = {"abs": HalfAbs, "maxmin": MaxMin}


class PatchConvNet(ImageNetwork):
    """Convolutions ``conv1``, ``conv2``, ... whose stride is their kernel size, then dense ``fc`` and ``head``.

    Windows that do not overlap make a convolution's norm that of one matrix, so clipping it is cheap and exact.

    Args:
        kernels: Kernel size and stride of each convolution.
        channels: Output channels of each convolution.
        hidden: Width of ``fc``.
        num_classes: Number of outputs.
        input_shape: Channels, height and width of an image.
        mean: Pixel mean, for all channels or per channel. Pixels are centred but not rescaled.
        activation: ``"abs"`` for ``HalfAbs``, or ``"maxmin"``, which needs even widths.
        centring: Subtract each channel's mean over the batch before every activation.
        blocks: The number of blocks ``x + conv(x) / sqrt(sum(blocks))`` after each convolution. Their norms are not
            capped at 1, so train them with ``RadiusLoss``.
    """

    def __init__(
        self,
        kernels: Sequence[int] = (4, 1, 2, 1, 2),
        channels: Sequence[int] = (48, 48, 192, 192, 256),
        hidden: int = 256,
        num_classes: int = 10,
        input_shape: tuple[int, int, int] = CIFAR10_SHAPE,
        mean: Sequence[float] = CIFAR10_MEAN,
        activation: Literal["abs", "maxmin"] = "abs",
        centring: bool = False,
        blocks: Sequence[int] | None = None,
    ) -> None:
        super().__init__(input_shape, mean, std=[1.0])
        in_channels, height, width = input_shape
        if len(kernels) != len(channels):
            raise ValueError(f"kernels has {len(kernels)} entries and channels {len(channels)}: give one per layer.")
        if min(*channels, hidden, num_classes) < 2:
            raise ValueError(
                f"channels, hidden and num_classes must be 2 or more: {channels}, {hidden}, {num_classes}."
            )
        if min(kernels, default=1) < 1 or math.gcd(height, width) % math.prod(kernels):
            raise ValueError(f"kernels must be positive, with a product that divides {height} and {width}: {kernels}.")
        blocks = [0] * len(kernels) if blocks is None else blocks
        if len(blocks) != len(kernels) or min(blocks, default=0) < 0:
            raise ValueError(f"blocks needs a count of 0 or more for each of the {len(kernels)} kernels: {blocks}.")
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(_ACTIVATIONS)}, got {activation!r}.")
        if activation == "maxmin" and any(count % 2 for count in (*channels, hidden)):
            raise ValueError(f"activation='maxmin' needs even channels and hidden, got {channels} and {hidden}.")

        def add_activation(suffix: int | str, channel_count: int) -> None:
            if centring:
                self.add_module(f"centring{suffix}", BatchCentring(channel_count))
            self.add_module(f"{activation}{suffix}", _ACTIVATIONS[activation]())

        for index, (kernel, out_channels, block_count) in enumerate(zip(kernels, channels, blocks, strict=True), 1):
            self.add_module(f"conv{index}", nn.Conv2d(in_channels, out_channels, kernel, stride=kernel))
            add_activation(index, out_channels)
            in_channels, height, width = out_channels, height // kernel, width // kernel
            for suffix in (f"{index}_{block}" for block in range(1, block_count + 1)):
                self.add_module(f"block{suffix}", ResidualConv(out_channels, (height, width), sum(blocks) ** -0.5))
                add_activation(suffix, out_channels)
        self.flatten = nn.Flatten()
        self.fc = nn.Linear(in_channels * height * width, hidden)
        add_activation("", hidden)
        self.head = nn.Linear(hidden, num_classes)
        for name, parameter in self.named_parameters():
            # A block starts as the identity.
            is_orthogonal = name.endswith("weight") and not name.startswith("block")
            (nn.init.orthogonal_ if is_orthogonal else nn.init.zeros_)(parameter)
        self.to(memory_format=torch.channels_last)

    def estimate_margin_constants(self) -> Tensor:
        """Estimates of the Lipschitz constant of logit i minus logit j, if layers outside blocks have the norm 1."""
        rows = self.head.weight
        constants = torch.linalg.vector_norm(rows[:, None] - rows, dim=2)
        for block in self.children():
            if isinstance(block, ResidualConv):
                constants = constants * block.estimate_norm()
        return constants


class MarginLoss(nn.Module):
    """Cross-entropy that requires the target logit to exceed the others by ``margin``.

    Args:
        margin: Subtracted from the target logit. A larger one trades accuracy for certified radius.
        temperature: Divides the logits, whose magnitude the caps limit.
    """

    def __init__(self, margin: float = 1.0, temperature: float = 0.25) -> None:
        super().__init__()
        if not (0 <= margin < math.inf and 0 < temperature < math.inf):
            raise ValueError(f"margin must be at least 0 and temperature positive, got {margin} and {temperature}.")
        self.margin, self.temperature = margin, temperature

    @override
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        offsets = self.margin * F.one_hot(labels, logits.shape[1])
        return F.cross_entropy((logits - offsets) / self.temperature, labels)


class RadiusLoss(nn.Module):
    """Cross-entropy after each other logit is raised by the most that a perturbation within ``radius`` could add.

    A logit is never raised past the target's (the EMMA loss of Hu et al., 2023). ``CertifiedClassifier`` sets
    ``estimate_margin_constants`` to its network's method of that name.

    Args:
        radius: The l2 radius to train for. A multiple of the certified radius trades accuracy for robustness.
        temperature: Divides the logits, whose magnitude the caps limit.
    """

    estimate_margin_constants: Callable[[], Tensor]

    def __init__(self, radius: float = 0.5, temperature: float = 0.25) -> None:
        super().__init__()
        if not (0 <= radius < math.inf and 0 < temperature < math.inf):
            raise ValueError(f"radius must be at least 0 and temperature positive, got {radius} and {temperature}.")
        self.radius, self.temperature = radius, temperature

    @override
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        constants = self.estimate_margin_constants()[labels]
        with torch.no_grad():
            radii = ((logits.gather(1, labels[:, None]) - logits) / constants).nan_to_num(0.0).clamp(0, self.radius)
        return F.cross_entropy((logits + radii * constants) / self.temperature, labels)


def has_native_bfloat16(device: torch.device) -> bool:
    """Whether ``device`` has bfloat16 instructions. Emulating them is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))


class CertifiedClassifier(Classifier):
    """A ``Classifier`` that also logs ``val/certified_accuracy`` and ``test/certified_accuracy``.

    Args:
        network: Maps a batch of pixels in [0, 1] to one logit per class.
        loss: Maps logits and labels to a number. ``MarginLoss()`` by default.
        radius: The l2 radius to certify, for pixels in [0, 1].
        lr: Peak learning rate.
        weight_decay: AdamW's weight decay.
        num_classes: Number of logits.
        autocast: In training, run the network under bfloat16 autocast if the device has instructions for it.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module | None = None,
        radius: float = 36 / 255,
        lr: float = 0.006,
        weight_decay: float = 0.0,
        num_classes: int = 10,
        autocast: bool = False,
    ) -> None:
        super().__init__(network, MarginLoss() if loss is None else loss, lr, weight_decay, num_classes)
        if isinstance(loss, RadiusLoss):
            if not hasattr(network, "estimate_margin_constants"):
                raise TypeError(
                    f"RadiusLoss needs a network with the method `estimate_margin_constants`, as PatchConvNet has, "
                    f"got {type(network).__name__}. Add it, or use MarginLoss."
                )
            loss.estimate_margin_constants = cast(PatchConvNet, network).estimate_margin_constants
        self.radius, self.autocast = radius, autocast
        self.val_certified, self.test_certified = CertifiedAccuracy(radius), CertifiedAccuracy(radius)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        if not (self.autocast and self.training and has_native_bfloat16(inputs.device)):
            return super().forward(inputs)
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return super().forward(inputs).to(inputs.dtype)

    @override
    def _run_step(self, batch: tuple[Tensor, Tensor], stage: str) -> Tensor:
        if stage != "train":
            metric = self.val_certified if stage == "val" else self.test_certified
            metric.update(self.network, *batch)
            self.log(f"{stage}/certified_accuracy", metric, prog_bar=stage == "val")
        return super()._run_step(batch, stage)

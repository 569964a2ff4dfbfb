"""The time that MomentSharpCallback adds to a real fit on CIFAR-10, with an active cap, compared with its peers."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations
lazy from deel import torchlip

from benchmarks.fitting import create_data_parser, create_quiet_trainer, load_cifar, time_hooks
from benchmarks.interleaving import InterleavedFitTimer, run_interleaved
from benchmarks.timing import Ratio, Row, add_devices_argument, print_report
from lightning_spectral import MomentSharpCallback
from lightning_spectral.recipes import CIFAR10Data, CifarResNet, Classifier, ImageMLP

CAP = 2.0


class PatchTransformer(nn.Sequential):
    """64 tokens per image."""

    def __init__(self, width: int = 256, depth: int = 4) -> None:
        block = functools.partial(nn.TransformerEncoderLayer, width, 4, 4 * width, 0.0, batch_first=True)
        super().__init__(nn.Linear(48, width), *(block() for _ in range(depth)), nn.Linear(width, 10))

    def forward(self, pixels: Tensor) -> Tensor:
        return super().forward(nn.functional.unfold(4 * pixels - 2, 4, stride=4).mT).mean(1)


def apply_torch_spectral_norm(network: nn.Module) -> nn.Module:
    """Timed at its fixed target norm of 1, so it needs no multiplication by the cap."""
    for layer in [module for module in network.modules() if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)]:
        parametrizations.spectral_norm(layer)
    return network


def convert_to_torchlip(network: nn.Module) -> nn.Module:
    for name, old in list(network.named_modules()):
        if isinstance(old, nn.Conv2d):
            geometry = old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding
            network.set_submodule(name, torchlip.SpectralConv2d(*geometry, bias=old.bias is not None))
        elif isinstance(old, nn.Linear):
            network.set_submodule(name, torchlip.SpectralLinear(old.in_features, old.out_features))
    return network


class GramRescale(pl.Callback):
    """Gram iteration (Delattre et al., 2023) on each dense layer at each step, then a rescale.

    The Frobenius norm after ``j`` squarings overestimates by at most ``n ** 2**-(j + 2)``; it stops once a squaring
    lowers the bound by less than the 1% that this package's proofs allow.
    """

    @torch.no_grad()
    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_) -> None:
        for layer in pl_module.modules():
            if isinstance(layer, nn.Linear):
                weight = layer.weight if layer.out_features <= layer.in_features else layer.weight.T
                gram, bound, power, change = weight @ weight.T, 1.0, 0.5, 0.0
                while abs(change - 1) > 0.01 and (power == 0.5 or bound > CAP):
                    frobenius_norm = gram.norm().item()
                    change = frobenius_norm**power
                    bound, power, gram = bound * change, power / 2, gram / frobenius_norm
                    if abs(change - 1) > 0.01 and bound > CAP:
                        gram = gram @ gram
                weight.mul_(min(1.0, CAP / bound))


@dataclass
class Arm:
    """One training configuration. Each round appends to ``step_seconds`` and ``callback_seconds``.

    ``callback_seconds`` is 0 unless ``times_hooks`` is set.
    """

    wrap: Callable[[nn.Module], nn.Module] = lambda network: network
    callback: Callable[[], pl.Callback] = pl.Callback
    times_hooks: bool = False
    step_seconds: list[float] = field(default_factory=list)
    callback_seconds: list[float] = field(default_factory=list)
    max_observed_norm: float = 0.0

    def compute_overhead(self, baseline: Arm) -> list[float]:
        return [
            seconds - baseline_seconds
            for seconds, baseline_seconds in zip(self.step_seconds, baseline.step_seconds, strict=True)
        ]

    def format_note(self, overheads: Sequence[float]) -> str:
        return f"adds {1e3 * statistics.median(overheads):.2f} ms, worst norm / cap {self.max_observed_norm:.3f}"


def train_interleaved(
    arms: Mapping[str, Arm],
    network: Callable[[], nn.Module],
    data: CIFAR10Data,
    device: torch.device,
    steps: int,
    rounds: int,
    batch_size: int = 128,
) -> None:
    data.batch_size = batch_size

    def fit(arm: Arm, seed: int) -> None:
        torch.manual_seed(seed)
        model, callback = Classifier(arm.wrap(network())), arm.callback()
        # Computing the norms evicts the CPU caches, so it runs only every 37 steps.
        monitor = InterleavedFitTimer(model.modules() if type(callback) is not pl.Callback else (), every_n_steps=37)
        hook_seconds = time_hooks(callback, device) if arm.times_hooks else {}
        create_quiet_trainer(device, [callback, monitor], max_steps=steps).fit(model, data)
        arm.step_seconds.append(monitor.seconds / steps)
        arm.callback_seconds.append(sum(hook_seconds.values()) / steps)
        arm.max_observed_norm = max(
            arm.max_observed_norm, monitor.max_observed_norm / getattr(callback, "max_norm", CAP)
        )

    for seed in range(rounds):
        run_interleaved([functools.partial(fit, arm, seed) for arm in arms.values()])


def create_callback_factory(cap: float = CAP, **arguments) -> Callable[[], pl.Callback]:
    return functools.partial(MomentSharpCallback, cap, **arguments)


def measure_mlp_rows(
    data: CIFAR10Data, device: torch.device, rounds: int, hidden: Sequence[int] = (512,) * 5, epochs: int = 3
) -> Iterator[Row]:
    targets = {"clip": 0.5, "rescale": 0.5, "penalty": 1.0}
    arms = {"plain": Arm(), "torch": Arm(apply_torch_spectral_norm)}
    arms |= {mode: Arm(callback=create_callback_factory(mode=mode)) for mode in targets}
    train_interleaved(arms, lambda: ImageMLP(hidden), data, device, 391 * epochs, rounds)
    peer_overheads = arms["torch"].compute_overhead(arms["plain"])
    peer_note = (
        f"torch adds {1e3 * statistics.median(peer_overheads):.2f} ms "
        f"to {1e3 * statistics.median(arms['plain'].step_seconds):.1f}"
    )
    for mode, target in targets.items():
        overheads = arms[mode].compute_overhead(arms["plain"])
        workload = f"`{mode}`, MLP {len(hidden)} x {hidden[0]}, {391 * epochs:,} steps"
        note = f"{arms[mode].format_note(overheads)}; {peer_note}"
        yield Row(workload, "added time / torch's", Ratio.of(overheads, peer_overheads), max_ratio=target, note=note)


def measure_every_step_rows(data: CIFAR10Data, device: torch.device, rounds: int) -> Iterator[Row]:
    arms = {
        "ours": Arm(callback=create_callback_factory(certify_every=1), times_hooks=True),
        "gram": Arm(callback=GramRescale, times_hooks=True),
    }
    train_interleaved(arms, ImageMLP, data, device, 150, rounds)
    ratio, note = (
        Ratio.of(arms["gram"].callback_seconds, arms["ours"].callback_seconds),
        arms["ours"].format_note(arms["ours"].callback_seconds),
    )
    yield Row("`certify_every=1`, MLP", "Gram iteration's time / ours", ratio, min_ratio=2, note=note)


def create_overhead_ratio_row(workload: str, arm: Arm, target: float) -> Row:
    """Time inside the callback / remaining step time. Noise between two fits exceeds an overhead of a few percent."""
    baseline_seconds = [
        step_seconds - callback_seconds
        for step_seconds, callback_seconds in zip(arm.step_seconds, arm.callback_seconds, strict=True)
    ]
    note = f"{arm.format_note(arm.callback_seconds)}; plain step {1e3 * statistics.median(baseline_seconds):.0f} ms"
    return Row(
        workload,
        "added time / plain step",
        Ratio.of(arm.callback_seconds, baseline_seconds),
        max_ratio=target,
        note=note,
    )


def measure_resnet_rows(data: CIFAR10Data, device: torch.device, rounds: int) -> Iterator[Row]:
    """A cap of 2 is active in few layers, and a cap of 1 in every convolution."""
    capped = {
        f"`clip`, ResNet-20, cap {cap:g}": Arm(callback=create_callback_factory(cap), times_hooks=True)
        for cap in (2.0, 1.0)
    }
    train_interleaved(capped, CifarResNet, data, device, 100, rounds)
    # torchlip's overhead is independent of the batch size, and a large batch would add more noise than that.
    arms = {"plain": Arm(), "torchlip": Arm(convert_to_torchlip)}
    train_interleaved(arms, CifarResNet, data, device, 40, rounds, batch_size=4)
    peer_overheads = arms["torchlip"].compute_overhead(arms["plain"])
    note = f"deel-torchlip adds {1e3 * statistics.median(peer_overheads):.1f} ms"
    for workload, arm in capped.items():
        yield create_overhead_ratio_row(workload, arm, 0.08)
        yield Row(
            workload,
            "added time / deel-torchlip's",
            Ratio.of(arm.callback_seconds, peer_overheads),
            max_ratio=0.5,
            note=note,
        )


def measure_transformer_rows(data: CIFAR10Data, device: torch.device, rounds: int) -> Iterator[Row]:
    arm = Arm(callback=create_callback_factory(1.7), times_hooks=True)
    train_interleaved({"ours": arm}, PatchTransformer, data, device, 100, rounds, batch_size=64)
    yield create_overhead_ratio_row("`clip`, transformer 4 x 256, 4,096 tokens, cap 1.7", arm, 0.03)


GROUPS = {
    "mlp": measure_mlp_rows,
    "other-mlp": functools.partial(measure_mlp_rows, hidden=(320,) * 8, epochs=1),
    "every-step": measure_every_step_rows,
    "resnet": measure_resnet_rows,
    "transformer": measure_transformer_rows,
}


def measure_rows(
    device: torch.device, root: str, groups: Sequence[str] = tuple(GROUPS), rounds: int = 3
) -> Iterator[Row]:
    data = load_cifar(root)
    for group in groups:
        yield from GROUPS[group](data, device, rounds)


if __name__ == "__main__":
    parser = add_devices_argument(create_data_parser(__doc__))
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print_report(
        lambda device: measure_rows(device, arguments.data, arguments.groups, arguments.rounds), arguments.devices
    )

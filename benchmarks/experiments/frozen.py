"""Evaluations of a trained network: its norms and their bounds, its robustness, and the cost of capping it."""

import math
import statistics

import torch
from torch import Tensor, nn

from benchmarks.certified import find_adversarial_examples
from benchmarks.experiments.baselines import compute_mean_and_am_gm, get_weighted_layers
from benchmarks.experiments.runner import Result, Trial, Workspace
from benchmarks.experiments.training import CPU, compute_accuracy, create_network, load_split, train_network
from benchmarks.fitting import compute_max_norm, create_quiet_trainer
from lightning_spectral import MomentSharpCallback, spectral_bound
from lightning_spectral.control.bucket_state import BucketState
from lightning_spectral.control.moment_rule import MomentRule
from lightning_spectral.layers.bucket import create_buckets
from lightning_spectral.layers.selection import select_layers
from lightning_spectral.recipes import Classifier

NOISE, RADIUS = 0.1, 0.25
PROBES = (4, 8, 16)
CAP_FRACTIONS = (0.9, 0.7, 0.5)
_IMAGE_COUNT, _SAMPLE_COUNT, _POWER_STEPS = 1000, 10, 20


def kept(workspace: Workspace, trial: Trial) -> Result:
    """Train, and store the weights for the other jobs in this module."""
    network = create_network(workspace, trial)
    result = train_network(workspace, trial, network)
    torch.save(network.state_dict(), workspace.get_trial_path("weights", trial, ".pt"))
    if "losses" not in result:
        return result | {"norm": math.nan}
    inputs = _trace_layer_inputs(network, load_split(workspace, "test", 1)[0])
    return result | {
        "norm": compute_max_norm(inputs, upcast=True),
        "power_norm": max(_run_power_iteration(layer, example) for layer, example in inputs.items()),
        "last_loss": result["losses"][-1],
    }


def _load_network(workspace: Workspace, trial: Trial) -> nn.Module:
    network = create_network(workspace, trial)
    network.load_state_dict(torch.load(workspace.get_trial_path("weights", trial, ".pt")))
    return network


@torch.no_grad()
def _trace_layer_inputs(network: nn.Module, image: Tensor) -> dict[nn.Module, Tensor]:
    inputs: dict[nn.Module, Tensor] = {}
    layers = get_weighted_layers(network).values()
    hooks = [layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]})) for layer in layers]
    network(image)
    for hook in hooks:
        hook.remove()
    return inputs


def _run_power_iteration(layer: nn.Module, example: Tensor) -> float:
    """Estimate the norm of ``layer.forward`` on inputs with the shape of ``example``."""
    vector, offset = torch.randn_like(example), layer(torch.zeros_like(example)).detach()
    for _ in range(_POWER_STEPS):
        vector = (vector / vector.norm()).requires_grad_()
        norm = (layer(vector) - offset).norm()
        (vector,) = torch.autograd.grad(norm, vector)
    return norm.item()


def biases(workspace: Workspace, trial: Trial) -> Result:
    """For each norm estimator, estimate / exact norm: the median over layers, and the percentage below 1."""
    network = _load_network(workspace, trial)
    ratios: dict[str, list[float]] = {}
    for index, (layer, example) in enumerate(_trace_layer_inputs(network, load_split(workspace, "test", 1)[0]).items()):
        (bucket,) = create_buckets(select_layers(layer).layers)
        factors, exact_value = bucket.stack(), compute_max_norm([layer], upcast=True)
        squares = dict(
            zip(("mean eigenvalue", "AM-GM"), ([value] for value in compute_mean_and_am_gm(layer)), strict=True)
        )
        rules = {"trace": MomentRule(1, None, 0), "K = 2": MomentRule(2, None, 0), "K = 3": MomentRule(3, None, 0)}
        rules |= {f"K = 3, {probes} probes": MomentRule(3, probes, 0) for probes in PROBES}
        for name, rule in rules.items():
            state = BucketState([f"{trial.seed} {index}"])
            sample_indices = range(_SAMPLE_COUNT if rule.probes else 1)
            squares[name] = [
                rule.estimate_squared_norms(bucket.operator, factors, state).item() for _ in sample_indices
            ]
        squares["20 power iterations"] = [_run_power_iteration(layer, example) ** 2]
        squares["`spectral_bound`"] = [spectral_bound(layer).item() ** 2]
        for name, values in squares.items():
            ratios.setdefault(name, []).extend(math.sqrt(value) / exact_value for value in values)
    return {
        "ratios": {
            name: {"median": statistics.median(values), "under": 100 * statistics.fmean(v < 1 for v in values)}
            for name, values in ratios.items()
        }
    }


def robustness(workspace: Workspace, trial: Trial) -> Result:
    network = _load_network(workspace, trial).requires_grad_(False)
    images, labels = load_split(workspace, "test", _IMAGE_COUNT)
    parts = zip(images.split(250), labels.split(250), strict=True)
    is_misclassified = torch.cat(
        [find_adversarial_examples(network, *part, RADIUS, steps=10, restarts=1) for part in parts]
    )
    return {
        "clean": compute_accuracy(network, images, labels),
        "noise": compute_accuracy(network, images + NOISE * torch.randn_like(images), labels),
        "attack": 100 * (~is_misclassified).double().mean().item(),
        "overflow": _find_overflow_scales(network, images[::5]).median().item(),
    }


def _find_overflow_scales(network: nn.Module, images: Tensor) -> Tensor:
    """For each normalised image, log2 of the factor at which an activation first overflows float16, by bisection."""
    inputs, network.normalize = network.normalize(images), nn.Identity()
    finite: list[Tensor] = []
    for layer in get_weighted_layers(network.half()).values():
        layer.register_forward_hook(lambda _, __, output: finite.append(output.isfinite().flatten(1).all(1)))
    exponents = torch.full((len(images),), 8.0)
    for step in (2.0**power for power in range(2, -5, -1)):
        finite.clear()
        network((inputs * exponents.exp2().view(-1, 1, 1, 1)).half())
        exponents += torch.where(torch.stack(finite).all(0), step, -step)
    return exponents


def capped_afterwards(workspace: Workspace, trial: Trial) -> Result:
    """Test accuracy after capping each layer at a fraction of its norm, in one step with a negligible learning rate."""

    def compute_norms(network: nn.Module) -> dict[str, float]:
        return {f"network.{name}": compute_max_norm([layer]) for name, layer in get_weighted_layers(network).items()}

    test, network = load_split(workspace, "test"), _load_network(workspace, trial)
    before, costs = compute_norms(network), {"as trained": {"test": compute_accuracy(network, *test), "share": 1.0}}
    for fraction in CAP_FRACTIONS:
        for mode in ("clip", "rescale"):
            network, caps = _load_network(workspace, trial), {name: fraction * norm for name, norm in before.items()}
            callback = MomentSharpCallback(caps, mode, moments="exact", clip_pretrained=True)
            trainer = create_quiet_trainer(CPU, [callback], max_steps=1)
            trainer.fit(Classifier(network, lr=1e-30), workspace.data.train_dataloader())
            remaining_fraction = statistics.geometric_mean(
                norm / before[name] for name, norm in compute_norms(network).items()
            )
            costs[f"`{mode}` to {fraction:g}"] = {"test": compute_accuracy(network, *test), "share": remaining_fraction}
    return {"costs": costs}

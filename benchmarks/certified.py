"""Train the ``cifar10-certified`` recipe, certify the test set, and attack each certificate.

python -m benchmarks.certified --data DIR [options of `lightning-spectral fit`]
"""

import argparse
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_spectral.analysis import certified_radius, lipschitz_bound
from lightning_spectral.cli.configs import find_config
from lightning_spectral.cli.training import SpectralCLI


def find_adversarial_examples(
    network: nn.Module, images: Tensor, labels: Tensor, radius: float, steps: int, restarts: int
) -> Tensor:
    """Whether projected gradient descent on the margin finds a misclassified point within ``radius`` of each image.

    The first run starts at the image and the others on the sphere. Pixels may leave [0, 1], as the certificate allows.
    """
    generator = torch.Generator().manual_seed(0)
    is_label = F.one_hot(labels, network(images[:1]).shape[1]).bool()
    is_misclassified = torch.zeros_like(labels, dtype=torch.bool)
    for restart in range(restarts):
        perturbation = _normalize_samples(torch.randn(images.shape, generator=generator).to(images)) * (
            radius if restart else 0.0
        )
        for step in range(steps + 1):
            logits = network(images + perturbation.requires_grad_())
            margins = logits[is_label] - logits.masked_fill(is_label, -torch.inf).amax(1)
            is_misclassified |= margins <= 0
            (gradient,) = torch.autograd.grad(margins.sum(), perturbation)
            perturbation = (
                perturbation.detach() - radius * (1 - step / (steps + 1)) * _normalize_samples(gradient)
            ).renorm(2, 0, radius)
    return is_misclassified


def _normalize_samples(vectors: Tensor) -> Tensor:
    return F.normalize(vectors.flatten(1), dim=1).view(vectors.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", required=True, help="The CIFAR-10 directory.")
    parser.add_argument("--steps", type=int, default=10, help="Steps of each run of the search.")
    parser.add_argument("--restarts", type=int, default=2, help="Runs of the search.")
    args, options = parser.parse_known_args()

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as log_directory:
        fixed_options = [
            f"--data.root={args.data}",
            f"--trainer.default_root_dir={log_directory}",
            "--trainer.enable_progress_bar=false",
        ]
        cli = SpectralCLI("fit", ["--config", str(find_config("cifar10-certified")), *fixed_options, *options])
        (scores,) = cli.trainer.test(cli.model, cli.datamodule, verbose=False)
    seconds = time.perf_counter() - start

    network, radius = cli.model.network.eval().requires_grad_(False), cli.model.radius
    flags = []
    for images, labels in cli.datamodule.test_dataloader():
        predicted, radii = certified_radius(network, images)
        is_correct = predicted == labels
        is_attacked = find_adversarial_examples(network, images, labels, radius, args.steps, args.restarts)
        flags.append(torch.stack([is_correct, is_correct & (radii > radius), is_attacked]))
    is_correct, certified, is_attacked = torch.cat(flags, 1)
    violation_count, uncertified, is_robust = (
        int((certified & is_attacked).sum()),
        is_correct & ~certified,
        ~is_attacked,
    )

    rows = {
        f"Loading, training and testing, on {torch.get_num_threads()} threads": f"{seconds:.0f} s",
        "Epochs": cli.trainer.current_epoch,
        "Parameters": f"{sum(parameter.numel() for parameter in network.parameters()):,}",
        "`lipschitz_bound`": f"{lipschitz_bound(network, images[:1]):.4f}",
        "Test accuracy": f"{is_correct.double().mean():.2%}",
        f"Certified accuracy at {255 * radius:g}/255": f"{scores['test/certified_accuracy']:.2%}",
        f"Accuracy under the search ({args.restarts} x {args.steps} steps)": f"{is_robust.double().mean():.2%}",
        "Certified answers that the search changed": f"{violation_count} of {certified.sum():,}",
        "Other right answers that it changed": f"{(uncertified & is_attacked).sum():,} of {uncertified.sum():,}",
    }
    print("\n| Measure | Result |\n| --- | --- |", *(f"| {name} | {value} |" for name, value in rows.items()), sep="\n")
    if violation_count:
        raise SystemExit("The search changed a certified answer.")


if __name__ == "__main__":
    main()

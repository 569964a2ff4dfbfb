"""Accuracy on CIFAR-10 under the default callback, with the true norms checked after every step."""

import torch
from torch import nn

from benchmarks.fitting import FitTimer, compute_max_norm, create_data_parser, create_quiet_trainer, load_cifar
from lightning_spectral import MomentSharpCallback
from lightning_spectral.recipes import Classifier, ConvNet, ImageMLP

# network, cap, uncapped layer, learning rate, epochs
RUNS = {
    "mlp": (ImageMLP, 2.0, None, 1e-3, 3),
    "convnet": (ConvNet, 2.0, "network.head", 3e-3, 2),
    "orthogonal-mlp": (lambda: ImageMLP(orthogonal=True), 1.0, None, 1e-3, 3),
}


def main() -> None:
    parser = create_data_parser(__doc__)
    parser.add_argument("--runs", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data, device = load_cifar(arguments.data), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print("| network | cap | test accuracy | worst norm / cap, any step | at the end |\n" + "| --- " * 5 + "|")
    for name in arguments.runs:
        network, cap, uncapped, lr, epochs = RUNS[name]
        torch.manual_seed(arguments.seed)
        model = Classifier(network(), lr=lr)
        capped: list[nn.Module] = [module for path, module in model.named_modules() if path != uncapped]
        monitor = FitTimer(capped)
        trainer = create_quiet_trainer(device, [MomentSharpCallback(cap, exclude=uncapped), monitor], max_epochs=epochs)
        trainer.fit(model, data)
        accuracy = trainer.test(model, data, verbose=False)[0]["test/accuracy"]
        final_norm = compute_max_norm(capped, upcast=True)
        print(
            f"| {name} | {cap:g} | {accuracy:.1%} | {monitor.max_observed_norm / cap:.4f} | {final_norm / cap:.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

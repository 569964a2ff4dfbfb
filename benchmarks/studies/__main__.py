"""Run studies and print their tables. Finished runs are read from the output directory, so a study resumes."""

import argparse
from functools import partial
from pathlib import Path

import torch

from benchmarks.studies import gan_quality, norm_sweep, reinforcement, stability, transformer_loss
from benchmarks.studies.cache import ResultCache
from benchmarks.studies.runner import MissingResultError, Runner
from benchmarks.studies.tasks.datasets import Datasets

STUDIES = {
    "loss-adamw": partial(transformer_loss.run_study, optimizer="adamw"),
    "loss-muon": partial(transformer_loss.run_study, optimizer="muon"),
    "tight-adamw": partial(transformer_loss.run_tight_cap_study, optimizer="adamw"),
    "tight-muon": partial(transformer_loss.run_tight_cap_study, optimizer="muon"),
    "constrained": transformer_loss.run_constrained_study,
    "stability-adamw": partial(stability.run_study, task="transformer"),
    "stability-muon": partial(stability.run_study, task="transformer", optimizer="muon"),
    "stability-mlp": partial(stability.run_study, task="mlp"),
    "rates-mlp": stability.run_mlp_rate_study,
    "stability-resnet": partial(stability.run_study, task="resnet"),
    "gan": gan_quality.run_study,
    "convnet": norm_sweep.run_study,
    "pendulum": reinforcement.run_study,
}


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.studies", description=__doc__)
    parser.add_argument("studies", nargs="*", choices=list(STUDIES), default=list(STUDIES), help="default: all")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="the directory of the results")
    parser.add_argument("--text", type=Path, help="the text file of the transformer")
    parser.add_argument("--data", type=Path, help="a CIFAR-10 directory, as for `lightning-spectral fit --data.root`")
    parser.add_argument("--arms", default="", metavar="REGEX", help="train only the arms whose row name matches")
    parser.add_argument("--cached", action="store_true", help="train nothing, and print the results that DIR holds")
    parser.add_argument("--quick", action="store_true", help="two steps per run, on digits and this module's source")
    return parser


def main(argv: list[str] | None = None) -> None:
    parser = create_parser()
    arguments = parser.parse_args(argv)
    if not (arguments.cached or arguments.quick or (arguments.text and arguments.data)):
        parser.error("Training needs --text and --data. Without them, pass --cached or --quick.")
    datasets = Datasets(Path(__file__), None) if arguments.quick else Datasets(arguments.text, arguments.data)
    runner = Runner(ResultCache(arguments.out), datasets, None if arguments.cached else arguments.arms, arguments.quick)
    for name in arguments.studies:
        try:
            for table in STUDIES[name](runner):
                print(table, end="\n\n", flush=True)
        except MissingResultError:
            print(f"### {name}: not run\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()

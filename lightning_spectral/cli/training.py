"""``fit``, ``validate`` and ``test``: a LightningCLI with a key for each callback, and configs found by name."""

import argparse
import warnings
from pathlib import Path
from typing import Any, override

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

import lightning_spectral.recipes  # noqa: F401  (lets its classes be named without their module)
from lightning_spectral.analysis.checkpoint.files import read_file
from lightning_spectral.callbacks import KyFanCertificateCallback, MomentSharpCallback, TrueNormAuditCallback
from lightning_spectral.cli.configs import DEMO, find_config, find_recipes
from lightning_spectral.cli.final_step import FinalStep
from lightning_spectral.cli.summary import FitSummary

# The cap comes before the audit, which then sees the weights that the cap leaves.
CALLBACKS: dict[str, type[Callback]] = {
    "moment_sharp": MomentSharpCallback,
    "ky_fan": KyFanCertificateCallback,
    "audit": TrueNormAuditCallback,
}


class SpectralCLI(LightningCLI):
    """Runs one of the Trainer's methods. Only that subcommand's parser is built, which reduces the startup time."""

    def __init__(self, command: str, options: list[str]) -> None:
        self.command = command
        parser_options = {"exit_on_error": False}
        super().__init__(
            args=[command, *options],
            parser_kwargs={"prog": "lightning-spectral", **parser_options, command: parser_options},
        )

    @override
    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        return {self.command: LightningCLI.subcommands()[self.command]}

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.epilog = f"--config also takes a recipe's name: {', '.join(find_recipes())}."
        group = parser.add_argument_group("Callbacks")
        for key, callback in CALLBACKS.items():
            summary = f"Arguments of {callback.__name__}, each as --{key}.NAME VALUE, or null to leave it out."
            group.add_argument(f"--{key}", type=callback | None, default=None, help=summary)

    @override
    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(args)  # The base class would warn that sys.argv is set too.

    @override
    def before_instantiate_classes(self) -> None:
        if self.command != "fit" and not self.config[self.command].ckpt_path:
            warnings.warn("There is no --ckpt_path, so the model is evaluated with its initial weights.", stacklevel=1)

    @override
    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config = self.config_init[self.command]
        spectral_callbacks = [config[key] for key in CALLBACKS if config[key] is not None]
        user_callbacks = config.trainer.callbacks or []
        user_callbacks = user_callbacks if isinstance(user_callbacks, list) else [user_callbacks]
        callbacks = [*spectral_callbacks, *user_callbacks, FinalStep(), FitSummary()]
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)


def run_trainer(command: str, options: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have many workers")  # The recipes' data is in memory.
        warnings.filterwarnings("ignore", ".*LeafSpec")
        if command != "fit":
            warnings.filterwarnings("ignore", "The dirpath has changed")
        try:
            SpectralCLI(command, _resolve_configs(command, options))
        except MisconfigurationException as error:
            raise ValueError(error) from error


def _resolve_configs(command: str, options: list[str]) -> list[str]:
    """``options`` with each config's name turned into its path, after the config that applies when none is given."""
    options = [part for option in options for part in _split_config(option)]
    for index, flag in enumerate(options[:-1]):
        if flag in ("-c", "--config"):
            options[index + 1] = str(find_config(options[index + 1]))

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flags in (("-c", "--config"), ("--model",), ("--ckpt_path",)):
        parser.add_argument(*flags)
    parsed, _ = parser.parse_known_args(options)
    default_config = find_recipes()[DEMO]
    if parsed.ckpt_path not in (None, "null", "last", "best") and "://" not in parsed.ckpt_path:
        read_file(parsed.ckpt_path)  # Lightning would print a traceback for a damaged file.
        default_config = Path(parsed.ckpt_path).absolute().parent.parent / "config.yaml"
    if parsed.config or parsed.model:
        return options
    if command != "fit" and not parsed.ckpt_path and not any(option.endswith(("help", "-h")) for option in options):
        raise ValueError(f"`{command}` needs the weights to evaluate: give --ckpt_path.")
    if not default_config.is_file():
        raise FileNotFoundError(f"The run's config is not at {default_config}. Name it with --config.")
    return ["--config", str(default_config), *options]


def _split_config(option: str) -> list[str]:
    return option.split("=", 1) if option.startswith(("--config=", "-c=")) else [option]

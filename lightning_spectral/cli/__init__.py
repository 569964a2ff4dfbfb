"""The ``lightning-spectral`` command. Each subcommand imports what it needs only when it runs."""

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, override

from lightning_spectral.cli.configs import format_recipe_list
from lightning_spectral.cli.errors import format_error, get_public_name
lazy from lightning_spectral.cli.auditing import run_audit
lazy from lightning_spectral.cli.training import run_trainer

_COMMANDS = {
    "fit": "train a recipe or your own model; with no arguments, run the demo",
    "validate": "evaluate --ckpt_path on the validation split",
    "test": "evaluate --ckpt_path on the test split",
    "audit": "report the norm of every layer in a checkpoint, and check it against a cap",
}


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


def _create_parser() -> argparse.ArgumentParser:
    recipes = format_recipe_list()
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in _COMMANDS.items())
    parser = _Parser(
        prog="lightning-spectral",
        usage="%(prog)s [--traceback] COMMAND [options]",
        description=f"Train under a proven cap on each layer's norm, and audit checkpoints.\n\ncommands:\n{commands}",
        epilog=f"recipes, for `fit --config NAME`:\n{recipes}\n\n`%(prog)s COMMAND --help` lists its options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--traceback", action="store_true", help="show an error's traceback instead of one line")
    parser.add_argument("command", metavar="COMMAND", choices=_COMMANDS, help=argparse.SUPPRESS)
    parser.add_argument("options", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _create_audit_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lightning-spectral audit",
        description="Report the norm of every layer in a checkpoint. No code from the file is run.",
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a checkpoint file, an index of shards, or a model's directory")
    add("--max-norm", "--max_norm", type=float, metavar="CAP", help="exit with 1 unless all weights are proven <= CAP")
    add("-c", "--config", help="a LightningCLI config or a recipe's name, whose `model` says what the layers are")
    add("--model", metavar="CLASS", help="the model's class, such as my_project.Model, if the config does not name it")
    add("--include", action="append", metavar="PATTERN", help="audit only these modules; can be repeated")
    add("--exclude", action="append", metavar="PATTERN", help="skip these modules or tensors; can be repeated")
    add("--split", action="append", metavar="PATTERN=PARTS", help="divide a fused weight: '*.c_attn=query,key,None'")
    add("--include-normalization", "--include_normalization", action="store_true", help="audit normalization gains too")
    add("--base", metavar="CHECKPOINT", help="the local base model of a saved peft adapter")
    add("--reference", metavar="CHECKPOINT", help="report how each layer differs from this one, such as a base model")
    add("--device", help="where to compute, such as cuda (default: cpu)")
    add("--ks", type=int, nargs="+", default=[1, 8, 32], metavar="K", help="Ky Fan norms to give (default: 1 8 32)")
    add("--json", type=Path, metavar="FILE", help="write the report as JSON")
    add("--figure", type=Path, metavar="FILE", help="draw the spectra as .png, .svg, .pdf or .jpg")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. Returns 0 on success, 1 if an audit fails its check, 2 on an error, 130 on Ctrl+C."""
    argv = list(sys.argv[1:] if argv is None else argv)
    is_auditing, original_path = False, sys.path.copy()
    try:
        sys.path.append(os.getcwd())  # So that a `class_path` can name a module in the working directory.
        arguments = _create_parser().parse_args(argv or ["--help"])
        if arguments.command == "audit":
            options = _create_audit_parser().parse_args(arguments.options)
            is_auditing = True
            return run_audit(options)
        run_trainer(arguments.command, arguments.options)
    except BaseException as error:  # Python would exit with 1, and a model's own `sys.exit` with any status.
        if isinstance(error, SystemExit) and not error.code and not is_auditing:
            raise  # --help and --print_config
        # Lightning turns an interrupt into SystemExit(1).
        if isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt):
            return 130
        with contextlib.suppress(OSError):  # Standard error may be a closed pipe.
            _print_error(error, argv[:1] == ["--traceback"], is_auditing)
        return 2
    finally:
        sys.path[:] = original_path
    return 0


def _print_error(error: BaseException, show_traceback: bool, is_auditing: bool) -> None:
    is_input_error = isinstance(error, argparse.ArgumentError | ValueError | TypeError | OSError | ImportError)
    if show_traceback or not (is_input_error or is_auditing):
        traceback.print_exception(error)
    elif is_input_error:
        print(f"error: {format_error(error)}", file=sys.stderr)
    else:
        cause = ": ".join(dict.fromkeys([get_public_name(error), format_error(error)]))
        print(f"error: the audit stopped on {cause} (use --traceback for details)", file=sys.stderr)

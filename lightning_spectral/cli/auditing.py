"""``audit``: the norms in a checkpoint, and a check of them against a cap."""

import argparse
import dataclasses
import io
import json
import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_spectral.analysis.auditing import audit, parse_device
from lightning_spectral.analysis.coverage import find_missing_parts
from lightning_spectral.analysis.report import AuditReport, group_by_value
from lightning_spectral.analysis.stored_adapter import CONFIG_NAME, AdapterConfig, guess_adapted_model
from lightning_spectral.analysis.stored_model import ASSUMPTIONS, guess_model
from lightning_spectral.analysis.stored_tensors import StoredTensors, read_tensors
from lightning_spectral.cli.configured_model import load_model
from lightning_spectral.cli.selection import Selection, extend_split_to_copies, format_exclude_flags, select_weights
from lightning_spectral.layers.layer_options import LayerOptions, Split, parse_split
from lightning_spectral.nn.patterns import escape_unprintable, format_list

_NO_BASE = (
    "No base weights were read. Each PATH.update is what the adapter adds to its base weight, without DoRA's "
    "magnitudes, and is not the norm of the adapted layer. Pass a local copy of the base model with --base."
)


class _ReadModel(NamedTuple):
    """A checkpoint's model, the arguments of ``select_weights``, and for an adapter what was measured."""

    model: nn.Module
    unloaded: dict[str, str]
    missing_parts: dict[str, str]
    copy_prefixes: list[str]
    notes: list[str]


def run_audit(arguments: argparse.Namespace) -> int:
    """Print the report. Returns 1 if there is a cap and not every selected weight is proven to be under it."""
    _check_arguments(arguments)
    cap, is_guessed = arguments.max_norm, not (arguments.config or arguments.model)
    split = _parse_split_flags(arguments.split or [])
    model, unloaded, missing_parts, copy_prefixes, notes = _read_model(arguments.checkpoint, arguments)
    if arguments.base and not notes:
        raise ValueError(f"--base needs a saved peft adapter with its {CONFIG_NAME}, and no --config or --model.")
    try:
        reference = _read_model(arguments.reference, arguments).model if arguments.reference else None
    except ValueError as error:
        raise ValueError(f"--reference: {error}") from error
    include, exclude = arguments.include or [], arguments.exclude or []
    options = LayerOptions(extend_split_to_copies(split, model, copy_prefixes), arguments.include_normalization)
    selection = select_weights(model, unloaded, missing_parts, include, exclude, copy_prefixes, options)
    if not selection.layers:
        cause = next((f" {format_list([name])}: {reason}." for name, reason in selection.unmeasured.items()), "")
        advice = " Give the model with --config or --model." if is_guessed and cause else ""
        raise ValueError(f"{arguments.checkpoint} has no selected weight that can be measured.{cause}{advice}")

    caps = {name: cap for layer in selection.checked_layers for name in layer.names} if cap else None
    patterns = selection.include or None, selection.exclude
    report = audit(
        model,
        arguments.ks,
        *patterns,
        caps,
        progress=True,
        reference=reference,
        device=arguments.device,
        **vars(options),
    )
    report = dataclasses.replace(report, left_out=report.left_out | selection.deselected | selection.unmeasured)
    kinds = {layer.kind for layer in report if is_guessed}
    kinds |= {"stack" for layer in selection.layers if is_guessed and layer.grid.has_stack_axis}
    kinds |= {"split"} if is_guessed and split else set()
    assumptions = [text for kind, text in ASSUMPTIONS.items() if kind in kinds]
    failures = _describe_failures(report, selection) if cap else []

    print(report, *(f"\n{escape_unprintable(note)}" for note in notes), sep="\n")
    if assumptions:
        print("\nAssumed, since no --config or --model says what the layers are:", *assumptions, sep="\n  ")
    if arguments.figure:
        image = io.BytesIO()
        report.plot().savefig(image, format=arguments.figure.suffix[1:])
        _write_atomically(arguments.figure, image.getvalue())
    sys.stdout.flush()
    if arguments.json:  # Written last, so that an error in the other outputs does not leave "passed" behind.
        header = {"max_norm": cap, "passed": not failures if cap else None, "assumptions": [*notes, *assumptions]}
        _write_atomically(arguments.json, _serialize_report(report, header | {"unmeasured": selection.unmeasured}))
    if failures:
        print(*failures, sep="\n", file=sys.stderr)
    elif cap:
        print(f"\nPassed: every selected weight is in the table, and is proven to be at or under {cap:g}.")
    return int(bool(failures))


def _read_model(path: str, arguments: argparse.Namespace) -> _ReadModel:
    stored = read_tensors(path)
    _check_outputs(arguments, stored.paths)
    if arguments.config or arguments.model:
        model, unloaded = load_model(arguments.config, arguments.model, stored)
    elif config := AdapterConfig.find(stored.paths[0]):
        return _read_adapter(config, stored, arguments)
    else:
        model, unloaded = guess_model(stored.weights)
    return _ReadModel(model, unloaded | stored.unreadable, find_missing_parts(stored), stored.copy_prefixes, [])


def _read_adapter(config: AdapterConfig, stored: StoredTensors, arguments: argparse.Namespace) -> _ReadModel:
    """The base is ``--base``, or the config's if that is a local path. Nothing is downloaded."""
    _check_outputs(arguments, [config.path])
    missing_parts, base_path = find_missing_parts(stored), arguments.base or config.find_local_base()
    if reason := config.unsupported_reason:
        (model, unloaded), missing_parts[CONFIG_NAME] = guess_model(stored.weights), reason
        note = f"The adapter's matrices are listed one by one, and do not bound the adapted layers: {reason}."
    elif base_path is None:
        (model, unloaded, _), note = guess_adapted_model(config, stored.weights, None), _NO_BASE
    else:
        base = read_tensors(base_path)
        _check_outputs(arguments, base.paths)
        model, unloaded, unmatched = guess_adapted_model(config, stored.weights, base.weights)
        del missing_parts["missing-base"]
        missing_parts |= find_missing_parts(base)
        if unmatched:
            missing_parts["unmatched-adapters"] = f"the base has no weight for the adapters of {format_list(unmatched)}"
        unloaded, note = unloaded | base.unreadable, f"The adapter was applied to the weights in {base_path}."
    return _ReadModel(model, unloaded | stored.unreadable, missing_parts, [], [note])


def _parse_split_flags(flags: Iterable[str]) -> Split:
    split: Split = {}
    for flag in flags:
        pattern, _, parts = flag.rpartition("=")
        if not pattern:
            raise ValueError(f"--split takes a pattern and part names, as in '*.c_attn=query,key,value', not {flag!r}.")
        split[pattern] = [None if part == "None" else part for part in map(str.strip, parts.split(","))]
    return parse_split(split, "--split") or {}


def _check_arguments(arguments: argparse.Namespace) -> None:
    """Validate the arguments before the checkpoint is read."""
    if arguments.max_norm is not None and not 0 < arguments.max_norm < math.inf:
        raise ValueError(f"--max-norm must be a finite number above 0, not {arguments.max_norm}.")
    if arguments.include_normalization and not (arguments.config or arguments.model):
        raise ValueError(
            "--include-normalization requires --config or --model: a file does not say whether a layer multiplies by "
            "its weight or by 1 + weight."
        )
    if arguments.device is not None:
        parse_device(arguments.device)
    _check_outputs(arguments, [Path(path) for path in (arguments.checkpoint, arguments.config) if path])
    if arguments.json and arguments.figure and arguments.json.resolve() == arguments.figure.resolve():
        raise ValueError(f"--json and --figure both name {arguments.json}.")
    if arguments.figure and arguments.figure.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise ValueError(f"--figure {arguments.figure} must end in .png, .svg, .pdf or .jpg.")


def _check_outputs(arguments: argparse.Namespace, input_paths: Iterable[Path]) -> None:
    inputs = {path.resolve() for path in input_paths}
    for flag, path in {"--json": arguments.json, "--figure": arguments.figure}.items():
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} {path} must name a file in a directory that exists.")
        if path and path.resolve() in inputs:
            raise ValueError(f"{flag} {path} would overwrite an input.")


def _describe_failures(report: AuditReport, selection: Selection) -> list[str]:
    causes = {"over": "over the cap", "not finite": "not finite", "unproven": "the proven bound is over the cap"}
    failures = {cause: [layer.name for layer in report if layer.status == status] for status, cause in causes.items()}
    for reason, names in group_by_value(selection.unmeasured).items():
        failures[f"not measured ({escape_unprintable(reason)})"] = names
    lines = [f"FAILED, {cause}: {format_list(names)}" for cause, names in failures.items() if names]
    if selection.unmeasured:
        advice = "To check only the rest, add" if selection.checked_layers else "Nothing would be left to check after"
        lines.append(f"{advice}: {format_exclude_flags(selection)}")
    return lines


def _serialize_report(report: AuditReport, header: dict[str, Any]) -> bytes:
    # JSON has no NaN or infinity.
    records = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()}
        for record in report.records()
    ]
    content = header | {"layers": records, "left_out": report.left_out}
    return (json.dumps(content, indent=2) + "\n").encode()


def _write_atomically(path: Path, content: bytes) -> None:
    """Write ``content`` to ``path``, or leave ``path`` unchanged. An existing file keeps its permissions."""
    try:
        if path.exists() and not path.is_file():  # A pipe or a device, such as /dev/stdout, must not be replaced.
            path.write_bytes(content)
        else:
            _replace_file(path.resolve(), content)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error


def _replace_file(path: Path, content: bytes) -> None:
    # A file created in a temporary directory follows the umask, whereas a temporary file has mode 0o600.
    with tempfile.TemporaryDirectory(prefix=".lightning-spectral-", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)

"""Building the model that a config describes, for ``audit``."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentParser
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.parameter import is_lazy

import lightning_spectral.recipes  # noqa: F401  (lets its classes be named without their module)
from lightning_spectral.analysis.checkpoint.deferred import DeferredTensor
from lightning_spectral.analysis.checkpoint.pickles import PickledObject
from lightning_spectral.analysis.stored_tensors import StoredTensors, requires_measurement
from lightning_spectral.cli.configs import find_config
from lightning_spectral.cli.errors import get_public_name
from lightning_spectral.nn.patterns import format_list


def load_model(config: str | None, class_path: str | None, stored: StoredTensors) -> tuple[nn.Module, dict[str, str]]:
    """Build the model under the ``model`` key of ``config``, of the class ``class_path`` if given, and load ``stored``.

    Returns:
        The model, and by key the reason why each other weight is not in it.
    """
    description = _read_model_section(config) if config else {}
    if class_path:
        arguments = description.get("init_args", {}) if "class_path" in description else description
        description = {"class_path": class_path, "init_args": arguments}
    elif "class_path" not in description:
        raise ValueError(f"{config} does not give the model's class_path. Name the class with --model.")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(nn.Module, "model", fail_untyped=False)
    parsed = parser.parse_object({"model": description})

    def build_model() -> nn.Module:
        return parser.instantiate(parsed).model

    model = build_model()
    subject = f"The checkpoint does not fit this {get_public_name(model)}"
    weights = _select_weights(model, stored)
    unloaded = [key for key, value in stored.weights.items() if key not in weights and requires_measurement(key, value)]
    model = _match_file_layout(model, build_model, weights)
    _restore_tied_weights(model, weights)
    tensor_keys = [key for key, value in model.state_dict().items() if isinstance(value, Tensor)]
    if pickled := [key for key in tensor_keys if isinstance(weights.get(key), PickledObject)]:
        raise ValueError(f"{subject}: it has pickled objects instead of tensors for {format_list(pickled)}.")
    _read_deferred_weights(model, weights)
    try:
        missing, unexpected = model.load_state_dict(weights, strict=False, assign=True)
    except RuntimeError as error:
        raise ValueError(f"{subject}: {str(error).splitlines()[-1].strip()}") from error
    mismatches = {"it lacks": missing, "it also has": unexpected}
    if errors := [f"{phrase} {format_list(keys)}" for phrase, keys in mismatches.items() if keys]:
        raise ValueError(f"{subject}: {'; '.join(errors)}.")
    return model.eval(), dict.fromkeys(unloaded, "not part of the configured model")


def _restore_tied_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """Add each key whose tensor ``model`` shares with a key of ``weights``: safetensors stores it only once."""
    tensors = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
    stored = {id(tensor): weights[key] for key, tensor in tensors.items() if key in weights}
    weights |= {
        key: stored[id(tensor)] for key, tensor in tensors.items() if key not in weights and id(tensor) in stored
    }


def _read_deferred_weights(model: nn.Module, weights: dict[str, Any]) -> None:
    """Give ``weights`` ordinary tensors, which the model's own hooks may write to."""
    deferred = {key: value for key, value in weights.items() if isinstance(value, DeferredTensor)}
    for key, parameter in model.named_parameters():
        if key in deferred and not is_lazy(parameter):
            parameter.data = torch.empty_like(parameter)  # Frees the initial values: unwritten pages take no memory.
    sources = {value.source_id: value for value in deferred.values()}
    tensors = {source_id: value.read() for source_id, value in sources.items()}
    weights |= {key: tensors[value.source_id] for key, value in deferred.items()}


def _select_weights(model: nn.Module, stored: StoredTensors) -> dict[str, Any]:
    """The file's ``state_dict`` entry and each complete copy of ``model`` beside it, or else all of the file."""
    expected = model.state_dict()
    prefixes = tuple(
        f"{path}."
        for path in _find_copies(model, stored.weights)[1]
        if all(_has_same_shape(value, stored.weights.get(f"{path}.{key}")) for key, value in expected.items())
    )
    keys = stored.primary_keys.union(key for key in stored.weights if key.startswith(prefixes))
    return {key: value for key, value in stored.weights.items() if key in keys or not keys}


def _has_same_shape(expected: Any, value: Any) -> bool:
    has_shape = isinstance(expected, Tensor) and not is_lazy(expected)
    return not has_shape or getattr(value, "shape", None) == expected.shape


def _find_copies(model: nn.Module, weights: dict[str, Any]) -> tuple[str, list[str]]:
    """The longest key of ``model``, and each path in ``weights`` under which that key occurs."""
    longest = max(model.state_dict(), key=len, default="")
    return longest, [key.removesuffix(f".{longest}") for key in weights if key.endswith(f".{longest}")]


def _match_file_layout(model: nn.Module, build_model: Callable[[], nn.Module], weights: dict[str, Any]) -> nn.Module:
    """Drop a wrapper's prefix from ``weights``, or add a model for each further copy in them, such as an average."""
    longest, paths = _find_copies(model, weights)
    if longest not in weights and len(paths) == 1:
        consume_prefix_in_state_dict_if_present(weights, f"{paths[0]}.")
        return model
    root = nn.Module() if paths and longest not in weights else model
    for path in paths:
        for parent in accumulate(path.split(".")[:-1], "{}.{}".format):
            if parent not in dict(root.named_modules()):
                root.set_submodule(parent, nn.Module())
        root.set_submodule(path, build_model())
    return root


def _read_model_section(config: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(find_config(config).read_bytes())
    except yaml.YAMLError as error:
        raise ValueError(f"{config} is not valid YAML: {error}") from error
    match content:
        case {"model": str(class_path)}:
            return {"class_path": class_path}
        case {"model": dict(section)} | {"fit": {"model": dict(section)}}:
            return section
    raise ValueError(f"{config} has no `model` section.")

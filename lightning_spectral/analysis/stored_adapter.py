"""A placeholder for the model that a saved peft adapter belongs to, from its ``adapter_config.json``."""

import dataclasses
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_spectral.analysis.checkpoint.deferred import is_plain_tensor
from lightning_spectral.analysis.coverage import UPDATE_PART
from lightning_spectral.analysis.stored_model import Model, add_weight, guess_model
from lightning_spectral.layers.layer import DTYPES
from lightning_spectral.operators import Convolution, Dense, Weight
from lightning_spectral.operators.adapted.operator import Adapted
from lightning_spectral.operators.adapted.terms import LOKR_FACTORS, MAGNITUDE, Term, Update

CONFIG_NAME = "adapter_config.json"

_PREFIX = "base_model.model."
_FACTOR_NAMES = {
    **{f"lora_{name}.weight": name for name in "AB"},
    **{f"lora_embedding_{name}": name for name in "AB"},
    **dict.fromkeys(("lora_magnitude_vector", "lora_magnitude_vector.weight"), MAGNITUDE),
    **{f"lokr_{name}": name for name in LOKR_FACTORS},
}
_FACTOR_KEY = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _FACTOR_NAMES))})")
_VARIANT_OPTION = re.compile(r"use_.*|.*_config|alora_invocation_tokens|target_parameters|layer_replication")
_MODELLED_OPTIONS = {"use_dora", "use_rslora", "use_effective_conv2d", "eva_config", "runtime_config"}
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""The others, such as PiSSA's, also rewrite the base weight when the adapter is loaded."""


class _UnsupportedLayerError(Exception):
    """Its message is the reason why a saved adapter's layer cannot be measured."""


@dataclasses.dataclass
class AdapterConfig:
    """The content of ``adapter_config.json``, which is at ``path``."""

    path: Path
    options: dict[str, Any]

    @classmethod
    def find(cls, checkpoint_path: Path) -> AdapterConfig | None:
        """The config of ``checkpoint_path``, if that is a file of adapter weights that peft saved."""
        if checkpoint_path.stem != "adapter_model" or not (path := checkpoint_path.with_name(CONFIG_NAME)).is_file():
            return None
        try:
            options = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(options, dict):
            raise ValueError(f"{path} must hold a JSON object, not a {type(options).__name__}.")
        return cls(path, options)

    @property
    def unsupported_reason(self) -> str | None:
        options = self.options
        if options.get("peft_type") not in ("LORA", "LOKR"):
            return f"its peft_type is {options.get('peft_type')!r}, and only LORA and LOKR are measured"
        if options.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
            return f"init_lora_weights={options['init_lora_weights']!r} is not modelled"
        variants = [x for x in options if options[x] and _VARIANT_OPTION.fullmatch(x) and x not in _MODELLED_OPTIONS]
        return f"its option {variants[0]!r} is not modelled" if variants else None

    def find_local_base(self) -> str | None:
        name = self.options.get("base_model_name_or_path")
        return name if isinstance(name, str) and name and Path(name).exists() else None

    def compute_scaling(self, layer_path: str) -> float:
        """``alpha / r``, or ``alpha / sqrt(r)`` for rsLoRA, with the values that the layer's patterns give."""

        def get_value(option: str, patterns_option: str) -> float:
            patterns = self.options.get(patterns_option) or {}
            key = next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", layer_path)), layer_path)
            return float(patterns[key] if key in patterns else self.options[option])

        try:
            alpha = get_value("lora_alpha" if self.options["peft_type"] == "LORA" else "alpha", "alpha_pattern")
            rank = get_value("r", "rank_pattern")
            return alpha / (math.sqrt(rank) if self.options.get("use_rslora") else rank)
        except (KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
            raise ValueError(f"{self.path} gives no valid rank and alpha for {layer_path!r}: {error!r}") from error


@dataclasses.dataclass
class _SavedLayer:
    """One layer's adapter: its factors by their names in ``Term``, and their keys in the file."""

    factors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    keys: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_embedding(self) -> bool:
        return any(".lora_embedding_" in key for key in self.keys)

    def find_orientations(self, base: Tensor) -> set[bool]:
        """The values of ``Adapted.is_transposed`` with which the factors fit ``base``."""
        shapes = {False: tuple(base.shape)} | ({True: tuple(base.shape[::-1])} if base.ndim == 2 else {})
        return {flag for flag, shape in shapes.items() if self._fits(shape)}

    def infer_shape(self) -> tuple[int, ...]:
        """That of the update. A low-rank ``w2`` does not show a kernel's size, so it gives a matrix."""
        update = self._create_meta_update()
        left, right = update.get_low_rank_pair() if update.is_low_rank else update.get_kronecker_pair()
        if update.is_low_rank:
            return left.shape[1], *right.shape[2:]
        return left.shape[1] * right.shape[1], left.shape[2] * right.shape[2], *right.shape[3:]

    def _fits(self, shape: tuple[int, ...]) -> bool:
        inferred, update = self.infer_shape(), self._create_meta_update()
        if MAGNITUDE in self.factors and self.factors[MAGNITUDE].numel() != shape[0]:
            return False
        if update.is_low_rank:
            B, A = update.get_low_rank_pair()
            return inferred == shape and B.shape[2] == A.shape[1]
        return (inferred[0], math.prod(inferred[1:])) == (shape[0], math.prod(shape[1:]))

    def _create_meta_update(self) -> Update:
        return Update(1.0, {name: torch.empty(1, *x.shape, device="meta") for name, x in self.factors.items()})


def guess_adapted_model(
    config: AdapterConfig, adapter: Mapping[str, Any], base: Mapping[str, Any] | None
) -> tuple[Model, dict[str, str], list[str]]:
    """As ``guess_model``, for the weights ``base`` with ``adapter`` loaded into them.

    With no ``base``, each adapter is the layer ``PATH.update``, which is what it adds to its base weight. The last
    result lists the adapted layers that ``base`` lacks.
    """
    layers: dict[str, _SavedLayer] = defaultdict(_SavedLayer)
    weights = dict(base or {})
    for adapter_key, value in adapter.items():
        if match := _FACTOR_KEY.fullmatch(adapter_key):
            layers[match[1]].factors[_FACTOR_NAMES[match[2]]] = value
            layers[match[1]].keys.append(adapter_key)
        else:  # A module that was saved in full replaces the base's.
            name = adapter_key.removeprefix(_PREFIX).replace(".base_layer.", ".")
            weights[adapter_key if base is None else _find_base_key(name, weights) or name] = value

    base_keys = {x: _find_base_key(f"{x.removeprefix(_PREFIX)}.weight", weights) for x in layers if base is not None}
    unmeasured: dict[str, str] = {}
    adapted = {}
    orientations = _list_orientations(config, layers, {path: weights[key] for path, key in base_keys.items() if key})
    for path, layer in layers.items():
        key, scaling = base_keys.get(path), config.compute_scaling(path.removeprefix(_PREFIX))
        try:
            if base is not None and key is None:
                raise _UnsupportedLayerError("the base checkpoint has no weight for this adapter")
            described = _describe_layer(layer, scaling, weights[key] if key else None, orientations)
            adapted[key.removesuffix(".weight") if key else path] = described
        except _UnsupportedLayerError as error:
            unmeasured |= dict.fromkeys([*layer.keys, *filter(None, [key])], str(error))
    model, others = guess_model({key: x for key, x in weights.items() if key not in base_keys.values()})
    for path, (weight, tensors) in adapted.items():
        add_weight(model, f"{path}.", weight, tensors)
    return model, others | unmeasured, [path for path, key in base_keys.items() if key is None]


def _find_base_key(name: str, weights: Mapping[str, Any]) -> str | None:
    """transformers loads a checkpoint with or without the name of the backbone, such as ``transformer.``."""
    if name in weights:
        return name
    keys = [key for key in weights if key == name.partition(".")[2] or key.partition(".")[2] == name]
    return keys[0] if len(keys) == 1 else None


def _list_orientations(config: AdapterConfig, layers: Mapping[str, _SavedLayer], bases: Mapping[str, Any]) -> set[bool]:
    """The orientations that a square weight may have: the config's, and any that another weight's shape shows."""
    orientations = {bool(config.options.get("fan_in_fan_out"))}
    for path, base in bases.items():
        if _is_complete(layer := layers[path]) and _is_real(base) and base.ndim == 2 and not layer.is_embedding:
            orientations |= found if len(found := layer.find_orientations(base)) == 1 else set()
    return orientations


def _describe_layer(
    layer: _SavedLayer, scaling: float, base: Any, square_orientations: set[bool]
) -> tuple[Weight, dict[str, Tensor]]:
    """The weight of an adapted layer, and its tensors by attribute."""
    if not _is_complete(layer):
        raise _UnsupportedLayerError("the adapter's factors are incomplete, or are not those of LoRA, DoRA or LoKr")
    factors = {name: layer.factors[name] for name in (MAGNITUDE, "B", "A", *LOKR_FACTORS) if name in layer.factors}
    is_transposed, prefix, part = False, "", ""
    if base is None:
        # Under these names the factors count as an adapter, which is never compared with the cap.
        base, prefix, part = torch.zeros(()).expand(layer.infer_shape()), "lora_", UPDATE_PART
        factors.pop(MAGNITUDE, None)
    elif not _is_real(base) or not 2 <= base.ndim <= 5:
        raise _UnsupportedLayerError("the adapter's base weight is not a plain matrix or kernel")
    elif len(found := layer.find_orientations(base)) == 2 and not layer.is_embedding and len(square_orientations) > 1:
        raise _UnsupportedLayerError("the weight is square, and the adapted layers are stored in both orientations")
    else:
        is_transposed = layer.is_embedding or (found if len(found) == 1 else square_orientations) == {True}
    if is_transposed not in layer.find_orientations(base):
        raise _UnsupportedLayerError(f"the adapter's factors do not fit a weight of shape {tuple(base.shape)}")
    inner = Dense() if base.ndim == 2 else Convolution((1,) * (base.ndim - 2))
    shape, ndims = tuple(base.shape[::-1] if is_transposed else base.shape), tuple(x.ndim for x in factors.values())
    operator = Adapted(inner, shape, is_transposed, (Term(scaling, tuple(factors)),), ndims, bases=(lambda: (base,),))
    tensors = {prefix + name: factor for name, factor in factors.items()}
    return Weight(tuple(tensors), operator, (part,)), tensors


def _is_complete(layer: _SavedLayer) -> bool:
    factors = layer.factors
    if not all(map(_is_real, factors.values())) or (layer.is_embedding and MAGNITUDE in factors):
        return False
    try:
        return len(layer.infer_shape()) >= 2 and factors.keys() <= (
            {"A", "B", MAGNITUDE} if "A" in factors else {*LOKR_FACTORS}
        )
    except KeyError, IndexError, RuntimeError:
        return False


def _is_real(value: Any) -> bool:
    return is_plain_tensor(value) and value.dtype in DTYPES and not value.is_complex()

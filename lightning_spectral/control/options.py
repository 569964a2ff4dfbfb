"""The users' arguments. Each is validated whenever it is assigned, and the engine reads it at every step."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, overload, override

from lightning_spectral.control.caps import SCALINGS, CapRules, MaxNorm
from lightning_spectral.functional.kronecker.ky_fan import METHODS
from lightning_spectral.layers.layer_options import Split, parse_split
from lightning_spectral.nn import checks
from lightning_spectral.nn.patterns import parse_include, parse_patterns

NO_NORM_CAP: dict[str, None] = {"*": None}
MIN_MAX_UPDATE = 0.005
"""Five times the largest relative error of a weight that is rounded stochastically to float16."""


def _validate_choice(*choices: Any) -> Callable[[Any, str], Any]:
    def validate(value: Any, argument: str) -> Any:
        checks.require_one_of(value, argument, choices)
        return choices[choices.index(value)]

    return validate


def _validate_max_norm(value: Any, _: str) -> Any:
    CapRules(value)
    return value


def _validate_ema(value: Any, argument: str) -> float:
    if checks.require_positive(value, argument, or_zero=True) >= 1:
        raise ValueError(f"`{argument}` must be below 1, not {value!r}.")
    return float(value)


def _validate_max_update(value: Any, argument: str) -> float | None:
    if value is not None and checks.require_positive(value, argument) < MIN_MAX_UPDATE:
        raise ValueError(
            f"`{argument}` must be None or at least {MIN_MAX_UPDATE}, not {value!r}: the half-precision copy of the "
            "weights does not resolve a smaller step. Lower the learning rate instead."
        )
    return None if value is None else float(value)


def _validate_by_k(values: Any, argument: str) -> dict[int, float]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f"`{argument}` must be a dictionary from k to a number, such as {{1: 2.0}}, not {values!r}.")
    or_zero = argument == "weights"
    return {
        k: checks.require_positive(value, f"{argument}[{k}]", or_zero=or_zero) for k, value in (values or {}).items()
    }


_VALIDATORS: dict[str, Callable[[Any, str], Any]] = {
    "max_norm": _validate_max_norm,
    "mode": _validate_choice("clip", "rescale", "penalty"),
    "order": _validate_choice(1, 2, 3),
    "moments": _validate_choice("hutchinson", "exact"),
    "probes": checks.require_count,
    "ema": _validate_ema,
    "alpha": functools.partial(checks.require_positive, or_zero=True),
    "certify_every": checks.require_count,
    "include": lambda value, _: parse_include(value) or None,
    "exclude": parse_patterns,
    "clip_pretrained": checks.require_flag,
    "algorithm": _validate_choice("auto", "polynomial", "subspace"),
    "cuda_graph": checks.require_flag,
    "project_gradients": checks.require_flag,
    "max_update": _validate_max_update,
    "scaling": _validate_choice(*SCALINGS),
    "max_attention_logit": lambda value, argument: None if value is None else checks.require_positive(value, argument),
    "split": parse_split,
    "include_normalization": checks.require_flag,
    "ks": checks.require_counts,
    "targets": _validate_by_k,
    "weights": _validate_by_k,
    "certificate": _validate_choice(*METHODS),
}


class _Validated:
    @override
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _VALIDATORS[name](value, name))


@dataclass
class CapOptions(_Validated):
    """The arguments of ``MomentSharpCallback``, which documents them."""

    max_norm: MaxNorm
    mode: str
    order: int
    moments: str
    probes: int
    ema: float
    alpha: float
    certify_every: int
    include: Any
    exclude: Any
    clip_pretrained: bool
    algorithm: str
    cuda_graph: bool
    project_gradients: bool
    max_update: float | None
    scaling: str
    split: Split | None
    include_normalization: bool
    max_attention_logit: float | None

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        settings = vars(self) | {name: value}
        if settings.get("project_gradients") is True and (mode := settings["mode"]) != "clip":
            raise ValueError(f"`project_gradients=True` requires mode='clip', not mode={mode!r}.")
        if settings.get("max_update") is not None and settings.get("mode") == "penalty":
            raise ValueError(
                "`max_update` requires mode='clip' or mode='rescale'. With mode='penalty' a weight can be far over "
                "its cap, and the rounding error of its half-precision copy would exceed the limit."
            )
        if settings.get("max_attention_logit") is not None and settings.get("mode") == "penalty":
            raise ValueError("`max_attention_logit` requires mode='clip' or mode='rescale', which prove the weights.")
        super().__setattr__(name, value)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """From the ``locals()`` of a constructor that has every field as a parameter."""
        if arguments["max_norm"] is None:
            if arguments["max_attention_logit"] is None:
                raise ValueError("`max_norm` is required, unless `max_attention_logit` is given.")
            arguments = {**arguments, "max_norm": NO_NORM_CAP.copy()}
        return cls(*(arguments[field.name] for field in fields(cls)))

    @property
    def uses_penalty(self) -> bool:
        return self.mode == "penalty"


@dataclass
class KyFanOptions(_Validated):
    """The arguments of ``KyFanCertificateCallback``, which documents them."""

    ks: Sequence[int]
    alpha: float
    targets: Any
    weights: Any
    certificate: str
    include: Any
    exclude: Any
    cuda_graph: bool
    split: Split | None
    include_normalization: bool

    uses_penalty = True
    certify_every = 100
    """The number of steps between checks that the weights are finite."""

    def __post_init__(self) -> None:
        for argument in ("targets", "weights"):
            if unknown := [k for k in getattr(self, argument) if k not in self.ks]:
                raise ValueError(f"`{argument}` has entries for {unknown}, which are not in ks={list(self.ks)}.")


class Option[Value]:
    """An attribute that reads and writes the field of the same name in its owner's ``options``."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: Any, owner: type) -> Value: ...

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else getattr(instance.options, self.name)

    def __set__(self, instance: Any, value: Value) -> None:
        setattr(instance.options, self.name, value)

"""The result of an audit, as objects, as plain records and as a table."""

import io
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from typing import Any, Literal, override

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor
lazy from matplotlib.figure import Figure

from lightning_spectral.analysis.attention import AttentionReport
from lightning_spectral.analysis.plots import plot_spectra
from lightning_spectral.nn.patterns import escape_unprintable, format_list

Status = Literal["proven", "unproven", "over", "not finite"]

_COMPARISON_KEYS = ("reference_norm", "update_norm", "relative_update_norm", "update_stable_rank", "intruder_count")
_COMPARISON_LEGEND = """
Sorted by change. W is the model's weight, and W0 the reference's.
update: the norm of W - W0.  change: update / W0 norm.  rank: the stable rank of W - W0.
intruders: how many of the top 10 singular vectors of W match none of W0's."""


@dataclass(frozen=True, eq=False)
class LayerReport:
    """One operator of a model. Every measurement is NaN if its weight holds NaN or infinity.

    Attributes:
        name: The layer's name, extended by the projection or gate where it holds several.
        kind: ``"dense"``, ``"diagonal"``, ``"convolution"`` or ``"kronecker"``.
        shape: That of the weight; for a Kronecker sum, that of the matrix that it represents.
        exact: If False, all but ``bound`` and ``certificates`` are estimates, and ``scalars`` names them so.
        norm: The l2 operator norm; for a convolution, over all input sizes.
        bound: A proven upper bound on it.
        stable_rank: The sum of the squared singular values over the largest; per position for a convolution.
        ky_fan: The sum of the ``k`` largest singular values, by ``k``. A convolution has none.
        energy: The sum of their squares, by ``k``.
        certificates: Proven bounds on ``ky_fan``, by method and ``k``. Only a Kronecker sum has them.
        moment_looseness: The norm that the first 1, 2 and 3 exact moments allow, over ``norm``.
        singular_values: Descending. For a convolution, a sample; for a very large Kronecker sum, the largest only.
        cap: The cap that the layer is compared with, if any.
        update_norm: The operator norm of W - W0, where W0 is the reference's weight. This and the following are None
            without a reference, and NaN if either weight is not finite.
        reference_norm: The operator norm of W0.
        update_stable_rank: The stable rank of W - W0; 0 if the two are equal.
        intruder_count: How many of the top 10 left singular vectors of W have a cosine under 0.5 with all those of W0.
            None for a convolution, a very large Kronecker sum or a weight that is not finite.
        reference_singular_values: The ``singular_values`` of W0, if both weights are finite.
    """

    name: str
    kind: str
    shape: tuple[int, ...]
    exact: bool
    norm: float
    bound: float
    stable_rank: float
    ky_fan: dict[int, float]
    energy: dict[int, float]
    certificates: dict[str, dict[int, float]]
    moment_looseness: tuple[float, ...]
    singular_values: Tensor = field(repr=False)
    cap: float | None = None
    update_norm: float | None = None
    reference_norm: float | None = None
    update_stable_rank: float | None = None
    intruder_count: int | None = None
    reference_singular_values: Tensor | None = field(default=None, repr=False)

    @property
    def relative_update_norm(self) -> float | None:
        """``update_norm / reference_norm``: 0 for an unchanged weight, and infinite for a changed one that was zero."""
        if self.update_norm is None or self.update_norm == 0:
            return self.update_norm
        return self.update_norm / self.reference_norm if self.reference_norm else math.inf

    @property
    def status(self) -> Status | None:
        """The comparison with the cap: ``"proven"``, ``"over"``, ``"unproven"`` or ``"not finite"``.

        ``"unproven"`` means that neither of the first two is shown. A finite layer with no cap has None.
        """
        if math.isnan(self.norm):
            return "not finite"
        if self.cap is None:
            return None
        return "proven" if self.bound <= self.cap else "over" if self.exact and self.norm > self.cap else "unproven"

    def looseness(self, method: str = "tightest") -> dict[int, float]:
        """Certificate over Ky Fan norm, by ``k``."""
        return {k: compute_looseness(value, self.ky_fan[k]) for k, value in self.certificates.get(method, {}).items()}

    def scalars(self) -> dict[str, float]:
        """Every number, under the name that the callback logs it by."""
        measured = {"spectral_norm": self.norm, "stable_rank": self.stable_rank}
        measured |= {f"ky_fan_{k}": value for k, value in self.ky_fan.items()}
        measured |= {f"energy_{k}": value for k, value in self.energy.items()}
        measured["looseness_bound"] = compute_looseness(self.bound, self.norm)
        orders = ("looseness_trace", "looseness_order_2", "looseness_order_3")
        measured |= dict(zip(orders, self.moment_looseness, strict=True))
        measured |= {key: value for key in _COMPARISON_KEYS if (value := getattr(self, key)) is not None}
        proven = {"bound": self.bound} | ({} if self.cap is None else {"cap": self.cap})
        for method, values in self.certificates.items():
            prefix = "" if method == "tightest" else f"{method}_"
            proven |= {f"{prefix}certificate_{k}": value for k, value in values.items()}
            measured |= {f"{prefix}looseness_{k}": value for k, value in self.looseness(method).items()}
        return {key if self.exact else f"{key}_estimate": value for key, value in measured.items()} | proven


@dataclass(frozen=True, repr=False)
class AuditReport:
    """The layers of a model, in its own order. Print it, iterate over it, or index it by a layer's name.

    Attributes:
        layers: Each audited operator.
        left_out: Every other weight by name (biases are not weights), with the reason.
        attention: Proven bounds on the logits of each attention.
    """

    layers: list[LayerReport]
    left_out: dict[str, str]
    attention: AttentionReport = field(default_factory=AttentionReport)

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, name: str) -> LayerReport:
        for layer in self.layers:
            if layer.name == name:
                return layer
        raise KeyError(f"{name!r} was not audited. The layers are {format_list([layer.name for layer in self])}.")

    def records(self) -> list[dict[str, Any]]:
        """One flat dictionary per layer, of built-in types only: the table's columns and the logged scalars."""
        return [
            {"name": layer.name, "kind": layer.kind, "shape": list(layer.shape), "status": layer.status}
            | {"norm" if layer.exact else "norm_estimate": layer.norm}
            | layer.scalars()
            for layer in self.layers
        ]

    def scalars(self) -> dict[str, float]:
        """Each layer's numbers as ``<layer>/<key>``, and the model's largest, which are NaN if any layer's are."""
        scalars = {f"{layer.name}/{key}": value for layer in self for key, value in layer.scalars().items()}
        scalars["non_finite_layers"] = non_finite_count = sum(layer.status == "not finite" for layer in self)
        candidates = {
            "max_spectral_norm": [(layer.norm, layer.exact) for layer in self],
            "max_norm_over_cap": [(layer.norm / layer.cap, layer.exact) for layer in self if layer.cap],
            "max_bound": [(layer.bound, True) for layer in self],
        }
        for key, entries in candidates.items():
            if entries:
                values, exact = zip(*entries, strict=True)
                scalars[key if all(exact) else f"{key}_estimate"] = math.nan if non_finite_count else max(values)
        return scalars | self.attention.scalars()

    def plot(self) -> Figure:
        """A matplotlib ``Figure`` of each layer's singular values, with its norm, its cap and its reference."""
        return plot_spectra(self.layers)

    @override
    def __repr__(self) -> str:
        if any(layer.update_norm is not None for layer in self):
            ranked = sorted(self, key=_get_change_sort_key, reverse=True)
            lines = [format_table([_get_comparison_cells(layer) for layer in ranked]), _COMPARISON_LEGEND]
        else:
            lines = [format_table([get_layer_cells(layer) for layer in self])]
            lines += ["", "trace, K=2, K=3: the norm that so many moments allow / the true norm."]
        if kronecker := [_get_certificate_cells(layer) for layer in self if layer.certificates]:
            lines += ["", "Ky Fan certificate / true value:", format_table(kronecker)]
        if bounds := self.attention.bounds.items():
            rows = [{"layer": escape_unprintable(name), "logit bound": _format_bound(x)} for name, x in bounds]
            lines += ["", "Attention logits, for any input:", format_table(rows)]
        if not all(layer.exact for layer in self.layers):
            lines += ["", "~ marks an estimate."]
        for reason, names in group_by_value(self.left_out).items():
            lines.append(f"Left out ({escape_unprintable(reason)}): {format_list(names)}")
        for reason, names in group_by_value(self.attention.left_out).items():
            lines.append(f"No bound on attention logits ({escape_unprintable(reason)}): {format_list(names)}")
        return "\n".join(lines)


def compute_looseness(bound: float, exact_value: float) -> float:
    """``bound / exact_value``, with 0 / 0 defined as 1."""
    if exact_value == 0:
        return 1.0 if bound < 1e-300 else math.inf
    return bound / exact_value


def get_layer_cells(layer: LayerReport) -> dict[str, str]:
    mark = "" if layer.exact else "~"
    cells = {
        "layer": escape_unprintable(layer.name),
        "shape": "x".join(map(str, layer.shape)),
        "norm": f"{mark}{layer.norm:#.4g}",
        "bound": _format_bound(layer.bound),
        "cap": "" if layer.cap is None else f"{layer.cap:.4g}",
        "status": layer.status or "",
        "stable rank": f"{mark}{layer.stable_rank:.1f}",
    }
    orders = zip(("trace", "K=2", "K=3"), layer.moment_looseness, strict=True)
    cells |= {heading: f"{mark}{value:.2f}" for heading, value in orders}
    return cells | {f"Ky Fan {k}": f"{mark}{value:#.4g}" for k, value in layer.ky_fan.items() if k > 1}


def _get_change_sort_key(layer: LayerReport) -> float:
    change = layer.relative_update_norm
    return -1.0 if change is None else math.inf if math.isnan(change) else change


def _get_comparison_cells(layer: LayerReport) -> dict[str, str]:
    mark, own = "" if layer.exact else "~", get_layer_cells(layer)
    values = {
        "W0 norm": (layer.reference_norm, "#.4g"),
        "update": (layer.update_norm, "#.4g"),
        "change": (layer.relative_update_norm, ".2%"),
        "rank": (layer.update_stable_rank, ".1f"),
        "intruders": (layer.intruder_count, "d"),
    }
    cells = {key: own[key] for key in ("layer", "shape", "norm")}
    cells |= {key: "" if value is None else f"{mark}{value:{spec}}" for key, (value, spec) in values.items()}
    return cells | {key: own[key] if layer.status else "" for key in ("bound", "cap", "status")}


def _get_certificate_cells(layer: LayerReport) -> dict[str, str]:
    mark = "" if layer.exact else "~"
    return {"layer": escape_unprintable(layer.name)} | {
        f"{method} {k}": f"{mark}{value:.2f}"
        for method in layer.certificates
        for k, value in layer.looseness(method).items()
    }


def _format_bound(bound: float) -> str:
    """Four significant digits, rounded up so that the text is still a bound."""
    return f"{float(Context(4, ROUND_CEILING).create_decimal(bound)):#.4g}"


def group_by_value(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    """The names that have each reason."""
    return {reason: [name for name in reasons if reasons[name] == reason] for reason in dict.fromkeys(reasons.values())}


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Plain text without the empty columns. Cells are never wrapped, truncated or read as markup."""
    headings = [key for key in dict.fromkeys(key for row in rows for key in row) if any(row.get(key) for row in rows)]
    columns = (Column(key, justify="left" if key in ("layer", "shape", "status") else "right") for key in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(row.get(key) or "-") for key in headings))
    output = io.StringIO()
    Console(file=output, width=sys.maxsize, height=1, color_system=None, force_jupyter=False).print(table)
    return "\n".join(map(str.rstrip, output.getvalue().splitlines()))

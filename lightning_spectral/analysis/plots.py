"""The figure of a model's spectra."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection, PolyCollection
lazy from matplotlib.figure import Figure

from lightning_spectral.nn.patterns import escape_unprintable

if TYPE_CHECKING:
    from lightning_spectral.analysis.report import LayerReport

MAX_ROWS = 100

_BIN_COUNT = 40
_PLOT_INCHES = 3.4  # Narrow, so that the text can be read in TensorBoard's small cards.
_MAX_NAME_LENGTH = 56
_CHANGE_INCHES, _GAP_INCHES = 1.8, 0.3
_BLUE, _DARK, _RED, _ORANGE = "#7fb2d9", "#14395b", "#d1342f", "#d9730d"


def plot_spectra(layers: Sequence[LayerReport]) -> Figure:
    """A histogram, norm and cap for each of the ``MAX_ROWS`` layers with the highest ratio of norm to cap.

    A comparison shows the most changed layers instead, each with its reference's histogram and a bar for its change.
    Each of its rows has its own scale, so that one large layer, such as an embedding, does not flatten the others.
    """
    is_comparison = any(layer.update_norm is not None for layer in layers)
    ratios = [(x.relative_update_norm or 0) if is_comparison else x.norm / (x.cap or 1) for x in layers]
    ranking = np.argsort(-np.nan_to_num(ratios, nan=math.inf), kind="stable")
    shown = [layers[index] for index in sorted(ranking[:MAX_ROWS].tolist())]
    shown = list(map(_normalize_layer, shown)) if is_comparison else shown
    labels = [_format_label(layer) for layer in shown]
    # Margins in inches from the labels' lengths: a layout engine would draw all the text twice.
    left, right, top, bottom = (
        0.25 + 0.085 * max(map(len, labels), default=0),
        0.2,
        0.4,
        0.75 if is_comparison else 0.55,
    )
    right += is_comparison * (_GAP_INCHES + _CHANGE_INCHES)
    width, height = left + _PLOT_INCHES + right, top + bottom + len(shown) * (0.45 if len(shown) <= 12 else 0.22) + 0.1
    figure = Figure((width, height), dpi=150)
    axes = figure.add_axes((left / width, bottom / height, _PLOT_INCHES / width, 1 - (top + bottom) / height))

    finite = {index: layer for index, layer in enumerate(shown) if math.isfinite(layer.norm)}
    outlines = [_compute_outline(layer.singular_values.numpy(), layer, index) for index, layer in finite.items()]
    axes.add_collection(PolyCollection(outlines, color=_BLUE, linewidth=0.8, label="histogram"))
    spectra = {index: x.reference_singular_values for index, x in finite.items()}
    if outlines := [_compute_outline(x.numpy(), finite[index], index) for index, x in spectra.items() if x is not None]:
        axes.add_collection(LineCollection(outlines, color=_ORANGE, linewidth=0.6, label="reference"))
    for exact, label, face in ((True, "norm", _DARK), (False, "estimate", "white")):
        if dots := [(layer.norm, index) for index, layer in finite.items() if layer.exact == exact]:
            axes.plot(*zip(*dots, strict=True), "o", color=_DARK, markerfacecolor=face, markersize=5, label=label)
    if caps := [(layer.cap, index + 0.15, index - 0.85) for index, layer in enumerate(shown) if layer.cap is not None]:
        axes.vlines(*zip(*caps, strict=True), color=_RED, linewidth=1.5, label="cap")

    max_value = max(
        [_get_max_value(layer) for layer in finite.values()] + [layer.cap or 0 for layer in shown], default=0
    )
    axes.set(xlim=(0, 1.04 * max_value or 1), ylim=(len(shown) - 0.7, -1))
    axes.set_yticks(range(len(shown)), labels, parse_math=False, usetex=False, family="monospace", fontsize=10)
    criterion = "most changed" if is_comparison else "highest"
    suffix = f" ({len(shown)} {criterion} of {len(layers)} layers)" if len(shown) < len(layers) else ""
    axes.set_xlabel(f"singular value / row's largest\n{suffix}" if is_comparison else f"singular value{suffix}")
    # Automatic positions for the empty title and y label would measure every tick label again.
    axes.set_title("", y=1)
    axes.yaxis.set_label_coords(0, 0.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False, handlelength=1, columnspacing=1)
    if is_comparison:
        box = axes.get_position()
        _plot_changes(
            figure.add_axes((box.x1 + _GAP_INCHES / width, box.y0, _CHANGE_INCHES / width, box.height)), shown
        )
    return figure


def _normalize_layer(layer: LayerReport) -> LayerReport:
    """``layer`` with the values of its row divided by the largest of them."""
    unit = (max(_get_max_value(layer), layer.cap or 0) if math.isfinite(layer.norm) else layer.cap) or 1
    values = {name: getattr(layer, name) for name in ("norm", "cap", "singular_values", "reference_singular_values")}
    scaled: dict[str, Any] = {name: value / unit for name, value in values.items() if value is not None}
    return dataclasses.replace(layer, **scaled)


def _plot_changes(axes: Axes, layers: Sequence[LayerReport]) -> None:
    changes = np.nan_to_num([layer.relative_update_norm or 0 for layer in layers], posinf=0)
    axes.barh(np.arange(len(layers)) - 0.25, changes, 0.6, color=_DARK)
    axes.set(
        xlim=(0, 1.04 * changes.max() or 1),
        ylim=(len(layers) - 0.7, -1),
        yticks=[],
        xlabel="‖W \N{MINUS SIGN} W0‖ / ‖W0‖",
    )
    axes.locator_params("x", nbins=3)
    axes.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    axes.spines[["top", "right"]].set_visible(False)


def _format_label(layer: LayerReport) -> str:
    name = escape_unprintable(layer.name)
    name = name if len(name) <= _MAX_NAME_LENGTH else f"...{name[3 - _MAX_NAME_LENGTH :]}"
    return name if math.isfinite(layer.norm) else f"{name} (not finite)"


def _get_max_value(layer: LayerReport) -> float:
    reference_values = [] if layer.reference_singular_values is None else layer.reference_singular_values[:1].tolist()
    return max(layer.norm, float(layer.singular_values[0]), *reference_values)


def _compute_outline(values: np.ndarray, layer: LayerReport, index: int) -> np.ndarray:
    max_value = _get_max_value(layer)
    counts, edges = np.histogram(values / (max_value or 1), _BIN_COUNT, (0, 1))
    # The square root keeps a single outlier visible beside full bins.
    heights = np.concatenate([[0], np.sqrt(counts / counts.max()).repeat(2), [0]])
    return np.stack([max_value * edges.repeat(2), index - 0.8 * heights], 1)

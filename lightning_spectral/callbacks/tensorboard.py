"""An audit's histograms, figure and Custom Scalars layout in TensorBoard."""

import math
import re
from collections.abc import Sequence
from typing import Any

import lightning.pytorch.loggers
import numpy as np
import pytorch_lightning.loggers
lazy from matplotlib import rc_context
lazy from matplotlib.backends.backend_agg import FigureCanvasAgg
lazy from torch.utils.tensorboard import SummaryWriter

from lightning_spectral.analysis.report import AuditReport

_LOGGERS = (lightning.pytorch.loggers.TensorBoardLogger, pytorch_lightning.loggers.TensorBoardLogger)
_BIN_COUNT = 30

Layout = dict[str, dict[str, list[Any]]]


def get_writers(trainer: lightning.pytorch.Trainer) -> list[SummaryWriter]:
    """The ``SummaryWriter`` of each TensorBoard logger, on the one rank that writes."""
    return [logger.experiment for logger in trainer.loggers if trainer.is_global_zero and isinstance(logger, _LOGGERS)]


def write_histograms(writer: SummaryWriter, tag: str, report: AuditReport, step: int) -> None:
    for layer in report:
        if math.isfinite(layer.norm):
            name = "singular_values" if layer.exact else "singular_values_estimate"
            # The bins start at zero, since the range of a flat spectrum is empty.
            edges = np.linspace(0, float(layer.singular_values[0]) or 1, _BIN_COUNT + 1)
            writer.add_histogram(f"{tag}/{layer.name}/{name}", layer.singular_values, step, bins=edges)


def write_figure(writer: SummaryWriter, tag: str, report: AuditReport, step: int) -> None:
    # `add_figure` would go through pyplot.
    canvas: Any = FigureCanvasAgg(report.plot())
    # Font hinting takes a quarter of the drawing time, and changes little at the figure's resolution.
    with rc_context({"text.hinting": "no_hinting"}):
        canvas.draw()
    writer.add_image(f"{tag}/spectra", np.asarray(canvas.buffer_rgba())[..., :3], step, dataformats="HWC")


def create_layout(tag: str, report: AuditReport, pending_names: Sequence[str]) -> Layout:
    """Charts for the Custom Scalars tab, for the layers of ``report`` and the ``pending_names`` of lazy layers.

    TensorBoard draws all of a run's lines in one colour, so the titles give their vertical order.
    """

    def create_chart(*patterns: str, layer: str | None = None) -> list[Any]:
        layer_pattern = ".*" if layer is None else re.escape(layer)
        # A logger may put a prefix of its own before the tag.
        return ["Multiline", [f"(.*-)?{tag}/{layer_pattern}/{pattern}(_estimate)?$" for pattern in patterns]]

    names = [*(layer.name for layer in report), *pending_names]
    categories = {
        "Whole model": {
            "norm of each layer": create_chart("spectral_norm"),
            "stable rank of each layer": create_chart("stable_rank"),
            "gradient norm, and its peak since the last point": create_chart("gradient_norm", "gradient_norm_max"),
        },
        "True norm and proven bound (they often coincide), and the cap (the flat line)": {
            name: create_chart("spectral_norm", "bound", "cap", layer=name) for name in names
        },
        "Ky Fan certificate / true value. From the top: majorization, tightest": {
            f"{layer.name}, k = {k}": create_chart(f"majorization_looseness_{k}", f"looseness_{k}", layer=layer.name)
            for layer in report
            for k in layer.looseness()
        },
        "Moment bound / true norm. From the top: trace, 2 moments, 3 moments": {
            name: create_chart("looseness_trace", r"looseness_order_\d", layer=name) for name in names
        },
    }
    return {title: charts for title, charts in categories.items() if charts}

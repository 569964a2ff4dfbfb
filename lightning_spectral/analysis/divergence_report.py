"""The description of a divergence, as objects and as text."""

from dataclasses import dataclass
from typing import override

from lightning_spectral.analysis.report import format_table
from lightning_spectral.nn.patterns import escape_unprintable


@dataclass(frozen=True)
class DivergedLayer:
    """A module that led a divergence.

    Attributes:
        name: The module's name.
        parameter: The name of the module's parameter that the other fields describe.
        step: The number of steps after which its growth, or its non-finite value, was first seen.
        initial_norm: The parameter's Frobenius norm at the report's ``reference_step``.
        norm: That at the report's ``step``.
        gradient_ratio: The largest norm of its gradient between those steps, over that at the first.
    """

    name: str
    parameter: str
    step: int
    initial_norm: float
    norm: float
    gradient_ratio: float


@dataclass(frozen=True, repr=False)
class DivergenceReport:
    """Why a run counts as diverged, and where the divergence began. Print it for a table.

    Attributes:
        step: The number of steps after which the run met a criterion of divergence.
        reason: That criterion, with its values.
        reference_step: The step that growth is measured from.
        layers: The layers that grew first, earliest first. It is empty if no layer preceded the others.
    """

    step: int
    reason: str
    reference_step: int
    layers: list[DivergedLayer]

    @override
    def __repr__(self) -> str:
        summary = f"Training diverged after step {self.step}: {self.reason}."
        if not self.layers:
            return f"{summary} No layer preceded the others: check that batch, the loss and the last layer."
        rows = [
            {
                "layer": escape_unprintable(layer.name),
                "parameter": escape_unprintable(layer.parameter),
                "onset step": str(layer.step),
                f"norm at {self.reference_step} (before)": f"{layer.initial_norm:#.4g}",
                f"norm at {self.step}": f"{layer.norm:#.4g}",
                "gradient peak / before": f"{layer.gradient_ratio:.3g}",
            }
            for layer in self.layers
        ]
        return f"{summary} These layers grew first (Frobenius norms):\n{format_table(rows)}"

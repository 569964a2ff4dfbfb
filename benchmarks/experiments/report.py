"""The tables and figures of the experiments."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from benchmarks.experiments.runner import Result

Column = Callable[[Sequence[Result]], str]


def compute_half_width(values: Sequence[float]) -> float:
    """The half-width of Student's 95% interval for the mean."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else math.nan


def format_interval(values: Iterable[float], digits: int = 1) -> str:
    """The mean and its 95% interval, or a dash if a value is not finite."""
    values = list(values)
    if not all(map(math.isfinite, values)):
        return "-"
    error_text = f" ± {compute_half_width(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{error_text}"


def compute_mean(results: Sequence[Result], key: str) -> float:
    return statistics.fmean(result[key] for result in results)


def create_interval_column(key: str, digits: int = 1) -> Column:
    return lambda results: format_interval((result.get(key, math.nan) for result in results), digits)


def create_setting_column(key: str) -> Column:
    return lambda results: f"{results[0]['trial'][key]:g}"


def format_table(title: str, rows: Iterable[tuple[str, Sequence[Result]]], columns: Mapping[str, Column]) -> str:
    """A Markdown table of named rows. A row without results reads "not run"."""
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, results in rows:
        lines.append([name, *(column(results) if results else "not run" for column in columns.values())])
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


class Report:
    """Writes ``results.md`` and its figures. The file is rewritten after each addition."""

    def __init__(self, output_directory: Path) -> None:
        self.output_directory, self.sections = (
            output_directory,
            ["Means over seeds, with 95% intervals. Accuracies are in percent."],
        )

    def add(self, text: str) -> None:
        self.sections.append(text)
        (self.output_directory / "results.md").write_text("\n\n".join(self.sections) + "\n", encoding="utf-8")

    def add_table(self, title: str, rows: Mapping[str, Sequence[Result]], columns: Mapping[str, Column]) -> None:
        self.add(format_table(title, rows.items(), columns))

    def add_figure(self, name: str, panels: Mapping[str, Callable[[Axes], None]]) -> None:
        """Panels side by side, with the legend of the first."""
        figure = Figure((3.9 * len(panels) + 1.8, 3.6), dpi=110, layout="constrained")
        for axes, (title, draw) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            draw(axes)
            axes.set_title(title)
            axes.grid(alpha=0.3)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.savefig(self.output_directory / f"{name}.png")
        self.add(f"![{name}]({name}.png)")

"""The columns of the studies' tables."""

from collections.abc import Sequence

from benchmarks.experiments.report import (
    Column,
    create_interval_column,
    create_setting_column,
    format_interval,
    format_table,
)
from benchmarks.experiments.runner import Result
from benchmarks.studies.arms import Row
from benchmarks.studies.tasks import TASKS


def _format_norm_setting(results: Sequence[Result]) -> str:
    norm = results[0]["trial"].get("norm", [])
    return ", ".join(f"{value:g}" for value in (norm if isinstance(norm, list) else [norm]))


def _create_difference_column(reference: Row, digits: int) -> Column:
    """The mean difference from ``reference``, paired by seed."""

    def format_difference(results: Sequence[Result]) -> str:
        if not reference.results or results == reference.results:
            return ""
        pairs = zip(results, reference.results, strict=True)
        return format_interval((result["test"] - other["test"] for result, other in pairs), digits)

    return format_difference


def format_comparison(title: str, task: str, rows: Sequence[Row], reference: Row, **extra_columns: Column) -> str:
    """Each row's settings, test metric, difference from ``reference`` and largest true norm."""
    metric, digits = TASKS[task].metric, TASKS[task].digits
    columns = {
        "cap or scale": _format_norm_setting,
        "rate": create_setting_column("lr"),
        "largest norm": lambda results: format_interval((max(result["norms"]) for result in results), 2),
        f"test {metric}": create_interval_column("test", digits),
        f"minus {reference.name}": _create_difference_column(reference, digits),
    }
    return format_table(title, rows, columns | {key.replace("_", " "): each for key, each in extra_columns.items()})


def _format_stability_cell(row: Row, digits: int) -> str:
    if not row.results:
        return "not run"
    diverged_count = sum(result["diverged"] for result in row.results)
    return create_interval_column("test", digits)(row.results) + (f" ({diverged_count})" if diverged_count else "")


def _format_sweep(title: str, task: str, labels: Sequence[str], arms: Sequence[Sequence[Row]], settings: dict) -> str:
    """Each of ``arms`` has one row per label. The number of diverged runs follows a cell in parentheses."""
    columns = {"cap or scale": lambda rows: _format_norm_setting(rows[0].results)} | settings
    for index, label in enumerate(labels):
        columns[label] = lambda rows, index=index: _format_stability_cell(rows[index], TASKS[task].digits)
    return format_table(title, [(rows[-1].name, rows if rows[0].results else []) for rows in arms], columns)


def format_stability(title: str, task: str, factors: Sequence[int], arms: Sequence[Sequence[Row]]) -> str:
    settings = {"best rate": lambda rows: create_setting_column("lr")(rows[0].results)}
    return _format_sweep(title, task, [f"{factor} x" for factor in factors], arms, settings)


def format_rates(title: str, task: str, rates: Sequence[float], arms: Sequence[Sequence[Row]]) -> str:
    return _format_sweep(title, task, [f"rate {lr:g}" for lr in rates], arms, {})

"""What a run found: one object behind the terminal, the files and W&B."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from toolz import groupby

from rlt.runs.files import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Section:
    """One part of a report. Names of figures and tables are file names, and unique in the report."""

    title: str
    text: str
    figures: dict[str, "Figure"] = field(default_factory=dict)
    tables: dict[str, list[Row]] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """All that an analysis computes from a run's trials."""

    title: str
    finding: str
    summary: Row
    sections: list[Section]
    headline: list[Row] = field(default_factory=list)  # a few rows, for the terminal and the top of the page

    @property
    def tables(self) -> dict[str, list[Row]]:
        return {name: rows for section in self.sections for name, rows in section.tables.items()}

    @property
    def figures(self) -> dict[str, "Figure"]:
        return {name: figure for section in self.sections for name, figure in section.figures.items()}


@dataclass(frozen=True)
class Results(Report):
    """A report, with the folder that holds it and the trials that it came from."""

    folder: Path = Path()
    trials: list[Row] = field(default_factory=list)
    provenance: Row = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Results({self.finding!r}, folder={str(self.folder)!r}, tables={list(self.tables)})"

    def show(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        if self.headline:
            names = columns(self.headline)
            table = Table(*names, box=SIMPLE_HEAD)
            for row in self.headline:
                table.add_row(*(cell(row, name) for name in names))
            console.width = max(console.width, 160)  # a narrow terminal may wrap lines, but never cut numbers
            console.print(table)
        print(f"{self.finding}\n\nFiles:  {self.folder}\nReport: {self.folder / 'report.html'}")


def select(rows: Iterable[Row], **values: Any) -> list[Row]:
    """The rows that have all these values."""
    wanted = values.items()
    return [row for row in rows if wanted <= row.items()]


def without_kind(trials: Iterable[Row], kind: str) -> list[Row]:
    """The trials of one kind, as rows for a table."""
    return [{key: value for key, value in row.items() if key != "kind"} for row in select(trials, kind=kind)]


def group(rows: Iterable[Row], by: Sequence[str]) -> list[tuple[Row, list[Row]]]:
    """Rows by their values under `by`, in order of first appearance."""
    groups = groupby(list(by), rows)
    return [(dict(zip(by, values, strict=True)), members) for values, members in groups.items()]


def columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def percent(share: float | None) -> str:
    """A share in words. Only an exact 0 or 1 reads as 0% or 100%."""
    if share is None:
        return "no cases"
    digits = next((d for d in range(1, 6) if abs(round(100 * share, d)) not in (0, 100)), 0)
    return f"{100 * share:.{digits}f}%"


def cell(row: Row, column: str) -> str:
    if (value := row.get(column)) is None:
        return "\N{EN DASH}"
    if column == "rate" or column.endswith("_rate") or (column in ("low", "high") and "rate" in row):
        return percent(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)

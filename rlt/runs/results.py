"""What a run found: one object behind the terminal, the files and W&B."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from toolz import groupby

from rlt.reporting.parts import Grid, Opening, TrialGroup
from rlt.reporting.sites import renumbered
from rlt.runs.files import Row

if TYPE_CHECKING:
    from pandas import DataFrame

    from rlt.reporting.sheet import Sheet

MISSING = object()


@dataclass(frozen=True)
class Section:
    """One part of a report. Names of figures and tables are file names, and unique in the report."""

    title: str
    text: str
    figures: dict[str, "Sheet"] = field(default_factory=dict)
    tables: dict[str, list[Row]] = field(default_factory=dict)
    answer: str = ""  # what it found, in one plain sentence
    terms: Mapping[str, str] = field(default_factory=dict)  # the meaning of columns that `reporting.columns` lacks
    arms: Mapping[str, str] = field(default_factory=dict)  # the same for arms, beside `reporting.glossary`
    trials: Sequence[TrialGroup] = ()  # for the page's trial browser
    grids: Sequence[Grid] = ()


@dataclass(frozen=True)
class Report:
    """All that an analysis computes from a run's trials."""

    title: str  # the question
    finding: str  # its first line is the answer in a plain sentence, and the rest gives the numbers
    summary: Row
    sections: list[Section]
    headline: list[Row] = field(default_factory=list)  # a few rows, for the terminal and the top of the page
    opening: Opening = field(default_factory=Opening)
    terms: Mapping[str, str] = field(default_factory=dict)  # as a section's, for all of them
    arms: Mapping[str, str] = field(default_factory=dict)
    step_name: str = "recurrence"  # by which the names of sites begin
    headline_terms: Mapping[str, str] = field(default_factory=dict)  # for columns that only the headline has

    @property
    def answer(self) -> str:
        return self.finding.partition("\n")[0]

    @property
    def details(self) -> str:
        return self.finding.partition("\n")[2]

    @property
    def tables(self) -> dict[str, list[Row]]:
        return {name: rows for section in self.sections for name, rows in section.tables.items()}

    @property
    def figures(self) -> dict[str, "Sheet"]:
        loop = {"loop": self.opening.loop} if self.opening.loop else {}
        return loop | {name: figure for section in self.sections for name, figure in section.figures.items()}


@dataclass(frozen=True)
class Results(Report):
    """A report, with the folder that holds it and the trials that it came from."""

    folder: Path = Path()
    trials: list[Row] = field(default_factory=list)
    provenance: Row = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Results({self.finding!r}, folder={str(self.folder)!r}, tables={list(self.tables)})"

    def _repr_html_(self) -> str:
        from rlt.reporting.page import for_notebook  # which imports this module

        return for_notebook(self)

    def to_frame(self, table: str | None = None) -> "DataFrame":
        """One of the tables, or "trials", as a pandas data frame. By default it is the first table."""
        import pandas  # only this needs it, so it is not installed with the project

        choices = self.tables | {"trials": self.trials}
        if table is not None and table not in choices:
            raise ValueError(f"this run has no table named {table!r}; it has {', '.join(choices)}")
        return pandas.DataFrame(choices[table or next(iter(choices))])

    def show(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        if self.headline:
            names = shown_columns(self.headline)
            table = Table(*names, box=SIMPLE_HEAD)
            for row in self.headline:
                table.add_row(*(cell(row, name, self.step_name) for name in names))
            console.width = max(console.width, 160)  # a narrow terminal may wrap lines, but never cut numbers
            console.print(table)
        print(f"{self.finding}\n\nFiles:  {self.folder}\nReport: {self.folder / 'report.html'}")


def select(rows: Iterable[Row], **values: Any) -> list[Row]:
    """The rows that have all these values."""
    for name, value in values.items():  # one quick pass for each is sooner than one that compares them all
        rows = [row for row in rows if row.get(name, MISSING) == value]
    return list(rows)


def without_kind(trials: Iterable[Row], kind: str) -> list[Row]:
    """The trials of one kind, as rows for a table."""
    return [{key: value for key, value in row.items() if key != "kind"} for row in select(trials, kind=kind)]


def group(rows: Iterable[Row], by: Sequence[str]) -> list[tuple[Row, list[Row]]]:
    """Rows by their values under `by`, in order of first appearance."""
    if len(by) == 1:  # without a tuple for each row, which takes longer than the grouping
        return [({by[0]: value}, members) for value, members in groupby(by[0], rows).items()]
    groups = groupby(list(by), rows)
    return [(dict(zip(by, values, strict=True)), members) for values, members in groups.items()]


def columns(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def shown_columns(rows: Iterable[Row]) -> list[str]:
    """Beside a `site`, `step` is only its place in the list of sites, which a reader would take for a step's number."""
    names = columns(rows)
    return [name for name in names if name != "step" or "site" not in names]


@lru_cache(maxsize=4096)
def percent(share: float | None) -> str:
    """A share in words. Only an exact 0 or 1 reads as 0% or 100%."""
    if share is None:
        return "no cases"
    digits = next((d for d in range(1, 6) if abs(round(100 * share, d)) not in (0, 100)), 0)
    return f"{100 * share:.{digits}f}%"


def cell(row: Row, column: str, step_name: str = "recurrence") -> str:
    if (value := row.get(column)) is None:
        return "\N{EN DASH}"
    if column == "site":
        return renumbered(value, step_name)
    if column.rpartition("_")[2] in ("rate", "recovery") or (column in ("low", "high") and "rate" in row):
        return percent(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)

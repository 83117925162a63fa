"""Trials are typed records while they are measured, and flat rows once they are stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from rlt.runs.files import Row


@dataclass(frozen=True)
class Record:
    """Fields for a row. A field that is itself a record adds its own fields to the row."""

    def row(self) -> Row:
        row: Row = {}
        for name, value in vars(self).items():
            if isinstance(value, Record):
                row.update(value.row())
            else:
                row[name] = value
        return row


@dataclass(frozen=True)
class Trial(Record):
    """One line of `trials.jsonl`."""

    kind: ClassVar[str]

    def row(self) -> Row:
        return {"kind": self.kind, **super().row()}


@dataclass(frozen=True)
class PairId(Record):
    """What every trial on a pair says of it."""

    pair: str | int
    jointly_correct: bool
    group: str | None = None


@dataclass(frozen=True)
class Note(Trial):
    """A sentence for the report."""

    kind = "note"
    text: str


def as_rows(trials: Iterable[Trial | Row]) -> list[Row]:
    """The rows of new trials, among which may be those that an earlier stage stored."""
    return [trial.row() if isinstance(trial, Trial) else trial for trial in trials]

"""The parts of a report that explain it: what was studied, one worked pair, and the trials behind each rate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from rlt.runs.files import Row

if TYPE_CHECKING:
    from rlt.reporting.sheet import Sheet


class PairText(NamedTuple):
    """A pair's two inputs, each with its correct answer."""

    recipient: str
    recipient_answer: str
    donor: str
    donor_answer: str

    @staticmethod
    def of(row: Row) -> "PairText":
        return PairText(*(str(row[name]) for name in PairText._fields))


class Answered(NamedTuple):
    """What the model said under one arm."""

    arm: str
    answer: str
    outcome: str


@dataclass(frozen=True)
class WorkedPair:
    pair: PairText
    swap: str  # what was swapped, and where
    answers: Sequence[Answered]
    typical: str  # how many pairs went the same way


@dataclass(frozen=True)
class Opening:
    """What a reader needs before the numbers. A run that was stored without the rows for a part goes without it."""

    setting: Mapping[str, str] = field(default_factory=dict)  # a few sentences under each heading, such as "The task"
    example: WorkedPair | None = None
    loop: "Sheet | None" = None
    loop_text: str = ""


@dataclass(frozen=True)
class TrialGroup:
    """The trials behind one rate. Each has a `pair`, an `outcome` and `jointly_correct`."""

    arm: str
    step: str  # in words
    wanted: str  # the outcome that the rate counts; any other is a failure
    trials: Sequence[Row]
    pairs: Mapping[int | str, PairText]
    answer: str = "answer"  # the key of what the model said, where trials have that


@dataclass(frozen=True)
class Grid:
    """Texts in rows and columns, each shaded by a share from 0 to 1."""

    title: str
    corner: str
    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[tuple[str, float]]]]

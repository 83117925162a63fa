"""The options of `rlt.compare`. Nothing here loads torch."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from rlt.settings import RunSettings, Settings


class View(Settings):
    """What the figure and the headline show. The files hold every table, with all of its rows."""

    table: str | None = None  # none: the first table of rates that most conditions have
    outcome: str | None = None  # none: the donor's answer, where the table counts it
    subset: Literal["all", "jointly_correct"] | None = None  # none: the jointly correct pairs, if there are any


class CompareSettings(View, RunSettings):
    runs: tuple[Annotated[str, Field(min_length=1)], ...] = ()  # folders of runs or of sweeps, or patterns with *

    @field_validator("runs", mode="before")
    @classmethod
    def _one_needs_no_list(cls, runs: object) -> object:
        return [runs] if isinstance(runs, str) else runs

"""What `rlt.intervene` concludes from its rates, and the sentences in which it says so."""

from collections.abc import Mapping
from typing import NamedTuple

from rlt.causal.rates import in_words, too_few
from rlt.options import Arm
from rlt.reporting.glossary import OUTCOMES, listed, words
from rlt.runs.files import Row
from rlt.runs.results import percent, select


class Finding(NamedTuple):
    answer: str
    numbers: str  # goes on from "At length 16, "
    carrier: str | None = None


def named(name: str, arm: Arm) -> str:
    """A narrowed arm is never spoken of without its narrowing."""
    return f"{name} ({' and '.join(arm.channels)}, only {_narrowing(arm)})" if arm.narrowing else name


def commonest(outcomes: list[Row]) -> Row:
    return max(outcomes, key=lambda row: row["count"])


def _narrowing(arm: Arm) -> str:
    return "; ".join(f"{axis} {', '.join(map(str, values))}" for axis, values in arm.narrowing.items())


def _plainly(arm: Arm) -> str:
    channels = listed([words(name) for name in arm.channels])
    return f"{channels} (only {_narrowing(arm)})" if arm.narrowing else channels


def _smallest(names: list[str], tested: Mapping[str, Arm], rows: Mapping[str, Row]) -> str:
    """The arm with the fewest channels, and of those the one that is narrowed along most axes."""
    return min(names, key=lambda name: (len(tested[name].channels), -len(tested[name].narrowing), -rows[name]["rate"]))


def _majorities(rows: Mapping[str, Row]) -> list[str]:
    return [name for name, row in rows.items() if row["total"] and row["low"] > 0.5]


def of_one_value(donor_rows: list[Row], tested: Mapping[str, Arm]) -> Finding:
    """An arm carries the register if the interval of its donor rate lies above one half."""
    rows = {row["arm"]: row for row in donor_rows if row["arm"] in tested}
    names = {name: named(name, tested[name]) for name in rows}
    if not _majorities(rows):
        return _no_carrier({names[name]: row for name, row in rows.items()})
    carrier = _smallest(_majorities(rows), tested, rows)
    answer = (
        f"The model keeps the value in its {_plainly(tested[carrier])}: given only that from its run on another input, "
        f"it gives the other input's answer {percent(rows[carrier]['rate'])} of the time."
    )
    numbers = (
        f"{names[carrier]} carries the register: swapping it gives the donor's answer in {in_words(rows[carrier])} "
        "of the jointly correct pairs."
    )
    without = [name for name in rows if not set(tested[carrier].channels) <= set(tested[name].channels)]
    parts = [name for name in rows if name not in (carrier, *without) and tested[name].narrowing]
    for opening, others in (("The arms without it", without), ("Other narrowed arms", parts)):
        if rates := ", ".join(f"{names[name]} {percent(rows[name]['rate'])}" for name in others):
            numbers += f" {opening} give the donor's answer at these rates: {rates}."
    return Finding(answer, numbers, carrier)


def _no_carrier(rows: Mapping[str, Row]) -> Finding:
    """Only the arms that ran are spoken of, and only as far as their intervals go."""
    answer = "This run does not show where the model keeps the value"
    if not rows:
        return Finding(f"{answer}, since it swapped no channel alone.", "no arm was tested beside the controls.")
    rates = ", ".join(f"{arm} {row['count']}/{row['total']}" for arm, row in rows.items())
    if any(map(too_few, rows.values())):
        numbers = f"there are too few jointly correct pairs to name a carrier (donor answers: {rates})."
        return Finding(f"{answer}, since it has too few pairs.", numbers)
    if undecided := [arm for arm, row in rows.items() if row["high"] > 0.5]:
        numbers = (
            f"these pairs cannot tell whether {' or '.join(undecided)} moves most answers (donor answers: {rates})."
        )
        return Finding(f"{answer}: no swap clearly gave the donor's answer in most pairs.", numbers)
    numbers = f"none of the arms tested moves most answers to the donor's ({rates})."
    if len(rows) == 1:
        numbers = f"{', '.join(rows)} does not move most answers to the donor's ({rates}); no other arm was tested."
    return Finding(f"{answer}: no swap that it tried gave the donor's answer in most pairs.", numbers)


def of_two_values(crossed: list[Row], tested: Mapping[str, Arm]) -> Finding:
    """For a task whose donors differ in both the register and the table."""
    if not tested:
        return _no_carrier({})
    places: list[str] = []
    for outcome, value in (("donor_register", "the register"), ("donor_table", "the table"), ("donor", "both")):
        rows = {row["arm"]: row for row in select(crossed, outcome=outcome) if row["arm"] in tested}
        if _majorities(rows) and (outcome != "donor" or not places):
            places.append(f"{value} in its {_plainly(tested[_smallest(_majorities(rows), tested, rows)])}")
    answer = f"The model keeps {', and '.join(places)}."
    if not places:
        answer = "This run does not show where the model keeps the register or the table."
    sentences = []
    for name, arm in tested.items():
        row = commonest(select(crossed, arm=name))
        swapped = named(name, arm) if arm.narrowing else words(name)
        sentences.append(f"swapping {swapped} gives {OUTCOMES[row['outcome']]} ({row['count']}/{row['total']})")
    return Finding(answer, f"these are the commonest outcomes: {'; '.join(sentences)}.")

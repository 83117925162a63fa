"""Minimal pairs from worked problems: change one number in the question, and compute its steps again.

Steps do not say where their numbers come from, so that is inferred by value. Wherever it is in doubt, the problem is
left out: a donor with a wrong answer would count against a model that is right.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations

from coconut_eval.data.arithmetic import Calculation, exact, parse_step
from coconut_eval.data.implied import PERCENT, implied_numbers, percentages
from coconut_eval.data.problems import NUMBER_IN_TEXT, Problem
from rlt.engine.answers import as_number
from rlt.engine.pairs import Pair, assign_groups, assign_splits
from rlt.runs.files import Row
from rlt.runs.results import Section, select, without_kind
from rlt.runs.trials import Trial

SMALLEST = 5  # a smaller number may also be a count that the story shows, as of three people with names
SMALLEST_REUSED = 13  # a smaller one that the steps use twice may be a constant in one of those places
MOST_NUMBERS, MOST_PARTS, MOST_DIGITS = 16, 4, 12  # of a question, of a total that it states, and of a changed number
REACH = 12  # how many units a number may move
# Around a number that is no plain quantity: in a word, year, time, fraction, range or percentage, or a whole's start.
_BEFORE = r"(?i)(?:[\w/:.#-]|\b(?:in|first) )\Z"
_AFTER = rf"(?i)[\w/-]|:\d| \d|{PERCENT}| ?(?:[ap]\.?m\b|o.clock|to \d)"


class UnfitError(ValueError):
    """Why a problem gives no pair."""


@dataclass(frozen=True)
class Variation(Trial):
    """What became of one problem."""

    kind = "variation"
    origin: str
    result: str  # "kept", or why not
    recipient: str
    recipient_answer: str
    donor: str | None = None
    donor_answer: str | None = None
    change: str | None = None
    donor_steps: str | None = None


@dataclass(frozen=True)
class Working:
    """A problem's steps, once they are known to account for its answer."""

    steps: list[Calculation]
    results: list[Fraction]
    stated: list[Fraction]  # the question's numbers in digits
    implied: set[Fraction]

    @property
    def operands(self) -> list[Fraction]:
        return [number for step in self.steps for number in step.numbers]


def vary(problem: Problem, seed: int) -> Variation:
    recipient = problem.question, problem.answer
    try:
        working = _working(problem)
        places = [place for place in NUMBER_IN_TEXT.finditer(problem.question) if _is_free(place, working)]
        if not places:
            raise UnfitError("no number is safe to change")
    except UnfitError as reason:
        return Variation(problem.origin, str(reason), *recipient)
    changes = [(place, new) for place in places for new in _neighbours(int(exact(place[0])))]
    random.Random(f"{seed} {problem.question}").shuffle(changes)
    for place, new in changes:
        if again := _recomputed(working, exact(place[0]), Fraction(new)):
            written = f"{new:,}" if "," in place[0] else str(new)
            donor = problem.question[: place.start()] + written + problem.question[place.end() :]
            change = f"{place[0]} to {written}"
            steps = " ".join(map(_step_text, again.steps, again.results))
            return Variation(problem.origin, "kept", *recipient, donor, _text(again.results[-1]), change, steps)
    return Variation(problem.origin, "no change gives plausible and unambiguous steps", *recipient)


def pairs_of(variations: Iterable[Variation]) -> list[Pair]:
    pairs = [
        Pair(one.recipient, one.recipient_answer, one.donor, one.donor_answer, "one number")
        for one in variations
        if one.donor and one.donor_answer
    ]
    return assign_splits(assign_groups(pairs))


def _working(problem: Problem) -> Working:
    if not problem.steps or (answer := as_number(problem.answer)) is None:
        raise UnfitError("it has no steps, or its answer is no number")
    try:
        parsed = [parse_step(text) for text in problem.steps]
        steps = [step for step, _ in parsed]
        results = [result for _, result in parsed]
        is_exact = [step.value() for step in steps] == results
    except ValueError:
        is_exact = False
    if not is_exact or any(len(step.numbers) < 2 for step in steps):
        raise UnfitError("a step is not an exact calculation")
    if results[-1] != Fraction(answer):
        raise UnfitError("the last step is not the answer")
    stated = [exact(number) for number in NUMBER_IN_TEXT.findall(problem.question)]
    working = Working(steps, results, stated, implied_numbers(problem.question))
    # Each of these is the mark of a calculation that was left out, and which could not be done again.
    for at, step in enumerate(steps):
        if not set(step.numbers) <= {*stated, *working.implied, *results[:at]}:
            raise UnfitError("a step has a number from nowhere")
        if at and not any(results[at - 1] in later.numbers for later in steps[at:]):
            raise UnfitError("a step's result is never used")
    used = {*working.operands, *(share for share in percentages(problem.question) if share / 100 in working.operands)}
    if not set(stated) <= used:
        raise UnfitError("a number of the question is never used")
    return working


def _is_free(place: re.Match[str], working: Working) -> bool:
    """Whether this number is a plain quantity, and the only thing that its value can mean in the steps."""
    number = exact(place[0])
    before, after = place.string[: place.start()], place.string[place.end() :]
    if "." in place[0] or len(place[0]) > MOST_DIGITS or re.search(_BEFORE, before) or re.match(_AFTER, after):
        return False
    terms = {step.form.count("+") + 1 for step in working.steps}  # a mean divides by their number
    if working.stated.count(number) > 1 or number in {*working.implied, *working.results, *terms, 100}:
        return False
    smallest = SMALLEST if working.operands.count(number) == 1 else SMALLEST_REUSED
    return number >= smallest and len(working.stated) <= MOST_NUMBERS and number not in _tied(working.stated)


def _tied(stated: Sequence[Fraction]) -> set[Fraction]:
    """A total and its parts, which the question may state side by side. One alone cannot change."""
    tied = set()
    for size in range(2, MOST_PARTS + 1):
        for parts in combinations(stated, size):
            total = sum(parts, Fraction())
            if total in stated:
                tied |= {total, *parts}
    return tied


def _neighbours(number: int) -> list[int]:
    """Those of as many digits and about as round, within a factor of two."""
    digits = len(str(number))
    trailing_zeros = digits - len(str(number).rstrip("0"))
    unit = 10**trailing_zeros
    near = {number + move * size for move in range(-REACH, REACH + 1) for size in (unit, max(1, unit // 10))}
    return [new for new in sorted(near - {number}) if len(str(new)) == digits and number / 2 < new < 2 * number]


def _recomputed(working: Working, old: Fraction, new: Fraction) -> Working | None:
    """The working with `new` for `old`, if it is certain and plausible, and has another answer."""
    becomes = {number: {new if number == old else number} for number in (*working.stated, *working.implied)}
    steps, results = [], []
    for step, before in zip(working.steps, working.results, strict=True):
        if any(len(becomes[number]) > 1 for number in step.numbers):  # it has two sources, which now differ
            return None
        steps.append(Calculation(step.form, tuple(min(becomes[number]) for number in step.numbers)))
        try:
            after = steps[-1].value()
        except ValueError:
            return None
        decimals = 0 if before.denominator == 1 else 2  # what counted whole things still does
        if after != before and (after <= 0 or (after * 10**decimals).denominator != 1):
            return None
        becomes.setdefault(before, set()).add(after)
        results.append(after)
    # A story may rest on which of two numbers is larger, as at a threshold, so all must keep their order.
    order = [after for before in sorted(becomes) for after in becomes[before]]
    if len(order) > len(becomes) or order != sorted(set(order)) or results[-1] == working.results[-1]:
        return None
    return Working(steps, results, [new if one == old else one for one in working.stated], working.implied)


def _text(number: Fraction) -> str:
    cents = number * 100
    decimal = f"{cents // 100}.{int(cents % 100):02}"
    return (as_number(decimal) or decimal) if cents.denominator == 1 and number >= 0 else f"({number})"


def _step_text(step: Calculation, result: Fraction) -> str:
    return f"<<{step.form.replace('x', '{}').format(*map(_text, step.numbers))}={_text(result)}>>"


def in_words(results: Sequence[str]) -> str:
    """How many problems were kept, and why the others were not."""
    counts = Counter(results)
    kept = counts.pop("kept", 0)
    reasons = "; ".join(f"{count} where {reason}" for reason, count in counts.most_common())
    left_out = f" Left out: {reasons}." if reasons else ""
    return f"Changing one number gives a pair for {kept} of {len(results)} problems.{left_out}"


def section(trials: list[Row]) -> Section:
    rows = without_kind(trials, "variation")
    text = (
        f"{in_words([row['result'] for row in rows])} A donor's answer is computed from the problem's own steps, "
        "and nothing reads its story: look through the pairs before you rely on them."
    )
    left_out = [{key: row[key] for key in ("origin", "result")} for row in rows if row["result"] != "kept"]
    tables = {"minimal_pairs": select(rows, result="kept"), "problems_left_out": left_out}
    return Section("Minimal pairs", text, tables={name: table for name, table in tables.items() if table})

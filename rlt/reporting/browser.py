"""The data of a page's trial browser: the trials behind each rate, failures first, in a bounded number of bytes."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from toolz import groupby, interleave, take

from rlt.reporting import glossary
from rlt.reporting.parts import TrialGroup
from rlt.runs.files import Row
from rlt.runs.results import Report

MOST_BYTES = 2_000_000  # which leaves the figures and tables of a default run room within 5 MB
MOST_TRIALS = 1024  # of one rate
MOST_LETTERS = 1200  # of one input; the middle of a longer one is left out


def browser_data(report: Report) -> str | None:
    """JSON that is safe inside a script element, or None for a report without trials to browse."""
    groups = [
        (section.title, one, glossary.arm_meaning(one.arm, {**report.arms, **section.arms}) or "")
        for section in report.sections
        for one in section.trials
    ]
    if not groups:
        return None
    most = min(MOST_TRIALS, max(len(one.trials) for _, one, _ in groups))
    while len(data := _encoded(groups, most)) > MOST_BYTES and most:
        most = min(most - 1, int(most * 0.9 * MOST_BYTES / len(data)))
    return data


def _encoded(groups: Sequence[tuple[str, TrialGroup, str]], most: int) -> str:
    """Inputs and answers recur from arm to arm, so each is listed once, and trials give its number."""
    listed: dict[Hashable, int] = {}

    def number(value: Hashable) -> int:
        return listed.setdefault(value, len(listed))

    views = []
    for title, one, meaning in groups:
        joint = [trial["outcome"] for trial in one.trials if trial["jointly_correct"]]
        rows = [
            (
                number(one.pairs.get(trial["pair"]) or f"pair {trial['pair']}"),
                number(trial.get(one.answer)),
                number(trial["outcome"]),
                int(trial["jointly_correct"]),
            )
            for trial in failures_first(one, most)
        ]
        outcomes = Counter(trial["outcome"] for trial in one.trials)
        views.append(
            {
                "section": title,
                "arm": one.arm,
                "meaning": number(meaning),
                "step": one.step,
                "wanted": one.wanted,
                "outcomes": outcomes,
                "joint": (joint.count(one.wanted), len(joint)),
                "rows": rows,
            }
        )
    values = [list(map(_shortened, value)) if isinstance(value, tuple) else value for value in listed]
    text = json.dumps({"views": views, "values": values, "whose": glossary.OUTCOMES}, separators=(",", ":"))
    return text.replace("<", "\\u003c")


def failures_first(group: TrialGroup, most: int) -> list[Row]:
    """Up to `most` trials. Where some are left out, each outcome keeps an equal share, so a rare one is not lost."""
    kinds = groupby(lambda trial: (trial["outcome"], trial["jointly_correct"]), group.trials)

    def order(kind: tuple[str, bool]) -> tuple[bool, bool, int]:
        outcome, jointly_correct = kind
        return outcome == group.wanted, not jointly_correct, len(kinds[kind])

    ordered = sorted(kinds, key=order)
    shares: dict[tuple[str, bool], int] = {kind: len(trials) for kind, trials in kinds.items()}
    if len(group.trials) > most:
        turns: Iterable = interleave([kind] * len(kinds[kind]) for kind in ordered)
        shares = Counter(take(most, turns))
    return [trial for kind in ordered for trial in kinds[kind][: shares[kind]]]


def _shortened(text: str) -> str:
    if len(text) <= MOST_LETTERS:
        return text
    return f"{text[: MOST_LETTERS // 2]} [{len(text) - MOST_LETTERS:,} letters left out] {text[-MOST_LETTERS // 2 :]}"

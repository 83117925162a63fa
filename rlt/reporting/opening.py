"""From a run's trials to the opening of its report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolz import groupby

from rlt.reporting import glossary
from rlt.reporting.diagram import Effect, loop_diagram
from rlt.reporting.parts import Answered, Opening, PairText, WorkedPair
from rlt.runs.files import Row
from rlt.runs.results import select
from rlt.runs.trials import Trial

INTERCHANGE = (
    "The model runs on a pair of inputs that have different answers. Then one of them, the recipient, runs again, but "
    "partway through it is given a piece of the model's state from the run of the other, the donor. If the donor's "
    "answer now comes out, that piece carries what the answer depends on. A channel is a named part of the state, and "
    "an arm is one choice of what to swap. A pair is jointly correct if the model solves both inputs with nothing "
    "swapped."
)
LOOP = "Each arrow is a channel: something that a step of the model gets from the steps before it, or from the input."


@dataclass(frozen=True)
class Described(Trial):
    """A few sentences on what a run studies, under a heading such as "The task"."""

    kind = "described"
    heading: str
    text: str


@dataclass(frozen=True)
class Loop(Trial):
    """What the model declares of its loop."""

    kind = "loop"
    roles: dict[str, str]  # by channel
    over: str
    step_name: str


def setting_of(trials: Sequence[Row], method: str | None = None) -> dict[str, str]:
    by_heading = groupby("heading", select(trials, kind="described"))
    setting = {heading: " ".join(row["text"] for row in rows) for heading, rows in by_heading.items()}
    return setting | ({"The method": method} if method else {})


def opening_of(
    trials: Sequence[Row],
    method: str | None,
    example: WorkedPair | None = None,
    effects: Mapping[str, Effect] | None = None,
    where: str = "",
) -> Opening:
    """With the loop's diagram, if the trials have its channels. `where` says how the `effects` were measured."""
    declared = select(trials, kind="loop")
    if not declared:
        return Opening(setting_of(trials, method), example)
    (loop,) = declared
    figure = loop_diagram(loop["roles"], effects or {}, loop["over"], loop["step_name"])
    marks = f" Its thickness and its number show how often a swap of that channel alone moved the answer, {where}."
    text = LOOP + (marks if effects else " They are unmarked, since this run does not compare them.")
    return Opening(setting_of(trials, method), example, figure, text)


def worked_pair(
    trials: Sequence[Row], pairs: Mapping[int | str, PairText], swap: str, labels: Mapping[str, str], answer: str
) -> WorkedPair | None:
    """The first pair whose outcomes are the commonest, so that the example is no better than the run.

    `trials` has one for each pair and arm. `labels` says what each arm that is shown does, and `answer` is the key of
    what the model said.
    """
    by_pair = groupby("pair", (row for row in trials if row["pair"] in pairs and row["arm"] in labels))
    joint = [rows for rows in by_pair.values() if rows[0]["jointly_correct"]]
    candidates = joint or list(by_pair.values())
    if not candidates:
        return None
    patterns = [tuple((row["arm"], row["outcome"]) for row in rows) for rows in candidates]
    ((commonest, count),) = Counter(patterns).most_common(1)
    chosen = candidates[patterns.index(commonest)]
    answers = [Answered(labels[row["arm"]], row.get(answer, "\N{EN DASH}"), row["outcome"]) for row in chosen]
    among = glossary.counted(len(candidates), "jointly correct pair" if joint else "pair")
    typical = f"This is the commonest pattern of outcomes, with {count:,} of the {among}."
    if not joint:
        typical += " No pair is jointly correct."
    return WorkedPair(pairs[chosen[0]["pair"]], swap, answers, typical)

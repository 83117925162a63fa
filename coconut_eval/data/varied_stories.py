"""Training stories that hold wordings out as well as triples, for a Coconut that is not taught to use its slots.

A wording is one of some model-written frames, filled with words drawn from lists. The lists hold every word of the
validation's and the test's wordings, but no frame can be filled to give one of those wordings.
"""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from coconut_eval import stories
from coconut_eval.data.problems import Problem

FRAMES = (
    "Each <box> <holds> {amount}. {name} <gets> {c} <boxes>.",
    "One <box> <holds> {amount}, and {name} <gets> {c} <boxes>.",
    "There are {amount} in a <box>. {name} <gets> {c} of these <boxes>.",
    "There are {c} <boxes>, and {name} <gets> {amount} per <box>.",
    "With {amount} per <box>, {name} fills {c} <boxes>.",
    "{name} <gets> {c} <boxes>, each with {amount}.",
    "{name} <gets> {c} <boxes> of {amount} each.",
    "{name} <gets> {c} <boxes>, and every one <holds> {amount}.",
    "{name} fills {c} <boxes>. In every <box> there are {amount}.",
    "In each of {c} <boxes>, {name} <puts> {amount}.",
    "{name} <puts> {amount} in every <box>, and fills {c} <boxes>.",
    "{name} <puts> {amount} on one <box>. There are {c} such <boxes>.",
    "{name} <gets> {amount} a <day> for {c} <days>.",
    "{name} <gets> {amount} on each of {c} <days>.",
    "For {c} <days>, {name} <gets> {amount} per <day>.",
    "On each of {c} <days>, {name} <puts> {amount} in a <box>.",
)
OPENINGS = ("", "", "Today is a good <day>. ", "{name} likes {items}. ", "It is market day. ", "Look. ")
NOUNS = {
    ("box", "boxes"): (
        *(("box", "boxes"), ("bag", "bags"), ("set", "sets"), ("pack", "packs"), ("drawer", "drawers")),
        *(("basket", "baskets"), ("crate", "crates"), ("shelf", "shelves"), ("jar", "jars"), ("tray", "trays")),
    ),
    ("day", "days"): (("day", "days"), ("week", "weeks"), ("month", "months"), ("trip", "trips"), ("year", "years")),
}
VERBS = {
    "holds": ("holds", "has", "contains", "carries"),
    "gets": ("gets", "has", "buys", "owns", "orders", "receives", "makes", "collects", "saves"),
    "puts": ("puts", "keeps", "packs", "places"),
}


def wording(rng: random.Random) -> str:
    words = {blank: rng.choice(verbs) for blank, verbs in VERBS.items()}
    for blanks, nouns in NOUNS.items():
        words.update(zip(blanks, rng.choice(nouns), strict=True))
    return re.sub(r"<(\w+)>", lambda blank: words[blank[1]], rng.choice(OPENINGS) + rng.choice(FRAMES))


def training_problem(rng: random.Random, steps: Sequence[int]) -> Problem:
    """A step's value follows a space, as the answer does, so that GPT-2 writes both with the same token."""
    problem = stories.tell(rng.choice(stories.training_triples()), rng.choice(steps), (wording(rng),), rng).problem
    return spaced(problem)


def spaced(problem: Problem) -> Problem:
    return replace(problem, steps=tuple(step.replace("=", "= ") for step in problem.steps))


def vocabulary() -> list[str]:
    nouns = chain.from_iterable(chain.from_iterable(NOUNS.values()))
    fixed = (re.sub(r"<\w+>", "", phrase) for phrase in (*FRAMES, *OPENINGS))
    return stories.vocabulary([*fixed, *nouns, *chain.from_iterable(VERBS.values())], changes=2)

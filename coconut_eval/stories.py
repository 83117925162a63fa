"""Generated word problems of the form `(a+b)*c+d+e`, in model-written wordings.

The study uses `(a+b)*c` with one-digit numbers. Training also subtracts, leaves out `b`, and uses larger
operands: from the study's few hundred triples alone, a model learns the answers by heart and ignores its
slots.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain, combinations_with_replacement, cycle, product
from typing import Literal

from coconut_eval.data.problems import Problem

Split = Literal["calibration", "validation", "test"]
Triple = tuple[int, int, int]

ADDENDS = range(1, 10)
MULTIPLIERS = range(2, 10)
SUMS = range(2, 19)
CHANGES = range(1, 6)  # sizes of `d` and `e`
HELD_OUT: dict[Split, int] = {"test": 192, "validation": 64}  # triples; the other 392 are calibration's

NAMES = ("Ann", "Ben", "Cara", "Dev", "Eva", "Finn", "Gina", "Hugo")
ITEMS = ("pens", "cards", "beads", "stamps", "toys", "hats", "cups", "books")
WORDINGS: dict[Split, tuple[str, ...]] = {
    "calibration": (
        "Each box holds {amount}. {name} buys {c} boxes.",
        "{name} makes {amount} a day for {c} days.",
        "{name} has {c} bags, each with {amount}.",
        "Every week {name} gets {amount}, for {c} weeks.",
        "A set has {amount}. {name} owns {c} sets.",
        "On each of {c} trips, {name} collects {amount}.",
    ),
    "validation": (
        "{name} fills {c} drawers with {amount} each.",
        "A pack contains {amount}. {name} orders {c} packs.",
        "Each month {name} saves {amount}, for {c} months.",
    ),
    "test": (
        "{name} puts {amount} in each of {c} baskets.",
        "There are {amount} per crate. {name} receives {c} crates.",
        "{name} has {c} shelves. Every shelf carries {amount}.",
    ),
}
ALL_WORDINGS = tuple(chain.from_iterable(WORDINGS.values()))
ADDED = ("{a} red and {b} blue {items}", "{a} small and {b} large {items}", "{a} {items} plus {b} spare ones")
SUBTRACTED = ("{a} {items} less {b} broken ones", "{a} {items} minus {b} lost ones")
ALONE = ("{a} {items}", "{a} new {items}")
GAINS = ("Then {name} finds {d} more.", "Later {name} wins {d} more.")
LOSSES = ("Then {name} loses {d}.", "Later {name} sells {d}.")
QUESTIONS = (
    "How many {items} does {name} have?",
    "How many {items} is that in all?",
    "What is the total number of {items}?",
)


@dataclass(frozen=True)
class Story:
    """Numbers and the words around them. Replace the numbers to get a donor of the same length in tokens.

    >>> Story("{a} hens and {b} geese lay {c} eggs each. How many eggs?", 4, 9, 8).values
    (13, 104)
    """

    wording: str
    a: int
    b: int  # negative to subtract, 0 to leave the step out
    c: int
    d: int = 0  # likewise
    e: int = 0  # likewise

    @property
    def values(self) -> tuple[int, ...]:
        """The result of each step. The last is the answer."""
        total = self.a + self.b
        values = [total] if self.b else []
        values.append(total * self.c)
        for change in (self.d, self.e):
            if change:
                values.append(values[-1] + change)
        return tuple(values)

    @property
    def problem(self) -> Problem:
        """As text. A step is its result alone: the notation from which a small model learns to use slots."""
        question = self.wording.format(a=self.a, b=abs(self.b), c=self.c, d=abs(self.d), e=abs(self.e))
        return Problem(question, tuple(f"={value}" for value in self.values), str(self.values[-1]))


@cache
def triples(split: Split) -> tuple[Triple, ...]:
    """A fixed partition, the same for every seed, since the shipped model was trained on calibration's part.

    `(a, b, c)` and `(b, a, c)` stay together. For each sum and multiplier one such group is calibration's, so
    a held-out triple asks for an addition and a multiplication that training shows, but never together.
    """
    by_fact = defaultdict(list)
    for (a, b), c in product(combinations_with_replacement(ADDENDS, 2), MULTIPLIERS):
        by_fact[a + b, c].append(sorted({(a, b, c), (b, a, c)}))
    # `random()` is the one method whose stream Python promises to keep across versions.
    rng = random.Random(0)
    parts: dict[Split, list[Triple]] = {"calibration": [], "validation": [], "test": []}
    spare = []
    for groups in by_fact.values():
        kept, *others = sorted(groups, key=lambda _: rng.random())
        parts["calibration"] += kept
        spare += others
    for group in sorted(spare, key=lambda _: rng.random()):
        with_room = (name for name, size in HELD_OUT.items() if len(parts[name]) + len(group) <= size)
        parts[next(with_room, "calibration")] += group
    return tuple(sorted(parts[split]))


def tell(triple: Triple, steps: int, wordings: tuple[str, ...], rng: random.Random) -> Story:
    """Put a triple into words, followed by the changes `d` and `e` where `steps` needs them."""
    a, b, c = triple
    amount = rng.choice(ADDED if b > 0 else SUBTRACTED if b else ALONE)
    sentences = [rng.choice(wordings).replace("{amount}", amount)]
    changes: list[int] = []
    for letter in "de"[: max(steps - 2, 0 if b else 1)]:
        value = (a + b) * c + sum(changes)
        changes.append(rng.choice([change for size in CHANGES for change in (size, -size) if value + change > 0]))
        sentences.append(rng.choice(GAINS if changes[-1] > 0 else LOSSES).replace("{d}", f"{{{letter}}}"))
    wording = " ".join([*sentences, rng.choice(QUESTIONS)])
    wording = wording.replace("{name}", rng.choice(NAMES)).replace("{items}", rng.choice(ITEMS))
    return Story(wording, a, b, c, *changes)


def stories(split: Split, count: int, seed: int, steps: int = 2) -> list[Story]:
    """A split's stories in its own wordings. No triple recurs before all are used; `count` only truncates."""
    order = random.Random(f"{seed} {split}").sample(triples(split), len(triples(split)))
    told = []
    for index, triple in zip(range(count), cycle(order)):
        rng = random.Random(f"{seed} {split} {steps} {index}")
        told.append(tell(triple, steps, WORDINGS[split], rng))
    return told


@cache
def training_triples() -> tuple[Triple, ...]:
    """Every way to each sum with `b` from -9 up, times each multiplier, less what is held out."""
    held_out = {triple for split in HELD_OUT for triple in triples(split)}
    every = ((total - b, b, c) for total in SUMS for b in range(-max(ADDENDS), total) for c in MULTIPLIERS)
    return tuple(triple for triple in every if triple not in held_out)


def training_story(rng: random.Random) -> Story:
    """Triples are held out of training; wordings are not."""
    return tell(rng.choice(training_triples()), rng.choice((2, 3)), ALL_WORDINGS, rng)


def vocabulary(more: Iterable[str] = (), changes: int = 1) -> list[str]:
    """In lower case, every word, mark and number of `more`, and of a story that ends in up to so many changes."""
    phrases = (*ALL_WORDINGS, *ADDED, *SUBTRACTED, *ALONE, *GAINS, *LOSSES, *QUESTIONS, *more)
    text = re.sub(r"\{\w+\}", "", " ".join([*NAMES, *ITEMS, *phrases, "="]))
    largest = max(SUMS) * max(MULTIPLIERS) + changes * max(CHANGES)
    return [*map(str, range(1, largest + 1)), *sorted(set(re.findall(r"\w+|\S", text.lower())))]

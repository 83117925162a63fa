"""Recipients and their donors: generated ones for the study's experiments, and for the engine's."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from coconut_eval import stories
from coconut_eval.data.problems import Problem
from coconut_eval.stories import Split, Story
from rlt.engine.pairs import Pair, assign_groups
from rlt.runs.provenance import digest


@dataclass(frozen=True)
class ProblemPair:
    """Unlike the engine's pairs, it may have a third answer, and a donor with the recipient's answer."""

    name: int | str
    recipient: Problem
    donor: Problem
    hybrid_answer: str | None = None
    group: str | None = None

    @staticmethod
    def of(pair: Pair) -> "ProblemPair":
        recipient, donor = (
            Problem(prompt, (), pair.answers[side], f"the prompt {prompt[:40]!r}")
            for side, prompt in pair.prompts.items()
        )
        return ProblemPair(pair.key, recipient, donor, group=digest(pair.group)[:12])

    @cached_property
    def answers(self) -> dict[str, str]:
        hybrid = {"hybrid": self.hybrid_answer} if self.hybrid_answer else {}
        return {"recipient": self.recipient.answer, "donor": self.donor.answer, **hybrid}


class StoryPair(NamedTuple):
    """Two stories in the same words, and the mix of their numbers whose answer counts as the hybrid."""

    number: int
    recipient: Story
    donor: Story
    hybrid: Story | None

    @property
    def problems(self) -> ProblemPair:
        hybrid = self.hybrid.problem.answer if self.hybrid else None
        return ProblemPair(self.number, self.recipient.problem, self.donor.problem, hybrid)


def choose_pair(
    number: int, recipient: Story, donors: Iterable[Story], mix: Callable[[Story], Story] | None, address: str
) -> StoryPair | None:
    """One of `donors`, drawn among those with a positive answer. With `mix`, all three answers differ."""
    own = recipient.values[-1]
    usable = []
    for donor in donors:
        hybrid = mix(donor) if mix else None
        answers = [story.values[-1] for story in (donor, hybrid) if story]
        if min(answers) > 0 and (not hybrid or len({own, *answers}) == 3):
            usable.append(StoryPair(number, recipient, donor, hybrid))
    return random.Random(f"{address} {number}").choice(usable) if usable else None


def conflict_pairs(split: Split, count: int, seed: int) -> list[StoryPair]:
    """`(a+b)*c` pairs within a split. The hybrid is the donor's sum times the recipient's multiplier."""

    def pair(number: int, story: Story) -> StoryPair:
        donors = (Story(story.wording, *triple) for triple in stories.triples(split))
        found = choose_pair(number, story, donors, lambda donor: replace(donor, c=story.c), f"{seed} {split}")
        assert found
        return found

    return [pair(number, story) for number, story in enumerate(stories.stories(split, count, seed))]


def sum_pairs(tests: int, seed: int, same_labels: bool = False) -> list[Pair]:
    """`(a+b)*c` pairs of every split, labelled by the sum. A donor has another sum, and the recipient's multiplier.

    With `same_labels`, every other donor keeps the sum and has another multiplier, where its split has such a triple.
    """
    pairs = []
    for split in stories.WORDINGS:
        triples = stories.triples(split)
        count = tests if split == "test" else len(triples)
        for number, story in enumerate(stories.stories(split, count, seed)):
            total = story.values[0]
            same_sum = [(a, b, c) for a, b, c in triples if a + b == total and c != story.c]
            other_sum = [(a, b, c) for a, b, c in triples if a + b != total and c == story.c]
            keeps_sum = same_labels and number % 2 == 1 and same_sum
            kind, donors = ("multiplier", same_sum) if keeps_sum else ("sum", other_sum)
            if not donors:  # validation has few triples of some multipliers
                continue
            donor = Story(story.wording, *random.Random(f"{seed} {split} {kind} {number}").choice(donors))
            own, other = story.problem, donor.problem
            labels = str(total), str(donor.values[0])
            pairs.append(Pair(own.question, own.answer, other.question, other.answer, kind, split, None, *labels))
    return assign_groups(pairs)

"""A minimal pair: two prompts that differ in little but have different answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256

import scipy  # it imports `cluster` at its first use
from toolz import groupby

from rlt.engine.answers import plainest, same_answer

SPLITS = ("calibration", "validation", "test")
SPLIT_CYCLE = ("calibration", "validation", "validation", *["test"] * 7)
HELD_OUT = 128  # the most pairs that a run takes from the calibration split, and from the validation split
MIN_GROUPS = 2 * len(SPLIT_CYCLE)  # with fewer, every pair is needed for the test


@dataclass(frozen=True)
class Pair:
    recipient: str
    recipient_answer: str
    donor: str
    donor_answer: str
    kind: str = "own"
    split: str = "test"
    group: str | None = None  # pairs of one group are alike, so they count for less than as many unrelated ones
    recipient_label: str | None = None  # what probes read and subspaces move; by default, the answers
    donor_label: str | None = None

    def __post_init__(self) -> None:
        for name in ("recipient", "recipient_answer", "donor", "donor_answer"):
            if not getattr(self, name).strip():
                raise ValueError(f"{name} is empty")
        # A space before an answer is the model's to write: as a prompt's last token it would derail it.
        for name in ("recipient", "donor"):
            object.__setattr__(self, name, getattr(self, name).strip(" \t"))
            object.__setattr__(self, f"{name}_answer", getattr(self, f"{name}_answer").strip())
        if self.recipient == self.donor:
            raise ValueError(f"recipient and donor are the same prompt, {self.recipient!r}")
        if same_answer(self.recipient_answer, self.donor_answer):
            raise ValueError(f"both answers are {self.recipient_answer!r}, so no outcome could tell them apart")
        if (self.recipient_label is None) != (self.donor_label is None):
            raise ValueError("give both recipient_label and donor_label, or neither")
        if self.split not in SPLITS:
            raise ValueError(f"split is {self.split!r}, not one of {', '.join(SPLITS)}")

    @property
    def answers(self) -> dict[str, str]:
        return {"recipient": self.recipient_answer, "donor": self.donor_answer}

    @property
    def prompts(self) -> dict[str, str]:
        return {"recipient": self.recipient, "donor": self.donor}

    @property
    def labels(self) -> dict[str, str]:
        given = {"recipient": self.recipient_label, "donor": self.donor_label}
        return {side: plainest(label or self.answers[side]) for side, label in given.items()}

    @cached_property
    def key(self) -> str:
        """Names the pair by its prompts, so its trials do not depend on its place in a file."""
        return sha256(repr((self.recipient, self.donor)).encode()).hexdigest()[:12]


def assign_groups(pairs: Sequence[Pair]) -> list[Pair]:
    """Pairs that share a prompt or a group get one group, named by its first prompt in alphabetical order."""
    linked = scipy.cluster.hierarchy.DisjointSet(prompt for pair in pairs for prompt in (pair.recipient, pair.donor))
    first_of: dict[str, str] = {}
    for pair in pairs:
        linked.merge(pair.recipient, pair.donor)
        if pair.group is not None:
            linked.merge(pair.recipient, first_of.setdefault(pair.group, pair.recipient))
    names = {linked[min(prompts)]: min(prompts) for prompts in linked.subsets()}
    return [replace(pair, group=names[linked[pair.recipient]]) for pair in pairs]


def assign_splits(pairs: Sequence[Pair]) -> list[Pair]:
    """Split 10 : 20 : 70, keeping the groups of `assign_groups` together. A small set is all test."""
    groups = sorted({pair.group or "" for pair in pairs}, key=lambda group: sha256(group.encode()).digest())
    cycle = SPLIT_CYCLE if len(groups) >= MIN_GROUPS else ("test",)
    split = {group: cycle[index % len(cycle)] for index, group in enumerate(groups)}
    return [replace(pair, split=split[pair.group or ""]) for pair in pairs]


def thin_out(pairs: Sequence[Pair], tests: int) -> list[Pair]:
    """At most so many test pairs, and `HELD_OUT` of each other split. Hashes choose, which thins every topic alike."""
    by_split = groupby(lambda pair: pair.split, sorted(pairs, key=lambda pair: pair.key))
    kept = {pair for split, members in by_split.items() for pair in members[: tests if split == "test" else HELD_OUT]}
    return [pair for pair in pairs if pair in kept]


def check_splits(pairs: Iterable[Pair]) -> None:
    """No prompt may be in two splits."""
    splits = defaultdict(set)
    for pair in pairs:
        for prompt in (pair.recipient, pair.donor):
            splits[prompt].add(pair.split)
            if len(splits[prompt]) > 1:
                raise ValueError(f"the prompt {prompt!r} is in two splits: {' and '.join(sorted(splits[prompt]))}")

"""A pair as one model sees it: its tokens, and the seed of the initial state that both prompts share."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Int
from toolz import groupby, partition_all
from torch import Tensor

from rlt.engine.answers import plainest
from rlt.engine.looped import Looped
from rlt.engine.pairs import Pair
from rlt.engine.prompters import Prompter
from rlt.engine.rollouts import Rollout
from rlt.runs.provenance import digest
from rlt.runs.trials import PairId
from rlt.seeding import derive

Side = Literal["recipient", "donor"]
SIDES: tuple[Side, Side] = ("recipient", "donor")


@dataclass(frozen=True)
class Case:
    pair: Pair
    recipient: tuple[int, ...]
    donor: tuple[int, ...]
    seed: int
    jointly_correct: bool = False
    spaced: bool = True  # whether the model writes a space before its answer
    written: int = 0  # how many of the last tokens are the start of an answer
    tokens: tuple[int, ...] = ()  # at a decision: the token of the recipient's answer, and that of the donor's
    position: int = -1  # where the decision is read, counted from the end: the last position, or a grid's cell

    @property
    def aligned(self) -> bool:
        return len(self.recipient) == len(self.donor)

    @cached_property
    def shared_end(self) -> int:
        """In how many of their last tokens the prompts agree."""
        return _shared_start(self.recipient[::-1], self.donor[::-1])

    @cached_property
    def id(self) -> PairId:
        return PairId(self.pair.key, self.jointly_correct, digest(self.pair.group)[:12] if self.pair.group else None)

    def followed_by(self, tokens: Sequence[int]) -> "Case":
        if not tokens:
            return self
        recipient, donor = (*self.recipient, *tokens), (*self.donor, *tokens)
        return replace(self, recipient=recipient, donor=donor, written=self.written + len(tokens))


def encode(pair: Pair, prompter: Prompter, seed: int, max_tokens: int | None) -> Case:
    recipient, donor = (tuple(prompter.prompt(text)) for text in (pair.recipient, pair.donor))
    answer = max(len(prompter.continuation("", f" {text}")) for text in pair.answers.values())
    needed = max(len(recipient), len(donor)) + answer
    if max_tokens and needed > max_tokens:
        raise ValueError(
            f"the pair that starts {pair.recipient[:40]!r} needs {needed} tokens with its answer, "
            f"and the model's context is {max_tokens}"
        )
    return Case(pair, recipient, donor, derive(seed, "initial state", pair.key))


def require_distinct(cases: Iterable[Case]) -> None:
    """Texts may differ in what a model never sees, such as spacing or letter case."""
    pairs: dict[tuple, Pair] = {}
    prompts: dict[tuple, tuple[str, str]] = {}
    for case in cases:
        if (earlier := pairs.setdefault((case.recipient, case.donor), case.pair)) is not case.pair:
            texts = f"{earlier.recipient!r} and {case.pair.recipient!r}"
            raise ValueError(f"the pairs of {texts} have the same tokens, and would count twice")
        for side, text in case.pair.prompts.items():
            other, split = prompts.setdefault(getattr(case, side), (text, case.pair.split))
            if split != case.pair.split:
                raise ValueError(f"{other!r} and {text!r} have the same tokens, but lie in two splits")


def at_decision(cases: Iterable[Case], model: Looped) -> list[Case]:
    """Each case continued up to the first token in which its two answers differ; for a grid, at that cell.

    Ranks, lenses and patching read that token: " 12" and " 15" agree on the space and on "1". Where one
    answer's tokens are a prefix of the other's there is no such token, and the case is left out.
    """
    found = []
    for case in cases:
        texts = {side: " " * case.spaced + _as_written(answer) for side, answer in case.pair.answers.items()}
        first, second = (model.prompter.continuation(case.pair.prompts[side], texts[side]) for side in SIDES)
        if (at := _shared_start(first, second)) < min(len(first), len(second)):
            case = replace(case, position=at - len(first)) if model.grid else case.followed_by(first[:at])
            found.append(replace(case, tokens=(first[at], second[at])))
    return found


def in_split(cases: Iterable[Case], *splits: str) -> list[Case]:
    return [case for case in cases if case.pair.split in splits]


def batches(cases: Iterable[Case], size: int, alike: Callable[[Case], Hashable] | None = None) -> list[list[Case]]:
    """Batches of one shape each, so that nothing is padded; `alike` divides them further."""

    def shape(case: Case) -> Hashable:
        return len(case.recipient), len(case.donor), case.written, case.position, alike(case) if alike else None

    return [list(batch) for members in groupby(shape, cases).values() for batch in partition_all(size, members)]


def rollout(model: Looped, cases: Sequence[Case], side: Side) -> Rollout:
    """The clean run of one side of a batch."""
    inputs = torch.tensor([getattr(case, side) for case in cases], device=model.device)
    return Rollout(model.answering(cases[0].written), inputs, [case.seed for case in cases])


def answer_tokens(cases: Sequence[Case], device: torch.device) -> Int[Tensor, "batch 2"]:
    return torch.tensor([case.tokens for case in cases], device=device)


def at_position(values: Tensor, cases: Sequence[Case], axis: int = 1) -> Tensor:
    """Logits or vectors where a batch's decision is read. Those without an axis of positions are that already."""
    return values.select(axis, cases[0].position) if values.ndim == axis + 2 else values


def _shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _as_written(answer: str) -> str:
    """How a model is expected to write an answer: a number plainly, unless it is a code or a price."""
    return plainest(answer) if re.fullmatch(r"-?(0|[1-9][\d,]*)(\.\d+)?", answer) else answer

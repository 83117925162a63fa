"""A Coconut as users hold it: questions in, answers and feedback vectors out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import GPT2LMHeadModel

from coconut_eval import loop
from coconut_eval.problems import Problem
from coconut_eval.tokens import ANSWER_MARK, END, END_OF_TEXT, Vocabulary
from rlt.engine.answers import as_number
from rlt.runs import live
from rlt.runs.weights import fingerprint

BATCH_CACHE_BYTES = 2**29  # the question cache of one batch: 7,281 positions of GPT-2 small
MAX_BATCH = 256


class Reply(NamedTuple):
    """What a Coconut wrote after its latents."""

    answer: str  # what follows the last `###`, a number without its commas; empty if no `#` was written
    token_ids: list[int]  # generated, without the end-of-text token
    finished: bool  # False if `max_new_tokens` ran out first


class Solution(NamedTuple):
    """A `Reply`, and the vectors that were fed back before it, on the CPU."""

    answer: str
    token_ids: list[int]
    finished: bool
    feedback: Float[Tensor, "latents width"]


@dataclass(frozen=True)
class Coconut:
    """GPT-2 weights, their vocabulary and the number of latents that they run with."""

    network: GPT2LMHeadModel
    vocabulary: Vocabulary
    latents: int
    blind_share: float = 0.0  # of its training, if we trained it: see `Curriculum`

    def fingerprint(self) -> str:
        """The hash that names these weights."""
        return fingerprint(dict(self.network.named_parameters()))

    def code(self) -> list[object]:
        """The code in memory that a run of this model depends on."""
        return [type(self), *live.classes_in(self.network)]

    @torch.no_grad()
    def solve(self, questions: Sequence[str], max_new_tokens: int = 8) -> list[Solution]:
        """Think for `latents` steps about each question, then decode greedily."""
        if isinstance(questions, str):
            raise ValueError("solve takes a list of questions: write solve([question]).")
        problems = [Problem(text, (), "", f"question {index}") for index, text in enumerate(questions, 1)]
        prompts = self.prompts(problems, max_new_tokens)
        solutions: dict[int, Solution] = {}
        for rows in self.batches(prompts):
            state = loop.read(self.network, [prompts[row] for row in rows])
            state, slots = loop.think(self.network, state, self.latents)
            for row, reply, feedback in zip(rows, self.reply(state, max_new_tokens), slots.cpu(), strict=True):
                solutions[row] = Solution(reply.answer, list(reply.token_ids), reply.finished, feedback)
        return [solutions[row] for row in range(len(prompts))]

    def prompts(self, problems: Sequence[Problem], max_new_tokens: int) -> list[list[int]]:
        """Token ids up to the latents. Refuses a question that leaves no room for latents and answer."""
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
        positions = self.network.config.n_positions
        prompts = [self.vocabulary.prompt(problem.question, problem.origin) for problem in problems]
        for problem, prompt in zip(problems, prompts, strict=True):
            if len(prompt) + self.latents + max_new_tokens > positions:
                raise ValueError(
                    f"{problem.origin}: too long. Its {len(prompt)} tokens, {self.latents} latents and "
                    f"max_new_tokens={max_new_tokens} exceed the model's {positions} positions."
                )
        return prompts

    def batches(self, prompts: Sequence[Sequence[int]], copies: int = 1) -> Iterator[list[int]]:
        """Indices of prompts of like length, so many that `copies` of their cache fit the memory budget."""
        config = self.network.config
        budget = BATCH_CACHE_BYTES // (copies * 2 * config.n_layer * config.n_embd * self.network.dtype.itemsize)
        order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        while order:
            size = max(1, min(MAX_BATCH, budget // len(prompts[order[0]])))
            yield order[:size]
            order = order[size:]

    def reply(self, state: loop.State, max_new_tokens: int) -> list[Reply]:
        """Close the latents that `state` has taken in, and decode greedily."""
        stop = self.vocabulary[END_OF_TEXT]
        token = torch.full_like(state.position, self.vocabulary[END])
        finished = torch.zeros_like(token, dtype=torch.bool)
        written: list[Tensor] = []
        while len(written) < max_new_tokens and not finished.all():
            state, _ = loop.advance(self.network, state, self.network.transformer.wte(token[:, None]))
            token = loop.unembed(self.network, state.output).max(-1).indices
            finished |= token == stop
            written.append(token)
        rows = list(map(tuple, torch.stack(written, 1).tolist()))
        replies = {}
        for ids in set(rows):  # many rows of a batch write the same
            kept = list(ids[: ids.index(stop)] if stop in ids else ids)
            replies[ids] = Reply(_answer_in(self.vocabulary.decode(kept)), kept, stop in ids)
        return [replies[ids] for ids in rows]


def _answer_in(text: str) -> str:
    _, mark, answer = text.rpartition(ANSWER_MARK if ANSWER_MARK in text else "#")
    if not mark:
        return ""
    return (answer.replace(",", "") if as_number(answer) else answer).strip()


def blind_caveat(share: float) -> str:
    """What every report on a model must add, if its training forced the answer through the slots."""
    if not share:
        return ""
    return (
        f" This model was taught to rely on its slots (blind_share={share:g}: for that share of its training, it "
        "answered without seeing the question), so its results are no evidence about other Coconuts."
    )

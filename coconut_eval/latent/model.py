"""A Coconut or a CODI as users hold it: questions in, answers and feedback vectors out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from coconut_eval.data.problems import Problem
from coconut_eval.families import base_of
from coconut_eval.families.base import Network
from coconut_eval.latent import loop
from coconut_eval.latent.tokens import END, Vocabulary
from rlt.runs import live
from rlt.runs.weights import fingerprint

BATCH_CACHE_BYTES = 2**29  # the question cache of one batch: 7,281 positions of GPT-2 small
MAX_BATCH = 256


class Reply(NamedTuple):
    """What a Coconut wrote after its latents."""

    answer: str  # by its family's rule; empty if there is none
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
    """A language model, its vocabulary and the number of latents that it runs with. A CODI's has a projector."""

    network: Network
    vocabulary: Vocabulary
    latents: int
    blind_share: float = 0.0  # of its training, if we trained it: see `Curriculum`

    def fingerprint(self) -> str:
        """The hash that names these weights."""
        return fingerprint(dict(self.network.named_parameters()))

    def architecture(self) -> dict[str, Any]:
        """What the weights leave open about the arithmetic."""
        return base_of(self.network).architecture(self.network)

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
        positions = self.network.config.max_position_embeddings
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
        position_bytes = 2 * config.num_hidden_layers * config.hidden_size * self.network.dtype.itemsize
        budget = BATCH_CACHE_BYTES // (copies * position_bytes)
        order = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        while order:
            size = max(1, min(MAX_BATCH, budget // len(prompts[order[0]])))
            yield order[:size]
            order = order[size:]

    def logits(self, outputs: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows vocab"]:
        """Of the tokens that it may write."""
        return loop.unembed(self.network, outputs)[..., : self.vocabulary.writable]

    def reply(self, state: loop.State, max_new_tokens: int) -> list[Reply]:
        """Close the latents that `state` has taken in, and decode greedily."""
        stop = self.vocabulary.stop
        token = torch.full_like(state.position, self.vocabulary[END])
        finished = torch.zeros_like(token, dtype=torch.bool)
        written: list[Tensor] = []
        while len(written) < max_new_tokens and not finished.all():
            state, _ = loop.advance(self.network, state, loop.inputs_of(self.network, token[:, None]))
            token = self.logits(state.output).max(-1).indices
            finished |= token == stop
            written.append(token)
        rows = list(map(tuple, torch.stack(written, 1).tolist()))
        replies = {}
        for ids in set(rows):  # many rows of a batch write the same
            kept = list(ids[: ids.index(stop)] if stop in ids else ids)
            replies[ids] = Reply(self.vocabulary.answer_in(self.vocabulary.decode(kept)), kept, stop in ids)
        return [replies[ids] for ids in rows]


def blind_caveat(share: float) -> str:
    """What every report on a model must add, if its training forced the answer through the slots."""
    if not share:
        return ""
    return (
        f" This model was taught to rely on its slots (blind_share={share:g}: for that share of its training, it "
        "answered without seeing the question), so its results are no evidence about other Coconuts."
    )

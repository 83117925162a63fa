"""Coconut's staged curriculum and its batches: each stage trades one more text step for latents."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from coconut_eval.data.problems import Problem
from coconut_eval.latent.model import Coconut
from coconut_eval.latent.tokens import ANSWER_MARK, END, Vocabulary
from rlt.runs.memory import require_room_to_train
from rlt.seeding import generator
from rlt.settings import Recipe
from rlt.training.steps import WHOLE, Batch, Part, StepData

Draw = Callable[[int, int], Sequence[Problem]]  # so many problems, for that step

PAD = -100  # what cross-entropy ignores
BLOCK_WIDTHS, LOGIT_COPIES = 18, 3  # what the backward pass keeps of a token in each block, and of its logits
SAMPLED_PROBLEMS = 256


@dataclass(frozen=True)
class Curriculum:
    """Stage k has `k * latents_per_step` latents for the first k text steps. The last has no text step.

    `blind_share` is not in the original. During that first share of the training, a row with no text step
    left writes its answer from the latents alone, without attention to the question. Otherwise a small model
    leaves its last operation until after the latents.

    `review_share` of the steps teach the stage before their own, so that the model does not lose a value as soon as it
    is no longer written. The original mixes stages too, with its `uniform_prob`.
    """

    stage_steps: tuple[int, ...]
    latents_per_step: int
    blind_share: float = 0.0
    review_share: float = 0.0

    def place(self, step: int) -> tuple[int, int]:
        """The stage of an optimizer step, and the steps that the stage has made before it."""
        starts = [0, *accumulate(self.stage_steps[:-1])]
        stage = bisect_right(starts, step) - 1
        return stage, step - starts[stage]

    def taught(self, step: int) -> int:
        """The stage whose examples a step trains on."""
        stage = self.place(step)[0]
        return stage - 1 if stage and generator(0, "review", step).random() < self.review_share else stage

    def is_blind(self, step: int) -> bool:
        return self.place(step)[0] > 0 and step < self.blind_share * sum(self.stage_steps)

    def text_steps(self, problem: Problem, stage: int) -> tuple[str, ...]:
        return problem.steps[stage:] if stage < len(self.stage_steps) - 1 else ()

    def continuation(self, vocabulary: Vocabulary, problem: Problem, stage: int) -> list[int]:
        """What follows the latents. Each piece is encoded alone, as in the original."""
        pieces = [
            *(f"{step}\n" for step in self.text_steps(problem, stage)),
            f"{ANSWER_MARK} {problem.answer}",
        ]
        written = [token for piece in pieces for token in vocabulary.encode(piece, problem.origin)]
        return [vocabulary[END], *written, vocabulary.stop]

    def require_fit(self, model: Coconut, problems: Sequence[Problem]) -> None:
        """Refuse, before training starts, a problem that might not fit the model at some stage."""
        for problem in problems:
            model.prompts([problem], len(self.continuation(model.vocabulary, problem, 0)))


class StagedData(StepData):
    """Turns `draw(size, step)`, which must pickle, into the batch of that step's stage."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        curriculum: Curriculum,
        draw: Draw,
        held_out: Sequence[Problem],
        batch_size: int,
    ) -> None:
        super().__init__(batch_size)
        self.vocabulary, self.curriculum, self.draw = vocabulary, curriculum, draw
        self.held_out = [held_out[start : start + batch_size] for start in range(0, len(held_out), batch_size)]

    def batch(self, step: int, part: Part = WHOLE) -> Batch:
        problems = self.draw(part.passes * self.batch_size, step)
        return self.encode(problems, self.curriculum.taught(step), self.curriculum.is_blind(step), part)

    def validation(self) -> list[Batch]:
        return [self.encode(problems, self.learner.last_stage) for problems in self.held_out]

    def encode(self, problems: Sequence[Problem], stage: int, blind: bool = False, part: Part = WHOLE) -> Batch:
        """Prompts, continuations, which rows are blind, where the targets are, and what to divide their loss by.

        That is the part's share of all the problems' targets, so that the mean over parts is the mean over targets.
        """
        texts = [self.curriculum.continuation(self.vocabulary, problem, stage) for problem in problems]
        mean_targets = sum(len(text) - 1 for text in texts) / len(texts)
        problems, padded = part.of(problems), _padded(part.of(texts))
        prompts = [self.vocabulary.prompt(problem.question, problem.origin) for problem in problems]
        blind_rows = torch.tensor([blind and not self.curriculum.text_steps(one, stage) for one in problems])
        places = (padded[:, 1:] != PAD).nonzero()
        return _padded(prompts), padded, blind_rows, places, torch.full((len(problems),), mean_targets).sum()

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Any:
        """The prompts stay behind: the loop takes them as lists, and to fetch them back would wait for the device."""
        prompts, *rest = batch
        return prompts, *super().transfer_batch_to_device(rest, device, dataloader_idx)


def require_room_to_teach(
    model: Coconut, problems: Sequence[Problem], curriculum: Curriculum, recipe: Recipe, device: str
) -> None:
    """For a batch of problems of the usual length among the first of these."""
    config, sample = model.network.config, problems[:SAMPLED_PROBLEMS]
    read = fmean(len(model.vocabulary.prompt(one.question, one.origin)) for one in sample)
    written = fmean(len(curriculum.continuation(model.vocabulary, one, 0)) for one in sample)
    layers = (read + model.latents + written) * config.num_hidden_layers * BLOCK_WIDTHS * config.hidden_size
    activations = recipe.batch_size * (layers + written * LOGIT_COPIES * config.vocab_size)
    require_room_to_train(model.network.num_parameters(), activations, recipe.processes, device)


def _padded(rows: list[list[int]]) -> Tensor:
    length = max(map(len, rows))
    return torch.tensor([row + [PAD] * (length - len(row)) for row in rows])

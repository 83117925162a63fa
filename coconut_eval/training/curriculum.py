"""Coconut's staged curriculum as a Lightning fit: each stage trades one more text step for latents."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from coconut_eval.data.problems import Problem
from coconut_eval.families.base import Network
from coconut_eval.latent import loop
from coconut_eval.latent.model import Coconut
from coconut_eval.latent.tokens import ANSWER_MARK, END, Vocabulary
from rlt.runs.files import Row
from rlt.runs.memory import require_room_to_train
from rlt.runs.run import Run
from rlt.settings import Recipe
from rlt.training.loop import Batch, Learner, StepData, fit

PAD = -100  # what cross-entropy ignores
WARMUP_STEPS = 50
BLOCK_WIDTHS, LOGIT_COPIES = 18, 3  # what the backward pass keeps of a token in each block, and of its logits
SAMPLED_PROBLEMS = 256


@dataclass(frozen=True)
class Curriculum:
    """Stage k has `k * latents_per_step` latents for the first k text steps. The last has no text step.

    `blind_share` is not in the original. During that first share of the training, a row with no text step
    left writes its answer from the latents alone, without attention to the question. Otherwise a small model
    leaves its last operation until after the latents.
    """

    stage_steps: tuple[int, ...]
    latents_per_step: int
    blind_share: float = 0.0

    def place(self, step: int) -> tuple[int, int]:
        """The stage of an optimizer step, and the steps that the stage has made before it."""
        starts = [0, *accumulate(self.stage_steps[:-1])]
        stage = bisect_right(starts, step) - 1
        return stage, step - starts[stage]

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
    """Turns `draw(step)`, which must pickle, into the batch of that step's stage."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        curriculum: Curriculum,
        draw: Callable[[int], Sequence[Problem]],
        held_out: Sequence[Problem],
        batch_size: int,
    ) -> None:
        super().__init__()
        self.vocabulary, self.curriculum, self.draw = vocabulary, curriculum, draw
        self.held_out = [held_out[start : start + batch_size] for start in range(0, len(held_out), batch_size)]

    def batch(self, step: int) -> Batch:
        return self.encode(self.draw(step), self.curriculum.place(step)[0], self.curriculum.is_blind(step))

    def validation(self) -> list[Batch]:
        assert self.trainer
        learner = self.trainer.lightning_module
        assert isinstance(learner, StagedLearner)
        return [self.encode(problems, learner.last_stage) for problems in self.held_out]

    def encode(self, problems: Sequence[Problem], stage: int, blind: bool = False) -> Batch:
        """Prompts, continuations, which rows are blind, and the whole batch's mean number of targets."""
        prompts = [self.vocabulary.prompt(problem.question, problem.origin) for problem in problems]
        texts = [self.curriculum.continuation(self.vocabulary, problem, stage) for problem in problems]
        targets = sum(len(text) - 1 for text in texts) / len(texts)
        rows = torch.tensor([blind and not self.curriculum.text_steps(one, stage) for one in problems])
        return _padded(prompts), _padded(texts), rows, torch.full((len(texts),), targets)


class StagedLearner(Learner):
    """Next-token loss on what follows `<|end-latent|>`, with gradients through every latent."""

    model: Network

    def __init__(self, network: Network, recipe: Recipe, curriculum: Curriculum) -> None:
        super().__init__(network, recipe, sum(curriculum.stage_steps))
        self.curriculum = curriculum
        self.exact: list[bool] = []

    @property
    def last_stage(self) -> int:
        """The stage of the step that was just made."""
        return self.curriculum.place(self.steps_done - 1)[0]

    def score(self, batch: Batch, stage: int) -> tuple[Float[Tensor, ""], Bool[Tensor, " batch"]]:
        """The mean loss for each target token, and the rows that greedy decoding would write exactly."""
        prompts, texts, blind, mean_targets = batch
        state = loop.read(self.model, [[token for token in row if token != PAD] for row in prompts.tolist()])
        state, _ = loop.think(self.model, state, stage * self.curriculum.latents_per_step)
        padding = state.question.padding.masked_fill(blind[:, None, None, None], -torch.inf)
        state = state._replace(question=state.question._replace(padding=padding))
        _, outputs = loop.advance(self.model, state, loop.inputs_of(self.model, texts[:, :-1].clamp(min=0)))
        targets = texts[:, 1:]
        real = targets != PAD
        logits = loop.unembed(self.model, outputs[real])
        wrong = real.masked_scatter(real, logits.max(-1).indices != targets[real])
        return F.cross_entropy(logits, targets[real], reduction="sum") / mean_targets.sum(), ~wrong.any(1)

    def loss(self, batch: Batch) -> Tensor:
        return self.score(batch, self.curriculum.place(self.steps_done)[0])[0]

    def learning_rate(self, step: int) -> float:
        """In each stage: a warm-up, a plateau, and a linear fall over the second half."""
        stage, done = self.curriculum.place(step)
        left = 1 - done / self.curriculum.stage_steps[stage]
        return self.recipe.learning_rate * min((done + 1) / WARMUP_STEPS, 1, 2 * left)

    def restarts_optimizer(self, step: int) -> bool:
        return self.curriculum.place(step)[1] == 0

    def validation_step(self, batch: Batch) -> None:
        self.exact += self.score(batch, self.last_stage)[1].tolist()

    def review(self) -> Row:
        exact, self.exact = self.exact, []
        return {"stage": self.last_stage, "validation_exact": sum(exact) / len(exact)}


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


def teach(
    model: Coconut,
    curriculum: Curriculum,
    recipe: Recipe,
    draw: Callable[[int], Sequence[Problem]],
    held_out: Sequence[Problem],
    run: Run,
    device: str,
) -> tuple[Coconut, list[Row]]:
    """Train through every stage, or resume. Gives the frozen model on `device`, and the history."""
    learner = StagedLearner(model.network, recipe, curriculum)
    history = fit(learner, StagedData(model.vocabulary, curriculum, draw, held_out, recipe.batch_size), run, device)
    network = learner.model.eval().requires_grad_(False).to(device)
    return replace(model, network=network, blind_share=curriculum.blind_share), history


def _padded(rows: list[list[int]]) -> Tensor:
    length = max(map(len, rows))
    return torch.tensor([row + [PAD] * (length - len(row)) for row in rows])

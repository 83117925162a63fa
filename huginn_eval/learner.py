"""Huginn's way of training: a random depth at each step, and gradients through the last recurrences only."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from huginn_eval import programs
from huginn_eval.architecture import Architecture
from huginn_eval.model import STATE_SIGMA, TRUNCATION, Huginn, Loop, draw_state
from huginn_eval.settings import MAX_RECURRENCES, TrainSettings
from rlt.runs.files import Row
from rlt.seeding import derive, generator, seeded_torch
from rlt.training.loop import Batch, Learner, StepData

RATE_SIGMA = 0.5  # of the logarithm of the Poisson rate, as in Huginn's own training
DECAY_SHARE = 0.4  # of the steps, at the end, over which the learning rate falls to zero
VALIDATION_PROGRAMS = 512
CONTEXT = 512


def untrained(settings: TrainSettings) -> Huginn:
    sizes = settings.model_dump(include=set(Architecture.model_fields))
    with seeded_torch(settings.seed, "weights"):
        model = Huginn(Architecture(**sizes, vocabulary=len(programs.VOCABULARY), context=CONTEXT))
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:  # what a layer adds to the residual starts smaller
                sigma = STATE_SIGMA / math.sqrt(settings.width) / (2 if ".proj." in name else 1)
                nn.init.trunc_normal_(parameter, std=sigma, a=-TRUNCATION * sigma, b=TRUNCATION * sigma)
    return model


def depth_at(step: int, settings: TrainSettings) -> int:
    """The same in every process, so that they stay in step."""
    rng = generator(settings.seed, "depth", step)
    rate = rng.lognormal(math.log(settings.extra_recurrences) - RATE_SIGMA**2 / 2, RATE_SIGMA)
    return min(settings.min_recurrences + int(rng.poisson(rate)), MAX_RECURRENCES)


def truncated_logits(model: Huginn, tokens: Tensor, state: Tensor, depth: int, backprop: int) -> Tensor:
    context = model.context(tokens.shape[1])
    loop = Loop(state, model.inject(tokens, context))
    for recurrence in range(depth):
        with torch.set_grad_enabled(recurrence >= depth - backprop):
            loop = model.step(loop, context)
    return model.readout(loop.state, context)


class Registers(StepData):
    """Batches of tokens, targets and initial states."""

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__()
        self.settings = settings

    def batch(self, step: int) -> Batch:
        return self.draw("train", self.settings.batch_size, step)

    def validation(self) -> Sequence[Batch]:
        return [self.draw("validation", VALIDATION_PROGRAMS)]

    def draw(self, split: str, count: int, step: int = 0) -> Batch:
        seed = derive(self.settings.seed, split, step)
        tokens, targets = programs.examples(programs.draw(split, count, self.settings.length, generator(seed)))
        return tokens, targets, draw_state((*tokens.shape, self.settings.width), seed)


def correct(model: nn.Module, batch: Batch, depth: int) -> Tensor:
    """Whether each program's final answer is the best of all tokens."""
    tokens, targets, state = batch
    return model(tokens, depth, state)[:, -1].argmax(-1) == targets[:, -1]


class HuginnLearner(Learner):
    """The loss is that of the register's value after every operation."""

    model: Huginn

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(untrained(settings), settings, settings.steps)
        self.settings = settings
        self.accuracies: Row = {}

    def loss(self, batch: Batch) -> Tensor:
        tokens, targets, state = batch
        depth = depth_at(self.steps_done, self.settings)
        logits = truncated_logits(self.model, tokens, state, depth, self.settings.backprop)
        return F.cross_entropy(logits[:, 1:].flatten(0, 1), targets.flatten())

    def learning_rate(self, step: int) -> float:
        rise, fall = (step + 1) / max(1, self.settings.warmup), (1 - step / self.max_steps) / DECAY_SHARE
        return self.settings.learning_rate * min(rise, 1, fall)

    def validation_step(self, batch: Batch) -> None:
        depths = {"accuracy": self.settings.recurrences, "accuracy_at_one_recurrence": 1}
        self.accuracies = {name: correct(self.model, batch, n).float().mean().item() for name, n in depths.items()}

    def review(self) -> Row:
        return self.accuracies

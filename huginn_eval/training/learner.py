"""Huginn's way of training, for Ouro and Parcae too: a random depth at each step, and truncated gradients."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from huginn_eval.depth.architecture import Architecture
from huginn_eval.depth.model import TRUNCATION, DepthModel, draw_state
from huginn_eval.families import model_class
from huginn_eval.families.huginn import STATE_SIGMA
from huginn_eval.loading import checkpoint
from huginn_eval.prompts import programs
from huginn_eval.settings import MAX_RECURRENCES, TrainSettings
from rlt.runs import witness
from rlt.runs.files import FORMAT, write_atomically, write_json
from rlt.runs.weights import fingerprint
from rlt.seeding import derive, generator, seeded_torch
from rlt.training.module import Learner
from rlt.training.steps import WHOLE, Batch, Part, StepData

RATE_SIGMA = 0.5  # of the logarithm of the Poisson rate, as in Huginn's own training
DECAY_SHARE = 0.4  # of the steps, at the end, over which the learning rate falls to zero
VALIDATION_PROGRAMS = 512
CONTEXT, ROPE_BASE, NORM_EPS = 512, 50_000, 1e-6
BRANCH_GAIN = 0.3
ADDING = (".proj.", ".c_proj.")  # the projections whose outputs are added to the residual as they are


def architecture_of(settings: TrainSettings) -> Architecture:
    """Each family takes the fields that it has, under the names that it has for them."""
    fields = settings.model_dump() | {"vocabulary": len(programs.VOCABULARY), "context": CONTEXT, "norm_eps": NORM_EPS}
    fields |= {"rope_base": ROPE_BASE, "rope_theta": ROPE_BASE, "rope_settings": {"rope_base": ROPE_BASE}}
    return model_class(settings.family).ARCHITECTURE(**fields, core_mlp_width=settings.mlp_width)


def untrained(settings: TrainSettings) -> DepthModel:
    with seeded_torch(settings.seed, "weights"):
        model = model_class(settings.family)(architecture_of(settings))
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:  # what a layer adds to the residual starts smaller
                sigma = STATE_SIGMA / math.sqrt(settings.width) / (2 if any(part in name for part in ADDING) else 1)
                if name == "embed_tokens.weight":  # Ouro's first state, which nothing scales to the size of the others
                    sigma = 1
                nn.init.trunc_normal_(parameter, std=sigma, a=-TRUNCATION * sigma, b=TRUNCATION * sigma)
            elif "layernorm_2" in name:  # in Ouro, this gain alone sets the size of what is added
                nn.init.constant_(parameter, BRANCH_GAIN)
    return model


def depth_at(step: int, settings: TrainSettings) -> int:
    """The same in every process, so that they stay in step."""
    rng = generator(settings.seed, "depth", step)
    rate = rng.lognormal(math.log(settings.extra_recurrences) - RATE_SIGMA**2 / 2, RATE_SIGMA)
    return min(settings.min_recurrences + int(rng.poisson(rate)), MAX_RECURRENCES)


def truncated_logits(model: DepthModel, tokens: Tensor, state: Tensor, depth: int, backprop: int) -> Tensor:
    context = model.context(tokens.shape[1])
    loop = model.start(tokens, context, state)
    for recurrence in range(depth):
        with torch.set_grad_enabled(recurrence >= depth - backprop):
            loop = model.step(loop, context)
    return model.readout(loop, context)


def register_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """That of the register's value after every operation."""
    return F.cross_entropy(logits[:, 1:].flatten(0, 1), targets.flatten())


def loss_with_gate(model: Any, tokens: Tensor, targets: Tensor, depth: int) -> Tensor:
    """Ouro's. The tokens enter only once, so gradients must pass through every recurrence.

    The exit gate learns whether reading a state gives the right value. It is a probe: its loss does not reach the loop.
    """
    context = model.context(tokens.shape[1])
    loops = list(model.unroll(tokens, context, depth))
    with torch.no_grad():
        states = torch.stack([loop.state[:, 1:] for loop in loops])
        is_right = model.unembed(states).argmax(-1) == targets
    gate_loss = F.binary_cross_entropy_with_logits(model.early_exit_gate(states)[..., 0], is_right.float())
    return register_loss(model.readout(loops[-1], context), targets) + gate_loss


class Registers(StepData):
    """Batches of tokens, targets and, for a family that has them, random initial states."""

    def __init__(self, settings: TrainSettings) -> None:
        super().__init__(settings.batch_size)
        self.settings, self.sigma = settings, architecture_of(settings).state_sigma

    def batch(self, step: int, part: Part = WHOLE) -> Batch:
        return self.draw("train", part.passes * self.batch_size, step, part)

    def validation(self) -> Sequence[Batch]:
        return [self.draw("validation", VALIDATION_PROGRAMS)]

    def draw(self, split: str, count: int, step: int = 0, part: Part = WHOLE) -> Batch:
        seed = derive(self.settings.seed, split, step)
        tokens, targets = programs.examples(part.of(programs.draw(split, count, self.settings.length, generator(seed))))
        if self.sigma is None:
            return tokens, targets
        return tokens, targets, part.of(draw_state((count, tokens.shape[1], self.settings.width), seed, self.sigma))


def correct(model: nn.Module, batch: Batch, depth: int) -> Tensor:
    """Whether each program's final answer is the best of all tokens."""
    tokens, targets, *state = batch
    return model(tokens, depth, *state)[:, -1].argmax(-1) == targets[:, -1]


class DepthLearner(Learner):
    """`settings` may be plain data, as a checkpoint has them."""

    model: DepthModel

    def __init__(self, settings: TrainSettings | Mapping[str, Any]) -> None:
        settings = TrainSettings.model_validate(settings)
        super().__init__(untrained(settings), settings, settings.steps, settings.seed)
        self.settings = settings
        self.save_hyperparameters({"settings": settings.hyperparameters()})

    def loss(self, batch: Batch) -> Tensor:
        depth = depth_at(self.steps_done, self.settings)
        if self.settings.family == "ouro":
            tokens, targets = batch
            return loss_with_gate(self.model, tokens, targets, depth)
        tokens, targets, state = batch
        return register_loss(truncated_logits(self.model, tokens, state, depth, self.settings.backprop), targets)

    def rate_share(self, step: int) -> float:
        rise, fall = (step + 1) / max(1, self.settings.warmup), (1 - step / self.max_steps) / DECAY_SHARE
        return min(rise, 1, fall)

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        tokens, targets, *state = batch
        logits, final = self.model(tokens, self.settings.recurrences, *state)[:, -1], targets[:, -1]
        return {
            "accuracy": logits.argmax(-1) == final,
            "accuracy_at_one_recurrence": correct(self.model, batch, 1),
            "validation_loss": F.cross_entropy(logits, final, reduction="none"),
        }

    def write(self, folder: Path, command: str | None) -> None:
        model = self.model_to_write()
        checkpoint.save(model, folder)
        write_atomically(folder / "tokenizer.json", programs.tokenizer().to_str(pretty=True) + "\n")
        card = {
            "format": FORMAT,
            "task": programs.TASK.name,
            "length": self.settings.length,
            "architecture": model.architecture.model_dump(),
            "weights": fingerprint(model.state_dict()),
            "witness": witness.testify(model, partial(checkpoint.witness_outputs, model)),
            "training": self.settings.model_dump(exclude={"out", "logger"}) | {"steps_done": self.steps_done},
        }
        write_json(folder / "model.json", card)

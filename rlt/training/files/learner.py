"""The LightningModule for a user's files. It ends with the weights that did best in validation."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from rlt.models.recurrent import Recurrent
from rlt.options import TrainingRecipe
from rlt.runs.files import Row
from rlt.runs.run import Diverged, Run
from rlt.training.annealing import AnnealedLearner
from rlt.training.loop import Batch, StepData, fit

UNSCORED = -100  # as a target


class FileLearner(AnnealedLearner):
    """A batch is tokens and a target for each. Every row scores as many, so that DDP's mean is the batch's."""

    def __init__(self, model: Recurrent, recipe: TrainingRecipe) -> None:
        super().__init__(model, recipe)
        self.best = copy.deepcopy(model).requires_grad_(False)  # a submodule, so that a resume restores it
        self.sums: list[Tensor] = []  # for each batch of a validation: nats, right answers, and targets

    def judge(self, right: int) -> Row:
        """What a validation adds to its loss."""
        return {}

    @property
    def chosen(self) -> Row:
        """The validation whose weights are kept: the most accurate, if there is an accuracy, and of least loss."""
        return min(self.history, key=lambda row: (-row.get("accuracy", 0), row["validation_loss"]))

    def fit(self, data: StepData, run: Run, device: str) -> list[Row]:
        history = fit(self, data, run, device)
        self.model.load_state_dict(self.best.state_dict())
        return history

    def loss(self, batch: Batch) -> Tensor:
        tokens, targets = batch
        return F.cross_entropy(self.model(tokens).flatten(0, 1), targets.flatten(), ignore_index=UNSCORED)

    def validation_step(self, batch: Batch) -> None:
        tokens, targets = batch
        scored = targets != UNSCORED
        logits, targets = self.model(tokens)[scored], targets[scored]
        nats = F.cross_entropy(logits, targets, reduction="sum").double()
        self.sums.append(torch.stack([nats, (logits.argmax(-1) == targets).sum(), scored.sum()]))

    def review(self) -> Row:
        nats, right, scored = torch.stack(self.sums).sum(0).tolist()
        self.sums = []
        if not math.isfinite(nats):
            raise Diverged(f"the validation's loss became NaN or infinite at step {self.steps_done}")
        row = {"validation_loss": nats / scored} | self.judge(int(right))
        self.finished = self.is_done(row.get("passed_gate", False))
        return row

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.chosen is self.history[-1]:
            self.best.load_state_dict(self.model.state_dict())

"""The LightningModule for a user's files. It remembers the weights that did best in validation."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rlt.runs.files import Row
from rlt.runs.run import Run
from rlt.training.annealing import AnnealedLearner
from rlt.training.files.text_batches import TextData
from rlt.training.loop import fit
from rlt.training.steps import Batch, StepData

UNSCORED = -100  # as a target


class FileLearner(AnnealedLearner):
    """A batch is tokens and a target for each. Every row scores as many, so that DDP's mean is the batch's."""

    def start_afresh(self) -> None:
        super().start_afresh()
        self.best: dict[str, Tensor] = {}
        self.text: Row | None = None  # the files that a model of text has read

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and isinstance(self.data, TextData):
            self.text = self.data.origin

    def about_training(self) -> Row:
        return super().about_training() | ({"text": self.text} if self.text else {})

    @property
    def chosen(self) -> Row:
        """The validation whose weights are kept: the most accurate, if there is an accuracy, and of least loss."""
        return min(self.history, key=lambda row: (-row.get("accuracy", 0), row["validation_loss"]))

    def fit(self, data: StepData, run: Run) -> list[Row]:
        """A command's training, which ends with the chosen weights."""
        history = fit(self, data, run, self.settings)
        self.model.load_state_dict(self.best)
        return history

    def loss(self, batch: Batch) -> Tensor:
        tokens, targets = batch
        return F.cross_entropy(self(tokens).flatten(0, 1), targets.flatten(), ignore_index=UNSCORED)

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return {"validation_loss": F.cross_entropy(*self.scored(batch), reduction="none")}

    def scored(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The logits that have a target, and those targets."""
        tokens, targets = batch
        has_target = targets != UNSCORED
        return self(tokens)[has_target], targets[has_target]

    def advance(self, row: Row) -> None:
        if self.chosen is self.history[-1]:
            self.best = {name: weight.to("cpu", copy=True) for name, weight in self.model.state_dict().items()}

    def get_extra_state(self) -> Row:
        return super().get_extra_state() | {"best": self.best, "text": self.text}

    def set_extra_state(self, state: Mapping[str, Any]) -> None:
        super().set_extra_state(state)
        self.best, self.text = state["best"], state.get("text")

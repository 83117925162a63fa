"""What every model of `rlt.train` shares: its settings, its files, and its schedule.

The schedule is a warm-up, a constant rate, and a fall to zero once the gate is met.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlt import backend, checkpoint
from rlt.models.recurrent import Recurrent
from rlt.options import TrainingRecipe, TrainSettings
from rlt.plugins import import_plugin
from rlt.runs.files import Row
from rlt.seeding import seeded_torch
from rlt.tasks import Task, make_task
from rlt.training.graphs import Graphed
from rlt.training.module import Learner


class AnnealedLearner(Learner):
    """Trains until validation meets the gate, then for `anneal` more steps as the rate falls to zero.

    `settings` and `task` may be plain data, as a checkpoint has them. The task is by default the one that the settings
    name, and the model is by default built from them.
    """

    model: Recurrent
    recipe: TrainingRecipe

    def __init__(
        self,
        settings: TrainSettings | Mapping[str, Any],
        task: Task | Mapping[str, Any] | None = None,
        model: Recurrent | None = None,
    ) -> None:
        if isinstance(settings, TrainSettings):  # never the plain data of a checkpoint, which may not name code to run
            import_plugin(settings.plugin)
        settings = TrainSettings.model_validate(settings)
        if not isinstance(task, Task):
            task = make_task(**(task or settings.task.model_dump()))
        if model is None:
            with seeded_torch(settings.seed, "weights"):
                model = checkpoint.build(settings.model, task)
        super().__init__(model, settings.training, settings.training.max_steps, settings.seed)
        self.settings, self.task, self.graphed = settings, task, Graphed(model)
        self.save_hyperparameters({"settings": settings.hyperparameters()})

    def bulky_arguments(self) -> Row:
        return {"task": {"name": self.task.name, "options": self.task.options}}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        theirs = getattr(self.data, "task", self.task)
        if (theirs.name, theirs.symbols, theirs.answers) != (self.task.name, self.task.symbols, self.task.answers):
            raise ValueError("the data is of another task than the model, or has other symbols or answers")

    def forward(self, tokens: Tensor) -> Tensor:
        """The logits after each token."""
        if self.graphed.model is not self.model:  # the user has put another network in its place
            self.graphed = Graphed(self.model)
        return self.graphed(tokens)

    def on_train_end(self) -> None:
        self.graphed.release()

    @property
    def last_step(self) -> int:
        passed = next((row["step"] for row in self.history if row.get("passed_gate")), self.max_steps)
        return min(passed + self.recipe.anneal, self.max_steps)

    @property
    def finished(self) -> bool:
        return super().finished or (bool(self.history) and self.history[-1]["step"] >= self.last_step)

    def rate_share(self, step: int) -> float:
        rise = (step + 1) / (self.recipe.warmup + 1)
        fall = (self.last_step - step) / max(1, self.recipe.anneal)
        return min(1, rise, fall)

    def about_training(self) -> Row:
        """For the card of a saved model."""
        return {"steps": self.steps_done, "examples": self.examples}

    def write(self, folder: Path, command: str | None) -> None:
        training = {"command": command} | self.about_training()
        length = getattr(self.task, "context", self.settings.curriculum.longest)
        with backend.plain(self.device.type != "cpu"), torch.autocast("cpu", enabled=False):
            checkpoint.save(folder, self.model_to_write(), self.settings.model, self.task, training, length)

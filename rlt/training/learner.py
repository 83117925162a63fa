"""The LightningModule of the RLT and its controls: the loss, the validation and the stopping rule."""

import torch.nn.functional as F
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

from rlt.models.recurrent import Recurrent
from rlt.options import TrainingRecipe
from rlt.runs.files import Row
from rlt.training.curriculum import CurriculumData
from rlt.training.loop import Batch, Learner


class TaskLearner(Learner):
    """Trains until validation meets the gate, then for `anneal` more steps as the rate falls to zero."""

    recipe: TrainingRecipe

    def __init__(self, model: Recurrent, data: CurriculumData) -> None:
        super().__init__(model, data.recipe, data.recipe.max_steps)
        self.data = data
        classes = len(data.task.answers)
        self.accuracy = MulticlassAccuracy(classes, average="micro", validate_args=False, sync_on_compute=False)

    @property
    def last_step(self) -> int:
        passed = next((row["step"] for row in self.history if row["passed_gate"]), self.max_steps)
        return min(passed + self.recipe.anneal, self.max_steps)

    def learning_rate(self, step: int) -> float:
        rise, fall = (
            (step + 1) / (self.recipe.warmup + 1),
            (self.last_step - step) / max(1, self.recipe.anneal),
        )
        return self.recipe.learning_rate * max(0, min(1, rise, fall))

    def loss(self, batch: Batch) -> Tensor:
        tokens, answers = batch
        scored = answers.shape[1] if self.recipe.supervise == "prefixes" else 1
        return F.cross_entropy(self.model(tokens)[:, -scored:].flatten(0, 1), answers[:, -scored:].flatten())

    def validation_step(self, batch: Batch) -> None:
        tokens, answers = batch
        self.accuracy.update(self.model(tokens)[:, -1], answers[:, -1])

    def review(self) -> Row:
        accuracy, length = self.accuracy.compute().item(), self.data.maximum
        self.accuracy.reset()
        eligible = self.data.at_full_length or not self.recipe.gate_needs_full_length
        passed = eligible and accuracy >= self.recipe.gate
        self.finished = self.steps_done >= self.last_step or (passed and not self.recipe.anneal)
        self.data.advance(accuracy)
        return {"length": length, "accuracy": accuracy, "passed_gate": passed}

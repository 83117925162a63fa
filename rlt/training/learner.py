"""The LightningModule of the RLT and its controls: the loss and the validation on a task."""

import torch.nn.functional as F
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

from rlt.models.recurrent import Recurrent
from rlt.runs.files import Row
from rlt.training.annealing import AnnealedLearner
from rlt.training.curriculum import CurriculumData
from rlt.training.loop import Batch


class TaskLearner(AnnealedLearner):
    def __init__(self, model: Recurrent, data: CurriculumData) -> None:
        super().__init__(model, data.recipe)
        self.data = data
        classes = len(data.task.answers)
        self.accuracy = MulticlassAccuracy(classes, average="micro", validate_args=False, sync_on_compute=False)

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
        self.finished = self.is_done(passed)
        self.data.advance(accuracy)
        return {"length": length, "accuracy": accuracy, "passed_gate": passed}

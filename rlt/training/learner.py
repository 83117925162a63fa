"""The LightningModule of the RLT and its controls: the loss and the validation on a task."""

from bisect import bisect_left

import torch.nn.functional as F
from torch import Tensor

from rlt.runs.files import Row
from rlt.training.annealing import AnnealedLearner
from rlt.training.curriculum import CurriculumData
from rlt.training.steps import Batch


class TaskLearner(AnnealedLearner):
    """A batch is tokens, and the answer after each token of the program."""

    def loss(self, batch: Batch) -> Tensor:
        tokens, answers = batch
        scored = answers.shape[1] if self.recipe.supervise == "prefixes" else 1
        return F.cross_entropy(self(tokens)[:, -scored:].flatten(0, 1), answers[:, -scored:].flatten())

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        tokens, answers = batch
        width = self.task.preamble + answers.shape[1]
        length = bisect_left(range(width + 1), width, key=self.task.size)  # a user's loader may have any
        size = self.task.answer_size(length)
        logits, final = self(tokens)[:, -size:], answers[:, -size:]
        return {
            "accuracy": (logits.argmax(-1) == final).all(-1),
            "validation_loss": F.cross_entropy(logits.flatten(0, 1), final.flatten(), reduction="none"),
        }

    @property
    def curriculum(self) -> CurriculumData | None:
        """None for a user's own loaders."""
        return self.data if isinstance(self.data, CurriculumData) else None

    def review(self, means: dict[str, float]) -> Row:
        passed = means["accuracy"] >= self.recipe.gate
        if self.curriculum is None:
            return means | {"passed_gate": passed}
        length = self.curriculum.validated_length
        eligible = length == self.curriculum.curriculum.longest or not self.recipe.gate_needs_full_length
        return {"length": length} | means | {"passed_gate": eligible and passed}

    def advance(self, row: Row) -> None:
        if self.curriculum is not None:
            self.curriculum.advance(row["accuracy"])

"""Batches of examples of mixed lengths.

Rows are padded at their end, and each is scored at its own last token. A `Recurrent` has not yet read the padding
there, so no mask is needed and the padding changes nothing.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from toolz import partition_all
from torch import Tensor

from rlt.data.example_files import Example
from rlt.options import TrainingRecipe
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.seeding import generator
from rlt.tasks import Examples
from rlt.training.files.learner import UNSCORED, FileLearner
from rlt.training.steps import WHOLE, Batch, Part, StepData

POOL = 8  # batches that are drawn together and sorted by length, which saves most of the padding
SHORTEST = 0.2  # the share of the examples that `short_first` starts with


class ExampleData(StepData):
    """Rows are drawn with replacement. The validation's are those that the model can read."""

    def __init__(
        self,
        task: Examples,
        training: Sequence[Example],
        validation: Sequence[Example],
        recipe: TrainingRecipe,
        seed: int,
    ) -> None:
        super().__init__(recipe.batch_size)
        self.task, self.recipe, self.seed = task, recipe, seed
        # By length and then by content, whatever the file's order.
        self.training = sorted(training, key=lambda one: (_length(one), digest(one.tokens)))
        self.classes = {answer: index for index, answer in enumerate(task.answers)}
        answerable = [one for one in validation if one.answer in self.classes and task.unknown(one.tokens) is None]
        if not answerable:
            raise ValueError(
                f"no validation example can be answered: each has {task.tokenizer} or an answer that the training "
                "lacks. Answers are classes, so each needs several examples; for rare words, try tokenizer=characters"
            )
        self.answerable, self.unanswerable = sorted(answerable, key=_length), len(validation) - len(answerable)

    def batch(self, step: int, part: Part = WHOLE) -> Batch:
        pool, turn = divmod(step, POOL)
        rng = generator(self.seed, "train", pool)
        progress = min(1, (pool + 1) * POOL / max(1, self.recipe.short_first))
        admitted = math.ceil(len(self.training) * max(SHORTEST, progress))
        rows = np.sort(rng.integers(admitted, size=POOL * part.passes * self.batch_size)).reshape(POOL, -1)
        return self._padded([self.training[row] for row in part.of(rng.permutation(rows)[turn])])

    def validation(self) -> list[Batch]:
        return [self._padded(examples) for examples in partition_all(self.recipe.batch_size, self.answerable)]

    def _padded(self, examples: Sequence[Example]) -> Batch:
        width = 1 + max(map(_length, examples))
        programs = np.zeros((len(examples), width - 1), dtype=np.int64)
        targets = np.full((len(examples), width), UNSCORED)
        for row, example in enumerate(examples):
            programs[row, : _length(example)] = self.task.program(example.tokens)
            targets[row, _length(example)] = self.classes[example.answer]  # the start token comes first
        return torch.from_numpy(self.task.tokens(programs)), torch.from_numpy(targets)


class ExampleLearner(FileLearner):
    """Each row has one target, its answer."""

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        logits, answers = self.scored(batch)
        return {
            "validation_loss": F.cross_entropy(logits, answers, reduction="none"),
            "accuracy": logits.argmax(-1) == answers,
        }

    def review(self, means: dict[str, float]) -> Row:
        """An example that cannot be answered counts as wrong."""
        accuracy, data = means["accuracy"], self.data
        if isinstance(data, ExampleData) and data.unanswerable:
            answerable = len(data.answerable)
            accuracy = round(accuracy * answerable) / (answerable + data.unanswerable)
        return means | {"accuracy": accuracy, "passed_gate": accuracy >= self.recipe.gate}


def _length(example: Example) -> int:
    return len(example.tokens)

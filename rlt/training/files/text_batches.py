"""Batches of windows of a corpus. A window is read from the start token on, and each of its tokens is a target."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from toolz import groupby, partition_all

from rlt.data.text_files import Corpus, windows
from rlt.options import TrainingRecipe
from rlt.seeding import generator
from rlt.tasks import Text
from rlt.training.steps import WHOLE, Batch, Part, StepData


class TextData(StepData):
    """A training window starts anywhere, and lies wholly in the training's split. `hashes` are the files', by split."""

    def __init__(
        self, task: Text, corpus: Corpus, recipe: TrainingRecipe, seed: int, hashes: Mapping[str, list[str]]
    ) -> None:
        super().__init__(recipe.batch_size)
        self.task, self.corpus, self.recipe, self.seed = task, corpus, recipe, seed
        test = corpus.splits["test"]
        self.origin = {"files": dict(hashes), "test": [test.start, test.stop]}  # for `rlt.swap_text`
        if (size := len(corpus.splits["training"])) < task.context:
            raise ValueError(f"the training's text has {size:,} tokens, fewer than context={task.context}")

    def batch(self, step: int, part: Part = WHOLE) -> Batch:
        span, length = self.corpus.splits["training"], self.task.context
        rng = generator(self.seed, "train", step)
        starts = rng.integers(len(span) - length + 1, size=part.passes * self.batch_size)
        return self._with_targets([span[start : start + length] for start in part.of(starts)])

    def validation(self) -> list[Batch]:
        return [batch for _, batch in self.scored("validation", self.recipe.validation_programs)]

    def scored(self, split: str, most: int) -> Iterator[tuple[Sequence[range], Batch]]:
        """At most so many windows of a split, in batches of one length."""
        for alike in groupby(len, windows(self.corpus.splits[split], self.task.context, most)).values():
            for spans in partition_all(self.recipe.batch_size, alike):
                yield spans, self._with_targets(spans)

    def _with_targets(self, spans: Sequence[range]) -> Batch:
        targets = np.stack([self.corpus.read(span) for span in spans])
        return torch.from_numpy(self.task.tokens(targets[:, :-1])), torch.from_numpy(targets)

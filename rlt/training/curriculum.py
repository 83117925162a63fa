"""The curriculum datamodule: it picks a length for each step, and the task samples the programs."""

from typing import Any

import torch

from rlt.models.recurrent import rows_at_once
from rlt.options import Curriculum, TrainingRecipe
from rlt.seeding import generator
from rlt.tasks import Programs, Task
from rlt.training.steps import WHOLE, Batch, Part, StepData


class CurriculumData(StepData):
    """A batch is tokens, and the exact answer after each token of the program."""

    def __init__(self, task: Task, curriculum: Curriculum, recipe: TrainingRecipe, seed: int) -> None:
        super().__init__(recipe.batch_size)
        self.task, self.curriculum, self.recipe, self.seed = task, curriculum, recipe, seed
        self.first = self.maximum = task.fit_length(curriculum.start or curriculum.longest)

    def setup(self, stage: str) -> None:
        trainer = self.learner.trainer
        if stage == "fit" and trainer.global_step == 0:
            self.maximum = self.first
        if stage == "fit" and trainer.limit_val_batches == 0 and self.first < self.curriculum.longest:
            raise ValueError("without validation the programs would never get longer; use curriculum=direct")

    @property
    def validated_length(self) -> int:
        """In a training, the longest so far. `trainer.validate` judges a model at the full length."""
        return self.curriculum.longest if self.trainer and self.trainer.state.fn == "validate" else self.maximum

    def batch(self, step: int, part: Part = WHOLE) -> Batch:
        rng = generator(self.seed, "train", step)
        lengths = range(self.task.fit_length(self.curriculum.shortest), self.maximum + 1, self.task.stride)
        programs = self.task.sample_to_train(rng, part.passes * self.batch_size, int(rng.choice(lengths)))
        return self._with_answers(part.of(programs))

    def validation(self) -> list[Batch]:
        programs = self.task.draw(self.recipe.validation_programs, self.validated_length, self.seed, "validation")
        rows = rows_at_once(programs.shape[1])
        return [self._with_answers(programs[start : start + rows]) for start in range(0, len(programs), rows)]

    def advance(self, accuracy: float) -> None:
        """Lengthen the programs if validation at the current maximum has passed."""
        if accuracy >= self.curriculum.promote_at:
            grown = max(self.maximum + self.task.stride, int(self.maximum * self.curriculum.growth))
            self.maximum = self.task.fit_length(min(grown, self.curriculum.longest))

    def state_dict(self) -> dict[str, Any]:
        return {"maximum": self.maximum}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.maximum = state_dict["maximum"]

    def _with_answers(self, programs: Programs) -> Batch:
        answers = self.task.solve(programs)[:, self.task.preamble :]
        return torch.from_numpy(self.task.tokens(programs)), torch.from_numpy(answers)

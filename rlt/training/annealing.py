"""The schedule of every `rlt.train`: a warm-up, a constant rate, and a fall to zero once the gate is met."""

from rlt.models.recurrent import Recurrent
from rlt.options import TrainingRecipe
from rlt.training.loop import Learner


class AnnealedLearner(Learner):
    """Trains until validation meets the gate, then for `anneal` more steps as the rate falls to zero."""

    recipe: TrainingRecipe

    def __init__(self, model: Recurrent, recipe: TrainingRecipe) -> None:
        super().__init__(model, recipe, recipe.max_steps)

    @property
    def last_step(self) -> int:
        passed = next((row["step"] for row in self.history if row.get("passed_gate")), self.max_steps)
        return min(passed + self.recipe.anneal, self.max_steps)

    def learning_rate(self, step: int) -> float:
        rise, fall = (
            (step + 1) / (self.recipe.warmup + 1),
            (self.last_step - step) / max(1, self.recipe.anneal),
        )
        return self.recipe.learning_rate * max(0, min(1, rise, fall))

    def is_done(self, passed: bool) -> bool:
        """At a validation, which has or has not met the gate."""
        return self.steps_done >= self.last_step or (passed and not self.recipe.anneal)

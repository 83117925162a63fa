"""The base of every LightningDataModule: batches that are addressed by their optimizer step."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import lightning as L
from torch import Tensor

Batch = tuple[Tensor, ...]
Sliceable = TypeVar("Sliceable", bound=Any)


class Part(NamedTuple):
    """The rows of a step that one process takes in one forward pass. By default, all of them."""

    passes: int = 1  # whose gradients are accumulated. The step has so many times `batch_size` rows.
    processes: int = 1
    number: int = 0  # among the `passes * processes` parts

    def of(self, rows: Sliceable) -> Sliceable:
        return rows[self.number :: self.passes * self.processes]


WHOLE = Part()


class StepData(L.LightningDataModule):
    """An epoch is the steps from one validation to the next. The `state_dict` must be plain data.

    The training loader only counts. A batch is made just before its step, from the learner's own count of steps. So a
    resumed training goes on with the right batch, and no prefetching lets a curriculum lag behind its validation.
    """

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size

    def batch(self, step: int, part: Part = WHOLE) -> Batch:
        """Draw `part.passes * batch_size` rows for a step, counted from 0, and build only `part.of(rows)`."""
        raise NotImplementedError

    def validation(self) -> Sequence[Batch]:
        """The batches of the validation that is about to start. Every process sees them all."""
        raise NotImplementedError

    @property
    def learner(self) -> Any:
        assert self.trainer
        return self.trainer.lightning_module

    def train_dataloader(self) -> range:
        trainer = self.learner.trainer
        if self.batch_size % trainer.world_size:
            raise ValueError(f"a batch of {self.batch_size} does not divide among {trainer.world_size} processes")
        if trainer.overfit_batches:
            raise ValueError("overfit_batches cannot repeat a batch of ours, since each step draws its own")
        return range(self.learner.recipe.validate_every * trainer.accumulate_grad_batches)

    def val_dataloader(self) -> "_Validation":
        return _Validation(self)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not isinstance(batch, int):  # a validation's, or one from a loader of the user's
            return batch
        return self.batch(self.learner.steps_done, self.learner.part)


class _Validation:
    """Asks for its batches anew at each validation."""

    def __init__(self, data: StepData) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Batch]:
        yield from self.data.validation()

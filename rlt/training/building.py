"""The LightningModule and the LightningDataModule that `rlt.train` would fit, for a Trainer of the user's own."""

import shutil
import sys
import tempfile
import weakref
from pathlib import Path

from rlt.cli import compose
from rlt.data.text_files import survey
from rlt.options import TrainSettings
from rlt.training.annealing import AnnealedLearner
from rlt.training.curriculum import CurriculumData
from rlt.training.files import examples, text
from rlt.training.files.example_batches import ExampleData, ExampleLearner
from rlt.training.files.learner import FileLearner
from rlt.training.files.text_batches import TextData
from rlt.training.learner import TaskLearner
from rlt.training.stages import require_causal
from rlt.training.steps import StepData


def lightning(*overrides: str) -> tuple[AnnealedLearner, StepData]:
    """Takes the overrides of the command: `learner, data = rlt.lightning("task=parity", "model=gru")`."""
    settings = compose("train", TrainSettings, *overrides)
    settings.require_no_trainer()
    build = {"examples": _on_examples, "text": _on_text}.get(settings.task.name, _on_a_task)
    learner, data = build(settings)
    require_causal(learner.model, learner.task)
    return learner, data


def _on_a_task(settings: TrainSettings) -> tuple[AnnealedLearner, StepData]:
    learner = TaskLearner(settings)
    learner.task.require_length(settings.curriculum.longest)
    return learner, CurriculumData(learner.task, settings.curriculum, settings.training, settings.seed)


def _on_examples(settings: TrainSettings) -> tuple[AnnealedLearner, StepData]:
    found = examples.read(settings)
    for note in examples.notes(found):
        print(note, file=sys.stderr)
    training, validation = found.splits["training"], found.splits["validation"]
    data = ExampleData(found.task, training, validation, settings.training, settings.seed)
    return ExampleLearner(settings, found.task), data


def _on_text(settings: TrainSettings) -> tuple[AnnealedLearner, StepData]:
    if settings.calibrate:
        raise ValueError("our command calibrates after its fit, which your Trainer would not; add calibrate=false")
    found = survey(settings.files)
    task, folder = text.task_of(settings, found), tempfile.mkdtemp(prefix="rlt-tokens-")
    weakref.finalize(task, shutil.rmtree, folder)  # the tokens last as long as whatever uses them
    corpus = text.corpus_of(settings, task, Path(folder))
    return FileLearner(settings, task), TextData(task, corpus, settings.training, settings.seed, found.hashes)

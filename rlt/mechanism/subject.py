"""What every experiment starts with: the model that it studies, and a run named after it."""

from collections.abc import Callable, Iterable

from rlt.checkpoint import Checkpoint, load
from rlt.options import ExperimentSettings
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Results
from rlt.runs.run import Analysis, Run, execute
from rlt.tasks import import_plugin


def open_subject(settings: ExperimentSettings, own: Checkpoint | None) -> Checkpoint:
    """The user's own model if there is one, and otherwise the one that the settings name."""
    import_plugin(settings.plugin)
    return own or load(settings.checkpoint, settings.device)


def lengths_for(subject: Checkpoint, given: Iterable[int] | None, usual: Iterable[int]) -> list[int]:
    """The user's lengths, each of which the task must have, or the nearest to the usual ones."""
    lengths = list(given or map(subject.task.fit_length, usual))
    for length in lengths:
        subject.task.require_length(length)
    return lengths


def experiment(
    name: str, settings: ExperimentSettings, subject: Checkpoint, measure: Callable[[Run], list[Row]], analyse: Analysis
) -> Results:
    task = subject.task
    about = {"kind": "subject", "checkpoint": subject.name, "task": task.name, "chance": 1 / len(task.answers)}
    shape = [type(subject.model).__qualname__, subject.about.get("architecture"), task.name, task.options]
    return execute(
        f"rlt.{name}",
        settings,
        lambda run: [*measure(run), about],
        analyse,
        label=f"{name}-{subject.name}",
        hashes=subject.hashes | {"architecture_and_task": digest(shape)},
    )

"""`rlt.evaluate`: final-answer accuracy by length, on the test stream."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

from rlt.causal.rates import in_words, rate_table
from rlt.checkpoint import Checkpoint
from rlt.mechanism.programs.subject import (
    experiment,
    lengths_for,
    open_subject,
    require_channels,
    require_room_for_trials,
    require_room_to_run,
    require_size,
)
from rlt.options import EvaluateSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run
from rlt.runs.trials import Trial


@dataclass(frozen=True)
class Answered(Trial):
    kind = "program"
    length: int
    trial: int
    answer: str
    expected: str
    correct: bool


@dataclass(frozen=True)
class Drawn(Trial):
    kind = "data"
    hash: str


@dataclass(frozen=True)
class Kept(Trial):
    kind = "kept"
    kept: str


def evaluate(settings: EvaluateSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    require_channels(subject, settings.keep, subject.looped().channels)
    lengths = lengths_for(subject, settings.lengths, (8, 16, 32, 64, 128))
    require_room_to_measure(subject, lengths, settings.programs)
    kept = Kept(", ".join(f"{count} of {name}" for name, count in settings.keep.items()) or "everything")

    def tests(run: Run) -> list[Trial | Row]:
        return [*measure(subject, lengths, settings.programs, settings.seed, run), kept]

    with subject.model.keeping(settings.keep) if settings.keep else nullcontext():
        return experiment("evaluate", settings, subject, tests, analyse)


def require_room_to_measure(subject: Checkpoint, lengths: Sequence[int], count: int) -> None:
    require_size(count, lengths[-1])
    require_room_for_trials(count * len(lengths), count * lengths[-1])
    model = subject.looped()
    require_room_to_run(model, min(count, model.batch_size(lengths[-1])), lengths[-1])


def measure(subject: Checkpoint, lengths: Sequence[int], count: int, seed: int, run: Run) -> list[Row]:
    task, trials = subject.task, []

    def at(length: int) -> list[Trial]:
        programs = task.draw(count, length, seed, "test")
        results = zip(subject.answer(programs).tolist(), task.solve(programs)[:, -1].tolist(), strict=True)
        answered = [
            Answered(length, trial, task.answers[answer], task.answers[expected], answer == expected)
            for trial, (answer, expected) in enumerate(results)
        ]
        return [*answered, Drawn(digest(programs))]

    for length in lengths:
        trials += run.stage(f"test-{length}", partial(at, length))
    run.hashes["data"] = digest(select(trials, kind="data"))
    return select(trials, kind="program")


def table(trials: list[Row]) -> list[Row]:
    return rate_table(select(trials, kind="program"), ["length"])


def section(trials: list[Row]) -> Section:
    rows = table(trials)
    text = "Final answers to programs from the test stream, with exact 95% intervals."
    figure = figures.lines(rows, "length", ylabel="test accuracy", log="x")
    return Section("Accuracy by length", text, {"accuracy": figure}, {"accuracy": rows})


def summary(tests: Section) -> Row:
    return {f"accuracy_at_{row['length']}": row["rate"] for row in tests.tables["accuracy"]}


def at_longest(tests: Section) -> str:
    row = tests.tables["accuracy"][-1]
    return f"Test accuracy at length {row['length']} is {in_words(row)}."


def analyse(trials: list[Row]) -> Report:
    (about,), tests = select(trials, kind="subject"), section(trials)
    title = f"Accuracy of {about['checkpoint']} on {about['task']}"
    (kept,) = without_kind(trials, "kept")
    finding = at_longest(tests) + ("" if kept["kept"] == "everything" else f" Entries kept: {kept['kept']}.")
    return Report(title, finding, summary(tests) | kept, [tests], tests.tables["accuracy"])

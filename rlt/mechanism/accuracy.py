"""`rlt.evaluate`: final-answer accuracy by length, on the test stream."""

from collections.abc import Sequence
from functools import partial

from rlt.causal.rates import in_words, rate_table
from rlt.checkpoint import Checkpoint
from rlt.mechanism.subject import experiment, lengths_for, open_subject
from rlt.options import EvaluateSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select
from rlt.runs.run import Run


def evaluate(settings: EvaluateSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    lengths = lengths_for(subject, settings.lengths, (8, 16, 32, 64, 128))
    return experiment("evaluate", settings, subject, partial(measure, subject, lengths, settings.programs, settings.seed), analyse)


def measure(subject: Checkpoint, lengths: Sequence[int], count: int, seed: int, run: Run) -> list[Row]:
    task, trials = subject.task, []

    def at(length: int) -> list[Row]:
        programs = task.draw(count, length, seed, "test")
        results = zip(subject.answer(programs).tolist(), task.solve(programs)[:, -1].tolist(), strict=True)
        rows: list[Row] = [
            {"kind": "program", "length": length, "trial": trial, "answer": task.answers[answer]}
            | {"expected": task.answers[expected], "correct": answer == expected}
            for trial, (answer, expected) in enumerate(results)
        ]
        return [*rows, {"kind": "data", "hash": digest(programs)}]

    for length in lengths:
        trials += run.stage(f"test-{length}", partial(at, length))
    run.hashes["data"] = digest(select(trials, kind="data"))
    return select(trials, kind="program")


def section(trials: list[Row]) -> Section:
    table = rate_table(select(trials, kind="program"), ["length"])
    text = "Final answers to programs from the test stream, with exact 95% intervals."
    figure = figures.lines(table, "length", ylabel="test accuracy", log="x")
    return Section("Accuracy by length", text, {"accuracy": figure}, {"accuracy": table})


def summary(tests: Section) -> Row:
    return {f"accuracy_at_{row['length']}": row["rate"] for row in tests.tables["accuracy"]}


def at_longest(tests: Section) -> str:
    row = tests.tables["accuracy"][-1]
    return f"Test accuracy at length {row['length']} is {in_words(row)}."


def analyse(trials: list[Row]) -> Report:
    (about,), tests = select(trials, kind="subject"), section(trials)
    title = f"Accuracy of {about['checkpoint']} on {about['task']}"
    return Report(title, at_longest(tests), summary(tests), [tests], tests.tables["accuracy"])

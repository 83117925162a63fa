"""`rlt.evaluate`: final-answer accuracy by length, on the test stream."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlt.causal.rates import in_words, rate_table
from rlt.checkpoint import Checkpoint, build
from rlt.mechanism.subject import experiment, lengths_for, open_subject, require_channels, require_size
from rlt.options import Architecture, EvaluateSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run


def evaluate(settings: EvaluateSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    if settings.keep:
        subject = _forgetful(subject, settings.keep)
    lengths = lengths_for(subject, settings.lengths, (8, 16, 32, 64, 128))
    require_size(settings.programs, lengths[-1])
    kept = ", ".join(f"{count} of {name}" for name, count in settings.keep.items()) or "everything"

    def tests(run: Run) -> list[Row]:
        return [
            *measure(subject, lengths, settings.programs, settings.seed, run),
            {"kind": "kept", "kept": kept},
        ]

    return experiment("evaluate", settings, subject, tests, analyse)


def _forgetful(subject: Checkpoint, keep: Mapping[Any, int]) -> Checkpoint:
    """The same weights, with all but the newest entries of some channels removed at every token."""
    require_channels(subject, keep)
    config, task = subject.model.config, subject.task
    assert isinstance(config, Architecture)
    fields = {"encoder_kv": "encoder_window", "encoder_memory": "memory_window"}
    windows = {fields[name]: min(count + 1, getattr(config, fields[name]) or count + 1) for name, count in keep.items()}
    model = build(config.model_copy(update=windows), task)
    model.load_state_dict(subject.model.state_dict())
    return replace(subject, model=model.to(subject.device))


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
    (kept,) = without_kind(trials, "kept")
    finding = at_longest(tests) + ("" if kept["kept"] == "everything" else f" Entries kept: {kept['kept']}.")
    return Report(title, finding, summary(tests) | kept, [tests], tests.tables["accuracy"])

"""`rlt.evaluate`: final-answer accuracy by length, on the test stream."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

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
from rlt.models.controls import Transformer
from rlt.models.layers import DecoderLayer, Encoder
from rlt.models.recurrent import rows_at_once
from rlt.models.rlt import RLT
from rlt.models.scan import WHOLE
from rlt.options import EvaluateSettings
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run


def evaluate(settings: EvaluateSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    require_channels(subject, settings.keep)
    lengths = lengths_for(subject, settings.lengths, (8, 16, 32, 64, 128))
    require_room_to_measure(subject, lengths, settings.programs)
    kept = ", ".join(f"{count} of {name}" for name, count in settings.keep.items()) or "everything"

    def tests(run: Run) -> list[Row]:
        return [
            *measure(subject, lengths, settings.programs, settings.seed, run),
            {"kind": "kept", "kept": kept},
        ]

    with _forgetting(subject.model, settings.keep):
        return experiment("evaluate", settings, subject, tests, analyse)


@contextmanager
def _forgetting(model: nn.Module, keep: Mapping[Any, int]) -> Iterator[None]:
    """The model itself, hooks and edits included, with only the newest entries of some channels at every token."""
    if keep and not isinstance(model, RLT | Transformer):
        raise ValueError(f"keep narrows the windows of an RLT or a Transformer, and not of a {type(model).__name__}")

    def narrowed(window: int | None, channel: str) -> int | None:
        return min(keep[channel] + 1, window or WHOLE) if channel in keep else window

    with ExitStack() as undo:
        for module in model.modules() if keep else ():
            if isinstance(module, Encoder):
                undo.callback(setattr, module, "window", module.window)
                module.window = narrowed(module.window, "encoder_kv")
            if isinstance(module, RLT | DecoderLayer):
                undo.callback(setattr, module, "config", module.config)
                window = narrowed(module.config.memory_window, "encoder_memory")
                module.config = module.config.model_copy(update={"memory_window": window})
        yield


def require_room_to_measure(subject: Checkpoint, lengths: Sequence[int], count: int) -> None:
    require_size(count, lengths[-1])
    require_room_for_trials(count * len(lengths), count * lengths[-1])
    require_room_to_run(subject, min(count, rows_at_once(lengths[-1])), lengths[-1])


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

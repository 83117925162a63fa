"""`rlt.evaluate`: final-answer accuracy by length, on the test stream."""

from collections import Counter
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
from rlt.reporting.opening import setting_of
from rlt.reporting.parts import Opening
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, percent, select, without_kind
from rlt.runs.run import Run
from rlt.runs.trials import Trial
from rlt.sums import forced_answers, greedy_sums
from rlt.tasks import Addition, Programs
from rlt.tasks.addition import NOTHING


@dataclass(frozen=True)
class Answered(Trial):
    kind = "program"
    length: int
    trial: int
    answer: str
    expected: str
    correct: bool


@dataclass(frozen=True)
class Digits(Trial):
    """For each digit of one sum, whether the model gives it after reading the true digits before it."""

    kind = "digits"
    length: int
    trial: int
    correct: list[bool]


@dataclass(frozen=True)
class Majority(Trial):
    """What a model would score by always giving the commonest answer of these programs."""

    kind = "majority"
    length: int
    rate: float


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
    tokens = subject.task.size(lengths[-1]) - subject.task.preamble
    require_size(count, tokens)
    require_room_for_trials(count * len(lengths), count * tokens)
    model = subject.looped()
    require_room_to_run(model, min(count, model.batch_size(tokens)), tokens)


def measure(subject: Checkpoint, lengths: Sequence[int], count: int, seed: int, run: Run) -> list[Row]:
    task, trials = subject.task, []

    def at(length: int) -> list[Trial]:
        programs = task.draw(count, length, seed, "test")
        answered = (
            _sums(subject, task, programs, length)
            if isinstance(task, Addition)
            else _answers(subject, programs, length)
        )
        return [*answered, Drawn(digest(programs))]

    for length in lengths:
        trials += run.stage(f"test-{length}", partial(at, length))
    run.hashes["data"] = digest(select(trials, kind="data"))
    return [trial for trial in trials if trial["kind"] != "data"]


def _answers(subject: Checkpoint, programs: Programs, length: int) -> list[Trial]:
    task = subject.task
    given = [task.answers[answer] for answer in subject.answer(programs)]
    expected = [task.answers[answer] for answer in task.solve(programs)[:, -1]]
    trials = _judged(given, expected, length)
    if not task.uniform_answers:
        trials.append(Majority(length, max(Counter(expected).values()) / len(expected)))
    return trials


def _sums(subject: Checkpoint, task: Addition, programs: Programs, length: int) -> list[Trial]:
    size = task.answer_size(length)
    exact, forced = task.solve(programs)[:, -size:], forced_answers(subject.model, task, programs)[:, -size:]
    written = greedy_sums(subject.model, task, programs[:, :-length])
    trials = _judged(written, [task.sum_text(answers) for answers in exact.tolist()], length)
    for trial, (given, expected) in enumerate(zip(forced, exact, strict=True)):
        trials.append(Digits(length, trial, (given == expected)[expected != NOTHING].tolist()))
    return trials


def _judged(given: Sequence[str], expected: Sequence[str], length: int) -> list[Trial]:
    pairs = enumerate(zip(given, expected, strict=True))
    return [Answered(length, trial, answer, exact, answer == exact) for trial, (answer, exact) in pairs]


def table(trials: list[Row]) -> list[Row]:
    rows = rate_table(select(trials, kind="program"), ["length"])
    for row in rows:
        for majority in select(trials, kind="majority", length=row["length"]):
            row["majority_rate"] = majority["rate"]
    return rows


def _digit_table(trials: list[Row]) -> list[Row]:
    """The digits of one sum are right or wrong together, so the interval takes each sum as a group."""
    digits = [
        {"length": row["length"], "group": row["trial"], "correct": correct}
        for row in select(trials, kind="digits")
        for correct in row["correct"]
    ]
    return rate_table(digits, ["length"])


def section(trials: list[Row]) -> Section:
    rows = table(trials)
    text = "The figure shows how often the final answer to a new random input is correct, with exact 95% intervals."
    figure = figures.lines(rows, "length", xlabel="length of the input", ylabel="test accuracy", log="x")
    tables = {"accuracy": rows}
    if "majority_rate" in rows[0]:
        text += " The majority rate is what always giving the commonest answer would score."
    if digits := _digit_table(trials):
        tables["digits"] = digits
        text += (
            " A sum counts as right if greedy decoding writes all of it. The table of digits judges each digit by "
            "itself, after the model has read the true digits before it (teacher forcing)."
        )
    return Section("Accuracy by length", text, {"accuracy": figure}, tables)


def summary(tests: Section) -> Row:
    whole = {f"accuracy_at_{row['length']}": row["rate"] for row in tests.tables["accuracy"]}
    return whole | {f"digit_accuracy_at_{row['length']}": row["rate"] for row in tests.tables.get("digits", [])}


def at_longest(tests: Section) -> str:
    row = tests.tables["accuracy"][-1]
    sentence = f"Test accuracy at length {row['length']} is {in_words(row)}."
    if "majority_rate" in row:
        sentence += f" Always giving the commonest answer would score {percent(row['majority_rate'])}."
    if digits := tests.tables.get("digits"):
        sentence += f" Digit by digit, after the true earlier digits, it is {in_words(digits[-1])}."
    return sentence


def analyse(trials: list[Row]) -> Report:
    (about,), tests = select(trials, kind="subject"), section(trials)
    title = f"How often does the model \u201c{about['checkpoint']}\u201d solve the task \u201c{about['task']}\u201d?"
    (kept,) = without_kind(trials, "kept")
    finding = at_longest(tests) + ("" if kept["kept"] == "everything" else f" Entries kept: {kept['kept']}.")
    return Report(title, finding, summary(tests) | kept, [tests], tests.tables["accuracy"], Opening(setting_of(trials)))

"""`rlt.train task=examples`: fit a model to a file of inputs and answers, and test it on others."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from toolz import countby, groupby

from rlt.causal.rates import in_words, rate_among, rate_table
from rlt.checkpoint import Checkpoint
from rlt.data.example_files import Example, Repeat, read_examples, split_examples
from rlt.engine.answers import plainest
from rlt.options import TrainSettings
from rlt.plugins import import_plugin
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, percent, select, without_kind
from rlt.runs.run import Run, execute
from rlt.runs.trials import Note, Trial
from rlt.tasks.examples import TOKEN, Examples, cut
from rlt.training import stages

MEASURED = ("validation", "test")
CURVES = {"loss": "training loss", "validation_loss": "validation loss", "accuracy": "validation accuracy"}


@dataclass(frozen=True)
class Answered(Trial):
    kind = "example"
    split: str
    place: str
    group: str | None
    length: int
    unknown: str | None  # a token that the training lacks, which leaves the model without an answer
    answer: str | None
    expected: str
    correct: bool


@dataclass(frozen=True)
class Found:
    """What the user's files hold."""

    task: Examples
    splits: Mapping[str, Sequence[Example]]
    repeats: Sequence[Repeat]
    digest: str


def read(settings: TrainSettings) -> Found:
    tokenizer = settings.tokenizer or "words"
    if tokenizer not in TOKEN:
        raise ValueError(f"task=examples takes tokenizer={' or tokenizer='.join(TOKEN)}, not {tokenizer!r}")
    given = {split: read_examples(names, partial(cut, tokenizer=tokenizer)) for split, names in settings.files.items()}
    splits, repeats = split_examples(given, settings.held_out.model_dump())
    symbols = {token for example in splits["training"] for token in example.tokens}
    answers = {example.answer for example in splits["training"]}
    contents = {split: digest([vars(example) for example in examples]) for split, examples in given.items()}
    return Found(Examples(sorted(symbols), sorted(answers), tokenizer), splits, repeats, digest(contents))


def train(settings: TrainSettings) -> Results:
    plugin, found = import_plugin(settings.plugin), read(settings)
    task, splits, training = found.task, found.splits, found.splits["training"]
    answers = Counter(sorted(example.answer for example in training))
    longest = max(len(example.tokens) for examples in splits.values() for example in examples)
    subject = Checkpoint(stages.first_model(settings, task, longest + 1), task)

    def measure(run: Run) -> list[Trial | Row]:
        stages.prepare(settings)  # only now, since reopening a finished run need not pay for it
        from rlt.training.files.example_batches import ExampleData, ExampleLearner

        data = ExampleData(task, training, splits["validation"], settings.training, settings.seed)
        learner = ExampleLearner(settings, task, subject.model)
        history = learner.fit(data, run)
        outcome = {
            "steps": history[-1]["step"],
            "chosen_step": learner.chosen["step"],
            "passed_gate": learner.chosen["passed_gate"],
            "gate": settings.training.gate,
            "training_examples": len(training),
            "commonest_answer": answers.most_common(1)[0][0],
        }
        return [
            stages.save(run, settings, subject, outcome, longest),
            *history,
            *(trial for split in MEASURED for trial in _answer(subject, task, split, splits[split])),
            *({"kind": "repeat"} | asdict(repeat) for repeat in found.repeats),
            *map(Note, notes(found)),
        ]

    label, held = f"examples-{settings.model.kind}", [type(subject.model), task, plugin]
    hashes = {"data": found.digest}
    return execute("rlt.train", settings, measure, analyse, label=label, hashes=hashes, held=held, root=stages.ROOT)


def _answer(subject: Checkpoint, task: Examples, split: str, examples: Sequence[Example]) -> Iterator[Answered]:
    readable = [example for example in examples if task.unknown(example.tokens) is None]
    answers = dict(zip(readable, subject.answer_each([task.program(one.tokens) for one in readable]), strict=True))
    for one in examples:
        unknown, answer = task.unknown(one.tokens), answers.get(one)
        yield Answered(split, one.place, one.group, len(one.tokens), unknown, answer, one.answer, answer == one.answer)


def notes(found: Found) -> Iterator[str]:
    """All that a reader of the accuracy must know of the files."""
    task, splits, repeats = found.task, found.splits, found.repeats
    for (split, home), count in countby(lambda one: (one.split, one.counted_in), repeats).items():
        first = next(one for one in repeats if (one.split, one.counted_in) == (split, home))
        yield (
            f"Rows of {split} that repeat an input of {home}: {count:,} (first: {first.place}). "
            f"Each such input counts once, in {home}."
        )
    spellings = groupby(lambda answer: plainest(answer).casefold(), task.answers).values()
    if alike := next((answers for answers in spellings if len(answers) > 1), None):
        yield f"Answers are compared as written, so {alike[0]!r} and {alike[1]!r} are two."
    trained_groups, classes = {example.group for example in splits["training"]} - {None}, set(task.answers)
    for split in MEASURED:
        examples = splits[split]
        if unread := [one for one in examples if task.unknown(one.tokens) is not None]:
            yield (
                f"Examples of {split} with {task.tokenizer} that the training lacks: {len(unread):,} "
                f"(first: {task.unknown(unread[0].tokens)!r} in {unread[0].place}). They count as wrong."
            )
        if new := [one for one in examples if one.answer not in classes]:
            yield (
                f"Examples of {split} with an answer that the training lacks: {len(new):,} "
                f"(first: {new[0].answer!r} in {new[0].place}). They count as wrong."
            )
        if related := [one for one in examples if one.group in trained_groups]:
            yield f"Examples of {split} whose group is also in training: {len(related):,} (first: {related[0].place})."


def analyse(trials: list[Row]) -> Report:
    (about,), answered = without_kind(trials, "training"), select(trials, kind="example")
    accuracy, tests = rate_table(answered, ["split"]), select(answered, split="test")
    validation, test = accuracy
    guess = rate_among(tests, lambda row: row["expected"] == about["commonest_answer"])
    verdict = "reached" if about["passed_gate"] else "did NOT reach"
    finding = (
        f"The {about['model']} model ({about['parameters']:,} parameters) trained on {about['training_examples']:,} "
        f"examples for {about['steps']:,} steps. Its best validation accuracy, {percent(validation['rate'])} at step "
        f"{about['chosen_step']:,}, {verdict} the required {percent(about['gate'])}. Test accuracy is "
        f"{in_words(test)}; always answering {about['commonest_answer']!r} scores {percent(guess['rate'])}."
    )
    repeats = without_kind(trials, "repeat")
    summary = about | {
        "validation_accuracy": validation["rate"],
        "test_accuracy": test["rate"],
        "commonest_answer_accuracy": guess["rate"],
        "unreadable_tests": sum(row["unknown"] is not None for row in tests),
        "repeats": len(repeats),
    }
    by_length = sorted(
        (row | {"up_to_length": _power_of_two(row["length"])} for row in tests), key=lambda row: row["length"]
    )
    tables = {"accuracy": accuracy, "accuracy_by_length": rate_table(by_length, ["up_to_length"])}
    sections = [
        Section("Accuracy", "The 95% intervals respect any groups. The lengths are those of the test.", {}, tables),
        stages.history_section(
            without_kind(trials, "history"), CURVES, "The saved weights are the best in validation."
        ),
    ]
    if repeats:
        sections.append(
            Section("Repeats", "These rows were left out, and their inputs count once.", {}, {"repeats": repeats})
        )
    notes = [row["text"] for row in select(trials, kind="note")]
    title = f"Did the {about['model']} model learn these examples?"
    answer = f"The model answers {percent(test['rate'])} of the test examples correctly."
    return Report(title, " ".join([f"{answer}\n{finding}", *notes]), summary, sections, accuracy)


def _power_of_two(length: int) -> int:
    """The least that is at least this length."""
    return 2 ** (length - 1).bit_length()

"""`rlt.train task=text`: fit a language model to text files, and measure its loss on text that it has not seen."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from toolz import dissoc
from torch import Tensor

from rlt import backend
from rlt.causal.rates import mean_interval
from rlt.checkpoint import Checkpoint
from rlt.data.text_files import Corpus, Survey, encode, read_tokenizer, survey
from rlt.options import TrainSettings
from rlt.plugins import import_plugin
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run, execute
from rlt.runs.trials import Trial
from rlt.tasks import Text
from rlt.training import stages

BLOCKS = 20  # neighbouring windows are alike, so the interval draws whole stretches of a split
CURVES = {"loss": "training loss", "validation_loss": "validation loss"}


@dataclass(frozen=True)
class Split(Trial):
    kind = "split"
    split: str
    start: int
    tokens: int


@dataclass(frozen=True)
class Window(Trial):
    kind = "window"
    split: str
    start: int
    tokens: int
    nats: float  # summed over its tokens


def task_of(settings: TrainSettings, found: Survey) -> Text:
    if settings.tokenizer and settings.tokenizer != "characters":
        return Text(settings.context, tokenizer=read_tokenizer(settings.tokenizer))
    return Text(settings.context, characters=found.characters)


def corpus_of(settings: TrainSettings, task: Text, folder: Path) -> Corpus:
    shares = settings.held_out.model_dump()
    return encode(settings.files, shares, task.codec, folder / "tokens", settings.validation_first)


def train(settings: TrainSettings) -> Results:
    plugin, found, recipe = import_plugin(settings.plugin), survey(settings.files), settings.training
    task = task_of(settings, found)
    subject = Checkpoint(stages.first_model(settings, task, task.context), task)

    def measure(run: Run) -> list[Trial | Row]:
        stages.prepare(settings)  # only now, since reopening a finished run need not pay for it
        from rlt.training.files.calibration import calibrate
        from rlt.training.files.learner import FileLearner
        from rlt.training.files.text_batches import TextData

        with TemporaryDirectory(prefix="rlt-tokens-") as folder:
            corpus = corpus_of(settings, task, Path(folder))
            data = TextData(task, corpus, recipe, settings.seed, found.hashes)
            learner = FileLearner(settings, task, subject.model)
            history = learner.fit(data, run)
            outcome = {
                "steps": history[-1]["step"],
                "chosen_step": learner.chosen["step"],
                "context": task.context,
                "vocabulary": len(task.symbols),
                "unknown_tokens": corpus.unknown,
            }
            if settings.calibrate:
                with backend.plain(settings.device != "cpu"):
                    outcome["temperature"] = calibrate(subject.model.eval(), data.validation())
            return [
                dissoc(stages.save(run, settings, subject, outcome | {"text": data.origin}, task.context), "text"),
                *history,
                *(Split(split, span.start, len(span)) for split, span in corpus.splits.items()),
                *_score(subject, "validation", data.scored("validation", recipe.validation_programs)),
                *_score(subject, "test", data.scored("test", settings.programs)),
            ]

    label, held = f"text-{settings.model.kind}", [type(subject.model), task, plugin]
    hashes = {"data": digest([found.hashes, task.tokenizer])}
    return execute("rlt.train", settings, measure, analyse, label=label, hashes=hashes, held=held, root=stages.ROOT)


@torch.no_grad()
def _score(
    subject: Checkpoint, split: str, batches: Iterable[tuple[Sequence[range], Sequence[Tensor]]]
) -> Iterator[Window]:
    for spans, (tokens, targets) in batches:
        logits = subject.model(tokens.to(subject.device))
        losses = F.cross_entropy(logits.flatten(0, 1), targets.to(subject.device).flatten(), reduction="none")
        for span, nats in zip(spans, losses.view_as(targets).double().sum(1).tolist(), strict=True):
            yield Window(split, span.start, len(span), nats)


def _loss(windows: list[Row]) -> Row:
    """The mean over tokens. For the interval, a window's deviation from it is weighted by its tokens."""
    nats, tokens = (np.array([row[key] for row in windows]) for key in ("nats", "tokens"))
    loss = float(nats.sum() / tokens.sum())
    blocks = [number * BLOCKS // len(windows) for number in range(len(windows))]
    low, high = mean_interval((loss + (nats - loss * tokens) / tokens.mean()).tolist(), blocks)
    return {"scored_tokens": int(tokens.sum()), "loss": loss, "low": low, "high": high}


def analyse(trials: list[Row]) -> Report:
    (about,), splits = without_kind(trials, "training"), without_kind(trials, "split")
    validation, test = losses = [
        select(splits, split=split)[0] | _loss(select(trials, kind="window", split=split))
        for split in ("validation", "test")
    ]
    finding = (
        f"The {about['model']} model ({about['parameters']:,} parameters) trained for {about['steps']:,} steps. Its "
        f"best validation loss was {validation['loss']:.4f} nats a token, at step {about['chosen_step']:,}. Test loss "
        f"is {test['loss']:.4f}, over {test['scored_tokens']:,} of the test's {test['tokens']:,} tokens."
    )
    if "temperature" in about:
        finding += f" Both losses are of logits divided by {about['temperature']:g}, which was chosen on validation."
    if about["unknown_tokens"]:
        finding += (
            f" The tokenizer wrote its unknown token {about['unknown_tokens']:,} times, and predicting that is easier "
            "than predicting the text."
        )
    text = (
        f"The loss is in nats a token, on windows of {about['context']:,} tokens that are each read from a fresh "
        f"state. The 95% interval is a bootstrap over at most {BLOCKS} stretches of the split."
    )
    sections = [
        Section("Loss", text, tables={"loss": losses, "splits": splits}),
        stages.history_section(
            without_kind(trials, "history"), CURVES, "The saved weights are the best in validation."
        ),
    ]
    summary = about | {"validation_loss": validation["loss"], "test_loss": test["loss"]}
    answer = f"On text that it has not seen, the model's loss is {test['loss']:.2f} nats a token."
    title = f"How well does the {about['model']} model predict this text?"
    return Report(title, f"{answer}\n{finding}", summary, sections, losses)

"""What every experiment starts with: the model that it studies, and a run named after it."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from rlt import backend
from rlt.causal.rates import in_words
from rlt.checkpoint import Checkpoint, load
from rlt.models.recurrent import channels
from rlt.models.rlt import RLT
from rlt.options import ExperimentSettings
from rlt.plugins import import_plugin
from rlt.runs.files import Row
from rlt.runs.memory import FLOAT_BYTES, TRIAL_BYTES, require_room
from rlt.runs.provenance import digest
from rlt.runs.results import Results, percent
from rlt.runs.run import Analysis, Run, execute
from rlt.runs.weights import evaluation_mode

MOST_TOKENS = 2**26  # in the programs of one length, which are drawn before they run
WORKING_WIDTHS = 2  # a pass holds its embeddings, encodings and outputs beside the state


def open_subject(settings: ExperimentSettings, own: Checkpoint | None) -> Checkpoint:
    """The user's own model if there is one, and otherwise the one that the settings name."""
    import_plugin(settings.plugin)
    if own and any(weight.is_inference() for weight in own.model.state_dict(keep_vars=True).values()):
        with torch.inference_mode(False):  # weights that were made in that mode can have no part in a gradient
            return replace(own, model=copy.deepcopy(own.model))
    return own or load(settings.checkpoint, settings.device, settings.check_code)


@torch.no_grad()
def first_state(subject: Checkpoint, tokens: int = 0) -> Any:
    """The state after the start token and so many more, which shows what the model carries."""
    start = subject.tokens(subject.task.draw(1, 1, 0, "shape")[:, :tokens])
    with backend.plain(), evaluation_mode(subject.model):
        return subject.model.step(subject.model.initial_state(1), start)[1]


def channel_names(subject: Checkpoint) -> list[str]:
    return list(channels(first_state(subject)))


def require_channels(subject: Checkpoint, wanted: Iterable[str], known: list[str] | None = None) -> None:
    known = known or channel_names(subject)
    if missing := [name for name in wanted if name not in known]:
        raise ValueError(f"{subject.name} has no channel {missing[0]!r}; it has {', '.join(known)}")


def gate_failure(about: Row, accuracy: Row) -> str | None:
    """The finding for a model that does not solve its task, or None for one that does."""
    if accuracy["rate"] >= about["gate"]:
        return None
    return (
        f"{about['checkpoint']} fails the capability gate of {percent(about['gate'])}: at length "
        f"{accuracy['length']} it solves {in_words(accuracy)} of its programs, so no conclusion is drawn."
    )


def lengths_for(subject: Checkpoint, given: Iterable[int] | None, usual: Iterable[int]) -> list[int]:
    """The user's lengths, each of which the task must have, or the nearest to the usual ones."""
    lengths = list(given or map(subject.task.fit_length, usual))
    for length in lengths:
        subject.task.require_length(length)
    return lengths


def lag(subject: Checkpoint, step: int) -> int:
    """How many of the tokens read by `step` are not yet in `output_state`: RLT-2 updates it at a chunk's end."""
    interval = subject.model.config.feedback_interval if isinstance(subject.model, RLT) else 1
    return (1 + subject.task.preamble + step) % (interval or 1)


def midpoint(subject: Checkpoint, length: int) -> int:
    """The default site: the nearest step to half the length at which `output_state` is up to date."""
    return min(range(1, length), key=lambda step: (lag(subject, step) > 0, abs(step - length // 2)), default=1)


def require_size(programs: int, length: int, limit: int = MOST_TOKENS) -> None:
    if programs * length > limit:
        raise ValueError(f"{programs:,} programs of length {length:,} are too many: the limit is {limit:,} tokens")


def require_room_to_run(subject: Checkpoint, rows: int, length: int, states: int = 1) -> None:
    """Refuse unless so many `states` of `rows` programs fit, with the work of making one of them."""
    first, second = ([*chain(*channels(first_state(subject, tokens)).values())] for tokens in (0, 1))
    fixed = sum(part.numel() for part in first)
    growth = sum(part.numel() for part in second) - fixed
    widest = max((part.shape[-1] for part in first), default=0)
    floats = rows * (states * fixed + length * (states * growth + WORKING_WIDTHS * widest))
    what = f"running {rows:,} programs of length {length:,} at once"
    require_room(what, floats * FLOAT_BYTES, "use shorter or fewer programs", subject.device)


def require_room_for_trials(trials: int, tokens: int = 0) -> None:
    """`tokens` counts those of the programs that are drawn before any of them runs."""
    needed = trials * TRIAL_BYTES + tokens * np.dtype(np.int64).itemsize
    require_room(f"a run of {trials:,} trials", needed, "use fewer programs, pairs or lengths")


def identity_of(subject: Checkpoint) -> dict[str, str]:
    task = subject.task
    shape = [type(subject.model).__qualname__, subject.about.get("architecture"), task.name, task.options]
    return subject.hashes | {"architecture_and_task": digest(shape)}


def held_by(subject: Checkpoint, settings: ExperimentSettings) -> list[Any]:
    """The objects whose code a run depends on."""
    return [subject.model, subject.task, import_plugin(settings.plugin)]


def experiment(
    name: str,
    settings: ExperimentSettings,
    subject: Checkpoint,
    measure: Callable[[Run], list[Row]],
    analyse: Analysis,
) -> Results:
    task = subject.task
    about = {
        "kind": "subject",
        "checkpoint": subject.name,
        "task": task.name,
        "gate": getattr(settings, "gate", None),
    }
    with evaluation_mode(subject.model):
        return execute(
            f"rlt.{name}",
            settings,
            lambda run: [*measure(run), about],
            analyse,
            label=f"{name}-{subject.name}",
            hashes=identity_of(subject),
            held=held_by(subject, settings),
        )

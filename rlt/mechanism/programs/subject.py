"""What every experiment on a task starts with: the model that it studies, and a run named after it."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rlt.causal.gate import gate_failure
from rlt.checkpoint import Checkpoint, load
from rlt.engine.rollouts import Rollout, tensors_in
from rlt.mechanism import described
from rlt.options import ExperimentSettings
from rlt.plugins import import_plugin
from rlt.reporting.opening import Described
from rlt.runs.files import Row
from rlt.runs.memory import FLOAT_BYTES, TRIAL_BYTES, require_room
from rlt.runs.provenance import digest
from rlt.runs.results import Results
from rlt.runs.run import Analysis, Run, execute
from rlt.runs.trials import Trial
from rlt.runs.weights import evaluation_mode
from rlt.tasks import Programs
from rlt.tasks.base import FileTask
from rlt.token_loop import TokenLoop

MOST_TOKENS = 2**26  # in the programs of one length, which are drawn before they run
WORKING_WIDTHS = 2  # a pass holds its embeddings, encodings and outputs beside the state
REGISTER = "The register is the value that the model is computing: the correct answer to the tokens read so far."


@dataclass(frozen=True)
class About(Trial):
    kind = "subject"
    checkpoint: str
    task: str
    gate: float | None


def open_subject(settings: ExperimentSettings, own: Checkpoint | None) -> Checkpoint:
    """The user's own model if there is one, and otherwise the one that the settings name."""
    import_plugin(settings.plugin)
    if own and any(weight.is_inference() for weight in own.model.state_dict(keep_vars=True).values()):
        with torch.inference_mode(False):  # weights that were made in that mode can have no part in a gradient
            return replace(own, model=copy.deepcopy(own.model))
    return own or load(settings.checkpoint, settings.device, settings.check_code)


def rollout_of(model: TokenLoop, programs: Programs, seeds: Sequence[int] | None = None) -> Rollout:
    return Rollout(model, torch.from_numpy(model.task.tokens(programs)).to(model.device), seeds)


def require_channels(subject: Checkpoint, wanted: Iterable[str], known: Collection[str]) -> None:
    if missing := [name for name in wanted if name not in known]:
        raise ValueError(f"{subject.name} has no channel {missing[0]!r}; it has {', '.join(known)}")


def failure_at(about: Row, accuracy: Row) -> str | None:
    """The finding for a model that falls short of the required accuracy at one length."""
    return gate_failure(about["checkpoint"], accuracy, about["gate"], f"its programs of length {accuracy['length']}")


def lengths_for(subject: Checkpoint, given: Iterable[int] | None, usual: Iterable[int]) -> list[int]:
    """The user's lengths, each of which the task must have, or the nearest to the usual ones."""
    lengths = list(given or map(subject.task.fit_length, usual))
    for length in lengths:
        subject.task.require_length(length)
    return lengths


def nearest_site(model: TokenLoop, length: int, wanted: int) -> int:
    """The nearest step to the wanted one at which `output_state` is up to date."""
    return min(range(1, length), key=lambda step: (model.lag(step) > 0, abs(step - wanted)), default=1)


def midpoint(model: TokenLoop, length: int) -> int:
    return nearest_site(model, length, length // 2)


def require_size(programs: int, length: int, limit: int = MOST_TOKENS) -> None:
    if programs * length > limit:
        raise ValueError(f"{programs:,} programs of length {length:,} are too many: the limit is {limit:,} tokens")


def require_room_to_run(model: TokenLoop, rows: int, length: int, states: int = 1) -> None:
    """Refuse unless so many `states` of `rows` programs fit, with the work of making one of them."""
    fixed, growth = sum(model.sizes.values()), sum(model.growth.values())
    widest = max((part.shape[-1] for part in tensors_in(model.sample)), default=0)
    floats = rows * (states * fixed + length * (states * growth + WORKING_WIDTHS * widest))
    what = f"running {rows:,} programs of length {length:,} at once"
    require_room(what, floats * FLOAT_BYTES, "use shorter or fewer programs", model.device)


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


def task_in_words(subject: Checkpoint) -> Trial:
    if isinstance(subject.task, FileTask):
        return Described("The task", f"The model was trained on files of {subject.task.name}.")
    return described.task(subject.task.name, type(subject.task))


def experiment(
    name: str,
    settings: ExperimentSettings,
    subject: Checkpoint,
    measure: Callable[[Run], Iterable[Trial | Row]],
    analyse: Analysis,
    read: Mapping[str, str] | None = None,
) -> Results:
    """`read` has the hash of anything that the experiment reads beside the checkpoint."""

    def trials(run: Run) -> list[Trial | Row]:
        with torch.no_grad():
            about = About(subject.name, subject.task.name, getattr(settings, "gate", None))
            return [*measure(run), about, task_in_words(subject), *described.model(subject.name, subject.looped())]

    label, hashes, held = f"{name}-{subject.name}", identity_of(subject) | dict(read or {}), held_by(subject, settings)
    with evaluation_mode(subject.model):
        return execute(f"rlt.{name}", settings, trials, analyse, label=label, hashes=hashes, held=held)

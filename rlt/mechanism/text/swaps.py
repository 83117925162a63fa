"""`rlt.swap_text`: in the middle of a passage, give a language model a channel from another passage.

The model then reads the rest of its own passage. What the channel carried shows as a rise in the loss.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from toolz import partition_all
from torch import Tensor

from rlt.causal.checks import check_same, worst_checks
from rlt.checkpoint import Checkpoint
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import CLAIMS, control
from rlt.mechanism.programs.interchange import MEAN_PROGRAMS, choose_arms
from rlt.mechanism.programs.pairs import require_site
from rlt.mechanism.programs.subject import (
    experiment,
    midpoint,
    open_subject,
    require_room_for_trials,
    require_room_to_run,
    rollout_of,
)
from rlt.mechanism.swaps import channel_writes
from rlt.mechanism.text.passages import Passages, read_passages
from rlt.mechanism.text.report import analyse
from rlt.options import Arm, SwapTextSettings, file_names
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Results
from rlt.runs.run import Run
from rlt.runs.trials import Trial
from rlt.tasks import Text
from rlt.token_loop import TokenLoop

STATES = 3  # held at once: the recipient's, the donor's and an arm's
LOGITS_AT_ONCE = 2**24
QUOTED = 48  # tokens of a passage that the report shows on each side of the swap


@dataclass(frozen=True)
class Plan(Trial):
    kind = "plan"
    length: int
    step: int
    distances: list[int]
    held_out: bool
    arms: dict[str, list[str]]  # the channels of each


@dataclass(frozen=True)
class Passage(Trial):
    kind = "passage"
    pair: int
    start: int
    before: str
    donor: str
    after: str
    loss: float  # with no swap, in nats for each token after the swap's place


@dataclass(frozen=True)
class Rise(Trial):
    kind = "rise"
    arm: str
    pair: int
    rises: list[float]  # in nats, at each of the plan's distances
    total: float  # over every token after the swap


def swap_text(settings: SwapTextSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    if not isinstance(task := subject.task, Text):
        raise ValueError(f"rlt.swap_text is for a model of task=text; {subject.name} is one of {task.name}")
    model, length = subject.looped(), settings.length or task.context
    if length > task.context:
        raise ValueError(
            f"{subject.name} was trained on {task.context} tokens at a time, so length={length} is too long"
        )
    read = length - 1  # the last token is only predicted
    step = settings.step or midpoint(model, read)
    require_site(step, read)
    usual = [*model.channels, *choose_arms(model, None, {})]  # each channel alone, and the study's joint arms
    arms = choose_arms(model, usual if settings.arms is None else settings.arms, settings.extra_arms)
    del arms["donor_replay"]
    passages = read_passages(subject, task, file_names(settings.data), length, settings.pairs)
    rows = min(model.batch_size(length), max(1, LOGITS_AT_ONCE // (length * len(task.answers))))
    require_room_for_trials(len(passages.tokens) * len(arms))
    require_room_to_run(model, min(rows, len(passages.tokens)), length, STATES)
    channels = {name: list(arm.channels) for name, arm in arms.items()}
    plan = Plan(length, step, distances_up_to(read - step), passages.held_out, channels)

    def measure(run: Run) -> list[Row]:
        trials = [plan.row()]
        calibration = rollout_of(model, passages.tokens[:MEAN_PROGRAMS, :-1])  # run only if an arm writes the mean
        for pairs in partition_all(rows, range(len(passages.tokens))):
            trials += _swapped(model, passages, list(pairs), arms, plan, calibration, settings.seed)
        return worst_checks(trials)

    hashes = {"data": digest([digest(passages.tokens), passages.starts, passages.held_out])}
    return experiment("swap_text", settings, subject, measure, analyse, hashes)


def distances_up_to(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on: evenly spaced, near enough, on a logarithmic axis."""
    spaced = {factor * 2**power for power in range(most.bit_length()) for factor in (1, 3)}
    return sorted(distance for distance in spaced if distance <= most)


def _swapped(
    model: TokenLoop,
    passages: Passages,
    pairs: Sequence[int],
    arms: Mapping[str, Arm],
    plan: Plan,
    calibration: Rollout,
    seed: int,
) -> list[Row]:
    own, other, step = passages.tokens[pairs], passages.donors[pairs], model.step_after(plan.step)
    mixed = np.concatenate([other[:, : plan.step], own[:, plan.step :]], axis=1)
    runs = {"recipient": rollout_of(model, own[:, :-1], pairs), "donor": rollout_of(model, mixed[:, :-1], pairs)}
    targets = torch.from_numpy(own[:, step:]).to(model.device)
    # From one whole pass, which a run that stops at the swap can fail to match.
    clean = {side: model.model(run.inputs)[:, step:] for side, run in runs.items()}
    clean_losses = _losses(clean["recipient"], targets)
    trials = [
        _passage(model, passages, pair, plan.step, loss).row()
        for pair, loss in zip(pairs, clean_losses.mean(1).tolist(), strict=True)
    ]
    shown = [distance - 1 for distance in plan.distances]
    for name, arm in arms.items():
        writes = control(model, name, step) if name in CLAIMS else channel_writes(arm, step, seed)
        run = run_arm(runs["recipient"], writes, donor=runs["donor"], calibration=calibration)
        logits = model.every_readout(run.state(step), run.inputs, step)
        if name in CLAIMS:
            side, claim = CLAIMS[name]
            trials.append(check_same(f"{name} {claim}", logits, clean[side], model.dtype))
        rises = _losses(logits, targets) - clean_losses
        for pair, by_distance, total in zip(pairs, rises[:, shown].tolist(), rises.sum(1).tolist(), strict=True):
            trials.append(Rise(name, pair, by_distance, total).row())
    return trials


def _losses(logits: Tensor, targets: Tensor) -> Float[Tensor, "batch time"]:
    losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
    if not losses.isfinite().all():
        raise ValueError("the model's loss is NaN or infinite on this text")
    return losses.view_as(targets).double()


def _passage(model: TokenLoop, passages: Passages, pair: int, step: int, loss: float) -> Passage:
    own, other = passages.tokens[pair].tolist(), passages.donors[pair].tolist()
    before, after = slice(max(0, step - QUOTED), step), slice(step, step + QUOTED)
    text = model.task.text
    return Passage(pair, passages.starts[pair], text(own[before]), text(other[before]), text(own[after]), loss)

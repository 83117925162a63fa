"""`rlt.intervene`: the study's swaps, their controls, and every channel at every position."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from tqdm import tqdm

from rlt import backend
from rlt.checkpoint import Checkpoint
from rlt.mechanism.programs.interchange import MEAN_PROGRAMS, ControlSwap, Swap, SweptSwap, choose_arms, interchange
from rlt.mechanism.programs.intervention_report import analyse
from rlt.mechanism.programs.pair_texts import texts_of
from rlt.mechanism.programs.pairs import Pairs, draw_pairs, held_out_pairs, require_site
from rlt.mechanism.programs.subject import (
    experiment,
    lengths_for,
    midpoint,
    open_subject,
    require_room_for_trials,
    require_room_to_run,
    require_size,
    rollout_of,
)
from rlt.mechanism.swaps import channel_writes
from rlt.options import Arm, InterveneSettings
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Results
from rlt.runs.run import Run
from rlt.runs.trials import Trial
from rlt.runs.weights import evaluation_mode
from rlt.token_loop import TokenLoop

SWEEP_STEPS = 64  # longer programs are swept at this many evenly spaced steps
STATES = 4  # held at once: the recipient's, two donors', and an arm's
CONTROL_SOURCES = ("same_register", "mean", "noise")


@dataclass(frozen=True)
class Lag(Trial):
    kind = "lag"
    tokens: int


@dataclass(frozen=True)
class ArmUsed(Trial):
    kind = "arm"
    arm: str
    channels: list[str]
    source: str
    layers: list[int] | None
    heads: list[int] | None
    positions: list[int] | None
    parts: list[str] | None


def intervene(settings: InterveneSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    subject.task.require_one_answer()
    model, lengths, seed = subject.looped(), lengths_for(subject, settings.lengths, (8, 16, 32)), settings.seed
    arms, main = choose_arms(model, settings.arms, settings.extra_arms), lengths[(len(lengths) - 1) // 2]
    steps = range(subject.task.first_site, main, math.ceil(main / SWEEP_STEPS)) if settings.sweep else range(0)
    _require_room(model, settings, lengths, main, len(steps), len(arms) + len(model.channels))

    def pairs(length: int, step: int | None = None, count: int = settings.pairs) -> Pairs:
        step = step or settings.step or midpoint(model, length)
        require_site(step, length)
        draw = held_out_pairs if settings.held_out else draw_pairs
        return draw(subject.task, count, length, step, seed).distinct()

    drawn = {length: pairs(length) for length in lengths}
    # These reach below a whole channel, so their sites may not exist, and no channel's controls speak for them.
    fine = {name: arm for name, arm in arms.items() if arm.narrowing or not set(arm.channels) <= model.channels.keys()}
    with torch.no_grad(), evaluation_mode(subject.model), backend.plain(settings.backend == "plain"):
        for one in drawn.values():
            for name, reason in _without_site(model, one, fine).items():
                raise ValueError(f"the arm {name} has no site at step {one.step} of length {one.length}: {reason}")
    plan: list[tuple[type[Swap], Pairs, Mapping[str, Arm]]] = [(Swap, one, arms) for one in drawn.values()]
    if settings.controls:
        plan.append((ControlSwap, drawn[main], _controls(model, fine)))
    singly = choose_arms(model, [*model.channels, *arms], settings.extra_arms)
    del singly["donor_replay"]
    plan += [(SweptSwap, pairs(main, step, settings.sweep_pairs), singly) for step in steps]

    def stage(record: type[Swap], one: Pairs, wanted: Mapping[str, Arm]) -> list[Trial | Row]:
        early = _without_site(model, one, fine)  # a sweep starts with short caches
        return interchange(model, one, {name: wanted[name] for name in wanted if name not in early}, seed, record)

    def measure(run: Run) -> list[Trial | Row]:
        run.hashes["data"] = digest([[digest(one.recipient), digest(one.donor)] for _, one, _ in plan])
        trials: list[Trial | Row] = []
        for record, one, wanted in tqdm(plan, "swapping", disable=None, leave=False):
            trials += run.stage(f"{record.kind}-{one.length}-{one.step}", partial(stage, record, one, wanted))
        trials += [texts_of(one, record is SweptSwap) for record, one, _ in plan if record is not ControlSwap]
        trials.append(Lag(model.lag(drawn[main].step)))
        return trials + [ArmUsed(name, **arm.model_dump(mode="json")) for name, arm in arms.items()]

    return experiment("intervene", settings, subject, measure, analyse)


def _controls(model: TokenLoop, fine: Mapping[str, Arm]) -> dict[str, Arm]:
    controlled = [(name, Arm(channels=(name,))) for name in model.channels]
    controlled += [(name, arm) for name, arm in fine.items() if arm.source == "donor"]
    return {
        f"{name}: {source}": arm.model_copy(update={"source": source})
        for name, arm in controlled
        for source in CONTROL_SOURCES
    }


def _without_site(model: TokenLoop, pairs: Pairs, arms: Mapping[str, Arm]) -> dict[str, str]:
    """For each arm that names what the model does not hold at the pairs' step, the engine's reason."""
    run, reasons = rollout_of(model, pairs.recipient[:1]), {}
    for name, arm in arms.items():
        try:
            for write in channel_writes(arm, model.step_after(pairs.step)):
                run.tensors(write.site)
        except ValueError as error:
            reasons[name] = str(error)
    return reasons


def _require_room(
    model: TokenLoop, settings: InterveneSettings, lengths: Sequence[int], main: int, sweep_steps: int, arms: int
) -> None:
    require_size(settings.pairs, lengths[-1])
    if swept := sweep_steps * settings.sweep_pairs:
        require_size(settings.sweep_pairs, main)
    pairs = settings.pairs * (len(lengths) + settings.controls) + swept
    require_room_for_trials(pairs * arms, 2 * (settings.pairs * sum(lengths) + swept * main))
    require_room_to_run(model, min(settings.pairs, model.batch_size(lengths[-1])), lengths[-1], STATES)
    if settings.controls:
        require_room_to_run(model, MEAN_PROGRAMS, main // 2)

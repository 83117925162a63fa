"""The study's arms on pairs of programs: write to the recipient's run after some tokens, and read the rest."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from rlt.causal.checks import check_same, worst_checks
from rlt.engine.decoding import best_tokens
from rlt.engine.rollouts import run_arm
from rlt.engine.writing import layout_of
from rlt.mechanism.bench import CLAIMS, OUTCOMES, control
from rlt.mechanism.programs.pairs import Pairs, same_register_donors
from rlt.mechanism.programs.subject import rollout_of
from rlt.mechanism.swaps import channel_writes
from rlt.options import Arm
from rlt.runs.files import Row
from rlt.runs.trials import Trial
from rlt.token_loop import TokenLoop

MEAN_PROGRAMS = 256

STUDY_ARMS = {
    "output_state": ("output_state",),
    "decoder_kv": ("decoder_kv",),
    "output_state_and_kv": ("output_state", "decoder_kv"),
    "encoder_memory": ("encoder_memory",),
    # With the donor's encoder cache, the later tokens are encoded as if they followed the donor's prefix.
    "all_encoder": ("encoder_memory", "encoder_kv"),
}
# The arms that every run has, and the clean run that each must reproduce.
CHECKED = {"identity": "recipient", "all_channels": "donor", "donor_replay": "donor"}
PASSES = {"recipient": "the recipient's logits", "donor": "the mixed program's logits"}


@dataclass(frozen=True)
class Swap(Trial):
    kind = "swap"
    length: int
    step: int
    arm: str
    pair: int
    answer: str
    outcome: str
    whose: str | None  # the outcome with each hybrid apart, in a task that has hybrids
    recipient_correct: bool
    jointly_correct: bool


class ControlSwap(Swap):
    kind = "control"


class SweptSwap(Swap):
    kind = "position"


def choose_arms(model: TokenLoop, names: Iterable[str] | None, extra: Mapping[str, Arm]) -> dict[str, Arm]:
    """The named arms, or the study's that this model has, between the checked ones. A site's name is an arm's too."""
    if names is None:
        names = [name for name, parts in STUDY_ARMS.items() if set(parts) <= model.channels.keys()]
        covered = {channel for name in names for channel in STUDY_ARMS[name]}
        names += [channel for channel in model.channels if channel not in covered]
    if taken := [name for name in extra if name in (*CHECKED, *STUDY_ARMS, *model.channels)]:
        raise ValueError(f"there is already an arm named {taken[0]!r}")
    arms = {name: Arm(channels=STUDY_ARMS.get(name, (name,))) for name in names if name not in (*CHECKED, *extra)}
    for arm in (*arms.values(), *extra.values()):
        for name in arm.channels:
            layout_of(model, name)
    everything = Arm(channels=tuple(model.channels))
    return {"identity": Arm(channels=()), **arms, **extra, "all_channels": everything, "donor_replay": everything}


def interchange(
    model: TokenLoop, pairs: Pairs, arms: Mapping[str, Arm], seed: int, record: type[Swap] = Swap
) -> list[Trial | Row]:
    """A trial for each pair and arm, then the checks. The prefixes run once, for all arms."""
    step, sources = model.step_after(pairs.step), {arm.source for arm in arms.values()}
    trials, checks, runs = [], [], {}
    if "mean" in sources:
        runs["calibration"] = rollout_of(model, model.task.draw(MEAN_PROGRAMS, pairs.length, seed, "calibration"))
    for batch in pairs.batches(model.batch_size(pairs.length)):
        seeds, expected = batch.ids.tolist(), batch.expected()
        runs.update((side, rollout_of(model, getattr(batch, side), seeds)) for side in PASSES)
        if "same_register" in sources:
            runs["same_register"] = rollout_of(model, same_register_donors(batch, seed), seeds)
        # Each token's logits after the site, from one whole pass, which a run that stops there can fail to match.
        clean = {side: model.model(runs[side].inputs)[:, step:] for side in PASSES}
        solved = [best_tokens(clean[side][:, -1]).cpu().numpy() == expected[side] for side in PASSES]
        others = {name: run for name, run in runs.items() if name != "recipient"}
        for name, arm in arms.items():
            writes = control(model, name, step) if name in CLAIMS else channel_writes(arm, step, seed)
            # The replay is the donor's own run, with whatever its state holds beside the channels.
            run = runs["donor"] if name == "donor_replay" else run_arm(runs["recipient"], writes, **others)
            if side := CHECKED.get(name):
                every = model.every_readout(run.state(step), run.inputs, step)
                claim = f"{name} gives {PASSES[side]} at length {pairs.length}, step {pairs.step}"
                checks.append(check_same(claim, every, clean[side], model.dtype))
            logits = every[:, -1] if side else run.logits()
            possible = expected if arm.source == "donor" else {"recipient": expected["recipient"]}
            trials += _trials(record, name, batch, best_tokens(logits).cpu().numpy(), possible, solved)
    return [*trials, *worst_checks(checks)]


def _trials(
    record: type[Swap],
    arm: str,
    pairs: Pairs,
    answers: np.ndarray,
    expected: Mapping[str, np.ndarray],
    solved: list[np.ndarray],
) -> list[Swap]:
    whose = np.select([answers == one for one in expected.values()], list(expected), "other")
    outcomes = np.where(np.isin(whose, OUTCOMES), whose, "hybrid")
    if len(expected) <= len(PASSES):
        whose = np.full(len(answers), None)
    columns = pairs.ids, np.array(pairs.task.answers)[answers], outcomes, whose, solved[0], solved[0] & solved[1]
    length, rows = pairs.length, zip(*(column.tolist() for column in columns), strict=True)
    return [record(length, pairs.step, arm, *row) for row in rows]

"""The interchange: replace some channels of the recipient's state at one step, and run on."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rlt.causal.checks import check, largest_difference
from rlt.causal.controls import matched_noise
from rlt.checkpoint import Checkpoint, choose
from rlt.mechanism.programs.pairs import Pairs, same_register_donors
from rlt.mechanism.programs.subject import channel_names, require_channels
from rlt.models.recurrent import rows_at_once
from rlt.options import Arm
from rlt.runs.files import Row
from rlt.tasks import Programs

TOLERANCE = 2e-4  # on logits, as in the study
MEAN_PROGRAMS = 256

STUDY_ARMS = {
    "output_state": ("output_state",),
    "decoder_kv": ("decoder_kv",),
    "output_state_and_kv": ("output_state", "decoder_kv"),
    "encoder_memory": ("encoder_memory",),
    # With the donor's encoder cache, the later tokens are encoded as if they followed the donor's prefix.
    "all_encoder": ("encoder_memory", "encoder_kv"),
}
# The arms that every run has, and the whole pass that each must reproduce.
CHECKED = {"identity": "recipient", "all_channels": "donor", "donor_replay": "donor"}


def choose_arms(subject: Checkpoint, names: Iterable[str] | None, extra: Mapping[str, Arm]) -> dict[str, Arm]:
    """The named arms, or the study's that this model has, between the checked ones. A channel names an arm."""
    known = channel_names(subject)
    if names is None:
        names = [name for name, parts in STUDY_ARMS.items() if set(parts) <= set(known)]
        covered = {channel for name in names for channel in STUDY_ARMS[name]}
        names += [channel for channel in known if channel not in covered]
    if taken := [name for name in extra if name in (*CHECKED, *STUDY_ARMS, *known)]:
        raise ValueError(f"there is already an arm named {taken[0]!r}")
    arms = {name: Arm(channels=STUDY_ARMS.get(name, (name,))) for name in names if name not in (*CHECKED, *extra)}
    everything = Arm(channels=tuple(known))
    arms = {
        "identity": Arm(channels=()),
        **arms,
        **extra,
        "all_channels": everything,
        "donor_replay": everything,
    }
    require_channels(subject, [channel for arm in arms.values() for channel in arm.channels], known)
    return arms


def state_after(subject: Checkpoint, programs: Programs, read: int) -> Any:
    model = subject.model
    return model.step(model.initial_state(len(programs)), subject.tokens(programs[:, :read]))[1]


def suffix(subject: Checkpoint, pairs: Pairs) -> Tensor:
    return subject.tokens(pairs.recipient)[:, pairs.read + 1 :]


def swap(recipient: Any, source: Any, channels: Iterable[str]) -> Any:
    return recipient._replace(**{channel: getattr(source, channel) for channel in channels})


@torch.no_grad()
def interchange(subject: Checkpoint, pairs: Pairs, arms: Mapping[str, Arm], seed: int, kind: str) -> list[Row]:
    """A trial for each pair and arm, then the checks. The prefixes run once, for all arms."""
    errors, trials = {name: 0.0 for name in CHECKED if name in arms}, []

    @cache
    def calibration() -> Any:
        return state_after(subject, subject.task.draw(MEAN_PROGRAMS, pairs.length, seed, "calibration"), pairs.read)

    for batch in pairs.batches(rows_at_once(pairs.recipient.shape[1] + 1)):
        programs = {"recipient": batch.recipient, "donor": batch.donor}
        whole = {name: subject.model(subject.tokens(one))[:, batch.read + 1 :] for name, one in programs.items()}
        if any(arm.source == "same_register" for arm in arms.values()):
            programs["same_register"] = same_register_donors(batch, seed)
        states = {name: state_after(subject, one, batch.read) for name, one in programs.items()}
        expected, tokens, recipient = batch.expected(), suffix(subject, batch), states["recipient"]
        solved = {name: choose(logits[:, -1]) == expected[name] for name, logits in whole.items()}
        for name, arm in arms.items():
            if name == "donor_replay":  # the donor's own state, with whatever it holds beside its channels
                state = states["donor"]
            elif arm.source == "mean":
                state = _with_mean(recipient, calibration(), arm.channels, len(tokens))
            elif arm.source == "noise":
                state = _with_noise(recipient, arm.channels, batch, seed)
            else:
                state = swap(recipient, states[arm.source], arm.channels)
            logits, _ = subject.model.step(state, tokens)
            if name in errors:
                errors[name] = max(errors[name], largest_difference(logits, whole[CHECKED[name]]))
            possible = expected if arm.source == "donor" else {"recipient": expected["recipient"]}
            site = {"kind": kind, "length": batch.length, "step": batch.step, "arm": name}
            trials += _trials(site, batch, choose(logits[:, -1]), possible, solved)
    where = f"at length {pairs.length}, step {pairs.step}"
    passes = {"recipient": "the recipient's logits", "donor": "the mixed program's logits"}
    return trials + [
        check(f"{arm} gives {passes[CHECKED[arm]]} {where}", error, TOLERANCE) for arm, error in errors.items()
    ]


def _with_mean(state: Any, calibration: Any, channels: Iterable[str], rows: int) -> Any:
    means = tree_map_only(Tensor, lambda t: t.float().mean(0).to(t).expand(rows, *t.shape[1:]), calibration)
    return swap(state, means, channels)


def _with_noise(state: Any, channels: Iterable[str], pairs: Pairs, seed: int) -> Any:
    def noise(channel: str) -> Any:
        value = getattr(state, channel)
        parts = value if isinstance(value, tuple | list) else [value]
        drawn = [matched_noise(part, pairs.ids, seed, channel, index) for index, part in enumerate(parts)]
        return drawn[0] if isinstance(value, Tensor) else tuple(drawn)

    return state._replace(**{channel: noise(channel) for channel in channels})


def _trials(site: Row, pairs: Pairs, answers: Any, expected: Mapping[str, Any], solved: Mapping[str, Any]) -> list[Row]:
    words, names, rows = pairs.task.answers, list(expected), []
    columns = (
        pairs.ids,
        answers,
        solved["recipient"],
        solved["recipient"] & solved["donor"],
        *expected.values(),
    )
    for pair, answer, correct, jointly, *possible in zip(*(column.tolist() for column in columns), strict=True):
        whose = names[possible.index(answer)] if answer in possible else "other"
        outcome = whose if whose in ("recipient", "donor", "other") else "hybrid"
        row = site | {"pair": pair, "answer": words[answer], "outcome": outcome}
        if len(names) > 2:
            row["whose"] = whose
        rows.append(row | {"recipient_correct": correct, "jointly_correct": jointly})
    return rows

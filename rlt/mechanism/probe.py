"""Can a prompt's label be read from the state? A linear probe for each channel and step, beside a shuffled one.

Labels are those of the pairs file, or else the answers. Probes are fitted on calibration prompts, the best place is
chosen on validation prompts, and each test prompt counts once.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from toolz import unique
from torch import Tensor

from rlt.causal.probes import fit_probe, shuffled
from rlt.causal.rates import in_words, rate_table
from rlt.engine.arms import Site
from rlt.engine.cases import SIDES, Case, batches, in_split, rollout
from rlt.engine.rollouts import Rollout
from rlt.mechanism.bench import Bench, Trials
from rlt.mechanism.steps import reading_in_words, reading_label, with_steps_run
from rlt.reporting.glossary import words
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, percent, select
from rlt.runs.trials import Trial

Features = dict[tuple[str, int], Tensor]  # by channel, and by step among those that are read


@dataclass(frozen=True)
class Probed(Trial):
    kind = "probe"
    split: str
    channel: str
    step: int
    site: str
    lens: str  # probe or shuffled
    prompt: int
    group: str
    label: str
    read: str


def require_labels(cases: Sequence[Case]) -> None:
    labels = {label for case in in_split(cases, "calibration") for label in case.pair.labels.values()}
    if len(labels) < 2:
        raise ValueError(
            "a probe is fitted on calibration pairs with two labels or more. Give 20 unrelated pairs or more, or a "
            "column `split`"
        )
    seen: dict[str, str] = {}
    for case in cases:
        for side, label in case.pair.labels.items():
            if seen.setdefault(prompt := case.pair.prompts[side], label) != label:
                raise ValueError(f"the prompt {prompt!r} has two labels, {seen[prompt]!r} and {label!r}")


def measure(bench: Bench, cases: Sequence[Case], seed: int, position: int | None) -> list[Row]:
    return bench.stage("probe", lambda: _measure(bench, cases, seed, position))


def _measure(bench: Bench, cases: Sequence[Case], seed: int, position: int | None) -> Trials:
    known, labels, _ = _read(bench, in_split(cases, "calibration"), position)
    classes = sorted(set(labels))
    targets = torch.tensor([classes.index(label) for label in labels])
    fits = {"probe": targets, "shuffled": shuffled(targets, seed)}
    probes = {(place, lens): fit_probe(known[place], fits[lens], len(classes)) for place in known for lens in fits}
    trials = []
    for split in ("validation", "test"):
        features, labels, groups = _read(bench, in_split(cases, split), position)
        for ((channel, step), lens), probe in probes.items() if labels else ():
            choices = probe(features[channel, step]).argmax(-1).tolist()
            trials += [
                Probed(split, channel, step, bench.labels[step], lens, prompt, groups[prompt], label, classes[choice])
                for prompt, (label, choice) in enumerate(zip(labels, choices, strict=True))
            ]
    return trials


def _read(bench: Bench, cases: Sequence[Case], position: int | None) -> tuple[Features, list[str], list[str]]:
    """The features of each distinct prompt, its label, and its pair's group."""
    both = [(replace(case, recipient=getattr(case, side), donor=()), side) for case in cases for side in SIDES]
    sides = dict(unique(both, key=lambda entry: entry[0].recipient))
    parts, labels, groups = [], [], []
    for batch in batches(sides, bench.batch_size):
        parts.append(_features(bench, rollout(bench.model, batch, "recipient"), position))
        labels += [case.pair.labels[sides[case]] for case in batch]
        groups += [case.id.group or case.pair.key for case in batch]
    return {place: torch.cat([part[place] for part in parts]) for place in (parts[0] if parts else ())}, labels, groups


def _features(bench: Bench, run: Rollout, position: int | None) -> Features:
    """The carried channels, or without any the caches. By default at the last position, or as a grid's mean cell."""
    model, found = bench.model, {}
    for channel in model.with_role("carried") or model.with_role("appended"):
        at = -1 if position is None and model.channels[channel].has("positions") and not model.grid else position
        for step, steps in enumerate(bench.readings(run)):
            tensors = run.tensors(Site(channel, steps, positions=None if at is None else (at,)))
            tensors = [one.mean(1) if model.grid and one.ndim == 3 else one for one in tensors]
            if tensors:
                found[channel, step] = torch.cat([one.flatten(1).float().cpu() for one in tensors], 1)
    return found


def section(trials: list[Row], plan: Row) -> tuple[Section, Row]:
    scored = [row | {"correct": row["read"] == row["label"]} for row in select(trials, kind="probe")]
    by = ["channel", "step", "site", "lens"]
    test, validation = (rate_table(select(scored, split=split), by) for split in ("test", "validation"))
    candidates = select(validation, lens="probe")
    best = max(candidates, key=lambda row: row["rate"]) if candidates else select(test, lens="probe")[-1]
    curves = with_steps_run(test, plan)
    probe, control = select(curves, channel=best["channel"], step=best["step"])
    place, when = f"{best['channel']} at {best['site']}", reading_in_words(probe["run"], plan)
    labels = Counter(rows[0]["label"] for _, rows in group(select(scored, split="test"), ["prompt"]))
    commonest = max(labels.values()) / labels.total()
    text = (
        f"A probe reads the label from {best['channel']} {when} in {in_words(probe)} of test prompts, against "
        f"{percent(control['rate'])} with shuffled labels and {percent(commonest)} for always naming the commonest of "
        f"{len(labels)}. That place is {'the best on validation' if candidates else 'the last one'}.\nA probe is a "
        "logistic regression fitted on calibration prompts, so it never names a label that those lack."
    )
    answer = (
        f"A linear probe reads the label from the model's {words(best['channel'])} in {percent(probe['rate'])} of new "
        f"prompts, where always guessing the commonest label gets {percent(commonest)}."
    )
    axes: Row = {"xlabel": reading_label(plan), "ylabel": "label read correctly"}
    figure = figures.lines(curves, "run", series="lens", panel="channel", **axes)
    channels = {row["channel"]: "A channel of this model; the diagram of its loop shows it." for row in test}
    tables = {"probes": test} | ({"probe_validation": validation} if validation else {})
    summary = {"probe_accuracy": probe["rate"], "shuffled_probe_accuracy": control["rate"], "probe_site": place}
    return Section("Probes", text, {"probes": figure}, tables, answer, arms=channels), summary

"""Patching by position: write the donor's clean residual at one layer and position, and run on from there.

Positions are named by their role, so that prompts of any length and any tokenizer share one map: `changed` (all
tokens in which the prompts differ), `+n` (the n-th unchanged token after the first of those), and `last`. In a causal
model, earlier tokens are the same in both runs, so patching them would do nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from toolz import groupby
from torch import Tensor

from rlt.causal.outcomes import NO_PAIRS, outcome, outcome_rate, subsets
from rlt.engine.arms import Site, Write
from rlt.engine.cases import SIDES, Case, answer_tokens, at_position, rollout
from rlt.engine.decoding import require_numbers
from rlt.engine.looped import BEFORE, Looped
from rlt.engine.rollouts import Rollout
from rlt.engine.sweeps import Sweep
from rlt.engine.writing import layout_of
from rlt.mechanism.bench import Bench, Trials, by_alignment, shown_subset
from rlt.reporting.sites import site_in_words
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, select
from rlt.runs.trials import PairId, Record, Trial

NEAR = 6  # unchanged tokens patched one by one; the rest go together, which bounds the cost of a long prompt
POSITIONS = ("earlier", "changed", *(f"+{n}" for n in range(1, NEAR + 1)), "further", "last")
RECOVERY = (
    "Recovery is the share of the way from the recipient's logit difference to the donor's, at the first token that "
    "tells the answers apart."
)


@dataclass(frozen=True)
class Effect(Record):
    """What a patch did to the logit of the donor's token over the recipient's, beside what the whole donor does."""

    shift: float
    gap: float
    outcome: str


@dataclass(frozen=True)
class Patch(Trial):
    kind = "patch"
    id: PairId
    site: str
    step: int  # the site's place in the map
    position: str
    aligned: bool
    effect: Effect


class Patcher:
    """The clean runs of a batch, and the effect of giving the recipient any sites of the donor."""

    def __init__(self, model: Looped, cases: Sequence[Case], batch_size: int) -> None:
        self.cases, self.tokens = cases, answer_tokens(cases, model.device)
        self.recipient, self.donor = (rollout(model, cases, side) for side in SIDES)
        self.sweep = Sweep(self.recipient, batch_size, donor=self.donor)
        self.start = self._margins(at_position(self.recipient.logits(), cases))
        self.gaps = (self._margins(at_position(self.donor.logits(), cases)) - self.start).tolist()

    def effects(self, patches: Sequence[Sequence[Site]]) -> list[list[Effect]]:
        """For each patch, its effect on each case."""
        if not patches:
            return []
        scores = self.sweep.scores([map(Write, sites) for sites in patches], self._score)
        shifts, answers, tops = scores.cpu().unbind(-1)
        require_numbers(tops)
        found = []
        for shifted, tokens in zip(shifts.tolist(), answers.long().tolist(), strict=True):
            outcomes = [outcome(token, *case.tokens) for token, case in zip(tokens, self.cases, strict=True)]
            found.append(list(map(Effect, shifted, self.gaps, outcomes)))
        return found

    def _score(self, logits: Tensor) -> Tensor:
        """For each patch and case: the shift, the best token, and that token's logit."""
        logits = at_position(logits, self.cases, axis=2)
        best = logits.max(-1)
        return torch.stack([self._margins(logits) - self.start, best.indices.float(), best.values.float()], -1)

    def _margins(self, logits: Tensor) -> Tensor:
        return logits.gather(-1, self.tokens.expand(*logits.shape[:-1], 2)).diff()[..., 0]


def layers_of(run: Rollout, names: Sequence[str]) -> dict[str, list[Site]]:
    """A map's rows. In a loop over tokens a row is a layer at every token, and otherwise one application of it."""
    model = run.model

    def label(site: Site) -> str:
        assert site.layers
        if model.over == "tokens":
            return f"{site.name}.{site.layers[0]}"
        layer = model.layer_label(site.step, site.layers[0])
        return f"{site.name} {layer}" if len(names) > 1 else layer

    return groupby(label, run.sites(names))


def residuals(model: Looped) -> list[str]:
    return [name for name in model.activations if name.endswith("residual")]


def positions(case: Case, model: Looped) -> dict[str, list[int]]:
    """By role, counted from the end. Prompts of unequal length have only the tokens after their last difference."""
    after = case.written if model.over == "slots" else 0  # such a model reads the start of its answer after its loop
    if case.aligned:
        every = range(-len(case.recipient), -after)
        changed = [at + after for at in every if case.recipient[at] != case.donor[at]]
        unchanged = [at + after for at in every if case.recipient[at] == case.donor[at]]
    else:
        changed, unchanged = [], list(range(after - case.shared_end, 0))
    others = [at for at in unchanged if at != case.position]
    between = [at for at in others if not changed or at > changed[0]]
    found = {"earlier": [] if model.causal else [at for at in others if at not in between], "changed": changed}
    found |= {f"+{n}": [at] for n, at in enumerate(between[:NEAR], 1)}
    found |= {"further": between[NEAR:], "last": [case.position]}
    return {role: places for role, places in found.items() if places}


def measure(bench: Bench, decisions: Sequence[Case]) -> list[Row]:
    def alike(case: Case) -> str:
        return repr(positions(case, bench.model))

    return bench.staged("patch", decisions, lambda batch: _batch(bench, batch), alike)


def _batch(bench: Bench, cases: list[Case]) -> Trials:
    patcher, roles = Patcher(bench.model, cases, bench.batch_size), positions(cases[0], bench.model)
    patches = {}
    for number, (label, sites) in enumerate(_rows(bench, patcher.recipient).items()):
        for role, places in roles.items():
            if found := _at(patcher.recipient, sites, role, places):
                patches[label, number, role] = found
    return [
        Patch(case.id, *place, case.aligned, effect)
        for place, effects in zip(patches, patcher.effects(list(patches.values())), strict=True)
        for case, effect in zip(cases, effects, strict=True)
    ]


def _rows(bench: Bench, run: Rollout) -> dict[str, list[Site]]:
    """Without a residual among its activations, a model is patched in its output channel, after each step."""
    model = bench.model
    if names := residuals(model):
        return layers_of(run, names)
    assert model.output
    if model.over == "tokens":
        return {model.output: [Site(model.output, step) for step in run.channel_steps]}
    return {label: [Site(model.output, steps)] for label, steps in zip(bench.labels, bench.readings(run), strict=True)}


def _at(run: Rollout, sites: list[Site], role: str, places: list[int]) -> list[Site]:
    """A row's sites at some positions. A site that does not span the prompt stands at its newest position."""
    model, site = run.model, sites[0]
    if model.over == "tokens":
        entering = site.name in model.channels  # a token's state enters the step after it
        return [one for one in sites if one.step - entering - run.steps in places]
    if layout_of(model, site.name).has("positions") and (model.over == "depth" or site.step == BEFORE):
        return [replace(site, positions=places)]
    return sites if role == "last" else []


def recovery_table(trials: list[Row], by: Sequence[str]) -> list[Row]:
    """Recovery is a ratio of sums, since one pair's gap may be near zero. The rate is the donor token's."""
    table = []
    for key, rows in group(trials, by):
        for subset, members in subsets(rows):
            shift, gap = (sum(row[name] for row in members) for name in ("shift", "gap"))
            row = key | {"subset": subset, "recovery": shift / gap if gap > 0 else None, "outcome": "donor"}
            table.append(row | outcome_rate(members, "donor") | ({} if members else {"note": NO_PAIRS}))
    return table


def handover(rows: list[Row]) -> str | None:
    """The site from which on the last position recovers over half, and more than the changed ones.

    The final site is no evidence: the logits are read from its last position, which so recovers all.
    """
    changed = {row["site"]: row["recovery"] or 0 for row in select(rows, position="changed")}
    site = None
    for last in select(rows, position="last")[:-1]:
        ahead = (last["recovery"] or 0) > max(0.5, changed.get(last["site"], 0))
        site = (site or last["site"]) if ahead else None
    return site


def section(trials: list[Row], plan: Row) -> tuple[Section, Row]:
    """With a control model, a pair is jointly correct only if both models answer both of its prompts."""
    models = list(dict.fromkeys(row["model"] for row in select(trials, kind="pair")))
    trials = select(trials, kind="patch")
    failed = {row["pair"] for row in trials if not row["jointly_correct"]}
    trials = [row | {"jointly_correct": row["pair"] not in failed} for row in trials]
    trials.sort(key=lambda row: (models.index(row["model"]), POSITIONS.index(row["position"]), row["step"]))
    by = ["model", "position", "step", "site"]
    mapped, unequal = by_alignment(trials)
    is_aligned = mapped[0].get("aligned", True)
    tables, (subset, pairs) = {"patch": recovery_table(mapped, by)}, shown_subset(mapped)
    if unequal:
        tables["patch_unequal_length"] = recovery_table(unequal, by)
    shown = select(tables["patch"], subset=subset)
    places = {row["site"]: site_in_words(row["site"], plan["step_name"]) for row in shown}
    is_known = subset != "all" and is_aligned and plan["over"] == "depth"
    moves = {key["model"]: handover(rows) if is_known else None for key, rows in group(shown, ["model"])}
    sentences = [
        f"In the model “{model}”, the answer moves from the changed tokens to the last position at {places[site]}."
        if site
        else f"In the model “{model}”, the last position does not take over before the final block."
        for model, site in moves.items()
        if is_known
    ]
    if subset == "all":
        sentences = ["Where the answer moves is not known, since no pair is jointly correct."]
    both = " in both models" if len(moves) > 1 and subset != "all" else ""
    length = "equal length" if is_aligned else "unequal length, aligned at their ends"
    fewest, most = (pick(row["total"] for row in shown) for pick in (min, max))
    total = most if fewest == most else f"{fewest} to {most} pairs in each cell, since some pairs lack a position"
    sentences.append(f"The maps by position are over {pairs}{both} of {length} ({total}). {RECOVERY}")
    words = {"position": "tokens patched", "site": "layer patched"}
    cells = [row | {"site": places[row["site"]]} for row in shown]
    figure = figures.heat_map(cells, "position", "site", "recovery", "model", axis_labels=words)
    answer = sentences.pop(0) if len(sentences) > 1 else _strongest(select(cells, model=models[0]))
    return Section("Patching by position", " ".join(sentences), {"patch": figure}, tables, answer), {"handover": moves}


def _strongest(rows: list[Row]) -> str:
    """The last position is left out, since the logits are read there."""
    best = max((row for row in rows if row["position"] != "last"), key=lambda row: row["recovery"] or 0, default=None)
    if best is None or best["recovery"] is None:
        return "No patch before the last position could be measured."
    return (
        f"Before the last position, the strongest patch is at {best['site']} (position: "
        f"{best['position']}), and it moves the output {best['recovery']:.0%} of the way to the donor's answer."
    )

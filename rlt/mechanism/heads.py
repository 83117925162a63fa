"""Patching by head: give the recipient the output of one head, or of one layer's heads, at every position.

The map is measured on test pairs. The layer and the heads that a finding names are chosen on validation pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from rlt.causal.rates import in_words
from rlt.engine.attention import attention_weights
from rlt.engine.cases import Case, in_split, rollout
from rlt.engine.looped import Looped
from rlt.mechanism.bench import Bench, Trials, shown_subset
from rlt.mechanism.patch import RECOVERY, Effect, Patcher, layers_of, recovery_table
from rlt.reporting.sheet import Sheet
from rlt.reporting.sites import renumbered, site_in_words
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, percent, select
from rlt.runs.trials import Note, PairId, Trial

ALL = "all"
ENOUGH = 0.9  # of its layer's recovery, which the chosen heads must reach together
MOST_TOKENS_DRAWN = 64  # the last of the prompt

Heads = tuple[int, ...] | None  # none: all of a layer's


@dataclass(frozen=True)
class HeadPatch(Trial):
    kind = "head"
    id: PairId
    purpose: str  # "validation"; or on test pairs "map", "chosen", and "rest" for the chosen layer's other heads
    site: str
    heads: str
    effect: Effect


@dataclass(frozen=True)
class Attention(Trial):
    kind = "attention"
    site: str
    head: int
    queries: list[str]
    keys: list[str]
    weights: list[list[float]]


def with_heads(model: Looped) -> list[str]:
    return [name for name, activation in model.activations.items() if activation.has("heads") and activation.heads]


def measure(bench: Bench, decisions: Sequence[Case]) -> Trials:
    model, aligned = bench.model, [case for case in decisions if case.aligned]
    test, validation = in_split(aligned, "test"), in_split(aligned, "validation")
    if not with_heads(model) or not test:
        why = "no test pair has prompts of equal length" if with_heads(model) else "no activation has an axis of heads"
        return [Note(f"No head of {bench.name} was patched, since {why}.")]
    layers = layers_of(rollout(model, test[:1], "recipient"), with_heads(model))
    singly = {
        label: [(head,) for head in range(model.activations[one[0].name].heads or 0)] for label, one in layers.items()
    }

    def patch(stage: str, purpose: str, cases: Sequence[Case], cells: list[tuple[str, Heads]]) -> list[Row]:
        return bench.staged(f"heads-{stage}", cases, lambda batch: _batch(bench, batch, purpose, cells))

    trials = patch("map", "map", test, [(label, heads) for label in layers for heads in (*singly[label], None)])
    if not validation:
        layer = _ranked(select(trials, heads=ALL), "site")[0]["site"]
        return [*trials, *bench.stage("attention", lambda: _attention(model, test, layer))]
    whole = patch("layers", "validation", validation, [(label, None) for label in layers])
    best = _ranked(whole, "site")[0]
    layer = best["site"]
    each = patch("each", "validation", validation, [(layer, heads) for heads in singly[layer]])
    order = [int(row["heads"]) for row in _ranked(each, "heads")]
    sets = [tuple(sorted(order[:count])) for count in range(2, len(order))]
    joined = patch("sets", "validation", validation, [(layer, heads) for heads in sets])
    recoveries = {row["heads"]: row["recovery"] or 0 for row in _ranked(each + joined, "heads")}
    enough = [heads for heads in [(order[0],), *sets] if recoveries[_named(heads)] >= ENOUGH * (best["recovery"] or 0)]
    chosen = enough[0] if enough else tuple(sorted(order))
    rest = tuple(sorted(set(order) - set(chosen)))
    trials += patch("chosen", "chosen", test, [(layer, chosen)])
    trials += patch("rest", "rest", test, [(layer, rest)]) if rest else []
    return [*trials, *whole, *each, *joined, *bench.stage("attention", lambda: _attention(model, test, layer))]


def _named(heads: Heads) -> str:
    return ALL if heads is None else ", ".join(map(str, heads))


def _ranked(trials: list[Row], by: str) -> list[Row]:
    table = select(recovery_table(trials, [by]), subset=shown_subset(trials)[0])
    return sorted(table, key=lambda row: -(row["recovery"] or 0))


def _batch(bench: Bench, cases: list[Case], purpose: str, cells: list[tuple[str, Heads]]) -> Trials:
    patcher = Patcher(bench.model, cases, bench.batch_size)
    layers = layers_of(patcher.recipient, with_heads(bench.model))
    patches = [[replace(site, heads=heads) for site in layers[label]] for label, heads in cells]
    return [
        HeadPatch(case.id, purpose, label, _named(heads), effect)
        for (label, heads), effects in zip(cells, patcher.effects(patches), strict=True)
        for case, effect in zip(cases, effects, strict=True)
    ]


def _attention(model: Looped, cases: Sequence[Case], layer: str) -> Trials:
    """One layer's weights, on the first recipient that is jointly correct."""
    case = max(cases, key=lambda case: case.jointly_correct)
    run = rollout(model, [case], "recipient")
    sites = layers_of(run, with_heads(model))[layer]
    found = [attention_weights(run, site) for site in sites]
    parts = [weights[0] for weights in found if weights is not None]
    if not parts:
        return [Note("There is no attention map, since this model does not attend by scaled_dot_product_attention.")]
    if model.over == "tokens":  # a step's keys end at its own token
        ends = [site.step + 1 for site in sites]
        parts = [F.pad(part, (end - part.shape[-1], run.steps - end)) for part, end in zip(parts, ends, strict=True)]
    weights = torch.cat(parts, 1)
    prompt = case.recipient[: len(case.recipient) - case.written] if model.over == "slots" else case.recipient
    keys = [model.prompter.spell(token) for token in prompt]
    keys = [*keys, *(f"[+{later}]" for later in range(1, weights.shape[2] - len(keys) + 1))][-weights.shape[2] :]
    weights = weights[:, -MOST_TOKENS_DRAWN:, -MOST_TOKENS_DRAWN:].double().round(decimals=4)
    queries, keys = keys[-weights.shape[1] :], keys[-weights.shape[2] :]
    return [Attention(layer, head, queries, keys, one) for head, one in enumerate(weights.tolist())]


def section(trials: list[Row], step_name: str) -> tuple[Section, Row]:
    patches, by = select(trials, kind="head"), ["model", "site", "heads"]
    subset, pairs = shown_subset(select(patches, purpose="map"))
    tested = [row for row in patches if row["purpose"] in ("chosen", "rest")]
    tables = {
        "heads": recovery_table(select(patches, purpose="map"), by),
        "chosen_heads": recovery_table(tested, ["purpose", *by]),
        "head_validation": recovery_table(select(patches, purpose="validation"), by),
    }
    places = {row["site"]: site_in_words(row["site"], step_name) for row in tables["heads"]}
    shown = [
        row | {"head": row["heads"], "site": places[row["site"]]} for row in select(tables["heads"], subset=subset)
    ]
    drawn = {"heads": figures.heat_map(shown, "head", "site", "recovery", "model", axis_labels={"site": "layer"})}
    sentences, answers, circuits = [], [], {}
    for key, rows in group(select(tables["chosen_heads"], subset=subset), ["model"]):
        chosen, *rest = rows
        circuits[key["model"]] = {"site": chosen["site"], "heads": [int(head) for head in chosen["heads"].split(",")]}
        others = "".join(f" That layer's other heads ({row['heads']}) give it in {in_words(row)}." for row in rest)
        answers.append(
            f"Given only {'heads' if ',' in chosen['heads'] else 'head'} {chosen['heads']} of "
            f"{places[chosen['site']]} from its run on another prompt, the model gives that prompt's answer in "
            f"{percent(chosen['rate'])} of the pairs."
        )
        sentences.append(
            f"In the model “{key['model']}”, the heads chosen are {chosen['heads']} of "
            f"{renumbered(chosen['site'], step_name)}. "
            f"Taken from the donor, they give its token in {in_words(chosen)} of {pairs}, and recover "
            f"{percent(chosen['recovery'])}.{others}"
        )
    sentences.append(
        f"Validation pairs chose the layer, and as many of its best heads as reach {ENOUGH:.0%} of its recovery."
        if circuits
        else "No heads are named, since there are no validation pairs to choose them on."
    )
    method = f"The map by head is over {pairs}. {RECOVERY}"
    if select(trials, kind="attention"):
        method += " The maps of attention show which tokens each head of one layer reads, on one test prompt."
    for number, (_, rows) in enumerate(group(select(trials, kind="attention"), ["model"])):
        drawn["attention" if number == 0 else "control_attention"] = _attention_figure(rows, places[rows[0]["site"]])
    answer = answers[0] if answers else "Each attention head was patched, but this run cannot choose among them."
    tables = {name: rows for name, rows in tables.items() if rows}
    return Section("Patching heads", f"{' '.join(sentences)}\n{method}", drawn, tables, answer), {"heads": circuits}


def _attention_figure(rows: list[Row], place: str) -> Sheet:
    """The heads read one prompt, so only the panels at the left and at the bottom name its tokens."""
    keys, queries = ([repr(token)[1:-1] for token in rows[0][part]] for part in ("keys", "queries"))
    size = max(1.6, 0.125 * len(keys)), max(1.6, 0.125 * len(queries))
    with figures.canvas(len(rows), size, columns=2 if len(rows) <= 4 else 4) as (figure, panels):
        for index, (axes, row) in enumerate(zip(panels, rows, strict=True)):
            figures.paint_grid(axes, np.array(row["weights"]))
            axes.set(title=f"{place}, head {row['head']}", xticks=[], yticks=[])
            if index + figure.columns >= len(rows):
                axes.set_xticks(range(len(keys)), keys, rotation=90, fontsize=7)
                axes.set_xlabel("token attended to")
            if index % figure.columns == 0:
                axes.set_yticks(range(len(queries)), queries, fontsize=7)
                axes.set_ylabel("token attending")
        figures.add_scale(figure, "attention weight")
    return figure

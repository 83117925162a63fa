"""Is a lens direction used, or only readable? Add or remove one at the last position, beside a random one.

A token's direction at a site is v = J^T w, with w its row of the unembedding. `add` moves the state h by
strength * |h| along the donor's answer; `remove` projects the recipient's answer out of it. Each random arm
moves h just as far. The site and the strength are chosen on validation pairs. An outcome is that of the
first token that tells the two answers apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from rlt.causal.controls import matched_noise
from rlt.causal.outcomes import difference_table, intervention_table, outcome
from rlt.causal.rates import in_words
from rlt.engine.arms import Write
from rlt.engine.cases import Case, answer_tokens, at_position, in_split, rollout
from rlt.engine.decoding import best_tokens
from rlt.engine.sweeps import Sweep
from rlt.mechanism.bench import OUTCOMES, Bench, Trials, output_site, shown_subset
from rlt.mechanism.jacobians import Jacobians
from rlt.mechanism.settings import LensSettings
from rlt.reporting.glossary import words
from rlt.reporting.parts import PairText, TrialGroup
from rlt.reporting.sites import site_in_words
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, percent, select
from rlt.runs.trials import PairId, Trial

LABELS = {"add": "add the donor's direction", "remove": "remove the recipient's direction"}
METHOD = (
    "If the model uses a direction, then adding the donor's should bring out the donor's token, and removing the "
    "recipient's should lose the recipient's, more often than a random move does. Each edit has the site and strength "
    "that worked best on the validation pairs, or of equals the earliest and weakest. Success at a site near the "
    "output does not show that earlier steps use the direction."
)
WANTED = {"add": "donor", "add_random": "donor"}  # the outcome that an arm's rate counts, unless it is the recipient's


class Edit(NamedTuple):
    arm: str  # identity, add, remove, add_random or remove_random
    step: int  # among the states that lenses read
    strength: float


@dataclass(frozen=True)
class Edited(Trial):
    kind = "edit"
    id: PairId
    arm: str
    step: int
    strength: float
    split: str
    site: str
    outcome: str


def require_splits(cases: Sequence[Case]) -> None:
    if len(in_split(cases, "calibration")) < 2 or not in_split(cases, "validation"):
        raise ValueError(
            "an edit needs two calibration pairs for its lens, and a validation pair for its site. Give 20 unrelated "
            "pairs or more, or a column `split`"
        )


def measure(bench: Bench, decisions: Sequence[Case], jacobians: Jacobians, settings: LensSettings) -> list[Row]:
    def run(split: str, edits: list[Edit]) -> list[Row]:
        cases = in_split(decisions, split)
        return bench.staged(f"edit-{split}", cases, lambda batch: _batch(bench, batch, jacobians, edits))

    steps = sorted({round(step) for step in np.linspace(max(0, bench.inner - 1), 0, settings.sites).tolist()})
    grid = [Edit("add", step, strength) for step in steps for strength in sorted(set(settings.strengths))]
    validation = run("validation", grid + [Edit("remove", step, 1.0) for step in steps])
    if not validation:
        return []
    chosen = [choose(validation, "add"), choose(validation, "remove")]
    edits = [edit._replace(arm=edit.arm + suffix) for edit in chosen for suffix in ("", "_random")]
    return validation + run("test", [Edit("identity", chosen[0].step, 0.0), *edits])


def choose(validation: list[Row], arm: str) -> Edit:
    """The edit that works on the most validation pairs; of equals, the earliest and weakest."""

    def successes(rows: list[Row]) -> int:
        return sum(row["outcome"] == "donor" if arm == "add" else row["outcome"] != "recipient" for row in rows)

    key, _ = max(group(select(validation, arm=arm), ["step", "strength"]), key=lambda item: successes(item[1]))
    return Edit(arm, **key)


def displacement(
    state: Float[Tensor, "batch width"], directions: Float[Tensor, "batch 2 width"], edit: Edit
) -> Float[Tensor, "batch width"]:
    recipient, donor = F.normalize(directions, dim=-1).unbind(1)
    if edit.arm.startswith("remove"):
        return -(state * recipient).sum(-1, keepdim=True) * recipient
    return edit.strength * state.norm(dim=-1, keepdim=True) * donor


def _batch(bench: Bench, cases: list[Case], jacobians: Jacobians, edits: list[Edit]) -> Trials:
    model, arms = bench.model, []
    clean, tokens = rollout(model, cases, "recipient"), answer_tokens(cases, model.device)
    sweep = Sweep(clean, bench.batch_size)
    final = at_position(clean.final_output(), cases)
    rows = torch.stack([model.token_directions(column, final) for column in tokens.unbind(1)], 1).float()
    for edit in edits:
        steps = bench.readings(clean)[edit.step]
        directions = rows @ jacobians[edit.step].to(model.device)
        move = displacement(at_position(clean.output(steps), cases).float(), directions, edit)
        if edit.arm.endswith("_random"):
            move = matched_noise(move, clean.seeds, 0, edit.arm)
        site = output_site(model, steps, cases)
        arms.append([Write(site, move[:, None] if site.positions else move, "add")])
    answers = sweep.scores(arms, lambda logits: best_tokens(at_position(logits, cases, axis=2))).tolist()
    return [
        Edited(case.id, *edit, case.pair.split, bench.labels[edit.step], outcome(answer, *case.tokens))
        for edit, by_case in zip(edits, answers, strict=True)
        for case, answer in zip(cases, by_case, strict=True)
    ]


def section(trials: list[Row], texts: Mapping[int | str, PairText], step_name: str) -> Section:
    test, validation = (select(trials, kind="edit", split=split) for split in ("test", "validation"))
    by = ["model", "arm", "site", "step", "strength"]
    table, shown, sentences = intervention_table(test, by, OUTCOMES), [], []
    places = {row["site"]: site_in_words(row["site"], step_name) for row in table}
    answers, groups = [], []
    for key, rows in group(test, ["model"]):
        subset, pairs = shown_subset(rows)
        ours = select(table, subset=subset, **key)
        shown += [row | {"model": row["model"].rpartition("/")[2]} for row in ours]  # a hub id overflows its panel
        cell = {(row["arm"], row["outcome"]): row for row in ours}
        add, remove = cell["add", "donor"], cell["remove", "recipient"]
        answers.append(
            f"Adding the direction in which the lens reads the donor's answer makes the model give it in "
            f"{percent(add['rate'])} of the pairs, against {percent(cell['add_random', 'donor']['rate'])} for a random "
            f"direction. That is at {places[add['site']]}."
        )
        for edit, members in group(rows, ["arm", "site"]):
            step, wanted = f"{places[edit['site']]} of {key['model']}", WANTED.get(edit["arm"], "recipient")
            groups.append(TrialGroup(edit["arm"], step, wanted, members, texts))
        sentences.append(
            f"In \u201c{key['model']}\u201d, over {pairs}, adding the donor's direction at {places[add['site']]} "
            f"(strength {add['strength']:g}) gives the donor's token in {in_words(add)}, and a random direction in "
            f"{in_words(cell['add_random', 'donor'])}. Removing the recipient's direction at "
            f"{places[remove['site']]} keeps its token in {in_words(remove)}, and a random move as large in "
            f"{in_words(cell['remove_random', 'recipient'])}."
        )
    tables = {
        "edits": table,
        "edit_differences": difference_table(test, ["model"], [("add", "add_random")])
        + difference_table(test, ["model"], [("remove", "remove_random")], "recipient"),
        "edit_validation": intervention_table(validation, by, OUTCOMES),
    }
    text = f"{' '.join(sentences)}\n{METHOD}"
    bars = [row | {"edit": LABELS.get(row["arm"], words(row["arm"]))} for row in shown]
    drawn = {"edits": figures.outcome_bars(bars, "edit", panel="model")}
    return Section("Editing along the Jacobian lens", text, drawn, tables, answers[0], trials=groups)

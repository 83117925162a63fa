"""Where the answer can be read: each lens that the model has, after each step.

The control token is the other answer of the pair. Both prompts are read, so each token is once the answer
and once the control, and a lens that merely prefers one of them gains nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from jaxtyping import Float
from torch import Tensor

from rlt.causal.lenses import JacobianLens
from rlt.causal.outcomes import NO_PAIRS, subsets
from rlt.causal.rates import rate_among
from rlt.engine.cases import SIDES, Case, answer_tokens, rollout
from rlt.engine.rollouts import Rollout
from rlt.mechanism.bench import Bench, Trials, ranks, shown_subset
from rlt.mechanism.jacobians import Jacobians
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, select, without_kind
from rlt.runs.trials import PairId, Trial


@dataclass(frozen=True)
class Reading(Trial):
    kind = "lens"
    id: PairId
    lens: str
    step: int
    site: str
    answer_ranks: list[int]  # on the recipient's prompt, and on the donor's
    control_ranks: list[int]


def measure(bench: Bench, decisions: Sequence[Case], jacobians: Jacobians | None) -> list[Row]:
    return bench.staged("lens", decisions, lambda batch: _batch(bench, batch, jacobians))


def read(run: Rollout, steps: int, position: int, jacobian: Tensor | None) -> dict[str, Float[Tensor, "batch vocab"]]:
    """One position of a state, through each lens. The readout is one, where it is more than the unembedding."""
    model, logits = run.model, {}
    if model.output and model.offers("unembed"):
        both = run.output(steps), model.head_input(run.state(steps))
        vectors, direct = (one[:, position] if one.ndim == 3 else one for one in both)
        logits["logit"] = model.unembed(direct)
    if model.offers("coda") or not logits:
        found = run.stopped(steps + (model.over == "slots")).logits()  # a slot counts once it has been fed back
        logits["coda" if model.offers("coda") else "readout"] = found[:, position] if model.grid else found
    if jacobian is not None:
        logits["jacobian"] = JacobianLens(jacobian, model.unembed)(vectors)
    return logits


def _batch(bench: Bench, cases: list[Case], jacobians: Jacobians | None) -> Trials:
    tokens, trials = answer_tokens(cases, bench.model.device), []
    runs = [rollout(bench.model, cases, side) for side in SIDES]
    for step, label in enumerate(bench.labels):
        jacobian = None if jacobians is None else jacobians[step]
        recipient, donor = (read(run, bench.readings(run)[step], cases[0].position, jacobian) for run in runs)
        for lens in recipient:
            ours, theirs = ranks(recipient[lens], tokens).tolist(), ranks(donor[lens], tokens).tolist()
            trials += [
                Reading(case.id, lens, step, label, [own[0], other[1]], [own[1], other[0]])
                for case, own, other in zip(cases, ours, theirs, strict=True)
            ]
    return trials


def _answer_wins(trial: Row) -> bool:
    return all(answer < control for answer, control in zip(trial["answer_ranks"], trial["control_ranks"], strict=True))


def _table(trials: list[Row]) -> list[Row]:
    """The rate is that of pairs in which the answer outranks the control on both prompts."""
    table = []
    for key, rows in group(trials, ["model", "lens", "step", "site"]):
        for subset, members in subsets(rows):
            row = key | {"subset": subset}
            for token in ("answer", "control"):
                found = [rank for one in members for rank in one[f"{token}_ranks"]]
                row[f"{token}_rank"] = median(found) if found else None
            table.append(row | rate_among(members, _answer_wins) | ({} if members else {"note": NO_PAIRS}))
    return table


def section(trials: list[Row], plan: Row) -> tuple[Section, Row]:
    readings, fits = select(trials, kind="lens"), select(trials, kind="jacobian")
    table, curves, sentences, readable = _table(readings), [], [], {}
    for key, rows in group(readings, ["model"]):
        subset, pairs = shown_subset(rows)
        shown = select(table, subset=subset, **key)
        curves += [
            {"panel": f"{row['model'].rpartition('/')[2]}: {row['lens']} lens", "step": row["step"]}
            | {"token": token, "rank": row[f"{token}_rank"]}
            for row in shown
            for token in ("answer", "control")
        ]
        first = {
            one["lens"]: next((row["site"] for row in sites if row["answer_rank"] == 1), None)
            for one, sites in group(shown, ["lens"])
        }
        readable[key["model"]] = first
        places = ", ".join(f"{f'at {site}' if site else 'nowhere'} by the {lens} lens" for lens, site in first.items())
        sentences.append(f"In {key['model']}, the answer's median rank first reaches 1 {places}, over {pairs}.")
        if worst := [row["half_sample_disagreement"] for row in select(fits, **key)]:
            sentences.append(f"Half-sample Jacobians differ by {min(worst):.2f} to {max(worst):.2f} of their norm.")
    if plan["over"] == "tokens":
        sentences.append("The site `last` follows the prompt and any tokens that both answers begin with.")
    log = "y" * (max(row["control_rank"] or 0 for row in table) > 30)
    figure = figures.lines(curves, "step", "rank", "token", "panel", ylabel="median rank", log=log)
    for axes in figure.axes:
        axes.set_xlabel(
            "step, from 0" if plan["control"] or plan["over"] != "depth" else f"{plan['step_name']}, from 0"
        )
    tables = {"lens": table}
    if fits:
        tables["jacobians"] = without_kind(fits, "jacobian")
    return Section("Lenses", " ".join(sentences), {"lens": figure}, tables), {"readable_from": readable}

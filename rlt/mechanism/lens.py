"""Where the answer can be read: each lens that the model has, after each step.

The control token is the other answer of the pair. Both prompts are read, so each token is once the answer
and once the control, and a lens that merely prefers one of them gains nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median

import torch
from jaxtyping import Float
from torch import Tensor

from rlt.causal.outcomes import NO_PAIRS, subsets
from rlt.causal.rates import rate_among
from rlt.engine.cases import SIDES, Case, answer_tokens, rollout
from rlt.engine.rollouts import Rollout
from rlt.mechanism import lens_noise
from rlt.mechanism.bench import Bench, Trials, ranks, shown_subset
from rlt.mechanism.jacobians import Jacobians
from rlt.mechanism.steps import reading_in_words, reading_label, with_steps_run
from rlt.reporting.glossary import listed, words
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, select, without_kind
from rlt.runs.trials import PairId, Trial

TOKENS = {"answer": "the correct answer", "control": "the other prompt's answer"}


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


def read(
    run: Rollout, stops: Sequence[int], position: int, jacobians: Jacobians | None
) -> dict[str, Float[Tensor, "stops batch vocab"]]:
    """One position of the state after each of these numbers of steps, through each lens.

    The readout is a lens too, where it is more than the unembedding.
    """
    model, logits = run.model, {}

    def at_position(states: Iterable[Tensor]) -> Float[Tensor, "stops batch width"]:
        return torch.stack([one[:, position] if one.ndim == 3 else one for one in states])

    def unembedded(vectors: Tensor) -> Tensor:
        return model.unembed(vectors.flatten(0, 1)).unflatten(0, vectors.shape[:2])

    if model.output and model.offers("unembed"):
        logits["logit"] = unembedded(at_position(model.head_input(run.state(steps)) for steps in stops))
    if model.offers("coda") or not logits:
        fed_back = model.over == "slots"  # a slot counts once it has been fed back
        readouts = [run.stopped(steps + fed_back).logits() for steps in stops]
        logits["coda" if model.offers("coda") else "readout"] = at_position(readouts)
    if jacobians is not None:
        vectors = at_position(run.output(steps) for steps in stops)
        logits["jacobian"] = unembedded(vectors @ jacobians.to(vectors).mT)
    return logits


def _batch(bench: Bench, cases: list[Case], jacobians: Jacobians | None) -> Trials:
    tokens, trials = answer_tokens(cases, bench.model.device), []
    runs = [rollout(bench.model, cases, side) for side in SIDES]
    at_once = max(1, bench.batch_size // len(cases))  # a few rows would take as long as many, to read a large head
    for first in range(0, len(bench.labels), at_once):
        some = slice(first, first + at_once)
        chosen = None if jacobians is None else jacobians[some]
        recipient, donor = (read(run, bench.readings(run)[some], cases[0].position, chosen) for run in runs)
        for (place, label), lens in product(enumerate(bench.labels[some]), recipient):
            ours, theirs = ranks(recipient[lens][place], tokens).tolist(), ranks(donor[lens][place], tokens).tolist()
            trials += [
                Reading(case.id, lens, first + place, label, [own[0], other[1]], [own[1], other[0]])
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
    table, curves, sentences, answers, readable = _table(readings), [], [], [], {}
    for key, rows in group(readings, ["model"]):
        subset, pairs = shown_subset(rows)
        shown = with_steps_run(select(table, subset=subset, **key), plan)
        for row in shown:
            panel = (
                f"{row['model'].rpartition('/')[2]}: {words(row['lens'])}" if plan["control"] else words(row["lens"])
            )
            for token, label in TOKENS.items():
                curves.append({"panel": panel, "run": row["run"], "token": label, "rank": row[f"{token}_rank"]})
        first = {
            one["lens"]: next((row for row in sites if row["answer_rank"] == 1), None)
            for one, sites in group(shown, ["lens"])
        }
        readable[key["model"]] = {name: row["site"] if row else None for name, row in first.items()}
        own_plan = plan if key["model"] == plan["model"] else plan | {"step_name": "step"}
        places = [
            f"{reading_in_words(row['run'], own_plan) if row else 'nowhere'} by the {words(name)}"
            for name, row in first.items()
        ]
        model = f"\u201c{key['model']}\u201d"
        sentences.append(f"In {model}, the answer's median rank first reaches 1 {listed(places)}, over {pairs}.")
        answers.append(_answer([row for row in first.values() if row], plan))
    method = "A lens turns the state after a step into a ranking of all tokens, without running the later steps."
    if plan["over"] == "tokens":
        method += " Here the prompt's end comes after any tokens that both answers begin with."
    text = f"{' '.join(sentences)}\n{' '.join([method, *lens_noise.sentences(fits)])}"
    log = "y" if max(row["control_rank"] or 0 for row in table) > 30 else ""
    xlabel = "steps run" if plan["control"] else reading_label(plan)
    figure = figures.lines(curves, "run", "rank", "token", "panel", xlabel=xlabel, ylabel="median rank", log=log)
    tables = {"lens": table}
    if fits:
        tables["jacobians"] = without_kind(fits, "jacobian")
    terms = {"count": "The pairs in which, on both prompts, the correct answer outranks the other prompt's."}
    return Section("Lenses", text, {"lens": figure}, tables, answers[0], terms), {"readable_from": readable}


def _answer(firsts: list[Row], plan: Row) -> str:
    """`firsts` has each lens's earliest site at which the answer's median rank is 1."""
    if not firsts:
        return "At no step does a lens rank the correct answer first in most prompts."
    earliest = min(firsts, key=lambda row: row["run"])
    when = reading_in_words(earliest["run"], plan)
    return f"The correct answer first ranks best in most prompts {when}, when read by the {words(earliest['lens'])}."

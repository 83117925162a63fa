"""At which slot can each reference value be read, by direct unembedding?

A value is eligible if it is a single token, is absent from the question, and differs from the answer. Its
rank in the vocabulary is set beside those of wrong values, drawn from the same step of other problems.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from coconut_eval.data.problems import NUMBER_IN_TEXT, Problem
from coconut_eval.latent.tokens import Vocabulary
from coconut_eval.study.materials import Materials
from rlt.causal.rates import bootstrap
from rlt.engine.answers import as_number
from rlt.mechanism.bench import Trials, ranks
from rlt.reporting.glossary import listed
from rlt.reporting.sheet import Sheet
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select
from rlt.runs.run import Run
from rlt.runs.trials import Trial
from rlt.seeding import generator

STEPS = ("first", "second", "third")
WRONG_VALUES = 32
TERMS = {
    "subset": "All problems in which this value is eligible, or only those in which all three are.",
    "step": "Which intermediate value of the problem's solution: the first, second or third.",
    "wrong_median_rank": "The same median rank for wrong values, as a control.",
}


@dataclass(frozen=True)
class Readout(Trial):
    kind = "readout"
    problem: int
    step: int
    value: str
    all_three: bool
    ranks: list[int]  # by slot
    wrong_ranks: list[list[int]]


def given_away(problem: Problem) -> set[str | None]:
    """The numbers that stand in the question in digits, and the answer."""
    return {as_number(text) for text in (*NUMBER_IN_TEXT.findall(problem.question), problem.answer)}


def eligible_values(problem: Problem, vocabulary: Vocabulary) -> dict[int, str]:
    """By step, from 1."""
    excluded = given_away(problem)
    return {
        step: value
        for step, value in enumerate(problem.values[: len(STEPS)], 1)
        if value is not None and value not in excluded and vocabulary.spellings(value)
    }


def wrong_values(problem: Problem, pool: Counter[str], rng: np.random.Generator) -> list[str]:
    """Draws by frequency, with replacement, among values eligible here that are none of its steps."""
    excluded = given_away(problem) | set(problem.values)
    allowed = [value for value in pool if value not in excluded]
    counts = np.array([pool[value] for value in allowed])
    return rng.choice(allowed, WRONG_VALUES, p=counts / counts.sum()).tolist() if allowed else []


def value_ranks(
    logits: Float[Tensor, "slots vocab"], spellings: Int[Tensor, "values 2"]
) -> Int[Tensor, "slots values"]:
    """Those of each value's likelier spelling."""
    likelier = spellings[torch.arange(len(spellings)), logits[:, spellings].argmax(-1)]
    return ranks(logits, likelier)


def measure(materials: Materials, run: Run) -> Trials:
    vocabulary, problems, seed = materials.model.vocabulary, materials.problems, materials.settings.seed
    values = [eligible_values(problem, vocabulary) for problem in problems]
    pools = {step: Counter(found[step] for found in values if step in found) for step in range(1, len(STEPS) + 1)}
    spellings = {value: vocabulary.spellings(value) for pool in pools.values() for value in pool}
    usable = [index for index, found in enumerate(values) if found]

    def batch(rows: list[int]) -> Trials:
        indices = [usable[row] for row in rows]
        outputs = materials.slots([problems[index] for index in indices], before_projector=True)
        every = materials.looped.unembed(outputs).cpu()
        for index, logits in zip(indices, every, strict=True):
            for step, value in values[index].items():
                wrong = wrong_values(problems[index], pools[step], generator(seed, "wrong", index, step))
                found = value_ranks(logits, torch.tensor([spellings[number] for number in (value, *wrong)]))
                all_three = len(values[index]) == len(STEPS)
                yield Readout(index, step, value, all_three, found[:, 0].tolist(), found[:, 1:].tolist())

    return materials.in_batches(run, "trace", [problems[index] for index in usable], batch, copies=1)


def analyse(trials: list[Row]) -> Report:
    table, best = [], []
    for subset, members in (("eligible", trials), ("all_three_eligible", select(trials, all_three=True))):
        for step in range(1, len(STEPS) + 1):
            key, rows = {"subset": subset, "step": step}, _medians(select(members, step=step))
            table += [key | row for row in rows]
            nothing = {"slot": None, "problems": 0, "median_rank": None, "note": "No problem is eligible."}
            best.append(key | min(rows, key=lambda row: row["median_rank"], default=nothing))

    headline = select(best, subset="eligible")
    finding = " ".join(map(_sentence, headline))
    text = (
        f"{finding} Rank 1 is the likeliest token; ties between slots go to the earliest. Eligible values "
        "are single tokens, absent from the question and unlike the answer. Each is set beside "
        f"{WRONG_VALUES} wrong values from the same step of other problems. That a value can be read does not "
        "show that the model uses it, which the slot swaps test."
    )
    if not select(trials, all_three=True):
        text += " No problem has all three values eligible, which takes at least four steps."
    drawn = {"trace": _figure(select(table, subset="eligible"))} if table else {}
    summary = {f"trace_slot_{STEPS[row['step'] - 1]}": row["slot"] for row in headline}
    slots = [f"slot {row['slot']} for the {STEPS[row['step'] - 1]}" for row in headline if row["problems"]]
    answer = f"A problem's intermediate values rank best at {listed(slots)}." if slots else "No value could be traced."
    section = Section("Where each value is readable", text, drawn, {"trace_best": best, "trace": table}, answer, TERMS)
    title = "At which slot can each intermediate value be read?"
    return Report(title, f"{answer}\n{finding}", summary, [section], headline)


def _medians(trials: list[Row]) -> list[Row]:
    rows = []
    for slot, found in enumerate(zip(*(trial["ranks"] for trial in trials), strict=True), 1):
        wrong = [rank for trial in trials for rank in trial["wrong_ranks"][slot - 1]]
        low, high = bootstrap(found, np.median)
        row = {"slot": slot, "problems": len(found), "median_rank": float(np.median(found)), "low": low, "high": high}
        rows.append(row | {"wrong_median_rank": float(np.median(wrong)) if wrong else None})
    return rows


def _sentence(row: Row) -> str:
    name = STEPS[row["step"] - 1]
    if not row["problems"]:
        return f"No {name} value is eligible."
    wrong = f"wrong values {row['wrong_median_rank']:g}" if row["wrong_median_rank"] else "no wrong value to compare"
    return (
        f"The {name} value ranks best at slot {row['slot']} (median {row['median_rank']:g}, {wrong}; "
        f"{row['problems']} problems)."
    )


def _figure(table: list[Row]) -> Sheet:
    rows = []
    for key, members in group(table, ["step"]):
        panel = {"panel": f"{STEPS[key['step'] - 1]} value ({members[0]['problems']} problems)"}
        rows += [row | panel | {"value": "reference value"} for row in members]
        rows += [
            panel | {"value": "wrong values", "slot": row["slot"], "median_rank": row["wrong_median_rank"]}
            for row in members
        ]
    return figures.lines(rows, "slot", "median_rank", "value", "panel", ylabel="median rank (1 is best)", log="y")

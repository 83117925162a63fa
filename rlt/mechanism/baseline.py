"""Every run starts here: the clean answers to both prompts, and both controls halfway through the loop."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from rlt.causal.gate import gate_failure
from rlt.causal.outcomes import intervention_table
from rlt.causal.rates import in_words, rate_among, rate_table
from rlt.engine.cases import SIDES, Case, Side, rollout
from rlt.engine.decoding import Runner, decode
from rlt.engine.looped import Logits, Looped
from rlt.engine.pairs import Pair
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import CLAIMS, OUTCOMES, Bench, Trials, check_control, control, same_swap_steps, swap_steps
from rlt.runs.files import Row
from rlt.runs.results import Section, group, select, without_kind
from rlt.runs.trials import PairId, Record, Trial

OPEN_END = r"""(\s["'`]?|[(\[$\u201c])\Z"""  # a line break or an opening mark, after which prose has no space
REFERENCE_ROWS = 4  # of each batch, which also take the model's own forward pass


@dataclass(frozen=True)
class Texts(Record):
    topic: str
    split: str
    recipient: str
    recipient_answer: str
    donor: str
    donor_answer: str

    @staticmethod
    def of(pair: Pair) -> "Texts":
        return Texts(pair.kind, pair.split, pair.recipient, pair.recipient_answer, pair.donor, pair.donor_answer)


@dataclass(frozen=True)
class CleanPair(Trial):
    kind = "pair"
    id: PairId
    texts: Texts
    recipient_output: str
    donor_output: str
    recipient_correct: bool
    donor_correct: bool


@dataclass(frozen=True)
class Unaligned(Trial):
    kind = "unaligned"
    model: str
    pair: str
    texts: Texts
    recipient_tokens: int
    donor_tokens: int


@dataclass(frozen=True)
class Control(Trial):
    kind = "control"
    id: PairId
    site: str
    step: int
    arm: str
    outcome: str


def measure(bench: Bench, cases: Sequence[Case]) -> tuple[Trials, list[Case]]:
    """The trials, and the cases with what the clean runs showed about them."""
    distinct = [case for case in cases if case.recipient != case.donor]
    rows = bench.staged("baseline", distinct, lambda batch: _batch(bench, batch), same_swap_steps(bench.model))
    found = {row["pair"]: row for row in select(rows, kind="pair")}
    unaligned = [
        Unaligned(bench.name, case.pair.key, Texts.of(case.pair), len(case.recipient), len(case.donor))
        for case in cases
        if not case.aligned or case.recipient == case.donor
    ]
    return [*rows, *unaligned], [_informed(bench.model, case, found[case.pair.key]) for case in distinct]


def _batch(bench: Bench, cases: list[Case]) -> Trials:
    model, checks = bench.model, []
    shape = rollout(model, cases[:1], "recipient")
    readings, possible = bench.readings(shape), swap_steps(shape, cases[0])
    middle = (len(readings) - 1) // 2
    if model.over == "tokens":  # the last step is the one that pairs of any length have in common
        middle = len(readings) - 2
    step = -1 if model.over == "tokens" else readings[middle]
    controls = [] if middle < 0 else list(CLAIMS) if cases[0].aligned and possible else ["identity"]

    def prepare(batch: list[Case]) -> Runner[str]:
        @cache
        def clean(side: Side, rows: tuple[int, ...]) -> Rollout:
            """After the first token the sides write different answers, and so need different rows."""
            return rollout(model, [batch[row] for row in rows], side)

        def run(arm: str, rows: list[int]) -> Rollout:
            recipient, donor = (clean(side, tuple(rows)) for side in SIDES)
            if arm in SIDES:
                return recipient if arm == "recipient" else donor
            changed = run_arm(recipient, control(model, arm, readings[middle]), donor=donor)
            source, where = changed.sources[CLAIMS[arm][0]], f"{bench.name} at {bench.labels[middle]}"
            checks.append(check_control(where, arm, changed, source.logits()))
            checks.append(check_control(f"{where}, by its own forward pass", arm, changed, _reference(source)))
            return changed

        return run

    answers = decode(model, cases, [*SIDES, *controls], prepare)
    trials: list[Trial | Row] = []
    for row, case in enumerate(cases):
        recipient, donor = (answers[side][row] for side in SIDES)
        correct = recipient.outcome == "recipient", donor.outcome == "donor"
        pair = replace(case.id, jointly_correct=all(correct))
        trials.append(CleanPair(pair, Texts.of(case.pair), recipient.text, donor.text, *correct))
        if case.pair.split == "test":
            trials += [Control(pair, bench.labels[middle], step, arm, answers[arm][row].outcome) for arm in controls]
    return trials + checks


def _reference(run: Rollout) -> Logits:
    """The first rows' logits by a way that shares nothing with the controls, which can therefore fail to match it."""
    model, inputs, seeds = run.model, run.inputs[:REFERENCE_ROWS], run.seeds[:REFERENCE_ROWS]
    if model.offers("own_logits"):
        return model.own_logits(inputs, seeds)
    state = model.start(inputs, seeds)
    for step in range(run.steps):
        state = model.step(state, inputs, step)
    return model.readout(state, inputs)


def _informed(model: Looped, case: Case, trial: Row) -> Case:
    """A correct answer shows whether the model writes a leading space; otherwise we assume plain prose."""
    correct = [trial[f"{side}_output"] for side in SIDES if trial[f"{side}_correct"]]
    prose = not (model.prompter.is_chat or re.search(OPEN_END, case.pair.recipient))
    spaced = correct[0].startswith(" ") if correct else prose
    return replace(case, jointly_correct=trial["jointly_correct"], spaced=spaced)


def accuracy(pairs: list[Row]) -> Row:
    """Over the distinct prompts of these pairs."""
    prompts = {
        row[side]: {"correct": row[f"{side}_correct"], "group": row.get("group") or row["pair"]}
        for row in pairs
        for side in SIDES
    }
    return rate_among(list(prompts.values()), lambda prompt: prompt["correct"])


def failures(trials: list[Row], gate: float) -> dict[str, str]:
    """The finding for each model that falls short of the required accuracy."""
    by_model = group(select(trials, kind="pair", split="test"), ["model"])
    found = {
        key["model"]: gate_failure(key["model"], accuracy(rows), gate, "its test prompts") for key, rows in by_model
    }
    return {model: failure for model, failure in found.items() if failure}


def section(trials: list[Row]) -> tuple[Section, Row]:
    pairs, unaligned = select(trials, kind="pair", split="test"), select(trials, kind="unaligned")
    sentences, counts = [], {}
    for key, rows in group(pairs, ["model"]):
        joint = rate_among(rows, lambda row: row["jointly_correct"])
        uneven = {row["pair"] for row in select(unaligned, split="test", **key)}
        left_out = uneven - {row["pair"] for row in rows}
        counts[key["model"]] = {"pairs": len(rows), "jointly_correct": joint["count"], "unequal_length": len(uneven)}
        sentences.append(f"The model \u201c{key['model']}\u201d solves both prompts of {in_words(joint)} test pairs.")
        if uneven - left_out:
            sentences.append(
                f"{len(uneven - left_out)} of the pairs have prompts of unequal length, and take part only where a "
                "site aligns at their ends."
            )
        if left_out:
            sentences.append(f"{len(left_out)} more were left out, because their tokens cannot be compared.")
    controls = select(trials, kind="control")
    tables = {
        "jointly_correct": rate_table(pairs, ["model", "topic"], "jointly_correct"),
        "controls": intervention_table(controls, ["model", "site", "step", "arm"], OUTCOMES),
        "pairs": without_kind(pairs, "pair"),
        "unequal_length": without_kind(unaligned, "unaligned"),
    }
    return Section(
        "The pairs", " ".join(sentences), tables={name: rows for name, rows in tables.items() if rows}
    ), counts

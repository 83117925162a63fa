"""Where is each intermediate value used? Swap each run of slots, and let the loop go on from there.

Problems are `(a+b)*c+d`, so both the sum and the product are intermediate. For each value there are three
donors:

- `different`: only that step's operands differ. The prediction is the donor's answer.
- `crossed`: the next step's operand differs too. The prediction is the hybrid: the donor's value through
  the recipient's later steps, which a finished answer in the slots cannot give.
- `same`: other operands with the same value. The answer should stay.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from coconut_eval import stories
from coconut_eval.data.pairs import StoryPair, choose_pair
from coconut_eval.stories import ADDENDS, CHANGES, MULTIPLIERS, SUMS, Story
from coconut_eval.study.interchange import Outcome, PairRuns, check_reproduces, questions_of, slot_site, slots_of
from coconut_eval.study.materials import Materials
from rlt.causal.checks import worst_checks
from rlt.causal.outcomes import intervention_table, subsets
from rlt.causal.rates import in_words, rate, rate_table
from rlt.engine.answers import as_number
from rlt.engine.arms import Site, Write
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import Trials
from rlt.reporting.glossary import listed, outcome_label
from rlt.reporting.opening import worked_pair
from rlt.reporting.parts import Opening, PairText, TrialGroup, WorkedPair
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select
from rlt.runs.run import Run
from rlt.runs.trials import Trial
from rlt.seeding import generator

CANDIDATES = {"sum": list(SUMS), "product": sorted({total * c for total, c in product(SUMS, MULTIPLIERS)})}
PREDICTED = {"different": "donor", "crossed": "hybrid", "same": "recipient"}
PERMUTATIONS = 999
KEPT_SHARE = 0.9
RUNS = {"first": "first slot swapped", "last": "last slot swapped"}
TERMS = {
    "value": "The intermediate value: the sum a + b, or the product (a + b) * c.",
    "donor": (
        "How the donor differs: in this value alone (different), in the next operand too (crossed), or in its operands "
        "but not in their value (same)."
    ),
    "first": "The first slot that was swapped.",
    "last": "The last slot that was swapped.",
    "null_rate": "The same rate with the donors shuffled, which is what a mere disturbance would give.",
    "p_value": "The share of those shuffles that do at least as well as the true donors.",
}


@dataclass(frozen=True)
class Readable(Trial):
    kind = "readable"
    value: str
    slot: int
    pair: int
    correct: bool


@dataclass(frozen=True)
class Operands(Trial):
    """The predicted answer is `given * factor + offset`; the recipient's has `own` for `given`."""

    kind = "pair"
    value: str
    donor: str
    pair: int
    own: int
    given: int
    factor: int
    offset: int


@dataclass(frozen=True)
class Swap(Trial):
    kind = "swap"
    value: str
    donor: str
    first: int
    last: int
    outcome: Outcome


def pair_for(number: int, story: Story, value: str, kind: str, seed: int) -> StoryPair | None:
    """None where no such donor exists: 13 * 7, for one, is the only way to 91."""
    total, result = story.values[:2]
    addends = [
        Story(story.wording, a, b, story.c, story.d)
        for a, b in product(ADDENDS, ADDENDS)
        if {a, b} != {story.a, story.b}
    ]
    other_sums = [donor for donor in addends if donor.a + donor.b != total]
    others = [c for c in MULTIPLIERS if c != story.c]
    sign = 1 if story.d > 0 else -1
    donors = {
        ("sum", "different"): other_sums,
        ("sum", "crossed"): (Story(one.wording, one.a, one.b, c, one.d) for one in other_sums for c in others),
        ("sum", "same"): (donor for donor in addends if donor.values[0] == total),
        ("product", "different"): (replace(story, c=c) for c in others),
        ("product", "crossed"): (replace(story, c=c, d=sign * size) for c in others for size in CHANGES),
        ("product", "same"): (
            replace(donor, c=c) for donor in other_sums for c in others if donor.values[0] * c == result
        ),
    }[value, kind]
    later = {"c": story.c} if value == "sum" else {"d": story.d}
    mix: Callable[[Story], Story] = partial(replace, **later)
    return choose_pair(number, story, donors, mix if kind == "crossed" else None, f"{seed} {value} {kind}")


def swaps(recipient: Rollout, donor: Rollout) -> Iterator[tuple[int, int, Rollout]]:
    """Each run of slots, `first` to `last`, from the donor. Earlier slots stay, and later ones are computed."""
    for first in range(1, recipient.steps + 1):
        shorter = recipient
        for last in range(first, recipient.steps + 1):
            # The swap that ends a slot earlier has the cache of the slots before `last`, which is not computed again.
            writes = [Write(Site("later", last - 1), "shorter"), Write(slot_site(last))]
            shorter = run_arm(recipient, writes, shorter=shorter, donor=donor)
            yield first, last, shorter


def measure(materials: Materials, run: Run) -> Trials:
    seed = materials.settings.seed
    told = stories.stories("test", materials.settings.pairs, seed, steps=3)

    def batch(rows: list[int]) -> Trials:
        recipient = materials.rollout([told[row].problem for row in rows])
        own = next(changed for _, last, changed in swaps(recipient, recipient) if last == 2)
        yield check_reproduces("swapping in a run's own slots changes nothing", own, recipient)
        outputs = slots_of(recipient, before_projector=True)
        for step, (value, candidates) in enumerate(CANDIDATES.items()):
            choices = materials.candidate_scores(candidates, outputs).argmax(-1).tolist()
            for row, chosen in zip(rows, choices, strict=True):
                for slot, choice in enumerate(chosen, 1):
                    yield Readable(value, slot, row, candidates[choice] == told[row].values[step])
            for kind in PREDICTED:
                pairs = [pair_for(row, told[row], value, kind, seed) for row in rows]
                # A recipient without a donor stands in for one, to keep its row of the batch.
                donors = [(pair.donor if pair else told[row]).problem for pair, row in zip(pairs, rows, strict=True)]
                runs = PairRuns(
                    [pair.problems if pair else None for pair in pairs], recipient, materials.rollout(donors)
                )
                yield from runs.solved
                yield from (Operands(value, kind, pair.number, *_operands(pair, value)) for pair in pairs if pair)
                for first, last, changed in swaps(recipient, runs.donor):
                    yield from (Swap(value, kind, first, last, outcome) for outcome in runs.outcomes(changed))

    return worst_checks(materials.in_batches(run, "slots", [story.problem for story in told], batch, copies=2))


def _operands(pair: StoryPair, value: str) -> tuple[int, int, int, int]:
    total, c, d = pair.recipient.values[0], pair.recipient.c, pair.recipient.d
    return (total, pair.donor.values[0], c, d) if value == "sum" else (c, pair.donor.c, total, d)


def permutation_null(pairs: list[Row], answers: list[list[str]]) -> list[Row]:
    """For each list of the pairs' answers: the hits on the prediction, beside those of shuffled donors.

    Donors are shuffled only among recipients with the same own operand. A shuffled prediction is then never
    the recipient's answer, and is as likely as the true one if a swap merely disturbs the model.
    """
    own, given, factor, offset = (
        np.array([pair[key] for pair in pairs]) for key in ("own", "given", "factor", "offset")
    )
    shuffles, rng = np.tile(given, (PERMUTATIONS, 1)), generator(0, "permutation null")
    for stratum in np.unique(own):
        shuffles[:, own == stratum] = rng.permuted(shuffles[:, own == stratum], axis=1)
    rows = []
    for texts in answers:
        implied = (np.array([as_number(text) or "nan" for text in texts], dtype=float) - offset) / factor
        hits, null = int((implied == given).sum()), (implied == shuffles).sum(1)
        p_value = (1 + int((null >= hits).sum())) / (1 + PERMUTATIONS)
        rows.append(rate(hits, len(pairs)) | {"null_rate": float(null.mean()) / len(pairs), "p_value": p_value})
    return rows


def _null_table(trials: list[Row]) -> list[Row]:
    table = []
    for key, swapped in group(select(trials, kind="swap"), ["value", "donor"]):
        if key["donor"] == "same":
            continue
        pairs = {row["pair"]: row for row in select(trials, kind="pair", **key)}
        for subset, members in subsets(swapped):
            if runs := group(members, ["first", "last"]):
                answers = [[row["answer"] for row in rows] for _, rows in runs]
                found = permutation_null([pairs[row["pair"]] for row in runs[0][1]], answers)
                labels = {"subset": subset, "outcome": PREDICTED[key["donor"]]}
                table += [key | span | labels | row for (span, _), row in zip(runs, found, strict=True)]
    return table


def used_slot(null: list[Row], kept: list[Row]) -> Row | None:
    """The single slot with the most hybrids, of those that beat the null at 5% over all the slots.

    A copy of an operand gives hybrids too, so a same-value donor must also leave the answer as it was (`kept`).
    """
    single = [row for row in null if row["first"] == row["last"]]
    steady = {row["first"] for row in kept if row["first"] == row["last"] and (row["rate"] or 0) >= KEPT_SHARE}
    beyond = [row for row in single if row["p_value"] * len(single) <= 0.05 and row["first"] in steady]
    return max(beyond, key=lambda row: row["rate"], default=None)


def analyse(trials: list[Row]) -> Report:
    table = intervention_table(select(trials, kind="swap"), ["value", "donor", "first", "last"])
    readable = rate_table(select(trials, kind="readable"), ["value", "slot"])
    has_pairs = all(row["total"] for row in table if row["donor"] != "same")
    subset = "jointly_correct" if has_pairs else "all"
    predicted = [row for row in select(table, subset=subset) if row["outcome"] == PREDICTED[row["donor"]]]
    single = [row | {"slot": row["first"]} for row in predicted if row["first"] == row["last"]]

    null, sentences = _null_table(trials), []
    summary: Row = {}
    for value in CANDIDATES:
        read = max(select(readable, value=value), key=lambda row: row["rate"])
        kept = select(table, value=value, donor="same", subset="jointly_correct", outcome="recipient")
        used = used_slot(select(null, value=value, donor="crossed", subset="jointly_correct"), kept)
        summary |= {f"{value}_readable_slot": read["slot"], f"{value}_used_slot": used["first"] if used else None}
        effect = "no single slot both beats shuffled donors on hybrid answers and passes the same-value control"
        if used:
            effect = (
                f"slot {used['first']} alone gives the hybrid answer most often, in {in_words(used)} against "
                f"{percent(used['null_rate'])} for shuffled donors"
            )
        sentences.append(f"The {value} is most readable at slot {read['slot']} ({percent(read['rate'])}); {effect}.")
    finding = " ".join(sentences) if has_pairs else "For some kind of donor, no pair is jointly correct."
    text = (
        f"{finding}\nA problem is (a + b) * c + d, so its sum and its product are intermediate values. A value is "
        "readable at a slot if the model's output layer picks it there among the possible values. It is used there if "
        "a swap of that slot alone gives the hybrid answer: the donor's value, taken through the recipient's later "
        "steps. The donor's own answer would prove less, since it also comes out of slots that hold any later value. A "
        "donor with the same value should leave the answer alone. Later slots are recomputed after a swap. The table's "
        f"p-values are not corrected for the number of tests. The figures show {subset.replace('_', ' ')} pairs."
    )
    names = {
        "different": "another value: donor's answer",
        "crossed": "used: hybrid answer",
        "same": "same-value donor: answer kept",
    }
    curves = [row | {"curve": "readable"} for row in readable]
    curves += [row | {"curve": names[row["donor"]]} for row in single]
    runs = [
        row | {"panel": f"{row['value']}, {kind} donor: {outcome_label(row['outcome'])}"}
        for kind in PREDICTED
        for row in select(predicted, donor=kind)
    ]
    drawn = {
        "slots": figures.lines(curves, "slot", series="curve", panel="value", ylabel="share of problems"),
        "slot_runs": figures.heat_map(runs, "last", "first", panel="panel", label="share of pairs", axis_labels=RUNS),
    }
    tables = {"slot_readability": readable, "slot_swaps": table, "slot_null": null}
    headline = [row for row in predicted if row["first"] == row["last"] and row["donor"] == "crossed"]
    uses = [f"the {value} at slot {slot}" for value in CANDIDATES if (slot := summary[f"{value}_used_slot"])]
    answer = (
        f"The model uses {listed(uses)}." if uses else "No single slot is shown to hold a value that the model uses."
    )
    groups = _groups(trials)
    section = Section("Readable beside used", text, drawn, tables, answer, TERMS, trials=groups)
    title, opening = "In which slot is each intermediate value used?", Opening(example=_example(groups))
    return Report(title, f"{answer}\n{finding}", summary, [section], headline, opening)


def _example(groups: list[TrialGroup]) -> WorkedPair | None:
    """One donor with another product and another last operand, swapped in at each single slot."""
    single = [one for one in groups if one.arm == "product, crossed donor" and one.step.startswith("slot ")]
    trials = [trial | {"arm": one.step} for one in single for trial in one.trials]
    labels = {one.step: f"Only {one.step} is replaced by the donor's." for one in single}
    swap = (
        "One slot is swapped, and the loop goes on. If the model then uses the donor's product, it gives the hybrid "
        "answer: that product with the recipient's last number added or taken away."
    )
    return worked_pair(trials, single[0].pairs if single else {}, swap, labels, "answer")


def _groups(trials: list[Row]) -> list[TrialGroup]:
    """A pair has other questions for each value and kind of donor. They are stored just before its operands."""
    texts: dict[tuple[str, str], dict[int | str, PairText]] = defaultdict(dict)
    latest: dict[int, Row] = {}
    for row in trials:
        if row["kind"] == "solved":
            latest[row["pair"]] = row
        elif row["kind"] == "pair" and row["pair"] in latest:
            texts[row["value"], row["donor"]][row["pair"]] = questions_of(latest[row["pair"]])
    groups = []
    for key, rows in group(select(trials, kind="swap"), ["value", "donor", "first", "last"]):
        value, donor, first, last = key.values()
        slots = f"slot {first}" if first == last else f"slots {first} to {last}"
        groups.append(TrialGroup(f"{value}, {donor} donor", slots, PREDICTED[donor], rows, texts[value, donor]))
    return groups

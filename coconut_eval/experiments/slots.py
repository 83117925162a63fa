"""Where is each intermediate value used? Swap each run of slots, and let the loop go on from there.

Problems are `(a+b)*c+d`, so both the sum and the product are intermediate. For each value there are three
donors:

- `different`: only that step's operands differ. The prediction is the donor's answer.
- `crossed`: the next step's operand differs too. The prediction is the hybrid: the donor's value through
  the recipient's later steps, which a finished answer in the slots cannot give.
- `same`: other operands with the same value. The answer should stay.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement, product

import numpy as np

from coconut_eval import loop, stories
from coconut_eval.experiments.conflict import NO_PAIR, check_reproduces
from coconut_eval.pairs import Clean, Pair, choose_pair
from coconut_eval.problems import as_number
from coconut_eval.stories import ADDENDS, CHANGES, MULTIPLIERS, SUMS, Story
from coconut_eval.study import Study
from rlt.causal.checks import worst_checks
from rlt.causal.outcomes import intervention_table, subsets
from rlt.causal.rates import in_words, rate, rate_table
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select
from rlt.runs.run import Run
from rlt.seeding import generator

CANDIDATES = {"sum": list(SUMS), "product": sorted({total * c for total, c in product(SUMS, MULTIPLIERS)})}
PREDICTED = {"different": "donor", "crossed": "hybrid", "same": "recipient"}
PERMUTATIONS = 999
KEPT_SHARE = 0.9


def pair_for(number: int, story: Story, value: str, kind: str, seed: int) -> Pair | None:
    """None where no such donor exists: 13 * 7, for one, is the only way to 91."""
    total, result = story.values[:2]
    addends = [replace(story, a=a, b=b) for a, b in product(ADDENDS, ADDENDS) if {a, b} != {story.a, story.b}]
    other_sums = [donor for donor in addends if donor.values[0] != total]
    others = [c for c in MULTIPLIERS if c != story.c]
    sign = 1 if story.d > 0 else -1
    donors = {
        ("sum", "different"): other_sums,
        ("sum", "crossed"): (replace(donor, c=c) for donor in other_sums for c in others),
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


def swap(study: Study, recipient: Clean, source: Clean, first: int, last: int) -> tuple[loop.State, loop.Slots]:
    """Slots `first` to `last` come from `source`; earlier ones stay, and later ones are computed."""
    network = study.model.network
    state, _ = loop.advance(network, recipient.states[first - 1], source.slots[:, first - 1 : last])
    return loop.think(network, state, study.model.latents, first=last + 1)


def measure(study: Study, run: Run) -> list[Row]:
    settings, latents = study.settings, study.model.latents
    recipients = stories.stories("test", settings.pairs, settings.seed, steps=3)

    def batch(rows: list[int]) -> list[Row]:
        members = [recipients[row] for row in rows]
        recipient = study.clean([story.problem for story in members])
        own, _ = swap(study, recipient, recipient, 1, latents // 2)
        trials = [check_reproduces("swapping in a run's own slots changes nothing", own, recipient.states[-1])]
        for step, (value, candidates) in enumerate(CANDIDATES.items()):
            choices = study.candidate_scores(candidates, recipient.slots).argmax(-1).tolist()
            trials += [
                {
                    "kind": "readable",
                    "value": value,
                    "slot": slot,
                    "pair": row,
                    "correct": candidates[choice] == story.values[step],
                }
                for row, story, chosen in zip(rows, members, choices, strict=True)
                for slot, choice in enumerate(chosen, 1)
            ]
            for kind in PREDICTED:
                pairs = [
                    pair_for(row, story, value, kind, settings.seed) for row, story in zip(rows, members, strict=True)
                ]
                trials += _swap_every_run(study, recipient, members, pairs, {"value": value, "donor": kind})
        return trials

    return worst_checks(study.in_batches(run, "slots", [story.problem for story in recipients], batch, copies=2))


def _swap_every_run(
    study: Study, recipient: Clean, members: list[Story], pairs: list[Pair | None], key: Row
) -> list[Row]:
    # A recipient without a donor stands in for one, to keep its row of the batch, and gives no trial.
    donor = study.clean([(pair.donor if pair else story).problem for pair, story in zip(pairs, members, strict=True)])
    recipient.require_aligned(donor)
    kept = [
        (row, pair, pair.solved(recipient.solutions[row], donor.solutions[row]))
        for row, pair in enumerate(pairs)
        if pair
    ]
    trials = [{"kind": "pair"} | key | {"pair": pair.number} | _operands(pair, key["value"]) for _, pair, _ in kept]
    for first, last in combinations_with_replacement(range(1, study.model.latents + 1), 2):
        solutions = study.model.answer(*swap(study, recipient, donor, first, last), study.settings.max_new_tokens)
        site = {"kind": "swap"} | key | {"first": first, "last": last}
        trials += [site | pair.trial(solutions[row], solved) for row, pair, solved in kept]
    return trials


def _operands(pair: Pair, value: str) -> Row:
    """The predicted answer is `given * factor + offset`; the recipient's has `own` for `given`."""
    total, c = pair.recipient.values[0], pair.recipient.c
    own, given, factor = (total, pair.donor.values[0], c) if value == "sum" else (c, pair.donor.c, total)
    return {"own": own, "given": given, "factor": factor, "offset": pair.recipient.d}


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
    for key, swaps in group(select(trials, kind="swap"), ["value", "donor"]):
        if key["donor"] == "same":
            continue
        pairs = {row["pair"]: row for row in select(trials, kind="pair", **key)}
        for subset, members in subsets(swaps):
            if runs := group(members, ["first", "last"]):
                answers = [[row["answer"] for row in rows] for _, rows in runs]
                found = permutation_null([pairs[row["pair"]] for row in runs[0][1]], answers)
                labels = {"subset": subset, "outcome": PREDICTED[key["donor"]]}
                table += [key | site | labels | row for (site, _), row in zip(runs, found, strict=True)]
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
    qualifies = all(row["total"] for row in table if row["donor"] != "same")
    subset = "jointly_correct" if qualifies else "all"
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
    finding = " ".join(sentences) if qualifies else f"{NO_PAIR} for some kind of donor, so the slot swaps show nothing."
    text = (
        f"{finding} Readable: direct unembedding picks the value among its candidates. Used: a swap of that "
        "slot alone gives the hybrid answer, when the donor's next operand differs too. The answer of a "
        "donor that differs in the value alone also comes out of slots that hold any later value. A donor "
        "with the same value should leave the answer alone. Later slots are recomputed after a swap. The "
        "table's p-values are not corrected for the number of runs. The figures show "
        f"{subset.replace('_', ' ')} pairs."
    )
    names = {
        "different": "one value differs: donor's answer",
        "crossed": "used: hybrid answer",
        "same": "same-value donor: answer kept",
    }
    curves = [row | {"curve": "readable"} for row in readable] + [
        row | {"curve": names[row["donor"]]} for row in single
    ]
    runs = [
        row
        | {
            "panel": f"{row['value']}, {row['donor']} donor: {row['outcome']} answer",
            "first_slot": row["first"],
            "last_slot": row["last"],
        }
        for kind in PREDICTED
        for row in select(predicted, donor=kind)
    ]
    drawn = {
        "slots": figures.lines(curves, "slot", series="curve", panel="value", ylabel="share of problems"),
        "slot_runs": figures.heat_map(runs, "last_slot", "first_slot", panel="panel", label="share of pairs"),
    }
    tables = {"slot_readability": readable, "slot_swaps": table, "slot_null": null}
    headline = [row for row in predicted if row["first"] == row["last"] and row["donor"] == "crossed"]
    return Report("slot swaps", finding, summary, [Section("Readable beside used", text, drawn, tables)], headline)

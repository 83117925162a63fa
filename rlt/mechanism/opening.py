"""The opening of a report on pairs of prompts: the pairs in words, one of them worked through, and the loop."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from toolz import groupby

from rlt.causal.outcomes import outcome_rate
from rlt.mechanism.bench import by_alignment, shown_subset
from rlt.mechanism.steps import in_words as step_in_words
from rlt.mechanism.steps import swap_axis
from rlt.reporting import glossary
from rlt.reporting.diagram import Effect
from rlt.reporting.opening import INTERCHANGE, opening_of, worked_pair
from rlt.reporting.parts import Opening, PairText, WorkedPair
from rlt.reporting.sites import site_in_words
from rlt.runs.files import Row
from rlt.runs.results import select

MOST_TOPICS = 6  # that are named
ROLE_OF_ARM = {"state": "carried", "injection": "reread"}
PATCHING = (
    "The model runs on a pair of prompts that have different answers. Then one of them, the recipient, runs again, but "
    "one value inside the model is taken from the run of the other, the donor. This is called a swap or a patch. The "
    "more it moves the output to the donor's answer, the more the model uses that value. A pair is jointly correct if "
    "the model solves both prompts with nothing patched."
)
READING = (
    "The model runs on pairs of prompts that have different answers. One prompt of each pair is called the recipient, "
    "and the other the donor. A pair is jointly correct if the model solves both."
)


def pair_texts(trials: list[Row]) -> dict[int | str, PairText]:
    return {row["pair"]: PairText.of(row) for row in select(trials, kind="pair")}


def opening(trials: list[Row], plan: Row, arms: Mapping[str, str]) -> Opening:
    kinds, pairs = groupby("kind", trials), pair_texts(trials)
    described = [*kinds.get("described", []), *kinds.get("loop", []), _task(kinds["pair"], plan)]
    if "intervention" not in kinds:
        method = PATCHING if kinds.keys() & {"patch", "subspace"} else READING
        return opening_of(described, method, _without_swaps(kinds, plan, pairs))

    swaps, axis = by_alignment(kinds["intervention"])[0], swap_axis(plan)
    steps = sorted({row[axis] for row in select(swaps, arm="identity")})
    middle = [row for row in swaps if row[axis] == steps[len(steps) // 2] and row["arm"] != "attenuation"]
    place = step_in_words(middle[0], plan)
    labels = {row["arm"]: glossary.arm_meaning(row["arm"], arms) or row["arm"] for row in middle}
    labels |= {"identity": "Nothing is swapped.", "all_channels": "Every channel is replaced by the donor's."}
    swap = f"The model runs on the recipient, and the swap is made {place}. Then the loop runs on to its end."
    example = worked_pair(middle, pairs, swap, labels, "output")
    effects = {name: effect for loop in kinds.get("loop", []) for name, effect in channel_effects(middle, loop).items()}
    return opening_of(described, INTERCHANGE, example, effects, f"{place} and over {shown_subset(middle)[1]}")


def channel_effects(swaps: list[Row], loop: Row) -> dict[str, Effect]:
    """From the arms that swap one channel: by its name, or by a role that no other channel has."""
    subset, effects = shown_subset(swaps)[0], {}
    counted = groupby("arm", (row for row in swaps if subset == "all" or row["jointly_correct"]))
    for arm, rows in counted.items():
        channels = [
            name for name, role in loop["roles"].items() if role == ROLE_OF_ARM.get(arm) or arm == f"only {name}"
        ]
        if len(channels) == 1:
            effects[channels[0]] = Effect(outcome_rate(rows, "donor"))
    return effects


def _task(pairs: list[Row], plan: Row) -> Row:
    tested = select(pairs, split="test", model=plan["model"])
    topics = [f"\u201c{topic}\u201d" for topic, _ in Counter(row["topic"] for row in tested).most_common()]
    named = [*topics[:MOST_TOPICS], "others"] if len(topics) > MOST_TOPICS else topics
    text = f"The results are on {glossary.counted(len(tested), 'pair')} of prompts"
    text += f", on the topics {glossary.listed(named)}." if len(topics) > 1 else "."
    return {"kind": "described", "heading": "The task", "text": text}


def _without_swaps(kinds: Mapping[str, list[Row]], plan: Row, pairs: Mapping[int | str, PairText]) -> WorkedPair | None:
    """The pair under the strongest change that the run tested, or else with nothing changed."""
    own = {kind: select(rows, model=plan["model"]) for kind, rows in kinds.items()}
    clean = [
        row | {"arm": "identity", "outcome": "recipient" if row["recipient_correct"] else "other"}
        for row in select(own["pair"], split="test")
    ]
    changed, label = _main_change(own, plan["step_name"])
    labels = {"identity": "Nothing is changed.", "changed": label}
    rows = [row | {"output": row["recipient_output"]} for row in clean]
    if changed:
        tested = {row["pair"] for row in changed}
        rows = [row for row in rows if row["pair"] in tested] + [row | {"arm": "changed"} for row in changed]
    example = worked_pair(rows, pairs, "The model runs on the recipient.", labels, "output")
    if not (example and changed):
        return example
    # These experiments record whose token came out at the first place where the two answers differ.
    clean_run, changed_run = example.answers
    expected = {"recipient": example.pair.recipient_answer, "donor": example.pair.donor_answer}
    changed_run = changed_run._replace(answer=expected.get(changed_run.outcome, "another token"))
    swap = f"{example.swap} A changed run is judged at the first token in which the two answers differ."
    return replace(example, swap=swap, answers=[clean_run, changed_run])


def _main_change(own: Mapping[str, list[Row]], step_name: str) -> tuple[list[Row], str]:
    if rows := select(own.get("head", []), purpose="chosen"):
        place = f"The output of heads {rows[0]['heads']} of {site_in_words(rows[0]['site'], step_name)}"
        return rows, f"{place} is the donor's, at every position."
    if rows := select(own.get("edit", []), split="test", arm="add"):
        return rows, f"{glossary.ARMS['add']} The site is {site_in_words(rows[0]['site'], step_name)}."
    if rows := select(own.get("subspace", []), split="test", arm="full"):
        return rows, "The whole vector in which the subspace is searched for is the donor's."
    by_site = groupby("site", select(own.get("patch", []), position="changed"))
    if by_site:
        site = list(by_site)[len(by_site) // 2]
        return by_site[site], f"At {site_in_words(site, step_name)}, the tokens that differ get the donor's values."
    return [], ""

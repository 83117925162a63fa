"""Does the answer follow the state or the input, and for how many steps does the state hold out?

Two arms set them against each other. In `state` the state is the donor's and the input the recipient's;
in `injection` it is the other way round. Only jointly correct pairs count. Where a model rereads more than
its injection, the arm `input` swaps all of that, and stands in its place.
"""

from statistics import fmean

from rlt.causal.outcomes import outcome_rate
from rlt.causal.rates import in_words, mean_interval, too_few
from rlt.reporting.glossary import counted
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, select

WHOSE = {
    "state": {"state": "donor", "input": "recipient"},
    "injection": {"state": "recipient", "input": "donor"},
    "input": {"state": "recipient", "input": "donor"},
}
SWAPS = {"state": "the state is swapped", "injection": "the injection is swapped", "input": "the input is swapped"}
METHOD = (
    "The state is what the loop carries from step to step, and the input is what it rereads at every step. Each arm "
    "takes one of them from the donor, so that the two point to different answers. The state's answer is the correct "
    "one for the prompt that the state came from, and likewise for the input."
)


def memory(trials: list[Row]) -> Row:
    """A pair's memory is the number of steps after a swap through which the state's answer lasts.

    It is counted from the latest onset back to the first failure, and averaged over the pair's arms.
    `censored` counts the pairs that never failed, whose true memory may be longer.
    """
    lasted, groups, censored = [], [], 0
    for _, of_pair in group(trials, ["pair"]):
        spans = []
        for key, rows in group((row for row in of_pair if row["step"] > 0), ["arm"]):
            outcomes = [row["outcome"] for row in sorted(rows, key=lambda row: row["remaining"])]
            follows_state = [outcome == WHOSE[key["arm"]]["state"] for outcome in outcomes]
            spans.append(([*follows_state, False].index(False), len(rows)))
        lasted.append(fmean(span for span, _ in spans))
        groups.append(of_pair[0].get("group"))
        censored += any(span == most for span, most in spans)
    low, high = mean_interval(lasted, groups)
    return {"pairs": len(lasted), "memory": fmean(lasted), "low": low, "high": high, "censored": censored}


def conflict_table(trials: list[Row]) -> list[Row]:
    return [
        key | {"follows": channel} | outcome_rate(rows, outcome)
        for key, rows in group(trials, ["arm", "step", "remaining"])
        for channel, outcome in WHOSE[key["arm"]].items()
    ]


def section(trials: list[Row], unit: str = "recurrence") -> tuple[Section, Row]:
    """The verdict is taken at the middle onset, and needs a majority, by its interval, in every arm."""
    title = "State or input"
    unknown = dict.fromkeys(("follows", "memory", "memory_low", "memory_high"))
    arms = ("state", "input" if select(trials, kind="intervention", arm="input") else "injection")
    trials = [row for row in select(trials, kind="intervention", jointly_correct=True) if row["arm"] in arms]
    trials = [row for row in trials if row.get("aligned", True)]  # both arms must have the same pairs
    if not any(row["step"] for row in trials):
        reason = (
            f"With one {unit} no state is carried." if trials else "No pair is jointly correct and of equal length."
        )
        return Section(title, reason, answer="Whether the answer follows the state or the input is not known."), unknown
    conflict, depth = conflict_table(trials), trials[0]["step"] + trials[0]["remaining"]
    middle = select(conflict, step=depth // 2)
    winners = [c for c in ("input", "state") if all(row["low"] > 0.5 for row in select(middle, follows=c))]
    by_arm = [key | memory(rows) for key, rows in group(trials, ["arm"])]
    overall = {"arm": "both"} | memory(trials) if len(by_arm) > 1 else by_arm[0]
    curves = [row | {"swap": SWAPS[row["arm"]], "whose": f"the {row['follows']}'s answer"} for row in conflict]
    labels: Row = {"xlabel": f"{unit}s run before the swap", "ylabel": "share of pairs, with 95% interval"}
    figure = figures.lines(curves, "step", series="whose", panel="swap", **labels)
    summary = {"follows": winners[0] if winners else "undecided", "memory": overall["memory"]}
    summary |= {"memory_low": overall["low"], "memory_high": overall["high"]}
    tables = {"conflict": conflict, "memory": [*by_arm, overall] if len(by_arm) > 1 else by_arm}
    text = f"{_in_words(middle, overall, depth, unit)}\n{METHOD}"
    answer = _answer(winners, middle, depth, unit)
    if winners != ["state"] and (late := _held_by_state(conflict)):
        answer += f" If that happens with at most {counted(late, unit)} left, it follows the state."
    return Section(title, text, {"conflict": figure}, tables, answer), summary


def _held_by_state(conflict: list[Row]) -> int:
    """Up to how many remaining steps the state has a majority, by its interval, in every arm."""
    steps = 0
    while rows := select(conflict, follows="state", remaining=steps + 1):
        if any(row["low"] <= 0.5 for row in rows):
            break
        steps += 1
    return steps


def _answer(winners: list[str], middle: list[Row], depth: int, unit: str) -> str:
    when = (
        "When the state that the model carries and the input that it rereads are made to disagree, after "
        f"{depth // 2} of {depth} {unit}s,"
    )
    if too_few(middle[0]):
        return "There are too few pairs to say whether state or input wins."
    return f"{when} the answer follows the {winners[0]}." if winners else f"{when} neither clearly wins."


def _in_words(middle: list[Row], overall: Row, depth: int, unit: str) -> str:
    arm = "state" if select(middle, arm="state") else middle[0]["arm"]
    rates = {row["follows"]: in_words(row) for row in select(middle, arm=arm)}
    interval = "one pair, so no interval"
    if overall["low"] is not None:
        interval = f"95% interval {overall['low']:.2f} to {overall['high']:.2f}"
    text = (
        f"When {SWAPS[arm]} with {depth - depth // 2} of {depth} {unit}s left, "
        f"the input's answer comes out in {rates['input']} jointly correct pairs, and the state's in "
        f"{rates['state']}. "
        f"The state's memory is {overall['memory']:.2f} {unit}s ({interval}): on average, its answer still comes "
        f"out if the swap is made that many {unit}s before the end, or later."
    )
    if overall["censored"]:
        text += f" That is a lower bound: in {overall['censored']} pairs the state won however early the swap was made."
    return text

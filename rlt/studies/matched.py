"""`study=matched`: when the carried state and the input disagree, which wins, and for how many steps?"""

from statistics import fmean

from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select
from rlt.studies.spread import checks, drawn, each_seed, spread

GATE = 0.95
# For the RLT, the input is the prefix as its encoder offers it to later tokens. A GRU cannot reread.
ARMS = {"output_state": "state", "all_encoder": "input"}
MATCHING = (
    "The same task and number of examples, with each model's own supervision and its own test pairs. Coconut and "
    "Huginn never train on a test program; the RLT and the GRU have trained on about 8% of all programs of length 8."
)
TITLES = {"state": "the donor's state, once", "input": "the donor's input, from then on"}


def analyse(trials: list[Row]) -> Report:
    models = _models(trials)
    passed = {(row["condition"], row["seed"]) for row in models if row["accuracy"] >= GATE}
    rows = [
        row | {"arm": ARMS[row["arm"]], "remaining": row["length"] - row["step"]}
        for row in select(trials, kind="positions")
        if row["arm"] in ARMS
    ] + [row for row in select(trials, kind="interventions") if _is_conflict(row)]
    rows = sorted(select(rows, outcome="donor"), key=lambda row: row["remaining"])
    counted = [row for row in select(rows, subset="jointly_correct") if (row["condition"], row["seed"]) in passed]
    table = spread(counted, ["condition", "arm", "remaining"])
    headline = [_verdict(members, table) for _, members in group(models, ["condition"])]
    curves = [
        row | {"steps after the swap": row["remaining"], "swap": TITLES[arm]}
        for arm in TITLES
        for model in headline
        for row in drawn(select(table, arm=arm, condition=model["model"]))
    ]
    pictures = {}
    if curves:
        pictures["matched"] = figures.lines(
            curves,
            "steps after the swap",
            series="swap",
            panel="condition",
            ylabel="donor answers",
            columns=4,
        )
    text = (
        "A step is a token for the RLT and the GRU, a latent slot for Coconut and a recurrence for Huginn. Curves "
        f"are means, with the range, over seeds with at least {percent(GATE)} accuracy, on jointly correct pairs. "
        "state_holds is the most steps for which the donor's state has given most answers at every distance, and "
        "input_needs the fewest after which the donor's input does. The RLT's input is its encoder's view of the "
        "prefix; a GRU has none."
    )
    tables = {
        "matched": headline,
        "matched_spread": table,
        "swaps": each_seed(rows, ["arm", "step", "remaining", "subset"]),
    }
    sections = [
        Section("State against input", text, pictures, tables),
        Section(
            "The models",
            MATCHING,
            tables={"models": models},
        ),
        checks(trials),
    ]
    summary = {
        f"{row['model']}/{key}": row[key] for row in headline for key in ("winner", "state_holds", "input_needs")
    }
    return Report("State or input: which wins?", " ".join(map(_sentence, headline)), summary, sections, headline)


def _is_conflict(row: Row) -> bool:
    """Huginn's state before its first recurrence is noise that the pair shares, so nothing disagrees there."""
    return "remaining" in row and row["arm"] in TITLES and (row["model"], row["step"]) != ("huginn", 0)


def _models(trials: list[Row]) -> list[Row]:
    models = []
    for key, summaries in group(select(trials, kind="summary"), ["condition", "seed"]):
        known = {name: value for summary in summaries for name, value in summary.items()}
        about = {name: known[name] for name in ("parameters", "examples", "supervision")}
        models.append(key | about | {"accuracy": known.get("accuracy", known.get("baseline_accuracy"))})
    return models


def _verdict(seeds: list[Row], table: list[Row]) -> Row:
    name = seeds[0]["condition"]
    state, given = (
        {row["remaining"]: row["mean_rate"] > 0.5 for row in select(table, condition=name, arm=arm) if row["seeds"]}
        for arm in TITLES
    )
    holds = max((n for n in state if all(won for m, won in state.items() if m <= n)), default=None)
    needs = min((n for n, won in given.items() if won), default=None)
    winner = None  # decided at the greatest distance
    if state:
        by_state, by_input = state[max(state)], bool(given) and given[max(given)]
        winner = "state" if by_state and not by_input else "input" if by_input and not by_state else "neither alone"
    return {
        "model": name,
        "parameters": seeds[0]["parameters"],
        "examples": seeds[0]["examples"],
        "seeds": len(seeds),
        "capable": sum(row["accuracy"] >= GATE for row in seeds),
        "accuracy_rate": fmean(row["accuracy"] for row in seeds),
        "winner": winner,
        "state_holds": holds,
        "input_needs": needs,
        "steps_tested": max(state, default=None),
    }


def _sentence(row: Row) -> str:
    if row["winner"] is None:
        return f"{row['model']} fails the capability gate, so no conclusion is drawn."
    holds = "gives most answers at no step" if row["state_holds"] is None else f"holds for {row['state_holds']}"
    return f"{row['model']}: {row['winner']} wins after {row['steps_tested']} steps, and a transplanted state {holds}."

"""`study=matched`: when the carried state and the input disagree, which wins, and for how many steps?"""

from itertools import product
from statistics import fmean

from rlt.reporting.glossary import counted, listed
from rlt.reporting.opening import INTERCHANGE
from rlt.reporting.parts import Opening
from rlt.reporting.sheet import Sheet
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select
from rlt.studies.spread import checks, each_seed, spread

GATE = 0.95
# For the RLT, the input is the prefix as its encoder offers it to later tokens. A GRU or an Ouro cannot reread.
ARMS = {"output_state": "state", "all_encoder": "input"}
MATCHING = (
    "All models have the same task and number of examples, and each has its own supervision. Coconut, Huginn and "
    "Ouro never train on a test program, but the RLT and the GRU train on programs drawn from all that there are."
)
TITLES = {"state": "the donor's state, once", "input": "the donor's input, from then on"}
PREFIX, STEPS = "operations at the start in which the pair differs", "steps after the swap"
TERMS = {
    "capable": "How many of the seeds reached the required accuracy.",
    "accuracy_rate": "The mean accuracy over the seeds.",
    "winner": "The side that wins at more sites.",
    "sites": "The number of sites at which the state could be swapped.",
    "state_wins": "The sites at which the donor's state gives most answers.",
    "input_wins": "The sites at which the donor's input gives most answers.",
    "state_holds": "The most steps before the answer at which a swap of the state still wins.",
    "input_needs": "The fewest steps after which a swap of the input wins.",
}


def analyse(trials: list[Row]) -> Report:
    models = _models(trials)
    passed = {(row["condition"], row["seed"]) for row in models if row["accuracy"] >= GATE}
    rows = [
        row | {"arm": ARMS[row["arm"]], "remaining": row["length"] - row["step"]}
        for row in select(trials, kind="positions")
        if row["arm"] in ARMS
    ] + [row for row in select(trials, kind="interventions") if _is_conflict(row)]
    rows = [row | {"differs": _differs(row)} for row in select(rows, outcome="donor")]
    rows.sort(key=lambda row: (row["remaining"], row["differs"]))
    of_capable = [row for row in select(rows, subset="jointly_correct") if (row["condition"], row["seed"]) in passed]
    table = spread(of_capable, ["condition", "arm", "differs", "remaining"])
    headline = [_verdict(members, table) for _, members in group(models, ["condition"])]
    capable = [row["model"] for row in headline if row["winner"]]
    pictures = {"matched": _map(table, capable)} if capable else {}
    text = (
        "A step is a token for the RLT and the GRU, a latent slot for Coconut, and a recurrence for Huginn and Ouro. A "
        "pair differs in some number of operations at its start, and a site is that number with the steps that follow "
        f"the swap. Cells are means over seeds with at least {percent(GATE)} accuracy, on jointly correct pairs; a "
        "model has no site where a cell is hatched. A side wins at a site if swapping it there gives most answers, and "
        "the winner has more sites. The RLT's input is its encoder's view of the prefix. A GRU and an Ouro keep "
        "nothing but their state, so the donor's state must bring the donor's answer in them."
    )
    tables = {
        "matched": headline,
        "matched_spread": table,
        "swaps": each_seed(rows, ["arm", "differs", "step", "remaining", "subset"]),
    }
    sections = [
        Section("State against input", text, pictures, tables, terms=TERMS),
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
    finding, opening = "\n".join([_answer(headline), *map(_sentence, headline)]), Opening({"The method": INTERCHANGE})
    return Report("State or input: which wins?", finding, summary, sections, headline, opening)


def _answer(verdicts: list[Row]) -> str:
    sides = {"state": "the state", "input": "the input", "neither": "neither"}
    found = [
        f"{words} in {listed([row['model'] for row in winning])}"
        for side, words in sides.items()
        if (winning := select(verdicts, winner=side))
    ]
    if not found:
        return "No model reached the required accuracy."
    return f"When a model's state and its input disagree, the side that wins more often is {', and '.join(found)}."


def _is_conflict(row: Row) -> bool:
    """Huginn's state before its first recurrence is noise that the pair shares, so nothing disagrees there."""
    return "remaining" in row and row["arm"] in TITLES and (row["model"], row["step"]) != ("huginn", 0)


def _differs(row: Row) -> int:
    """The length of the prefix in which a pair differs: for a loop over tokens, all that it has read."""
    if "differs" in row:
        return row["differs"]
    # Runs of format 1 may not say. Their Huginn's pairs differ anywhere, and two Coconut slots cover two operations.
    if row["model"] == "huginn":
        return row["step"] + row["remaining"]
    return row["step"] // 2 * 2 + 2 if row["model"] == "coconut" else row["step"]


def _map(table: list[Row], models: list[str]) -> Sheet:
    """A panel for each model and arm, on one grid. A model has no number at a site that it lacks."""
    rates = {(row["condition"], row["arm"], row["differs"], row["remaining"]): row["mean_rate"] for row in table}
    prefixes, steps = (sorted({row[key] for row in table}) for key in ("differs", "remaining"))
    cells = [
        {"panel": f"{model}: {TITLES[arm]}", PREFIX: prefix, STEPS: step, "rate": rates.get((model, arm, prefix, step))}
        for model, arm, prefix, step in product(models, TITLES, prefixes, reversed(steps))
    ]
    return figures.heat_map(cells, PREFIX, STEPS, panel="panel", label="donor answers")


def _models(trials: list[Row]) -> list[Row]:
    models = []
    for key, summaries in group(select(trials, kind="summary"), ["condition", "seed"]):
        known = {name: value for summary in summaries for name, value in summary.items()}
        about = {name: known[name] for name in ("parameters", "examples", "supervision")}
        models.append(key | about | {"accuracy": known.get("accuracy", known.get("baseline_accuracy"))})
    return models


def _verdict(seeds: list[Row], table: list[Row]) -> Row:
    name = seeds[0]["condition"]
    state = [row for row in select(table, condition=name, arm="state") if row["seeds"]]
    given = [row for row in select(table, condition=name, arm="input") if row["seeds"]]
    by_state = [row["remaining"] for row in state if row["mean_rate"] > 0.5]
    by_input = [row["remaining"] for row in given if row["mean_rate"] > 0.5]
    winner = "state" if len(by_state) > len(by_input) else "input"
    if len(by_state) == len(by_input):
        winner = "neither"
    return {
        "model": name,
        "parameters": seeds[0]["parameters"],
        "examples": seeds[0]["examples"],
        "seeds": len(seeds),
        "capable": sum(row["accuracy"] >= GATE for row in seeds),
        "accuracy_rate": fmean(row["accuracy"] for row in seeds),
        "winner": winner if state else None,
        "sites": len(state),
        "state_wins": len(by_state),
        "input_wins": len(by_input) if given else None,
        "state_holds": max(by_state, default=None),
        "input_needs": min(by_input, default=None),
    }


def _sentence(row: Row) -> str:
    if row["winner"] is None:
        return f"{row['model']} falls short of the required accuracy, so no conclusion is drawn."
    holds = f", even {counted(row['state_holds'], 'step')} before the answer" if row["state_holds"] else ""
    given = "it cannot reread its input" if row["input_wins"] is None else f"the input wins at {row['input_wins']}"
    seeds = f"{row['capable']} of {row['seeds']} seeds reach the required accuracy"
    wins = f"the state wins at {row['state_wins']} of {row['sites']} sites{holds}"
    return f"In {row['model']}, where {seeds}, {wins}; {given}."

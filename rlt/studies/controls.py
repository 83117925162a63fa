"""`study=controls`: how long a program does each model learn, when all get the same search for a recipe?"""

from itertools import takewhile

from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select
from rlt.settings import GATE
from rlt.studies.spread import drawn, each_seed, spread, trainings

TERMS = {
    "recipe": "The recipe that the search chose.",
    "trained_to": "The longest length that the curriculum allows.",
    "learned_length": (
        f"The longest tested length up to which the mean accuracy is at least {percent(GATE)}. It is empty if the "
        "shortest falls below that."
    ),
    "accuracy_rate": "The mean accuracy at that length.",
}


def analyse(trials: list[Row]) -> Report:
    tests = select(trials, kind="accuracy", command="rlt.train")
    table = spread(tests, ["condition", "task", "model", "length"])
    recipes = {row["condition"]: row["recipe"] for row in select(trials, kind="candidate", chosen=True)}
    headline = []
    for key, rows in group(table, ["condition", "task", "model"]):
        summary = select(trials, kind="summary", command="rlt.train", condition=key["condition"])[0]
        about = {"task": key["task"], "model": key["model"], "recipe": recipes.get(key["condition"])}
        headline.append(about | {"trained_to": summary["longest"]} | learned(rows))
    figure = figures.lines(
        drawn(table), "length", series="model", panel="task", ylabel="test accuracy", log="x", columns=2
    )
    text = (
        "The means are over all seeds, failures included, and a band is the range over seeds. Short programs are few, "
        "so training has seen most of them."
    )
    tables = {"learned": headline, "accuracy_spread": table, "accuracy": each_seed(tests, ["length"])}
    sections = [Section("Accuracy by length", text, {"accuracy": figure}, tables), trainings(trials)]
    by_task = " ".join(
        f"On {key['task']}: {', '.join(map(_in_words, rows))}." for key, rows in group(headline, ["task"])
    )
    finding = f"These are the longest lengths at which each model keeps {percent(GATE)} accuracy. {by_task}"
    summary = {f"{row['task']}/{row['model']}/learned_length": row["learned_length"] for row in headline}
    return Report("How long a program does each model learn?", finding, summary, sections, headline, terms=TERMS)


def learned(by_length: list[Row]) -> Row:
    in_order = sorted(by_length, key=lambda row: row["length"])
    passed = list(takewhile(lambda row: row["mean_rate"] >= GATE, in_order))
    if not passed:
        return {"learned_length": None, "accuracy_rate": None}
    return {"learned_length": passed[-1]["length"], "accuracy_rate": passed[-1]["mean_rate"]}


def _in_words(row: Row) -> str:
    return f"{row['model']} {row['learned_length'] or 'none'}"

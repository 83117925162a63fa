"""What the reports of studies share: the spread over seeds, and the record of every training."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from rlt.runs.files import Row
from rlt.runs.results import Section, group, percent, select

COUNTS = ("count", "total", "rate", "low", "high")


def spread(rows: Iterable[Row], by: Sequence[str]) -> list[Row]:
    """The mean, least and greatest rate over seeds. Seeds differ, so their counts are not pooled."""
    table = []
    for key, members in group(rows, by):
        rates = [row["rate"] for row in members if row["rate"] is not None]
        row = key | {"seeds": len(rates), "mean_rate": None, "min_rate": None, "max_rate": None}
        if rates:
            row |= {"mean_rate": fmean(rates), "min_rate": min(rates), "max_rate": max(rates)}
        table.append(row)
    return table


def drawn(table: Iterable[Row]) -> list[Row]:
    """A spread as `figures` takes it: the band is the range over seeds."""
    return [row | {"rate": row["mean_rate"], "low": row["min_rate"], "high": row["max_rate"]} for row in table]


def in_words(row: Row) -> str:
    if row["seeds"] < 2 or row["min_rate"] == row["max_rate"]:
        return percent(row["mean_rate"])
    return f"{percent(row['mean_rate'])} ({percent(row['min_rate'])} to {percent(row['max_rate'])})"


def each_seed(rows: Iterable[Row], keys: Sequence[str]) -> list[Row]:
    return [{key: row[key] for key in ("condition", "seed", *keys, *COUNTS)} for row in rows]


def capable(trials: list[Row], command: str) -> list[Row]:
    """The rows of `command` from models with its required accuracy, at the row's own length if it has one."""

    def run(row: Row) -> tuple:
        return row["condition"], row["seed"], row["index"]

    rows = select(trials, command=command)
    gates = {run(row): row["gate"] for row in select(rows, kind="summary", passed_gate=True)}
    rows = [row for row in rows if run(row) in gates]
    weak = {(run(row), row["length"]) for row in select(rows, kind="baseline") if row["rate"] < gates[run(row)]}
    return [row for row in rows if (run(row), row.get("length")) not in weak]


def trainings(trials: list[Row]) -> Section:
    keys = ("condition", "seed", "parameters", "windows", "steps", "examples", "passed_gate")
    rows = [{key: row[key] for key in keys} for row in select(trials, kind="summary", command="rlt.train")]
    gates = []
    for key, members in group(rows, ["condition", "parameters", "windows"]):
        steps = [row["steps"] for row in members]
        passed = sum(row["passed_gate"] for row in members)
        gates.append(
            key | {"seeds": len(members), "passed_gate": passed, "min_steps": min(steps), "max_steps": max(steps)}
        )
    text = (
        "These are all the trainings, also those that missed their required accuracy. An RLT's windows are the "
        "positions that its decoder, its encoder and its cross-attention see. Each run has its own folder and report "
        "under runs/."
    )
    terms = {"passed_gate": "Whether the training, or how many of the seeds, reached the required accuracy."}
    return Section("Trainings", text, tables={"gates": gates, "trainings": rows}, terms=terms)


def checks(trials: list[Row]) -> Section:
    """A tolerance follows the size of the logits, so each row has that of its largest error."""
    checked = [row | {"exact": not row["tolerance"]} for row in select(trials, kind="run_check")]
    rows = []
    for _, members in group(checked, ["condition", "command", "exact"]):
        worst = max(members, key=lambda row: row["error"])
        where = {key: worst[key] for key in ("condition", "command", "tolerance")}
        rows.append(where | {"checks": len(members), "largest_error": worst["error"]})
    return Section(
        "Checks",
        "Every run checked its own controls; one that fails stops the study.",
        tables={"checks": rows},
    )


def failures(section: Section) -> str:
    failed = [
        f"{row['condition']} ({row['seeds'] - row['passed_gate']} of {row['seeds']} seeds)"
        for row in section.tables["gates"]
        if row["passed_gate"] < row["seeds"]
    ]
    if failed:
        return f"These trainings missed their required accuracy: {', '.join(failed)}."
    return "Every training reached its required accuracy."

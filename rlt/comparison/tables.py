"""A comparison's tables: each run's counts, and the mean and range over the seeds of each condition."""

from collections.abc import Sequence

from toolz import dissoc

from rlt.runs.files import Row
from rlt.runs.results import columns, group
from rlt.studies.spread import spread

# These measure what the gate tests, so a mean without the seeds below it would flatter the condition.
ACCURACIES = ("accuracy", "accuracy_by_steps", "baseline", "validation", "jointly_correct", "depth")


def coordinates(rates: Sequence[Row]) -> list[str]:
    return columns(rate["site"] for rate in rates)


def each_run(rates: Sequence[Row], runs: dict[str, Row]) -> list[Row]:
    blank = dict.fromkeys(coordinates(rates))
    return [
        _whose(runs[rate["run"]], runs) | blank | rate["site"] | rate["measured"] | {"below_gate": rate["below_gate"]}
        for rate in rates
    ]


def _whose(run: Row, runs: dict[str, Row]) -> Row:
    trained = any(one["training_seed"] is not None for one in runs.values())
    keys = ("condition", "training_seed", "seed") if trained else ("condition", "seed")
    return {key: run[key] for key in keys}


def over_seeds(rows: Sequence[Row], sites: Sequence[str], mixed: bool) -> list[Row]:
    """Seeds below the gate are counted in `below_gate`. Unless `mixed`, they have rows of their own."""
    table = []
    by = ["condition", *sites] if mixed else ["condition", *sites, "below_gate"]
    for key, members in group(rows, by):
        (row,) = spread(members, ["condition", *sites])
        if len({(one.get("training_seed"), one["seed"]) for one in members}) < len(members):
            raise ValueError(f"a run has several rates at {key}, so there is no mean over its seeds")
        if "recovery" in members[0]:
            row |= _spread_of(members, "recovery")
        counts = ", ".join(f"{one['count']}/{one['total']}" for one in members)
        table.append(row | {"counts": counts, "below_gate": sum(one["below_gate"] for one in members)})
    return table


def _spread_of(rows: Sequence[Row], column: str) -> Row:
    """The mean and range of another column than the rate."""
    (found,) = spread([{"all": True, "rate": row[column]} for row in rows], ["all"])
    return {f"{name}_{column}": found[f"{name}_rate"] for name in ("mean", "min", "max")}


def of_runs(runs: dict[str, Row]) -> list[Row]:
    return [_whose(run, runs) | {"passed_gate": run["passed_gate"], "run": name} for name, run in runs.items()]


def of_summaries(runs: dict[str, Row]) -> list[Row]:
    """Each number in the runs' summaries. Only a training's are averaged across the gate."""
    rows = [
        {"quantity": quantity, "condition": run["condition"], "value": run["numbers"][quantity]}
        | {"failed": run["passed_gate"] is False, "apart": run["passed_gate"] is False and not run["is_training"]}
        for quantity in columns(run["numbers"] for run in runs.values())
        for run in runs.values()
        if quantity in run["numbers"]
    ]
    return [
        dissoc(key, "apart")
        | {"seeds": len(members)}
        | _spread_of(members, "value")
        | {"below_gate": sum(row["failed"] for row in members)}
        for key, members in group(rows, ["quantity", "condition", "apart"])
    ]

"""From finished runs to the trials of a comparison, which hold all that its report needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from toolz import dissoc

from rlt.comparison.finished import Finished
from rlt.mechanism.baseline import failures
from rlt.runs.files import Row
from rlt.runs.provenance import without_home
from rlt.runs.results import columns, select
from rlt.runs.trials import Trial

# A table's columns before `count` say where a rate was measured, except for these. One that is missing here keeps
# seeds from being averaged, and never averages what differs.
MEASURED = ("recovery", "answer_rank", "control_rank", "mean_exit_chance")


@dataclass(frozen=True)
class Compared(Trial):
    kind = "compared"
    run: str
    condition: str
    seed: int
    training_seed: int | None
    passed_gate: bool | None  # none: the command has no gate
    is_training: bool
    numbers: Row  # of its summary
    losses: list[tuple[int, float]]  # by step


@dataclass(frozen=True)
class Rate(Trial):
    kind = "rate"
    run: str
    table: str
    site: Row
    measured: Row
    below_gate: bool


def gather(conditions: Mapping[str, Sequence[Finished]]) -> Iterator[Trial]:
    for label, runs in conditions.items():
        for run in sorted(runs, key=lambda run: (run.training_seed or 0, run.seed)):
            name, summary = without_home(str(run.folder)), run.report.summary
            losses = [(row["step"], row["loss"]) for row in select(run.trials, kind="history") if "loss" in row]
            is_training = run.record["command"].endswith(".train")
            gate, numbers = summary.get("passed_gate"), _numbers(summary)
            yield Compared(name, label, run.seed, run.training_seed, gate, is_training, numbers, losses)
            yield from _rates(run, name)


def _numbers(summary: Row) -> Row:
    """The ends of an interval are left out, since their mean is no interval."""
    numbers = {key: value for key, value in summary.items() if type(value) in (int, float)}
    return {key: value for key, value in numbers.items() if not key.endswith(("_low", "_high"))}


def _rates(run: Finished, name: str) -> Iterator[Rate]:
    summary, tables = run.report.summary, run.report.tables
    gate = summary.get("gate", 0)
    weak_lengths = [row["length"] for row in tables.get("baseline", []) if row["rate"] < gate]
    weak_models = failures(run.trials, gate) if summary.get("control") else {}
    for table, rows in tables.items():
        names = columns(rows)
        if not {"count", "total", "rate"} <= set(names):
            continue
        where = [column for column in names[: names.index("count")] if column not in MEASURED]
        for row in rows:
            site = _comparable({column: row.get(column) for column in where}, table, summary)
            weak = row.get("length") in weak_lengths or row.get("model") in weak_models
            yield Rate(name, table, site, dissoc(row, *where), weak or summary.get("passed_gate") is False)


def _comparable(site: Row, table: str, summary: Row) -> Row:
    """A site without what is only a name: that of the studied model, and that which its steps go by."""
    if "model" in site and site["model"] == summary.get("model"):
        return dissoc(site, "model")
    if table == "depth":
        unit = next(iter(site))
        return {"unit": unit, "steps": site[unit]} | dissoc(site, unit)
    return site

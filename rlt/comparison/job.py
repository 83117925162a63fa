"""`rlt.compare`: read the runs, sort them into conditions, and make a run of the result."""

from collections.abc import Mapping

from rlt.comparison.conditions import Condition, conditions_of, differences, labels
from rlt.comparison.finished import find_runs, read_runs
from rlt.comparison.gathering import gather
from rlt.comparison.report import analyse
from rlt.comparison.settings import CompareSettings, View
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Results
from rlt.runs.run import execute
from rlt.runs.trials import as_rows


def compare(settings: CompareSettings) -> Results:
    if not settings.runs:
        raise ValueError("name the runs to compare, with runs=[FOLDER,FOLDER] or runs=FOLDER_OF_A_SWEEP")
    runs = read_runs(find_runs(settings.runs))
    if other := next((run for run in runs if run.experiment != runs[0].experiment), None):
        raise ValueError(
            f"only runs of one experiment can be compared, but {runs[0].folder} is {runs[0].experiment} and "
            f"{other.folder} is {other.experiment}"
        )
    conditions = conditions_of(runs)
    named = dict(zip(labels(conditions), conditions, strict=True))
    assert len(named) == len(conditions), "two conditions have one label"
    trials = trials_of(named, settings)
    report = analyse(trials)  # before there is a folder, so that a refusal leaves none
    hashes = {"runs": digest(trials)}
    return execute("rlt.compare", settings, lambda _: trials, lambda _: report, label="compare", hashes=hashes)


def trials_of(conditions: Mapping[str, Condition], view: View) -> list[Row]:
    every = list(conditions.values())
    keys = differences(every)
    about = {
        "kind": "comparison",
        "experiment": every[0].runs[0].experiment,
        "differences": keys,
        "view": view.model_dump(include=set(View.model_fields)),
    }
    described = [
        {"kind": "condition", "condition": label, "runs": len(one.runs)} | {key: one.settings.get(key) for key in keys}
        for label, one in conditions.items()
    ]
    return [about, *described, *as_rows(gather({label: one.runs for label, one in conditions.items()}))]

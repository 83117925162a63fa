"""`rlt.compare`: read the runs, sort them into conditions, and make a run of the result."""

from collections.abc import Mapping, Sequence

from rlt.comparison.conditions import conditions_of, differences, labels
from rlt.comparison.finished import Finished, find_runs, read_runs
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
    named, keys = dict(zip(labels(conditions), conditions, strict=True)), differences(conditions)
    assert len(named) == len(conditions), "two conditions have one label"
    differing = {label: {key: one.settings.get(key) for key in keys} for label, one in named.items()}
    trials = trials_of({label: one.runs for label, one in named.items()}, differing, settings)
    report = analyse(trials)  # before there is a folder, so that a refusal leaves none
    hashes = {"runs": digest(trials)}
    return execute("rlt.compare", settings, lambda _: trials, lambda _: report, label="compare", hashes=hashes)


def trials_of(conditions: Mapping[str, Sequence[Finished]], differing: Mapping[str, Row], view: View) -> list[Row]:
    """`differing` has, for each condition, its value of each setting that is not the same in all."""
    first = next(iter(conditions))
    about: Row = {
        "kind": "comparison",
        "experiment": conditions[first][0].experiment,
        "differences": [*differing[first]],
    }
    about["view"] = view.model_dump(include=set(View.model_fields))
    described = [
        {"kind": "condition", "condition": label, "runs": len(runs)} | differing[label]
        for label, runs in conditions.items()
    ]
    return [about, *described, *as_rows(gather(conditions))]

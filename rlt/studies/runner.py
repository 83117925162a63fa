"""`rlt.study`: run each condition's commands for each seed, side by side, and gather their tables.

Every run has its own folder under `runs/`, so a study resumes run by run, and each run by its own means.
"""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import joblib
from tqdm import tqdm

from rlt import backend
from rlt.options import StudySettings
from rlt.runs.files import Row
from rlt.runs.overrides import literal
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run, execute
from rlt.runs.tracking import is_logged
from rlt.studies import generalization, lookup, matched, own, register, text
from rlt.studies.labels import retitled
from rlt.studies.plans import chosen_conditions, code_hash, data_hashes, planned_settings, trained_classes
from rlt.studies.seed_runs import Shared, call, run_seed

REPORTS = {"register": register, "lookup": lookup, "generalization": generalization, "matched": matched, "text": text}


def study(settings: StudySettings) -> Results:
    plan = settings.study
    is_own = plan.name not in REPORTS
    conditions = chosen_conditions(plan)
    planned = {name: planned_settings(one, settings) for name, one in conditions.items()}
    codes = {name: code_hash(each) for name, each in planned.items()}
    hashes = {"presets": digest([[one.model_dump(mode="json") for one in each] for each in planned.values()])}
    every_command = [one for each in planned.values() for one in each]
    if settings.data and not any(hasattr(one, "data") for one in every_command):
        raise ValueError(f"no command of the {plan.name} study reads data=")
    if read := data_hashes(every_command):
        hashes["data"] = digest(read)

    measured = False

    def measure(run: Run) -> list[Row]:
        nonlocal measured
        measured = True
        shared = Shared(settings, run.folder, os.getpid(), backend.is_plain(), is_own)
        work = [
            joblib.delayed(run_seed)(name, settings.seed + index, shared, planned[name], codes[name])
            for index in range(plan.seeds)
            for name, condition in conditions.items()
            if index < (condition.seeds or plan.seeds)
        ]
        jobs = min(len(work), settings.jobs or (joblib.cpu_count() if settings.device == "cpu" else 1))
        outcomes = joblib.Parallel(jobs, return_as="generator", batch_size=1)(work)
        finished = tqdm(outcomes, desc=plan.name, total=len(work), unit="run")
        trials = [row for rows in finished for row in rows]
        run.hashes["runs"] = digest([row["hashes"] for row in select(trials, kind="summary")])
        for row in select(trials, kind="summary"):
            backend.ran_as(row["backend"])
        if is_own:
            trials += own.gather(select(trials, kind="summary"), run.folder)
        return [*trials, {"kind": "study", "name": plan.name, "extra": plan.extra}]

    results = execute(
        "rlt.study",
        settings,
        measure,
        analyse,
        label=f"study-{plan.name}",
        hashes=hashes,
        held=[codes, *(trained_classes(each) for each in planned.values())],
        presets=["~study" if is_own else f"study={plan.name}"],
    )
    if settings.logger == "wandb" and os.environ.get("WANDB_MODE") != "disabled":
        _account_for_uploads(results.folder, retry=not measured)
    return results


def _account_for_uploads(folder: Path, retry: bool) -> None:
    """The runs' own messages about W&B are not shown, so the study speaks for them."""
    runs = [path.parent for path in folder.glob("runs/*/*/*/trials.jsonl")]
    for run in runs:
        if retry and not is_logged(run):
            call("rlt.report", [f"run={literal(str(run))}", "logger=wandb"])
    if missing := sum(not is_logged(run) for run in runs):
        print(f"{missing} of the study's runs did not reach W&B. The same command tries them again.", file=sys.stderr)
    if offline := list(folder.glob("runs/*/*/*/wandb/offline-run-*")):
        pattern = f"{shlex.quote(str(folder))}/runs/*/*/*/wandb/offline-run-*"
        print(f"To upload the study's {len(offline)} other runs: wandb sync {pattern}", file=sys.stderr)


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="study")
    diverged = without_kind(trials, "diverged")
    if not select(trials, kind="summary"):
        raise ValueError(f"every training of the study diverged: {diverged[0]['error']}")
    report = retitled(REPORTS.get(about["name"], own).analyse(trials), trials, about["name"], about.get("extra", {}))
    if not diverged:
        return report
    names = ", ".join(f"{row['condition']} seed {row['seed']}" for row in diverged)
    sentence = f"These trainings diverged, and are in no mean: {names}."
    section = Section("Diverged", sentence, tables={"diverged": diverged})
    return replace(report, finding=f"{report.finding} {sentence}", sections=[*report.sections, section])

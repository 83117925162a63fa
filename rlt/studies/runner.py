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
from rlt.options import Condition, StudySettings
from rlt.runs.files import Row
from rlt.runs.overrides import literal
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Run, execute
from rlt.runs.tracking import is_logged
from rlt.studies import controls, generalization, lookup, matched, own, register, search, text
from rlt.studies.labels import retitled
from rlt.studies.plans import chosen_conditions, code_hash, data_hashes, planned_settings, trained_classes
from rlt.studies.seed_runs import Planned, Shared, call, run_seed, try_recipe

REPORTS = {
    "register": register,
    "lookup": lookup,
    "generalization": generalization,
    "controls": controls,
    "matched": matched,
    "text": text,
}

NO_SEARCH = ""  # in place of a recipe's name


def study(settings: StudySettings) -> Results:
    plan = settings.study
    is_own = plan.name not in REPORTS
    conditions = chosen_conditions(plan)
    search.require_own_seed(plan, settings.seed)
    planned = {
        (name, recipe): _plan(name, search.with_recipe(condition, overrides), settings)
        for name, condition in conditions.items()
        for recipe, overrides in (plan.search or {NO_SEARCH: ""}).items()
    }
    every_command = [one for each in planned.values() for one in each.settings]
    hashes = {"presets": digest([one.model_dump(mode="json") for one in every_command])}
    if settings.data and not any(hasattr(one, "data") for one in every_command):
        raise ValueError(f"no command of the {plan.name} study reads data=")
    if read := data_hashes(every_command):
        hashes["data"] = digest(read)

    measured = False

    def measure(run: Run) -> list[Row]:
        nonlocal measured
        measured = True
        shared = Shared(settings, run.folder, os.getpid(), backend.is_plain(), is_own)
        trials, recipes = [], dict.fromkeys(conditions, NO_SEARCH)
        if plan.search:
            tries = [joblib.delayed(try_recipe)(recipe, one, shared) for (_, recipe), one in planned.items()]
            trials = search.with_choices(_side_by_side(tries, "search", settings))
            recipes = {row["condition"]: row["recipe"] for row in select(trials, chosen=True)}
        work = [
            joblib.delayed(run_seed)(planned[name, recipes[name]], settings.seed + index, shared)
            for index in range(plan.seeds)
            for name, condition in conditions.items()
            if index < (condition.seeds or plan.seeds)
        ]
        trials += _side_by_side(work, plan.name, settings)
        run.hashes["runs"] = digest([row["hashes"] for row in select(trials, kind="summary")])
        for row in select(trials, kind="summary"):
            backend.ran_as(row["backend"])
        if is_own:
            trials += own.gather(select(trials, kind="summary"), run.folder)
        return [*trials, {"kind": "study", "name": plan.name, "extra": plan.extra, "search_seed": plan.search_seed}]

    results = execute(
        "rlt.study",
        settings,
        measure,
        analyse,
        label=f"study-{plan.name}",
        hashes=hashes,
        held=[[one.code, trained_classes(one.settings)] for one in planned.values()],
        presets=["~study" if is_own else f"study={plan.name}"],
    )
    if settings.logger == "wandb" and os.environ.get("WANDB_MODE") != "disabled":
        _account_for_uploads(results.folder, retry=not measured)
    return results


def _plan(name: str, condition: Condition, settings: StudySettings) -> Planned:
    each_command = planned_settings(condition, settings)
    if settings.study.search:
        search.require_searchable(name, condition, each_command)
    return Planned(name, condition, each_command, code_hash(each_command))


def _side_by_side(work: list, label: str, settings: StudySettings) -> list[Row]:
    jobs = min(len(work), settings.jobs or (joblib.cpu_count() if settings.device == "cpu" else 1))
    outcomes = joblib.Parallel(jobs, return_as="generator", batch_size=1)(work)
    return [row for rows in tqdm(outcomes, desc=label, total=len(work), unit="run") for row in rows]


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
    if select(trials, kind="candidate"):
        report = replace(report, sections=[*report.sections, search.section(trials, about["search_seed"])])
    if not diverged:
        return report
    names = ", ".join(f"{row['condition']} seed {row['seed']}" for row in diverged)
    sentence = f"These trainings diverged, and are in no mean: {names}."
    section = Section("Diverged", sentence, tables={"diverged": diverged})
    return replace(report, finding=f"{report.finding} {sentence}", sections=[*report.sections, section])

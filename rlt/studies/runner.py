"""`rlt.study`: run each condition's commands for each seed, side by side, and gather their tables.

Every run has its own folder under `runs/`, so a study resumes run by run, and each run by its own means.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import joblib
import yaml
from tqdm import tqdm

from rlt import backend, cli, commands
from rlt.checkpoint import KINDS
from rlt.options import Condition, StudySettings, TrainSettings
from rlt.paths import shipped
from rlt.plugins import import_plugin
from rlt.runs import live
from rlt.runs.files import Row, read_json
from rlt.runs.overrides import literal
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Diverged, Run, execute
from rlt.runs.source import source_hash
from rlt.runs.tracking import is_logged
from rlt.settings import Settings
from rlt.studies import generalization, lookup, matched, own, register
from rlt.studies.labels import labels_for, retitled
from rlt.studies.workers import die_with
from rlt.tasks import Task, make_task

REPORTS = {"register": register, "lookup": lookup, "generalization": generalization, "matched": matched}
MODEL_OPTION = {"rlt": "model", "huginn_eval": "model"}  # every other command takes checkpoint=
LEFT_IN_RUNS = ("history", "differences")  # tables that no study's report reads


class _Shared(NamedTuple):
    """What every worker is told."""

    settings: StudySettings
    folder: Path
    parent: int
    plain: bool


def study(settings: StudySettings) -> Results:
    plan = settings.study
    if not plan.conditions:
        raise ValueError(f"the {plan.name} study has no conditions")
    if unknown := [name for name in plan.only if name not in plan.conditions]:
        raise ValueError(f"the {plan.name} study has no condition {unknown[0]!r}; it has {', '.join(plan.conditions)}")
    conditions = {name: one for name, one in plan.conditions.items() if not plan.only or name in plan.only}
    used = {line.split()[0].replace(".", "_") for one in plan.conditions.values() for line in one.commands}
    if unknown := [name for name in plan.extra if name not in used]:
        raise ValueError(f"study.extra names {unknown[0]!r}, but the study runs {', '.join(sorted(used))}")
    planned = {name: _planned(one, settings) for name, one in conditions.items()}
    codes = {name: _code(each) for name, each in planned.items()}
    hashes = {"presets": digest([[one.model_dump(mode="json") for one in each] for each in planned.values()])}

    measured = False

    def measure(run: Run) -> list[Row]:
        nonlocal measured
        measured = True
        shared = _Shared(settings, run.folder, os.getpid(), backend.is_plain())
        work = [
            joblib.delayed(_run)(name, settings.seed + index, shared, planned[name], codes[name])
            for index in range(plan.seeds)
            for name, condition in conditions.items()
            if index < (condition.seeds or plan.seeds)
        ]
        jobs = min(len(work), settings.jobs or (joblib.cpu_count() if settings.device == "cpu" else 1))
        finished = tqdm(
            joblib.Parallel(jobs, return_as="generator", batch_size=1)(work), plan.name, len(work), unit="run"
        )
        trials = [row for rows in finished for row in rows]
        run.hashes["runs"] = digest([row["hashes"] for row in select(trials, kind="summary")])
        for row in select(trials, kind="summary"):
            backend.ran_as(row["backend"])
        if plan.name not in REPORTS:
            trials += own.gather(select(trials, kind="summary"), run.folder)
        return [*trials, {"kind": "study", "name": plan.name, "extra": plan.extra}]

    results = execute(
        "rlt.study",
        settings,
        measure,
        analyse,
        label=f"study-{plan.name}",
        hashes=hashes,
        held=[codes, *(_trained(each) for each in planned.values())],
        presets=[f"study={plan.name}" if plan.name in REPORTS else "~study"],
    )
    if settings.logger == "wandb" and os.environ.get("WANDB_MODE") != "disabled":
        _account_for_uploads(results.folder, retry=not measured)
    return results


def _account_for_uploads(folder: Path, retry: bool) -> None:
    """The runs' own messages about W&B are not shown, so the study speaks for them."""
    runs = [path.parent for path in folder.glob("runs/*/*/*/trials.jsonl")]
    for run in runs:
        if retry and not is_logged(run):
            _call("rlt.report", [f"run={literal(str(run))}", "logger=wandb"])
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


def _ours(module: str) -> str | None:
    name = module.removeprefix("rlt.")
    return name if name != module and name in commands.COMMANDS else None


def _planned(condition: Condition, settings: StudySettings) -> list[Settings]:
    """The settings of our own commands. This also finds a mistake in the last one before the first has run."""
    lines = ((_ours(module), overrides) for module, overrides in _lines(condition, settings))
    return [cli.compose(name, commands.COMMANDS[name][0], *overrides) for name, overrides in lines if name]


def _trained(planned: list[Settings]) -> list[tuple[type, Task]]:
    """The class of each model that these commands train, with its task."""
    trainings = [settings for settings in planned if isinstance(settings, TrainSettings)]
    return [(KINDS[one.model.kind], make_task(one.task.name, one.task.options)) for one in trainings]


def _code(planned: list[Settings]) -> str | None:
    """What must stay the same, in every process, while a condition runs.

    A user's own task may fill a cache as it runs, so it counts by its files and not by what it holds in memory.
    """
    plugins = [import_plugin(getattr(settings, "plugin", None)) for settings in planned]
    configs = [path.read_bytes() for path in sorted(shipped("configs").rglob("*.yaml"))]
    ours = [(kind, task) for kind, task in _trained(planned) if type(task).__module__.startswith("rlt.")]
    return live.describe(source_hash(), configs, plugins, None if any(plugins) else ours)


def _lines(condition: Condition, settings: StudySettings) -> Iterator[tuple[str, list[str]]]:
    for index, line in enumerate(condition.commands):
        module, *overrides = shlex.split(line)
        overrides += shlex.split(settings.study.extra.get(module.replace(".", "_"), ""))
        for key in (override.partition("=")[0].lstrip("+") for override in overrides):
            if key in ("seed", "out") or (key == MODEL_OPTION.get(module, "checkpoint") and index):
                raise ValueError(f"a study sets {key}= for each run of {module} itself, so it cannot be given")
        yield module, overrides


def _run(name: str, seed: int, shared: _Shared, planned: list[Settings], code: str | None) -> list[Row]:
    """One seed of one condition. Each row of its tables becomes a trial of the study, of the table's kind."""
    die_with(shared.parent)
    settings, condition = shared.settings, shared.settings.study.conditions[name]
    folders: list[Path] = []
    trials: list[Row] = []
    training, is_own = None, settings.study.name not in REPORTS
    for index, (module, overrides) in enumerate(_lines(condition, settings)):
        if _code(planned) != code:
            raise ValueError(
                "the source, a config or a plugin was edited while the study ran, or is changed in memory where its "
                "workers cannot see it. Undo the edit to resume; for a change in memory, set jobs=1"
            )
        folder = shared.folder / "runs" / name / f"seed{seed}" / f"{index}-{module.rsplit('.')[-1]}"
        overrides += [f"seed={seed}", f"device={settings.device}", f"logger={settings.logger}"]
        overrides += [f"out={literal(str(folder))}", *["backend=plain"] * shared.plain]
        overrides += [f"{MODEL_OPTION.get(module, 'checkpoint')}={literal(str(first))}" for first in folders[:1]]
        training = folder if module == "rlt.train" and not is_own else training  # a user's labels are never changed
        try:
            _call(module, overrides)
        except Diverged as error:
            return [labels_for(name, condition, training) | {"seed": seed, "kind": "diverged", "error": str(error)}]
        folders.append(folder)
        results = read_json(folder / "results.json")
        where = labels_for(name, condition, training) | {"seed": seed, "command": module, "index": index}
        origin = {key: results["provenance"][key] for key in ("hashes", "backend")}
        if is_own:  # its report reads the runs' folders
            trials.append(where | origin | {"kind": "summary", "run": folder.relative_to(shared.folder).as_posix()})
            continue
        trials.append(results["summary"] | where | {"kind": "summary"} | origin)
        if module == "rlt.train":
            trials[-1]["windows"] = _windows(yaml.safe_load((folder / "config.yaml").read_bytes())["model"])
        for table, rows in results["tables"].items():
            if table not in LEFT_IN_RUNS:
                trials += [row | where | {"kind": "run_check" if table == "checks" else table} for row in rows]
    return trials


def _windows(model: Row) -> str | None:
    """How far an RLT's decoder, encoder and cross-attention see."""
    sizes = (model[key] or "all" for key in ("window", "encoder_window", "memory_window"))
    return "/".join(map(str, sizes)) if model["kind"] == "rlt" else None


def _call(module: str, overrides: list[str]) -> None:
    """Our own commands run in this process, which saves their start-up. Any other is a process of its own."""
    if name := _ours(module):
        with redirect_stderr(StringIO()):  # their progress bars would run into the study's
            commands.run(name, *overrides)
        return
    line = [sys.executable, "-m", "rlt.studies.workers", str(os.getpid()), module, *overrides]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"python -m {module} failed: {''.join(done.stderr.splitlines()[-1:])}")

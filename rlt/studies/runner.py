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

import joblib
import yaml
from tqdm import tqdm

from rlt import cli, commands
from rlt.mechanism.subject import own_task_hash
from rlt.options import Condition, StudySettings, TrainSettings
from rlt.runs.files import Row, read_json
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select, without_kind
from rlt.runs.run import Diverged, Run, execute
from rlt.studies import generalization, lookup, matched, register
from rlt.studies.workers import die_with
from rlt.tasks import import_plugin, make_task

REPORTS = {"register": register, "lookup": lookup, "generalization": generalization, "matched": matched}
LEFT_IN_RUNS = ("history", "differences")  # tables that no study's report reads


def study(settings: StudySettings) -> Results:
    plan = settings.study
    if unknown := [name for name in plan.only if name not in plan.conditions]:
        raise ValueError(f"the {plan.name} study has no condition {unknown[0]!r}; it has {', '.join(plan.conditions)}")
    conditions = {name: one for name, one in plan.conditions.items() if not plan.only or name in plan.only}
    used = {line.split()[0].replace(".", "_") for one in plan.conditions.values() for line in one.commands}
    if unknown := [name for name in plan.extra if name not in used]:
        raise ValueError(f"study.extra names {unknown[0]!r}, but the study runs {', '.join(sorted(used))}")
    hashes = {"presets": digest([_resolved(*line) for one in conditions.values() for line in _lines(one, settings)])}

    def measure(run: Run) -> list[Row]:
        work = [
            joblib.delayed(_run)(name, condition, settings.seed + index, settings, run.folder, os.getpid())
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
        return [*trials, {"kind": "study", "name": plan.name}]

    results = execute(
        "rlt.study",
        settings,
        measure,
        analyse,
        label=f"study-{plan.name}",
        hashes=hashes,
        presets=[f"study={plan.name}"],
    )
    if offline := list(results.folder.glob("runs/*/*/*/wandb/offline-run-*")):
        pattern = f"{shlex.quote(str(results.folder))}/runs/*/*/*/wandb/offline-run-*"
        print(f"To upload the study's {len(offline)} other runs: wandb sync {pattern}", file=sys.stderr)
    return results


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="study")
    diverged = without_kind(trials, "diverged")
    if not select(trials, kind="summary"):
        raise ValueError(f"every training of the study diverged: {diverged[0]['error']}")
    report = REPORTS[about["name"]].analyse(trials)
    if not diverged:
        return report
    names = ", ".join(f"{row['condition']} seed {row['seed']}" for row in diverged)
    sentence = f"These trainings diverged, and are in no mean: {names}."
    section = Section("Diverged", sentence, tables={"diverged": diverged})
    return replace(report, finding=f"{report.finding} {sentence}", sections=[*report.sections, section])


def _ours(module: str) -> str | None:
    name = module.removeprefix("rlt.")
    return name if name != module and name in commands.COMMANDS else None


def _resolved(module: str, overrides: list[str]) -> list:
    """What a command stands for today. This also finds a mistake in the last one before the first has run."""
    if (name := _ours(module)) is None:
        return [module, overrides]
    settings = cli.compose(name, commands.COMMANDS[name][0], *overrides)
    if not isinstance(settings, TrainSettings):
        return [settings.model_dump(mode="json")]
    import_plugin(settings.plugin)
    return [settings.model_dump(mode="json"), own_task_hash(make_task(settings.task.name, settings.task.options))]


def _lines(condition: Condition, settings: StudySettings) -> Iterator[tuple[str, list[str]]]:
    for line in condition.commands:
        module, *overrides = shlex.split(line)
        yield module, overrides + shlex.split(settings.study.extra.get(module.replace(".", "_"), ""))


def _run(name: str, condition: Condition, seed: int, settings: StudySettings, root: Path, parent: int) -> list[Row]:
    """One seed of one condition. Each row of its tables becomes a trial of the study, of the table's kind."""
    die_with(parent)
    labels = {"condition": name, "task": condition.task, "model": condition.model, "seed": seed}
    folders: list[Path] = []
    trials = []
    for index, (module, overrides) in enumerate(_lines(condition, settings)):
        folder = root / "runs" / name / f"seed{seed}" / f"{index}-{module.rsplit('.')[-1]}"
        overrides += [
            f"seed={seed}",
            f"device={settings.device}",
            f"logger={settings.logger}",
            f"out={_quoted(folder)}",
        ]
        overrides += [f"checkpoint={_quoted(first)}" for first in folders[:1]]
        try:
            _call(module, overrides)
        except Diverged as error:
            return [labels | {"kind": "diverged", "error": str(error)}]
        folders.append(folder)
        results, where = read_json(folder / "results.json"), labels | {"command": module, "index": index}
        trials.append(results["summary"] | where | {"kind": "summary", "hashes": results["provenance"]["hashes"]})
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


def _quoted(folder: Path) -> str:
    return "'" + str(folder).replace("'", r"\'").replace("${", r"\${") + "'"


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

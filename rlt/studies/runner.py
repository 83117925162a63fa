"""`rlt.study`: run each condition's commands for each seed, side by side, and gather their tables.

Every run has its own folder under `runs/`, so a study resumes run by run, and each run by its own means.
"""

import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from functools import cache
from io import StringIO
from pathlib import Path

import joblib
from tqdm import tqdm

from rlt import cli, commands
from rlt.options import Condition, StudySettings
from rlt.runs.files import Row, read_json
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, select
from rlt.runs.run import Run, execute
from rlt.studies import generalization, lookup, matched, register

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
    for condition in conditions.values():  # a mistake in the last command must not wait for the first to finish
        for module, overrides in _lines(condition, settings):
            if name := _ours(module):
                cli.compose(name, commands.COMMANDS[name][0], *overrides)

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
        "rlt.study", settings, measure, analyse, label=f"study-{plan.name}", presets=[f"study={plan.name}"]
    )
    if offline := list(results.folder.glob("runs/*/*/*/wandb/offline-run-*")):
        pattern = f"{shlex.quote(str(results.folder))}/runs/*/*/*/wandb/offline-run-*"
        print(f"To upload the study's {len(offline)} other runs: wandb sync {pattern}", file=sys.stderr)
    return results


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="study")
    return REPORTS[about["name"]].analyse(trials)


def _ours(module: str) -> str | None:
    name = module.removeprefix("rlt.")
    return name if name != module and name in commands.COMMANDS else None


def _lines(condition: Condition, settings: StudySettings) -> Iterator[tuple[str, list[str]]]:
    for line in condition.commands:
        module, *overrides = shlex.split(line)
        yield module, overrides + shlex.split(settings.study.extra.get(module.replace(".", "_"), ""))


def _run(name: str, condition: Condition, seed: int, settings: StudySettings, root: Path, parent: int) -> list[Row]:
    """One seed of one condition. Each row of its tables becomes a trial of the study, of the table's kind."""
    _die_with(parent)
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
        _call(module, overrides)
        folders.append(folder)
        results, where = read_json(folder / "results.json"), labels | {"command": module, "index": index}
        trials.append(results["summary"] | where | {"kind": "summary", "hashes": results["provenance"]["hashes"]})
        for table, rows in results["tables"].items():
            if table not in LEFT_IN_RUNS:
                trials += [row | where | {"kind": "run_check" if table == "checks" else table} for row in rows]
    return trials


def _quoted(folder: Path) -> str:
    return "'" + str(folder).replace("'", r"\'").replace("${", r"\${") + "'"


def _call(module: str, overrides: list[str]) -> None:
    """Our own commands run in this process, which saves their start-up. Any other is a process of its own."""
    if name := _ours(module):
        with redirect_stderr(StringIO()):  # their progress bars would run into the study's
            commands.run(name, *overrides)
        return
    done = subprocess.run([sys.executable, "-m", module, *overrides], capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"python -m {module} failed: {''.join(done.stderr.splitlines()[-1:])}")


@cache
def _die_with(parent: int) -> None:
    """A worker that outlived a killed study would keep its folder locked against the rerun."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.getpid() != parent:
        threading.Thread(target=watch, daemon=True).start()

"""One worker's share of a study: the commands of one condition at one seed, and the trials that they give."""

import os
import subprocess
import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import yaml

from rlt import commands
from rlt.options import Condition, StudySettings
from rlt.runs.files import Row, read_json
from rlt.runs.overrides import literal
from rlt.runs.run import Diverged
from rlt.settings import Settings
from rlt.studies import search
from rlt.studies.labels import labels_for
from rlt.studies.plans import (
    MODEL_OPTION,
    code_hash,
    command_lines,
    own_command,
)
from rlt.studies.workers import die_with

LEFT_IN_RUNS = ("history", "differences")  # tables that no study's report reads


class Shared(NamedTuple):
    """What every worker is told."""

    settings: StudySettings
    folder: Path
    parent: int
    plain: bool
    is_own: bool  # whether the study is a user's


class Planned(NamedTuple):
    """A condition, with the settings of our own commands in it and the hash of the code that they use."""

    name: str
    condition: Condition
    settings: list[Settings]
    code: str | None


def try_recipe(recipe: str, planned: Planned, shared: Shared) -> list[Row]:
    """One training of a search. Only its last validation is kept."""
    plan, folder = shared.settings.study, shared.folder / "runs" / planned.name / f"search-{recipe}"
    training = planned.condition.model_copy(update={"commands": planned.condition.commands[:1]})
    trials = _run_commands(planned._replace(condition=training), plan.search_seed, folder, shared)
    last = None
    if trials[0]["kind"] != "diverged":
        last = read_json(folder / "0-train" / "results.json")["tables"]["history"][-1]
    return [search.candidate(planned.name, recipe, plan.search[recipe], last)]


def run_seed(planned: Planned, seed: int, shared: Shared) -> list[Row]:
    """One seed of one condition. Each row of its tables becomes a trial of the study, of the table's kind."""
    return _run_commands(planned, seed, shared.folder / "runs" / planned.name / f"seed{seed}", shared)


def _run_commands(planned: Planned, seed: int, parent: Path, shared: Shared) -> list[Row]:
    die_with(shared.parent)
    name, condition = planned.name, planned.condition
    checkpoint: Path | None = None  # the first command's folder
    training: Path | None = None
    trials: list[Row] = []
    for index, (module, overrides) in enumerate(command_lines(condition, shared.settings)):
        if code_hash(planned.settings) != planned.code:
            raise ValueError(
                "the source, a config or a plugin was edited while the study ran, or is changed in memory where its "
                "workers cannot see it. Undo the edit to resume; for a change in memory, set jobs=1"
            )
        folder = parent / f"{index}-{module.rpartition('.')[2]}"
        if module == "rlt.train" and not shared.is_own:  # a user's labels are never changed
            training = folder
        try:
            call(module, overrides + _placement(module, seed, folder, checkpoint, shared))
        except Diverged as error:
            return [labels_for(name, condition, training) | {"seed": seed, "kind": "diverged", "error": str(error)}]
        checkpoint = checkpoint or folder
        where = labels_for(name, condition, training) | {"seed": seed, "command": module, "index": index}
        trials += _trials_in(folder, where, shared)
    return trials


def _placement(module: str, seed: int, folder: Path, checkpoint: Path | None, shared: Shared) -> list[str]:
    """The overrides that the study itself gives a command."""
    overrides = [
        f"seed={seed}",
        f"device={shared.settings.device}",
        f"logger={shared.settings.logger}",
        f"out={literal(str(folder))}",
    ]
    if shared.plain:
        overrides.append("backend=plain")
    if checkpoint:
        overrides.append(f"{MODEL_OPTION.get(module, 'checkpoint')}={literal(str(checkpoint))}")
    return overrides


def _trials_in(folder: Path, where: Row, shared: Shared) -> list[Row]:
    """A finished run's summary and tables, with `where` added to each row."""
    results = read_json(folder / "results.json")
    origin = {key: results["provenance"][key] for key in ("hashes", "backend")}
    if shared.is_own:  # its report reads the runs' folders
        return [where | origin | {"kind": "summary", "run": folder.relative_to(shared.folder).as_posix()}]
    summary = results["summary"] | where | {"kind": "summary"} | origin
    if where["command"] == "rlt.train":
        summary["windows"] = _windows(yaml.safe_load((folder / "config.yaml").read_bytes())["model"])
    trials = [summary]
    for table, rows in results["tables"].items():
        if table not in LEFT_IN_RUNS:
            kind = "run_check" if table == "checks" else table
            trials += [row | where | {"kind": kind} for row in rows]
    return trials


def _windows(model: Row) -> str | None:
    """How far an RLT's decoder, encoder and cross-attention see."""
    sizes = (model[key] or "all" for key in ("window", "encoder_window", "memory_window"))
    return "/".join(map(str, sizes)) if model["kind"] == "rlt" else None


def call(module: str, overrides: list[str]) -> None:
    """Our own commands run in this process, which saves their start-up. Any other is a process of its own."""
    if name := own_command(module):
        with redirect_stderr(StringIO()):  # their progress bars would run into the study's
            commands.run(name, *overrides)
        return
    line = [sys.executable, "-m", "rlt.studies.workers", str(os.getpid()), module, *overrides]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"python -m {module} failed: {''.join(done.stderr.splitlines()[-1:])}")

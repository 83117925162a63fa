"""A run's life: claim a folder, measure in resumable stages, analyse the trials, and write the results."""

import re
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml

from rlt import backend
from rlt.runs import folders, launchers, provenance, source
from rlt.runs.export import export, export_pdfs, recognise_export
from rlt.runs.files import (
    FORMAT,
    Row,
    read_json,
    read_rows,
    require_format,
    write_atomically,
    write_json,
    write_rows,
)
from rlt.runs.overrides import overrides
from rlt.runs.results import Report, Results, Section, without_kind
from rlt.runs.tracking import Tracker, is_logged, tracked
from rlt.runs.trials import Trial, as_rows
from rlt.settings import RunSettings

Analysis = Callable[[list[Row]], Report]

USAGE = "backend.json"  # in `work`, since a resumed run may have no stage left that runs the model
PLACEMENT = {"out", "logger", "device", "jobs"}  # where a run happens is not part of what it is


class Diverged(ValueError):
    """A training whose loss became NaN. It would do so again, so a study records it and goes on."""


@dataclass(frozen=True)
class Run:
    """What a measurement gets: its folder, and ways to keep and show its progress."""

    folder: Path
    hashes: dict[str, str]  # provenance; a measurement adds those of what it trains or generates
    tracker: Tracker | None = None
    command: str = ""  # a command line that repeats this run
    seed: int = 0
    usage: backend.Usage = field(default_factory=backend.Usage)

    @property
    def work(self) -> Path:
        """For files that only a resume needs. It is removed when the run has finished."""
        return self.folder / "work"

    def stage(self, name: str, measure: Callable[[], Iterable[Trial | Row]]) -> list[Row]:
        """The rows of `measure()`, which runs only if no earlier attempt finished this stage."""
        path = self.work / f"{name}.jsonl"
        if path.exists():
            return read_rows(path)
        rows = as_rows(measure())
        write_json(self.work / USAGE, asdict(self.usage))
        write_rows(path, rows)
        return rows

    def log(self, row: Row) -> None:
        if self.tracker:
            self.tracker.log(row)


@torch.inference_mode(False)  # lenses, subspaces and training need gradients
def execute(
    command: str,
    settings: RunSettings,
    measure: Callable[[Run], Iterable[Trial | Row]],
    analyse: Analysis,
    *,
    label: str,
    hashes: Mapping[str, str] | None = None,
    held: Sequence[Any] = (),
    root: str = "outputs",
    presets: Sequence[str] = (),
) -> Results:
    """Run `python -m <command>`, resume it, or reopen it if it has finished.

    Every trial is a JSON row with a `kind`. `hashes` names the weights and data that the run reads, and `held`
    gives the models, tasks and classes that it runs. With our source, they are part of its identity, so that
    nothing else under an old name gets the old results. `presets` go first in the recorded command, where
    overrides alone could not undo the default preset.
    """
    device = provenance.describe_device(settings.device)
    config = provenance.without_home(settings.model_dump(mode="json"))
    essence = {key: value for key, value in config.items() if key not in PLACEMENT}
    code, commit = provenance.code_identity(held), source.commit()
    identity = {"format": FORMAT, "command": command, "config": essence, "hashes": dict(hashes or {}), "code": code}
    sweep = f"{re.sub(r'[^A-Za-z0-9_]+', '-', label)[-60:].strip('-')}-"
    sweep += provenance.digest(identity | {"config": essence | {"seed": None}})[:8]
    folder = Path(settings.out or f"{root}/{sweep}-seed{settings.seed}").expanduser()
    line = shlex.join(["python", "-m", command, *presets, *overrides(essence | {"device": settings.device})])
    if (launch := launchers.find(settings)) and launch.rank > 0:
        _assist(Run(folder, dict(hashes or {}), None, line, settings.seed), settings, measure)
    with folders.claimed(folder, identity) as ledger:
        write_atomically(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        wanted = settings.logger == "wandb" and not is_logged(folder)
        with tracked(Tracker(folder, command, sweep, config) if wanted else None) as tracker:
            run = Run(folder, dict(hashes or {}), tracker, line, settings.seed, _earlier_usage(folder))
            if (folder / "trials.jsonl").exists():
                print("This run has already finished. To measure it anew, choose another out=.", file=sys.stderr)
                trials, record = read_trials(folder / "trials.jsonl")
            else:
                with backend.plain(settings.backend == "plain"), backend.recording(run.usage):
                    trials = as_rows(measure(run))
                record = identity | {"kind": "run", "sweep": sweep, "config": config}
                record["provenance"] = {
                    "command": run.command,
                    "code": {"hash": code["source"], "commit": commit, "objects": code["objects"]},
                    "versions": provenance.versions(),
                    "device": device,
                    "backend": run.usage.in_words(),
                    "hashes": run.hashes,
                }
                write_rows(folder / "trials.jsonl", [*trials, record])
            ledger.clear(run.work)
            return _conclude(folder, trials, record, analyse, tracker)


def _assist(run: Run, settings: RunSettings, measure: Callable[[Run], Any]) -> NoReturn:
    """A launcher's other processes take part in the fit, which ends them. They write nothing in the run's folder."""
    if not (run.folder / "trials.jsonl").exists():
        with backend.plain(settings.backend == "plain"), backend.recording(backend.Usage(announced=True)):
            measure(run)
    sys.exit(0)


def rebuild(folder: Path, analysis_of: Callable[[str], Analysis], log: bool, pdf: bool = False) -> Results:
    """Recompute a finished run's tables, figures and report from its trials.jsonl alone."""
    path = folder / "trials.jsonl"
    if not path.is_file():
        raise ValueError(f"{folder} is not the folder of a finished run: it has no trials.jsonl")
    trials, record = read_trials(path)
    analyse = analysis_of(record["command"])
    tracker = Tracker(folder, record["command"], record["sweep"], record["config"]) if log else None
    with folders.locked(folder) as ledger, tracked(tracker):
        if ledger.is_empty():
            recognise_export(ledger, record["provenance"])
        results = _conclude(folder, trials, record, analyse, tracker)
        if pdf:
            export_pdfs(results)
        return results


def _earlier_usage(folder: Path) -> backend.Usage:
    path = folder / "work" / USAGE
    return backend.Usage(**read_json(path) | {"announced": False}) if path.exists() else backend.Usage()


def read_trials(path: Path) -> tuple[list[Row], Row]:
    *trials, record = read_rows(path) or [{}]
    if not isinstance(record, dict) or record.get("kind") != "run":
        raise ValueError(f"{path} is truncated or was not written by this project: no closing run record")
    require_format(record, path)
    return trials, record


def _conclude(folder: Path, trials: list[Row], record: Row, analyse: Analysis, tracker: Tracker | None) -> Results:
    report = analyse(trials)
    if rows := without_kind(trials, "check"):
        text = "The run made these checks on its own data. It stops if an error exceeds its tolerance."
        report = replace(report, sections=[*report.sections, Section("Checks", text, tables={"checks": rows})])
    results = Results(**vars(report), folder=folder, trials=trials, provenance=record["provenance"])
    export(results)
    if tracker:
        tracker.publish(results)
    return results

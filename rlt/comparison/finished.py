"""Finding and reading the runs to compare, and the training behind the model that each one studied."""

import glob
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rlt import cli
from rlt.options import ReportSettings
from rlt.report import analysis_of
from rlt.runs.files import Row
from rlt.runs.results import Report, select
from rlt.runs.run import read_trials

GATHERERS = ("rlt.study", "rlt.compare")  # their tables are already over several runs
MODEL_KEYS = ("checkpoint", "model")  # the option that names the studied model, by command
WEIGHTS_KEYS = ("weights", "model_weights")  # its hash, likewise


@dataclass(frozen=True)
class Finished:
    folder: Path
    record: Row  # the last line of trials.jsonl
    trials: list[Row]
    report: Report
    training: Row | None  # the record of the run that trained its model, if that was found

    @property
    def experiment(self) -> str:
        """The engine's experiments are the same whichever command ran them. Any other belongs to its command."""
        named = self.record["config"].get("experiment")
        if plans := select(self.trials, kind="plan"):
            return f"experiment={named or plans[0]['experiments'][0]}"
        return self.record["command"] + (f" experiment={named}" if named else "")

    @property
    def seed(self) -> int:
        return self.record["config"]["seed"]

    @property
    def training_seed(self) -> int | None:
        return self.training["config"]["seed"] if self.training else None


def find_runs(names: Iterable[str]) -> list[Path]:
    """The run folders that the user means. A folder that is no run itself stands for the runs directly in it."""
    folders = []
    for name in names:
        path = Path(name).expanduser()
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))  # noqa: PTH207
        found = [run for match in matches for run in _runs_at(match)]
        if not found:
            raise ValueError(f"{name} is not the folder of a run or of a sweep")
        folders += found
    return folders


def _runs_at(path: Path) -> list[Path]:
    return [path] if _is_run(path) else sorted(filter(_is_run, path.glob("*")))


def _is_run(path: Path) -> bool:
    return (path / "run.json").is_file() or (path / "trials.jsonl").is_file()


def read_runs(folders: Iterable[Path]) -> list[Finished]:
    """Each run is analysed anew, so that an older one has today's tables and today's gate."""
    analyses, runs = cli.compose("report", ReportSettings).analyses, []
    for folder in folders:
        if not (folder / "trials.jsonl").is_file():
            raise ValueError(f"the run in {folder} has not finished; run its command again, or leave it out")
        trials, record = read_trials(folder / "trials.jsonl")
        if record["command"] in GATHERERS:
            raise ValueError(f"{folder} was made by {record['command']}, which gathers runs; name those runs instead")
        report = analysis_of(record["command"], analyses, str(folder))(trials)
        runs.append(Finished(folder, record, trials, report, _training_of(folder, record)))
    return runs


def studied_weights(record: Row) -> str | None:
    return next((record["hashes"][key] for key in WEIGHTS_KEYS if key in record["hashes"]), None)


def _training_of(folder: Path, record: Row) -> Row | None:
    """A relative path may have been typed in any folder above the run's. Only the weights' hash proves a match."""
    names = [name for key in MODEL_KEYS if isinstance(name := record["config"].get(key), str)]
    weights = studied_weights(record)
    if not names or not weights:
        return None
    for start in (Path.cwd(), *folder.resolve().parents):
        place = start / Path(names[0]).expanduser()
        path = (place.parent if place.is_file() else place) / "trials.jsonl"
        if not path.is_file():
            continue
        try:
            _, training = read_trials(path)
        except ValueError:  # without the training's record, the run only stays apart from the others
            continue
        if training["provenance"]["hashes"].get("weights") == weights and not studied_weights(training):
            return training
    return None

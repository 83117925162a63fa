"""Taking a folder for a run, without mixing its work with another run's or with anyone's own files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from rlt.runs.files import Row, read_json, require_format, write_json
from rlt.runs.ledger import Ledger
from rlt.runs.overrides import overrides

KEPT = "kept"  # the subfolder of the models that a training keeps

# Wherever some command writes. The names of figures and tables are known only once a run has measured.
PLACES = (
    *("run.json", "config.yaml", "results.json", "trials.jsonl", "report.html", "work/*"),
    *("figures/*.png", "figures/*.svg", "tables/*.csv", "lenses/*.safetensors"),
    *("model.safetensors", "model.json", "config.json", "tokenizer.json", "lens.safetensors", "subspaces.safetensors"),
    f"{KEPT}/*/model.*",
)
SUBFOLDERS = ("work", "figures", "tables", "lenses")


def kept_folder(folder: Path, step: int) -> Path:
    """Where a training keeps its model of that step."""
    return folder / KEPT / f"{step:07d}"


@contextmanager
def locked(folder: Path) -> Iterator[Ledger]:
    """Keep other processes out. From here on, every write into the folder goes through its ledger."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / ".rlt-lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another process is using {folder}; wait for it, or choose another out=") from None
    with held:
        ledger = Ledger(folder)
        ledger.path.touch()
        yield ledger


@contextmanager
def claimed(folder: Path, identity: Row) -> Iterator[Ledger]:
    _require_free(folder, identity)  # before anything is made, so that a refusal leaves no trace
    with locked(folder) as ledger:
        _require_free(folder, identity)  # another process may have come first
        write_json(folder / "run.json", identity)
        yield ledger


def _require_free(folder: Path, identity: Row) -> None:
    stored = _stored_identity(folder / "run.json")
    if stored == identity:
        return
    ledger = Ledger(folder)
    has_work = (folder / "trials.jsonl").exists() or ledger.ours_in(folder / "work")
    if stored and (has_work or ledger.is_empty()):  # a folder of version 0.1.0 has no ledger
        raise ValueError(f"{folder} holds {_difference(stored, identity)}; choose another out=")
    in_the_way = [folder / name for name in SUBFOLDERS if not (folder / name).is_dir()]
    for place in PLACES:
        in_the_way += sorted(folder.glob(place))
    if found := ledger.foreign(in_the_way):
        name = found[0].relative_to(folder).as_posix()
        raise ValueError(f"{folder} already holds {name}, where a run keeps its own files; choose another out=")
    if has_work:
        raise ValueError(f"{folder} holds a run that has lost its run.json; choose another out=")


def _stored_identity(path: Path) -> Row | None:
    """None where there is no such file, or it is someone else's."""
    try:
        stored = read_json(path)
    except (OSError, ValueError):
        return None
    if not isinstance(stored, dict) or not stored.keys() >= {"format", "command", "config", "hashes"}:
        return None
    require_format(stored, path)
    return stored


def _as_overrides(identity: Row) -> list[str]:
    return overrides({"command": identity["command"], **identity["config"], "hashes": identity["hashes"]})


def _difference(stored: Row, identity: Row) -> str:
    if stored.get("code", {}).get("source") != identity["code"]["source"]:
        return "a run that was made by other code: the source of this project has changed since"
    theirs, ours = _as_overrides(stored), _as_overrides(identity)
    there = [item for item in theirs if item not in ours]
    here = [item for item in ours if item not in theirs]
    if there or here:
        return f"a run with another config ({', '.join(there[:3])}; this one has {', '.join(here[:3])})"
    if stored["code"].get("libraries") != identity["code"]["libraries"]:
        return "a run that was made by other code: Python, a library or torch's settings have changed since"
    return "a run that was made by other code: the model, the task or the plugin has changed since, or may have"

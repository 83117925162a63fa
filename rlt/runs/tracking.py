"""W&B. It only mirrors the run folder, so it may never prompt, hang or fail a run, nor hide a missing upload.

The W&B library runs in a process of its own, the mirror, which a `Tracker` feeds with lines of JSON. The library has
one session for each process, blocks on its server, and raises from threads and exit hooks. In the mirror, none of
that can reach a training, or a W&B run that the user has open.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from rlt.runs.files import Row, read_json, write_atomically
from rlt.runs.mirror import RUN_ID_PREFIX, Outcome, describe
from rlt.runs.results import Results

CONNECT_SECONDS = 15  # W&B's own default waits 90 s for a network that is not there
UPLOAD_SECONDS = 120
SLOWEST_UPLOAD = 10**6  # bytes a second; a model adds to the time that an upload may take
STARTUP_SECONDS = 60  # for the mirror to import W&B and start its service on a busy machine
MODEL_FILES = ("model.safetensors", "model.json", "config.json", "tokenizer.json")

ASIDE = "rlt-lab-wandb"  # our place in a run folder whose wandb/ is the user's
LOGGED = "rlt-logged"  # in a W&B run's folder: it was uploaded, or is offline by the user's choice
STANDBY = "rlt-standby"  # likewise: it is offline because the server failed, so a rerun tries again

# These would make our run part of the user's run, sweep or service.
NOT_INHERITED = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_RESUME", "WANDB_FORK_FROM", "WANDB_SWEEP_", "WANDB_LAUNCH")


class Tracker:
    """One W&B run, which starts when there is first something to log."""

    def __init__(self, folder: Path, command: str, sweep: str, config: Row) -> None:
        self.folder = folder
        self._labels = {"name": folder.name, "job_type": command, "group": sweep, "config": config}
        self._mirror: _Mirror | None = None
        self._problem = ""
        self._step = -1

    def log(self, row: Row) -> None:
        """One point of the training curves. A step that was already logged is skipped."""
        if row["step"] > self._step:
            self._step = row["step"]
            self._send(row | {"kind": "history"})

    def publish(self, results: Results) -> None:
        for row in results.trials:
            if row["kind"] == "history":
                self.log(row)
        self._send(
            {
                "kind": "results",
                "summary": {"finding": results.finding, "provenance": results.provenance} | results.summary,
                "tables": {name: rows for name, rows in results.tables.items() if rows},
                "figures": {name: str(self.folder.absolute() / "figures" / f"{name}.png") for name in results.figures},
                "model": [str(path) for path in _model_files(self.folder)],
            }
        )

    def close(self, failed: bool) -> None:
        """End the W&B run, record whether it needs another try, and say in one line where it is."""
        try:
            outcome = self._mirror.finish(failed) if self._mirror else Outcome(problem=self._problem)
            if outcome.folder and not failed:
                _record(self.folder, outcome)
        except OSError as error:
            outcome = Outcome(problem=describe(error))
        if outcome.url:
            print(f"W&B: {outcome.url}", file=sys.stderr)
        elif outcome.folder:
            state = f"cannot be reached ({outcome.problem})" if outcome.problem else "is offline"
            print(f"W&B {state}. To upload this run: wandb sync {_typed(outcome.folder)}", file=sys.stderr)
        elif outcome.problem and not failed:  # a run that failed is logged whole when it resumes
            retry = f"python -m rlt.report run={_typed(self.folder)} logger=wandb"
            print(f"W&B did not get this run whole ({outcome.problem}). To upload it: {retry}", file=sys.stderr)

    def _send(self, message: Row) -> None:
        if self._mirror is None and not self._problem:
            try:
                self._mirror = _Mirror(self.folder, self._labels)
            except OSError as error:
                self._problem = describe(error)
        if self._mirror:
            self._mirror.send(message)


@contextmanager
def tracked(tracker: Tracker | None) -> Iterator[Tracker | None]:
    failed = True
    try:
        yield tracker
        failed = False
    finally:
        if tracker:
            tracker.close(failed)


def is_logged(folder: Path) -> bool:
    """Whether the folder's results are uploaded, or wait in an offline run that the user asked for."""
    if not (folder / "trials.jsonl").exists():
        return False
    synced = [run for run in _marked(folder, STANDBY) if any(run.glob("*.wandb.synced"))]
    return bool(_marked(folder, LOGGED) or synced)


def _record(folder: Path, outcome: Outcome) -> None:
    for superseded in _marked(folder, STANDBY):
        (superseded / STANDBY).unlink()
        for log in superseded.glob("*.wandb"):
            log.with_suffix(".wandb.synced").touch()  # so that `wandb sync` does not upload a second copy
    write_atomically(Path(outcome.folder) / (STANDBY if outcome.problem else LOGGED), _fingerprint(folder))


def _marked(folder: Path, marker: str) -> list[Path]:
    """The folders of the W&B runs that hold today's results and have this marker."""
    paths = [path for root in (folder, folder / ASIDE) for path in root.glob(f"wandb/*/{marker}")]
    return [path.parent for path in paths if path.read_text() == _fingerprint(folder)]


def _fingerprint(folder: Path) -> str:
    with (folder / "trials.jsonl").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _root(folder: Path) -> Path:
    """Where W&B may put its `wandb/`. It replaces and removes files there, so that must hold only our runs."""
    usual = folder / "wandb"
    if (folder / ".wandb").exists():  # the user's, and W&B would prefer it
        return folder / ASIDE
    if not os.path.lexists(usual):
        return folder
    is_ours = usual.is_dir() and all(entry.match(f"*run-*-{RUN_ID_PREFIX}*") for entry in usual.iterdir())
    return folder if is_ours else folder / ASIDE


def _model_files(folder: Path) -> list[Path]:
    paths = [folder.absolute() / name for name in MODEL_FILES]
    return [path for path in paths if path.exists()] if paths[0].exists() else []


def _typed(path: Path | str) -> str:
    """A path as the user would type it here."""
    path = Path(path).absolute()
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))


class _Mirror:
    """The process that runs `mirror`, seen from outside. Only `finish` waits for it."""

    def __init__(self, folder: Path, labels: Row) -> None:
        self._folder = folder
        self._scratch = tempfile.TemporaryDirectory(prefix="rlt-wandb-", ignore_cleanup_errors=True)
        self._outcome = Path(self._scratch.name) / "outcome.json"
        start = {"root": str(_root(folder).absolute()), "labels": labels, "connect_seconds": CONNECT_SECONDS}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from rlt.runs.mirror import mirror; mirror()", self._outcome],
            env=environment(self._scratch.name),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the run, which then tells the mirror
        )
        self._writer = ThreadPoolExecutor(1)  # a full pipe blocks this thread, and not the training
        self.send(start)

    def send(self, message: Row) -> None:
        """Queue a message. If the mirror has died, the message is lost and `finish` says so."""
        self._writer.submit(self._write, json.dumps(message).encode() + b"\n")

    def finish(self, failed: bool) -> Outcome:
        assert self._process.stdin
        try:
            model_seconds = sum(path.stat().st_size for path in _model_files(self._folder)) / SLOWEST_UPLOAD
            seconds = CONNECT_SECONDS if failed else UPLOAD_SECONDS + model_seconds
            self.send({"kind": "finish", "failed": failed, "seconds": seconds})
            self._process.wait(STARTUP_SECONDS + CONNECT_SECONDS + seconds)
            if self._outcome.exists():
                return Outcome(*read_json(self._outcome))
            return Outcome(problem=f"its process ended with status {self._process.returncode}")
        except subprocess.TimeoutExpired:
            return Outcome(problem="its process stopped answering")
        finally:
            self._process.kill()  # W&B's service ends with the process that started it
            self._process.wait()
            self._writer.shutdown()
            with suppress(OSError):
                self._process.stdin.close()
            self._scratch.cleanup()

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        self._process.stdin.write(line)
        self._process.stdin.flush()


def environment(scratch: str) -> dict[str, str]:
    """The mirror has the user's W&B settings, and needs no folder of theirs to be writable."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(NOT_INHERITED)}
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    ours = {"WANDB_DATA_DIR": scratch, "WANDB_CACHE_DIR": scratch, "PYTHONPATH": search_path}
    return environment | _session_settings() | ours


def _session_settings() -> dict[str, str]:
    """What the user has told W&B in this process, by `wandb.login` or `wandb.setup`, as environment variables."""
    library = sys.modules.get("wandb.sdk.wandb_setup")
    session = library and library.singleton().settings_if_loaded  # `wandb.setup()` would start a session
    if not session:
        return {}
    settings = {"WANDB_ENTITY": session.entity}
    if session.mode != "online":  # the default must not undo a later WANDB_MODE=offline
        settings["WANDB_MODE"] = session.mode
    if session.api_key:
        settings |= {"WANDB_API_KEY": session.api_key, "WANDB_BASE_URL": session.base_url}
    return {name: value for name, value in settings.items() if value}

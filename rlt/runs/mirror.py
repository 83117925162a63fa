"""The program that talks to W&B, in a process of its own. `tracking` starts it, and feeds it lines of JSON."""

import json
import os
import re
import secrets
import shutil
import sys
import textwrap
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rlt.runs.files import Row, write_json
from rlt.runs.results import columns

PROJECT = "rlt-lab"
RUN_ID_PREFIX = "rlt_"  # W&B's own ids have no underscore, so this tells our runs from the user's


class Outcome(NamedTuple):
    """How a W&B run ended. If W&B is disabled, every field is empty."""

    folder: str = ""  # W&B's own, once it holds all that was sent
    url: str = ""  # empty for an offline run
    problem: str = ""


def describe(error: Exception | str) -> str:
    return textwrap.shorten(str(error), 200, placeholder=" ...") or type(error).__name__


def mirror() -> NoReturn:
    """The mirror's program: log the messages on standard input, and write an `Outcome` to the file `argv[1]`."""
    try:
        outcome = _log_messages(json.loads(line) for line in sys.stdin)
    except Exception as error:  # W&B's failures have no common type, and each one is reported
        outcome = Outcome(problem=describe(error))
    _leave(outcome)


def _leave(outcome: Outcome) -> NoReturn:
    try:
        write_json(Path(sys.argv[1]), outcome)
    finally:
        os._exit(0)  # W&B's exit hook would wait for the server without a limit


def _log_messages(messages: Iterator[Row]) -> Outcome:
    start = next(messages)
    run, unreachable = _start(**start)
    if run is None:
        return Outcome()
    results = None
    end: Row = {"failed": True, "seconds": start["connect_seconds"]}  # if the run is killed, the messages just stop
    for message in messages:
        kind = message.pop("kind")
        if kind == "history":
            step = message.pop("step")
            run.log(message, step=step)
        elif kind == "results":
            results = message
        else:
            end = message
            break
    late = Outcome(problem=f"the upload did not finish in {end['seconds']:.0f} seconds")
    threading.Timer(end["seconds"], _leave, [late]).start()
    if results:
        _log_results(run, **results)
    outcome = Outcome(str(Path(run.dir).parent), "" if run.offline else run.url, unreachable)
    service_log = Path(run.settings.log_internal)
    run.finish(exit_code=int(end["failed"]))
    refusal = _refusal(service_log)
    return Outcome(problem=refusal) if refusal else outcome


def _start(root: str, labels: Row, connect_seconds: float) -> tuple[Any, str]:
    """The W&B run, or None if W&B is disabled; and what went wrong, if a logged-in user's run is offline."""
    import wandb

    ours = wandb.Settings(
        init_timeout=connect_seconds,
        silent=True,
        console="off",
        symlink=False,  # no `latest-run` or `debug.log`, so that our wandb/ holds only runs
        disable_git=True,
        x_disable_meta=True,  # host name and paths
        x_disable_stats=True,
        x_disable_viewer=True,  # a request that `init_timeout` does not limit
        x_save_requirements=False,
    )
    settings = wandb.setup(ours).settings
    if settings.mode == "disabled":
        return None, ""
    labels = labels | {"group": os.environ.get("WANDB_RUN_GROUP", labels["group"])}
    project = os.environ.get("WANDB_PROJECT", PROJECT)

    def init(mode: Any) -> Any:
        return wandb.init(id=RUN_ID_PREFIX + secrets.token_hex(6), project=project, dir=root, mode=mode, **labels)

    try:
        return init(settings.mode), ""
    except wandb.Error as error:  # also without a login, since there is no terminal to ask on
        logged_in = settings.api_key or settings.identity_token_file
        return init("offline"), describe(error) if logged_in else ""


def _log_results(run: Any, summary: Row, tables: dict[str, list[Row]], figures: Row, model: list[str]) -> None:
    """An offline run gets no artifacts: they refer to their files by full paths, which fail on another machine."""
    import wandb

    media = {f"tables/{name}": _table(run, f"tables/{name}", rows) for name, rows in tables.items()}
    run.log(media | {f"figures/{name}": wandb.Image(path) for name, path in figures.items()})
    run.summary.update(summary)
    if run.offline:
        for path in model:
            copy = shutil.copyfile(path, Path(run.dir) / Path(path).name)
            run.save(str(copy), base_path=run.dir)
    elif model:
        artifact = wandb.Artifact(f"model-{run.id}", type="model")
        for path in model:
            artifact.add_file(path, skip_cache=True)
        run.log_artifact(artifact)


def _table(run: Any, key: str, rows: list[Row]) -> Any:
    import wandb

    wandb.Table.MAX_ROWS = wandb.Table.MAX_ARTIFACT_ROWS  # a table's file would otherwise end at 10,000 rows
    names = columns(rows)
    table = wandb.Table([*names], [[row.get(name) for name in names] for row in rows], allow_mixed_types=True)
    if not run.offline:
        return table
    table.bind_to_run(run, key, run.step)  # what `run.log` does with a table, less the artifact
    return table.to_json(run)


def _refusal(service_log: Path) -> str:
    """What the server refused for good. `run.finish()` returns as usual then, and only the service's log tells."""
    errors = re.findall(r'"level":"ERROR[^"]*","msg":"([^"]*)', service_log.read_text("utf-8", errors="replace"))
    losses = (error for error in errors if re.search("upload|artifact|runfiles|fatal", error))  # others lose no data
    return next(map(describe, losses), "")

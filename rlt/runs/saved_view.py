"""`rlt.dashboard`. W&B's library runs in a process of its own, where it can neither prompt nor wait for ever."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from pydantic import Field

from rlt.settings import Settings

SAVE_SECONDS = 60


class DashboardSettings(Settings):
    name: str = Field("rlt-lab", min_length=1)  # of the saved view
    project: str | None = Field(None, min_length=1)  # none: the one that runs are logged to
    entity: str | None = Field(None, min_length=1)  # likewise


@dataclass(frozen=True)
class SavedView:
    url: str

    def show(self) -> None:
        print(f"W&B workspace: {self.url}")


def dashboard(settings: DashboardSettings) -> SavedView:
    from rlt.runs.mirror import PROJECT, Outcome  # not at the top, where every `--help` would wait for them
    from rlt.runs.tracking import environment

    view = settings.model_dump() | {"project": settings.project or os.environ.get("WANDB_PROJECT", PROJECT)}
    line = [sys.executable, "-P", "-c", "from rlt.runs.workspace import main; main()", json.dumps(view)]
    # The output goes to a file, since W&B's service would inherit a pipe and keep it open.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as output:
        try:
            done = subprocess.run(
                line,
                env=environment(scratch),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=SAVE_SECONDS,
                start_new_session=True,  # with no terminal to ask for a key on
            )
        except subprocess.TimeoutExpired:
            raise ValueError(f"W&B did not confirm the workspace within {SAVE_SECONDS} seconds") from None
        output.seek(0)
        printed = output.read().decode(errors="replace").splitlines()
    if done.returncode:
        outcome = Outcome(problem=printed[-1] if printed else f"its process ended with status {done.returncode}")
    else:
        outcome = Outcome(*json.loads(next(line for line in reversed(printed) if line.startswith('["'))))
    if outcome.problem:
        raise ValueError(f"W&B did not save the workspace: {outcome.problem}")
    return SavedView(outcome.url)

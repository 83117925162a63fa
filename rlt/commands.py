"""The `rlt` commands by name, for their entry points and for `rlt.run`."""

import pkgutil
from typing import TYPE_CHECKING

from rlt import cli, options
from rlt.comparison.settings import CompareSettings
from rlt.runs.saved_view import DashboardSettings
from rlt.settings import Settings

if TYPE_CHECKING:
    from rlt.runs.results import Results

COMMANDS: dict[str, tuple[type[Settings], str]] = {
    "train": (options.TrainSettings, "rlt.training.job:train"),
    "evaluate": (options.EvaluateSettings, "rlt.mechanism.accuracy:evaluate"),
    "intervene": (options.InterveneSettings, "rlt.mechanism.intervention:intervene"),
    "forming": (options.FormingSettings, "rlt.mechanism.programs.forming:forming"),
    "probe": (options.ProbeSettings, "rlt.mechanism.programs.probing:probe"),
    "patch": (options.PatchSettings, "rlt.mechanism.programs.patching:patch"),
    "trace": (options.TraceSettings, "rlt.mechanism.programs.tracing:trace"),
    "swap_text": (options.SwapTextSettings, "rlt.mechanism.text.swaps:swap_text"),
    "study": (options.StudySettings, "rlt.studies.runner:study"),
    "compare": (CompareSettings, "rlt.comparison.job:compare"),
    "dashboard": (DashboardSettings, "rlt.runs.saved_view:dashboard"),
    "report": (options.ReportSettings, "rlt.report:report"),
}


def main(name: str) -> None:
    cli.main(name, *COMMANDS[name])


def run(name: str, *overrides: str) -> "Results":
    """What `python -m rlt.<name> <overrides>` does, as a call: `rlt.run("train", "seed=1", "model=gru")`."""
    if name not in COMMANDS:
        raise ValueError(f"there is no command {name!r}; choose from {', '.join(COMMANDS)}")
    schema, function = COMMANDS[name]
    return pkgutil.resolve_name(function)(cli.compose(name, schema, *overrides))

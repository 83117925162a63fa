"""Rebuild a finished run's tables, figures and report from its trials.jsonl, and optionally log it."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from rlt.commands import main
from rlt.options import ReportSettings

if TYPE_CHECKING:
    from rlt.runs.results import Results


def report(settings: ReportSettings) -> "Results":
    from rlt.runs.run import Analysis, rebuild  # not at the top, where `--help` would wait for torch

    def analysis_of(command: str) -> Analysis:
        """The file only names its command; which code runs for it is the config's choice."""
        if (key := command.replace(".", "_")) not in settings.analyses:
            raise ValueError(f"{settings.run} was made by {command!r}, for which there is no analysis")
        return pkgutil.resolve_name(settings.analyses[key])

    if settings.run is None:
        raise ValueError("name the run to rebuild, with run=FOLDER")
    return rebuild(Path(settings.run).expanduser(), analysis_of, settings.logger == "wandb")


if __name__ == "__main__":
    main("report")

"""Rebuild a finished run's tables, figures and report from its trials.jsonl, and optionally log it."""

import pkgutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rlt.commands import main
from rlt.options import ReportSettings

if TYPE_CHECKING:
    from rlt.runs.results import Results
    from rlt.runs.run import Analysis


def analysis_of(command: str, analyses: Mapping[str, str], run: str) -> "Analysis":
    """The file only names its command; which code runs for it is the config's choice."""
    if (key := command.replace(".", "_")) not in analyses:
        raise ValueError(f"{run} was made by {command!r}, for which there is no analysis")
    return pkgutil.resolve_name(analyses[key])


def report(settings: ReportSettings) -> "Results":
    from rlt.runs.run import rebuild  # not at the top, where `--help` would wait for torch

    if settings.run is None:
        raise ValueError("name the run to rebuild, with run=FOLDER")
    analysis = partial(analysis_of, analyses=settings.analyses, run=settings.run)
    return rebuild(Path(settings.run).expanduser(), analysis, settings.logger == "wandb", settings.pdf)


if __name__ == "__main__":
    main("report")

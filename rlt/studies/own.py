"""The report of a user's own study: a comparison of its conditions for each experiment that they ran."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolz import dissoc, groupby

from rlt.comparison import report
from rlt.comparison.conditions import Condition, condition_of
from rlt.comparison.finished import Finished, read_runs
from rlt.comparison.job import trials_of
from rlt.comparison.settings import View
from rlt.runs.files import Row
from rlt.runs.results import Report, select

Line = tuple[str, int]  # a condition's name, and the place of a command in its list


def gather(summaries: list[Row], folder: Path) -> list[Row]:
    """The trials of each comparison. `summaries` has a row for each run, with its place in the study's `folder`."""
    runs = read_runs(folder / row["run"] for row in summaries)
    by_experiment: dict[str, dict[Line, list[Finished]]] = defaultdict(lambda: defaultdict(list))
    for row, run in zip(summaries, runs, strict=True):
        by_experiment[run.experiment][row["condition"], row["index"]].append(run)
    trials = []
    for experiment, by_line in by_experiment.items():
        part = re.sub(r"\W+", "_", experiment.replace("experiment=", ""))
        trials += [row | {"part": part} for row in trials_of(_conditions(by_line), View())]
    return trials


def _conditions(by_line: dict[Line, list[Finished]]) -> dict[str, Condition]:
    """A condition that runs one experiment twice is compared as two."""
    lines = Counter(name for name, _ in by_line)
    conditions = {}
    for (name, index), seeds in by_line.items():
        label = name if lines[name] == 1 else f"{name}, command {index}"
        conditions[label] = condition_of(seeds)
    return conditions


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="study")
    summary: Row = {}
    findings, sections, headline = [], [], []
    most_conditions = 0
    for part, rows in groupby("part", (row for row in trials if "part" in row)).items():
        own = [dissoc(row, "part") for row in rows]
        if not report.has_measures(own):
            findings.append(f"The runs of {part} have no rates to compare; each has its own report under runs/.")
            continue
        found = report.analyse(own)
        summary |= _prefixed(f"{part}/", found.summary)
        leads = found.summary["conditions"] >= most_conditions  # of experiments that tie, the last gives the headline
        findings.insert(0 if leads else len(findings), found.finding)
        if leads:
            most_conditions = found.summary["conditions"]
            headline = [{"experiment": part} | row for row in found.headline]
        sections += [
            replace(
                section,
                title=f"{found.summary['experiment']}: {section.title}",
                figures=_prefixed(f"{part}_", section.figures),
                tables=_prefixed(f"{part}_", section.tables),
            )
            for section in found.sections
        ]
    return Report(f"The {about['name']} study", "\n".join(findings), summary, sections, headline, terms=report.TERMS)


def _prefixed(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in named.items()}

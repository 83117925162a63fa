"""The report of a user's own study: a comparison of its conditions for each experiment that they ran."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from toolz import dissoc, groupby, keymap

from rlt.comparison import report
from rlt.comparison.conditions import condition_of
from rlt.comparison.finished import read_runs
from rlt.comparison.job import trials_of
from rlt.comparison.settings import View
from rlt.runs.files import Row
from rlt.runs.results import Report, group, select


def gather(summaries: list[Row], folder: Path) -> list[Row]:
    """The trials of each comparison. `summaries` has a row for each run, with its place in the study's `folder`."""
    runs = read_runs(folder / row["run"] for row in summaries)
    trials = []
    for experiment, found in groupby(lambda pair: pair[1].experiment, zip(summaries, runs, strict=True)).items():
        by_line = groupby(lambda pair: (pair[0]["condition"], pair[0]["index"]), found)
        lines = Counter(name for name, _ in by_line)
        conditions = {
            name if lines[name] == 1 else f"{name}, command {index}": condition_of([run for _, run in members])
            for (name, index), members in by_line.items()
        }
        part = re.sub(r"\W+", "_", experiment.replace("experiment=", ""))
        trials += [row | {"part": part} for row in trials_of(conditions, View())]
    return trials


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="study")
    summary: Row = {}
    findings, sections, headline, most = [], [], [], 0
    for key, rows in group((row for row in trials if "part" in row), ["part"]):
        part, own = key["part"], [dissoc(row, "part") for row in rows]
        if not report.has_measures(own):
            findings.append(f"The runs of {part} have no rates to compare; each has its own report under runs/.")
            continue
        found = report.analyse(own)
        findings.append(found.finding)
        summary |= keymap(f"{part}/{{}}".format, found.summary)
        if found.summary["conditions"] >= most:  # the headline is that of the last experiment with most conditions
            most, headline = found.summary["conditions"], [{"experiment": part} | row for row in found.headline]
        named = f"{part}_{{}}".format
        sections += [
            replace(
                section,
                title=f"{found.summary['experiment']}: {section.title}",
                figures=keymap(named, section.figures),
                tables=keymap(named, section.tables),
            )
            for section in found.sections
        ]
    return Report(f"The {about['name']} study", "\n".join(findings), summary, sections, headline)

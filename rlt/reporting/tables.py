"""A table as a reader sees it, on the page or in LaTeX: its cells as text, and the meaning of its columns and arms."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from toolz import unique

from rlt.reporting import glossary
from rlt.reporting.columns import column_meaning
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, cell, shown_columns

MOST_ROWS = 1000  # the page has to stay quick to open, and the CSV file has every row
ROWS_ON_A_PAGE = 40  # a longer table in LaTeX must be able to break
ESCAPES = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as options of the line break before it
    "*": "{*}",
    "\N{EN DASH}": "--",
}
SPECIAL = re.compile(f"[{re.escape(''.join(ESCAPES))}\\x00-\\x1f\\x7f]")


@dataclass(frozen=True)
class Shown:
    columns: list[str]
    cells: list[list[str]]
    numeric: list[bool]  # for each column
    total: int  # rows, with those that are not shown
    meanings: dict[str, str]  # by column
    arms: dict[str, str]
    unexplained: list[str]


def shown(rows: list[Row], report: Report, section: Section | None = None) -> Shown:
    """A section's own meanings go before the report's and the glossary's. The headline has no section."""
    terms, arms = {**report.terms, **(section.terms if section else {})}, dict(report.arms)
    if section:
        arms |= section.arms
    else:
        source = _source_of(rows, report)
        terms |= {**source.terms, **report.headline_terms}
        arms |= source.arms
    names, first = shown_columns(rows), rows[:MOST_ROWS]
    meanings = {name: column_meaning(name, terms) for name in names}
    used = unique(row[name] for name in glossary.ARM_COLUMNS if name in names for row in rows if row.get(name))
    explained = {name: glossary.arm_meaning(name, arms) for name in used}
    return Shown(
        columns=names,
        cells=[[cell(row, name, report.step_name) for name in names] for row in first],
        numeric=[any(type(row.get(name)) in (int, float) for row in first) for name in names],
        total=len(rows),
        meanings={name.replace("_", " "): meaning for name, meaning in meanings.items() if meaning},
        arms={glossary.titled(name): meaning or glossary.OWN_ARM for name, meaning in explained.items()},
        unexplained=[name for found in (meanings, explained) for name, meaning in found.items() if not meaning],
    )


def _source_of(headline: list[Row], report: Report) -> Section:
    """The first section with a table that has most of the headline's columns."""
    wanted = set(headline[0]) if headline else set()

    def shared(section: Section) -> int:
        return max((len(wanted & rows[0].keys()) for rows in section.tables.values() if rows), default=0)

    return max(report.sections, key=shared, default=Section("", ""))


def shown_in(report: Report) -> Mapping[str, Shown]:
    return {name: shown(rows, report, section) for section in report.sections for name, rows in section.tables.items()}


def latex(table: Shown) -> str:
    """For `\\input`. It needs the package booktabs, and if it is long also longtable."""
    if not table.cells:
        return "% This table has no rows.\n"
    is_long = len(table.cells) > ROWS_ON_A_PAGE
    kind = "longtable" if is_long else "tabular"
    in_words = [name in glossary.ARM_COLUMNS or name in ("outcome", "subset") for name in table.columns]

    def line(cells: list[str]) -> str:
        texts = (glossary.words(text) if named else text for text, named in zip(cells, in_words, strict=True))
        return " & ".join(map(_escaped, texts)) + r" \\"

    lines = [f"% Needs \\usepackage{{booktabs{',longtable' if is_long else ''}}}."]
    if table.total > len(table.cells):
        lines.append(f"% These are the first {len(table.cells)} of {table.total} rows; the CSV file has them all.")
    lines.append(f"\\begin{{{kind}}}{{{''.join('r' if numeric else 'l' for numeric in table.numeric)}}}")
    lines += [r"\toprule", line([name.replace("_", " ") for name in table.columns]), r"\midrule"]
    lines += [r"\endhead"] if is_long else []
    return "\n".join([*lines, *map(line, table.cells), r"\bottomrule", f"\\end{{{kind}}}", ""])


def _escaped(text: str) -> str:
    return SPECIAL.sub(lambda found: ESCAPES.get(found[0], " "), text)

"""A run's results as HTML: one page that needs no other file, and a short form for a notebook."""

import base64
import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from functools import cache
from html import escape

import jinja2
from markupsafe import Markup

from rlt.reporting import glossary
from rlt.reporting.browser import browser_data
from rlt.reporting.tables import Shown, shown
from rlt.runs.results import Results

NOTEBOOK_FIGURES = 2


def page(results: Results, tables: Mapping[str, Shown], drawings: Mapping[str, bytes]) -> str:
    """`drawings` has each figure as SVG."""
    sections = []
    for section in results.sections:
        own = {name: tables[name] for name in section.tables}
        arms = {name: meaning for table in own.values() for name, meaning in table.arms.items()}
        sections.append((section, own, arms))
    browser_after = next((index for index, section in enumerate(results.sections) if section.trials), None)
    browser = browser_data(results)
    return _filled("report.html", results, drawings, sections=sections, browser=browser, browser_after=browser_after)


def for_notebook(results: Results) -> str:
    first = list(results.figures.items())[:NOTEBOOK_FIGURES]
    return _filled("notebook.html", results, {name: figure.render(["svg"])["svg"] for name, figure in first})


def _filled(template: str, results: Results, drawings: Mapping[str, bytes], **more: object) -> str:
    encoded = {name: Markup(base64.b64encode(drawing).decode()) for name, drawing in drawings.items()}
    has_grids = any(section.grids for section in results.sections)  # which show what the headline would
    headline = shown(results.headline, results) if results.headline and not has_grids else None
    return _templates().get_template(template).render(results=results, drawings=encoded, headline=headline, **more)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(loader=jinja2.PackageLoader("rlt.reporting", ""), autoescape=True, trim_blocks=True)
    templates.globals.update(body=_body, marked=_marked, whose=glossary.OUTCOMES)
    return templates


def _body(table: Shown) -> Markup:
    """A template's loop would take several times as long over so many cells."""
    tags = ['<td class="n">' if numeric else "<td>" for numeric in table.numeric]
    rows = ("".join(tag + escape(text) for tag, text in zip(tags, cells, strict=True)) for cells in table.cells)
    return Markup("\n".join(f"<tr>{row}" for row in rows))


def _marked(text: str, other: str) -> Markup:
    """The text, with the words marked in which it differs from the other."""
    ours, theirs = (re.findall(r"\s+|\S+", one) for one in (text, other))
    if len(ours) == len(theirs):
        kept = {index for index, word in enumerate(ours) if word == theirs[index]}
    else:
        blocks = SequenceMatcher(None, ours, theirs).get_matching_blocks()
        kept = {index for block in blocks for index in range(block.a, block.a + block.size)}
    parts = (escape(word) if index in kept else f"<mark>{escape(word)}</mark>" for index, word in enumerate(ours))
    return Markup("".join(parts))

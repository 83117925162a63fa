"""Results as files: figures, CSV tables, the HTML page and results.json."""

import base64
import csv
import io
from typing import Any

import jinja2

from rlt.runs import figures
from rlt.runs.files import FORMAT, Row, write_atomically, write_json
from rlt.runs.results import Results, cell, columns

MOST_ROWS = 1000  # for each table on the page, which has to stay quick to open


def export(results: Results) -> None:
    folder, images = results.folder, {}
    for name, figure in results.figures.items():
        files = figures.render(figure)
        images[name] = base64.b64encode(files["svg"]).decode()
        for kind, content in files.items():
            write_atomically(folder / "figures" / f"{name}.{kind}", content)
    for name, rows in results.tables.items():
        write_atomically(folder / "tables" / f"{name}.csv", _csv(rows))
    pages = jinja2.Environment(loader=jinja2.PackageLoader("rlt.runs", ""), autoescape=True, trim_blocks=True)
    page = pages.get_template("report.html").render(
        results=results, images=images, cell=cell, columns=columns, most_rows=MOST_ROWS
    )
    write_atomically(folder / "report.html", page)
    summary = {"finding": results.finding} | results.summary
    record = {
        "format": FORMAT,
        "provenance": results.provenance,
        "summary": summary,
        "tables": results.tables,
    }
    write_json(folder / "results.json", record)


def _csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns(rows))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

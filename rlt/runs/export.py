"""Results as files: figures, tables as CSV and LaTeX, the HTML page and results.json."""

import base64
import csv
import html
import io
from pathlib import Path
from typing import Any

from rlt.reporting.page import page
from rlt.reporting.tables import latex, shown, shown_in
from rlt.runs.files import FORMAT, Row, as_json, read_json, write_atomically
from rlt.runs.ledger import Ledger
from rlt.runs.results import Results, columns


def export(results: Results) -> None:
    folder, tables, drawings = results.folder, shown_in(results), {}
    files: dict[Path, bytes] = {}
    for name, figure in results.figures.items():
        rendered = figure.render()
        drawings[name] = rendered["svg"]
        files |= {folder / "figures" / f"{name}.{kind}": content for kind, content in rendered.items()}
    for name, rows in results.tables.items():
        files[folder / "tables" / f"{name}.csv"] = _csv(rows)
        files[folder / "tables" / f"{name}.tex"] = latex(tables[name]).encode()
    if results.headline:
        files[folder / "tables" / "headline.tex"] = latex(shown(results.headline, results)).encode()
    files[folder / "report.html"] = page(results, tables, drawings).encode()
    summary = {"finding": results.finding} | results.summary
    record = {"format": FORMAT, "provenance": results.provenance, "summary": summary, "tables": results.tables}
    files[folder / "results.json"] = as_json(record)
    _write_all(folder, files)


def export_pdfs(results: Results) -> None:
    """Few runs end in a paper, and a PDF takes longer to write than both other formats, so this is only on request."""
    folder = results.folder
    drawn = {
        folder / "figures" / f"{name}.pdf": figure.render(["pdf"])["pdf"] for name, figure in results.figures.items()
    }
    _write_all(folder, drawn)


def _write_all(folder: Path, files: dict[Path, bytes]) -> None:
    Ledger(folder).require_ours(files)
    for path, content in files.items():
        write_atomically(path, content)


def recognise_export(ledger: Ledger, provenance: Row) -> None:
    """Enter the files that an export of this run left in a folder with no ledger, as those of format 1 may be."""
    folder = ledger.folder
    try:
        record = read_json(folder / "results.json")
    except (OSError, ValueError):
        return
    if not isinstance(record, dict) or record.get("provenance") != provenance:
        return
    tables = {folder / "tables" / f"{name}.csv": _csv(rows) for name, rows in record["tables"].items()}
    ours = [folder / "results.json", *(path for path in tables if _content(path) == tables[path])]
    stored_page = _content(folder / "report.html")
    if provenance["command"] in html.unescape(stored_page.decode(errors="replace")):
        ours.append(folder / "report.html")
    for drawing in folder.glob("figures/*.svg"):
        if base64.b64encode(drawing.read_bytes()) + b'"' in stored_page:
            picture = drawing.with_suffix(".png")
            ours += [drawing, picture] if b"Matplotlib" in _content(picture) else [drawing]
    for path in ours:
        ledger.enter(path, path.read_bytes())


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _csv(rows: list[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns(rows))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode()


def _inert(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

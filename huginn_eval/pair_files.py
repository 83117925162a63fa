"""A user's own pairs, from CSV or JSON Lines."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from huginn_eval.pairs import Pair, assign_splits
from rlt.runs.files import read_text

REQUIRED = ("recipient", "recipient_answer", "donor", "donor_answer")
COLUMNS = (*REQUIRED, "kind", "split")
MAX_BYTES, MAX_PAIRS, MAX_ANSWER = 20_000_000, 10_000, 100  # the last in characters
TITLE_ROWS = 20  # how far down the header may be

Record = tuple[int, dict[str, Any]]  # a line number, and values by column


def read_pairs(path: str | Path) -> list[Pair]:
    """Columns `recipient`, `recipient_answer`, `donor`, `donor_answer`, and optionally `kind` and `split`."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"prompts={path} is not templates, register or a file")
    text = read_text(path, MAX_BYTES)
    try:
        return parse_pairs(text)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error


def parse_pairs(text: str) -> list[Pair]:
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")  # unseen, but they change the tokens
    reader = _json_records if text.lstrip().startswith(("{", "[")) else _csv_records
    try:
        records = list(islice(reader(text), MAX_PAIRS + 1))
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV, perhaps for an unpaired quotation mark: {error}") from error
    if not 0 < len(records) <= MAX_PAIRS:
        raise ValueError(f"it holds {'too many' if records else 'no'} pairs; 1 to {MAX_PAIRS:,} are allowed")
    has_splits = any(record.get("split") for _, record in records)
    pairs = []
    lines: dict[str, int] = {}
    for line, record in records:
        try:
            pair = _pair(record, has_splits)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from error
        if pair.key in lines:
            raise ValueError(f"line {line} repeats the prompts of line {lines[pair.key]}, and would count twice")
        pairs.append(pair)
        lines[pair.key] = line
    return pairs if has_splits else assign_splits(pairs)


def _pair(record: dict[str, Any], has_splits: bool) -> Pair:
    values = {name: record[name] for name in COLUMNS if record.get(name) not in (None, "")}
    for name in (*REQUIRED, "split") if has_splits else REQUIRED:
        if name not in values:
            raise ValueError(f"{name} is missing or empty")
    for name, value in values.items():
        if not isinstance(value, str):
            raise ValueError(f"{name} is {json.dumps(value)}, not text or a number")
        if name.endswith("_answer") and len(value) > MAX_ANSWER:
            raise ValueError(f"{name} is longer than the limit of {MAX_ANSWER} characters")
    labels = {name: values[name].strip().lower() for name in ("kind", "split") if name in values}
    return Pair(**values | labels)


def _column(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading.strip())).lower()


def _json_records(text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"line {number} is not one whole JSON object, as JSON Lines needs") from error
        if not isinstance(record, dict):
            raise ValueError(f"line {number} is not a JSON object; JSON Lines has one object a line")
        yield number, {_column(key): value for key, value in record.items()}


def _csv_records(text: str) -> Iterator[Record]:
    lines = io.StringIO(text, newline="").readlines()
    skipped, delimiter, header = _find_header(lines)
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise ValueError(f"the header has two columns named {repeated[0]}")
    rows = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    for row in rows:
        line = skipped + rows.line_num
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header; quote text that holds {delimiter!r}")
        if any(cell.strip() for cell in row) and [_column(cell) for cell in row] != header:
            yield line, dict(zip(header, row, strict=False))


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, and the separator under which it has the required columns."""
    for number, line in enumerate(lines[:TITLE_ROWS], 1):
        for delimiter in ",;\t|":
            header = [
                _column(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if set(REQUIRED) <= set(header):
                return number, delimiter, header
    raise ValueError(
        f"no header with the columns {', '.join(REQUIRED)} in its first {TITLE_ROWS} lines, "
        "and it does not start with { as JSON Lines does"
    )

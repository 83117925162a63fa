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

from rlt.engine.pairs import Pair, assign_groups, assign_splits
from rlt.runs.files import read_text

REQUIRED = ("recipient", "recipient_answer", "donor", "donor_answer")
COLUMNS = (*REQUIRED, "kind", "split", "group", "recipient_label", "donor_label")
ANSWERS = ("recipient_answer", "donor_answer")
MAX_BYTES, MAX_PAIRS, MAX_ANSWER = 20_000_000, 10_000, 100  # the last in characters
TITLE_ROWS = 20  # how far down the header may be

Record = tuple[int, dict[str, Any]]  # a line number, and values by column


def read_pairs(path: str | Path) -> list[Pair]:
    """The file has the `REQUIRED` columns, and may have the other `COLUMNS`."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"prompts={path} is neither a file nor the name of a set of prompts")
    text = read_text(path, MAX_BYTES)
    try:
        return parse_pairs(text)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error


def parse_pairs(text: str) -> list[Pair]:
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")  # unseen, but they change the tokens
    reader = _json_records if re.match(r'\s*(\{\s*["}]|\[\s*([{\]"]|$))', text) else _csv_records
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
    labelled = [pair.recipient_label is not None for pair in pairs]
    if any(labelled) and not all(labelled):
        raise ValueError(f"line {lines[pairs[labelled.index(False)].key]} has no labels, and other lines have")
    pairs = assign_groups(pairs)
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
    lowered = {name: values[name].strip().lower() for name in ("kind", "split") if name in values}
    return Pair(**values | lowered)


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
    kept = []
    for row in rows:
        line = skipped + rows.line_num
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header; quote text that holds {delimiter!r}")
        if any(cell.strip() for cell in row) and [_column(cell) for cell in row] != header:
            kept.append((line, row))
    if delimiter == ",":
        _require_whole_numbers(header, kept, lines)
    records = [(line, dict(zip(header, row, strict=False))) for line, row in kept]
    _require_one_way_to_write_numbers(records, delimiter)
    yield from records


def _require_whole_numbers(header: list[str], rows: list[tuple[int, list[str]]], lines: list[str]) -> None:
    """An unquoted 1,250 is two cells. Where a spare column takes the second, nothing else would show it."""
    for column in map(header.index, ANSWERS):
        following = ["".join(row[column + 1 : column + 2]).strip() for _, row in rows]
        if all(map(str.isdigit, following)) and any(len(cell) != 3 for cell in following):
            continue  # a column of numbers, such as an id
        for line, row in rows:
            joined = ",".join(row[column : column + 2])
            if re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}(\.\d+)?", joined) and joined in lines[line - 1]:
                raise ValueError(
                    f"line {line}: the comma in {joined} may be part of the answer, or may end it. "
                    f'Write "{joined}" if it is one number, and "{row[column]}",{row[column + 1]} if it is two cells'
                )


def _require_one_way_to_write_numbers(records: list[Record], delimiter: str) -> None:
    """Where the decimal mark is a comma, as it is where files have semicolons, 1.250 is a whole number."""
    answers = [(line, record.get(name, "").strip()) for line, record in records for name in ANSWERS]
    has_decimal_comma = any(re.fullmatch(r"-?\d+,(\d{1,2}|\d{4,})|-?0,\d+", answer) for _, answer in answers)
    marks = ".," if has_decimal_comma else "." if delimiter == ";" else None
    for line, answer in answers:
        if marks and re.fullmatch(rf"-?[1-9]\d{{0,2}}[{marks}]\d{{3}}", answer):
            whole, decimal = re.sub("[.,]", "", answer), answer.replace(",", ".") + "0"
            raise ValueError(
                f"line {line}: {answer} is ambiguous in a file with "
                f"{'decimal commas' if has_decimal_comma else 'semicolons'}. Write {whole} or {decimal}"
            )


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

"""The rows of a user's CSV or JSON Lines file, as spreadsheets and scripts write them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

TITLE_ROWS = 20  # how far down the header may be
MAX_ANSWER = 100  # characters
JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*([{\]"]|$))')  # an object or a list, but not a title such as [draft]

Record = tuple[int, dict[str, Any]]  # a line number, and values by column


@dataclass(frozen=True)
class Layout:
    """What one kind of file holds. Columns that it does not name are ignored."""

    rows: str  # what its rows are called, as in "pairs"
    most: int
    required: tuple[str, ...]
    optional: tuple[str, ...]
    answers: tuple[str, ...]  # the columns in which a number must be unambiguous

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.required, *self.optional


def parse_records(text: str, layout: Layout) -> list[Record]:
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ")  # unseen, but they change the tokens
    found = _json_records(text) if JSON_START.match(text) else _csv_records(text, layout)
    try:
        records = list(islice(found, layout.most + 1))
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV, perhaps for an unpaired quotation mark: {error}") from error
    if not 0 < len(records) <= layout.most:
        raise ValueError(f"it holds {'too many' if records else 'no'} {layout.rows}; 1 to {layout.most:,} are allowed")
    return records


def text_values(record: dict[str, Any], layout: Layout, also_required: Collection[str] = ()) -> dict[str, Any]:
    """A record's values in the layout's columns, each of which is text and not empty."""
    values = {name: record[name] for name in layout.columns if record.get(name) not in (None, "")}
    for name in (*layout.required, *also_required):
        if name not in values:
            raise ValueError(f"{name} is missing or empty")
    for name, value in values.items():
        if not isinstance(value, str):
            raise ValueError(f"{name} is {json.dumps(value)}, not text or a number")
        if name in layout.answers and len(value) > MAX_ANSWER:
            raise ValueError(f"{name} is longer than the limit of {MAX_ANSWER} characters")
    return values


def _column(heading: str) -> str:
    """`Donor Answer`, `donor-answer` and `donorAnswer` are all `donor_answer`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", heading.strip())
    return re.sub(r"[\s_-]+", "_", words).lower()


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


def _csv_records(text: str, layout: Layout) -> Iterator[Record]:
    lines = io.StringIO(text, newline="").readlines()
    skipped, delimiter, header = _find_header(lines, layout.required)
    if repeated := [name for name in layout.columns if header.count(name) > 1]:
        raise ValueError(f"the header has two columns named {repeated[0]}")
    kept = []
    for line, row in _csv_rows(lines, skipped, delimiter):
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header; quote text that holds {delimiter!r}")
        is_empty = not any(cell.strip() for cell in row)
        repeats_header = [_column(cell) for cell in row] == header
        if not is_empty and not repeats_header:
            kept.append((line, row))
    if delimiter == ",":
        _require_whole_numbers(header, kept, lines, layout.answers)
    records = [(line, dict(zip(header, row, strict=False))) for line, row in kept]
    _require_one_way_to_write_numbers(records, delimiter, layout.answers)
    yield from records


def _csv_rows(lines: list[str], skipped: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its last line."""
    rows = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped
    try:
        for row in rows:
            line = skipped + rows.line_num
            yield line, row
    except csv.Error as error:
        raise csv.Error(f"{error}, in the row that starts on line {line + 1}") from error


def _require_whole_numbers(
    header: list[str], rows: list[tuple[int, list[str]]], lines: list[str], columns: Collection[str]
) -> None:
    """An unquoted 1,250 is two cells. Where a spare column takes the second, nothing else would show it."""
    for column in map(header.index, columns):
        following = [row[column + 1].strip() if len(row) > column + 1 else "" for _, row in rows]
        if all(map(str.isdigit, following)) and any(len(cell) != 3 for cell in following):
            continue  # a column of numbers, such as an id
        for line, row in rows:
            joined = ",".join(row[column : column + 2])
            is_cut = len(row) > column + 1 and joined in lines[line - 1]
            if is_cut and re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}(\.\d+)?", joined):
                raise ValueError(
                    f"line {line}: the comma in {joined} may be part of the answer, or may end it. "
                    f'Write "{joined}" if it is one number, and "{row[column]}",{row[column + 1]} if it is two cells'
                )


def _require_one_way_to_write_numbers(records: list[Record], delimiter: str, columns: Collection[str]) -> None:
    """Where the decimal mark is a comma, as it is where files have semicolons, 1.250 is a whole number."""
    answers = [(line, record.get(name, "").strip()) for line, record in records for name in columns]
    has_decimal_comma = any(re.fullmatch(r"-?\d+,(\d{1,2}|\d{4,})|-?0,\d+", answer) for _, answer in answers)
    if not has_decimal_comma and delimiter != ";":
        return
    marks, cause = (".,", "decimal commas") if has_decimal_comma else (".", "semicolons")
    for line, answer in answers:
        if re.fullmatch(rf"-?[1-9]\d{{0,2}}[{marks}]\d{{3}}", answer):
            whole = re.sub("[.,]", "", answer)
            decimal = answer.replace(",", ".") + "0"
            raise ValueError(f"line {line}: {answer} is ambiguous in a file with {cause}. Write {whole} or {decimal}")


def _find_header(lines: list[str], required: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, and the separator under which it has the required columns."""
    for number, line in enumerate(lines[:TITLE_ROWS], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_column(cell) for cell in cells]
            if set(required) <= set(header):
                return number, delimiter, header
    raise ValueError(
        f"no header with the columns {', '.join(required)} in its first {TITLE_ROWS} lines, "
        "and it does not start with { as JSON Lines does"
    )

"""Atomic writes, and the JSON forms of a run's files."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

FORMAT = 1


def write_atomically(path: Path, content: bytes | str) -> None:
    """Afterwards `path` holds all of `content`, or what it held before, whenever the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, f"cannot write {path}: {error.strerror}") from error


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return _parse(path, path.read_bytes())


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    encode = json.JSONEncoder(allow_nan=False).encode
    write_atomically(path, "".join(encode(row) + "\n" for row in rows))


def read_rows(path: Path) -> list[Row]:
    return [_parse(path, line) for line in path.read_bytes().splitlines() if line.strip()]


def require_format(record: Any, path: Path) -> None:
    """Refuse a file that this project did not write, or that a later release wrote."""
    version = record.get("format") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} was not written by this project: it has no format number")
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, but this release reads format {FORMAT}; upgrade it")


def _parse(path: Path, content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise ValueError(f"{path} is damaged or is not JSON: {error}") from error

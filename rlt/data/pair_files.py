"""A user's own pairs, from CSV or JSON Lines."""

from pathlib import Path
from typing import Any

from rlt.data.records import Layout, parse_records, text_values
from rlt.engine.pairs import Pair, assign_groups, assign_splits
from rlt.runs.files import read_text

REQUIRED = ("recipient", "recipient_answer", "donor", "donor_answer")
OPTIONAL = ("kind", "split", "group", "recipient_label", "donor_label")
LAYOUT = Layout("pairs", 10_000, REQUIRED, OPTIONAL, answers=("recipient_answer", "donor_answer"))
MAX_BYTES = 20_000_000


def read_pairs(path: str | Path) -> list[Pair]:
    """The file has the `REQUIRED` columns, and may have the `OPTIONAL` ones."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"prompts={path} is neither a file nor the name of a set of prompts")
    text = read_text(path, MAX_BYTES)
    try:
        return parse_pairs(text)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from error


def parse_pairs(text: str) -> list[Pair]:
    records = parse_records(text, LAYOUT)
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
    values = text_values(record, LAYOUT, also_required=["split"] if has_splits else [])
    lowered = {name: values[name].strip().lower() for name in ("kind", "split") if name in values}
    return Pair(**values | lowered)

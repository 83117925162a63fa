"""A user's inputs and answers, from CSV or JSON Lines, in three splits that share no input."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlt.data.records import Layout, parse_records, text_values
from rlt.runs.files import read_text
from rlt.runs.provenance import digest

LAYOUT = Layout("examples", 1_000_000, required=("input", "answer"), optional=("group",), answers=("answer",))
MAX_BYTES = 100_000_000
PRECEDENCE = ("test", "validation", "training")  # an input stays in the first that has it, so a test file stays whole

Cut = Callable[[str], tuple[str, ...]]


@dataclass(frozen=True)
class Example:
    tokens: tuple[str, ...]
    answer: str
    group: str | None
    place: str  # its file and line


@dataclass(frozen=True)
class Repeat:
    """A row that is left out, since its input is counted elsewhere."""

    split: str
    place: str
    counted_in: str
    counted_at: str


def read_examples(names: Iterable[str], cut: Cut) -> list[Example]:
    """The rows of these files. `cut` gives the tokens of an input."""
    examples = []
    for name in names:
        path = Path(name).expanduser()
        if not path.is_file():
            raise ValueError(f"there is no file {name}")
        text = read_text(path, MAX_BYTES)
        try:
            records = parse_records(text, LAYOUT)
        except ValueError as error:
            raise ValueError(f"{path.name}: {error}") from error
        examples += [_example(record, f"{path.name}, line {line}", cut) for line, record in records]
    return examples


def _example(record: dict[str, Any], place: str, cut: Cut) -> Example:
    if isinstance(record.get("answer"), bool):
        record = record | {"answer": json.dumps(record["answer"])}
    trimmed = {name: value.strip() if isinstance(value, str) else value for name, value in record.items()}
    try:
        values = text_values(trimmed, LAYOUT)
        return Example(cut(values["input"]), values["answer"], values.get("group"), place)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error


def split_examples(
    given: Mapping[str, Sequence[Example]], shares: Mapping[str, float]
) -> tuple[dict[str, list[Example]], list[Repeat]]:
    """The three splits, and the rows left out. A split that is not given takes its share of the training's rows."""
    splits: dict[str, list[Example]] = {split: [] for split in PRECEDENCE}
    counted: dict[tuple[str, ...], tuple[str, Example]] = {}
    repeats = []
    for split in PRECEDENCE:
        for example in given.get(split, ()):
            home, first = counted.setdefault(example.tokens, (split, example))
            if first is example:
                splits[split].append(example)
            elif first.answer == example.answer:
                repeats.append(Repeat(split, example.place, home, first.place))
            else:
                raise ValueError(
                    f"{example.place} has the input of {first.place}, but the answer {example.answer!r} "
                    f"instead of {first.answer!r}; keep one"
                )
    without_file = {split: share for split, share in shares.items() if split not in given}
    splits |= _hold_out(splits["training"], without_file)
    if empty := [split for split in PRECEDENCE if not splits[split]]:
        cause = f"{len(repeats):,} rows repeat an input" if repeats else "there are too few inputs or groups"
        raise ValueError(f"no example is left for {empty[0]}: {cause}")
    return splits, repeats


def _hold_out(examples: Sequence[Example], shares: Mapping[str, float]) -> dict[str, list[Example]]:
    """Hashes choose, so neither the seed nor the order of the rows matters. A group stays together."""
    units = [digest(example.group or example.tokens) for example in examples]
    waiting = sorted(set(units))
    home: dict[str, str] = {}
    total = len(waiting)
    for split, share in sorted(shares.items()):  # test first, so that the validation's share cannot move it
        count = max(1, math.floor(share * total))
        home |= dict.fromkeys(waiting[:count], split)
        waiting = waiting[count:]
    splits: dict[str, list[Example]] = {split: [] for split in ("training", *shares)}
    for example, unit in zip(examples, units, strict=True):
        splits[home.get(unit, "training")].append(example)
    return splits

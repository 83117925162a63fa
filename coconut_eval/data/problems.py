"""Problems, and the three file formats in which GSM8K circulates."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlt.engine.answers import as_number, same_answer
from rlt.runs.files import read_text

MAX_FILE_BYTES = 500_000_000  # Coconut's 385k training rows take under 200 MB as JSON

NUMBER_IN_TEXT = re.compile(r"\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<!\w)\.\d+")

_STEP = re.compile(r"<<[^<>]*>>")
_JSON = json.JSONDecoder(parse_int=str, parse_float=str)  # numbers keep their spelling


@dataclass(frozen=True)
class Problem:
    """A question, its reference steps such as `<<4+9=13>>`, and its answer."""

    question: str
    steps: tuple[str, ...]
    answer: str
    origin: str = "a generated problem"  # how messages name it

    @property
    def values(self) -> tuple[str | None, ...]:
        """Each step's result; None where that is not a decimal number."""
        return tuple(as_number(step.removesuffix(">>").rpartition("=")[2]) for step in self.steps)


def read_problems(path: str | Path) -> list[Problem]:
    """Read `question||steps #### answer` lines, Coconut's JSON or OpenAI's JSON Lines, told apart by content."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ValueError(f"There is no file of problems at {path}.")
    text = read_text(path, MAX_FILE_BYTES)

    is_json = re.match(r'\s*(\[\s*[{\]]|\{\s*")', text)
    problems = []
    for line, row in _json_rows(text, path.name) if is_json else _text_rows(text):
        origin = f"{path.name}, line {line}"
        problem = _from_object(row, origin) if is_json else _from_line(row, origin)
        if not problem.question or not problem.answer:
            raise ValueError(f"{origin}: the {'answer' if problem.question else 'question'} is empty.")
        if re.fullmatch(r"-?\d+,\d+", problem.answer) and as_number(problem.answer) is None:
            raise ValueError(
                f"{origin}: the answer {problem.answer!r} is not a number like 1250, 1,250 or 0.5. Write a decimal "
                "with a point, and a list with a space after each comma."
            )
        problems.append(problem)
    if not problems:
        raise ValueError(f"{path.name} holds no problems.")
    return problems


def distinct(problems: Iterable[Problem]) -> list[Problem]:
    """Each question once, as a score needs: a repeat is no new evidence, and would be its own control."""
    first: dict[str, Problem] = {}
    for problem in problems:
        known = first.setdefault(problem.question, problem)
        if not same_answer(known.answer, problem.answer):
            raise ValueError(f"{problem.origin}: this question has another answer in {known.origin}.")
    return list(first.values())


def _text_rows(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(), which also breaks at separators that can stand inside a question.
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_rows(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each value of one array, or of a run of values, with the line on which it starts."""
    opening = re.match(r"\s*\[", text)
    if opening and not text.rstrip().endswith("]"):
        raise ValueError(f"{name}: the JSON list is not closed. Was the file cut short?")
    position, end = (opening.end(), text.rindex("]")) if opening else (0, len(text))
    line, counted = 1, 0
    next_value = re.compile(r"[^\s,]")
    while found := next_value.search(text, position, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            row, position = _JSON.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{name}, line {line}: this row is not valid JSON: {error}.") from None
        yield line, row


def _from_line(line: str, origin: str) -> Problem:
    question, bars, rest = line.rpartition("||")
    steps, hashes, answer = rest.partition("####")
    if not bars or not hashes or "####" in question.partition("||")[2]:
        raise ValueError(f"{origin}: expected one `question||steps #### answer`, found {line[:60]!r}.")
    if stray := _STEP.sub("", steps).strip():
        raise ValueError(f"{origin}: steps are written like <<4+9=13>>, but found {stray[:60]!r}.")
    return Problem(question.strip(), tuple(_STEP.findall(steps)), answer.strip(), origin)


def _from_object(row: Any, origin: str) -> Problem:
    fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    for key in ("question", "answer"):
        if not isinstance(fields.get(key), str):
            raise ValueError(f'{origin}: each row must be an object with text under "{key}".')
    working, _, answer = fields["answer"].rpartition("####")
    steps = fields.get("steps", _STEP.findall(working))
    if not isinstance(steps, list) or not all(isinstance(step, str) for step in steps):
        raise ValueError(f'{origin}: "steps" must be a list of texts like "<<4+9=13>>".')
    written = tuple(step.strip() for step in steps if step.strip())
    return Problem(fields["question"].strip(), written, answer.strip(), origin)

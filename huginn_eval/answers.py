"""Whose answer does a text give? Judged on text, so tokenisation and a leading space do not matter."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache

NUMBER = re.compile(r"(-?)(0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.(\d+))?", re.ASCII)


@lru_cache(maxsize=4096)
def spellings(answer: str) -> tuple[str, ...]:
    """The texts that count as `answer`, the plainest first. Only a number has several.

    >>> spellings("1,250.00")
    ('1250', '1,250', '1,250.00')
    """
    if not (number := NUMBER.fullmatch(answer)):
        return (answer,)
    sign, whole, decimals = number[1], int(number[2].replace(",", "")), (number[3] or "").rstrip("0")
    tail = f".{decimals}" if decimals else ""
    return tuple(dict.fromkeys([f"{sign}{whole}{tail}", f"{sign}{whole:,}{tail}", answer]))


def judge(text: str, answers: Mapping[str, str], finished: bool) -> str | None:
    """The key of the answer that `text` starts with, "other", or None if the next token may still decide.

    An answer must end where its word or number ends: "12" and "1/2" do not give "1", nor "Parisian" "Paris".
    Of "New" and "New York", the longer that fits wins.
    """
    text = text.lstrip() if finished else text.lstrip().rstrip("\ufffd")  # a character's first bytes
    best, longest = "other", 0
    for key, answer in answers.items():
        for spelling in spellings(answer):
            rest = text.removeprefix(spelling) if text.startswith(spelling) else None
            if rest is not None and NUMBER.fullmatch(spelling):
                rest = re.sub(r"^0+" if "." in spelling else r"^\.0+(?!\d)", "", rest)  # 16.00 is 16
            open_ended = rest == "" or (spelling[-1].isdigit() and rest in tuple(".,/"))
            if not finished and (open_ended or spelling.startswith(text)):
                return None
            if rest is not None and not _continues(spelling[-1], rest) and len(spelling) > longest:
                best, longest = key, len(spelling)
    return best


def _continues(last: str, rest: str) -> bool:
    if last.isdigit() and re.match(r"[.,/]\d", rest):
        return True
    # Wide scripts put no space between words, so there the next character says nothing.
    return bool(rest) and all(c.isalnum() and unicodedata.east_asian_width(c) != "W" for c in (last, rest[0]))

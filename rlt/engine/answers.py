"""Whose answer does a text give? One rule for every model: numbers compare by value, and other text as written.

It is judged on text, so tokenisation and a leading space do not matter.
"""

import unicodedata
from collections.abc import Mapping
from functools import lru_cache

import regex  # unlike `re`, it can tell that a text is the start of a match

_SIGN, _CURRENCY = r"[-+\N{MINUS SIGN}]", r"\p{Currency_Symbol}"
_NUMBER = regex.compile(
    rf"(?:(?P<sign>{_SIGN})?{_CURRENCY}?|{_CURRENCY}(?P<sign>{_SIGN}))(?=\.?[0-9])"
    r"(?P<whole>[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9])|[0-9]*)(?:\.(?P<fraction>[0-9]+))?"
)
# What makes a number part of something else: a time or a fraction, a larger number, or a calculation.
_MORE_NUMBER = regex.compile(
    r"[.,/:][0-9]| [0-9]+/[0-9]| ?\p{No}| (?:hundred|thousand|million|billion|trillion|dozen)"
    r"|(?: ?[-+*/^x\N{MINUS SIGN}\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}] ?| (?:plus|minus|times|divided by) )"
    rf"[(]?{_CURRENCY}?[0-9]"
)
# Wide scripts put no space between words, so there the next character says nothing.
_LETTER = r"(?![\p{East_Asian_Width=W}])[\p{L}\p{M}\p{Nd}]"
_MORE_WORD = regex.compile(rf"[-'\N{{RIGHT SINGLE QUOTATION MARK}}]?{_LETTER}")


def as_number(text: str) -> str | None:
    """The shortest spelling of a decimal number, so that equal numbers compare equal; None for anything else.

    >>> [as_number(text) for text in ("1,250", "$16.00", "-.50", "1,25", "3/4")]
    ['1250', '16', '-0.5', None, None]
    """
    if not (number := _NUMBER.fullmatch(text.strip().removesuffix("."))):
        return None
    whole, fraction = number["whole"].replace(",", "").lstrip("0") or "0", (number["fraction"] or "").rstrip("0")
    digits = f"{whole}.{fraction}" if fraction else whole
    return f"-{digits}" if number["sign"] not in (None, "+") and digits != "0" else digits


@lru_cache(maxsize=4096)
def plainest(answer: str) -> str:
    """The one spelling that all spellings of an answer share."""
    return as_number(answer) or unicodedata.normalize("NFC", answer.strip())


def same_answer(written: str, expected: str) -> bool:
    """For a model that marks where its answer begins and ends."""
    return plainest(written) == plainest(expected)


def whose(written: str, answers: Mapping[str, str]) -> str:
    """The key of the answer that a model wrote whole, or "other"."""
    return next((key for key, answer in answers.items() if same_answer(written, answer)), "other")


def judge(text: str, answers: Mapping[str, str], finished: bool) -> str | None:
    """The key of the answer that running text starts with, "other", or None if the next token may still decide.

    An answer must end where its word or number ends: "12", "1/2" and "1 million" do not give "1", nor "Guinea-Bissau"
    "Guinea". Of "New" and "New York", the longer that fits wins.
    """
    text = text.lstrip() if finished else text.lstrip().rstrip("\ufffd")  # a character's first bytes
    best, longest = "other", 0
    for key, answer in answers.items():
        end, may_change = _find(unicodedata.normalize("NFC", text), plainest(answer))
        if may_change and not finished:
            return None
        if end > longest:
            best, longest = key, end
    return best


@lru_cache(maxsize=4096)
def _find(text: str, answer: str) -> tuple[int, bool]:
    """Where the answer ends if the text starts with it, or else 0; and whether more text could change that."""
    if as_number(answer) is None:
        end = len(answer) if text.startswith(answer) else 0
        unfinished = answer.startswith(text)
    else:
        number = _NUMBER.match(text)
        end = number.end() if number and same_answer(number[0], answer) else 0
        unfinished = _may_become(text, answer)
    if not end:
        return 0, unfinished
    last, rest = text[end - 1], text[end:]
    patterns = [_MORE_NUMBER] * last.isdigit() + [_MORE_WORD] * bool(regex.match(_LETTER, last))
    if any(pattern.match(rest) for pattern in patterns):
        return 0, unfinished
    return end, unfinished or any(pattern.match(rest, partial=True) for pattern in patterns)


def _may_become(text: str, number: str) -> bool:
    """Whether the text could be a spelling of this number that is cut short."""
    if not regex.fullmatch(rf"(?:{_SIGN}|{_CURRENCY}){{0,2}}[0-9.,]*", text):
        return False
    written, wanted = (regex.sub(r"[^0-9]", "", one).strip("0") for one in (text, number))
    return wanted.startswith(written)

"""A user's own inputs, each with one of a fixed set of answers."""

import difflib
import sys
import unicodedata
from collections.abc import Sequence

import regex  # unlike `re`, it counts a combining mark as part of its word

from rlt.options import LONGEST
from rlt.tasks.base import FileTask

TOKEN = {"words": regex.compile(r"\w+|\S"), "characters": regex.compile(r"(?s).")}


class Examples(FileTask):
    """By words, `Where is Mary?` is `Where`, `is`, `Mary` and `?`. The symbols and answers are the training's."""

    name = "examples"

    def __init__(self, symbols: Sequence[str], answers: Sequence[str], tokenizer: str) -> None:
        self.symbols, self.answers, self.tokenizer = tuple(symbols), tuple(answers), tokenizer
        self.ids = {symbol: index for index, symbol in enumerate(symbols)}

    def unknown(self, tokens: Sequence[str]) -> str | None:
        """The first token that the model cannot read."""
        return next((token for token in tokens if token not in self.ids), None)

    def program(self, tokens: Sequence[str]) -> list[int]:
        return [self.ids[token] for token in tokens]

    def parse(self, text: str) -> list[int]:
        tokens = cut(text, self.tokenizer)
        if (token := self.unknown(tokens)) is not None:
            close = difflib.get_close_matches(token, self.symbols, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{token!r}, in {text!r:.80}, is not among the training's {self.tokenizer}{hint}")
        return self.program(tokens)


def cut(text: str, tokenizer: str) -> tuple[str, ...]:
    """The tokens of an input. Each is interned, so that a large file holds a word once."""
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()  # as a file's rows are read
    tokens = tuple(map(sys.intern, TOKEN[tokenizer].findall(text)))
    if not 0 < len(tokens) <= LONGEST:
        raise ValueError(f"the input has {len(tokens):,} {tokenizer}; 1 to {LONGEST:,} are allowed")
    return tokens

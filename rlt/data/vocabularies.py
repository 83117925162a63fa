"""Running text as token numbers and back: by character, or by a Hugging Face tokenizer."""

import json
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Int
from tokenizers import Encoding, Tokenizer

Ids = Int[np.ndarray, " tokens"]


class Vocabulary(Protocol):
    symbols: tuple[str, ...]
    unknown: int | None  # the token that stands for whatever else a text holds

    def encode(self, text: str) -> Ids: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def first_unknown(self, text: str) -> str | None: ...


class Characters:
    """`characters` are in the order of their code points, and `encode` takes no others."""

    unknown: int | None = None

    def __init__(self, characters: str) -> None:
        self.symbols, self.points = tuple(characters), code_points(characters)
        self.numbers = np.zeros(self.points.max(initial=0) + 1, dtype=np.int32)
        self.numbers[self.points] = np.arange(len(characters))

    def encode(self, text: str) -> Ids:
        return self.numbers[code_points(text)]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(self.symbols[number] for number in ids)

    def first_unknown(self, text: str) -> str | None:
        return next((character for character in text if character not in self.symbols), None)


class Subwords:
    """`definition` is the content of a tokenizer.json. No special token is added to a text."""

    def __init__(self, definition: str) -> None:
        try:
            self.tokenizer = Tokenizer.from_str(definition)
        except Exception as error:  # the library has no class of its own for this
            raise ValueError(f"the tokenizer is not a Hugging Face tokenizer.json: {error}") from error
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        ids, model = self.tokenizer.get_vocab(), json.loads(definition)["model"]
        self.symbols = tuple(self.tokenizer.id_to_token(one) or "" for one in range(max(ids.values(), default=0) + 1))
        self.unknown: int | None = model.get("unk_id", ids.get(model.get("unk_token")))

    def encode(self, text: str) -> Ids:
        return np.array(self._encoding(text).ids, dtype=np.int32)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def first_unknown(self, text: str) -> str | None:
        encoding = self._encoding(text)
        spans = (span for one, span in zip(encoding.ids, encoding.offsets, strict=True) if one == self.unknown)
        return next((text[start:end] for start, end in spans), None)

    def _encoding(self, text: str) -> Encoding:
        try:
            return self.tokenizer.encode(text, add_special_tokens=False)
        except Exception as error:  # as above
            raise ValueError(f"the tokenizer cannot encode the text that starts {text[:40]!r}: {error}") from error


def code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), dtype="<u4")

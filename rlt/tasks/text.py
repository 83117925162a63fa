"""A language model's task: the answer after each token is the next token."""

from collections.abc import Iterable

from rlt.data.vocabularies import Characters, Subwords, Vocabulary
from rlt.tasks.base import FileTask


class Text(FileTask):
    """`tokenizer` is the content of a tokenizer.json. Without one, each of the `characters` is a token."""

    name = "text"

    def __init__(self, context: int, characters: str | None = None, tokenizer: str | None = None) -> None:
        self.context, self.characters, self.tokenizer = context, characters, tokenizer
        self.codec: Vocabulary = Subwords(tokenizer) if tokenizer else Characters(characters or "")
        self.symbols = self.answers = self.codec.symbols

    def parse(self, text: str) -> list[int]:
        if (unknown := self.codec.first_unknown(text)) is not None:
            raise ValueError(f"{unknown!r}, in {text!r:.80}, is not in the model's vocabulary")
        return self.codec.encode(text).tolist()

    def text(self, program: Iterable[int]) -> str:
        return self.codec.decode(list(program))

"""A model's side of text: prompts to tokens, and the tokens of its answers back."""

from collections.abc import Callable, Collection, Sequence
from typing import Any


class Prompter:
    """A subclass gives `whole_words` and the first three methods.

    Answers may have other tokens than prompts, as a classifier's do.
    """

    stop: Collection[int] = ()  # the tokens that end an answer
    whole_words: bool  # whether no token extends the one before it, as a digit or a part of a word does
    is_chat = False  # whether an answer opens a turn, rather than continuing the prompt

    def prompt(self, text: str) -> list[int]:
        raise NotImplementedError

    def continuation(self, prompt: str, text: str) -> list[int]:
        """The tokens of the answer `text`, as it would follow `prompt`."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        """The text of an answer's tokens."""
        raise NotImplementedError

    def spell(self, token: int) -> str:
        """One token of a prompt, for a figure."""
        return self.decode([token])


class Words(Prompter):
    """One token for each word of a list. Texts have spaces between words, and prompts begin with `start`."""

    whole_words = True

    def __init__(self, words: Sequence[str], start: str = "") -> None:
        self.words, self.start = list(words), start
        self.ids = {word: number for number, word in enumerate(words)}

    def prompt(self, text: str) -> list[int]:
        return self.continuation("", f"{self.start} {text}")

    def continuation(self, prompt: str, text: str) -> list[int]:
        if unknown := [word for word in text.split() if word not in self.ids]:
            raise ValueError(f"the model's vocabulary has no word {unknown[0]!r}, in {text.strip()!r}")
        return [self.ids[word] for word in text.split()]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.words[number] for number in ids)


class Tokenized(Prompter):
    """A `tokenizers.Tokenizer`, with exactly one start token. `chat` wraps a prompt as a user's turn."""

    def __init__(self, tokenizer: Any, chat: Callable[[str], str] | None = None) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.tokenizer, self.chat, self.is_chat = tokenizer, chat, chat is not None
        self.stop = {i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self.whole_words = type(tokenizer.model).__name__ == "WordLevel"
        unknown = getattr(tokenizer.model, "unk_token", None)
        self._unknown = tokenizer.token_to_id(unknown) if unknown and self.whole_words else None
        probe = tokenizer.encode("0")
        self._start = probe.ids[: probe.special_tokens_mask.index(0)]

    def prompt(self, text: str) -> list[int]:
        ids = self._encode(self.chat(text) if self.chat else text)
        return ids if self.chat or ids[: len(self._start)] == self._start else self._start + ids

    def continuation(self, prompt: str, text: str) -> list[int]:
        if self.chat or self.whole_words:
            return self._encode(text)
        before, joined = self._encode(prompt), self._encode(prompt + text)
        return joined[len(before) :] if joined[: len(before)] == before else self._encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=True)

    def spell(self, token: int) -> str:
        return self.tokenizer.decode([token], skip_special_tokens=False)

    def _encode(self, text: str) -> list[int]:
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        if self._unknown in encoding.ids:
            start, end = encoding.offsets[encoding.ids.index(self._unknown)]
            raise ValueError(f"the model's vocabulary has no word {text[start:end]!r}, in {text!r}")
        return encoding.ids

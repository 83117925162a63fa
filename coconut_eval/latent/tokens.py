"""Text to ids and back, with Coconut's control tokens read by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from rlt.engine.answers import as_number

START, END, LATENT = LATENT_TOKENS = ("<|start-latent|>", "<|end-latent|>", "<|latent|>")
END_OF_TEXT = "<|endoftext|>"
ANSWER_MARK = "###"
UNKNOWN = "<|unknown|>"


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer with Coconut's three tokens and its forms of question and answer. It refuses what it cannot spell."""

    FAMILY: ClassVar[str] = "Coconut"
    ADDED: ClassVar[tuple[str, ...]] = LATENT_TOKENS  # to a base's tokens, in the original code's order
    MARK: ClassVar[str] = ANSWER_MARK  # after which comes the answer

    tokenizer: Tokenizer
    end_of_text: str = END_OF_TEXT

    def __post_init__(self) -> None:
        for token in (*self.ADDED, self.end_of_text):
            if self.tokenizer.token_to_id(token) is None:
                raise ValueError(f"The checkpoint's tokenizer has no {token}, so it is not a {self.FAMILY}'s.")
        # A saved tokenizer keeps its last call's settings, and would cut or pad questions in silence.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def __getitem__(self, token: str) -> int:
        found = self.tokenizer.token_to_id(token)
        assert found is not None
        return found

    @property
    def stop(self) -> int:
        return self[self.end_of_text]

    @property
    def writable(self) -> int | None:
        """Decoding chooses among the ids below this; None for all."""
        return None

    @property
    def unknown(self) -> int | None:
        """None for GPT-2's tokenizer, which can spell anything."""
        return self.tokenizer.token_to_id(UNKNOWN)

    @cached_property
    def _controls(self) -> tuple[str, ...]:
        return (*self.ADDED, self.end_of_text, *(self.decode([token]) for token in self._opening))

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before any text, as Llama's does."""
        probe = self.tokenizer.encode(self.MARK)
        if probe.special_tokens_mask[-1]:
            raise ValueError("The tokenizer appends a token to every text, which is not implemented.")
        return probe.ids[: probe.special_tokens_mask.index(0)]

    def encode(self, text: str, origin: str = "the text") -> list[int]:
        for token in self._controls:
            if token in text:
                raise ValueError(f"{origin}: {token} is a control token and cannot stand in a problem.")
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        ids = encoding.ids
        if self.unknown in ids:
            start, end = encoding.offsets[ids.index(self[UNKNOWN])]
            raise ValueError(
                f"{origin}: this model does not know the word {text[start:end]!r}. It reads only the words "
                "of its generated problems; for free text use a GPT-2 checkpoint, such as checkpoint=gsm."
            )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def prompt(self, question: str, origin: str = "the question") -> list[int]:
        """What stands before the latents."""
        if not question.strip():
            raise ValueError(f"{origin}: the question is empty.")
        return [*self._opening, *self.encode(self.as_asked(question), origin), self[START]]

    def as_asked(self, question: str) -> str:
        return question + "\n"

    def answer_in(self, text: str) -> str:
        """What follows the last `###`, a number without its commas; empty if no `#` was written."""
        _, mark, answer = text.rpartition(self.MARK if self.MARK in text else "#")
        if not mark:
            return ""
        return (answer.replace(",", "") if as_number(answer) else answer).strip()

    def marked(self, answer: str, origin: str = "the answer") -> list[int]:
        """The mark and an answer, as the model writes them."""
        return self.encode(f"{self.MARK} {answer}", origin)

    def spellings(self, number: str) -> tuple[int, int] | None:
        """A number's bare token (a step's result) and its spaced one (an answer); None if the first is split.

        Where only the bare spelling is a single token, it stands for both.
        """
        bare, spaced = (self.tokenizer.encode(text, add_special_tokens=False).ids for text in (number, f" {number}"))
        if len(bare) != 1 or bare[0] == self.unknown:
            return None
        return bare[0], (spaced if len(spaced) == 1 else bare)[0]


def word_vocabulary(words: Sequence[str]) -> Vocabulary:
    """One token for each word, mark or whole number, for models trained from scratch. Case is ignored."""
    tokens = [*words, ANSWER_MARK, UNKNOWN, END_OF_TEXT, *LATENT_TOKENS]
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, UNKNOWN))
    tokenizer.normalizer = normalizers.Lowercase()
    # `1.5` and `1,250` stay whole, so that they are unknown rather than read as two numbers.
    word = Regex(r"###|\d+(?:[.,]\d+)+|\w+|\S")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(word, behavior="removed", invert=True)
    return Vocabulary(tokenizer)

"""Text to ids and back, with Coconut's control tokens read by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

START, END, LATENT = LATENT_TOKENS = ("<|start-latent|>", "<|end-latent|>", "<|latent|>")
END_OF_TEXT = "<|endoftext|>"
ANSWER_MARK = "###"
UNKNOWN = "<|unknown|>"


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer that has Coconut's three tokens. It refuses what it cannot spell."""

    tokenizer: Tokenizer

    def __post_init__(self) -> None:
        for token in (*LATENT_TOKENS, END_OF_TEXT):
            if self.tokenizer.token_to_id(token) is None:
                raise ValueError(f"The checkpoint's tokenizer has no {token}, so it is not a Coconut's.")
        # A saved tokenizer keeps its last call's settings, and would cut or pad questions in silence.
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def __getitem__(self, token: str) -> int:
        found = self.tokenizer.token_to_id(token)
        assert found is not None
        return found

    @property
    def unknown(self) -> int | None:
        """None for GPT-2's tokenizer, which can spell anything."""
        return self.tokenizer.token_to_id(UNKNOWN)

    def encode(self, text: str, origin: str = "the text") -> list[int]:
        for token in (*LATENT_TOKENS, END_OF_TEXT):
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
        return [*self.encode(question + "\n", origin), self[START]]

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

"""The passages to measure on, which must come from text that the model was not trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rlt.checkpoint import Checkpoint
from rlt.data.text_files import survey, windows, write_tokens
from rlt.data.vocabularies import Ids
from rlt.tasks import Text

FEWEST = 4  # two couples, so that there is an interval


@dataclass(frozen=True)
class Passages:
    tokens: Ids  # [passages, length]. The first half and the second are each other's donors.
    starts: list[int]  # of each, in the joined files
    held_out: bool  # whether they are from the training's own test split, and not from other files

    @cached_property
    def donors(self) -> Ids:
        return np.roll(self.tokens, len(self.tokens) // 2, axis=0)


def read_passages(subject: Checkpoint, task: Text, names: Sequence[str], length: int, most: int) -> Passages:
    """An even number of passages that do not overlap, evenly spread."""
    found = survey({"all": names})
    test = _test_split(subject, names, found.hashes["all"])
    if task.characters and (unknown := task.codec.first_unknown(found.characters)) is not None:
        raise ValueError(f"the text has the character {unknown!r}, which is not in the vocabulary of {subject.name}")
    with TemporaryDirectory(prefix="rlt-tokens-") as folder:
        corpus = write_tokens({"all": names}, task.codec, Path(folder) / "tokens")
        span = test or corpus.splits["all"]
        whole = len(span) // length
        if whole < FEWEST:
            raise ValueError(
                f"there are {len(span):,} tokens to measure on; {FEWEST} passages need {FEWEST * length:,}"
            )
        spans = windows(span[: whole * length], length, min(most, whole) // 2 * 2)
        return Passages(np.stack([corpus.read(one) for one in spans]), [one.start for one in spans], test is not None)


def _test_split(subject: Checkpoint, names: Sequence[str], hashes: list[str]) -> range | None:
    """Where the training's test lies in these files, or None if the training read none of them."""
    record = subject.about.get("training", {}).get("text")
    if record is None:
        return None
    files = record["files"]
    if hashes == files["training"] and "test" not in files:
        return range(*record["test"])
    for name, found in zip(names, hashes, strict=True):
        if found in files["training"] + files.get("validation", []):
            wanted = "its test= files" if "test" in files else "all of its data= files, in their order"
            raise ValueError(f"the training of {subject.name} read {name}; give {wanted}, or text that it never read")
    return None

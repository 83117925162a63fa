"""A user's text files as one sequence of tokens on disk, in three contiguous splits. A corpus is never held whole."""

import hashlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from rlt.data.vocabularies import Ids, Vocabulary, code_points
from rlt.runs.files import read_text
from rlt.runs.hub import download

MAX_TOKENIZER_BYTES = 100_000_000
PIECE = 2**18  # characters; a tokenizer needs some hundred bytes for each


@dataclass(frozen=True)
class Survey:
    """What one pass over the files finds."""

    characters: str  # each that occurs, in the order of their code points
    hashes: dict[str, list[str]]  # of each file's text, by split


@dataclass(frozen=True)
class Corpus:
    path: Path
    dtype: np.dtype
    splits: dict[str, range]  # of token positions
    unknown: int  # how many tokens stand for something that the vocabulary lacks

    def read(self, span: range) -> Ids:
        tokens = np.fromfile(self.path, self.dtype, len(span), offset=span.start * self.dtype.itemsize)
        return tokens.astype(np.int64)


def pieces(name: str) -> Iterator[str]:
    """A file's text, cut at the ends of lines where it has any. Every line ends in a line feed alone."""
    path, lines = Path(name).expanduser(), 0
    if not path.is_file():
        raise ValueError(f"there is no file {name}")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while piece := file.read(PIECE) + file.readline(PIECE):
            try:
                piece.encode()
            except UnicodeEncodeError as error:
                line = lines + piece.count("\n", 0, error.start) + 1
                raise ValueError(f"{path.name}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
            lines += piece.count("\n")
            yield piece


def survey(files: Mapping[str, Sequence[str]]) -> Survey:
    """`files` names those of each split that has any."""
    seen = np.zeros(sys.maxunicode + 1, dtype=bool)
    hashes: dict[str, list[str]] = {split: [] for split in files}
    names: dict[str, str] = {}
    for split in files:
        for name in files[split]:
            content = hashlib.sha256()
            for piece in pieces(name):
                content.update(piece.encode())
                seen[code_points(piece)] = True
            if (found := content.hexdigest()) == hashlib.sha256().hexdigest():
                raise ValueError(f"{name} is empty")
            if found in names:
                raise ValueError(f"{name} holds the same text as {names[found]}, which would count twice")
            names[found] = name
            hashes[split].append(found)
    return Survey("".join(map(chr, np.flatnonzero(seen))), hashes)


def write_tokens(files: Mapping[str, Sequence[str]], codec: Vocabulary, path: Path) -> Corpus:
    """The tokens of each split's files, one after another."""
    dtype = np.min_scalar_type(len(codec.symbols) - 1)
    splits = {}
    written = unknown = 0
    with path.open("wb") as out:
        for split, names in files.items():
            start = written
            for piece in (piece for name in names for piece in pieces(name)):
                tokens = codec.encode(piece)
                out.write(tokens.astype(dtype).tobytes())
                written += len(tokens)
                if codec.unknown is not None:
                    unknown += int((tokens == codec.unknown).sum())
            splits[split] = range(start, written)
    return Corpus(path, dtype, splits, unknown)


def encode(
    files: Mapping[str, Sequence[str]],
    shares: Mapping[str, float],
    codec: Vocabulary,
    path: Path,
    validation_first: bool = False,
) -> Corpus:
    """Write the tokens to `path`. A split without files takes its share from the training's end, and the test last.

    With `validation_first`, the validation takes its share from the training's start.
    """
    corpus = write_tokens(files, codec, path)
    splits, written = dict(corpus.splits), sum(map(len, corpus.splits.values()))
    total = len(splits["training"])
    for split in ("test", "validation"):
        if split in files:
            continue
        rest, size = splits["training"], round(shares[split] * total)
        if split == "validation" and validation_first:
            splits[split], splits["training"] = rest[:size], rest[size:]
        else:
            splits["training"], splits[split] = rest[: len(rest) - size], rest[len(rest) - size :]
    if empty := [split for split, span in splits.items() if not span]:
        raise ValueError(f"the text has {written:,} tokens, which leaves none for {empty[0]}")
    return replace(corpus, splits=dict(sorted(splits.items(), key=lambda item: item[1].start)))


def windows(span: range, length: int, most: int) -> list[range]:
    """A span cut into windows that do not overlap: all of them, or `most` that are evenly spread."""
    starts = span[::length]
    count = min(most, len(starts))
    chosen = (starts[number * len(starts) // count] for number in range(count))
    return [range(start, min(start + length, span.stop)) for start in chosen]


def read_tokenizer(name: str) -> str:
    """The content of a tokenizer.json, from that file, a folder that has it, or a repository on the hub."""
    path = Path(name).expanduser()
    if not path.exists():
        if path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ValueError(f"there is no file {name}")
        path = download(name, ["tokenizer.json"])
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise ValueError(f"tokenizer={name} has no tokenizer.json")
    return read_text(file, MAX_TOKENIZER_BYTES)

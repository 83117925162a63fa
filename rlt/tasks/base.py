"""What a task is: symbols, answers, a sampler and an exact solver."""

import inspect
import re
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, NoReturn

import numpy as np
from jaxtyping import Int

from rlt.options import LONGEST
from rlt.seeding import generator

Programs = Int[np.ndarray, "batch time"]

BLOCK = 64  # programs are drawn in blocks, so that program i is the same however many are asked for
TASKS: dict[str, type["Task"]] = {}


class Task:
    """A state machine over symbols. Defining a subclass with a `name` is all it takes to add one.

    A simple task gives `symbols`, `answers` and `step`, and starts in answer 0. A task whose state holds
    more than its answer overrides `solve`; one with a grammar, `sample` and `expects` as well.
    """

    name: ClassVar[str]
    symbols: tuple[str, ...]
    answers: tuple[str, ...]
    preamble = 0  # tokens that come before the part that `length` counts
    stride = 1  # lengths are 1, 1 + stride, 1 + 2 * stride, ...

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            if cls.name in TASKS and TASKS[cls.name].__module__.startswith("rlt."):
                raise ValueError(f"there is already a built-in task named {cls.name!r}")
            TASKS[cls.name] = cls

    def step(self, value: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        """The next answer from the last one and a symbol, as indices, for a whole batch."""
        raise NotImplementedError(f"the task {self.name} needs a `step` or a `solve` method")

    def solve(self, programs: Programs) -> Programs:
        """The index of the exact answer after each token."""
        values, value = np.empty_like(programs), np.zeros(len(programs), dtype=np.int64)
        for position, symbol in enumerate(programs.T):
            values[:, position] = value = self.step(value, symbol)
        return values

    def sample(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        return rng.integers(len(self.symbols), size=(count, length))

    def expects(self, position: int, symbol: int) -> str | None:
        """What should stand at this position, if this symbol may not."""
        return None

    def hybrids(self, recipient: Programs, donor: Programs, read: int) -> dict[str, np.ndarray]:
        """Final answers, by name, for a state that is only partly the donor's after `read` tokens."""
        return {}

    def minimal_pairs(self, rng: np.random.Generator, count: int, length: int) -> tuple[Programs, Programs]:
        """Recipients and donors that isolate one thing that the model must do, for `rlt.patch`.

        By default the token in the middle is drawn again. Pairs with one answer are dropped later.
        """
        recipients, others = self.sample(rng, count, length), self.sample(rng, count, length)
        is_middle = np.arange(recipients.shape[1]) == self.preamble + (length - 1) // 2
        return recipients, np.where(is_middle, others, recipients)

    @property
    def answer_is_state(self) -> bool:
        """Whether the next answer follows from the last one and a symbol, as `step` has it."""
        return type(self).solve is Task.solve

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments, which a subclass keeps under the same names."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    @property
    def vocabulary(self) -> int:
        return len(self.symbols) + 1

    def tokens(self, programs: Programs) -> Programs:
        """What a model reads: the start token, which has the last id, and then the program."""
        return np.insert(programs, 0, len(self.symbols), axis=1)

    def draw(self, count: int, length: int, seed: int, *address: int | str) -> Programs:
        """The first `count` programs of the stream at an address, such as "validation" or "test"."""
        self.require_length(length)
        streams = (generator(seed, *address, length, block) for block in range(-(-count // BLOCK)))
        return np.concatenate([self.sample(rng, BLOCK, length) for rng in streams])[:count]

    def specimens(self, count: int, length: int, purpose: str) -> Programs:
        """Fixed inputs of about this length, on which to try a model where no answer is needed."""
        return self.draw(count, self.fit_length(length), 0, purpose)

    def require_length(self, length: int) -> None:
        if (length - 1) % self.stride:
            raise ValueError(f"{self.name} has no program of length {length}; try {self.fit_length(length)}")

    def fit_length(self, length: int) -> int:
        """The longest possible length up to this one."""
        return length - (length - 1) % self.stride

    def text(self, program: Iterable[int]) -> str:
        return " ".join(self.symbols[symbol] for symbol in program)

    def parse(self, text: str) -> list[int]:
        """A program from its text, in any letter case, with spaces or commas between tokens that need them."""
        words = re.findall(r"[^\s,;\ufeff]+", text)
        ids = {symbol.casefold(): index for index, symbol in enumerate(self.symbols)}
        words = [part for word in words for part in ([word] if word.casefold() in ids else _cut_up(word, ids))]
        if len(words) > self.preamble + LONGEST:
            raise ValueError(f"the program has {len(words):,} tokens; the limit is {LONGEST:,}")
        program = []
        for position, word in enumerate(words):
            if (symbol := ids.get(word.casefold())) is None:
                known = " ".join(self.symbols[:30]) + " ..." * (len(self.symbols) > 30)
                raise ValueError(f"token {position + 1}, {word!r:.40}, is not in the {self.name} task: {known}")
            if wanted := self.expects(position, symbol):
                raise ValueError(f"token {position + 1}, {word!r}, is out of place: expected {wanted}")
            program.append(symbol)
        if len(program) <= self.preamble or (len(program) - self.preamble - 1) % self.stride:
            raise ValueError(f"the program ends too early, after {words[-1]!r}" if words else "the program is empty")
        return program


class FileTask(Task):
    """What a checkpoint keeps of a user's files: the symbols and the answers. It can neither sample nor solve."""

    def specimens(self, count: int, length: int, purpose: str) -> Programs:
        return generator(0, purpose).integers(len(self.symbols), size=(count, length))

    def require_length(self, length: int) -> NoReturn:
        self._refuse()

    def sample(self, rng: np.random.Generator, count: int, length: int) -> NoReturn:
        self._refuse()

    def solve(self, programs: Programs) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise ValueError(
            f"this model was trained on files (task={self.name}), so there is no sampler to draw programs from; "
            "study it on pairs of your own, with python -m rlt model=RUN prompts=FILE"
        )


def _cut_up(word: str, symbols: Collection[str]) -> list[str]:
    """The symbols that a word runs together, as in `3+4*2`; or the word itself if there are none."""
    text, sizes = word.casefold(), {len(symbol) for symbol in symbols}
    if len(text) > max(sizes) * LONGEST:
        raise ValueError(f"the program has a word of {len(text):,} characters; the limit is {LONGEST:,} tokens")
    starts: dict[int, list[int]] = {0: []}  # for each place that can be reached, where its last symbol may start
    for end in range(1, len(text) + 1):
        if found := [end - size for size in sizes if end - size in starts and text[end - size : end] in symbols]:
            starts[end] = found
    if len(text) not in starts:
        return [word]
    parts, end = [], len(text)
    while end:
        if len(starts[end]) > 1:
            raise ValueError(f"{word!r:.40} can be read as tokens in more than one way; put spaces between them")
        parts.append(text[starts[end][0] : end])
        end = starts[end][0]
    return parts[::-1]


def make_task(name: str, options: dict[str, Any] | None = None) -> Task:
    if name not in TASKS:
        raise ValueError(f"there is no task {name!r}; choose from {', '.join(TASKS)}, or give plugin=FILE.py")
    try:
        inspect.signature(TASKS[name]).bind(**options or {})
    except TypeError as error:
        raise ValueError(f"the options of the task {name} are wrong: {error}") from None
    return TASKS[name](**options or {})

"""What a task is: symbols, answers, a sampler and an exact solver."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from jaxtyping import Int

from rlt.options import LONGEST
from rlt.seeding import generator

Programs = Int[np.ndarray, "batch time"]

BLOCK = 64  # programs are drawn in blocks, so that program i is the same however many are asked for
TASKS: dict[str, type["Task"]] = {}


class Fault(NamedTuple):
    """Where a program breaks its task's grammar. A position past its last token means that it ends too early."""

    position: int
    expected: str


class Task:
    """A state machine over symbols. Defining a subclass with a `name` is all it takes to add one.

    A simple task gives `symbols`, `answers` and `step`, and starts in answer 0. A task whose state holds
    more than its answer overrides `solve`; one with a grammar, `sample` and `expects` (or `fault`) as well.
    """

    name: ClassVar[str]
    symbols: tuple[str, ...]
    answers: tuple[str, ...]
    preamble = 0  # tokens that come before the part that `length` counts
    stride = 1  # lengths are 1, 1 + stride, 1 + 2 * stride, ...
    usual_length = 16  # of an experiment's pairs, unless the user gives one
    first_site = 1  # the fewest counted tokens in which a donor can differ from its recipient
    uniform_answers = True  # false: accuracy is reported beside the share of the commonest answer
    answers_at_once = True  # false: the answer is several tokens, which the model reads as it writes them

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

    def sample_to_train(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        """A training batch. Validation and tests always come from `sample`."""
        return self.sample(rng, count, length)

    def alternatives(self, rng: np.random.Generator, programs: Programs) -> Programs:
        """For each program a new one, any prefix of which can stand in for the same prefix of the old."""
        return self.sample(rng, len(programs), programs.shape[1] - self.preamble)

    def expects(self, position: int, symbol: int) -> str | None:
        """What should stand at this position, if this symbol may not."""
        return None

    def fault(self, program: Sequence[int]) -> Fault | None:
        """The first break of the grammar. Override this where what may come next depends on earlier tokens."""
        for position, symbol in enumerate(program):
            if expected := self.expects(position, symbol):
                return Fault(position, expected)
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

    def size(self, length: int) -> int:
        """The tokens in a program of this length."""
        return self.preamble + length

    def answer_size(self, length: int) -> int:
        """How many of a program's last answers make up its whole answer."""
        return 1

    def tokens(self, programs: Programs) -> Programs:
        """What a model reads: the start token, which has the last id, and then the program."""
        return np.insert(programs, 0, len(self.symbols), axis=1)

    def draw(self, count: int, length: int, seed: int, *address: int | str) -> Programs:
        """The first `count` programs of the stream at an address, such as "validation" or "test"."""
        self.require_length(length)
        return _in_blocks(lambda rng: self.sample(rng, BLOCK, length), count, seed, *address, length)

    def draw_alternatives(self, count: int, program: Programs, seed: int, *address: int | str) -> Programs:
        """The first `count` alternatives to one program, which is given as a batch of one."""
        copies, length = program.repeat(BLOCK, axis=0), program.shape[1] - self.preamble
        return _in_blocks(lambda rng: self.alternatives(rng, copies), count, seed, *address, length)

    def specimens(self, count: int, length: int, purpose: str) -> Programs:
        """Fixed inputs of about this length, on which to try a model where no answer is needed."""
        return self.draw(count, self.fit_length(length), 0, purpose)

    def require_length(self, length: int) -> None:
        if (length - 1) % self.stride:
            raise ValueError(f"{self.name} has no program of length {length}; try {self.fit_length(length)}")

    def require_one_answer(self) -> None:
        """For experiments that swap in the middle of a program and judge the answer at its end."""
        if not self.answers_at_once:
            raise ValueError(
                f"this experiment needs one answer at a program's end, and {self.name} writes several; study it on "
                "its minimal pairs, with python -m rlt.patch checkpoint=NAME or python -m rlt model=NAME"
            )

    def fit_length(self, length: int) -> int:
        """The longest possible length up to this one."""
        return length - (length - 1) % self.stride

    def text(self, program: Iterable[int]) -> str:
        return " ".join(self.symbols[symbol] for symbol in program)

    def parse(self, text: str) -> list[int]:
        """A program from its text, in any letter case, with spaces or commas between tokens that need them."""
        return self._checked(self._symbols_in(text))

    def _symbols_in(self, text: str) -> list[int]:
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
            program.append(symbol)
        if not program:
            raise ValueError("the program is empty")
        return program

    def _checked(self, program: list[int]) -> list[int]:
        fault, counted = self.fault(program), len(program) - self.preamble
        if fault and fault.position < len(program):
            word = self.symbols[program[fault.position]]
            raise ValueError(f"token {fault.position + 1}, {word!r}, is out of place: expected {fault.expected}")
        if fault or counted < 1 or (counted - 1) % self.stride:
            hint = f": expected {fault.expected}" if fault else ""
            raise ValueError(f"the program ends too early, after {self.symbols[program[-1]]!r}{hint}")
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
            "study it on pairs of your own, with python -m rlt model=RUN prompts=FILE, "
            "or on running text, with python -m rlt.swap_text"
        )


def _in_blocks(make: Callable[[np.random.Generator], Programs], count: int, seed: int, *address: int | str) -> Programs:
    blocks = [make(generator(seed, *address, block)) for block in range(math.ceil(count / BLOCK))]
    return np.concatenate(blocks)[:count]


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

from collections.abc import Sequence

import numpy as np

from rlt.options import LONGEST
from rlt.tasks.base import Fault, Programs, Task

BASE = 10
PLUS, EQUALS = BASE, BASE + 1
NOTHING = BASE  # the answer before `=`, and after the sum's last digit


class Addition(Task):
    """Two numbers, lowest digit first, and their sum written the same way: `5 2 + 7 9` gives `2 2 1`.

    Length counts the digits of each operand, which are uniform. The model writes the sum after `=`, and reads each
    digit before it gives the next. So a whole program is `5 2 + 7 9 = 2 2`, and its last answer is the final carry.
    """

    name = "addition"
    symbols = tuple("0123456789+=")
    answers = (*"0123456789", "end")
    usual_length = 8
    answers_at_once = False

    def size(self, length: int) -> int:
        return 3 * length + 2

    def answer_size(self, length: int) -> int:
        return length + 1

    def require_length(self, length: int) -> None:
        if self.size(length) > LONGEST:
            raise ValueError(f"a sum of {length:,} digits has {self.size(length):,} tokens; the limit is {LONGEST:,}")

    def sample(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        return _written(*rng.integers(BASE, size=(2, count, length)))

    def sample_to_train(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        """One operand has only 1 to `length` digits, and zeros above them."""
        operands = rng.integers(BASE, size=(2, count, length))
        is_above = np.arange(length) >= rng.integers(1, length + 1, size=(count, 1))
        is_shorter = np.arange(2)[:, None] == rng.integers(2, size=count)
        operands[is_shorter[:, :, None] & is_above] = 0
        return _written(*operands)

    def solve(self, programs: Programs) -> Programs:
        answers = np.full_like(programs, NOTHING)
        widths = np.argmax(programs == PLUS, axis=1)
        for width in np.unique(widths):
            rows, equals = widths == width, 2 * width + 1
            if width and equals < programs.shape[1]:
                digits = _sum(programs[rows, :width], programs[rows, width + 1 : equals])
                answers[rows, equals:] = digits[:, : programs.shape[1] - equals]
        return answers

    def minimal_pairs(self, rng: np.random.Generator, count: int, length: int) -> tuple[Programs, Programs]:
        """The column below the highest writes the same digit in both, but carries in only one.

        The programs stop after that digit, so the answer is the highest column's.
        """
        if length < 2:
            raise ValueError("a pair of addition needs at least 2 digits, so that one column carries into another")
        operands = rng.integers(BASE, size=(2, count, length))
        others = operands.copy()
        total = rng.integers(BASE - 1, size=count)  # below 9, so that no incoming carry decides the outgoing one
        low, high = rng.integers(total + 1), rng.integers(total + 1, BASE)
        without, carrying = np.stack([low, total - low]), np.stack([high, BASE + total - high])
        recipient_carries = rng.random(count) < 0.5
        operands[:, :, -2] = np.where(recipient_carries, carrying, without)
        others[:, :, -2] = np.where(recipient_carries, without, carrying)
        return _written(*operands)[:, :-1], _written(*others)[:, :-1]

    def parse(self, text: str) -> list[int]:
        """The shorter operand is filled up with zeros. `=` may be left out, or followed by the sum's first digits."""
        program = self._checked(self._symbols_in(text))
        if EQUALS not in program:
            program.append(EQUALS)
        plus, equals = program.index(PLUS), program.index(EQUALS)
        first, second, written = program[:plus], program[plus + 1 : equals], program[equals + 1 :]
        width = max(len(first), len(second))
        self.require_length(width)
        if len(written) > width:
            raise ValueError(f"the program has {len(written)} digits after =, where at most {width} can be read")
        return [*first, *[0] * (width - len(first)), PLUS, *second, *[0] * (width - len(second)), EQUALS, *written]

    def fault(self, program: Sequence[int]) -> Fault | None:
        separators, follows_digit = [PLUS, EQUALS], False
        for position, symbol in enumerate(program):
            if symbol >= BASE:
                if not (follows_digit and separators):
                    return Fault(position, "a digit")
                if symbol != (expected := separators.pop(0)):
                    return Fault(position, f"a digit or {self.symbols[expected]}")
            follows_digit = symbol < BASE
        return Fault(len(program), "a second number") if PLUS in separators or program[-1] == PLUS else None

    def answers_left(self, program: Sequence[int]) -> int:
        """The most that a model writes after this program: the columns that are left, and the last carry."""
        return self.size(program.index(PLUS)) + 1 - len(program)

    def sum_text(self, answers: Sequence[int]) -> str:
        """The digits before the first `end`."""
        return self.text(answers[: answers.index(NOTHING)] if NOTHING in answers else answers)


def _sum(first: Programs, second: Programs) -> Programs:
    """The answers from `=` on: a digit for each column, and then the last carry or nothing."""
    digits, carry = [], np.zeros(len(first), dtype=np.int64)
    for column in (first + second).T:
        carry, digit = np.divmod(column + carry, BASE)
        digits.append(digit)
    return np.column_stack([*digits, np.where(carry, carry, NOTHING)])


def _written(first: Programs, second: Programs) -> Programs:
    plus, equals = np.full(len(first), PLUS), np.full(len(first), EQUALS)
    return np.column_stack([first, plus, second, equals, _sum(first, second)[:, :-1]])

import numpy as np

from rlt.tasks.base import Programs, Task

PLUS, MINUS, TIMES = 5, 6, 7


class Mod5(Task):
    """An expression modulo five, with the usual precedence: `3 + 4 * 2 - 1` gives 0.

    Length counts symbols, so it is odd. After an operator, the answer so far stays what it was.
    """

    name = "mod5"
    symbols = tuple("01234+-*")
    answers = tuple("01234")
    stride = 2

    def sample(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        programs = rng.integers(5, size=(count, length))
        programs[:, 1::2] = rng.integers(PLUS, TIMES + 1, size=(count, length // 2))
        return programs

    def solve(self, programs: Programs) -> Programs:
        values = np.empty_like(programs)
        total = term = np.zeros(len(programs), dtype=np.int64)  # the finished terms, and the open one
        for position in range(0, programs.shape[1], 2):
            digit, operator = programs[:, position], programs[:, position - 1] if position else PLUS
            total = np.where(operator == TIMES, total, total + term) % 5
            term = np.where(operator == TIMES, term * digit, np.where(operator == MINUS, -digit, digit)) % 5
            values[:, position : position + 2] = ((total + term) % 5)[:, None]
        return values

    def expects(self, position: int, symbol: int) -> str | None:
        if position % 2:
            return None if symbol >= PLUS else "an operator"
        return None if symbol < PLUS else "a digit"

from collections.abc import Iterator, Sequence

import numpy as np

from rlt.tasks.base import Fault, Programs, Task

VALUES = 5
PLUS, MINUS, TIMES, OPEN, CLOSE = range(VALUES, VALUES + 5)
SHORTEST_OPERATION = 5  # tokens, as in `( 1 + 2 )`


class Brackets(Task):
    """An expression modulo five, with each operation in brackets of its own: `( 3 - ( 2 * 4 ) )` gives 0.

    Length counts every token. The answer so far is the value of the last number or bracket that was completed.
    The sampler follows the task of the same kind in DeepMind's Chomsky-hierarchy benchmark.
    """

    name = "brackets"
    symbols = tuple("01234+-*()")
    answers = tuple("01234")
    uniform_answers = False  # products make 0 the likeliest
    first_site = 2  # after one token, every long program has read the same bracket

    def sample(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        shapes = [_shape(length, iter(chances)) for chances in rng.random((count, length)).tolist()]
        return _filled(rng, np.array(shapes))

    def alternatives(self, rng: np.random.Generator, programs: Programs) -> Programs:
        """The same brackets around other digits and operators, since a suffix fits only the brackets that it closes."""
        return _filled(rng, programs)

    def solve(self, programs: Programs) -> Programs:
        return np.array([_values(program) for program in programs.tolist()])

    def minimal_pairs(self, rng: np.random.Generator, count: int, length: int) -> tuple[Programs, Programs]:
        """They differ in the outermost bracket's left operand, a digit, which waits until the last token."""
        if length < SHORTEST_OPERATION:
            raise ValueError(f"a pair of brackets needs a length of at least {SHORTEST_OPERATION}, for one operation")
        start, end = np.tile([OPEN, 0, PLUS], (count, 1)), np.full((count, 1), CLOSE)
        recipients = _filled(rng, np.hstack([start, self.sample(rng, count, length - 4), end]))
        donors = recipients.copy()
        donors[:, 1] = (recipients[:, 1] + rng.integers(1, VALUES, size=count)) % VALUES
        return recipients, donors

    def fault(self, program: Sequence[int]) -> Fault | None:
        has_operator: list[bool] = []  # for each open bracket
        wanted = "an operand"
        for position, symbol in enumerate(program):
            if wanted == "an operand" and symbol == OPEN:
                has_operator.append(False)
            elif wanted == "an operand" and symbol == MINUS:
                wanted = "a digit"
            elif wanted in ("an operand", "a digit") and symbol < VALUES:
                wanted = _after_operand(has_operator)
            elif wanted == "an operator or )" and symbol in (PLUS, MINUS, TIMES):
                has_operator[-1], wanted = True, "an operand"
            elif wanted in ("an operator or )", ")") and symbol == CLOSE:
                has_operator.pop()
                wanted = _after_operand(has_operator)
            else:
                return Fault(position, f"{wanted}; each operation needs brackets of its own")
        return None if wanted == "the end" else Fault(len(program), wanted)


def _after_operand(has_operator: Sequence[bool]) -> str:
    if not has_operator:
        return "the end"
    return ")" if has_operator[-1] else "an operator or )"


def _shape(length: int, chances: Iterator[float]) -> list[int]:
    """An expression with 0 for each digit and + for each operator. The length of a left operand is uniform."""
    if length < SHORTEST_OPERATION:
        return [[0], [MINUS, 0], [OPEN, 0, CLOSE], [OPEN, MINUS, 0, CLOSE]][length - 1]
    left = 1 + int(next(chances) * (length - 4))
    return [OPEN, *_shape(left, chances), PLUS, *_shape(length - 3 - left, chances), CLOSE]


def _filled(rng: np.random.Generator, shapes: Programs) -> Programs:
    """With every digit and operator drawn anew. A minus that follows no operand is a sign, and stays."""
    is_digit = shapes < VALUES
    follows_operand = np.pad(is_digit | (shapes == CLOSE), ((0, 0), (1, 0)))[:, :-1]
    is_operator = follows_operand & (shapes != CLOSE)
    digits, operators = rng.integers(VALUES, size=shapes.shape), rng.integers(PLUS, TIMES + 1, size=shapes.shape)
    return np.select([is_digit, is_operator], [digits, operators], shapes)


def _values(program: Sequence[int]) -> list[int]:
    waiting: list[tuple[int, int]] = []  # for each open bracket, its left operand and its operator
    values, value, sign, follows_operand = [], 0, 1, False
    for symbol in program:
        if symbol < VALUES:
            value, sign = sign * symbol % VALUES, 1
        elif symbol == OPEN:
            waiting.append((0, PLUS))  # which leaves the value of a bracket with no operator as it is
        elif symbol == CLOSE:
            left, operator = waiting.pop()
            value = {PLUS: left + value, MINUS: left - value, TIMES: left * value}[operator] % VALUES
        elif follows_operand:
            waiting[-1] = (value, symbol)
        else:
            sign = -1
        follows_operand = symbol < VALUES or symbol == CLOSE
        values.append(value)
    return values

"""A reference step such as `<<16-3-4=9>>`, which can be computed exactly with any numbers in the place of its own."""

import ast
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from coconut_eval.data.problems import NUMBER_IN_TEXT

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
SIGNS = {ast.UAdd: 1, ast.USub: -1}
_SIDE = r"[0-9.,+\-*/() ]{1,200}"  # the limit also bounds the depth of its tree


def exact(number: str) -> Fraction:
    return Fraction(number.replace(",", ""))


@dataclass(frozen=True)
class Calculation:
    """
    >>> Calculation.parse("(1+.5)/3").value([Fraction(2), Fraction(3), Fraction(4)])
    Fraction(5, 4)
    """

    form: str  # with `x` for each number
    numbers: tuple[Fraction, ...]

    @staticmethod
    def parse(text: str) -> "Calculation":
        if not re.fullmatch(_SIDE, text):
            raise ValueError(f"{text!r} is not arithmetic")
        return Calculation(NUMBER_IN_TEXT.sub("x", text.strip()), tuple(map(exact, NUMBER_IN_TEXT.findall(text))))

    def value(self, numbers: Iterable[Fraction] | None = None) -> Fraction:
        try:
            return _value(ast.parse(self.form, mode="eval").body, iter(self.numbers if numbers is None else numbers))
        except (SyntaxError, ZeroDivisionError) as error:
            raise ValueError(f"{self.form!r} has no value") from error


def parse_step(step: str) -> tuple[Calculation, Fraction]:
    """The calculation, and the result that the step states."""
    calculation, _, result = step.removeprefix("<<").removesuffix(">>").partition("=")
    return Calculation.parse(calculation), Calculation.parse(result).value()


def _value(node: ast.expr, numbers: Iterator[Fraction]) -> Fraction:
    if isinstance(node, ast.Name) and node.id == "x":
        return next(numbers)
    if isinstance(node, ast.UnaryOp) and type(node.op) in SIGNS:
        return SIGNS[type(node.op)] * _value(node.operand, numbers)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](_value(node.left, numbers), _value(node.right, numbers))
    raise ValueError(f"{ast.unparse(node)!r} is not made of the four operations")

import numpy as np

from rlt.tasks.base import Task


class Register(Task):
    """A register starts at 0. Each token adds 1 to 4, or negates it, modulo five.

    `+3 neg +1` passes through 3 and 2, and gives 3.
    """

    name = "register"
    symbols = ("+1", "+2", "+3", "+4", "neg")
    answers = tuple("01234")

    def step(self, value: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        return np.where(symbol == 4, -value, value + symbol + 1) % 5

import numpy as np

from rlt.tasks.base import Task


class Parity(Task):
    """Whether the number of ones is odd: `1 0 1 1` gives 1."""

    name = "parity"
    symbols = answers = ("0", "1")

    def step(self, value: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        return value ^ symbol

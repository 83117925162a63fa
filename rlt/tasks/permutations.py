"""Word problems in S5, the smallest symmetric group that is not solvable."""

from itertools import combinations, permutations

import numpy as np

from rlt.tasks.base import Task

ORDERS = tuple(map("".join, permutations("12345")))  # the first is the identity
_INDEX = {order: index for index, order in enumerate(ORDERS)}
_ITEMS = np.array([list(order) for order in ORDERS], dtype=int)
_PLACES = 10 ** np.arange(5)[::-1]  # read as numbers, the orders ascend
_PRODUCT = np.searchsorted(_ITEMS @ _PLACES, _ITEMS[:, _ITEMS - 1] @ _PLACES)  # by old order and move


class S5(Task):
    """From 12345, each token p puts the old item at position p[i] at position i: `21345 15342` gives 25341."""

    name = "s5"
    symbols = answers = ORDERS

    def step(self, value: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        return _PRODUCT[value, symbol]


class S5Swaps(Task):
    """From 12345, each token swaps the items at two positions: `12 25` gives 25341.

    With `identity`, as in the paper, the token `id` swaps nothing. Without it, a length fixes the answer's sign.
    """

    name = "s5_swaps"
    answers = ORDERS

    def __init__(self, identity: bool = False) -> None:
        if not isinstance(identity, bool):
            raise ValueError(f"identity is true or false, not {identity!r}")
        swaps = map("".join, combinations("12345", 2))
        moves = {pair: ORDERS[0].translate(str.maketrans(pair, pair[::-1])) for pair in swaps}
        if identity:
            moves["id"] = ORDERS[0]
        self.identity, self.symbols = identity, tuple(moves)
        self._moves = np.array([_INDEX[order] for order in moves.values()])

    def step(self, value: np.ndarray, symbol: np.ndarray) -> np.ndarray:
        return _PRODUCT[value, self._moves[symbol]]

from collections.abc import Sequence
from string import ascii_lowercase

import numpy as np

from rlt.tasks.base import Fault, Programs, Task

NEGATE, FIRST_READ, VALUES = 0, 1, 5
BINDS, NEGATES = 0.25, 0.15  # shares of the operations; the rest add a key's value


class Recall(Task):
    """A register and a table that keeps changing: `c=1 a=2 +a c=4 neg +c` gives 2, since c is 4 by then.

    The sampler first binds every key, in any order, and length counts the operations after that. Each binds a
    key again, negates the register, or adds a key's latest value to it, modulo five.
    """

    name = "recall"
    answers = tuple("01234")

    def __init__(self, keys: int = 4) -> None:
        if not isinstance(keys, int) or not 1 <= keys <= len(ascii_lowercase):
            raise ValueError(f"recall takes 1 to {len(ascii_lowercase)} keys, not {keys!r}")
        self.keys = self.preamble = keys
        self._first_binding = FIRST_READ + keys
        names = ascii_lowercase[:keys]
        reads = [f"+{key}" for key in names]
        bindings = [f"{key}={value}" for key in names for value in range(VALUES)]
        self.symbols = ("neg", *reads, *bindings)

    def sample(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        order = rng.permuted(np.tile(np.arange(self.keys), (count, 1)), axis=1)
        table = self._binding(order, rng.integers(VALUES, size=order.shape))
        shape = (count, length)
        kind, keys, values = rng.random(shape), rng.integers(self.keys, size=shape), rng.integers(VALUES, size=shape)
        kinds = [kind < BINDS, kind < BINDS + NEGATES]
        operations = np.select(kinds, [self._binding(keys, values), NEGATE], FIRST_READ + keys)
        return np.hstack([table, operations])

    def solve(self, programs: Programs) -> Programs:
        return self._execute(programs)[0]

    def hybrids(self, recipient: Programs, donor: Programs, read: int) -> dict[str, np.ndarray]:
        own_values, own_table = self._execute(recipient[:, :read])
        donor_values, donor_table = self._execute(donor[:, :read])
        rest = recipient[:, read:]
        return {
            "donor_register": self._execute(rest, donor_values[:, -1], own_table)[0][:, -1],
            "donor_table": self._execute(rest, own_values[:, -1], donor_table)[0][:, -1],
        }

    def minimal_pairs(self, rng: np.random.Generator, count: int, length: int) -> tuple[Programs, Programs]:
        """The operation in the middle binds a key again, to another value in each. Only the last one reads it."""
        if length < 2:
            raise ValueError("a pair of recall needs a length of at least 2, to bind a key again and then read it")
        recipients, keys = self.sample(rng, count, length), rng.integers(self.keys, size=count)
        middle = self.keys + length // 2 - 1
        later = recipients[:, middle + 1 :]
        later[self._key_of(later) == keys[:, None]] = NEGATE
        later[:, -1] = FIRST_READ + keys
        donors, values = recipients.copy(), rng.integers(VALUES, size=count)
        recipients[:, middle] = self._binding(keys, values)
        donors[:, middle] = self._binding(keys, (values + rng.integers(1, VALUES, size=count)) % VALUES)
        return recipients, donors

    def fault(self, program: Sequence[int]) -> Fault | None:
        bound = set()
        for position, (symbol, key) in enumerate(zip(program, self._key_of(np.array(program)), strict=True)):
            if symbol >= self._first_binding:
                bound.add(key)
            elif symbol != NEGATE and key not in bound:
                return Fault(position, f"a binding of {ascii_lowercase[key]} before it is read")
        if len(program) <= self.keys:
            return Fault(len(program), f"more than {self.keys} tokens, as length counts only those after them")
        return None

    def _binding(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self._first_binding + VALUES * keys + values

    def _key_of(self, symbols: np.ndarray) -> np.ndarray:
        """The key that each symbol binds or reads, and -1 for a negation."""
        bound = (symbols - self._first_binding) // VALUES
        return np.where(symbols >= self._first_binding, bound, symbols - FIRST_READ)

    def _execute(
        self, programs: Programs, register: np.ndarray | int = 0, table: np.ndarray | int = 0
    ) -> tuple[Programs, np.ndarray]:
        """The register after each token and the table after the last, from a given register and table."""
        rows, values = np.arange(len(programs)), np.empty_like(programs)
        table = np.broadcast_to(table, (len(programs), self.keys)).copy()
        for position, (symbol, key) in enumerate(zip(programs.T, self._key_of(programs).T, strict=True)):
            binds = symbol >= self._first_binding
            table[rows[binds], key[binds]] = (symbol[binds] - self._first_binding) % VALUES
            changed = np.where(symbol == NEGATE, -register, register + table[rows, key])
            values[:, position] = register = np.where(binds, register, changed) % VALUES
        return values, table

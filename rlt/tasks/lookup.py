from string import ascii_lowercase

import numpy as np

from rlt.tasks.base import Programs, Task
from rlt.tasks.register import Register


class Lookup(Task):
    """A table gives each key a value. Then a register starts at 0, and each token adds a number or a key's value to
    it, or negates it, modulo five: `a=2 b=4 c=0 d=1 +b neg +1 +a` gives 4.

    The keys are bound first, in alphabetical order, and length counts the operations after them. Half of
    the sampled operations add a key's value.
    """

    name = "lookup"
    answers = Register.answers

    def __init__(self, keys: int = 4) -> None:
        if not isinstance(keys, int) or not 1 <= keys <= 26:
            raise ValueError(f"lookup takes 1 to 26 keys, not {keys!r}")
        self.keys = self.preamble = keys
        self._first_binding = 5 + keys
        names = ascii_lowercase[:keys]
        bindings = (f"{key}={value}" for key in names for value in range(5))
        self.symbols = (*Register.symbols, *(f"+{key}" for key in names), *bindings)

    def sample(self, rng: np.random.Generator, count: int, length: int) -> Programs:
        table = self._first_binding + 5 * np.arange(self.keys) + rng.integers(5, size=(count, self.keys))
        shape = (count, length)
        reads, plain = 5 + rng.integers(self.keys, size=shape), rng.integers(5, size=shape)
        return np.hstack([table, np.where(rng.random(shape) < 0.5, reads, plain)])

    def solve(self, programs: Programs) -> Programs:
        return np.pad(self._execute(programs, programs[:, self.keys :], 0), ((0, 0), (self.keys, 0)))

    def hybrids(self, recipient: Programs, donor: Programs, read: int) -> dict[str, np.ndarray]:
        def finish(register: Programs, table: Programs) -> np.ndarray:
            return self._execute(table, recipient[:, read:], self.solve(register[:, :read])[:, -1])[:, -1]

        return {"donor_register": finish(donor, recipient), "donor_table": finish(recipient, donor)}

    def minimal_pairs(self, rng: np.random.Generator, count: int, length: int) -> tuple[Programs, Programs]:
        """The tables differ in one key, which only the last operation reads."""
        recipients, rows, keys = self.sample(rng, count, length), np.arange(count), rng.integers(self.keys, size=count)
        recipients = np.where(recipients == 5 + keys[:, None], rng.integers(5, size=recipients.shape), recipients)
        recipients[:, -1] = 5 + keys
        donors, first = recipients.copy(), self._first_binding + 5 * keys
        donors[rows, keys] = first + (recipients[rows, keys] - first + rng.integers(1, 5, size=count)) % 5
        return recipients, donors

    def _execute(self, tables: Programs, operations: Programs, register: np.ndarray | int) -> Programs:
        """The register after each operation, from a given value and with the tables of other programs."""
        table = (tables[:, : self.keys] - self._first_binding) % 5
        values, value = np.empty_like(operations), np.broadcast_to(register, len(operations))
        rows, plain = np.arange(len(operations)), Register()
        for position, symbol in enumerate(operations.T):
            read = (value + table[rows, np.maximum(symbol - 5, 0)]) % 5
            values[:, position] = value = np.where(symbol < 5, plain.step(value, symbol), read)
        return values

    def expects(self, position: int, symbol: int) -> str | None:
        if position >= self.keys:
            return None if symbol < self._first_binding else "an operation"
        in_place = (symbol - self._first_binding) // 5 == position
        return None if in_place else f"a binding of {ascii_lowercase[position]}, as keys are bound in order"

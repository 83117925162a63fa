"""Recipients and natural donors, drawn so that every answer which an interchange can give is distinct."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlt.engine.pairs import HELD_OUT, SPLITS, Pair, assign_groups
from rlt.seeding import generator
from rlt.tasks import Programs, Task
from rlt.tasks.base import BLOCK
from rlt.tasks.splits import SPLIT_BY_HASH, split_of

ROUNDS = 4096  # of rejection sampling; a same-register donor in S5 takes 120 on average
PATIENCE = 16  # rounds before a recipient is redrawn: a suffix such as `* 0` may allow no donor
HELD_OUT_BLOCKS = 16  # the most that are drawn for each pair wanted; a block has about one held-out pair
SPARE_PAIRS = 16  # in place of any repeats


@dataclass(frozen=True)
class Pairs:
    """A donor is its own prefix of `step` tokens, then the recipient's suffix: the mixed program."""

    task: Task
    step: int
    recipient: Programs
    donor: Programs
    ids: np.ndarray

    @property
    def length(self) -> int:
        return self.recipient.shape[1] - self.task.preamble

    @property
    def read(self) -> int:
        """Tokens of the program that come before the site."""
        return self.task.preamble + self.step

    def expected(self) -> dict[str, np.ndarray]:
        whole = {"recipient": self.task.solve(self.recipient)[:, -1], "donor": self.task.solve(self.donor)[:, -1]}
        return whole | self.task.hybrids(self.recipient, self.donor, self.read)

    def take(self, rows: slice | np.ndarray) -> "Pairs":
        return replace(self, recipient=self.recipient[rows], donor=self.donor[rows], ids=self.ids[rows])

    def distinct(self) -> "Pairs":
        """Each pair once: short programs are few, and a repeat is no new evidence."""
        return self.take(first_occurrences(np.hstack([self.recipient, self.donor])))

    def batches(self, rows: int) -> Iterator["Pairs"]:
        return (self.take(slice(start, start + rows)) for start in range(0, len(self.ids), rows))


def draw_pairs(task: Task, count: int, length: int, step: int, seed: int, stream: str = "test") -> Pairs:
    """Pairs whose registers differ at `step`. Pair i is the same however many are drawn."""
    require_site(step, length)
    blocks = [_block(task, length, step, seed, stream, block) for block in range(math.ceil(count / BLOCK))]
    return _joined(blocks).take(slice(count))


def require_site(step: int, length: int) -> None:
    if not 1 <= step < length:
        raise ValueError(f"a site needs tokens on both sides, so step {step} does not exist at length {length}")


def held_out_pairs(task: Task, count: int, length: int, prefix: int, seed: int) -> Pairs:
    """Up to `count` different pairs that differ only in a prefix, and that a Coconut or a Huginn never trains on.

    Every model of the matched study is tested on these.
    """
    blocks, found = [], 0
    for number in range(HELD_OUT_BLOCKS * count):
        block = _block(task, length, prefix, seed, "test", number)
        recipient, donor = (split_of(programs, SPLIT_BY_HASH) for programs in (block.recipient, block.donor))
        blocks.append(block.take((recipient == "test") & (donor == "test")))
        found += len(blocks[-1].ids)
        if found >= count + SPARE_PAIRS:
            break
    if not found:
        raise ValueError(f"no held-out pair of length {length} differs in its first {prefix} tokens")
    return _joined(blocks).distinct().take(slice(count))


def task_pairs(task: Task, count: int, seed: int, length: int | None = None) -> list[Pair]:
    """Pairs for `run_suite`, which differ in their first half. A label is the register after that half.

    Where the model writes its answer token by token, two halves do not fit together, so these are the minimal pairs.
    """
    length = length or task.fit_length(task.usual_length)
    task.require_length(length)
    if not task.answers_at_once:
        return minimal_pairs(task, count, seed, length)
    require_site(step := max(1, length // 2), length)

    def block(number: int) -> tuple[Programs, Programs]:
        pairs = _block(task, length, step, seed, "suite", number)
        return pairs.recipient, pairs.donor

    return _in_splits(task, block, count, label_at=task.preamble + step - 1)


def minimal_pairs(task: Task, count: int, seed: int, length: int) -> list[Pair]:
    """The task's own minimal pairs, for `run_suite`. A label is the answer."""

    def block(number: int) -> tuple[Programs, Programs]:
        return task.minimal_pairs(generator(seed, "minimal pairs", length, number), BLOCK, length)

    return _in_splits(task, block, count, label_at=-1)


def _in_splits(task: Task, block: Callable[[int], tuple[Programs, Programs]], count: int, label_at: int) -> list[Pair]:
    """Up to `count` test pairs, and `HELD_OUT` for each other split. Both programs hash to their pair's split."""
    wanted = {split: count if split == "test" else HELD_OUT for split in SPLITS}
    found: dict[str, dict[str, Pair]] = {split: {} for split in SPLITS}
    for number in range(max(wanted.values())):  # a block has several pairs for each split, unless programs are few
        programs = block(number)
        (split, other), values = (split_of(one, SPLITS) for one in programs), [task.solve(one) for one in programs]
        for row in np.flatnonzero((split == other) & (values[0][:, -1] != values[1][:, -1])):
            recipient, donor = (task.text(one[row]) for one in programs)
            answers, labels = ([task.answers[one[row, at]] for one in values] for at in (-1, label_at))
            pair = Pair(recipient, answers[0], donor, answers[1], task.name, str(split[row]), None, *labels)
            found[pair.split][pair.key] = pair
        if all(len(found[split]) >= wanted[split] for split in SPLITS):
            break
    return assign_groups([pair for split in SPLITS for pair in list(found[split].values())[: wanted[split]]])


def _block(task: Task, length: int, step: int, seed: int, stream: str, number: int) -> Pairs:
    rng = generator(seed, stream, "pairs", length, step, number)
    recipient = task.sample(rng, BLOCK, length)
    return _with_donors(Pairs(task, step, recipient, recipient.copy(), np.arange(BLOCK)), rng)


def _joined(blocks: list[Pairs]) -> Pairs:
    recipient, donor = np.concatenate([one.recipient for one in blocks]), np.concatenate([one.donor for one in blocks])
    return replace(blocks[0], recipient=recipient, donor=donor, ids=np.arange(len(recipient)))


def _with_donors(pairs: Pairs, rng: np.random.Generator) -> Pairs:
    task, waiting = pairs.task, pairs.ids
    for attempt in range(1, ROUNDS):
        if attempt % PATIENCE == 0:
            pairs.recipient[waiting] = task.sample(rng, len(waiting), pairs.length)
        recipients = pairs.recipient[waiting]
        pairs.donor[waiting] = splice(task.alternatives(rng, recipients), recipients, pairs.read)
        tried = pairs.take(waiting)
        answers = np.sort(list(tried.expected().values()), axis=0)
        distinct = np.diff(answers, axis=0).all(axis=0) & ~_same_register(tried)
        if not len(waiting := waiting[~distinct]):
            return pairs
    raise ValueError(f"no donor at step {pairs.step} of {pairs.length} gives {task.name} distinct answers")


def same_register_donors(pairs: Pairs, seed: int) -> Programs:
    """For each recipient, a mixed program with the same register at the site and the same final answer."""
    task, donors = pairs.task, []
    for pair, recipient in zip(pairs.ids, pairs.recipient, strict=True):
        rng, values = generator(seed, "same register", pairs.length, pairs.step, pair), task.solve(recipient[None])
        copies = np.tile(recipient, (BLOCK, 1))
        for _ in range(ROUNDS // BLOCK):
            candidates = splice(task.alternatives(rng, copies), copies, pairs.read)
            if len(found := candidates[(task.solve(candidates) == values)[:, [pairs.read - 1, -1]].all(axis=1)]):
                donors.append(found[0])
                break
        else:
            raise ValueError(f"no same-register donor turned up for pair {pair}; set controls=false")
    return np.array(donors)


def first_occurrences(programs: Programs) -> np.ndarray:
    firsts: dict[bytes, int] = {}
    for row, program in enumerate(programs):
        firsts.setdefault(program.tobytes(), row)
    return np.array(list(firsts.values()))


def splice(prefixes: Programs, suffixes: Programs, read: int) -> Programs:
    return np.where(np.arange(prefixes.shape[1]) < read, prefixes, suffixes)


def _same_register(pairs: Pairs) -> np.ndarray:
    first, second = (pairs.task.solve(one[:, : pairs.read])[:, -1] for one in (pairs.recipient, pairs.donor))
    return first == second


def split_programs(task: Task, count: int, length: int, seed: int, split: str) -> Programs:
    programs = task.draw(_enough(count), length, seed, split)
    return programs[_members(programs, count, split)]


def split_pairs(task: Task, count: int, length: int, step: int, seed: int, split: str) -> Pairs:
    pairs = draw_pairs(task, _enough(count), length, step, seed, split)
    return pairs.take(_members(pairs.recipient, count, split))


def _enough(count: int) -> int:
    return 2 * len(SPLITS) * count + BLOCK


def _members(programs: Programs, count: int, split: str) -> np.ndarray:
    rows = np.flatnonzero(split_of(programs, SPLITS) == split)
    if len(rows) < count:
        raise ValueError(f"there are too few different programs to hold out a {split} set; use a greater length")
    return rows[:count]

"""Register programs for the small Huginn: its vocabulary, its splits and its pairs.

A program's split follows from a hash of the program, so training never sees one that is tested.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Int
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import Tensor

from rlt.engine.pairs import Pair
from rlt.mechanism.programs.pairs import held_out_pairs
from rlt.seeding import generator
from rlt.tasks import Programs, Register
from rlt.tasks.splits import SPLIT_BY_HASH, split_of

TASK = Register()
START, UNKNOWN = "<|begin_text|>", "<|unknown|>"
VOCABULARY = (*TASK.symbols, START, *TASK.answers, UNKNOWN)  # begins as `TASK.tokens` numbers them
FIRST_ANSWER = VOCABULARY.index(TASK.answers[0])
ATTEMPTS = 400  # candidates for each pair wanted; a split of short programs can run out
AT_ONCE = 256  # candidates drawn together; another number would draw other pairs


def tokenizer() -> Tokenizer:
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, unk_token=UNKNOWN))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens([START, UNKNOWN])
    start = [(START, VOCABULARY.index(START))]
    words.post_processor = processors.TemplateProcessing(single=f"{START} $A", special_tokens=start)
    return words


def draw(split: str, count: int, length: int, rng: np.random.Generator) -> Programs:
    found = np.empty((0, length), dtype=np.int64)
    while len(found) < count:
        programs = TASK.sample(rng, 2 * count, length)
        found = np.concatenate([found, programs[split_of(programs, SPLIT_BY_HASH) == split]])
    return found[:count]


def examples(programs: Programs) -> tuple[Int[Tensor, "batch 1+time"], Int[Tensor, "batch time"]]:
    """The tokens to read, and the token of the register's value after each operation."""
    return torch.from_numpy(TASK.tokens(programs)), torch.from_numpy(TASK.solve(programs) + FIRST_ANSWER)


def register_pairs(split: str, count: int, length: int, seed: int) -> list[Pair]:
    """Up to `count` pairs with distinct answers, and no program twice.

    A pair differs in one operation, never the last, so the difference has to travel.
    """
    pairs: list[Pair] = []
    used: set[str] = set()
    for pair in _candidates(split, count * ATTEMPTS, length, generator(seed, "pairs", split)):
        if used.isdisjoint((pair.recipient, pair.donor)):
            used.update((pair.recipient, pair.donor))
            pairs.append(pair)
        if len(pairs) == count:
            break
    return pairs


def _candidates(split: str, attempts: int, length: int, rng: np.random.Generator) -> Iterator[Pair]:
    for _ in range(math.ceil(attempts / AT_ONCE)):
        recipients, others = draw(split, AT_ONCE, length, rng), draw(split, AT_ONCE, length, rng)
        changed = np.arange(length) == rng.integers(length - 1, size=(AT_ONCE, 1))
        donors = np.where(changed, others, recipients)
        ours, theirs = TASK.solve(recipients)[:, -1], TASK.solve(donors)[:, -1]
        usable = (split_of(donors, SPLIT_BY_HASH) == split) & (ours != theirs)
        for row in np.flatnonzero(usable):
            recipient, donor = TASK.text(recipients[row]), TASK.text(donors[row])
            yield Pair(recipient, TASK.answers[ours[row]], donor, TASK.answers[theirs[row]], TASK.name, split)


def matched_pairs(count: int, length: int, prefix: int, seed: int) -> list[Pair]:
    """The matched study's pairs that differ in their first `prefix` operations."""
    pairs = held_out_pairs(TASK, count, length, prefix, seed)
    answers = {side: [TASK.answers[answer] for answer in found] for side, found in pairs.expected().items()}
    rows = zip(pairs.recipient, answers["recipient"], pairs.donor, answers["donor"], strict=True)
    return [Pair(TASK.text(ours), own, TASK.text(theirs), other, TASK.name) for ours, own, theirs, other in rows]

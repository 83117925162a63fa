"""The logits under each of many arms, by the quickest way that gives what `run_arm` gives."""

from collections.abc import Callable, Iterable, Sequence

import torch
from toolz import groupby, partition_all
from torch import Tensor

from rlt import backend
from rlt.engine import tails
from rlt.engine.arms import Write
from rlt.engine.looped import Logits
from rlt.engine.rollouts import Rollout, run_arm, run_arms

Score = Callable[[Logits], Tensor]  # from `[arms, batch, ..., vocab]` to what is kept of each arm


class Sweep:
    """Arms on one clean run. Make it before that run is read, which is then computed only once.

    Where arms have to run whole, `batch_size` bounds the rows that run together.
    """

    @torch.no_grad()
    def __init__(self, recipient: Rollout, batch_size: int = 64, **sources: Rollout) -> None:
        self.recipient, self.sources = recipient, sources
        self.at_once = max(1, batch_size // len(recipient.seeds))
        self._tails = None
        is_whole = recipient.stop == recipient.steps and not recipient.writes
        if is_whole and recipient.inputs.shape[1] > 1 and tails.is_offered(recipient.model):
            try:
                self._tails = tails.Tails(recipient)
            except backend.Unsure as doubt:
                backend.ran_plain(str(doubt))

    @torch.no_grad()
    def scores(self, arms: Iterable[Iterable[Write]], score: Score = lambda logits: logits) -> Tensor:
        """What `score` makes of each arm's logits. It is given a few arms at a time, so not all logits are held."""
        writes = [list(arm) for arm in arms]
        found = self._by_tails(writes, score)
        others = [number for number in range(len(writes)) if number not in found]
        by_step = groupby(lambda number: min((write.site.step for write in writes[number]), default=None), others)
        for numbers in by_step.values():
            for some in partition_all(self.at_once, numbers):
                logits = run_arms(self.recipient, [writes[number] for number in some], **self.sources).logits()
                found.update(zip(some, score(logits.unflatten(0, (len(some), -1))), strict=True))
        return torch.stack([found[number] for number in range(len(writes))])

    def _by_tails(self, writes: Sequence[list[Write]], score: Score) -> dict[int, Tensor]:
        """For those arms that can take the fast path, by their numbers."""
        if not self._tails or backend.is_plain():
            return {}
        arms = [run_arm(self.recipient, arm, **self.sources) for arm in writes]
        numbers = [number for number, arm in enumerate(arms) if tails.has_tail(arm)]
        if not numbers:
            return {}
        try:
            found = self._tails.scores([arms[number] for number in numbers], score)
        except backend.Unsure as doubt:
            self._tails = None
            backend.ran_plain(str(doubt))
            return {}
        backend.ran_fast("packed")
        return dict(zip(numbers, found, strict=True))

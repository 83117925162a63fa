"""Many arms of a causal model at once, computing only what each can change.

An arm joins the batch at its first write's step, with the tokens from its first changed position on: its tail. After
the last attention, only the last token goes on. The model's own modules do all the rest, on tokens that are packed.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from toolz import groupby
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from rlt import backend
from rlt.causal.checks import is_same
from rlt.engine.arms import Write
from rlt.engine.hooks import AttentionCall, visiting
from rlt.engine.looped import BEFORE, Logits, Looped, State
from rlt.engine.packing import Memory, PackedAttention, Packing
from rlt.engine.rollouts import Rollout, tensors_in
from rlt.engine.writing import layout_of, written

# Tokens in a batch, times their width. A CPU slows once they leave its cache, and a GPU wants all that it can hold.
CPU_NUMBERS, GPU_NUMBERS = 2**20, 2**25
LEAST_TOKENS = 8  # that a run counts as, since its logits and its copy of the keys take room too


@dataclass(frozen=True)
class Tail:
    arm: Rollout
    step: int  # of its first write
    firsts: list[int]  # for each row of the batch that takes part, the first position that may change


class _Change(NamedTuple):
    write: Write
    given: Sequence[Tensor] | None  # as `Rollout.given`
    runs: slice


class _KeysKnown(Exception):
    """Ends a pass at its last attention, after which only the last token is read."""


def is_offered(model: Looped) -> bool:
    """In 16 bits, rounding could hide a model that fails the check in `Tails.scores`."""
    is_wide = torch.finfo(model.dtype).bits >= 32
    is_decoder = model.over == "depth" and model.causal and not model.grid
    return model.offers("at_positions") and is_decoder and is_wide and not backend.is_plain()


def has_tail(arm: Rollout) -> bool:
    """`start` reads whole prompts, and a write with no axis of positions has no place among packed tokens."""
    sites = [write.site for writes in arm.writes.values() for write in writes]
    layouts = [layout_of(arm.model, site.name) for site in sites]
    return bool(sites) and BEFORE not in arm.writes and all(layout.is_by_token for layout in layouts)


class Tails:
    """Raises `Unsure` wherever the result might not be that of whole runs."""

    def __init__(self, clean: Rollout) -> None:
        self.clean, self.model = clean, clean.model
        self.batch, self.length = clean.inputs.shape
        self._require_unwatched()
        self.memories = [
            [Memory.of(call, self.batch, self.length) for call in clean.attention_calls(step)]
            for step in range(clean.steps + 1)
        ]
        if not any(self.memories):
            raise backend.Unsure("the model does not attend by scaled_dot_product_attention")
        masked = [one.sees_ahead() for memories in self.memories for one in memories if one.mask is not None]
        if masked and torch.stack(masked).any():
            raise backend.Unsure("a token attends to later ones")
        self.closing = max(step for step, memories in enumerate(self.memories) if memories)
        self._shared: dict[Rollout, list[int]] = {}

    def scores(self, arms: Sequence[Rollout], score: Callable[[Logits], Tensor]) -> list[Tensor]:
        """As `Sweep.scores`. One row also runs without writes, over all that any arm covers, and must not change."""
        self._require_unwatched()
        tails = [self._tail(arm) for arm in arms]
        order = sorted(range(len(tails)), key=lambda number: tails[number].step)
        control = Tail(self.clean, tails[order[0]].step, [min(min(tail.firsts) for tail in tails)])
        found: list[Tensor] = []
        for number, some in enumerate(self._batches([tails[number] for number in order])):
            if number == 0:
                logits = self._logits([control, *some])
                unchanged, logits = logits[:1].clone(), logits[1:]
            else:
                logits = self._logits(some)
            found += score(logits.unflatten(0, (len(some), self.batch)))
        if not is_same(unchanged, self.clean.logits()[:1], self.model.dtype):
            raise backend.Unsure("the model's tokens meet outside its attention")
        by_arm = dict(zip(order, found, strict=True))
        return [by_arm[number] for number in range(len(arms))]

    def _require_unwatched(self) -> None:
        """A hook may count on seeing whole prompts."""
        backend.require_ordinary_torch(self.clean.inputs.device.type)
        for module in self.model.module.modules():
            backend.require_no_hooks(module)
            if "forward" in vars(module):
                raise backend.Unsure(f"{type(module).__name__} has a forward pass of its own")

    def _tail(self, arm: Rollout) -> Tail:
        each = [self._firsts(arm, write) for writes in arm.writes.values() for write in writes]
        return Tail(arm, min(arm.writes), [min(firsts) for firsts in zip(*each, strict=True)])

    def _firsts(self, arm: Rollout, write: Write) -> list[int]:
        """A donor's values are the recipient's own, up to the first token in which the two differ."""
        positions = write.site.narrowing.get("positions", [0])
        first = min(int(position) % self.length for position in positions)
        source = arm.sources.get(write.source) if isinstance(write.source, str) else None
        if source is None or write.operation not in ("replace", "subspace"):
            return [first] * self.batch
        if source not in self._shared:
            self._shared[source] = self._shared_starts(source)
        return [max(first, shared) for shared in self._shared[source]]

    def _shared_starts(self, source: Rollout) -> list[int]:
        clean = self.clean
        is_alike = source.model is clean.model and source.seeds == clean.seeds and not source.writes
        if not is_alike or (source.inputs.shape, source.steps) != (clean.inputs.shape, clean.steps):
            return [0] * self.batch
        same = source.inputs == clean.inputs
        # Equal tokens are not enough: the source may have run under a hook, or on other weights.
        for theirs, ours in zip(tensors_in(source.state(clean.steps)), tensors_in(clean.state()), strict=True):
            same &= (theirs == ours).reshape(self.batch, self.length, -1).all(-1)
        shared = same.cumprod(1).sum(1)
        return shared.clamp(max=self.length - 1).tolist()

    def _batches(self, tails: Sequence[Tail]) -> Iterator[list[Tail]]:
        state = tensors_in(self.clean.state(0))[0]
        room = (CPU_NUMBERS if state.is_cpu else GPU_NUMBERS) // state[0, 0].numel()
        least = max(LEAST_TOKENS, self.length // LEAST_TOKENS)
        batch: list[Tail] = []
        used = 0
        for tail in tails:
            tokens = sum(max(least, self.length - first) for first in tail.firsts)
            if batch and used + tokens > room:
                yield batch
                batch, used = [], 0
            batch.append(tail)
            used += tokens
        yield batch

    def _logits(self, tails: Sequence[Tail]) -> Logits:
        """Of each row of each tail. They come in the order of their steps."""
        state: State = None
        joined = 0
        for step in range(tails[0].step, self.clean.steps + 1):
            under_way = [tail for tail in tails if tail.step <= step]
            if len(under_way) > joined:
                batch = _Batch(self.clean, under_way, only_last=step > self.closing)
                state, joined = batch.joined(state, joined, step), len(under_way)
            state = batch.entering(state, step)
            if step == self.closing:
                memories = self._memories_of(batch, state, step)
                state = tree_map_only(Tensor, batch.packing.last_tokens, state)
                batch = _Batch(self.clean, under_way, only_last=True)
                attend = partial(_attend_to_own, batch.packing, memories)
            else:
                attend = partial(_attend_after_clean, batch.packing, self.memories[step])
            state = batch.compute(state, step, PackedAttention(len(self.memories[step]), attend))
        return state

    def _memories_of(self, batch: "_Batch", state: State, step: int) -> list[Memory]:
        """The runs' own keys and values at each attention of a step."""
        clean, found = self.memories[step], []

        def attend(number: int, call: AttentionCall) -> Tensor:
            found.append(batch.packing.remember(clean[number], call))
            if len(found) == len(clean):
                raise _KeysKnown
            return batch.packing.attend(call, found[-1])

        with suppress(_KeysKnown):
            batch.compute(state, step, PackedAttention(len(clean), attend))
        return found


def _attend_after_clean(packing: Packing, clean: list[Memory], number: int, call: AttentionCall) -> Tensor:
    return packing.attend(call, packing.remember(clean[number], call))


def _attend_to_own(packing: Packing, own: list[Memory], number: int, call: AttentionCall) -> Tensor:
    return packing.attend(call, own[number])


class _Batch:
    """The tails that are under way at some step, packed; or only their last tokens."""

    def __init__(self, clean: Rollout, tails: Sequence[Tail], only_last: bool) -> None:
        self.clean, self.tails = clean, tails
        length = clean.inputs.shape[1]
        rows = [row for tail in tails for row in range(len(tail.firsts))]
        firsts = [length - 1] * len(rows) if only_last else [first for tail in tails for first in tail.firsts]
        self.packing = Packing(rows, firsts, length, clean.inputs.device)
        ends = accumulate((len(tail.firsts) for tail in tails), initial=0)
        self.runs = [slice(first, stop) for first, stop in pairwise(ends)]  # of each tail
        self.model = clean.model.at_positions(self.packing.positions, length)
        self.inputs = self.packing.pack(clean.inputs)

    def joined(self, state: State | None, count: int, step: int) -> State:
        """The state of the first so many tails, followed by the clean run's for the others."""
        runs = slice(self.runs[count].start, None)
        new = tree_map_only(Tensor, lambda tensor: self.packing.pack(tensor, runs), self.clean.state(step))
        if state is None:
            return new
        return tree_map(lambda old, more: torch.cat([old, more]) if isinstance(old, Tensor) else old, state, new)

    def entering(self, state: State, step: int) -> State:
        """After the step's writes to channels."""
        by_channel = groupby(lambda change: change.write.site.name, self._changes(step, self.model.channels))
        for name, changes in by_channel.items():
            state = state._replace(**{name: self._changed(getattr(state, name), changes)})
        return state

    def compute(self, state: State, step: int, attention: PackedAttention) -> Any:
        """The next state, or the logits, under the step's writes to activations."""
        changes = self._changes(step, self.model.activations)
        waiting = groupby(lambda change: (change.write.site.name, change.write.site.layers), changes)

        def visit(name: str, layer: int, value: Tensor) -> Tensor:
            return self._changed(value, waiting.pop((name, (layer,)), []))

        activations = {name: self.model.activations[name] for name, _ in waiting}
        try:
            with self.clean.running(), visiting(activations, visit), attention:
                if step == self.clean.steps:
                    result = self.model.readout(state, self.inputs)
                else:
                    result = self.model.step(state, self.inputs, step)
        except (backend.Unsure, _KeysKnown):
            raise
        except Exception as error:  # the same step has run on whole prompts, and those show any real mistake
            raise backend.Unsure("the model does not run on packed tokens") from error
        if waiting:
            raise backend.Unsure(f"step {step} does not compute an activation that is written")
        return result

    def _changes(self, step: int, names: Container[str]) -> list[_Change]:
        """A source may run the model's modules, so all are read before those are hooked."""
        return [
            _Change(write, tail.arm.given(write), runs)
            for tail, runs in zip(self.tails, self.runs, strict=True)
            for write in tail.arm.writes.get(step, ())
            if write.site.name in names
        ]

    def _changed(self, packed: Tensor | None, changes: list[_Change]) -> Any:
        if packed is None or not changes:
            return packed
        if not isinstance(packed, Tensor):
            raise backend.Unsure("a channel holds several tensors")
        packed = packed.clone()
        for write, given, runs in changes:
            self.packing.rewrite(packed, runs, partial(self._written, write, given))
        return packed

    def _written(self, write: Write, given: Sequence[Tensor] | None, whole: Tensor) -> Tensor:
        return written(self.model, [whole], write, given, self.clean.seeds)[0]

"""A loop over depth: `start` from the tokens, `step` for each recurrence, then `readout`.

A family gives those. Padding, the initial state, the forward pass and generation are the same for all, and are here.
All that passes from one recurrence to the next is a field of a named tuple, so an intervention is `loop._replace(...)`.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from toolz import last
from torch import Tensor, nn
from torch.nn import functional as F

from huginn_eval.depth.architecture import Architecture
from huginn_eval.depth.layers import Cache, Context, Hidden, Tokens, wide_linear
from rlt.engine.looped import Channel, State
from rlt.models.primitives import Rotation

Logits = Float[Tensor, "batch time vocab"]

HIDDEN = "batch positions width"
TRUNCATION = 3.0  # of a random initial state, in sigmas


class Stages(NamedTuple):
    """The blocks in the order in which they run. The core's are named, as one may run twice in a recurrence."""

    prelude: Sequence[nn.Module]
    core: Mapping[str, nn.Module]
    coda: Sequence[nn.Module]


def draw_state(shape: tuple[int, ...], seed: int, sigma: float) -> Float[Tensor, "..."]:
    """A truncated normal initial state. A longer first axis extends a shorter one of the same seed."""
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    mass = math.erf(TRUNCATION / math.sqrt(2))
    return sigma * math.sqrt(2) * torch.erfinv(mass * (2 * uniform - 1))


class DepthModel(nn.Module):
    ARCHITECTURE: ClassVar[type[Architecture]]
    JOINING: ClassVar[str]  # within a block, the projection that joins its heads
    # The released files: what stands before a tensor's name, unless that starts with one of `UNPREFIXED`.
    PREFIX: ClassVar[str]
    UNPREFIXED: ClassVar[tuple[str, ...]] = ("lm_head.",)
    EMBEDDING: ClassVar[str]  # the module's name; it is also the head, in a model that has no `lm_head`
    STACKED: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # the end of a released name, and those of its parts here
    WEIGHT_FILES: ClassVar[tuple[str, ...]] = ("model.safetensors",)  # where no index names shards
    BETRAYED_BY: ClassVar[Mapping[str, str]] = {}  # a part of a tensor's name, and the look-alike that has it
    TOKENIZERS: ClassVar[Mapping[str, str]] = {}  # for a hub id that has no tokenizer, the id that has it

    channels: Mapping[str, Channel]
    prefix_lm = False  # whether it was trained with prompts in which every token sees every other
    exit_threshold = 1.0  # under 1, an exit gate may have a token read before the last recurrence

    def __init__(self, architecture: Any) -> None:
        super().__init__()
        self.architecture = architecture

    def stages(self) -> Stages:
        raise NotImplementedError

    def rotation(self, positions: Int[Tensor, "batch time"]) -> Rotation:
        raise NotImplementedError

    def start(self, input_ids: Tokens, context: Context, state: Hidden | None) -> State:
        """What enters recurrence 0. `state` is None only in a family whose initial state is not random."""
        raise NotImplementedError

    def step(self, loop: State, context: Context) -> State:
        """One recurrence."""
        raise NotImplementedError

    def after_loop(self, loop: State, context: Context, last_only: bool = False) -> Hidden:
        """What `unembed` reads. With `last_only`, a family may leave out the earlier positions."""
        raise NotImplementedError

    @property
    def embedding(self) -> Float[Tensor, "vocab width"]:
        return getattr(self, self.EMBEDDING).weight

    @property
    def head(self) -> Float[Tensor, "vocab width"]:
        return getattr(self, "lm_head" if hasattr(self, "lm_head") else self.EMBEDDING).weight

    def unembed(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        return wide_linear(x, self.head)

    def readout(self, loop: State, context: Context, last_only: bool = False) -> Logits:
        """The logits if the loop stops here."""
        x = self.after_loop(loop, context, last_only)
        return self.unembed(x[:, -1:] if last_only else x)

    def final_loop(self, loops: Iterator[State]) -> State:
        """Of what each recurrence leaves, that which the forward pass reads."""
        return last(loops)

    def context(
        self,
        time: int,
        real: Bool[Tensor, "batch keys"] | None = None,
        prefix: Bool[Tensor, "#batch keys"] | None = None,
        cache: Cache | None = None,
    ) -> Context:
        """That of a text's last `time` tokens. `real` is false for padding; those in `prefix` see each other."""
        is_padded = real is not None and not real.all()  # which waits for a GPU, so a training step gives no `real`
        real = torch.ones(1, time, dtype=torch.bool, device=self.embedding.device) if real is None else real
        keys, mask = real.shape[1], None
        if keys > self.architecture.context:
            raise ValueError(f"{keys} tokens exceed the model's context of {self.architecture.context}")
        if prefix is not None and not self.prefix_lm:
            raise ValueError(f"this {self.architecture.FAMILY} is no prefix LM, so a prompt cannot be bidirectional")
        if time < keys or prefix is not None or is_padded:
            index = torch.arange(keys, device=real.device)
            query = index[-time:, None]
            seen = index <= query
            if prefix is not None:
                seen = seen | (prefix[:, None, -time:, None] & prefix[:, None, None])
            # A padding token attends to itself, since a row with no key at all is undefined.
            mask = (seen & real[:, None, None]) | (index == query)
        positions = (real.cumsum(1) - 1).clamp(min=0)[:, -time:]
        return Context(positions, self.rotation(positions), mask, cache)

    def unroll(
        self, input_ids: Tokens, context: Context, recurrences: int | None, state: Hidden | None = None, seed: int = 0
    ) -> Iterator[State]:
        """What each recurrence leaves."""
        recurrences = self.architecture.recurrences if recurrences is None else recurrences
        shape = (*input_ids.shape, self.architecture.width)
        if recurrences < 1:
            raise ValueError(f"recurrences must be at least 1, not {recurrences}")
        if state is not None and state.shape != shape:
            raise ValueError(f"initial_state has shape {list(state.shape)}, not {list(shape)}")
        if state is None and (sigma := self.architecture.state_sigma):
            drawn = draw_state((int(context.positions.max()) + 1, shape[-1]), seed, sigma)
            state = drawn.to(self.embedding)[context.positions].expand(shape)
        loop = self.start(input_ids, context, None if state is None else state.to(self.embedding))
        for _ in range(recurrences):
            loop = self.step(loop, context)
            yield loop

    def forward(
        self,
        input_ids: Tokens,
        recurrences: int | None = None,
        initial_state: Hidden | None = None,
        attention_mask: Tokens | None = None,
        seed: int = 0,
        last_only: bool = False,
        token_type_ids: Tokens | None = None,
    ) -> Logits:
        """Logits after `recurrences` (default: the checkpoint's own). Padding may be on either side.

        A random initial state depends on `seed` and the token's position alone, so neither batching nor padding nor
        caching changes a result. In a prefix LM, the tokens whose `token_type_ids` are 1 see each other.
        """
        context = self.context(input_ids.shape[1], *marks(input_ids, attention_mask, token_type_ids))
        loops = self.unroll(input_ids, context, recurrences, initial_state, seed)
        return self.readout(self.final_loop(loops), context, last_only)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tokens,
        max_new_tokens: int,
        recurrences: int | None = None,
        attention_mask: Tokens | None = None,
        stop: Collection[int] = (),
        seed: int = 0,
        use_cache: bool = True,
        token_type_ids: Tokens | None = None,
    ) -> list[list[int]]:
        """Each row's greedy continuation, up to and including its first token in `stop`. Pad on the left."""
        real, prefix = marks(input_ids, attention_mask, token_type_ids)
        if not real[:, -1].all():
            raise ValueError("generate needs padding on the left: a row ends in a padding token")
        rows: list[list[int]] = [[] for _ in input_ids]
        cache = None
        for _ in range(max_new_tokens):
            fresh = input_ids if cache is None else input_ids[:, -1:]
            cache = Cache(cache) if use_cache else None
            context = self.context(fresh.shape[1], real, prefix, cache)
            loop = self.final_loop(self.unroll(fresh, context, recurrences, seed=seed))
            tokens = self.readout(loop, context, last_only=True).argmax(-1)
            for row, token in zip(rows, tokens[:, 0].tolist(), strict=True):
                if not row or row[-1] not in stop:
                    row.append(token)
            if all(row[-1] in stop for row in rows):
                break
            input_ids, real = torch.cat([input_ids, tokens], 1), F.pad(real, (0, 1), value=True)
            prefix = None if prefix is None else F.pad(prefix, (0, 1), value=False)
        return rows


def marks(
    input_ids: Tokens, attention_mask: Tokens | None, token_type_ids: Tokens | None = None
) -> tuple[Tensor, Tensor | None]:
    """Which tokens are real and which are in the prefix, as `DepthModel.context` takes them."""
    for name, given in (("attention_mask", attention_mask), ("token_type_ids", token_type_ids)):
        if given is not None and given.shape != input_ids.shape:
            raise ValueError(f"{name} has shape {list(given.shape)}, not {list(input_ids.shape)} as input_ids has")
    real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    return real.bool(), None if token_type_ids is None else token_type_ids == 1

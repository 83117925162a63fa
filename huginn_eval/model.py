"""Huginn: e = Prelude(tokens), then s <- Core(A [s; e]) for each recurrence, then logits = Coda(s).

The state s and the injection e are the loop's only two channels. Both are fields of `Loop`, so an
intervention is `loop._replace(...)` between two calls of `Huginn.step`. Modules carry the released names.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from huginn_eval.architecture import Architecture
from rlt.models.primitives import Rotation, rms_norm, rotate_pairs, rotation, swiglu

Hidden = Float[Tensor, "batch time width"]

STATE_SIGMA = math.sqrt(0.4)  # of an embedding at initialisation, after its scaling by sqrt(width)
TRUNCATION = 3.0  # in sigmas
HEAD_ROWS = 2048  # widened at a time, so that no float32 copy of the head is held


class Loop(NamedTuple):
    """All that enters a recurrence."""

    state: Hidden
    injection: Hidden


class Cache:
    """Keys and values of earlier tokens. Each application of a block has its own, found by call order."""

    def __init__(self, past: "Cache | None" = None) -> None:
        self.past = past.entries if past else []
        self.entries: list[tuple[Tensor, Tensor]] = []

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self.past:
            past_keys, past_values = self.past[len(self.entries)]
            keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
        self.entries.append((keys, values))
        return keys, values


class Context(NamedTuple):
    """Where the tokens stand and what they may attend to: the same in every block and recurrence."""

    rotation: Rotation
    mask: Bool[Tensor, "batch 1 time keys"] | None = None  # None is plain causal attention
    cache: Cache | None = None


def draw_state(shape: tuple[int, ...], seed: int) -> Float[Tensor, "..."]:
    """A truncated normal initial state. A longer first axis extends a shorter one of the same seed."""
    uniform = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    mass = math.erf(TRUNCATION / math.sqrt(2))
    return STATE_SIGMA * math.sqrt(2) * torch.erfinv(mass * (2 * uniform - 1))


def widened(x: Tensor) -> Tensor:
    """Norms, rotations and logits are never held in bfloat16."""
    return x.float() if x.dtype == torch.bfloat16 else x


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A head in float32 at least: bfloat16 has too few digits to tell the best tokens apart."""
    if weight.dtype != torch.bfloat16:
        return F.linear(x, weight, bias)
    logits = torch.cat([F.linear(x.float(), rows.float()) for rows in weight.split(HEAD_ROWS)], -1)
    return logits if bias is None else logits + bias


class Norm(nn.Module):
    """RMSNorm with a plain gain."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(architecture.width))
        self.eps = architecture.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(widened(x), widened(self.weight), self.eps).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.heads = architecture.heads
        self.Wqkv = nn.Linear(architecture.width, 3 * architecture.width, bias=False)
        self.proj = nn.Linear(architecture.width, architecture.width, bias=False)
        self.qk_bias = nn.Parameter(torch.zeros(2, 1, architecture.heads, architecture.head_width))

    def forward(self, x: Hidden, context: Context, last_only: bool) -> Hidden:
        both, values = self.Wqkv(x).unflatten(-1, (3, self.heads, -1)).split([2, 1], dim=2)
        both = rotate_pairs(widened(both + self.qk_bias[:, 0]), context.rotation).to(x.dtype)
        queries, keys = both.permute(2, 0, 3, 1, 4)
        values, mask = values.squeeze(2).transpose(1, 2), context.mask
        if context.cache is not None:
            keys, values = context.cache.extend(keys, values)
        if last_only:
            queries, mask = queries[:, :, -1:], None if mask is None else mask[:, :, -1:]
        causal = mask is None and not last_only
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.fc = nn.Linear(architecture.width, 2 * architecture.mlp_width, bias=False)
        self.proj = nn.Linear(architecture.mlp_width, architecture.width, bias=False)

    def forward(self, x: Hidden) -> Hidden:
        return self.proj(swiglu(self.fc(x)))


class Block(nn.Module):
    """u = N2(x + Attention(N1(x))), y = N4(u + MLP(N3(u))): the sums themselves are normalised."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.attn, self.mlp = Attention(architecture), MLP(architecture)
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = (Norm(architecture) for _ in range(4))

    def forward(self, x: Hidden, context: Context, last_only: bool = False) -> Hidden:
        attended = self.attn(self.norm_1(x), context, last_only)
        x = self.norm_2((x[:, -1:] if last_only else x) + attended)
        return self.norm_4(x + self.mlp(self.norm_3(x)))


class Huginn(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.wte = nn.Embedding(architecture.vocabulary, architecture.width)
        self.prelude = nn.ModuleList(Block(architecture) for _ in range(architecture.prelude))
        self.adapter = nn.Linear(2 * architecture.width, architecture.width, bias=False)
        self.core_block = nn.ModuleList(Block(architecture) for _ in range(architecture.core))
        self.coda = nn.ModuleList(Block(architecture) for _ in range(architecture.coda))
        self.ln_f = Norm(architecture)

    def context(self, time: int) -> Context:
        """The context of a batch of `time` tokens without padding."""
        return Context(self._rotation(torch.arange(time, device=self.wte.weight.device)))

    def embed(self, input_ids: Int[Tensor, "batch time"]) -> Hidden:
        return self.wte(input_ids) * math.sqrt(self.architecture.width)

    def inject(self, input_ids: Int[Tensor, "batch time"], context: Context) -> Hidden:
        """The injection: computed once, and read by every recurrence."""
        x = self.embed(input_ids)
        for block in self.prelude:
            x = block(x, context)
        return x

    def merge(self, loop: Loop) -> Hidden:
        return self.adapter(torch.cat([loop.state, loop.injection], -1))

    def step(self, loop: Loop, context: Context) -> Loop:
        """One recurrence."""
        x = self.merge(loop)
        for block in self.core_block:
            x = block(x, context)
        return loop._replace(state=x)

    def unembed(self, x: Float[Tensor, "... width"]) -> Float[Tensor, "... vocab"]:
        return wide_linear(self.ln_f(x), self.wte.weight)

    def after_loop(self, state: Hidden, context: Context, last_only: bool = False) -> Hidden:
        """The coda's output; with `last_only`, that of the last position alone."""
        x = self.ln_f(state)
        for index, block in enumerate(self.coda, 1):
            x = block(x, context, last_only and index == len(self.coda))
        return x

    def readout(self, state: Hidden, context: Context, last_only: bool = False) -> Float[Tensor, "batch time vocab"]:
        """The logits if the loop stops at `state`."""
        return self.unembed(self.after_loop(state, context, last_only))

    def forward(
        self,
        input_ids: Int[Tensor, "batch time"],
        recurrences: int | None = None,
        initial_state: Hidden | None = None,
        attention_mask: Int[Tensor, "batch time"] | None = None,
        seed: int = 0,
        last_only: bool = False,
    ) -> Float[Tensor, "batch time vocab"]:
        """Logits after `recurrences` (default: the checkpoint's own). Padding may be on either side.

        Without `initial_state`, a token's initial state depends on `seed` and its position alone, so
        neither batching nor padding nor caching changes a result.
        """
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        return self._run(input_ids, real.bool(), recurrences, initial_state, seed, last_only=last_only)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Int[Tensor, "batch time"],
        max_new_tokens: int,
        recurrences: int | None = None,
        attention_mask: Int[Tensor, "batch time"] | None = None,
        stop: Collection[int] = (),
        seed: int = 0,
        use_cache: bool = True,
    ) -> list[list[int]]:
        """Each row's greedy continuation, up to and including its first token in `stop`. Pad on the left."""
        real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool()
        if not real[:, -1].all():
            raise ValueError("generate needs padding on the left: a row ends in a padding token")
        rows: list[list[int]] = [[] for _ in input_ids]
        cache = None
        for _ in range(max_new_tokens):
            fresh = input_ids if cache is None else input_ids[:, -1:]
            cache = Cache(cache) if use_cache else None
            tokens = self._run(fresh, real, recurrences, None, seed, cache, last_only=True).argmax(-1)
            for row, token in zip(rows, tokens[:, 0].tolist(), strict=True):
                if not row or row[-1] not in stop:
                    row.append(token)
            if all(row[-1] in stop for row in rows):
                break
            input_ids, real = torch.cat([input_ids, tokens], 1), F.pad(real, (0, 1), value=True)
        return rows

    def _rotation(self, positions: Int[Tensor, "... time"]) -> Rotation:
        """The two added axes are those of query-or-key and of the heads."""
        return rotation(positions[..., None, None], self.architecture.head_width, self.architecture.rope_base)

    def _run(
        self,
        fresh: Int[Tensor, "batch time"],
        real: Bool[Tensor, "batch keys"],
        recurrences: int | None,
        state: Hidden | None,
        seed: int,
        cache: Cache | None = None,
        last_only: bool = False,
    ) -> Float[Tensor, "batch time vocab"]:
        """Logits of `fresh`, the last tokens of a text whose earlier ones are in `cache`."""
        recurrences = self.architecture.recurrences if recurrences is None else recurrences
        time, keys = fresh.shape[1], real.shape[1]
        if recurrences < 1:
            raise ValueError(f"recurrences must be at least 1, not {recurrences}")
        if keys > self.architecture.context:
            raise ValueError(f"{keys} tokens exceed the model's context of {self.architecture.context}")
        positions = (real.cumsum(1) - 1).clamp(min=0)[:, -time:]
        mask = None
        if time < keys or not real.all():
            index = torch.arange(keys, device=real.device)
            query = index[-time:, None]
            # A padding token attends to itself, since a row with no key at all is undefined.
            mask = ((index <= query) & real[:, None, None]) | (index == query)
        context = Context(self._rotation(positions), mask, cache)
        injection = self.inject(fresh, context)
        if state is None:
            state = draw_state((keys, self.architecture.width), seed).to(injection)[positions]
        if state.shape != injection.shape:
            raise ValueError(f"initial_state has shape {list(state.shape)}, not {list(injection.shape)}")
        loop = Loop(state.to(injection), injection)
        for _ in range(recurrences):
            loop = self.step(loop, context)
        return self.readout(loop.state, context, last_only)

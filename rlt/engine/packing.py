"""The last tokens of many runs in one batch, each token as a row of its own.

Every layer of a transformer treats each token alone, except attention. `PackedAttention` puts the tokens back in their
runs for that, behind the keys and values that the clean run had for the earlier positions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlt.backend import Unsure
from rlt.engine.hooks import AttentionCall


class Memory(NamedTuple):
    """What one attention of a run attended to."""

    keys: Float[Tensor, "rows positions heads width"]
    values: Float[Tensor, "rows positions heads width"]
    mask: Tensor | None  # [rows or 1, heads or 1, positions, positions]; None is plain causal attention

    @staticmethod
    def of(call: AttentionCall, batch: int, length: int) -> "Memory":
        if any(one.ndim != 4 or (len(one), one.shape[2]) != (batch, length) for one in (call.query, call.key)):
            raise Unsure("an attention is not that of the prompt's tokens to each other")
        if call.is_causal == (call.attn_mask is not None) or call.dropout_p:
            raise Unsure("an attention is not plainly causal")
        mask = call.attn_mask
        if mask is not None:
            mask = mask.expand(torch.broadcast_shapes(mask.shape, (1, 1, length, length)))
        return Memory(call.key.transpose(1, 2).contiguous(), call.value.transpose(1, 2).contiguous(), mask)

    def sees_ahead(self) -> Tensor:
        """Whether the mask lets any token attend to a later one."""
        assert self.mask is not None
        allowed = self.mask if self.mask.dtype == torch.bool else self.mask > torch.finfo(self.mask.dtype).min / 2
        return allowed.triu(1).any()


class Packing:
    """Run n is a copy of the clean run's row `rows[n]`, and holds its tokens from position `firsts[n]` on."""

    def __init__(self, rows: Sequence[int], firsts: Sequence[int], length: int, device: torch.device) -> None:
        self.length, self.earliest = length, min(firsts)
        run_rows, run_firsts = torch.tensor(rows, device="cpu"), torch.tensor(firsts, device="cpu")
        held = torch.arange(length, device="cpu") >= run_firsts[:, None]
        runs, positions = held.nonzero(as_tuple=True)
        self._starts: list[int] = [0, *(length - run_firsts).cumsum(0).tolist()]

        def sent(indices: Tensor) -> Int[Tensor, "..."]:
            return indices.to(device, non_blocking=True)

        self.run_rows = sent(run_rows)
        self.runs, self.positions = sent(runs), sent(positions)  # of each token
        self.rows = self.run_rows[self.runs]
        # The token at each position of each run. Before a run's first, another token fills the place.
        self.grid = sent((held.flatten().cumsum(0) - 1).clamp(min=0).view_as(held))

    def pack(self, clean: Tensor, runs: slice = slice(None)) -> Tensor:
        """These runs' tokens, from a tensor of the clean run."""
        tokens = self._tokens(runs)
        return clean[self.rows[tokens], self.positions[tokens]][:, None]

    def last_tokens(self, packed: Tensor) -> Tensor:
        return packed[self.grid[:, -1]]

    def rewrite(self, packed: Tensor, runs: slice, change: Callable[[Tensor], Tensor]) -> None:
        """In place: `change` sees one arm's runs with all their positions, and what it does to earlier ones is lost."""
        packed[self._tokens(runs)] = self.pack(change(packed[:, 0][self.grid[runs]]), runs)

    def remember(self, clean: Memory, call: AttentionCall) -> Memory:
        """Each run's keys and values: its own tokens', and before them the clean run's."""

        def joined(earlier: Tensor, own: Tensor) -> Tensor:
            own = own[:, :, 0]
            if own.shape[1] != earlier.shape[2]:  # under a mask, transformers repeats the heads that are shared
                own = own.repeat_interleave(earlier.shape[2] // own.shape[1], 1)
            whole = earlier.index_select(0, self.run_rows)
            whole.flatten(0, 1).index_copy_(0, self.runs * self.length + self.positions, own)
            return whole

        mask = clean.mask if clean.mask is None or len(clean.mask) == 1 else clean.mask[self.run_rows]
        return Memory(joined(clean.keys, call.key), joined(clean.values, call.value), mask)

    def attend(self, call: AttentionCall, memory: Memory) -> Float[Tensor, "tokens heads 1 width"]:
        """`memory` has a row for each run."""
        grid, mask = self.grid[:, self.earliest :], memory.mask
        queries = call.query[:, :, 0].index_select(0, grid.flatten()).unflatten(0, grid.shape)
        if mask is None and self.earliest:
            mask = torch.ones(self.length, self.length, dtype=torch.bool, device=grid.device).tril()
        mixed = F.scaled_dot_product_attention(
            queries.transpose(1, 2),
            memory.keys.transpose(1, 2),
            memory.values.transpose(1, 2),
            None if mask is None else mask[..., self.earliest :, :],
            is_causal=mask is None,
            scale=call.scale,
            enable_gqa=queries.shape[2] != memory.keys.shape[2],
        )
        places = self.runs * grid.shape[1] + self.positions - self.earliest
        return mixed.transpose(1, 2).flatten(0, 1).index_select(0, places)[:, :, None]

    def _tokens(self, runs: slice) -> slice:
        first, stop, _ = runs.indices(len(self.run_rows))
        return slice(self._starts[first], self._starts[stop])


class PackedAttention(TorchFunctionMode):
    """Hands each call of `scaled_dot_product_attention` to `attend`, with its number among a step's `calls`."""

    def __init__(self, calls: int, attend: Callable[[int, AttentionCall], Tensor]) -> None:
        super().__init__()
        self.numbers, self.attend = iter(range(calls)), attend

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function is not F.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        call, number = AttentionCall(*args, **(kwargs or {})), next(self.numbers, None)
        if number is None or call.query.shape[2] != 1 or call.key.shape[2] != 1:
            raise Unsure("the model attends in another way when it is given single tokens")
        if call.attn_mask is not None:  # the clean run's mask would stand in for it, whatever an arm has changed
            raise Unsure("the model makes an attention's mask from its own state")
        return self.attend(number, call)

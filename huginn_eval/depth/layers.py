"""What every block is given beside its input, and the operations that must not run in bfloat16."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from rlt.models.primitives import Rotation, rms_norm

Hidden = Float[Tensor, "batch time width"]
Tokens = Int[Tensor, "batch time"]

HEAD_ROWS = 2048  # widened at a time, so that no float32 copy of the head is held


class Cache:
    """Keys and values of earlier tokens. Each application of a block has its own, found by call order."""

    def __init__(self, past: "Cache | None" = None) -> None:
        self.past = past.entries if past else []
        self.entries: list[tuple[Tensor, Tensor]] = []

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """As transformers' attention calls it. The layer that it names cannot tell one recurrence from another."""
        if self.past:
            past_keys, past_values = self.past[len(self.entries)]
            keys, values = torch.cat([past_keys, keys], 2), torch.cat([past_values, values], 2)
        self.entries.append((keys, values))
        return keys, values


class Context(NamedTuple):
    """Where the tokens stand and what they may attend to: the same in every block and recurrence."""

    positions: Int[Tensor, "#batch time"]
    rotation: Rotation
    mask: Bool[Tensor, "#batch 1 time keys"] | None = None  # None is plain causal attention
    cache: Cache | None = None


def through(blocks: nn.ModuleList, x: Hidden, *given: Any) -> Hidden:
    """Each block is also given the same other arguments."""
    for block in blocks:
        x = block(x, *given)
    return x


def attend(
    queries: Tensor, keys: Tensor, values: Float[Tensor, "batch time heads head_width"], context: Context
) -> Hidden:
    """The heads' outputs, side by side. There may be one query only, which is then the last token's."""
    queries, keys, values = (one.transpose(1, 2) for one in (queries, keys, values))
    if context.cache is not None:
        keys, values = context.cache.update(keys, values)
    count = queries.shape[2]
    mask = None if context.mask is None else context.mask[:, :, -count:]
    mixed = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None and count > 1)
    return mixed.transpose(1, 2).flatten(2)


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A head in float32 at least: bfloat16 has too few digits to tell the best tokens apart."""
    if weight.dtype != torch.bfloat16:
        return F.linear(x, weight, bias)
    # Filled in place: parts that waited to be joined would keep the allocator from reusing the widened rows' memory.
    x, logits = x.float(), x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32)
    for first in range(0, len(weight), HEAD_ROWS):
        logits[..., first : first + HEAD_ROWS] = F.linear(x, weight[first : first + HEAD_ROWS].float())
    return logits if bias is None else logits + bias


class Norm(nn.Module):
    """RMSNorm with a plain gain."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(widened(x), widened(self.weight), self.eps).to(x.dtype)

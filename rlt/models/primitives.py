"""The few operations that the networks are made of, in plain torch.

These definitions are the reference. Inside a fused `scan`, a primitive is recorded instead of being run,
and a kernel of the same name stands behind it. The kernels match this file as it is shipped, so once its
code is edited, everything runs in plain torch.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import wraps
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlt.backend import in_forward_mode
from rlt.models.tables import keeping, once

Sequences = Float[Tensor, "batch time width"]
History = Float[Tensor, "batch past width"]  # what a layer keeps of earlier positions, oldest first
Rotation = tuple[Tensor, Tensor]
# (inputs, histories, the position of the first input) -> (outputs, each history extended by these inputs)
Cell = Callable[[Sequences, Sequence[History], int], tuple[Sequences, list[History]]]

EPSILON = 1e-6
ROPE_BASE = 10_000.0
ROPE_BLOCK = 64  # positions whose angles are computed together

_F = TypeVar("_F", bound=Callable)


def primitive(plain: _F) -> _F:
    @wraps(plain)
    def call(first: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(first, Tensor):
            return plain(first, *args, **kwargs)
        return first.tape.record(plain, (first, *args), kwargs)

    return cast(_F, call)


@primitive
def rms_norm(x: Tensor, gain: Tensor, eps: float = EPSILON) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


@primitive
def linear(x: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """`x @ weight.T`, added onto a residual if there is one."""
    return F.linear(x, weight) if onto is None else onto + F.linear(x, weight)


@primitive
def swiglu(x: Tensor) -> Tensor:
    """SiLU of the first half, times the second half."""
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


@primitive
def gated_add(x: Tensor, value: Tensor, gate: Tensor, bias: Tensor, scale: float) -> Tensor:
    return x + scale * torch.sigmoid(gate + bias) * value


def rotation(positions: Int[Tensor, "*time"], head_width: int, base: float = ROPE_BASE) -> Rotation:
    """RoPE's cosines and signed sines, [*time, head_width] in float64, for adjacent pairs of features."""
    exponents = torch.arange(0, head_width, 2, dtype=torch.float64, device=positions.device) / head_width
    angles = positions[..., None] * base**-exponents
    sines = angles.sin()
    return angles.cos().repeat_interleave(2, dim=-1), torch.stack((-sines, sines), dim=-1).flatten(-2)


def rotate_pairs(x: Float[Tensor, "*time head_width"], rotation: Rotation) -> Tensor:
    """Turn each adjacent pair of features. The tables broadcast against `x`."""
    cosines, sines = rotation
    return x * cosines.to(x.dtype) + x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * sines.to(x.dtype)


def rope_table(
    start: int, end: int, width: int, heads: int, whole: int, dtype: torch.dtype, device: torch.device
) -> Float[Tensor, "2 time whole"]:
    """The rotation of every head at these positions. It leaves the features past `width` alone."""
    cosines, sines = rotation(torch.arange(start, end, device=device), width // heads)
    rest = (0, whole - width)
    return torch.stack((F.pad(cosines.repeat(1, heads), rest, value=1), F.pad(sines.repeat(1, heads), rest))).to(dtype)


@primitive
def rope(x: Sequences, position: int, width: int, heads: int) -> Sequences:
    """RoPE on the first `width` features, for tokens from `position` on. The rest pass unchanged."""
    _, count, whole = x.shape
    start, end = position - position % ROPE_BLOCK, math.ceil((position + count) / ROPE_BLOCK) * ROPE_BLOCK
    table = once(rope_table, start, end, width, heads, whole, x.dtype, x.device)
    cosines, sines = table.narrow(1, position - start, count)
    return rotate_pairs(x, (cosines, sines))


@primitive
def extend(history: History, new: Sequences) -> History:
    return torch.cat((history, new), dim=1)


def causal_mask(count: int, total: int, window: int | None, device: torch.device) -> Bool[Tensor, "count total"]:
    """What each of the last `count` positions may see."""
    mask = torch.ones(count, total, dtype=torch.bool, device=device).tril(total - count)
    return mask if window is None else mask.triu(total - count - window + 1)


def attend_one(query: Float[Tensor, "batch 1 width"], history: History, heads: int) -> Float[Tensor, "batch 1 width"]:
    """Attention by products and sums. A GPU's time goes by the number of kernels here, and this launches fewest."""
    keys, values = history.unflatten(-1, (2, heads, -1)).unbind(2)
    scores = (query.unflatten(-1, (heads, -1)) * keys).sum(-1, keepdim=True) / math.sqrt(keys.shape[-1])
    return (scores.softmax(1) * values).sum(1, keepdim=True).flatten(2)


@primitive
def attend(queries: Sequences, history: History, heads: int, window: int | None) -> Sequences:
    """Causal attention over keys and values, side by side in a history that ends at the last query."""
    count = queries.shape[1]
    if window is not None:
        history = keep(history, window + count - 1)
    if count == 1 and queries.is_cuda and torch.is_grad_enabled():
        return attend_one(queries, history, heads)
    keys, values = history.unflatten(-1, (2, heads, -1)).permute(2, 0, 3, 1, 4)
    total = history.shape[1]
    square = total == count and (window is None or window >= count)
    mask = once(causal_mask, count, total, window, queries.device) if count > 1 and not square else None
    split = queries.unflatten(-1, (heads, -1)).transpose(1, 2)
    # Torch's quicker ways to attend have neither a second nor a forward-mode derivative. On a GPU, their gradients
    # can also differ from run to run.
    differentiable = in_forward_mode() or torch.is_grad_enabled()
    with sdpa_kernel(SDPBackend.MATH) if differentiable else nullcontext():
        mixed = F.scaled_dot_product_attention(split, keys, values, mask, is_causal=square)
    return mixed.transpose(1, 2).flatten(2)


@primitive
def attend_latest(queries: Sequences, history: History, heads: int, window: int | None) -> Sequences:
    """Stick-breaking attention. From the newest entry back, each takes the sigmoid of its score of what is left."""
    count = queries.shape[1]
    if window is not None:
        history = keep(history, window + count - 1)
    keys, values = history.unflatten(-1, (2, heads, -1)).permute(2, 0, 3, 1, 4)
    scores = queries.unflatten(-1, (heads, -1)).transpose(1, 2) @ keys.mT / math.sqrt(keys.shape[-1])
    seen = once(causal_mask, count, history.shape[1], window, queries.device)
    passed_on = -F.softplus(scores) * seen  # log(1 - sigmoid)
    left = F.pad(passed_on[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1)  # as a logarithm, after all newer entries
    weights = scores.sigmoid() * left.exp() * seen
    return (weights @ values).transpose(1, 2).flatten(2)


@primitive
def keep(history: History, count: int | None) -> History:
    """The last `count` entries, or all of them."""
    return history if count is None else history[:, max(0, history.shape[1] - count) :]


@primitive
def newest(history: History) -> Float[Tensor, "batch 1 width"]:
    """The last entry from before this chunk of tokens."""
    return keep(history, 1)


def unroll(
    cell: Cell, inputs: Sequences, histories: Sequence[History], position: int, chunk: int
) -> tuple[Sequences, list[History]]:
    """Apply `cell` to each chunk of the inputs in turn. Chunks end at multiples of `chunk`, from position 0."""
    length, outputs = inputs.shape[1], []
    bounds = [0, *range(chunk - position % chunk, length, chunk), length]
    pieces = inputs.split([end - start for start, end in pairwise(bounds)], dim=1)
    with keeping({}):
        for start, piece in zip(bounds, pieces, strict=False):
            output, histories = cell(piece, histories, position + start)
            outputs.append(output)
    return torch.cat(outputs, dim=1), list(histories)

"""The Coconut loop: pure steps over one of transformers' language models, with the caches as explicit state.

`read` takes a question up to `<|start-latent|>`, and its output makes slot 1. `think` feeds each slot back as
the next position's input. `advance` appends any inputs, and so also writes the answer. Training and solving
run these three, and so does the engine, through `looped`.

They do GPT-2's arithmetic themselves, which spares them padding and copies of the question's cache. Any other base,
and a GPT-2 with a hook or a changed module, is run through its own modules instead.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from coconut_eval.families import base_of
from coconut_eval.families.base import Network
from coconut_eval.families.codi import projector_of
from coconut_eval.latent.stock import is_stock
from rlt.matmul import multiply

Slots = Float[Tensor, "batch latents width"]


class KeyValues(NamedTuple):
    """One layer's cache."""

    keys: Float[Tensor, "batch heads time head"]
    values: Float[Tensor, "batch heads time head"]


class Question(NamedTuple):
    """The cache of a batch of questions, `<|start-latent|>` included. Later steps share it uncopied."""

    layers: tuple[KeyValues, ...]
    padding: Float[Tensor, "batch 1 1 time"]  # added to attention scores: 0, or -inf past a question's end


class State(NamedTuple):
    """All that the model carries from one position to the next."""

    output: Float[Tensor, "batch width"]  # after the final norm: what makes the next slot, or is unembedded
    question: Question
    later: tuple[KeyValues, ...]  # for each layer, the positions after the question
    position: Int[Tensor, " batch"]  # of the next input


def read(network: Network, prompts: Sequence[Sequence[int]]) -> State:
    """Run prompts of any lengths. Only attention sees padding: the matrix products get real tokens alone."""
    device = network.device
    lengths = torch.tensor([len(prompt) for prompt in prompts], device="cpu")  # where `nonzero` waits for no GPU
    real = torch.arange(max(map(len, prompts)), device="cpu") < lengths[:, None]
    row, position = real.nonzero().to(device).unbind(1)
    lengths, real = lengths.to(device), real.to(device)
    last = lengths.cumsum(0) - 1
    # Padding repeats a question's last token, so that one gather lays the tokens out in rows.
    padded = real.flatten().cumsum(0) - 1
    packed = row * real.shape[1] + position
    padding = padding_after(lengths, real.shape[1], network.dtype)

    tokens = torch.tensor(list(chain.from_iterable(prompts)), device=device)
    if not is_stock(network, "transformer"):
        outputs, caches = _call_modules(network, inputs_of(network, tokens[padded].view(real.shape)))
        return _after_question(outputs.flatten(0, 1)[packed[last]], caches, padding, lengths)
    gpt = network.transformer
    hidden = gpt.wte(tokens) + gpt.wpe(position)
    layers = []
    for block in _blocks(network):
        queries, keys, values = _project(block, hidden)
        cache = KeyValues(
            *(_heads(block, part.index_select(0, padded), len(prompts)).contiguous() for part in (keys, values))
        )
        layers.append(cache)
        if block is gpt.h[-1]:  # nothing reads the last layer's output, except at the last position
            hidden = hidden[last]
            mixed = _attend_question(block, _heads(block, queries[last], len(prompts)), cache, padding)
        else:
            queries = _heads(block, queries.index_select(0, padded), len(prompts))
            mixed = _attend_question(block, queries, cache, None).index_select(0, packed)
        hidden = _finish(block, hidden, mixed)
    return _after_question(gpt.ln_f(hidden), layers, padding, lengths)


def advance(
    network: Network, state: State, inputs: Float[Tensor, "batch time width"]
) -> tuple[State, Float[Tensor, "batch time width"]]:
    """Append input vectors; gives the new state and the output at each of them."""
    batch, time, _ = inputs.shape
    positions = state.position[:, None] + torch.arange(time, device=inputs.device)
    seen = state.later[0].keys.shape[2]
    future = inputs.new_full((time, seen + time), -torch.inf).triu(seen + 1)
    if not is_stock(network, "transformer"):
        return _advance_by_modules(network, state, inputs, positions, future)
    gpt = network.transformer
    hidden = (inputs + gpt.wpe(positions)).flatten(0, 1)
    later = []
    for block, question, past in zip(_blocks(network), state.question.layers, state.later, strict=True):
        queries, keys, values = (_heads(block, part, batch) for part in _project(block, hidden))
        cache = KeyValues(torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2))
        later.append(cache)
        queries = queries * block.attn.scaling
        scores = [
            multiply(queries, question.keys.mT) + state.question.padding,
            queries @ cache.keys.mT + future,
        ]
        weights = torch.cat(scores, -1).softmax(-1)
        on_question, on_later = weights.split([part.shape[-1] for part in scores], -1)
        mixed = multiply(on_question, question.values) + on_later @ cache.values
        hidden = _finish(block, hidden, mixed.transpose(1, 2).reshape(batch * time, -1))
    outputs = gpt.ln_f(hidden).unflatten(0, (batch, time))
    return State(outputs[:, -1], state.question, tuple(later), state.position + time), outputs


def think(network: Network, state: State, latents: int) -> tuple[State, Slots]:
    """Feed back so many slots; gives the state after them and the vectors that were fed back."""
    slots = [state.output[:, None][:, :0]]
    for _ in range(latents):
        slots.append(slot_from(network, state.output)[:, None])
        state, _ = advance(network, state, slots[-1])
    return state, torch.cat(slots, 1)


def slot_from(network: Network, output: Float[Tensor, "batch width"]) -> Float[Tensor, "batch width"]:
    """The vector that is fed back: the output itself, or what CODI's projector makes of it."""
    projector = projector_of(network)
    return output if projector is None else projector(output)


def inputs_of(network: Network, tokens: Int[Tensor, "batch time"]) -> Float[Tensor, "batch time width"]:
    return network.get_input_embeddings()(tokens)


def embed(network: Network, tokens: Sequence[int], batch: int) -> Float[Tensor, "batch time width"]:
    """The same tokens as inputs for each row of a batch."""
    return inputs_of(network, torch.tensor(tokens, dtype=torch.long, device=network.device).expand(batch, -1))


def unembed(network: Network, outputs: Float[Tensor, "*rows width"]) -> Float[Tensor, "*rows vocab"]:
    """Logits. Outputs are already normalised, so there is no second norm."""
    head = network.lm_head
    return multiply(outputs, head.weight.T, head.bias) if is_stock(network, "lm_head") else head(outputs)


def padding_after(lengths: Int[Tensor, " batch"], time: int, dtype: torch.dtype) -> Float[Tensor, "batch 1 1 time"]:
    beyond = torch.arange(time, device=lengths.device) >= lengths[:, None]
    return torch.zeros_like(beyond, dtype=dtype).masked_fill(beyond, -torch.inf)[:, None, None]


def _after_question(output: Tensor, layers: Sequence[KeyValues], padding: Tensor, lengths: Tensor) -> State:
    empty = tuple(KeyValues(keys[:, :, :0], values[:, :, :0]) for keys, values in layers)
    return State(output, Question(tuple(layers), padding), empty, lengths)


def _advance_by_modules(
    network: Network, state: State, inputs: Tensor, positions: Tensor, future: Tensor
) -> tuple[State, Tensor]:
    batch, time, _ = inputs.shape
    padding = state.question.padding
    mask = torch.cat([padding.expand(-1, -1, time, -1), future.expand(batch, 1, -1, -1)], -1)
    past = [
        KeyValues(torch.cat([question.keys, later.keys], 2), torch.cat([question.values, later.values], 2))
        for question, later in zip(state.question.layers, state.later, strict=True)
    ]
    # Torch cannot batch the backward pass of its fused attention, as the rows of a Jacobian need.
    with sdpa_kernel(SDPBackend.MATH) if torch.is_grad_enabled() else nullcontext():
        outputs, caches = _call_modules(network, inputs, past, mask, positions)
    asked = padding.shape[-1]
    # Views would keep a copy of the question's cache alive in every state.
    later = tuple(KeyValues(keys[:, :, asked:].clone(), values[:, :, asked:].clone()) for keys, values in caches)
    return State(outputs[:, -1], state.question, later, state.position + time), outputs


def _call_modules(
    network: Network,
    inputs: Tensor,
    past: Sequence[KeyValues] = (),
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, list[KeyValues]]:
    """Transformers' own forward pass: the outputs, and each layer's cache with these inputs in it."""
    cache: Any = DynamicCache()
    for layer, (keys, values) in enumerate(past):
        cache.update(keys, values, layer)
    outputs = base_of(network).forward(network, inputs, cache, mask, positions)
    return outputs, [KeyValues(layer.keys, layer.values) for layer in cache.layers]


def _blocks(network: Network) -> Sequence[GPT2Block]:
    return cast(Sequence[GPT2Block], network.transformer.h)


def _project(block: GPT2Block, hidden: Float[Tensor, "tokens width"]) -> tuple[Tensor, ...]:
    return multiply(block.ln_1(hidden), block.attn.c_attn.weight, block.attn.c_attn.bias).chunk(3, -1)


def _heads(
    block: GPT2Block, vectors: Float[Tensor, "tokens width"], batch: int
) -> Float[Tensor, "batch heads time head"]:
    return vectors.view(batch, -1, block.attn.num_heads, block.attn.head_dim).transpose(1, 2)


def _attend_question(
    block: GPT2Block, queries: Tensor, cache: KeyValues, padding: Tensor | None
) -> Float[Tensor, "tokens width"]:
    """Causal attention for every position, or with `padding` for the last one alone."""
    mixed = F.scaled_dot_product_attention(
        queries, *cache, attn_mask=padding, is_causal=padding is None, scale=block.attn.scaling
    )
    return mixed.transpose(1, 2).reshape(-1, block.attn.embed_dim)


def _finish(block: GPT2Block, hidden: Tensor, mixed: Tensor) -> Float[Tensor, "tokens width"]:
    """The rest of a block, given what attention gathered."""
    attention, mlp = block.attn, block.mlp
    hidden = hidden + multiply(mixed, attention.c_proj.weight, attention.c_proj.bias)
    inner = F.gelu(multiply(block.ln_2(hidden), mlp.c_fc.weight, mlp.c_fc.bias), approximate="tanh")
    return hidden + multiply(inner, mlp.c_proj.weight, mlp.c_proj.bias)

"""Small models whose mechanisms are known, since they are written by hand."""

import csv
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import rlt

VALUES = ["a", "b", "c", "d"]
WORDS = [*VALUES, "x", "y", "z", "?", "<s>"]
SIZE, HEADS, LAYERS = len(WORDS), 4, 3
HIDDEN = "batch positions width"


class Stream(NamedTuple):
    hidden: torch.Tensor
    tokens: torch.Tensor


class Copier(rlt.Looped):
    """`b x y ?` gives b. Heads 1 and 2 of every layer look at the value, and only those in `planted` pass it on."""

    prompter = rlt.Words(WORDS, start="<s>")
    step_name = "layer"

    def __init__(self, planted=((1, 2),)):
        self.channels = {"hidden": rlt.Channel("carried", axes=HIDDEN), "tokens": rlt.Channel("reread", axes=HIDDEN)}
        self.joins = nn.ModuleList(nn.Linear(HEADS * SIZE, SIZE, bias=False) for _ in range(LAYERS))
        for layer, join in enumerate(self.joins.requires_grad_(False)):
            used = torch.tensor([float((layer, head) in planted or head == 0) for head in range(HEADS)])
            join.weight.copy_(torch.kron(used[None], torch.diag((torch.arange(SIZE) < len(VALUES)).float())))
        by_head = {"axes": "batch positions (heads width)", "heads": HEADS}
        self.activations = {"attention": rlt.Activation(self.joins, "input", **by_head)}

    def start(self, inputs, seeds):
        tokens = F.one_hot(inputs, SIZE).float()
        return Stream(torch.zeros_like(tokens), tokens)

    def steps(self, inputs):
        return LAYERS

    def step(self, state, inputs, k):
        values = state.tokens[:, None].expand(-1, HEADS, -1, -1)
        positions = torch.arange(inputs.shape[1])
        looked_at = torch.stack([positions.clamp(max=int(head in (1, 2))) for head in range(HEADS)])
        mixed = F.scaled_dot_product_attention(values, values, values, attn_mask=looked_at[..., None] == positions)
        return state._replace(hidden=state.hidden + self.joins[k](mixed.transpose(1, 2).flatten(2)))

    def readout(self, state, inputs):
        return self.unembed(state.hidden[:, -1])

    def unembed(self, vectors):
        return 5 * vectors


class Digits(NamedTuple):
    number: torch.Tensor


class Reader(rlt.Looped):
    """A loop over tokens that keeps the last value and filler in 4 + 3 dimensions: `b y ?` gives `b y`."""

    prompter = rlt.Words(WORDS, start="<s>")
    over, step_name = "tokens", "token"

    def __init__(self):
        self.channels = {"number": rlt.Channel("carried", axes="batch width")}

    def start(self, inputs, seeds):
        return Digits(torch.zeros(len(inputs), SIZE))

    def steps(self, inputs):
        return inputs.shape[1]

    def step(self, state, inputs, k):
        token, (value, filler, asked) = F.one_hot(inputs[:, k], SIZE).float(), state.number.split([4, 3, 2], 1)
        value = torch.where(inputs[:, [k]] < 4, token[:, :4], value)
        filler = torch.where(token[:, 4:7].any(1, keepdim=True), token[:, 4:7], filler)
        return Digits(torch.cat([value, filler, token[:, 7:] + 0 * asked], 1))

    def readout(self, state, inputs):
        value, filler, asked = state.number.split([4, 3, 2], 1)
        return 5 * torch.cat([value * asked[:, :1], filler * (1 - asked[:, :1]), 0 * asked], 1)


class Board(NamedTuple):
    answer: torch.Tensor
    scratch: torch.Tensor
    puzzle: torch.Tensor


class Mirror(rlt.Looped):
    """Two states, no causality, and a whole grid as its answer: `a x b` gives `b x a`."""

    prompter = rlt.Words(WORDS)
    causal, grid = False, True

    def __init__(self):
        roles = {"answer": "carried", "scratch": "carried", "puzzle": "reread"}
        self.channels = {name: rlt.Channel(role, axes=HIDDEN) for name, role in roles.items()}

    def start(self, inputs, seeds):
        puzzle = F.one_hot(inputs, SIZE).float()
        return Board(0 * puzzle, 0 * puzzle, puzzle)

    def steps(self, inputs):
        return 4

    def step(self, state, inputs, k):
        return state._replace(answer=state.scratch, scratch=state.puzzle.flip(1))

    def readout(self, state, inputs):
        return self.unembed(state.answer)

    def unembed(self, vectors):
        return 5 * vectors


def write_pairs(path, rows, columns="recipient recipient_answer donor donor_answer"):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns.split(), *rows])
    return str(path)


def copying_pairs():
    """54 pairs that share no prompt, and differ in their value alone."""
    fillers = [" ".join(three) for three in product("xyz", repeat=3)]
    return [(f"{a} {filler} ?", a, f"{b} {filler} ?", b) for filler in fillers for a, b in ("ab", "cd")]

"""A user's own model: a transformer that runs one block four times, and the adapter that gives it every experiment.

    python examples/looped_transformer.py      # trains it, and writes looped.safetensors and pairs.csv
    python -m rlt plugin=examples/looped_transformer.py model=looped prompts=pairs.csv experiment=patch

The model reads five moves of a ball among three cups. The ball starts in cup a, and `ab` exchanges cups a and b.
So `ab bc ac ab bc` leaves it in cup c.
"""

import csv
import itertools
import random
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import rlt

CUPS, MOVES, LENGTH = ["a", "b", "c"], ["ab", "bc", "ac", "stay"], 5
WORDS = [*CUPS, *MOVES, "<start>"]
WIDTH, HEADS, RECURRENCES = 32, 4, 4


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), WIDTH)
        self.positions = nn.Embedding(LENGTH + 2, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.join = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, len(WORDS))

    def embed(self, tokens):
        return self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]

    def block(self, hidden, embedded):
        x = hidden + embedded
        queries, keys, values = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = self.first_norm(x + self.join(mixed.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.mlp(x))

    def forward(self, tokens):
        embedded = self.embed(tokens)
        hidden = torch.zeros_like(embedded)
        for _ in range(RECURRENCES):
            hidden = self.block(hidden, embedded)
        return self.head(hidden)


# The adapter begins.
class State(NamedTuple):
    hidden: torch.Tensor
    embedded: torch.Tensor


class Adapter(rlt.Looped):
    name = "looped"
    prompter = rlt.Words(WORDS, start="<start>")
    max_tokens = LENGTH + 2

    def __init__(self, weights="looped.safetensors"):
        self.network = Network()
        self.network.load_state_dict(load_file(weights))
        self.channels = {
            "hidden": rlt.Channel("carried", axes="batch positions width"),
            "embedded": rlt.Channel("reread", axes="batch positions width"),
        }
        by_head = {"axes": "batch positions (heads width)", "heads": HEADS}
        self.activations = {"attention": rlt.Activation([self.network.join], "input", **by_head)}

    def start(self, inputs, seeds):
        embedded = self.network.embed(inputs)
        return State(torch.zeros_like(embedded), embedded)

    def steps(self, inputs):
        return RECURRENCES

    def step(self, state, inputs, k):
        return state._replace(hidden=self.network.block(state.hidden, state.embedded))

    def readout(self, state, inputs):
        return self.unembed(state.hidden[:, -1])

    def unembed(self, vectors):
        return self.network.head(vectors)


# The adapter ends.


def follow(moves):
    """The ball's cup after each move."""
    cup, cups = "a", []
    for move in moves:
        if move != "stay" and cup in move:
            cup = move.replace(cup, "")  # the other cup of the two
        cups.append(cup)
    return cups


def choose_pairs(programs, count):
    """A donor differs from its recipient in one of the first two moves. No program is used twice."""
    unused, pairs = set(programs), []
    for recipient in programs:
        for place, move in itertools.product((0, 1), MOVES):
            donor = (*recipient[:place], move, *recipient[place + 1 :])
            if {recipient, donor} <= unused and follow(recipient)[-1] != follow(donor)[-1]:
                pairs.append((recipient, donor))
                unused -= {recipient, donor}
    return pairs[:count]


def write_pairs(pairs, path):
    def cells(moves):
        """The prompt, its answer, and as its label the cup after two moves."""
        cups = follow(moves)
        return [" ".join(moves), cups[-1], cups[1]]

    with Path(path).open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["recipient", "recipient_answer", "recipient_label", "donor", "donor_answer", "donor_label"])
        for recipient, donor in pairs:
            rows.writerow(cells(recipient) + cells(donor))


def train(programs):
    tokens = torch.tensor([Adapter.prompter.prompt(" ".join(moves)) for moves in programs])
    targets = torch.tensor([[WORDS.index(cup) for cup in follow(moves)] for moves in programs])
    network, steps = Network(), 900
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(tokens), (64,))
        optimizer.zero_grad()
        logits = network(tokens[rows])[:, 1:]  # the start token has no cup
        F.cross_entropy(logits.flatten(0, 1), targets[rows].flatten()).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return network


def main():
    torch.manual_seed(0)
    programs = list(itertools.product(MOVES, repeat=LENGTH))
    random.Random(0).shuffle(programs)
    pairs = choose_pairs(programs, 200)
    write_pairs(pairs, "pairs.csv")
    in_pairs = set(itertools.chain.from_iterable(pairs))
    network = train(sorted(set(programs) - in_pairs))
    save_file(network.state_dict(), "looped.safetensors")


if __name__ == "__main__":
    main()

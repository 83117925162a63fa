"""The Tiny Recursive Model (TRM) on Sudoku, written against the public protocol alone.

    python examples/trm_sudoku.py      # writes sudoku.csv
    python -m rlt plugin=examples/trm_sudoku.py model=trm +options.checkpoint=FOLDER/step_N prompts=sudoku.csv

`step_N` is a checkpoint of the original code, with its all_config.yaml beside it. TRM carries two states, is not
causal, and answers with the whole grid. A puzzle is 81 digits in row order, with 0 or a full stop for a blank.
"""

import csv
import math
import random
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import yaml
from torch import nn

import rlt

CELLS = 81


class Sudoku(rlt.Prompter):
    """Token 0 is padding, 1 is a blank, and digit d is d + 1."""

    whole_words = False

    def prompt(self, text):
        cells = "".join(text.split()).replace(".", "0")
        if len(cells) != CELLS or set(cells) - set("0123456789"):
            raise ValueError(f"a Sudoku is {CELLS} digits, and {text.strip()[:20]!r}... is not")
        return [int(cell) + 1 for cell in cells]

    def continuation(self, prompt, text):
        return self.prompt(text)

    def decode(self, ids):
        return "".join("?.123456789"[token] for token in ids)


class State(NamedTuple):
    high: torch.Tensor  # the answer so far
    low: torch.Tensor  # the scratch work
    puzzle: torch.Tensor


def weight_names(config):
    mixing = (
        ["mlp_t/gate_up_proj", "mlp_t/down_proj"] if config["mlp_t"] else ["self_attn/qkv_proj", "self_attn/o_proj"]
    )
    parts = [*mixing, "mlp/gate_up_proj", "mlp/down_proj"]
    names = {f"L_level/layers/{number}/{part}/weight" for number in range(config["L_layers"]) for part in parts}
    names |= {"H_init", "L_init", "embed_tokens/embedding_weight", "puzzle_emb/weights", "lm_head/weight"}
    return names | {"q_head/weight", "q_head/bias"}  # for halting, which evaluation does not use


class TRM(rlt.Looped):
    """A step has several cycles. Each repeats low = f(low + high + puzzle), then sets high = f(high + low)."""

    name = "trm"
    prompter = Sudoku()
    step_name, causal, grid = "step", False, True

    def __init__(self, checkpoint, identifier=0):
        path = Path(checkpoint).expanduser()
        self.config = yaml.safe_load((path.parent / "all_config.yaml").read_text())["arch"]
        if "trm@" not in self.config["name"] or not self.config["puzzle_emb_len"]:
            raise ValueError(f"{self.config['name']} is not a TRM with a stated puzzle_emb_len")
        if self.config["pos_encodings"] not in ("rope", "none"):
            raise ValueError(f"this example has no {self.config['pos_encodings']} positions")
        stored = torch.load(path, "cpu", weights_only=True)
        stored = {key.split("model.inner.")[-1].replace(".", "/"): value for key, value in stored.items()}
        if odd := sorted(stored.keys() ^ weight_names(self.config)):
            raise ValueError(f"{path.name} {'has an extra' if odd[0] in stored else 'lacks the'} weight {odd[0]}")
        self.weights, self.identifier = nn.Module(), identifier
        for name, value in stored.items():
            self.weights.register_buffer(name, value.float())
        roles = {"high": "carried", "low": "carried", "puzzle": "reread"}
        self.channels = {name: rlt.Channel(role, axes="batch positions width") for name, role in roles.items()}

    def start(self, inputs, seeds):
        width, prefix = self.config["hidden_size"], self.config["puzzle_emb_len"]
        identity = self.weight("puzzle_emb/weights")[self.identifier]
        identity = F.pad(identity, (0, prefix * width - len(identity))).view(prefix, width)
        tokens = self.weight("embed_tokens/embedding_weight")[inputs]
        puzzle = math.sqrt(width) * torch.cat([identity.expand(len(inputs), -1, -1), tokens], 1)
        return State(self.weight("H_init").expand_as(puzzle), self.weight("L_init").expand_as(puzzle), puzzle)

    def steps(self, inputs):
        return self.config["halt_max_steps"]

    def step(self, state, inputs, k):
        high, low, puzzle = state
        for _ in range(self.config["H_cycles"]):
            for _ in range(self.config["L_cycles"]):
                low = self.blocks(low + (high + puzzle))
            high = self.blocks(high + low)
        return State(high, low, puzzle)

    def readout(self, state, inputs):
        return self.unembed(state.high[:, -CELLS:])

    def unembed(self, vectors):
        return F.linear(vectors, self.weight("lm_head/weight"))

    def weight(self, name):
        return self.weights.get_buffer(name)

    def blocks(self, x):
        for number in range(self.config["L_layers"]):
            layer = f"L_level/layers/{number}"
            if self.config["mlp_t"]:  # it mixes positions, and its norm runs over them too
                x = self.norm(x.mT + self.mlp(x.mT, f"{layer}/mlp_t")).mT
            else:
                x = self.norm(x + self.attention(x, f"{layer}/self_attn"))
            x = self.norm(x + self.mlp(x, f"{layer}/mlp"))
        return x

    def norm(self, x):
        return F.rms_norm(x, x.shape[-1:], eps=float(self.config.get("rms_norm_eps", 1e-5)))

    def mlp(self, x, name):
        gate, value = F.linear(x, self.weight(f"{name}/gate_up_proj/weight")).chunk(2, -1)
        return F.linear(F.silu(gate) * value, self.weight(f"{name}/down_proj/weight"))

    def attention(self, x, name):
        projected = F.linear(x, self.weight(f"{name}/qkv_proj/weight"))
        queries, keys, values = projected.unflatten(-1, (3, self.config["num_heads"], -1)).permute(2, 0, 3, 1, 4)
        if self.config["pos_encodings"] == "rope":
            queries, keys = self.rotate(queries), self.rotate(keys)
        mixed = F.scaled_dot_product_attention(queries, keys, values)
        return F.linear(mixed.transpose(1, 2).flatten(2), self.weight(f"{name}/o_proj/weight"))

    def rotate(self, x):
        first, second = x.chunk(2, -1)
        positions, pairs = (torch.arange(size, device=x.device) for size in first.shape[-2:])
        angles = positions[:, None] / float(self.config.get("rope_theta", 10_000)) ** (pairs / len(pairs))
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
        )


def peers(cell):
    """The other cells of its row, its column and its box."""
    row, column = divmod(cell, 9)
    box = {27 * (row // 3) + 3 * (column // 3) + 9 * down + right for down in range(3) for right in range(3)}
    return ({*range(9 * row, 9 * row + 9), *range(column, CELLS, 9)} | box) - {cell}


def shuffled_lines(rng):
    """An order of the rows, or of the columns, that keeps a grid valid."""
    return [3 * band + line for band in rng.sample(range(3), 3) for line in rng.sample(range(3), 3)]


def draw_pair(rng):
    """A puzzle with its one solution, and the same with two digits exchanged. These puzzles are easy ones."""
    digits = rng.sample("123456789", 9)
    rows, columns = shuffled_lines(rng), shuffled_lines(rng)
    solution = "".join(digits[(3 * row + row // 3 + column) % 9] for row in rows for column in columns)
    puzzle = list(solution)
    for cell in rng.sample(range(CELLS), CELLS):
        if len({puzzle[other] for other in peers(cell)} - {"."}) == 8:  # so only one digit fits here
            puzzle[cell] = "."
    # Patching and lenses read the first cell in which the solutions differ, which must not be a clue.
    clues, first_seen = "".join(puzzle), sorted(digits, key=solution.index)
    one = next((digit for digit in first_seen[:-1] if clues[solution.index(digit)] == "."), None)
    if one is None:
        return draw_pair(rng)
    exchange = str.maketrans(one + first_seen[-1], first_seen[-1] + one)
    return clues, solution, clues.translate(exchange), solution.translate(exchange)


if __name__ == "__main__":
    with Path("sudoku.csv").open("w", newline="") as file:
        pairs = [draw_pair(random.Random(number)) for number in range(100)]
        csv.writer(file).writerows([("recipient", "recipient_answer", "donor", "donor_answer"), *pairs])

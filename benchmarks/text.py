"""The sizes of language models: a training step beside the peer's, and generation beside plain torch."""

from collections.abc import Callable
from functools import partial
from string import ascii_letters

import torch
import torch.nn.functional as F

import rlt
from benchmarks.peer import NAME, Peer
from benchmarks.timing import compare
from benchmarks.training import token_flops
from rlt.generation import generate
from rlt.tasks import Text

# (batch, tokens, width, vocabulary)
SHAPES = ((32, 96, 128, 64), (16, 256, 256, 64), (16, 128, 256, 16_384))
GENERATED = 100


def stepper(model: torch.nn.Module, tokens: torch.Tensor) -> Callable[[], None]:
    """Every token has a target: the next one."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()

    return step


def training_step(batch: int, length: int, width: int, words: int) -> dict:
    tokens = torch.randint(words, (batch, length + 1))
    ours, theirs = rlt.RLT(rlt.Architecture(width=width), words, words), Peer(width, words, words)
    case, flops = f"text step, width {width}, {words:,} words", 3 * batch * length * token_flops(ours)
    return compare(case, f"{batch} x {length}", stepper(ours, tokens), NAME, stepper(theirs, tokens), flops)


def generation(width: int) -> dict:
    task = Text(128, characters=ascii_letters)
    model = rlt.RLT(rlt.Architecture(width=width), task.vocabulary, len(task.answers))
    write = partial(generate, model, task, "Once", GENERATED, 1.0, 0)
    return compare(f"generation, width {width}", f"{GENERATED} tokens", write, "plain torch", rlt.plain()(write))


def measure() -> list[dict]:
    return [*(training_step(*shape) for shape in SHAPES), *map(generation, (64, 256, 1024))]

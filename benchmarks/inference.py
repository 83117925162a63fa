"""Inference beside the peer's, and its memory on long programs."""

from functools import partial

import torch

import rlt
from benchmarks.peer import NAME, Peer
from benchmarks.timing import command, compare
from benchmarks.training import token_flops


@torch.no_grad()
def measure() -> list[dict]:
    ours, theirs, rows = rlt.RLT(), Peer(), []
    for batch, length in ((1, 17), (128, 17), (1280, 17), (128, 170)):
        tokens, flops = torch.randint(6, (batch, length)), batch * length * token_flops(ours)
        rows.append(
            compare("inference", f"{batch} x {length}", partial(ours, tokens), NAME, partial(theirs, tokens), flops)
        )
    for length in (410, 4096):
        rows.append(command("rlt.evaluate", f"256 x {length}", "programs=256", f"lengths=[{length}]"))
    return rows

"""Inference beside the peer's, and its memory on long programs."""

import sys
from functools import partial

import torch

import rlt
from benchmarks.peer import NAME, Peer
from benchmarks.timing import compare, run_process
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
        seconds, peak = run_process([sys.executable, "-m", "rlt.evaluate", "programs=256", f"lengths=[{length}]"])
        rows.append(
            {"case": "`rlt.evaluate`, long programs", "size": f"256 x {length}", "seconds": seconds, "peak": peak}
        )
    return rows

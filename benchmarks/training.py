"""A training step with AdamW, beside the peer's."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

import rlt
from benchmarks.peer import NAME, Peer
from benchmarks.timing import compare

# (case, batch, tokens, width, vocabulary, classes)
SHAPES = [
    *(("training step", *shape, 64, 6, 5) for shape in ((32, 17), (128, 5), (128, 17), (512, 17), (128, 65))),
    *(("training step, other shapes", *shape, 64, 6, 5) for shape in ((7, 23), (100, 11), (1280, 17))),
    ("training step, s5", 96, 33, 64, 121, 120),
    ("training step, width 128", 128, 17, 128, 6, 5),
]


def token_flops(model: rlt.RLT) -> int:
    """Two for each use of a weight in a matmul, in one token's forward pass. Attention's own are left out."""
    matrices = sum(one.numel() for one in model.parameters() if one.ndim == 2) - model.embedding.weight.numel()
    return 2 * (matrices + sum(one.numel() for one in model.encoder.cores.parameters()))


def stepper(
    model: torch.nn.Module, tokens: torch.Tensor, answers: torch.Tensor, forward: Callable | None = None
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy((forward or model)(tokens)[:, -1], answers).backward()
        optimizer.step()

    return step


def measure() -> list[dict]:
    rows = []
    for case, batch, length, width, vocabulary, classes in SHAPES:
        data = torch.randint(vocabulary, (batch, length)), torch.randint(classes, (batch,))
        ours, theirs = rlt.RLT(rlt.Architecture(width=width), vocabulary, classes), Peer(width, vocabulary, classes)
        flops = 3 * batch * length * token_flops(ours)
        rows.append(compare(case, f"{batch} x {length}", stepper(ours, *data), NAME, stepper(theirs, *data), flops))
    return rows

"""Run a cell along a sequence: in plain torch anywhere, or fused on a CPU in float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

import torch

from rlt.models.primitives import History, Sequences

# (inputs, histories, the position of the first input) -> (outputs, each history extended by these inputs)
Cell = Callable[[Sequences, Sequence[History], int], tuple[Sequences, list[History]]]

WHOLE = 2**62  # a chunk that no sequence outgrows

_plain = ContextVar("plain", default=False)


@contextmanager
def plain() -> Iterator[None]:
    """Use only torch's own operations, as hooks on layers, `torch.func` and second derivatives need."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def scan(
    cell: Cell, inputs: Sequences, histories: Sequence[History], position: int, chunk: int = WHOLE
) -> tuple[Sequences, list[History]]:
    """Apply `cell` to each chunk of the inputs in turn. Chunks end at multiples of `chunk`, from position 0."""
    if inputs.is_cpu and not (_plain.get() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()):
        from rlt.models.fused import function  # loads Numba

        if result := function.scan(cell, inputs, histories, position, chunk):
            return result
    length, outputs = inputs.shape[1], []
    bounds = [0, *range(chunk - position % chunk, length, chunk), length]
    for start, piece in zip(bounds, inputs.split([b - a for a, b in pairwise(bounds)], dim=1), strict=False):
        output, histories = cell(piece, histories, position + start)
        outputs.append(output)
    return torch.cat(outputs, dim=1), list(histories)

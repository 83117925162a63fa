"""A tape is used again for as long as recording anew would give the same one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlt.models.fused.evidence import Evidence
from rlt.models.fused.tape import Tape
from rlt.models.primitives import ROPE_BLOCK, Cell

KEPT = 8  # tapes for each cell


class _Watch(TorchFunctionMode):
    """Notes whether the cell itself looks at a tensor, as when it computes a weight or branches on one."""

    looked = False

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.looked = True
        return function(*args, **(kwargs or {}))


def tape_for(cell: Cell, evidence: Evidence, inputs: Tensor, histories: Sequence[Tensor], position: int) -> Tape:
    """`evidence` is why the cell is pure. It still holds, so the cell's code and attributes are as they were."""
    _, length, width = inputs.shape
    positions = range(position - position % ROPE_BLOCK, math.ceil((position + length) / ROPE_BLOCK) * ROPE_BLOCK)
    pasts = tuple((history.shape[2], history.shape[1] > 0) for history in histories)
    key, tapes = (width, pasts, positions), evidence.tapes
    tape = tapes.pop(key, None)
    if tape is None or not tape.has_the_same_weights():
        with _Watch() as watch:
            tape = Tape(cell, *key)
        if watch.looked:
            return tape
    if len(tapes) >= KEPT:
        tapes.clear()
    tapes[key] = tape
    return tape

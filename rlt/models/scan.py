"""Run a cell along a sequence: fused on a CPU where that is sure to change nothing, and otherwise in plain torch."""

from collections.abc import Sequence

from rlt import backend
from rlt.models import primitives
from rlt.models.fused import function
from rlt.models.fused.purity import require_pure
from rlt.models.primitives import Cell, History, Sequences

WHOLE = 2**62  # a chunk that no sequence outgrows


def scan(
    cell: Cell, inputs: Sequences, histories: Sequence[History], position: int, chunk: int = WHOLE
) -> tuple[Sequences, list[History]]:
    """What `primitives.unroll` gives."""
    if inputs.is_cpu and not backend.is_plain():
        try:
            backend.require_ordinary_torch()
            return function.scan(cell, require_pure(cell), inputs, histories, position, chunk)
        except backend.Unsure as doubt:
            backend.ran_plain(str(doubt))
    return primitives.unroll(cell, inputs, histories, position, chunk)

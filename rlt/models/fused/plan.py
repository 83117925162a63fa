"""How a scan is cut up for the machine. It depends on sizes alone, so that threads never change a result."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from rlt.models.fused.layout import LANES, WRITE
from rlt.models.fused.tape import Tape

TILE = 32  # rows; enough to pay for fetching each weight, and few enough for a frame to stay in cache
LONG, LONG_TILE = 128, 8  # past this many entries, attention's reads outweigh the weights, and small tiles cache them
CACHED = 2**18  # floats of weights that stay in a core's own cache
SPAN = 128  # rows times tokens, where weights or entries come from further away
GROUPS = 8  # weight gradients are summed by group, not by thread
FEW = 4  # rows times tokens for which the weights are not packed

Job = dict[str, int]


def job(tape: Tape, shapes: Sequence[tuple[int, ...]], training: bool) -> Job:
    """The fields of `layout.JOB` that follow from sizes. `shapes` are those of the histories."""
    batch, length, _ = shapes[0]
    entries = max(shape[1] for shape in shapes)
    is_long = entries > LONG and length > 1
    tile = rows_in_a_tile(batch, is_long)
    most = max(SPAN if is_long or tape.gradients > CACHED else TILE, tile) // tile
    span = math.ceil(length / math.ceil(length / most))
    frame, widest = tape.frame * tile * span, tape.widest
    scores = 2 * tape.heads * _round_up(entries, LANES) + LANES  # with a line more, so that lists do not alias in cache
    kept = frame + max(scores + widest + 2 * LANES * tape.heads, tile * span * (widest + LANES))
    return {
        "batch": batch,
        "length": length,
        "tile": tile,
        "span": span,
        "groups": min(math.ceil(batch / tile), GROUPS if training else torch.get_num_threads()),
        "frame": frame,
        "kept": kept,
        "room": kept,
        "scores": scores,
        "weights": tape.gradients,
        "instructions": len(tape.program),
        "loop": tape.loop,
    }


def rows_in_a_tile(batch: int, is_long: bool) -> int:
    """A small batch is still cut in two, for a second thread."""
    return min(LONG_TILE if is_long else TILE, _round_up(math.ceil(batch / 2), 4), batch)


def frames(job: Job) -> int:
    """The floats that training keeps for the backward pass."""
    return math.ceil(job["batch"] / job["tile"]) * math.ceil(job["length"] / job["span"]) * job["frame"]


def backward(job: Job, program: np.ndarray, learning: Sequence[bool]) -> tuple[np.ndarray, int]:
    """The program with what only the backward pass reads, and a group's room. Weights need gradients if `learning`."""
    program = program.copy()
    program["learns"][program["weight"] != 0] = learning
    written, fresh = {-1}, []
    for values in zip(*(program[name][::-1].tolist() for name in ("y", "x", "second", "third")), strict=True):
        fresh.append(0)
        for bit, start in enumerate(values):
            fresh[-1] |= (start not in written) << bit
            written.add(start)
    program["fresh"] = fresh[::-1]
    if job["span"] > 1:
        loop = program[job["loop"] :]
        fed_back = np.isin(program["history"], loop["history"][loop["code"] == WRITE])
        keeps = (program["heads"] > 0) & (program["window"] == 0) & ~fed_back
        program["kept"][keeps] = range(keeps.sum())
    keeping = int(program["kept"].max()) + 1
    return program, job["kept"] + keeping * job["tile"] * job["span"] * job["scores"]


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple

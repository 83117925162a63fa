"""A recorded scan as one node of autograd: its buffers, its tiling and its threads."""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlt.models.fused import machine
from rlt.models.fused.kernels import BLOCK
from rlt.models.fused.tape import INSTRUCTION, Past, Tape, Unsupported, address, fusable
from rlt.models.fused.vectors import LANES

TILE = 32  # rows; enough to pay for fetching each weight, and few enough for a frame to stay in cache
LONG = 128  # past this many entries, attention's reads outweigh the weights, and small tiles cache them
GROUPS = 8  # weight gradients are summed by group, not by thread, so that threads never change a result

_spare: deque[np.ndarray] = deque(maxlen=4)


def scan(
    cell: Callable, inputs: Tensor, histories: Sequence[Tensor], position: int, chunk: int
) -> tuple[Tensor, list[Tensor]] | None:
    """What the plain scan gives, or None where the kernels do not take these tensors."""
    batch, length, _ = inputs.shape
    if not batch or not all(fusable(one) and one.ndim == 3 and len(one) == batch for one in (inputs, *histories)):
        return None
    tape = Tape(length)
    first, *pasts = (Past(tape, index, one.shape[2]) for index, one in enumerate((inputs, *histories)))
    try:
        output, carried = cell(tape.read(first), pasts, position)
    except Unsupported:
        return None
    assert [(past.index, past.extended) for past in carried] == [(past.index, True) for past in pasts]
    tape.extend(Past(tape, len(pasts) + 1, output.width), output)
    tensors = (inputs, *histories, inputs.new_empty(batch, 0, output.width), *tape.weights)
    training = torch.is_grad_enabled() and any(one.requires_grad for one in tensors)
    *buffers, outputs = _Scan.apply(tape, position, chunk, training, *tensors)
    starts = [
        0 if past.kept is None else max(0, one.shape[1] - past.kept) for past, one in zip(carried, buffers, strict=True)
    ]
    return outputs, [one[:, start:] for one, start in zip(buffers, starts, strict=True)]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, position: int, chunk: int, training: bool, *tensors: Tensor) -> Any:
        inputs, *pasts = tensors[: len(tensors) - len(tape.weights)]
        batch, length, _ = inputs.shape
        buffers = [inputs.contiguous()]
        for past in pasts:
            buffers.append(past.new_empty(batch, past.shape[1] + length, past.shape[2]))
            buffers[-1][:, : past.shape[1]] = past
        entries = max(one.shape[1] for one in buffers)
        tile = BLOCK if entries > LONG and length > 1 else min(TILE, -(-batch // (2 * BLOCK)) * BLOCK)
        tiles = -(-batch // tile)
        ctx.tape, ctx.program = tape, np.array(tape.instructions, INSTRUCTION)
        ctx.job = {
            "batch": batch,
            "length": length,
            "position": position,
            "chunk": chunk,
            "tile": tile,
            "groups": min(tiles, GROUPS if training else torch.get_num_threads()),
            "frame": tape.frame * tile,
            "room": tape.frame * tile + 2 * tape.heads * -(-entries // LANES) * LANES,
            "weights": tape.gradients,
        }
        frames = _borrow(tiles * length * ctx.job["frame"]) if training else None
        _launch(machine.forward, ctx, buffers, [None] * len(buffers), frames, None)
        ctx.save_for_backward(frames, *buffers, *tape.weights)
        ctx.set_materialize_grads(False)
        return tuple(buffers[1:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        frames, *buffers = ctx.saved_tensors[: len(upstream) + 2]
        dbuffers = [
            torch.zeros_like(buffer) if given is None else given.clone(memory_format=torch.contiguous_format)
            for buffer, given in zip(buffers, (None, *upstream), strict=True)
        ]
        by_group = _borrow(ctx.job["groups"] * ctx.job["weights"])
        _launch(machine.backward, ctx, buffers, dbuffers, frames, by_group)
        weights = ctx.tape.weights
        flat = by_group.view(ctx.job["groups"], -1).sum(0).split([weight.numel() for weight in weights])
        dpasts = (one[:, : one.shape[1] - ctx.job["length"]] for one in dbuffers[1:])
        return None, None, None, None, dbuffers[0], *dpasts, *map(Tensor.view_as, flat, weights)


def _launch(
    run: Callable,
    ctx: Any,
    buffers: Sequence[Tensor],
    dbuffers: Sequence[Tensor | None],
    frames: Tensor | None,
    gradients: Tensor | None,
) -> None:
    def where(tensor: Tensor | None) -> int:
        return 0 if tensor is None else address(tensor)

    scratch = torch.zeros(ctx.job["groups"] * ctx.job["room"], dtype=torch.float32)
    job = ctx.job | {"frames": where(frames), "scratch": where(scratch), "gradients": where(gradients)}
    histories = [
        (where(buffer), where(dbuffer), buffer.shape[1] - job["length"], buffer.shape[2])
        for buffer, dbuffer in zip(buffers, dbuffers, strict=True)
    ]
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # they share OpenMP, whose count Numba resets when it starts
        torch.set_num_threads(threads)
    jobs = np.array([tuple(job[name] for name in machine.JOB.names or ())], machine.JOB)
    run(ctx.program, np.array(histories, machine.HISTORY), jobs)


def _borrow(floats: int) -> Tensor:
    """Uninitialised memory that is reused once the tensor dies: fresh pages would cost a third of a step."""
    needed, block = floats + LANES, None
    for _ in range(len(_spare)):
        candidate = _spare.popleft()
        if block is None and needed <= len(candidate) <= 4 * needed:
            block = candidate
        else:
            _spare.append(candidate)
    if block is None:
        block = np.empty(needed, np.float32)
    start = -block.ctypes.data // 4 % LANES  # on a cache line
    view = block[start : start + floats]
    weakref.finalize(view, _spare.append, block)
    return torch.from_numpy(view)

"""One run of a tape on the machine: its buffers, and the records that hold their addresses."""

import ctypes
from collections.abc import Sequence
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from rlt.models.fused import plan, threads
from rlt.models.fused.compiling import compiled
from rlt.models.fused.layout import JOB
from rlt.models.fused.memory import address_of, borrow
from rlt.models.fused.tape import Tape, address

_in_order = itemgetter(*JOB.names or ())


class Launch:
    def __init__(
        self, tape: Tape, inputs: Tensor, pasts: Sequence[Tensor], position: int, chunk: int, training: bool
    ) -> None:
        batch, length, _ = inputs.shape
        self.tape, self.position, self.chunk, self.training = tape, position, chunk, training
        grown = [(batch, past.shape[1] + length, past.shape[2]) for past in pasts]
        self.shapes = [tuple(inputs.shape), *grown, (batch, length, tape.output.width)]  # of the histories
        self.job = plan.job(tape, self.shapes, training) | {
            "position": position,
            "chunk": chunk,
            "angles": position - tape.positions.start,
        }

    def forward(self, inputs: Tensor, pasts: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Each whole history and then the outputs; and in training, the frames."""
        # What inference returns may be kept for long, so it is not borrowed.
        results = [borrow(*shape) if self.training else inputs.new_empty(shape) for shape in self.shapes[1:]]
        for past, result in zip(pasts, results, strict=False):
            result.narrow(1, 0, past.shape[1]).copy_(past)
        frames = borrow(plan.frames(self.job)) if self.training else None
        buffers = [inputs.contiguous(), *results]
        job = self.job | {"frames": _where(frames), "gradients": 0}
        self._run(job, self.tape.program, buffers, [None] * len(buffers))
        return results, frames

    def backward(
        self, histories: Sequence[Tensor], frames: Tensor, upstream: Sequence[Tensor | None], learning: Sequence[bool]
    ) -> list[Tensor]:
        """The gradients of the inputs, of the pasts, and of those weights that are `learning`."""
        *of_histories, of_outputs = upstream
        dbuffers = [_gradient(*pair) for pair in zip(self.shapes, [None, *of_histories], strict=False)]
        # The outputs' gradient is only read, so it needs no copy.
        dbuffers.append(_gradient(self.shapes[-1]) if of_outputs is None else of_outputs.resolve_neg().contiguous())
        by_group = borrow(self.job["groups"], self.job["weights"])
        program, room = plan.backward(self.job, self.tape.program, learning)
        job = self.job | {"frames": address(frames), "gradients": address(by_group), "room": room}
        self._run(job, program, [None, *(one.contiguous() for one in histories), None], dbuffers)
        flat = torch.sum(by_group, 0, out=borrow(job["weights"]))
        dpasts = (one[:, : one.shape[1] - job["length"]] for one in dbuffers[1:-1])
        return [dbuffers[0], *dpasts, *(flat.as_strided(*layout) for layout in self.tape.layouts)]

    def _run(
        self,
        job: plan.Job,
        program: np.ndarray,
        buffers: Sequence[Tensor | None],
        dbuffers: Sequence[Tensor | None],
    ) -> None:
        packs = bool(job["gradients"]) or job["batch"] * job["length"] > plan.FEW
        scratch = job["groups"] * job["room"]
        memory = borrow(scratch + packs * job["weights"])
        fields: list[int] = []
        for buffer, dbuffer, (_, entries, width) in zip(buffers, dbuffers, self.shapes, strict=True):
            fields += _where(buffer), _where(dbuffer), entries - job["length"], width
        histories, tickets = (ctypes.c_int64 * len(fields))(*fields), (ctypes.c_int64 * 2)()
        job |= {
            "packing": packs,
            "tape": address_of(program),
            "tickets": ctypes.addressof(tickets) // 4,
            "scratch": address(memory),
            "packed": address(memory) + scratch if packs else 0,
            "histories": ctypes.addressof(histories) // 4,
            "history_count": len(buffers),
        }
        record = (ctypes.c_int64 * len(job))(*_in_order(job))
        if packs:
            threads.run(compiled(), ctypes.addressof(record), 1 if job["weights"] < plan.CACHED else plan.GROUPS)
            record[0] = 0  # `packing`
        threads.run(compiled(), ctypes.addressof(record), job["groups"])


def _where(tensor: Tensor | None) -> int:
    return 0 if tensor is None else address(tensor)


def _gradient(shape: Sequence[int], given: Tensor | None = None) -> Tensor:
    """A buffer that the kernels may add to."""
    return borrow(*shape).zero_() if given is None else borrow(*shape).copy_(given)

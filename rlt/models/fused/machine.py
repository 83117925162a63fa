"""Runs a tape over every token, forward and backward, with no Python in between.

Rows of a batch never meet, so the batch is cut into tiles, and a thread takes a tile through the whole sequence, a
span of tokens at a time. The instructions before the first `newest` each run once for the whole span, as large
matmuls. The others run chunk by chunk, but their weights' gradients too are summed once for the span.

A span's values make a frame, in which each is [tokens, rows, width]. Training keeps every frame for the backward
pass; inference reuses one.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from rlt.models.fused import attention, kernels, matmul
from rlt.models.fused.layout import (
    ATTEND_LATEST,
    GATED_ADD,
    HISTORY,
    INSTRUCTION,
    JOB,
    LINEAR,
    NEWEST,
    NORM,
    ROPE,
    SWIGLU,
    WRITE,
)
from rlt.models.fused.vectors import kernel, pointer_to, take_ticket


class Piece(NamedTuple):
    """Some tokens of a span, for one tile."""

    row: int  # the first, in the batch
    rows: int
    token: int  # the first, in the sequence
    tokens: int
    skipped: Any  # rows of each value that belong to the span's earlier tokens
    capacity: int  # rows that each value has room for


@kernel
def _place(piece: Any, start: int, width: int) -> int:
    return start * piece.capacity + piece.skipped * width


@kernel
def _entry(op: Any, history: Any, job: Any, t: int) -> int:
    if op.code == NEWEST:
        return history.past - 1 + max(0, t - (job.position + t) % job.chunk)
    return history.past + t


@kernel
def _forward(tape: Any, histories: Any, job: Any, piece: Any, frame: int, scores: int) -> None:
    rows = piece.rows * piece.tokens
    for index in range(len(tape)):
        op, following = tape[index], tape[min(index + 1, len(tape) - 1)]
        code, width, inner, history = op.code, op.width, op.x_width, histories[op.history]
        y, x = frame + _place(piece, op.y, width), frame + _place(piece, op.x, inner)
        second = frame + _place(piece, op.second, width) if op.second >= 0 else 0
        stride = (history.past + job.length) * history.width
        entries = history.address + piece.row * stride
        if code == LINEAR and job.packed:
            ahead, weight = frame + _place(piece, following.y, following.width), job.packed + op.gradient
            matmul.matmul(y, second, x, inner, np.int64(1), weight, rows, width, inner, ahead, rows * following.width)
        elif code == LINEAR:
            matmul.matmul_unpacked(y, second, x, op.weight, rows, op.used, inner)
        elif code == NORM:
            kernels.rms_norm(y, x, op.weight, op.number, rows, width)
        elif code == SWIGLU:
            kernels.swiglu(y, x, rows, width)
        elif code == GATED_ADD:
            kernels.gated_add(y, x, second, frame + _place(piece, op.third, width), op.weight, op.number, rows, width)
        elif op.heads:
            attention.attend(y, x, entries, stride, history.past, piece, op, code == ATTEND_LATEST, scores)
        else:
            for t in range(piece.token, piece.token + piece.tokens):
                entry = entries + _entry(op, history, job, t) * history.width
                if code == ROPE:
                    kernels.rope(y, x, op.table + 2 * width * (job.angles + t), piece.rows, width)
                elif code == WRITE:
                    kernels.copy(entry, stride, x, inner, piece.rows, inner)
                else:
                    kernels.copy(y, width, entry, stride, piece.rows, width)
                y += piece.rows * width
                x += piece.rows * inner


@kernel
def _backward(tape: Any, histories: Any, job: Any, piece: Any, frame: int, dframe: int, sums: int, last: bool) -> None:
    """`last` says that the piece is its whole span. Otherwise `_finish` is left for the caller."""
    rows = piece.rows * piece.tokens
    for index in range(len(tape) - 1, -1, -1):
        op, following = tape[index], tape[max(index - 1, 0)]
        code, width, inner, history = op.code, op.width, op.x_width, histories[op.history]
        y, x = _place(piece, op.y, width), _place(piece, op.x, inner)
        second, third = _place(piece, op.second, width), _place(piece, op.third, width)
        dy, dx, dweight = dframe + y, dframe + x, sums + op.gradient
        stride = (history.past + job.length) * history.width
        dentries = history.gradient + piece.row * stride
        # A gradient is cleared just before its first use, while it is in cache. A matmul needs no clearing.
        x_size = 0 if code == LINEAR else inner
        for bit, start, size in ((1, y, width), (2, x, x_size), (4, second, width), (8, third, width)):
            if op.fresh & bit:
                kernels.clear(dframe + start, rows * size)
        if code == LINEAR:
            onto, weight = 0 if op.fresh & 2 else dx, job.packed + op.gradient
            ahead, size = frame + _place(piece, following.x, following.x_width), rows * following.x_width
            matmul.matmul(dx, onto, dy, width, np.int64(1), weight, rows, inner, width, ahead, size)
            if op.second >= 0:
                kernels.add(dframe + second, width, dy, width, rows, width)
        elif code == NORM:
            kernels.rms_norm_backward(dy, frame + y, dx, frame + x, dweight, op.weight, op.number, rows, width)
        elif code == SWIGLU:
            kernels.swiglu_backward(dy, dx, frame + x, rows, width)
        elif code == GATED_ADD:
            dvalue, value, dgate, gate = dframe + second, frame + second, dframe + third, frame + third
            kernels.gated_add_backward(dy, dx, dvalue, value, dgate, gate, dweight, op.weight, op.number, rows, width)
        elif op.heads:
            entries, latest = history.address + piece.row * stride, code == ATTEND_LATEST
            scores, kept = dframe + job.frame, _kept_scores(op, job, dframe)
            attention.attend_backward(
                dy, dx, frame + x, dentries, entries, stride, history.past, piece, op, latest, scores, kept, job.scores
            )
        else:
            for t in range(piece.token, piece.token + piece.tokens):
                dentry = dentries + _entry(op, history, job, t) * history.width
                if code == ROPE:
                    kernels.rope_backward(dy, dx, op.table + 2 * width * (job.angles + t), piece.rows, width)
                elif code == WRITE:
                    kernels.add(dx, inner, dentry, stride, piece.rows, inner)
                else:
                    kernels.add(dentry, stride, dy, width, piece.rows, width)
                dy += piece.rows * width
                dx += piece.rows * inner
        if last:
            _finish(op, history, job, piece, frame, dframe, sums)


@kernel
def _kept_scores(op: Any, job: Any, dframe: int) -> int:
    return dframe + job.kept + op.kept * job.tile * job.span * job.scores if op.kept >= 0 else 0


@kernel
def _finish(op: Any, history: Any, job: Any, span: Any, frame: int, dframe: int, sums: int) -> None:
    """The gradients that no chunk of this span waits for: of a weight, and of keys and values that are not fed back."""
    dy, x, scratch = dframe + op.y * span.capacity, frame + op.x * span.capacity, dframe + job.frame
    if op.code == LINEAR and op.learns:
        matmul.add_outer_products(sums + op.gradient, dy, x, span.rows * span.tokens, op.width, op.x_width, scratch)
    elif op.kept >= 0:
        stride, kept = (history.past + job.length) * history.width, _kept_scores(op, job, dframe)
        dentries = history.gradient + span.row * stride
        attention.scatter_kept(dy, x, dentries, stride, history.past, span, op, scratch, kept, job.scores)


@kernel
def _span(job: Any, row: int, token: int) -> Any:
    rows, tokens = min(job.tile, job.batch - row), min(job.span, job.length - token)
    return Piece(row, rows, token, tokens, np.int64(0), job.tile * job.span)


@kernel
def _chunk(job: Any, span: Any, t: int) -> Any:
    """The part of the span that is in one chunk with the token `t`."""
    inside = (job.position + t) % job.chunk
    start, end = max(span.token, t - inside), t + min(span.token + span.tokens - t, job.chunk - inside)
    return Piece(span.row, span.rows, start, end - start, (start - span.token) * span.rows, span.capacity)


@kernel
def _frame(job: Any, row: int, token: int) -> int:
    spans = (job.length + job.span - 1) // job.span
    return job.frames + (row // job.tile * spans + token // job.span) * job.frame


@kernel
def _pack_weights(tape: Any, job: Any) -> None:
    index = take_ticket(job.tickets + 2)
    while index < len(tape):
        op = tape[index]
        if op.code == LINEAR and job.gradients:
            matmul.pack(job.packed + op.gradient, op.weight, op.width, op.x_width, op.used)
        elif op.code == LINEAR:
            matmul.pack_transposed(job.packed + op.gradient, op.weight, op.used, op.x_width)
        index = take_ticket(job.tickets + 2)


@kernel
def _forward_pass(tape: Any, histories: Any, job: Any) -> None:
    group = take_ticket(job.tickets)
    while group < job.groups:
        scratch = job.scratch + group * job.room
        for row in range(group * job.tile, job.batch, job.groups * job.tile):
            for token in range(0, job.length, job.span):
                span, frame = _span(job, row, token), _frame(job, row, token) if job.frames else scratch
                _forward(tape[: job.loop], histories, job, span, frame, scratch + job.frame)
                t = token
                while t < token + span.tokens:
                    piece = _chunk(job, span, t)
                    _forward(tape[job.loop :], histories, job, piece, frame, scratch + job.frame)
                    t += piece.tokens
        group = take_ticket(job.tickets)


@kernel
def _backward_pass(tape: Any, histories: Any, job: Any) -> None:
    group = take_ticket(job.tickets)
    while group < job.groups:
        dframe, sums = job.scratch + group * job.room, job.gradients + group * job.weights
        kernels.clear(sums, job.weights)
        for row in range(group * job.tile, job.batch, job.groups * job.tile):
            for token in range((job.length - 1) // job.span * job.span, -1, -job.span):
                span, frame = _span(job, row, token), _frame(job, row, token)
                t = token + span.tokens - 1
                whole = _chunk(job, span, t).tokens == span.tokens
                while t >= token:
                    piece = _chunk(job, span, t)
                    _backward(tape[job.loop :], histories, job, piece, frame, dframe, sums, whole)
                    t -= piece.tokens
                if not whole:
                    for index in range(job.loop, len(tape)):
                        _finish(tape[index], histories[tape[index].history], job, span, frame, dframe, sums)
                _backward(tape[: job.loop], histories, job, span, frame, dframe, sums, np.bool_(True))
        group = take_ticket(job.tickets)


@kernel
def run(pointer: Any) -> None:
    """Each thread takes tickets until none is left: instructions while it packs, and then groups."""
    job = carray(pointer, 1, JOB)[0]
    tape = carray(pointer_to(job.tape), job.instructions, INSTRUCTION)
    histories = carray(pointer_to(job.histories), job.history_count, HISTORY)
    if job.packing:
        _pack_weights(tape, job)
    elif job.gradients:
        _backward_pass(tape, histories, job)
    else:
        _forward_pass(tape, histories, job)

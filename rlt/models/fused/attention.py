"""Attention kernels: one query for each row, over `count` entries of keys and values, `2 * width` apart.

A head need not start or end on a vector, so it visits each vector that it touches, under a mask. Each phase
runs for all heads before the next begins, so that the CPU overlaps their chains of dependent instructions.
Scratch has room for `2 * heads` lists of `count`, rounded up to whole vectors, and then for each head's vectors.
"""

from itertools import zip_longest
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils

from rlt.models.fused.kernels import bump, clear
from rlt.models.fused.matmul import add_products
from rlt.models.fused.vectors import (
    LANES,
    NARROW,
    between,
    exp,
    fma,
    fold,
    kernel,
    largest,
    load,
    maximum,
    operation,
    pointer_to,
    prefetch,
    read,
    scalar,
    splat,
    starts,
    store,
    total,
)


def _products(entries: int) -> Any:
    """A head's `vectors` times each of 4 or 16 entries, in the first lanes. Past `left`, the last entry repeats."""

    @operation(NARROW, *[types.intp] * 5)
    def multiply(builder: Any, query: Any, entry: Any, stride: Any, left: Any, vectors: Any) -> Any:
        number, zero = entry.type, ir.Constant(NARROW.llvm, None)
        rows = starts(builder, entry, stride, left, entries)
        slots = [cgutils.alloca_once_value(builder, zero) for _ in rows]
        with cgutils.for_range(builder, vectors) as loop:
            at = builder.mul(loop.index, number(LANES))
            part = read(builder, builder.add(query, at), NARROW.llvm)
            for start, slot in zip(rows, slots, strict=True):
                key = read(builder, builder.add(start, at), NARROW.llvm)
                builder.store(fma(builder, part, key, builder.load(slot)), slot)
        sums = [builder.load(slot) for slot in slots]
        for _ in range(4):
            sums = [fold(builder, *pair) for pair in zip_longest(sums[::2], sums[1::2], fillvalue=zero)]
        return sums[0]

    return multiply


_four, _sixteen = _products(4), _products(LANES)


@kernel
def _dots(
    scores: int,
    room: int,
    query: int,
    entries: int,
    count: int,
    width: int,
    size: int,
    scale: float,
    parts: int,
    ahead: int,
) -> None:
    """scores[head, j] = scale * query[head] . entries[j, head].

    `parts` is scratch, for each head's vectors of the query. With `ahead`, it prefetches the entries there, and its own
    next ones.
    """
    stride, part = 2 * width, parts
    for low in range(0, width, size):
        for at in range(low & -LANES, low + size, LANES):
            store(part, load(query + at) * (between(low - at, low + size - at) * scale))
            part += LANES
    for j in range(0, count, LANES):
        entry, left, part, target = entries + j * stride, count - j, parts, scores + j
        other, following = ahead + j * stride, entry + LANES * stride
        for low in range(0, width, size):
            start, end = low & -LANES, low + size
            if ahead:  # each head fetches its share of the rows, so that they are read in the order that they lie in
                for _ in range(LANES * (low + size) // width - LANES * low // width):
                    for at in range(0, width, LANES):
                        prefetch(other + at)
                        prefetch(following + at)
                    other += stride
                    following += stride
            vectors = (end - start + LANES - 1) // LANES
            if left > 4:
                store(target, _sixteen(part, entry + start, stride, left, vectors))
            else:
                store(target, _four(part, entry + start, stride, left, vectors))
            part += vectors * LANES
            target += room


@kernel
def _softmax(scores: int, room: int, count: int, heads: int) -> None:
    for first in range(scores, scores + heads * room, room):
        top = splat(-np.inf)
        for j in range(0, count, LANES):
            top = maximum(top, load(first + j) - between(count - j, LANES) * 3e38)
        peak, sums = largest(top), splat(0)
        for j in range(0, count, LANES):
            weights = exp(load(first + j) - peak) * between(0, count - j)
            store(first + j, weights)
            sums += weights
        share = np.float32(1) / total(sums)
        for j in range(0, count, LANES):
            store(first + j, load(first + j) * share)


@kernel
def _sigmoids(scores: int, size: int) -> None:
    for at in range(scores, scores + size, LANES):
        store(at, 1 / (1 + exp(0 - load(at))))


@kernel
def _break_sticks(scores: int, room: int, count: int, heads: int) -> None:
    """From the share that each entry takes of what the newer ones left, to its weight."""
    for first in range(scores, scores + heads * room, room):
        shares, left = carray(pointer_to(first), count, np.float32), np.float32(1)
        for j in range(count - 1, -1, -1):
            shares[j] *= left
            left = left - shares[j] if left > 1e-10 else np.float32(0)  # so that no product is denormal


@kernel
def _break_sticks_backward(scores: int, dscores: int, room: int, count: int, heads: int) -> None:
    """From scores to weights, and from the weights' gradients to the scores'."""
    _sigmoids(scores, heads * room)
    for first in range(0, heads * room, room):
        shares = carray(pointer_to(scores + first), count, np.float32)
        gradients = carray(pointer_to(dscores + first), count, np.float32)
        older = np.float32(0)  # the gradient of the part that an entry passes on to older ones
        for j in range(count):
            gain = gradients[j] - older
            older += shares[j] * gain
            gradients[j] = (np.float32(1) - shares[j]) * gain
    _break_sticks(scores, room, count, heads)
    for j in range(0, heads * room, LANES):
        store(dscores + j, load(scores + j) * load(dscores + j))


@kernel
def _softmax_backward(scores: int, dscores: int, room: int, count: int, heads: int) -> None:
    """From scores to weights, and from the weights' gradients to the scores'."""
    _softmax(scores, room, count, heads)
    for first in range(0, heads * room, room):
        sums = splat(0)
        for j in range(first, first + room, LANES):
            sums += load(scores + j) * load(dscores + j)
        mean = total(sums)
        for j in range(first, first + room, LANES):
            store(dscores + j, load(scores + j) * (load(dscores + j) - mean))


@kernel
def _gather(target: int, weights: int, room: int, entries: int, count: int, width: int, size: int) -> None:
    """target[head] += sum over j of weights[head, j] * entries[j, head]"""
    stride = 2 * width
    for low in range(0, width, size):
        for at in range(low & -LANES, low + size, LANES):
            even = odd = splat(0)
            for j in range(0, count - 1, 2):
                even += load(entries + j * stride + at) * scalar(weights + j)
                odd += load(entries + (j + 1) * stride + at) * scalar(weights + j + 1)
            if count & 1:
                even += load(entries + (count - 1) * stride + at) * scalar(weights + count - 1)
            bump(target + at, (even + odd) * between(low - at, low + size - at))
        weights += room


@kernel
def _scatter(entries: int, weights: int, room: int, source: int, count: int, width: int, size: int) -> None:
    """entries[j, head] += weights[head, j] * source[head]"""
    for low in range(0, width, size):
        for at in range(low & -LANES, low + size, LANES):
            part = load(source + at) * between(low - at, low + size - at)
            for j in range(count):
                bump(entries + j * 2 * width + at, part * scalar(weights + j))
        weights += room


@kernel
def _seen(past: int, token: int, window: int) -> tuple[int, int]:
    """The first entry that a token attends to, and how many."""
    end = past + token + 1
    count = min(window, end) if window else end
    return end - count, count


@kernel
def attend(
    y: int, q: int, entries: int, stride: int, past: int, piece: Any, op: Any, latest: bool, scores: int
) -> None:
    """A row's tokens come one after another, so that all but the first find its entries in cache."""
    width, heads = op.width, op.heads
    size = width // heads
    scale = np.float32(1 / np.sqrt(size))
    clear(y, piece.tokens * piece.rows * width)
    for row in range(piece.rows):
        for step in range(piece.tokens):
            first, count = _seen(past, piece.token + step, op.window)
            at, room = (step * piece.rows + row) * width, (count + LANES - 1) & -LANES
            keys, parts = entries + row * stride + 2 * first * width, scores + 2 * heads * room
            ahead = keys + width if step == 0 and count > LANES else 0
            _dots(scores, room, q + at, keys, count, width, size, scale, parts, ahead)
            if latest:
                _sigmoids(scores, heads * room)
                _break_sticks(scores, room, count, heads)
            else:
                _softmax(scores, room, count, heads)
            _gather(y + at, scores, room, keys + width, count, width, size)


@kernel
def attend_backward(
    dy: int,
    dq: int,
    q: int,
    dentries: int,
    entries: int,
    stride: int,
    past: int,
    piece: Any,
    op: Any,
    latest: bool,
    scratch: int,
    kept: int,
    pitch: int,
) -> None:
    """With `kept`, each query's scores stay there, `pitch` apart, and `scatter_kept` gives the entries' gradients."""
    width, heads = op.width, op.heads
    size = width // heads
    scale, parts = np.float32(1 / np.sqrt(size)), scratch + pitch
    for row in range(piece.rows):
        for step in range(piece.tokens):
            first, count = _seen(past, piece.token + step, op.window)
            at, room = (step * piece.rows + row) * width, (count + LANES - 1) & -LANES
            start = row * stride + 2 * first * width
            keys, dkeys, scores, dscores = entries + start, dentries + start, scratch, scratch + heads * room
            ahead = keys + width if step == 0 and count > LANES else 0
            _dots(scores, room, q + at, keys, count, width, size, scale, parts, ahead)
            ahead = keys + stride if step == piece.tokens - 1 and count > LANES else 0
            _dots(dscores, room, dy + at, keys + width, count, width, size, scale, parts, ahead)
            if latest:
                _break_sticks_backward(scores, dscores, room, count, heads)
            else:
                _softmax_backward(scores, dscores, room, count, heads)
            if kept:
                _keep(kept + (piece.skipped + step * piece.rows + row) * pitch, pitch, scores, room, count, 2 * heads)
            else:
                _scatter(dkeys + width, scores, room, dy + at, count, width, size)
                _scatter(dkeys, dscores, room, q + at, count, width, size)
            _gather(dq + at, dscores, room, keys, count, width, size)


@kernel
def _keep(target: int, pitch: int, scores: int, room: int, count: int, lists: int) -> None:
    """Each list is filled up with zeros, for the entries that only later tokens see."""
    size = pitch // lists & -LANES
    for _ in range(lists):
        for j in range(0, room, LANES):
            store(target + j, load(scores + j))
        last = target + room - LANES
        store(last, load(last) * between(0, count - room + LANES))
        clear(target + room, size - room)
        target += size
        scores += room


@kernel
def scatter_kept(
    dy: int, q: int, dentries: int, stride: int, past: int, span: Any, op: Any, panel: int, kept: int, pitch: int
) -> None:
    """What `_scatter` does for each token of a span, as matmuls over its tokens. There is no window."""
    width, heads = op.width, op.heads
    size, room, count = width // heads, pitch // (2 * heads) & -LANES, past + span.token + span.tokens
    for row in range(span.rows):
        dkeys, scores = dentries + row * stride, kept + row * pitch
        for target, source in ((dkeys + width, dy + row * width), (dkeys, q + row * width)):
            for low in range(0, width, size):
                for at in range(low & -LANES, low + size, LANES):
                    inside = between(low - at, low + size - at)
                    for step in range(span.tokens):
                        store(panel + step * LANES, load(source + step * span.rows * width + at) * inside)
                    add_products(target + at, 2 * width, scores, span.rows * pitch, panel, count, span.tokens)
                scores += room

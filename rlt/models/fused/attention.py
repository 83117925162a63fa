"""Attention kernels: one query for each row, over `count` entries of keys and values, `2 * width` apart.

A head need not start or end on a vector, so it visits each vector that it touches, under a mask. Each phase
runs for all heads before the next begins, so that the CPU overlaps their chains of dependent instructions.
`scores` is scratch, with room for `2 * heads` lists of `count`, rounded up to whole vectors.
"""

from typing import Any

import numpy as np

from rlt.models.fused.kernels import bump, clear
from rlt.models.fused.vectors import (
    LANES,
    between,
    exp,
    fold,
    kernel,
    largest,
    load,
    maximum,
    scalar,
    splat,
    store,
    total,
)


@kernel
def _four(query: Any, entry: int, stride: int, left: int) -> Any:
    """Products with four entries, each summed down to four lanes. Past the end, the last entry repeats."""
    if left <= 0:
        return splat(0)
    last = (left - 1) * stride
    near = fold(query * load(entry), query * load(entry + min(stride, last)))
    far = fold(query * load(entry + min(2 * stride, last)), query * load(entry + min(3 * stride, last)))
    return fold(near, far)


@kernel
def _dots(scores: int, room: int, query: int, entries: int, count: int, width: int, size: int, scale: float) -> None:
    """scores[head, j] = scale * query[head] . entries[j, head]"""
    stride = 2 * width
    for low in range(0, width, size):
        for at in range(low & -LANES, low + size, LANES):
            part = load(query + at) * (between(low - at, low + size - at) * scale)
            for j in range(0, count, LANES):
                entry, left = entries + j * stride + at, count - j
                near = fold(_four(part, entry, stride, left), _four(part, entry + 4 * stride, stride, left - 4))
                far = splat(0)
                if left > 8:
                    third = _four(part, entry + 8 * stride, stride, left - 8)
                    far = fold(third, _four(part, entry + 12 * stride, stride, left - 12))
                sums = fold(near, far)
                store(scores + j, sums + load(scores + j) if at > low else sums)
        scores += room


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
def attend(y: int, q: int, keys: int, stride: int, count: int, heads: int, scores: int, rows: int, width: int) -> None:
    size, room = width // heads, (count + LANES - 1) & -LANES
    scale = np.float32(1 / np.sqrt(size))
    clear(y, rows * width)
    for row in range(0, rows * width, width):
        _dots(scores, room, q + row, keys, count, width, size, scale)
        _softmax(scores, room, count, heads)
        _gather(y + row, scores, room, keys + width, count, width, size)
        keys += stride


@kernel
def attend_backward(
    dy: int,
    dq: int,
    q: int,
    dkeys: int,
    keys: int,
    stride: int,
    count: int,
    heads: int,
    scores: int,
    rows: int,
    width: int,
) -> None:
    size, room = width // heads, (count + LANES - 1) & -LANES
    scale, dscores = np.float32(1 / np.sqrt(size)), scores + heads * room
    for row in range(0, rows * width, width):
        _dots(scores, room, q + row, keys, count, width, size, scale)
        _dots(dscores, room, dy + row, keys + width, count, width, size, scale)
        _softmax(scores, room, count, heads)
        for first in range(0, heads * room, room):
            sums = splat(0)
            for j in range(first, first + room, LANES):
                sums += load(scores + j) * load(dscores + j)
            mean = total(sums)
            for j in range(first, first + room, LANES):
                store(dscores + j, load(scores + j) * (load(dscores + j) - mean))
        _scatter(dkeys + width, scores, room, dy + row, count, width, size)
        _scatter(dkeys, dscores, room, q + row, count, width, size)
        _gather(dq + row, dscores, room, keys, count, width, size)
        keys += stride
        dkeys += stride

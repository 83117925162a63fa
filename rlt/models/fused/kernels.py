"""Kernels for the primitives other than attention, on `rows` contiguous rows of one token.

Arguments are addresses and sizes, and widths are multiples of 16. `d` before a name is its gradient. A
backward kernel adds to the gradients of its inputs, since a value may have several readers.
"""

from typing import Any

import numpy as np

from rlt.models.fused.vectors import (
    LANES,
    PANEL,
    exp,
    gather,
    kernel,
    load,
    load_panel,
    prefetch,
    scalar,
    splat,
    splat_panel,
    store,
    store_panel,
    swap_pairs,
    total,
)

BLOCK = 4  # rows of a matmul that share each loaded weight; buffers have room for a whole last block


def _panels(name: str, lanes: int, read: Any, write: Any, fill: Any) -> Any:
    def multiply(
        c: int,
        onto: int,
        a: int,
        down: int,
        across: int,
        b: int,
        m: int,
        n: int,
        k: int,
        first: int,
        ahead: int,
        pace: int,
    ) -> None:
        for column in range(first, n - lanes + 1, lanes):
            for row in range(0, m, BLOCK):
                at = row * n + column
                c0 = c1 = c2 = c3 = fill(0)
                if onto:
                    c0, c1 = read(onto + at), read(onto + at + n)
                    c2, c3 = read(onto + at + 2 * n), read(onto + at + 3 * n)
                left, right = a + row * down, b + column
                for _ in range(k):
                    panel = read(right)
                    c0 += panel * scalar(left)
                    c1 += panel * scalar(left + down)
                    c2 += panel * scalar(left + 2 * down)
                    c3 += panel * scalar(left + 3 * down)
                    prefetch(ahead)
                    ahead += pace
                    left += across
                    right += n
                write(c + at, c0)
                write(c + at + n, c1)
                write(c + at + 2 * n, c2)
                write(c + at + 3 * n, c3)

    # Numba tells functions of one name apart by a count that each process keeps. Code that two processes cached
    # could then have one symbol for both panels, and a third would run the wrong one.
    multiply.__qualname__ = name
    return kernel(multiply)


_wide = _panels("_wide", PANEL, load_panel, store_panel, splat_panel)
_narrow = _panels("_narrow", LANES, load, store, splat)


@kernel
def matmul(
    c: int, onto: int, a: int, down: int, across: int, b: int, m: int, n: int, k: int, ahead: int, pace: int
) -> None:
    """c[m, n] = onto[m, n] + a[m, k] @ b[k, n]. `a` has the strides (down, across); `onto` may be 0.

    Frames outgrow the cache, so each turn of the inner loop also prefetches, from `ahead` on, `pace` further.
    """
    _wide(c, onto, a, down, across, b, m, n, k, np.int64(0), ahead, pace)
    _narrow(c, onto, a, down, across, b, m, n, k, n - n % PANEL, ahead, pace)


@kernel
def clear(target: int, size: int) -> None:
    for at in range(0, size, LANES):
        store(target + at, splat(0))


@kernel
def copy(target: int, target_stride: int, source: int, source_stride: int, rows: int, width: int) -> None:
    for row in range(rows):
        for at in range(0, width, LANES):
            store(target + row * target_stride + at, load(source + row * source_stride + at))


@kernel
def transpose(target: int, source: int, rows: int, columns: int) -> None:
    for row in range(0, rows, LANES):
        for column in range(columns):
            store(target + column * rows + row, gather(source + row * columns + column, columns))


@kernel
def add(target: int, target_stride: int, source: int, source_stride: int, rows: int, width: int) -> None:
    for row in range(rows):
        for at in range(0, width, LANES):
            bump(target + row * target_stride + at, load(source + row * source_stride + at))


@kernel
def bump(target: int, value: Any) -> None:
    store(target, load(target) + value)


@kernel
def _dot(first: int, second: int, width: int) -> float:
    sums = splat(0)
    for at in range(0, width, LANES):
        sums += load(first + at) * load(second + at)
    return total(sums)


@kernel
def _inverse_rms(x: int, width: int, eps: float) -> Any:
    return np.float32(1) / np.sqrt(_dot(x, x, width) / np.float32(width) + eps)


@kernel
def _sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(0 - x))


@kernel
def rms_norm(y: int, x: int, gain: int, eps: float, rows: int, width: int) -> None:
    for row in range(0, rows * width, width):
        scale = _inverse_rms(x + row, width, eps)
        for at in range(0, width, LANES):
            store(y + row + at, load(x + row + at) * scale * load(gain + at))


@kernel
def rms_norm_backward(
    dy: int, y: int, dx: int, x: int, dgain: int, gain: int, eps: float, rows: int, width: int
) -> None:
    for row in range(0, rows * width, width):
        scale = _inverse_rms(x + row, width, eps)
        along = _dot(dy + row, y + row, width) / np.float32(width)
        for at in range(0, width, LANES):
            upstream, unit = load(dy + row + at), load(x + row + at) * scale
            bump(dx + row + at, (upstream * load(gain + at) - unit * along) * scale)
            bump(dgain + at, upstream * unit)


@kernel
def swiglu(y: int, x: int, rows: int, width: int) -> None:
    for row in range(0, rows * width, width):
        for at in range(0, width, LANES):
            gate = load(x + 2 * row + at)
            store(y + row + at, gate * _sigmoid(gate) * load(x + 2 * row + width + at))


@kernel
def swiglu_backward(dy: int, dx: int, x: int, rows: int, width: int) -> None:
    for row in range(0, rows * width, width):
        for at in range(0, width, LANES):
            gate, value = load(x + 2 * row + at), load(x + 2 * row + width + at)
            opening = _sigmoid(gate)
            upstream = load(dy + row + at) * opening
            bump(dx + 2 * row + at, upstream * value * (1 + gate * (1 - opening)))
            bump(dx + 2 * row + width + at, upstream * gate)


@kernel
def gated_add(y: int, x: int, value: int, gate: int, bias: int, scale: float, rows: int, width: int) -> None:
    for row in range(0, rows * width, width):
        for at in range(0, width, LANES):
            opening = _sigmoid(load(gate + row + at) + load(bias + at))
            store(y + row + at, load(x + row + at) + opening * scale * load(value + row + at))


@kernel
def gated_add_backward(
    dy: int,
    dx: int,
    dvalue: int,
    value: int,
    dgate: int,
    gate: int,
    dbias: int,
    bias: int,
    scale: float,
    rows: int,
    width: int,
) -> None:
    for row in range(0, rows * width, width):
        for at in range(0, width, LANES):
            upstream, opening = load(dy + row + at), _sigmoid(load(gate + row + at) + load(bias + at))
            passed = upstream * opening * scale
            opened = passed * load(value + row + at) * (1 - opening)
            bump(dx + row + at, upstream)
            bump(dvalue + row + at, passed)
            bump(dgate + row + at, opened)
            bump(dbias + at, opened)


@kernel
def rope(y: int, x: int, table: int, rows: int, width: int) -> None:
    """`table` is this token's cosines and then its signed sines, `width` of each."""
    for row in range(0, rows * width, width):
        for at in range(0, width, LANES):
            value = load(x + row + at)
            store(y + row + at, value * load(table + at) + swap_pairs(value) * load(table + width + at))


@kernel
def rope_backward(dy: int, dx: int, table: int, rows: int, width: int) -> None:
    for row in range(0, rows * width, width):
        for at in range(0, width, LANES):
            upstream = load(dy + row + at)
            bump(dx + row + at, upstream * load(table + at) - swap_pairs(upstream) * load(table + width + at))

"""Kernels for the primitives other than matmuls and attention, on `rows` contiguous rows.

Arguments are addresses and sizes, and widths are multiples of 16. `d` before a name is its gradient. A
backward kernel adds to the gradients of its inputs, since a value may have several readers.
"""

from typing import Any

import numpy as np

from rlt.models.fused.vectors import LANES, exp, kernel, load, splat, store, swap_pairs, total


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

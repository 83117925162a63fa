"""Matrix products. Each result is one chain of multiply-adds in the order of `k`, however the work is cut up.

The right side is packed first: cut into panels of columns, each of which lies in one piece as [k, columns].
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rlt.models.fused import vectors
from rlt.models.fused.kernels import copy
from rlt.models.fused.vectors import BLOCK, FLOAT, LANES, PANEL, kernel, operation

DEPTH = 512  # of `k` at a time, so that both sides stay in cache
SOON = 2048  # floats; a panel is prefetched this far ahead, since wide models' weights outgrow the cache
LANE_VECTOR = vectors.NARROW.llvm


def _block(rows: int, columns: int) -> Any:
    """c[rows, columns] = onto + a[rows, k] @ panel, with the sums in registers. `c` and `onto` have the stride `n`."""
    kind = ir.VectorType(FLOAT, columns)

    @operation(types.void, *[types.intp] * 10)
    def multiply(builder: Any, *arguments: Any) -> None:
        c, onto, n, a, down, across, panel, k, ahead, pace = arguments

        def at(start: Any, stride: Any, steps: Any) -> Any:
            return builder.add(start, builder.mul(stride, n.type(steps) if isinstance(steps, int) else steps))

        sums = [cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for _ in range(rows)]
        with builder.if_then(cgutils.is_not_null(builder, onto)):
            for row, slot in enumerate(sums):
                builder.store(vectors.read(builder, at(onto, n, row), kind), slot)
        with cgutils.for_range(builder, k) as loop:
            right = at(panel, loop.index, columns)
            weights, left = vectors.read(builder, right, kind), at(a, across, loop.index)
            for row, slot in enumerate(sums):
                number = vectors.spread(builder, vectors.read(builder, at(left, down, row), FLOAT), columns)
                builder.store(vectors.fma(builder, weights, number, builder.load(slot)), slot)
            for line in range(0, columns, LANES):
                vectors.fetch(builder, builder.add(right, n.type(SOON + line)))
            vectors.fetch(builder, at(ahead, pace, loop.index))
        for row, slot in enumerate(sums):
            vectors.write(builder, at(c, n, row), builder.load(slot))

    return multiply


_wide_block, _wide_four, _wide_row = (_block(rows, PANEL) for rows in (BLOCK, 4, 1))
_narrow_block, _narrow_row = (_block(rows, LANES) for rows in (BLOCK, 1))


@kernel
def matmul(
    c: int, onto: int, a: int, down: int, across: int, b: int, m: int, n: int, k: int, ahead: int, span: int
) -> None:
    """c[m, n] = onto[m, n] + a[m, k] @ b[k, n]. `a` has the strides (down, across), `b` is packed, `onto` may be 0.

    Frames outgrow the cache, so meanwhile it prefetches about `span` floats from `ahead` on.
    """
    turns = (m + BLOCK - 1) // BLOCK * ((n + PANEL - 1) // PANEL) * k
    pace = min(LANES, (span + turns - 1) // turns)
    for first in range(0, k, DEPTH):
        depth, column = min(DEPTH, k - first), 0
        while column < n:
            wide, row = n - column >= PANEL, 0
            columns = PANEL if wide else LANES
            panel = b + column * k + first * columns
            while row < m:
                at, left = row * n + column, a + row * down + first * across
                start = onto + at if onto else 0
                if m - row >= BLOCK:
                    if wide:
                        _wide_block(c + at, start, n, left, down, across, panel, depth, ahead, pace)
                    else:
                        _narrow_block(c + at, start, n, left, down, across, panel, depth, ahead, pace)
                    row += BLOCK
                elif wide and m - row >= 4:
                    _wide_four(c + at, start, n, left, down, across, panel, depth, ahead, pace)
                    row += 4
                else:
                    if wide:
                        _wide_row(c + at, start, n, left, down, across, panel, depth, ahead, pace)
                    else:
                        _narrow_row(c + at, start, n, left, down, across, panel, depth, ahead, pace)
                    row += 1
                ahead += pace * depth
            column += columns
        onto = c


@kernel
def add_products(c: int, stride: int, a: int, across: int, panel: int, m: int, k: int) -> None:
    """c[m, 16] += a[k, m].T @ panel[k, 16], where the rows of `c` and of `a` have these strides."""
    whole = m - m % BLOCK
    for row in range(0, whole, BLOCK):
        _narrow_block(c + row * stride, c + row * stride, stride, a + row, 1, across, panel, k, c, 0)
    for row in range(whole, m):
        _narrow_row(c + row * stride, c + row * stride, stride, a + row, 1, across, panel, k, c, 0)


@kernel
def pack(target: int, b: int, k: int, n: int, used: int) -> None:
    """Of b[k, n], only `used` rows exist. The last of them stands for the others."""
    whole = n - n % PANEL
    for row in range(k):
        source = b + min(row, used - 1) * n
        for column in range(0, whole, PANEL):
            for at in range(0, PANEL, LANES):
                vectors.store(target + column * k + row * PANEL + at, vectors.load(source + column + at))
        for column in range(whole, n, LANES):
            vectors.store(target + column * k + row * LANES, vectors.load(source + column))


def _turned(builder: Any, address: Any, stride: Any, left: Any) -> list[Any]:
    """The columns of a square of 16 rows. Each round swaps one bit of the row's number with that of the lane's."""
    rows = [
        vectors.read(builder, start, LANE_VECTOR) for start in vectors.starts(builder, address, stride, left, LANES)
    ]
    for bit in (1, 2, 4, 8):
        lower = [lane - bit + LANES if lane & bit else lane for lane in range(LANES)]
        upper = [lane + LANES if lane & bit else lane + bit for lane in range(LANES)]
        rows = [
            vectors.shuffle(builder, rows[row & ~bit], rows[row | bit], upper if row & bit else lower)
            for row in range(LANES)
        ]
    return rows


@operation(types.void, *[types.intp] * 5)
def _transpose_square(builder: Any, target: Any, target_stride: Any, source: Any, stride: Any, left: Any) -> None:
    for column in _turned(builder, source, stride, left):
        vectors.write(builder, target, column)
        target = builder.add(target, target_stride)


@operation(vectors.NARROW, vectors.NARROW, *[types.intp] * 4)
def _add_square(builder: Any, sums: Any, x: Any, weights: Any, stride: Any, left: Any) -> Any:
    for index, column in enumerate(_turned(builder, weights, stride, left)):
        number = vectors.read(builder, builder.add(x, x.type(index)), FLOAT)
        sums = vectors.fma(builder, column, vectors.spread(builder, number), sums)
    return sums


@kernel
def pack_transposed(target: int, weight: int, used: int, k: int) -> None:
    """What `pack` makes of weight[used, k].T, padded to whole vectors."""
    n = (used + LANES - 1) & -LANES
    for column in range(0, n, LANES):
        columns = PANEL if column < n - n % PANEL else LANES
        inside = column % columns
        panel = target + (column - inside) * k + inside
        for row in range(0, k, LANES):
            _transpose_square(panel + row * columns, columns, weight + column * k + row, k, used - column)


@kernel
def matmul_unpacked(c: int, onto: int, a: int, weight: int, m: int, used: int, k: int) -> None:
    """c[m, n] = onto[m, n] + a[m, k] @ weight[used, k].T, for so few rows that packing would not pay."""
    n = (used + LANES - 1) & -LANES
    for column in range(0, n, LANES):
        for row in range(m):
            sums = vectors.load(onto + row * n + column) if onto else vectors.splat(0)
            for first in range(0, k, LANES):
                sums = _add_square(sums, a + row * k + first, weight + column * k + first, k, used - column)
                for line in range(LANES):  # the next 16 rows of the weight, in the order that they lie in
                    vectors.prefetch(weight + (column + LANES) * k + (first + line) * LANES)
            vectors.store(c + row * n + column, sums)


@kernel
def add_outer_products(dweight: int, dy: int, x: int, rows: int, width: int, inner: int, scratch: int) -> None:
    """dweight[width, inner] += dy[rows, width].T @ x[rows, inner]. `scratch` holds rows * (inner + 16) floats."""
    strip, lanes = scratch + rows * inner, np.int64(LANES)
    pack(scratch, x, rows, inner, rows)
    for first in range(0, width, LANES):
        copy(strip, lanes, dy + first, width, rows, lanes)
        target, size = dweight + first * inner, LANES * inner
        matmul(target, target, strip, np.int64(1), lanes, scratch, lanes, inner, rows, target + size, size)

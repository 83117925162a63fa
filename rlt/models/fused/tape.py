"""Recording: a cell runs once on symbols, and each primitive becomes an instruction for the machine."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from rlt.models.fused.vectors import LANES
from rlt.models.primitives import EPSILON, rotation

READ, NEWEST, WRITE, NORM, LINEAR, SWIGLU, GATED_ADD, ROPE, ATTEND = range(9)

INSTRUCTION = np.dtype(
    [
        ("code", np.int64),
        ("y", np.int64),  # where the result and up to three inputs start, in a row of the token's frame
        ("x", np.int64),
        ("second", np.int64),
        ("third", np.int64),
        ("width", np.int64),
        ("x_width", np.int64),
        ("weight", np.int64),  # the address of a parameter, and where its gradient starts
        ("gradient", np.int64),
        ("table", np.int64),  # the address of a transposed weight, or of RoPE's angles
        ("history", np.int64),
        ("heads", np.int64),
        ("window", np.int64),
        ("number", np.float32),
    ],
    align=True,
)


class Unsupported(Exception):
    """The cell has a size or a weight that the kernels do not take, so it must run in plain torch."""


@dataclass(slots=True)
class Value:
    """Stands for one token's [batch, width] tensor."""

    tape: "Tape"
    start: int
    width: int


@dataclass(slots=True)
class Past:
    """Stands for a history."""

    tape: "Tape"
    index: int
    width: int
    extended: bool = False
    kept: int | None = None


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() // 4


def fusable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32 and tensor.shape[-1] % LANES == 0


class Tape:
    """Has a method for each primitive, which checks its shapes and lays its result out in the frame."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.instructions: list[tuple] = []
        self.frame = 0  # floats that one row needs for all of a token's values
        self.heads = 1
        self.weights: list[Tensor] = []
        self.gradients = 0  # floats in all the weights
        self.tables: list[Tensor] = []  # held here, since instructions have only their addresses

    def read(self, inputs: Past) -> Value:
        return self._record(READ, inputs.width, history=inputs.index)

    def newest(self, history: Past) -> Value:
        _require(not history.extended, "newest reads a history before it is extended")
        return self._record(NEWEST, history.width, history=history.index)

    def extend(self, history: Past, new: Value) -> Past:
        _require(new.width == history.width and not history.extended, "a history takes one entry of its width")
        self._record(WRITE, 0, new, history=history.index)
        return replace(history, extended=True)

    def keep(self, history: Past, count: int | None) -> Past:
        return replace(history, kept=count)

    def rms_norm(self, x: Value, gain: Tensor, eps: float = EPSILON) -> Value:
        _require(gain.shape == (x.width,), "a gain has its input's width")
        return self._record(NORM, x.width, x, weight=gain, number=eps)

    def linear(self, x: Value, weight: Tensor, onto: Value | None = None) -> Value:
        width, inner = weight.shape
        _require(inner == x.width and (onto is None or onto.width == width), "a weight fits its input and residual")
        return self._record(LINEAR, width, x, onto, weight=weight, table=weight.detach().T.contiguous())

    def swiglu(self, x: Value) -> Value:
        return self._record(SWIGLU, x.width // 2, x)

    def gated_add(self, x: Value, value: Value, gate: Value, bias: Tensor, scale: float) -> Value:
        _require(x.width == value.width == gate.width == bias.numel(), "a gate's parts have one width")
        return self._record(GATED_ADD, x.width, x, value, gate, weight=bias, number=scale)

    def rope(self, x: Value, position: int, width: int, heads: int) -> Value:
        return self._record(ROPE, x.width, x, table=_angles(position, self.length, width, heads, x.width))

    def attend(self, queries: Value, history: Past, heads: int, window: int | None) -> Value:
        fits = history.width == 2 * queries.width and queries.width % heads == 0
        _require(fits and history.extended, "a history holds keys and values, up to the query's own")
        self.heads = max(self.heads, heads)
        return self._record(ATTEND, queries.width, queries, history=history.index, heads=heads, window=window)

    def _record(
        self,
        code: int,
        width: int,
        *inputs: Value | None,
        weight: Tensor | None = None,
        table: Tensor | None = None,
        history: int = 0,
        heads: int = 0,
        window: int | None = None,
        number: float = 0,
    ) -> Value:
        if width % LANES or not (weight is None or (fusable(weight) and weight.is_contiguous())):
            raise Unsupported
        x, second, third = [-1 if value is None else value.start for value in inputs] + [-1] * (3 - len(inputs))
        x_width = inputs[0].width if inputs and inputs[0] else 0
        where = [
            0 if weight is None else address(weight),
            self.gradients,
            0 if table is None else address(table),
        ]
        self.instructions.append(
            (code, self.frame, x, second, third, width, x_width, *where, history, heads, window or 0, number)
        )
        if weight is not None:
            self.weights.append(weight)
            self.gradients += weight.numel()
        if table is not None:
            self.tables.append(table)
        self.frame += width
        return Value(self, self.frame - width, width)


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise ValueError(f"the state or the weights do not fit this model: {rule}")


@lru_cache(maxsize=128)
def _angles(position: int, length: int, width: int, heads: int, whole: int) -> Tensor:
    """[length, 2, whole]: cosines and signed sines, which leave the features past `width` alone."""
    table = torch.zeros(length, 2, whole, dtype=torch.float32)
    table[:, 0] = 1
    turns = rotation(torch.arange(position, position + length), width // heads)
    table[..., :width] = torch.stack(turns, dim=1).repeat(1, 1, heads)
    return table

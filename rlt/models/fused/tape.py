"""Recording: a cell runs once on symbols, and each primitive becomes an instruction for the machine.

The machine goes token by token and keeps each history whole, where plain torch goes chunk by chunk and cuts
them. A use of the primitives in which the two could differ is refused.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from rlt.backend import Unsure
from rlt.models.fused.vectors import LANES
from rlt.models.primitives import EPSILON, Cell, rope_table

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
        ("weight", np.int64),  # the address of a parameter, and where its gradient and its transpose start
        ("gradient", np.int64),
        ("table", np.int64),  # the address of RoPE's angles
        ("history", np.int64),
        ("heads", np.int64),
        ("window", np.int64),
        ("number", np.float32),
    ],
    align=True,
)


class Symbol:
    """Stands for something that differs from token to token, so no branch may depend on it."""

    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        raise Unsure("a layer branches on the position or on its input")

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __format__ = __repr__ = _refuse


@dataclass(slots=True, eq=False, repr=False)
class Value(Symbol):
    """Stands for one token's [batch, width] tensor."""

    tape: "Tape"
    start: int
    width: int
    sources: int  # a bit for each history and each weight that it was computed from
    each_token: bool  # false for what comes from `newest` alone, which a whole chunk shares


@dataclass(slots=True, eq=False, repr=False)
class Past(Symbol):
    """Stands for a history."""

    tape: "Tape"
    index: int
    width: int
    extended: bool = False
    kept: int | None = None


def address(tensor: Tensor) -> int:
    return tensor.data_ptr() // 4


def require_fusable(tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.dtype != torch.float32:
        raise Unsure("the kernels take only ordinary float32 tensors")
    width = tensor.shape[-1]
    if width % LANES or not width:
        raise Unsure(f"a width of {width} is not a multiple of {LANES}")


class Tape:
    """Has a method for each primitive, which checks its arguments and lays its result out in the frame.

    History 0 is the scan's inputs, and the last one is its outputs. The cell's own lie between them.
    """

    def __init__(self, cell: Cell, inputs: Tensor, histories: Sequence[Tensor], position: int) -> None:
        self.length, self.position = inputs.shape[1], position
        self.instructions: list[tuple] = []
        self.calls: list[tuple[Callable, tuple, dict, Symbol]] = []
        self.frame = 0  # floats that one row needs for all of a token's values
        self.heads = 1
        self.weights: list[Tensor] = []
        self.gradients = 0  # floats in all the weights
        self.layouts: list[tuple] = []  # the shape, strides and start of each weight among those
        self.memory: list[Tensor] = []  # held here, since instructions have only addresses
        self.written: dict[int, int] = {}  # for each extended history, the sources of its new entries
        self.reach = [0.0] * (len(histories) + 2)  # how many earlier entries of each history a token reads
        self.lengths = [0, *(history.shape[1] for history in histories)]

        self.handle = weakref.proxy(self)  # for symbols; a cycle would keep the tables until the next collection
        self.now = Symbol()
        self.input = self._emit(READ, inputs.shape[2], history=0)
        self.pasts = [Past(self.handle, index, history.shape[2]) for index, history in enumerate(histories, 1)]
        try:
            results: Any = cell(self.input, list(self.pasts), self.now)  # type: ignore[arg-type]
            self.output: Value = results[0]
            self.carried: list[Past] = list(results[1])
            self._close()
        except Unsure:
            raise
        except Exception as error:  # the cell is pure, so no harm is done, and plain torch shows any real mistake
            raise Unsure("a layer uses an operation that is not a primitive") from error

    def _close(self) -> None:
        _require(len(self.carried) == len(self.pasts), "a cell gives each history back")
        for index, past in enumerate(self.carried, 1):
            _require(past.index == index and past.extended, "a cell gives each history back extended, in order")
            _require(past.kept is None or past.kept >= self.reach[index], "a history keeps all that is read of it")
        self.extend(Past(self.handle, len(self.pasts) + 1, self.output.width), self.output)

    def record(self, primitive: Callable, args: tuple, kwargs: dict) -> Symbol:
        result = getattr(self, primitive.__name__)(*args, **kwargs)
        self.calls.append((primitive, args, kwargs, result))
        return result

    def newest(self, history: Past) -> Value:
        _require(not history.extended and self.lengths[history.index] > 0, "newest reads an earlier entry")
        self.reach[history.index] = max(self.reach[history.index], 1)
        return self._emit(NEWEST, history.width, history=history.index)

    def extend(self, history: Past, new: Value) -> Past:
        _require(history.index not in self.written, "a history is extended once")
        _require(new.width == history.width and new.each_token, "a history takes one entry of its width a token")
        self._emit(WRITE, 0, new, history=history.index)
        self.written[history.index] = new.sources
        return Past(self.handle, history.index, history.width, extended=True)

    def keep(self, history: Past, count: int | None) -> Past:
        if count is None:
            return history
        _require(history.extended and type(count) is int and count >= 0, "a history is cut after it is extended")
        kept = count if history.kept is None else min(count, history.kept)
        return Past(self.handle, history.index, history.width, extended=True, kept=kept)

    def rms_norm(self, x: Value, gain: Tensor, eps: float = EPSILON) -> Value:
        _require(gain.shape == (x.width,), "a gain has its input's width")
        return self._emit(NORM, x.width, x, weight=gain, number=eps)

    def linear(self, x: Value, weight: Tensor, onto: Value | None = None) -> Value:
        width, inner = weight.shape
        _require(inner == x.width and (onto is None or onto.width == width), "a weight fits its input and residual")
        if onto is None:
            return self._emit(LINEAR, width, x, weight=weight)
        return self._emit(LINEAR, width, x, onto, weight=weight)

    def swiglu(self, x: Value) -> Value:
        return self._emit(SWIGLU, x.width // 2, x)

    def gated_add(self, x: Value, value: Value, gate: Value, bias: Tensor, scale: float) -> Value:
        _require(value.width == gate.width == x.width and bias.shape == (x.width,), "a gate's parts have one width")
        return self._emit(GATED_ADD, x.width, x, value, gate, weight=bias, number=scale)

    def rope(self, x: Value, position: Symbol, width: int, heads: int) -> Value:
        _require(position is self.now and x.each_token, "RoPE turns each token by its own position")
        _require(0 < width <= x.width and heads > 0 and width % (2 * heads) == 0, "RoPE's heads have an even width")
        return self._emit(ROPE, x.width, x, table=_angles(self.position, self.length, width, heads, x.width))

    def attend(self, queries: Value, history: Past, heads: int, window: int | None) -> Value:
        _require(history.width == 2 * queries.width, "a history holds keys and values")
        _require(type(heads) is int and heads > 0 and queries.width % heads == 0, "heads divide the width")
        _require(window is None or (type(window) is int and 0 < window < 2**62), "a window is a count")
        whole = history.extended and history.kept is None and queries.each_token
        _require(whole, "each token attends to a whole history, up to its own entry")
        self.heads = max(self.heads, heads)
        self.reach[history.index] = max(self.reach[history.index], np.inf if window is None else window - 1)
        return self._emit(ATTEND, queries.width, queries, history=history.index, heads=heads, window=window)

    def _emit(
        self,
        code: int,
        width: int,
        *inputs: Value,
        weight: Tensor | None = None,
        table: Tensor | None = None,
        history: int = 0,
        heads: int = 0,
        window: int | None = None,
        number: float = 0,
    ) -> Value:
        if width % LANES:
            raise Unsure(f"a width of {width} is not a multiple of {LANES}")
        _require(type(number) in (int, float), "a scale is a number")
        starts, sources, each_token = [-1, -1, -1], 0, code == READ
        for index, value in enumerate(inputs):
            starts[index] = value.start
            sources |= value.sources
            each_token |= value.each_token
        if code in (READ, NEWEST, ATTEND):
            sources |= 1 << history
        where = [0, self.gradients, 0]
        if weight is not None:
            require_fusable(weight)
            held = weight.data.contiguous()  # a hold of our own, since `weight.data` may be replaced
            sources |= 1 << (len(self.reach) + len(self.weights))
            self.weights.append(weight)
            self.memory.append(held)
            self.layouts.append((held.shape, held.stride(), self.gradients))
            self.gradients += held.numel()
            where[0] = address(held)
        if table is not None:
            self.memory.append(table)
            where[2] = address(table)
        x_width = inputs[0].width if inputs else 0
        self.instructions.append(
            (code, self.frame, *starts, width, x_width, *where, history, heads, window or 0, number)
        )
        self.frame += width
        return Value(self.handle, self.frame - width, width, sources, each_token)

    def reached_from(self, histories: Sequence[int]) -> list[bool]:
        """For each history and then each weight, whether a gradient on these histories reaches it."""
        reached, before = sum(1 << index for index in histories), 0
        while reached != before:
            before = reached
            for index, sources in self.written.items():
                if reached >> index & 1:
                    reached |= sources
        return [bool(reached >> bit & 1) for bit in range(len(self.reach) + len(self.weights))]

    def as_cell(self, weights: Sequence[Tensor]) -> Cell:
        """What was recorded, in plain torch, on these stand-ins for `self.weights`. It keeps histories whole."""

        def cell(inputs: Tensor, histories: Sequence[Tensor], position: int) -> tuple[Tensor, list[Tensor]]:
            known: dict[int, Any] = {id(self.input): inputs, id(self.now): position}
            known.update(zip(map(id, self.pasts), histories, strict=True))
            stand_ins = iter(weights)

            def real(argument: Any) -> Any:
                if isinstance(argument, Symbol):
                    return known[id(argument)]
                return next(stand_ins) if isinstance(argument, Tensor) else argument

            for primitive, args, kwargs, result in self.calls:
                if primitive.__name__ == "keep":
                    known[id(result)] = real(args[0])
                else:
                    known[id(result)] = primitive(*map(real, args), **{k: real(v) for k, v in kwargs.items()})
            return real(self.output), [real(past) for past in self.carried]

        return cell


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise Unsure(f"the kernels need that {rule}")


@lru_cache(maxsize=128)
def _angles(position: int, length: int, width: int, heads: int, whole: int) -> Tensor:
    """[length, 2, whole]: cosines and signed sines, which leave the features past `width` alone."""
    table = rope_table(position, position + length, width, heads, whole, torch.float32, torch.device("cpu"))
    return table.transpose(0, 1).contiguous()

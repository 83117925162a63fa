"""Recording: a cell runs once on symbols, and each primitive becomes an instruction for the machine.

The machine goes token by token and keeps each history whole, where plain torch goes chunk by chunk and cuts
them. A use of the primitives in which the two could differ is refused.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from rlt.backend import Unsure
from rlt.models.fused.layout import (
    ATTEND,
    ATTEND_LATEST,
    GATED_ADD,
    INSTRUCTION,
    LANES,
    LINEAR,
    NEWEST,
    NORM,
    READ,
    ROPE,
    SWIGLU,
    WRITE,
)
from rlt.models.primitives import EPSILON, Cell, rope_table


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
    used: int  # of the width; the rest is padding

    @property
    def is_padded(self) -> bool:
        return self.used != self.width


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
    _require_whole_vectors(tensor.shape[-1])


def _require_whole_vectors(width: int) -> None:
    if width % LANES or not width:
        raise Unsure(f"a width of {width} is not a multiple of {LANES}")


class Tape:
    """Has a method for each primitive, which checks its arguments and lays its result out in the frame.

    History 0 is the scan's inputs, and the last one is its outputs. The cell's own lie between them.
    """

    def __init__(self, cell: Cell, width: int, pasts: Sequence[tuple[int, bool]], positions: range) -> None:
        """`pasts` gives each history's width, and whether it has entries. The tape serves at these `positions`."""
        self.positions = positions
        self.instructions: list[tuple] = []
        self.calls: list[tuple[Callable, tuple, dict, Symbol]] = []
        self.frame = 0  # floats that one row needs for all of a token's values
        self.heads = 1
        self.weights: list[Tensor] = []
        self.gradients = 0  # floats in all the weights
        self.layouts: list[tuple] = []  # the shape, strides and start of each weight among those
        self.held: list[Tensor] = []  # each weight's memory, since instructions have only addresses
        self.tables: list[Tensor] = []
        self.written: dict[int, int] = {}  # for each extended history, the sources of its new entries
        self.reach = [0.0] * (len(pasts) + 2)  # how many earlier entries of each history a token reads
        self.has_entries = [False, *(filled for _, filled in pasts)]

        self.handle = weakref.proxy(self)  # for symbols; a cycle would keep the tables until the next collection
        self.now = Symbol()
        self.input = self._emit(READ, width, history=0)
        self.pasts = [Past(self.handle, index, past[0]) for index, past in enumerate(pasts, 1)]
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
        padded = replace(self.output, used=self.output.width)
        self.extend(Past(self.handle, len(self.pasts) + 1, padded.width), padded)
        self.program = np.array(self.instructions, INSTRUCTION)
        self.widest = int(self.program["x_width"].max())
        codes = self.program["code"].tolist()
        self.loop = codes.index(NEWEST) if NEWEST in codes else len(codes)
        with torch._C.DisableTorchFunction():
            self.addresses = list(map(Tensor.data_ptr, self.held))

    def has_the_same_weights(self) -> bool:
        """Whether each weight still lies where the instructions read it. Its numbers may have changed."""
        return (
            list(map(Tensor.data_ptr, self.weights)) == self.addresses
            and all(map(Tensor.is_set_to, self.weights, self.held))
            and set(map(attrgetter("dtype"), self.weights)) <= {torch.float32}
        )

    def has_lost_memory(self) -> bool:
        """`share_memory_` moves a weight from under our hold, and frees what the instructions read."""
        return list(map(Tensor.data_ptr, self.held)) != self.addresses

    def record(self, primitive: Callable, args: tuple, kwargs: dict) -> Symbol:
        with torch._C.DisableTorchFunction():  # so that a mode sees only what the cell itself does to tensors
            result = getattr(self, primitive.__name__)(*args, **kwargs)
        self.calls.append((primitive, args, kwargs, result))
        return result

    def newest(self, history: Past) -> Value:
        _require(not history.extended and self.has_entries[history.index], "newest reads an earlier entry")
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
        return self._emit(ROPE, x.width, x, table=_angles(self.positions, width, heads, x.width))

    def attend(self, queries: Value, history: Past, heads: int, window: int | None) -> Value:
        return self._attend(ATTEND, queries, history, heads, window)

    def attend_latest(self, queries: Value, history: Past, heads: int, window: int | None) -> Value:
        return self._attend(ATTEND_LATEST, queries, history, heads, window)

    def _attend(self, code: int, queries: Value, history: Past, heads: int, window: int | None) -> Value:
        _require(history.width == 2 * queries.width, "a history holds keys and values")
        _require(type(heads) is int and heads > 0 and queries.width % heads == 0, "heads divide the width")
        _require(window is None or (type(window) is int and 0 < window < 2**62), "a window is a count")
        whole = history.extended and history.kept is None and queries.each_token
        _require(whole, "each token attends to a whole history, up to its own entry")
        self.heads = max(self.heads, heads)
        self.reach[history.index] = max(self.reach[history.index], np.inf if window is None else window - 1)
        return self._emit(code, queries.width, queries, history=history.index, heads=heads, window=window)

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
        used, width = width, math.ceil(width / LANES) * LANES
        _require(type(number) in (int, float), "a scale is a number")
        if code not in (LINEAR, WRITE) or (code == LINEAR and (len(inputs) > 1 or not used)):
            _require_whole_vectors(used)
        starts, sources, each_token = [-1, -1, -1], 0, code == READ
        for index, value in enumerate(inputs):
            _require_whole_vectors(value.used)
            starts[index] = value.start
            sources |= value.sources
            each_token |= value.each_token
        if code in (READ, NEWEST, ATTEND, ATTEND_LATEST):
            sources |= 1 << history
        where = [0, self.gradients, 0]
        if weight is not None:
            require_fusable(weight)
            held = weight.data.contiguous()  # a hold of our own, since `weight.data` may be replaced
            sources |= 1 << (len(self.reach) + len(self.weights))
            self.weights.append(weight)
            self.held.append(held)
            self.layouts.append((held.shape, held.stride(), self.gradients))
            self.gradients += width * inputs[0].width if code == LINEAR else width
            where[0] = address(held)
        if table is not None:
            self.tables.append(table)
            where[2] = address(table)
        x_width = inputs[0].width if inputs else 0
        self.instructions.append(
            (
                code,
                self.frame if width else -1,
                *starts,
                width,
                x_width,
                used,
                *where,
                history,
                heads,
                window or 0,
                number,
                0,
                0,
                -1,
            )
        )
        self.frame += width
        return Value(self.handle, self.frame - width, width, sources, each_token, used)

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
def _angles(positions: range, width: int, heads: int, whole: int) -> Tensor:
    """[positions, 2, whole]: cosines and signed sines, which leave the features past `width` alone."""
    table = rope_table(positions.start, positions.stop, width, heads, whole, torch.float32, torch.device("cpu"))
    return table.transpose(0, 1).contiguous()

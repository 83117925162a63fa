"""Short float32 vectors for Numba. LLVM maps them to the registers that this CPU has.

An address here counts floats, not bytes: it is `tensor.data_ptr() // 4`. Nothing checks bounds, so the
tape checks every shape before a kernel runs.
"""

import operator
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rlt.models.fused.layout import LANES
from rlt.models.fused.target import FEATURES

# The rows and columns of a matmul's sums that stay in registers: 16 of AVX-512's 32, or 8 of AVX2's 16.
BLOCK, PANEL = (8, 32) if "+avx512f" in FEATURES else (4, LANES)

FLOAT, INT = ir.FloatType(), ir.IntType(32)

_OPTIONS: Any = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel: Callable[[Callable], Any] = njit(**_OPTIONS)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.llvm = ir.VectorType(FLOAT, lanes)
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, kind.llvm)


NARROW = Vector(LANES)


def operation(result: Any, *parameters: Any) -> Callable[[Callable], Any]:
    """Turn `emit(builder, *values)`, which writes LLVM instructions, into a function for kernels to call."""

    def define(emit: Callable) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is types.void else value

        typed = result(*parameters), codegen
        # Numba reads the number of arguments from the signature.
        names = ["context", *(f"argument{index}" for index in range(len(parameters)))]

        def typer(*_: Any) -> Any:
            return typed

        typer.__signature__ = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])  # type: ignore[attr-defined]
        return intrinsic(typer)

    return define


def _pointer(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.shl(address, address.type(2)), kind.as_pointer())


def shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(order)), list(order)))


def spread(builder: Any, value: Any, lanes: int = LANES) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    return shuffle(builder, builder.insert_element(empty, value, INT(0)), empty, [0] * lanes)


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(_pointer(builder, address, kind), align=4, typ=kind)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _pointer(builder, address, value.type), align=4)


def starts(builder: Any, first: Any, stride: Any, left: Any, count: int) -> list[Any]:
    """The addresses of `count` rows, of which only `left` exist. The last of those stands for the others."""
    found = [first]
    for index in map(first.type, range(1, count)):
        there = builder.icmp_signed("<", index, left)
        found.append(builder.select(there, builder.add(first, builder.mul(stride, index)), found[-1]))
    return found


def fma(builder: Any, first: Any, second: Any, onto: Any) -> Any:
    return builder.fadd(builder.fmul(first, second, flags=("contract",)), onto, flags=("contract",))


def fetch(builder: Any, address: Any) -> None:
    """Ask for a cache line ahead of its use. It is only a hint, so the address need not be valid."""
    pointer = _pointer(builder, address, FLOAT)
    signature = ir.FunctionType(ir.VoidType(), [pointer.type, INT, INT, INT])
    builder.call(
        cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0"), [pointer, INT(0), INT(2), INT(1)]
    )


load = operation(NARROW, types.intp)(lambda builder, at: read(builder, at, NARROW.llvm))
scalar = operation(types.float32, types.intp)(lambda builder, at: read(builder, at, FLOAT))
store = operation(types.void, types.intp, NARROW)(write)
splat = operation(NARROW, types.float32)(spread)
prefetch = operation(types.void, types.intp)(fetch)


@operation(types.voidptr, types.intp)
def pointer_to(builder: Any, address: Any) -> Any:
    return _pointer(builder, address, ir.IntType(8))


@operation(types.intp, types.intp)
def take_ticket(builder: Any, address: Any) -> Any:
    """The 64-bit counter at this address, which then grows by one. No two threads get the same number."""
    return builder.atomic_rmw("add", _pointer(builder, address, address.type), address.type(1), "monotonic")


def _arithmetic(operators: tuple[Any, ...], instruction: str) -> None:
    """An operator between a vector and a vector or a number. A product and a sum may fuse; nothing reorders."""

    def result(first: Any, second: Any) -> Any:
        return next((kind for kind in (first, second) if isinstance(kind, Vector)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = signature.return_type.lanes
        operands = [
            value
            if isinstance(kind, Vector)
            else spread(builder, context.cast(builder, value, kind, types.float32), lanes)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return getattr(builder, instruction)(*operands, flags=("contract",))

    for one in operators:
        type_callable(one)(lambda context: result)
        for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(one, *kinds)(lower)


_arithmetic((operator.add, operator.iadd), "fadd")
_arithmetic((operator.sub, operator.isub), "fsub")
_arithmetic((operator.mul, operator.imul), "fmul")
_arithmetic((operator.truediv,), "fdiv")


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", second, first), second, first)


def _across(combine: Callable) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        for distance in (8, 4, 2, 1):
            partners = [lane ^ distance for lane in range(LANES)]
            value = combine(builder, value, shuffle(builder, value, value, partners))
        return builder.extract_element(value, INT(0))

    return operation(types.float32, NARROW)(emit)


maximum = operation(NARROW, NARROW, NARROW)(_larger)
largest = _across(_larger)
total = _across(ir.IRBuilder.fadd)


def fold(builder: Any, first: Any, second: Any) -> Any:
    """Sums of adjacent lanes: those of `first` in the lower half, and those of `second` in the upper."""
    even, odd = (shuffle(builder, first, second, range(start, 2 * LANES, 2)) for start in (0, 1))
    return builder.fadd(even, odd)


@operation(NARROW, NARROW)
def swap_pairs(builder: Any, value: Any) -> Any:
    return shuffle(builder, value, value, [lane ^ 1 for lane in range(LANES)])


@operation(NARROW, types.intp, types.intp)
def between(builder: Any, low: Any, high: Any) -> Any:
    """1 in the lanes from `low` up to `high`, and 0 elsewhere."""
    lanes = ir.Constant(ir.VectorType(INT, LANES), list(range(LANES)))
    low, high = (spread(builder, builder.trunc(bound, INT)) for bound in (low, high))
    inside = builder.and_(builder.icmp_signed(">=", lanes, low), builder.icmp_signed("<", lanes, high))
    return builder.select(inside, spread(builder, FLOAT(1)), spread(builder, FLOAT(0)))


@operation(NARROW, NARROW)
def exp(builder: Any, x: Any) -> Any:
    """e^x to float32 rounding, as 2^n times a series. x is held within 60, so that no product is denormal."""

    def constant(value: float) -> Any:
        return spread(builder, FLOAT(value))

    for comparison, bound in ((">", 60.0), ("<", -60.0)):
        x = builder.select(builder.fcmp_ordered(comparison, x, constant(bound)), constant(bound), x)
    shift = constant(1.5 * 2**23 + 127)  # adding it leaves n + 127, the bits of 2^n, at the mantissa's end
    shifted = fma(builder, x, constant(1.4426950408889634), shift)
    n = builder.fsub(shifted, shift)
    rest = fma(
        builder, n, constant(2.12194440e-4), fma(builder, n, constant(-0.693359375), x)
    )  # x - n ln 2, in two exact parts
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = fma(builder, series, rest, constant(1 / factorial))
    bits = builder.shl(builder.bitcast(shifted, ir.VectorType(INT, LANES)), spread(builder, INT(23)))
    return builder.fmul(series, builder.bitcast(bits, x.type))

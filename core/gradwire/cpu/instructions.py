"""Prints a kernel's instructions for one vector of points."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from gradwire.cpu import transcendental
from gradwire.cpu.frame import LARGEST_SHUFFLED_STRIDE, TYPES, Frame, Point
from gradwire.dtypes import FLOAT16, UINT8, DType
from gradwire.lowering.kernels import Access, Instruction, Kernel, Store
from gradwire.native.builder import Variable
from gradwire.native.values import BIT, F16, F32, F64, I32, U16, Type, Value


def _by_kind(on_floats: str, on_signed: str, on_unsigned: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: x.intrinsic(
        {"f": on_floats, "i": on_signed, "u": on_unsigned}[x.type.kind], y
    )


def _quotient(x: Value, y: Value) -> Value:
    """Never traps: zero has been reported already, and INT64_MIN / -1 wraps."""
    negates = y.eq(-1) if x.type.kind == "i" else y.ne(y)
    y = (y.eq(0) | negates).choose(1, y)
    # Up to 32 bits the quotient is exact in float64, which has vector division.
    return negates.choose(-x, (x.to(F64) / y.to(F64)).to(x.type) if x.type.bits <= 32 else x / y)


def _truncate_mod(x: Value, y: Value) -> Value:
    return transcendental.fmod(x, y) if x.type.kind == "f" else x - _quotient(x, y) * y


def _pow(x: Value, y: Value) -> Value:
    if x.type.kind == "f":
        return transcendental.pow(x, y)
    x, y = x.matched(y.at_least(0))
    result, base, exponent = Variable(x.like(1)), Variable(x), Variable(y)
    with x.function.forever() as loop:
        loop.exit_if(~exponent.get().ne(0).any())
        result.set((exponent.get() & 1).ne(0).choose(result.get() * base.get(), result.get()))
        base.set(base.get() * base.get())
        exponent.set(exponent.get() >> 1)
    return result.get()


def _saturated(x: Value, type: Type) -> Value:
    bound = 2.0 ** (type.bits - 1)
    inside = (abs(x) < bound).choose(x, 0).to(type)
    return (x >= bound).choose(2 ** (type.bits - 1) - 1, (x <= -bound).choose(-int(bound), inside))


def _cast(x: Value, source: DType, to: DType) -> Value:
    if source == FLOAT16:
        x = x.view(F16).to(F32)
    if to == FLOAT16:
        return x.to(F16).view(U16)
    if x.type.kind == "f" and to.kind in "iu":
        x = _saturated(x, I32 if to == UINT8 else TYPES[to])
    return x.to(TYPES[to])


ELEMENTWISE: dict[str, Callable[..., Value] | None] = {
    "add": lambda x, y: x | y if x.type == BIT else x + y,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "maximum": _by_kind("maximum", "smax", "umax"),
    "minimum": _by_kind("minimum", "smin", "umin"),
    "quotient": _quotient,
    "truncate_mod": _truncate_mod,
    "pow": _pow,
    "copysign": lambda x, y: x.intrinsic("copysign", y),
    "equal": Value.eq,
    "not_equal": Value.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "where": Value.choose,
    **{
        name: operator.methodcaller("intrinsic", name)
        for name in ("sqrt", "floor", "ceil", "rint", "trunc")
    },
    **transcendental.FUNCTIONS,
    "cast": None,  # These two need more than their operands.
    "require": None,
}


def weight(kernel: Kernel) -> int:
    """About how many machine instructions the body takes."""
    heavy = (*transcendental.FUNCTIONS, "pow", "truncate_mod", "quotient")
    return sum(25 if one.op in heavy else one.op != "constant" for one in kernel.body)


def seconds(kernel: Kernel) -> float:
    """About how long a fast core takes. It decides what is shared, and never changes a result."""
    itemsize = max(one.dtype.itemsize for one in kernel.body)
    streams = sum(all(access.strides) for access in kernel.accesses())
    steps: float = max(weight(kernel), 5 * streams) + 3 * bool(kernel.axes)
    if product := kernel.product:
        steps += product.depth * (1 + 6 / kernel.shape[-2]) * max(16 / kernel.shape[-1], 1)
    return kernel.size * steps * itemsize * 2e-12


def _instruction(
    frame: Frame, body: Sequence[Instruction], one: Instruction, args: list[Value], point: Point
) -> Value:
    type = TYPES[one.dtype]
    match one.op:
        case "constant":
            number = np.frombuffer(one.detail, np.uint16 if one.dtype == FLOAT16 else one.dtype)
            return frame.function.constant(type, number.item())
        case "load" | "take":
            assert one.access
            return frame.load(one.access, point, *args)
        case "iota":
            assert one.access
            first = frame.function.index(frame.position(one.access, point)).to(type)
            stride = point.stride(one.access)
            return first + frame.steps(point, stride, type) if stride else first
        case "cast":
            return _cast(args[0], body[one.args[0]].dtype, one.dtype)
        case "require":
            ok, x = args
            mask = frame.mask(point)
            frame.fault.set(frame.fault.get() | (~ok & mask if mask else ~ok).any())
            return ok.choose(x, one.detail)
    function = ELEMENTWISE[one.op]
    assert function
    return function(*args)


def evaluate(
    frame: Frame, kernel: Kernel, point: Point, given: Mapping[Access | None, Value] | None = None
) -> list[Value]:
    """Give every instruction's value, and do the plain stores.

    `given` holds loads that were done already, and under None the product.
    """
    values: list[Value] = []
    for one in kernel.body:
        if given and one.op in ("load", "product") and one.access in given:
            values.append(given[one.access])
        else:
            values.append(
                _instruction(frame, kernel.body, one, [values[n] for n in one.args], point)
            )
    for group in interleaved(kernel.stores, point.axis):
        frame.store(group[0].access, point, *(values[store.args[0]] for store in group))
    return values


def interleaved(stores: Sequence[Store], axis: int | None) -> Iterator[list[Store]]:
    """Group the plain stores that together fill a run of memory along `axis`."""
    left = {
        store.access: store
        for store in sorted(stores, key=lambda s: s.access.offset)
        if store.combine == "set"
    }
    while left:
        first = next(iter(left))
        stride = 1 if axis is None else first.strides[axis]
        run = (
            [first._replace(offset=first.offset + n) for n in range(stride)]
            if 1 < stride <= LARGEST_SHUFFLED_STRIDE
            else [first]
        )
        yield [left.pop(access) for access in (run if all(a in left for a in run) else [first])]

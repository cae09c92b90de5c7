"""LLVM values, scalar or vector, with Python's operators."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from gradwire.native.builder import Function


class Type(NamedTuple):
    name: str
    bits: int
    kind: str  # f, i (signed), u (unsigned) or p (pointer).

    def spelled(self, lanes: int) -> str:
        return f"<{lanes} x {self.name}>" if lanes > 1 else self.name

    def mangled(self, lanes: int) -> str:
        name = "p0" if self.kind == "p" else f"f{self.bits}" if self.kind == "f" else self.name
        return f"v{lanes}{name}" if lanes > 1 else name

    def literal(self, number: float) -> str:
        if self.kind == "f":
            exact = float(np.float32(number)) if self.bits == 32 else float(number)
            return "0x" + struct.pack(">d", exact).hex()
        if self.kind == "p":
            return "null"
        half = 1 << self.bits - 1
        return str(int(number) & 1 if self.bits == 1 else (int(number) + half) % (2 * half) - half)


def signed(bits: int) -> Type:
    return Type(f"i{bits}", bits, "i")


def unsigned(bits: int) -> Type:
    return Type(f"i{bits}", bits, "u")


BIT, U8, U16, U32, U64 = map(unsigned, (1, 8, 16, 32, 64))
I32, I64 = signed(32), signed(64)
F16, F32, F64 = Type("half", 16, "f"), Type("float", 32, "f"), Type("double", 64, "f")
POINTER = Type("ptr", 64, "p")


def _arithmetic(
    on_floats: str, on_signed: str, on_unsigned: str = "", *, reflected: bool = False
) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        x, y = self.matched(other)
        x, y = (y, x) if reflected else (x, y)
        op = {"f": on_floats, "i": on_signed}.get(x.type.kind, on_unsigned or on_signed)
        return x.derive(f"{op} {x}, {y.ref}", BIT if "cmp" in op else x.type)

    return method


class Value:
    __slots__ = ("function", "lanes", "ref", "type")

    def __init__(self, function: Function, type: Type, lanes: int, ref: str) -> None:
        self.function, self.type, self.lanes, self.ref = function, type, lanes, ref

    def __str__(self) -> str:
        return f"{self.type.spelled(self.lanes)} {self.ref}"

    def derive(self, instruction: str, type: Type | None = None, lanes: int = 0) -> Value:
        return self.function.value(instruction, type or self.type, lanes or self.lanes)

    def like(self, other: Operand) -> Value:
        if isinstance(other, Value):
            return other
        return self.function.constant(self.type, other, self.lanes)

    def matched(self, *others: Operand) -> list[Value]:
        """Give this value and `others` the same number of lanes; numbers take this type."""
        values = [self, *map(self.like, others)]
        lanes = max(value.lanes for value in values)
        return [value.spread(lanes) for value in values]

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if not self.ref.startswith(("%", "@")):
            return Value(self.function, self.type, lanes, f"splat ({self})")
        empty = self.type.spelled(lanes)
        first = self.derive(f"insertelement {empty} poison, {self}, i32 0", lanes=lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes, counting on into `other`. One pick gives a scalar."""
        if len(picks) == 1:
            assert other is None
            return self.lane(picks[0])
        if self.lanes == 1:
            return self.spread(len(picks))
        mask = self.function.vector(I32, picks)
        second = other or f"{self.type.spelled(self.lanes)} poison"
        return self.derive(f"shufflevector {self}, {second}, {mask}", lanes=len(picks))

    def lane(self, index: Index) -> Value:
        if self.lanes == 1:
            return self
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.derive(f"extractelement {self}, {position}", lanes=1)

    def to(self, type: Type) -> Value:
        """Convert the number. A float must be within the range of an integer type."""
        source = self.type
        if source.name == type.name:
            return Value(self.function, type, self.lanes, self.ref)
        if source.kind == type.kind == "f":
            op = "fpext" if type.bits > source.bits else "fptrunc"
        elif source.kind == "f":
            op = "fptosi" if type.kind == "i" else "fptoui"
        elif type.kind == "f":
            op = "sitofp" if source.kind == "i" else "uitofp"
        else:
            op = "trunc" if type.bits < source.bits else "sext" if source.kind == "i" else "zext"
        return self.derive(f"{op} {self} to {type.spelled(self.lanes)}", type)

    def view(self, type: Type) -> Value:
        """Read the same bits as another type, in as many lanes as they fill."""
        lanes = self.type.bits * self.lanes // type.bits
        op = "ptrtoint" if self.type.kind == "p" else "bitcast"
        return self.derive(f"{op} {self} to {type.spelled(lanes)}", type, lanes)

    def bits(self) -> Value:
        return self.view(signed(self.type.bits))

    def mask(self) -> Value:
        """Pack lanes of truth into the bits of one integer."""
        return self.view(unsigned(self.lanes))

    def any(self) -> Value:
        return self.mask().ne(0)

    def intrinsic(self, name: str, *others: Operand, flags: str = "") -> Value:
        args = self.matched(*others)
        lanes = args[0].lanes
        full_name = f"llvm.{name}.{self.type.mangled(lanes)}"
        flag = [self.function.constant(BIT, 0)] if flags else []
        return self.function.call(full_name, self.type, *args, *flag, lanes=lanes)

    def fma(self, factor: Operand, term: Operand) -> Value:
        return self.intrinsic("fma", factor, term)

    def trailing_zeros(self) -> Value:
        return self.intrinsic("cttz", flags="defined at zero")

    def choose(self, a: Operand, b: Operand) -> Value:
        """`a` where this is true, else `b`. One of them must be a Value."""
        typed = a if isinstance(a, Value) else b
        assert isinstance(typed, Value)
        condition, a, b = self.matched(typed.like(a), typed.like(b))
        return a.derive(f"select {condition}, {a}, {b}")

    def at_least(self, bound: Operand) -> Value:
        """NaN in this value passes through."""
        return (self < bound).choose(bound, self)

    def at_most(self, bound: Operand) -> Value:
        return (self > bound).choose(bound, self)

    def is_nan(self) -> Value:
        return self.derive(f"fcmp uno {self}, {self.ref}", BIT)

    def __abs__(self) -> Value:
        if self.type.kind == "f":
            return self.intrinsic("fabs")
        return self.intrinsic("abs", flags="wraps")

    def __neg__(self) -> Value:
        return self.derive(f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__ = _arithmetic("fdiv", "sdiv", "udiv")  # Integers round toward zero.
    __rtruediv__ = _arithmetic("fdiv", "sdiv", "udiv", reflected=True)
    __and__, __or__, __xor__ = (_arithmetic("", op) for op in ("and", "or", "xor"))
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    eq, ne = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    # The rest are for pointers.

    def offset(self, index: Index, type: Type = U8) -> Value:
        if isinstance(index, int):
            if index == 0:
                return self
            index = self.function.constant(I64, index)
        return self.derive(f"getelementptr {type.name}, {self}, {index}", POINTER, index.lanes)

    def aligned(self, size: int) -> Value:
        return self.offset(-self.view(I64) & size - 1)

    def atomic_load(self, type: Type) -> Value:
        return self.derive(f"load atomic {type.name}, {self} acquire, align 8", type)

    def atomic(self, op: str, operand: Index) -> Value:
        """Change a word that other threads use, and give what it held."""
        return self.derive(f"atomicrmw {op} {self}, {self.function.index(operand)} seq_cst", I64)

    def replaces(self, old: int, new: int) -> Value:
        """Write `new` to a word if it holds `old`, in one step, and tell whether it did."""
        pair = self.derive(f"cmpxchg {self}, i64 {old}, i64 {new} seq_cst seq_cst")
        return self.derive(f"extractvalue {{i64, i1}} {pair.ref}, 1", BIT)

    def load(self, type: Type, lanes: int = 1, mask: Value | None = None) -> Value:
        """A vector of pointers gathers. Lanes that `mask` leaves out are not read, and hold 1."""
        if self.lanes == 1 and mask is None:
            return self.derive(f"load {type.spelled(lanes)}, {self}, align 1", type, lanes)
        make = self.function.constant
        op = "gather" if self.lanes > 1 else "load"
        name = f"llvm.masked.{op}.{type.mangled(lanes)}.{POINTER.mangled(self.lanes)}"
        mask = mask or make(BIT, 1, lanes)
        return self.function.call(name, type, self, mask, make(type, 1, lanes), lanes=lanes)

    def store(self, value: Value, mask: Value | None = None) -> None:
        if mask is None:
            self.function.emit(f"store {value}, {self}, align 1")
        else:
            name = f"llvm.masked.store.{value.type.mangled(value.lanes)}.p0"
            self.function.run(name, value, self, mask)


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int

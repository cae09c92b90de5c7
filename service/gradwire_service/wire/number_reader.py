"""Native code that reads a rectangular JSON list of plain numbers straight into an array."""

from fractions import Fraction

import numpy as np

from gradwire.native import objects
from gradwire.native.builder import Function, Module, Variable
from gradwire.native.values import F32, F64, I32, I64, POINTER, U8, U16, U32, U64, Type, Value
from gradwire_service.wire.scanner import MOST_AXES

_WINDOW = 32  # The longest mantissa, in characters, is one less.
_FARTHEST_POWER = 270  # Past it, the low half of a product would underflow.
_LONG_TEXT = 1 << 20


def _powers_of_ten() -> bytes:
    """Each as the sum of two floats."""
    exact = [Fraction(10) ** power for power in range(-_FARTHEST_POWER, _FARTHEST_POWER + 1)]
    return np.array([(float(x), float(x - Fraction(float(x)))) for x in exact]).tobytes()


class _Reader:
    def __init__(self, module: Module, type: Type) -> None:
        self.type = type
        self.function = function = Function(module, [POINTER, POINTER], POINTER)
        self.at = Variable(function.parameters[0])

    def fail_if(self, condition: Value) -> None:
        self.function.finish_if(condition, 0)

    def skip_space(self) -> None:
        with self.function.forever() as loop:
            byte = self.at.get().load(U8)
            loop.exit_if(byte > ord(" "))
            self.fail_if(
                byte.ne(ord(" ")) & byte.ne(ord("\n")) & byte.ne(ord("\r")) & byte.ne(ord("\t"))
            )
            self.at.set(self.at.get().offset(1))

    def expect(self, character: str) -> None:
        with self.function.when(self.at.get().load(U8).ne(ord(character)), rare=True):
            self.skip_space()
            self.fail_if(self.at.get().load(U8).ne(ord(character)))
        self.at.set(self.at.get().offset(1))

    def digit_groups(self, end: Value, count: Value, after_point: Value) -> tuple[Value, Value]:
        """Give the 16 digits before the last 16, and the last 16, leaving out the point."""
        window = self.function.table(bytes(_WINDOW) + b"\xff" * _WINDOW)
        last, earlier = (end.offset(-_WINDOW - n).load(U8, _WINDOW) for n in (0, 1))
        from_last = window.offset(after_point).load(U8, _WINDOW)
        digits = (
            (last & from_last | earlier & ~from_last) & window.offset(count).load(U8, _WINDOW) & 15
        )
        pairs = digits.view(U16) * (10 << 8 | 1) >> 8
        fours = (pairs.view(U32) * (100 << 16 | 1) >> 16).view(U64)
        eights = (fours & 0xFFFF) * 10_000 + (fours >> 32)
        both = (eights.shuffle([0, 2]) & 0xFFFFFFFF) * 10**8 + eights.shuffle([1, 3])
        return both.lane(0).to(I64), both.lane(1).to(I64)

    def exponent(self) -> Value:
        function, power = self.function, Variable(self.function.index(0))
        with function.when((self.at.get().load(U8) | 0x20).eq(ord("e")), rare=True):
            sign = self.at.get().offset(1).load(U8)
            self.at.set(self.at.get().offset((sign.eq(ord("-")) | sign.eq(ord("+"))).to(I64) + 1))
            self.fail_if(self.at.get().load(U8) - ord("0") > 9)
            with function.forever() as loop:
                digit = self.at.get().load(U8) - ord("0")
                loop.exit_if(digit > 9)
                power.set((power.get() * 10 + digit.to(I64)).at_most(10_000))
                self.at.set(self.at.get().offset(1))
            power.set(sign.eq(ord("-")).choose(-power.get(), power.get()))
        return power.get()

    def number(self) -> Value:
        """Sign and length vary at random, so nothing here branches on them."""
        self.skip_space()
        start = self.at.get()
        text = start.load(U8, _WINDOW)
        negative = start.load(U8).eq(ord("-"))
        sign_length = negative.to(I64)
        # Few steps lead to the next number's start, so the processor overlaps numbers.
        length = (text - ord("-") > 12).mask().trailing_zeros().to(I64)
        self.at.set(start.offset(length))
        others = (text - ord("0") > 9).mask() & ~negative.to(U32)
        whole_end = others.trailing_zeros().to(I64)
        has_point = start.offset(whole_end).load(U8).eq(ord("."))
        end = (others & others - has_point.to(U32)).trailing_zeros().to(I64)
        after_point = length - whole_end - has_point.to(I64)
        whole_digits = whole_end - sign_length
        leading_zero = start.offset(sign_length).load(U8).eq(ord("0")) & (whole_digits > 1)
        self.fail_if(
            (end.ne(length) | length.eq(_WINDOW) | whole_digits.eq(0) | leading_zero)
            | (has_point & after_point.eq(0))
        )
        from_last = has_point.choose(after_point, _WINDOW)
        high, low = self.digit_groups(start.offset(length), whole_digits + after_point, from_last)
        power = self.exponent() - after_point
        if self.type == I64:
            self.fail_if(power.ne(0) | (high >= 922))
            return negative.choose(-(high * 10**16 + low), high * 10**16 + low)
        index = power.at_least(-_FARTHEST_POWER).at_most(_FARTHEST_POWER)
        scale = self.function.table(_powers_of_ten()).offset((index + _FARTHEST_POWER) * 2, F64)
        size, doubtful = (_single if self.type == F32 else _double)(high, low, scale)
        result = Variable(
            (size.bits() | negative.to(size.bits().type) << self.type.bits - 1).view(self.type)
        )
        with self.function.when(doubtful | index.ne(power), rare=True):
            null = self.function.constant(POINTER, 0)
            result.set(
                self.function.call(
                    "strtof" if self.type == F32 else "strtod", self.type, start, null
                )
            )
            self.fail_if(abs(result.get()).eq(float("inf")))
        return result.get()

    def emit(self) -> Function:
        """Give where the list ends, or null if it is not all plain numbers in the array's shape."""
        function, array = self.function, self.function.parameters[1]
        rank, shape = objects.array_rank(array), objects.array_shape(array)
        row_size = shape.offset(rank - 1, I64).load(I64)
        out, depth = Variable(objects.array_data(array)), Variable(function.index(0))
        left = function.array(I64, MOST_AXES)  # How many items each open list still needs.
        with function.forever():
            with function.loop(rank, start=depth.get()) as axis:
                self.expect("[")
                left.offset(axis, I64).store(shape.offset(axis, I64).load(I64))
            row_end = out.get().offset(row_size, self.type)
            with function.forever() as row:
                out.get().store(self.number())
                out.set(out.get().offset(1, self.type))
                row.exit_if(out.get().eq(row_end))
                self.expect(",")
            depth.set(rank)
            with function.forever() as closing:
                self.expect("]")
                depth.set(depth.get() - 1)
                with function.when(depth.get().eq(0)):
                    function.finish(self.at.get())
                needed = left.offset(depth.get() - 1, I64)
                needed.store(needed.load(I64) - 1)
                closing.exit_if(needed.load(I64) > 0)
            self.expect(",")
        return function


def _single(high: Value, low: Value, scale: Value) -> tuple[Value, Value]:
    """float64 has digits to spare, unless the number is nearly halfway between two float32."""
    wide = (high.to(F64) * 1e16 + low.to(F64)) * scale.load(F64)
    bits = wide.bits()
    near_halfway = ((bits + 8 - (1 << 28)) & (1 << 29) - 1) < 16
    exponent = (bits >> 52).to(I32)
    normal = (exponent - (1023 - 126)).to(U32) < 253
    return wide.to(F32), near_halfway | (~normal & bits.ne(0))


def _double(high: Value, low: Value, scale: Value) -> tuple[Value, Value]:
    """Multiply to twice the precision, and see whether the rounding could go either way."""
    whole = high.at_most(900) * 10**16 + low
    big = whole.to(F64)
    small = (whole - big.to(I64)).to(F64)
    scale_high, scale_low = scale.load(F64), scale.offset(8).load(F64)
    product = big * scale_high
    error = big.fma(scale_high, -product) + (big * scale_low + small * scale_high)
    result = product + error * (1 + 2.0**-40)
    return result, (high > 900) | result.ne(product + error * (1 - 2.0**-40))


def read_function(module: Module, type: Type) -> Function:
    """`read(padded_body, spans, number, array)` gives 1 if that span filled the array."""
    function = objects.builtin_function(module)
    body, spans, number, array = (objects.item(function.parameters[1], n) for n in range(4))
    span, text = (
        objects.bytes_data(spans).offset(objects.integer(number) * 2, I64),
        objects.bytes_data(body),
    )
    start, end = span.load(I64), span.offset(1, I64).load(I64)
    reader = module.define(_Reader(module, type).emit())
    with objects.gil_released(end - start > _LONG_TEXT):
        reached = function.call(reader, POINTER, text.offset(start), array)
    function.finish(objects.new_integer(reached.eq(text.offset(end)).to(I64)))
    return function

"""Native code that writes float32 numbers with as few digits as read back exactly."""

from gradwire.native import objects
from gradwire.native.builder import Function, Module, Variable
from gradwire.native.values import F32, F64, I32, I64, POINTER, U8, U16, U32, U64, Value

MOST_BYTES = 16  # For one number and its comma.
SPARE_BYTES = 32  # Whole words are stored, past a number's end.
_BLOCK = 256
_MANY = 1 << 17
_ZEROS = int.from_bytes(b"0" * 8, "little")


def _nine_digits(x: Value) -> tuple[Value, Value]:
    """Give n below 10**9, with as many trailing zeros as may be, and k: |x| is n * 10**(k - 8)."""
    size = abs(x).to(F64)
    binary = (size.bits() >> 52).to(I32) - 1023
    k = binary * 1233 >> 12  # log10(2) is just over 1233 / 4096. This is k, or one less.
    scale = size.like(1e-30)
    for bit in range(7):
        scale = ((38 - k) & 1 << bit).ne(0).choose(scale * 10.0 ** (1 << bit), scale)
    is_over = size * scale >= 1e9
    scale, k = is_over.choose(scale * 0.1, scale), k + is_over.to(I32)
    scaled = size * scale
    # The gap below a power of two is half as wide. The margin lets readers go through float64.
    gap_power = binary.at_least(-126) + (1023 - 24) - (x.bits() << 9).eq(0).to(I32)
    reach = (gap_power.to(I64) << 52).view(F64) * (scale * (1 - 1e-5))
    digits = scaled.intrinsic("rint")
    for unit in (10, 100, 1000):
        shorter = (scaled * (1 / unit)).intrinsic("rint") * unit
        digits = (abs(shorter - scaled) < reach).choose(shorter, digits)
    carried = digits >= 1e9
    is_ordinary = (size > 0) & (size < float("inf"))
    digits = is_ordinary.choose(carried.choose(1e8, digits), 0)
    return digits.to(I32).to(U32), is_ordinary.choose(k + carried.to(I32), 0)


def _eight_digits(number: Value) -> Value:
    """Spread a number over the bytes of a word, first digit first."""
    high = number / 10_000
    fours = (high.to(U64) | (number - high * 10_000).to(U64) << 32).view(U32)
    high = fours * 5243 >> 19
    twos = (high | fours - high * 100 << 16).view(U16)
    high = twos * 103 >> 10
    return (high | twos - high * 10 << 8).view(U64)


def _lay_out(x: Value) -> tuple[Value, Value, Value]:
    """Give the digits after the first, those after the point, and a word of small facts."""
    number, k = _nine_digits(x)
    first = number / 10**8
    rest = _eight_digits(number - first * 10**8)
    count = 9 - (rest.intrinsic("ctlz", flags="defined at zero") >> 3).to(I32)
    is_negative = x.bits() < 0
    count = (is_negative & x.eq(0)).choose(2, count)  # Readers take -0 for an integer.
    is_scientific = (k < -4) | (k > 8)
    shown = is_scientific.choose(0, k)
    is_small = shown < 0
    lead = is_small.choose(1 - shown, 0)
    point = is_small.choose(15, shown + 1)
    length = is_small.choose(lead + count, (count > point).choose(count + 1, point))
    is_unusual = is_scientific | ~(abs(x) < float("inf"))
    facts = (is_negative, lead, point, length, first + ord("0"), is_unusual, k & 0xFF)
    low, high = (
        sum((fact.to(U32) << 8 * n for n, fact in enumerate(four[1:], 1)), four[0].to(U32))
        for four in (facts[:4], facts[4:])
    )
    rest = rest | _ZEROS
    return rest, rest >> ((shown & 7) * 8).to(U64), low.to(U64) | high.to(U64) << 32


def _write_unusual(out: Variable, start: Value, x: Value, k: Value) -> None:
    """`out` is just past the mantissa, and `start` is where the number began."""
    function, end = x.function, out.get()
    is_negative, size = k > 127, (k > 127).choose(-k, k)
    for at, character in enumerate(
        (
            k.like(ord("e")),
            is_negative.choose(k.like(ord("-")), ord("+")),
            size / 10 + ord("0"),
            size - size / 10 * 10 + ord("0"),
        )
    ):
        end.offset(at).store(character)
    out.set(end.offset(4))
    for is_it, text in (
        (x.is_nan(), b'"NaN"'),
        (x.eq(float("inf")), b'"Infinity"'),
        (x.eq(-float("inf")), b'"-Infinity"'),
    ):
        with function.when(is_it):
            start.store(function.vector(U8, text.ljust(16)))
            out.set(start.offset(len(text)))


def _writer(module: Module) -> Function:
    function = Function(module, [POINTER, I64, POINTER], POINTER, disjoint=True)
    numbers, total, first_byte = function.parameters
    out, lanes = Variable(first_byte), module.target.vector_bytes // 4
    columns = [function.array(U64, _BLOCK) for _ in range(3)]
    with function.loop(total, _BLOCK) as base:
        block, count = numbers.offset(base, F32), (total - base).at_most(_BLOCK)
        with function.loop(count, lanes) as at:
            exists = function.vector(I32, range(lanes)) < (count - at).to(I32)
            words = _lay_out(block.offset(at, F32).load(F32, lanes, exists))
            for column, word in zip(columns, words, strict=True):
                column.offset(at, U64).store(word)
        # Later stores write over the spare bytes of earlier ones, so that nothing branches.
        with function.loop(count) as at:
            rest, after_point, facts = (column.offset(at, U64) for column in columns)
            sign, lead, point, length = (facts.offset(n).load(U8).to(I64) for n in range(4))
            start = out.get()
            start.store(function.constant(U8, ord("-")))
            text = start.offset(sign)
            text.store(function.constant(U64, int.from_bytes(b"0.000000", "little")))
            text.offset(lead).store(facts.offset(4).load(U8))
            text.offset(lead + 1).store(rest.load(U64))
            text.offset(point).store(function.constant(U8, ord(".")))
            text.offset(point + 1).store(after_point.load(U64))
            out.set(text.offset(length))
            with function.when(facts.offset(5).load(U8).ne(0), rare=True):
                _write_unusual(
                    out, start, block.offset(at, F32).load(F32), facts.offset(6).load(U8)
                )
            out.get().store(function.constant(U8, ord(",")))
            out.set(out.get().offset(1))
    function.finish(out.get())
    return function


def write_function(module: Module) -> Function:
    """`write(array, byte_array, count)` writes each number and a comma, and gives the length."""
    function = objects.builtin_function(module)
    source, target = (objects.item(function.parameters[1], n) for n in range(2))
    count, start = (
        objects.integer(objects.item(function.parameters[1], 2)),
        objects.array_data(target),
    )
    writer = module.define(_writer(module))
    with objects.gil_released(count > _MANY):
        end = function.call(writer, POINTER, objects.array_data(source), count, start)
    function.finish(objects.new_integer(end.view(I64) - start.view(I64)))
    return function

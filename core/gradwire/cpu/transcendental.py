"""Vectorised float32 and float64 functions, each within a few ulp over its whole range."""

import math
from collections.abc import Callable, Sequence

from gradwire.cpu.polynomials import POLYNOMIALS
from gradwire.native.builder import Variable
from gradwire.native.values import F32, I32, U8, U16, Value

# Each constant as a sum of floats, for float32 and for float64.
_LN2 = {
    32: (0.693145751953125, 1.428606765330187e-06),
    64: (0.6931471803691238, 1.9082149292705877e-10),
}
_HALF_PI = {
    32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}


def _pick(x: Value, single: float, double: float) -> float:
    return single if x.type == F32 else double


def _fraction_bits(x: Value) -> int:
    return 23 if x.type == F32 else 52


def polynomial(name: str, x: Value, bits: int = 0) -> Value:
    """`bits` picks the fit for another type than that of `x`."""
    coefficients = POLYNOMIALS[name, bits or x.type.bits]
    if len(coefficients) < 12:
        return _horner(coefficients, x)
    square = x * x  # Two short chains run faster than one long one.
    return _horner(coefficients[1::2], square).fma(x, _horner(coefficients[::2], square))


def _horner(coefficients: Sequence[float], x: Value) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _signed_as(y: Value, x: Value) -> Value:
    return y.intrinsic("copysign", x)


def or_libm(result: Value, unusual: Value, name: str, *args: Value) -> Value:
    """Hand the rare lanes that a fast formula cannot do to the C library."""
    function, type = result.function, result.type
    result, *operands = result.matched(*args)
    answer = Variable(result)
    with function.when(unusual.any(), rare=True):
        exact = function.array(type, result.lanes)
        with function.loop(result.lanes) as lane:
            scalars = [x.lane(lane) for x in operands]
            exact.offset(lane, type).store(
                function.call(name + "f" * (type == F32), type, *scalars)
            )
        answer.set(unusual.choose(exact.load(type, result.lanes), result))
    return answer.get()


def _nearest_multiple(x: Value, inverse: float) -> tuple[Value, Value]:
    """Round `x * inverse`, and give it as a float and as an integer."""
    shift = x.like(1.5 * 2 ** _fraction_bits(x))  # Adding it pushes the fraction out.
    shifted = x.fma(inverse, shift)
    return shifted - shift, shifted.bits() - shift.bits()


def _power_of_two(n: Value, like: Value) -> Value:
    return ((n << _fraction_bits(like)) + like.like(1).bits()).view(like.type)


def _exp_parts(x: Value, low: Value | None = None) -> tuple[Value, Value, Value]:
    """Give q and n, as a float and an integer, such that exp(x + low) = (1 + q) * 2 ** n."""
    whole, n = _nearest_multiple(x, 1 / math.log(2))
    for part in _LN2[x.type.bits]:
        x = whole.fma(-part, x)
    r = x + low if low else x
    return (r * r).fma(polynomial("exp", r), r), whole, n


def _scale_in_one_step(y: Value, power: Value) -> Value:
    """Give `y * 2 ** power` with AVX-512's instruction for it."""
    function, half = y.function, y.lanes // 2
    if y.lanes * y.type.bits > 512:
        parts = (range(half), range(half, y.lanes))
        low, high = (_scale_in_one_step(y.shuffle(part), power.shuffle(part)) for part in parts)
        return low.shuffle(range(y.lanes), high)
    name = f"llvm.x86.avx512.mask.scalef.{'ps' if y.type == F32 else 'pd'}.512"
    every_lane = function.constant(U16 if y.type == F32 else U8, -1)
    usual_rounding = function.constant(I32, 4)
    return function.call(name, y.type, y, power, y, every_lane, usual_rounding, lanes=y.lanes)


def _scaled(y: Value, whole: Value, n: Value) -> Value:
    if y.function.module.target.vector_bytes == 64 and y.lanes * y.type.bits >= 512:
        return _scale_in_one_step(y, whole)
    half = n >> 1  # In two steps, to reach subnormal numbers and overflow rightly.
    return y * _power_of_two(half, y) * _power_of_two(n - half, y)


def exp(x: Value, low: Value | None = None) -> Value:
    q, whole, n = _exp_parts(x.at_least(_pick(x, -104, -746)).at_most(_pick(x, 89, 710)), low)
    return _scaled(q + 1, whole, n)


def _moderate_expm1(x: Value) -> Value:
    q, _, n = _exp_parts(x)
    scale = _power_of_two(n, x)
    return scale.fma(q, scale - 1)


def expm1(x: Value) -> Value:
    q, whole, n = _exp_parts(x.at_least(-40).at_most(_pick(x, 89, 710)))
    half_scale = _power_of_two(n - 1, x)
    return whole.eq(0).choose(_signed_as(q, x), half_scale.fma(q, half_scale - 0.5) * 2)


def _log_parts(x: Value) -> tuple[Value, Value]:
    """Give e and f such that x = 2 ** e * (1 + f), where 1 + f is within a root of 2 of 1."""
    shift = _fraction_bits(x)
    subnormal = x < _pick(x, 2.0**-126, 2.0**-1022)
    bits = subnormal.choose(x * 2.0**shift, x).bits()
    e = bits - x.like(math.sqrt(0.5)).bits() >> shift
    exponent = e.to(I32).to(x.type)
    return subnormal.choose(exponent - shift, exponent), (bits - (e << shift)).view(x.type) - 1


def log(x: Value, low: Value | None = None) -> Value:
    e, f = _log_parts(x)
    ln2_high, ln2_low = _LN2[x.type.bits]
    s, half_square = f / (f + 2), f * f * 0.5
    z = s * s
    rest = s.fma(z.fma(polynomial("log", z), half_square), e.fma(ln2_low, low or 0))
    y = e.fma(ln2_high, f - (half_square - rest))
    special = x.eq(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(y, special)


def log1p(x: Value) -> Value:
    u = x + 1
    return _signed_as(log(u, (x - (u - 1)) / u), x)


def pow(x: Value, y: Value) -> Value:
    """Take the logarithm to twice the precision, since y multiplies its error."""
    x, y = x.matched(y)
    e, f = _log_parts(abs(x))
    ln2_high, ln2_low = _LN2[x.type.bits]
    divisor = f + 2
    inverse = 1 / divisor
    s = f * inverse
    s_low = (-s).fma(f - (divisor - 2), (-s).fma(divisor, f)) * inverse
    z = s * s
    tail = (s * z).fma(polynomial("log", z), e.fma(ln2_low, s_low.fma(z, s_low) * 2))
    big = e * ln2_high
    high = big + s * 2
    low = (big - high) + s * 2 + tail
    total = high + low
    product = y * total
    product_low = y.fma(low - (total - high), y.fma(total, -product))
    size = x.eq(0).choose((y > 0).choose(x.like(0), math.inf), exp(product, product_low))
    is_whole = y.intrinsic("floor").eq(y)
    is_odd = is_whole & (y * 0.5).intrinsic("floor").ne(y * 0.5)
    result = ((x < 0) & ~is_whole).choose(math.nan, is_odd.choose(_signed_as(size, x), size))
    ordinary = (abs(x) < math.inf) & (abs(y) <= 64)
    return or_libm(y.eq(0).choose(1, result), ~ordinary, "pow", x, y)


def _circle(name: str) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        r = abs(x)
        whole, quadrant = _nearest_multiple(r, 2 / math.pi)
        for part in _HALF_PI[x.type.bits]:
            r = whole.fma(-part, r)
        z = r * r
        sine = (r * z).fma(polynomial("sin", z), r)
        cosine = z.fma(z.fma(polynomial("cos", z), -0.5), 1)
        quadrant = quadrant + 1 if name == "cos" else quadrant
        is_odd = (quadrant & 1).ne(0)
        y = is_odd.choose(cosine, sine)
        if name == "tan":
            y = y / is_odd.choose(-sine, cosine)
        else:
            y = (quadrant & 2).ne(0).choose(-y, y)
        y = y if name == "cos" else (x.bits() < 0).choose(-y, y)
        return or_libm(y, abs(x) > _pick(x, 2**16, 2**30), name, x)

    return function


def _from_right_angles(count: int, angle: Value) -> Value:
    high, low, _ = _HALF_PI[angle.type.bits]
    return (count * high - angle) + count * low


def atan2(y: Value, x: Value) -> Value:
    y, x = y.matched(x)
    steep = abs(y) > abs(x)
    small, large = steep.choose(abs(x), abs(y)), steep.choose(abs(y), abs(x))
    t = small.eq(large).choose(large.ne(0).to(x.type), small / large)
    z = t * t
    angle = (t * z).fma(polynomial("atan", z), t)
    is_left = x.bits() < 0
    shallow = is_left.choose(_from_right_angles(2, angle), angle)
    return _signed_as(
        steep.choose(_from_right_angles(1, is_left.choose(-angle, angle)), shallow), y
    )


def _small_asin(x: Value) -> tuple[Value, Value]:
    """Past 1/2, give the angle of which asin(|x|) is a right angle less twice."""
    is_large = abs(x) > 0.5
    z = is_large.choose((1 - abs(x)) * 0.5, x * x)
    s = is_large.choose(z.intrinsic("sqrt"), abs(x))
    return is_large, (s * z).fma(polynomial("asin", z), s)


def asin(x: Value) -> Value:
    is_large, angle = _small_asin(x)
    return _signed_as(is_large.choose(_from_right_angles(1, angle * 2), angle), x)


def acos(x: Value) -> Value:
    is_large, angle = _small_asin(x)
    far = (x < 0).choose(_from_right_angles(2, angle * 2), angle * 2)
    return is_large.choose(far, _from_right_angles(1, _signed_as(angle, x)))


def tanh(x: Value) -> Value:
    e = _moderate_expm1((abs(x) * 2).at_most(40))
    return _signed_as(e / (e + 2), x)


def sinh(x: Value) -> Value:
    e = _moderate_expm1(abs(x))
    return or_libm(_signed_as((e + e / (e + 1)) * 0.5, x), abs(x) > _pick(x, 88, 709), "sinh", x)


def cosh(x: Value) -> Value:
    e = exp(abs(x))
    return or_libm(e.fma(0.5, 0.5 / e), abs(x) > _pick(x, 88, 709), "cosh", x)


def _inverse_hyperbolic(x: Value, excess: Value) -> Value:
    """Give log(1 + excess), or log(2x) where x is so large that the two are equal."""
    is_huge = x > 2.0**60
    return log1p(is_huge.choose(x, excess)) + is_huge.choose(x.like(math.log(2)), 0)


def asinh(x: Value) -> Value:
    a = abs(x)
    return _signed_as(_inverse_hyperbolic(a, a + a * a / (a.fma(a, 1).intrinsic("sqrt") + 1)), x)


def acosh(x: Value) -> Value:
    t = x - 1
    return (x < 1).choose(math.nan, _inverse_hyperbolic(x, t + t.fma(t, t * 2).intrinsic("sqrt")))


def atanh(x: Value) -> Value:
    return _signed_as(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x)


def erf(x: Value) -> Value:
    a = abs(x).at_most(_pick(x, 4, 6))
    near = a.fma(polynomial("erf_near", a * a), a)
    q, _, n = _exp_parts(polynomial("erf_far", a - 2))
    scale = _power_of_two(n, x)
    return _signed_as((a > 1).choose((-scale).fma(q, 1 - scale), near), x)


def erfc(x: Value) -> Value:
    a = abs(x).at_most(_pick(x, 10.5, 28))
    inverse = 1 / (a + 2.5)
    factor = polynomial("erfc", (a - 2.5) * inverse) * inverse
    # exp(-a * a), with the square never rounded before its large part has been taken off.
    whole, n = _nearest_multiple(a * a, -1 / math.log(2))
    ln2_high, ln2_low = _LN2[x.type.bits]
    r = whole.fma(-ln2_low, (-a).fma(a, whole * -ln2_high))
    y = _scaled(factor.fma((r * r).fma(polynomial("exp", r), r), factor), whole, n)
    return (x < 0).choose(2 - y, y)


def hypot(x: Value, y: Value) -> Value:
    square = x.fma(x, y * y)
    ordinary = (square < math.inf) & ((square > _pick(x, 1e-30, 1e-290)) | (x.eq(0) & y.eq(0)))
    return or_libm(square.intrinsic("sqrt"), ~ordinary, "hypot", x, y)


def fmod(x: Value, y: Value) -> Value:
    a, b = abs(x), abs(y)
    quotient = (a / b).intrinsic("floor")
    rest = (-quotient).fma(b, a)  # Exact. It is negative only if the division rounded up.
    ordinary = (quotient < 2.0 ** (_fraction_bits(x) - 1)) & (b < math.inf)
    return or_libm(_signed_as((rest < 0).choose(rest + b, rest), x), ~ordinary, "fmod", x, y)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _circle(name) for name in ("sin", "cos", "tan")},
    **{f.__name__: f for f in (exp, log, atan2, hypot)},
    **{f.__name__: f for f in (expm1, log1p, asin, acos, erf, erfc)},
    **{f.__name__: f for f in (sinh, cosh, tanh, asinh, acosh, atanh)},
    "atan": lambda x: atan2(x, x.like(1)),
}

"""Prints a kernel's instructions as CUDA C, for one point."""

from collections.abc import Sequence

from gradwire.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from gradwire.lowering.kernels import Instruction

TYPES = {
    BOOL: "bool",
    UINT8: "unsigned char",
    INT32: "int",
    INT64: "long long",
    FLOAT16: "unsigned short",  # Only ever moved and converted.
    FLOAT32: "float",
    FLOAT64: "double",
}

HELPERS = """
float widened(unsigned short x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
unsigned short halved(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
unsigned short halved(double x) {
  unsigned short y; asm("cvt.rn.f16.f64 %0, %1;" : "=h"(y) : "d"(x)); return y;
}
template <class T> T saturated(double x) {
  const unsigned long long bound = 1ull << (8 * sizeof(T) - 1);
  return x >= double(bound) ? T(bound - 1) : x <= -double(bound) ? T(bound) : x == x ? T(x) : 0;
}
// NaN wins, and 0.0 is above -0.0.
template <class T> T maximum(T x, T y) {
  return x == 0 && y == 0 ? x + y : x != x || x > y ? x : y;
}
template <class T> T minimum(T x, T y) {
  return x == 0 && y == 0 ? -(-x - y) : x != x || x < y ? x : y;
}
// A zero divisor has been reported already, and the lowest number over -1 wraps.
template <class T> T quotient(T x, T y) { return y == 0 ? x : y + 1ull == 0 ? 0ull - x : x / y; }
template <class T> T residue(T x, T y) { return y == 0 || y + 1ull == 0 ? 0 : x % y; }
template <class T> T power(T x, T exponent) {
  unsigned long long result = 1, base = x;
  for (; exponent > 0; exponent >>= 1, base *= base) if (exponent & 1) result *= base;
  return result;
}
"""

# CUDA's own, which have C's names.
MATH = {
    **{name: name for name in ("sqrt", "floor", "ceil", "rint", "trunc", "copysign", "hypot")},
    **{name: name for name in ("exp", "expm1", "log", "log1p", "pow", "erf", "erfc")},
    **{name: name for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: name for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "abs": "fabs",
    "truncate_mod": "fmod",
}
# {u} makes a signed integer unsigned, so that it wraps as NumPy's do.
_EXPRESSIONS = {
    "add": "{u}{0} + {1}",
    "subtract": "{u}{0} - {1}",
    "multiply": "{u}{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{u}{0}",
    "abs": "{0} > 0 ? {0} : -{u}{0}",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "quotient": "quotient({0}, {1})",
    "truncate_mod": "residue({0}, {1})",
    "pow": "power({0}, {1})",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
    "bitwise_not": "~{0}",
    "where": "{0} ? {1} : {2}",
}
ELEMENTWISE = {*MATH, *_EXPRESSIONS, "cast", "require"}


def wrapping_type(dtype: DType) -> str:
    return "unsigned " * (dtype.kind == "i") + TYPES[dtype]


def _constant(content: bytes, dtype: DType) -> str:
    reader = {FLOAT32: "__uint_as_float", FLOAT64: "__longlong_as_double"}.get(dtype, "")
    return f"{reader}({int.from_bytes(content, 'little'):#x}ull)"


def _cast(x: str, source: DType, to: DType) -> str:
    if source == FLOAT16:
        x = f"widened({x})"
    if to == FLOAT16:
        return f"halved(({'double' if source == FLOAT64 else 'float'}){x})"
    if source.kind == "f" and to.kind in "iu":
        return f"saturated<{TYPES[INT32 if to == UINT8 else to]}>({x})"
    return x


def expression(one: Instruction, body: Sequence[Instruction], place: str) -> str:
    """Instruction n's value is `vn`. `place` is what its access reads, if it has one."""
    args = [f"v{n}" for n in one.args]
    match one.op:
        case "constant":
            return _constant(one.detail, one.dtype)
        case "load" | "take":
            return place
        case "iota":
            return _cast(f"({place})", INT64, one.dtype)
        case "cast":
            return _cast(args[0], body[one.args[0]].dtype, one.dtype)
        case "require":
            return f"{args[0]} ? {args[1]} : (*fault = 1, {one.detail})"
        case "bitwise_not" if one.dtype == BOOL:
            return f"!{args[0]}"
    if one.dtype.kind == "f" and one.op in MATH:
        return f"{MATH[one.op]}{'f' * (one.dtype == FLOAT32)}({', '.join(args)})"
    unsigned = f"({wrapping_type(one.dtype)})" if one.dtype.kind == "i" else ""
    return _EXPRESSIONS[one.op].format(*args, u=unsigned)

"""One row or more for each op: how to call it, and what NumPy or SciPy says it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import scipy.linalg
from scipy import special

import gradwire as gw


def between(low, high, shape=(2, 3)):
    return lambda rng: rng.uniform(low, high, shape)


def normal(*shape):
    return lambda rng: rng.normal(size=shape)


def complex_normal(*shape):
    return lambda rng: rng.normal(size=shape) + 1j * rng.normal(size=shape)


def whole(low, high, shape=(2, 3), dtype="int64"):
    return lambda rng: rng.integers(low, high, shape).astype(dtype)


def well_conditioned(make):
    return lambda rng: make(rng) * 0.3 + 2 * np.eye(3)


X, ROW, CUBE, Z = normal(2, 3), normal(3), normal(2, 3, 4), complex_normal(2, 3)
POSITIVE, UNIT, WIDE = between(0.5, 3), between(-0.9, 0.9), between(-8, 8)
FLAGS, INTEGERS, DIVISORS = whole(0, 2, dtype="bool"), whole(-9, 9), whole(1, 5, 3)
SQUARES, COMPLEX_SQUARES = map(well_conditioned, (normal(2, 3, 3), complex_normal(2, 3, 3)))


@dataclass
class Row:
    name: str
    reference: Callable
    inputs: list = field(default_factory=lambda: [X])
    options: dict = field(default_factory=dict)
    call: Callable | None = None  # Where the op does not simply take the inputs in order.
    wrt: tuple | None = None  # By default, every float or complex input.

    def __call__(self, *xs):
        function = getattr(gw, self.name)
        return self.call(function, *xs) if self.call else function(*xs, **self.options)

    def expected(self, *xs):
        return self.reference(*xs, **self.options)


def rows(references, *input_lists, **fields):
    return [
        Row(name, reference, inputs, **fields)
        for name, reference in references.items()
        for inputs in input_lists
    ]


def same(names):
    return {name: getattr(np, name) for name in names.split()}


def scan(function, identity):
    def reference(x, axis=0, exclusive=False, reverse=False):
        x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        x = np.concatenate([np.full_like(x[:1], identity), x[:-1]]) if exclusive else x
        return np.moveaxis(function(x, 0)[:: -1 if reverse else 1], 0, axis)

    return reference


def segment_sum(data, ids, num_segments):
    return np.stack([data[ids == n].sum(0) for n in range(num_segments)])


def solve(a, b, lower=True, adjoint=False):
    return np.stack([scipy.linalg.solve_triangular(m, b, 2 * adjoint, lower) for m in a])


def layer_norm(x, scale, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


def igamma_by_a(a, x, h=1e-3):
    def difference(step):
        return special.gammainc(a + step, x) - special.gammainc(a - step, x)

    return (8 * difference(h) - difference(2 * h)) / (12 * h)


def gram(x, conj, transpose):
    return x @ conj(transpose(x))


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


def einsum(spec, *inputs):
    return Row(
        "einsum", lambda *xs: np.einsum(spec, *xs), list(inputs), call=lambda f, *xs: f(spec, *xs)
    )


def made(name, reference, argument):
    """An op that takes no tensor is scaled by one, so that the other checks apply."""
    return Row(name, lambda x: reference(argument) * x, [ROW], call=lambda f, x: f(argument) * x)


def listed(name, reference, *inputs, **options):
    return Row(
        name,
        lambda *xs: reference(xs, **options),
        list(inputs),
        call=lambda f, *xs: f(list(xs), **options),
    )


def slid(x, kernel, strides, pads, dilations, fill):
    """Give [batch, channels, *places, *kernel], one window at a time."""
    rank = len(kernel)
    widths = [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)]
    x = np.pad(x, widths, constant_values=fill)
    for axis, (taps, step, gap) in enumerate(zip(kernel, strides, dilations, strict=True), 2):
        starts = range(0, x.shape[axis] - (taps - 1) * gap, step)
        each = [np.moveaxis(x.take(at + gap * np.arange(taps), axis), axis, -1) for at in starts]
        x = np.stack(each, axis)
    return x


def conv(x, w, bias=0, strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1), group=1):
    seen = slid(x, w.shape[2:], strides, pads, dilations, 0)
    pairs = zip(np.split(seen, group, 1), np.split(w, group), strict=True)
    y = np.concatenate([np.einsum("nchwij,ocij->nhwo", *pair) for pair in pairs], -1)
    return np.moveaxis(y + bias, -1, 1)


def pool(reduce):
    def reference(x, kernel_shape, strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1)):
        return reduce(slid(x, kernel_shape, strides, pads, dilations, np.nan), (-2, -1))

    return reference


IMAGES = normal(2, 2, 5, 4)
UNEVEN = {"strides": (2, 1), "pads": (1, 0, 1, 2), "dilations": (1, 2)}
POOLS = {"max_pool": pool(np.nanmax), "avg_pool": pool(np.nanmean)}
SCANS = {"cumsum": scan(np.cumsum, 0), "cumprod": scan(np.cumprod, 1)}
REDUCTIONS = same("sum prod max min mean var std") | {"logsumexp": special.logsumexp}
DIVISIONS = {
    "floor_div": np.floor_divide,
    "floor_mod": np.mod,
    "mod": np.mod,
    "truncate_mod": np.fmod,
    "truncate_div": lambda x, y: np.trunc(x / y),
}
ROWS = [
    *rows(same("matmul"), [normal(2, 1, 2, 3), normal(3, 3, 2)], [Z, complex_normal(3, 2)]),
    Row("matmul", np.matmul, [INTEGERS, whole(-9, 9, (3, 2))]),
    Row(
        "matmul",
        lambda a, b, **_: a.T @ b.T,
        [X, normal(4, 2)],
        {"transpose_a": True, "transpose_b": True},
    ),
    Row(
        "dense",
        lambda a, b, c, **_: np.tanh(a @ b + c),
        [X, normal(3, 4), normal(1, 4)],
        {"activation": "tanh"},
    ),
    Row("bias_add", np.add, [X, ROW]),
    Row("bias_add", lambda x, b, **_: x + b[:, None], [CUBE, ROW], {"data_format": "NCHW"}),
    Row("cross", np.cross, [X, ROW]),
    einsum("bij,jk,b->kib", CUBE, normal(4, 2), normal(2)),
    einsum("...ii,i->...i", SQUARES, ROW),
    *rows(REDUCTIONS, [X]),
    *rows(REDUCTIONS, [CUBE], options={"axis": (0, 2), "keepdims": True}),
    *rows(REDUCTIONS, [CUBE], options={"axis": 1}),
    *rows(same("sum prod mean var"), [Z], options={"axis": 0}),
    *rows(same("sum prod max min"), [INTEGERS], options={"axis": 1}),
    *rows(same("any all"), [FLAGS], options={"axis": 0}),
    *rows(same("argmax argmin"), [CUBE], [FLAGS], options={"axis": 1}),
    *rows(SCANS, [X], [Z], [INTEGERS]),
    *rows(SCANS, [X], options={"axis": 1, "exclusive": True, "reverse": True}),
    *rows(same("abs negative sign square"), [X], [Z], [INTEGERS]),
    *rows(same("exp expm1 sin cos tan sinh cosh tanh reciprocal"), [UNIT], [Z]),
    *rows(same("asin acos atan asinh atanh log1p"), [UNIT], [Z]),
    *rows(same("sqrt log") | {"rsqrt": lambda x: x**-0.5}, [POSITIVE], [Z]),
    *rows(same("acosh"), [between(1.2, 4)], [Z]),
    *rows(same("ceil floor rint round"), [WIDE]),
    *rows({"erf": special.erf, "erfc": special.erfc}, [X]),
    *rows({"bessel_i0e": special.i0e, "bessel_i1e": special.i1e}, [X], [between(-0.3, 0.3)]),
    *rows({"lgamma": special.gammaln, "digamma": special.psi}, [POSITIVE]),
    *rows({"is_finite": np.isfinite, "is_inf": np.isinf, "is_nan": np.isnan}, [X], [Z], [INTEGERS]),
    *rows(
        {
            "relu": lambda x: np.maximum(x, 0),
            "relu6": lambda x: np.clip(x, 0, 6),
            "elu": elu,
            "selu": lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772),
            "sigmoid": special.expit,
            "softplus": lambda x: np.logaddexp(x, 0),
            "softsign": lambda x: x / (1 + abs(x)),
            "silu": lambda x: x * special.expit(x),
            "gelu": lambda x: x * special.ndtr(x),
            "leaky_relu": lambda x: np.maximum(x, 0.2 * x),
        },
        [WIDE],
    ),
    Row(
        "gelu",
        lambda x, **_: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        options={"approximate": True},
    ),
    *rows(
        {"softmax": special.softmax, "log_softmax": special.log_softmax},
        [CUBE],
        options={"axis": 1},
    ),
    Row("complex", lambda x, y: x + 1j * y, [X, ROW]),
    *rows(same("real imag conj angle"), [Z], [X]),
    *rows(same("add subtract multiply"), [X, ROW], [Z, complex_normal(3)], [INTEGERS, DIVISORS]),
    *rows(same("divide") | {"div_no_nan": np.divide}, [ROW, POSITIVE], [Z, Z]),
    *rows(DIVISIONS, [WIDE, between(0.5, 3, 3)], [X, between(-3, -1)], [INTEGERS, DIVISORS]),
    *rows(same("pow"), [POSITIVE, ROW], [Z, Z], [INTEGERS, DIVISORS]),
    Row("pow", lambda x: x**3, call=lambda f, x: f(x, 3)),
    *rows(
        same("atan2 maximum minimum") | {"squared_difference": lambda x, y: (x - y) ** 2}, [X, ROW]
    ),
    *rows(
        {"igamma": special.gammainc, "igammac": special.gammaincc}, [POSITIVE, POSITIVE], wrt=(1,)
    ),
    *rows({"igamma_grad_a": igamma_by_a}, [POSITIVE, between(0.5, 12)], wrt=(1,)),
    Row("polygamma", special.polygamma, [whole(0, 4), POSITIVE]),
    Row("zeta", special.zeta, [between(1.5, 4), POSITIVE], wrt=(1,)),
    *rows(
        same("equal not_equal less less_equal greater greater_equal"),
        [X, ROW],
        [INTEGERS, DIVISORS],
    ),
    *rows(same("logical_and logical_or logical_xor"), [FLAGS, INTEGERS]),
    *rows(same("bitwise_and bitwise_or bitwise_xor"), [FLAGS, FLAGS], [INTEGERS, DIVISORS]),
    *rows(same("logical_not bitwise_not"), [FLAGS], [INTEGERS]),
    Row(
        "approximate_equal",
        lambda x, y, tolerance: abs(x - y) < tolerance,
        [X, ROW],
        {"tolerance": 1.0},
    ),
    *rows(same("where"), [FLAGS, X, ROW], [FLAGS, Z, ROW]),
    Row("select", lambda c, a, b: np.where(c[..., None], a, b), [FLAGS, CUBE, CUBE]),
    Row("clip", np.clip, [X, between(-1, -0.2, 3), between(0.2, 1, (2, 1))]),
    listed("add_n", sum, X, X, ROW),
    *rows({"cast": lambda x, dtype: x.astype(dtype)}, [WIDE], options={"dtype": "int32"}),
    *rows(
        {"cast": lambda x, dtype: x.astype(dtype)}, [X], [INTEGERS], options={"dtype": "complex128"}
    ),
    Row("stop_gradient", lambda x: x, wrt=()),
    Row("reshape", np.reshape, [CUBE], {"shape": (4, -1)}),
    Row("transpose", np.transpose, [CUBE], {"axes": (1, 2, 0)}),
    Row("matrix_transpose", np.matrix_transpose, [CUBE]),
    Row("broadcast_to", np.broadcast_to, [normal(3, 1)], {"shape": (2, 3, 2)}),
    Row("expand_dims", np.expand_dims, options={"axis": -2}),
    Row("squeeze", np.squeeze, [normal(1, 3, 1)], {"axis": 2}),
    listed("concat", np.concatenate, X, normal(2, 1), Z, axis=1),
    listed("stack", np.stack, X, X, axis=-1),
    Row("gather", np.take, [CUBE, whole(-3, 3)], {"axis": 1}),
    Row(
        "getitem",
        lambda x: x[-1, ::-2, None, 1:],
        [CUBE],
        call=lambda f, x: f(x, np.s_[-1, ::-2, None, 1:]),
    ),
    Row("one_hot", lambda i, depth: i[..., None] == np.arange(depth), [whole(-1, 5)], {"depth": 4}),
    Row("unsorted_segment_sum", segment_sum, [CUBE, whole(-1, 3)], {"num_segments": 3}),
    made("eye", np.eye, 3),
    made("zeros", np.zeros, [2, 3]),
    made("ones", np.ones, [2, 3]),
    made("arange", np.arange, 3),
    *rows(same("zeros_like ones_like"), [X]),
    *rows(
        {"cholesky": lambda x: np.linalg.cholesky(gram(x, np.conj, np.matrix_transpose))},
        [SQUARES],
        [COMPLEX_SQUARES],
        call=lambda f, x: f(gram(x, gw.conj, gw.matrix_transpose)),
    ),
    *rows({"slogdet": lambda a: tuple(np.linalg.slogdet(a))}, [SQUARES], [COMPLEX_SQUARES]),
    Row("triangular_solve", solve, [SQUARES, normal(3, 2)]),
    Row(
        "triangular_solve",
        solve,
        [COMPLEX_SQUARES, complex_normal(3, 2)],
        {"lower": False, "adjoint": True},
    ),
    Row(
        "band_part",
        lambda x, **_: np.tril(np.triu(x, -1), 0),
        [CUBE],
        {"num_lower": 1, "num_upper": 0},
    ),
    Row("conv", conv, [IMAGES, normal(3, 2, 3, 2), ROW], UNEVEN),
    Row(
        "conv",
        conv,
        [normal(2, 8, 4, 3), normal(2, 8, 2, 3)],
        {"pads": (2, 0, 1, 2), "dilations": (2, 1)},
    ),
    Row("conv", conv, [normal(1, 4, 3, 3), normal(2, 2, 3, 1)], {"group": 2}),
    Row("conv", conv, [IMAGES, normal(4, 1, 2, 2)], {"group": 2}),
    *rows(POOLS, [IMAGES], options={"kernel_shape": (3, 2), **UNEVEN}),
    *rows(POOLS, [IMAGES], options={"kernel_shape": (2, 2), "strides": (2, 2)}),
    Row(
        "pad",
        lambda x, fill: np.pad(x[:, 1:], [(1, 0), (0, 2)], constant_values=fill),
        [X, normal()],
        call=lambda f, x, fill: f(x, [1, -1, 0, 2], fill),
    ),
    *(
        Row(
            "pad",
            lambda x, pads, mode: np.pad(x, [pads[::2], pads[1::2]], mode),
            options={"pads": (1, 5, 0, 2), "mode": mode},
        )
        for mode in ("reflect", "edge", "wrap")
    ),
    Row("layer_norm", layer_norm, [X, ROW, ROW]),
    Row(
        "softmax_cross_entropy",
        lambda z, y: -special.log_softmax(z, -1)[[0, 1], y],
        [X, whole(0, 3, 2)],
    ),
    Row(
        "softmax_cross_entropy",
        lambda z, p: -(special.log_softmax(z, -1) * p).sum(-1),
        [X, between(0, 1)],
    ),
    Row("sigmoid_cross_entropy", lambda z, p: np.logaddexp(z, 0) - z * p, [WIDE, between(0, 1)]),
    Row("huber", lambda x, y: special.huber(1, x - y), [X, ROW]),
]

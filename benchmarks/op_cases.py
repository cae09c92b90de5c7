"""Every op, as gradwire, JAX and PyTorch spell it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax, nn
from jax.scipy import special

import gradwire as gw

Function = Callable[..., Any]


def make_inputs(kinds: str, rows: int, columns: int) -> list[np.ndarray]:
    """Each letter stands for one float32 matrix, or for what its comment says."""
    rng, shape = np.random.default_rng(0), (rows, columns)

    def normal(*sizes: int) -> np.ndarray:
        return rng.standard_normal(sizes or shape, np.float32)

    def uniform(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, shape).astype(np.float32)

    def definite() -> np.ndarray:
        root = normal(columns, columns)
        return root @ root.T / columns + np.eye(columns, dtype=np.float32)

    makers = {
        "x": normal,
        "u": lambda: uniform(-0.9, 0.9),
        "p": lambda: uniform(1.1, 4),
        "q": lambda: uniform(0, 1),
        "1": lambda: uniform(0.99, 1.01),
        "z": lambda: normal() + 1j * normal(),  # Complex.
        "m": lambda: normal() > 0,  # Bool.
        "r": lambda: normal(rows) > 0,  # A bool a row.
        "b": lambda: normal(columns),  # A vector.
        "w": lambda: normal(columns, columns),  # A square matrix.
        "d": definite,
        "I": lambda: normal(rows // 32, 16, 16, columns // 8),  # Images.
        "k": lambda: normal(32, 16, 3, 3),  # Their kernel.
        "t": lambda: normal(columns, rows),
        "3": lambda: normal(rows * columns // 3, 3),  # 3-vectors.
        "i": lambda: rng.integers(0, min(shape), rows),  # An index a row.
    }
    return [makers[kind]() for kind in kinds]


@dataclass
class Case:
    name: str
    inputs: str
    jax: Function | None
    torch: Function | None
    call: Function | None = None  # Of the op and the inputs, where they do not just go in order.
    wrt: tuple[int, ...] | None = None  # By default, every float or complex input.

    def ours(self, *xs: Any) -> Any:
        op = getattr(gw, self.name.split()[0])
        return self.call(op, *xs) if self.call else op(*xs)


def alike(names: str, inputs: str) -> list[Case]:
    return [Case(name, inputs, getattr(jnp, name), getattr(torch, name)) for name in names.split()]


def along(
    name: str, in_jax: Function, in_torch: Function, inputs: str = "x", axes: tuple = (0, 1, None)
) -> list[Case]:
    return [
        Case(
            f"{name} axis={axis}",
            inputs,
            lambda x, axis=axis: in_jax(x, axis=axis),
            lambda x, axis=axis: in_torch(x, dim=(0, 1) if axis is None else axis),
            lambda op, x, axis=axis: op(x, axis=axis),
        )
        for axis in axes
    ]


def jax_layer_norm(x: Any, scale: Any, bias: Any) -> Any:
    deviation = x - x.mean(-1, keepdims=True)
    return deviation * lax.rsqrt((deviation**2).mean(-1, keepdims=True) + 1e-5) * scale + bias


def jax_huber(x: Any, y: Any) -> Any:
    return jnp.where(abs(x - y) <= 1, 0.5 * (x - y) ** 2, abs(x - y) - 0.5)


def jax_cross_entropy(z: Any, labels: Any) -> Any:
    return nn.logsumexp(z, -1) - jnp.take_along_axis(z, labels[:, None], -1)[:, 0]


def whole(view: Function) -> Function:
    """PyTorch gives a view where the others make a result, so it is asked for one too."""
    return lambda *xs: view(*xs).clone(memory_format=torch.contiguous_format)


CASES = [
    *alike("matmul", "xw"),
    Case(
        "matmul transposed",
        "xw",
        lambda a, b: a @ b.T,
        F.linear,
        lambda op, a, b: op(a, b, False, True),
    ),
    Case(
        "dense",
        "xwb",
        lambda a, b, c: nn.relu(a @ b + c),
        lambda a, b, c: torch.addmm(c, a, b).relu_(),
        lambda op, *xs: op(*xs, "relu"),
    ),
    Case("bias_add", "xb", jnp.add, torch.add),
    Case("cross", "33", jnp.cross, torch.linalg.cross),
    Case(
        "einsum",
        "xx",
        lambda *xs: jnp.einsum("ij,ik->jk", *xs),
        lambda *xs: torch.einsum("ij,ik->jk", *xs),
        lambda op, *xs: op("ij,ik->jk", *xs),
    ),
    *along("sum", jnp.sum, torch.sum),
    *along("mean", jnp.mean, torch.mean),
    *along("prod", jnp.prod, torch.prod, "1", (0, 1)),
    *along("max", jnp.max, torch.amax),
    *along("min", jnp.min, torch.amin, axes=(1,)),
    *along("any", jnp.any, torch.any, "m"),
    *along("all", jnp.all, torch.all, "m", (1,)),
    *along("logsumexp", nn.logsumexp, torch.logsumexp),
    *along("var", jnp.var, lambda x, dim: torch.var(x, dim, correction=0)),
    *along("std", jnp.std, lambda x, dim: torch.std(x, dim, correction=0), axes=(1,)),
    *along("argmax", jnp.argmax, torch.argmax, axes=(0, 1)),
    *along("argmin", jnp.argmin, torch.argmin, axes=(1,)),
    *along("cumsum", jnp.cumsum, torch.cumsum, axes=(0, 1)),
    *along("cumprod", jnp.cumprod, torch.cumprod, "1", (0, 1)),
    *alike(
        "abs negative sign square exp expm1 sin cos atan sinh cosh tanh asinh ceil floor round", "x"
    ),
    *alike("tan asin acos atanh log1p", "u"),
    *alike("reciprocal sqrt log acosh", "p"),
    Case("rint", "x", jnp.rint, torch.round),
    Case("rsqrt", "p", lax.rsqrt, torch.rsqrt),
    Case("erf", "x", lax.erf, torch.erf),
    Case("erfc", "x", lax.erfc, torch.erfc),
    Case("lgamma", "p", lax.lgamma, torch.lgamma),
    Case("digamma", "p", lax.digamma, torch.digamma),
    Case("bessel_i0e", "x", lax.bessel_i0e, torch.special.i0e),
    Case("bessel_i1e", "x", lax.bessel_i1e, torch.special.i1e),
    Case("is_finite", "x", jnp.isfinite, torch.isfinite),
    Case("is_inf", "x", jnp.isinf, torch.isinf),
    Case("is_nan", "x", jnp.isnan, torch.isnan),
    *(
        Case(name, "x", getattr(nn, name), getattr(F, name))
        for name in ("relu", "relu6", "elu", "selu", "sigmoid", "softplus", "silu")
    ),
    Case("softsign", "x", nn.soft_sign, F.softsign),
    Case("gelu", "x", lambda x: nn.gelu(x, False), F.gelu),
    Case(
        "gelu approximate",
        "x",
        nn.gelu,
        lambda x: F.gelu(x, approximate="tanh"),
        lambda op, x: op(x, True),
    ),
    Case("leaky_relu", "x", lambda x: nn.leaky_relu(x, 0.2), lambda x: F.leaky_relu(x, 0.2)),
    *along("softmax", nn.softmax, F.softmax, axes=(0, 1)),
    *along("log_softmax", nn.log_softmax, F.log_softmax, axes=(0, 1)),
    Case("complex", "xx", lax.complex, torch.complex),
    Case("real", "z", jnp.real, whole(torch.real)),
    Case("imag", "z", jnp.imag, whole(torch.imag)),
    Case("conj", "z", jnp.conj, torch.conj_physical),
    *alike("angle", "z"),
    Case("abs complex", "z", jnp.abs, torch.abs),
    Case("multiply complex", "zz", jnp.multiply, torch.multiply),
    *alike("add subtract multiply atan2 maximum minimum", "xx"),
    *alike("divide", "xp"),
    *alike("pow", "px"),
    Case(
        "div_no_nan",
        "xp",
        lambda x, y: jnp.where(y == 0, 0, x / y),
        lambda x, y: torch.where(y == 0, 0, x / y),
    ),
    Case("floor_div", "xp", jnp.floor_divide, torch.floor_divide, wrt=()),
    Case("floor_mod", "xp", jnp.mod, torch.remainder),
    Case("mod", "xp", jnp.mod, torch.remainder),
    Case(
        "truncate_div",
        "xp",
        lambda x, y: jnp.trunc(x / y),
        lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        wrt=(),
    ),
    Case("truncate_mod", "xp", jnp.fmod, torch.fmod),
    Case(
        "squared_difference",
        "xx",
        lambda x, y: (x - y) ** 2,
        lambda x, y: F.mse_loss(x, y, reduction="none"),
    ),
    Case("igamma", "pp", lax.igamma, torch.igamma, wrt=(1,)),
    Case("igammac", "pp", lax.igammac, torch.igammac, wrt=(1,)),
    Case("igamma_grad_a", "pp", lax.igamma_grad_a, None, wrt=()),
    Case(
        "polygamma",
        "p",
        lambda x: special.polygamma(2, x),
        lambda x: torch.polygamma(2, x),
        lambda op, x: op(2, x),
    ),
    Case("zeta", "pp", special.zeta, torch.special.zeta, wrt=(1,)),
    Case("equal", "xx", jnp.equal, torch.eq),
    *alike("not_equal less less_equal greater greater_equal", "xx"),
    *alike("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", "mm"),
    *alike("logical_not bitwise_not", "m"),
    Case("approximate_equal", "xx", lambda x, y: abs(x - y) < 1e-5, lambda x, y: abs(x - y) < 1e-5),
    *alike("where", "mxx"),
    Case(
        "select",
        "rxx",
        lambda c, *xs: jnp.where(c[:, None], *xs),
        lambda c, *xs: torch.where(c[:, None], *xs),
    ),
    Case("clip", "x", lambda x: x.clip(-1, 1), lambda x: x.clip(-1, 1), lambda op, x: op(x, -1, 1)),
    Case(
        "add_n",
        "xxx",
        lambda x, y, z: x + y + z,
        lambda x, y, z: (x + y).add_(z),
        lambda op, *xs: op(list(xs)),
    ),
    Case(
        "cast",
        "x",
        lambda x: x.astype("float64"),
        torch.Tensor.double,
        lambda op, x: op(x, "float64"),
    ),
    Case(
        "stop_gradient",
        "x",
        lambda x: lax.stop_gradient(x) * x,
        lambda x: x.detach() * x,
        lambda op, x: op(x) * x,
    ),
    Case("reshape", "x", jnp.ravel, whole(torch.ravel), lambda op, x: op(x, -1)),
    Case("transpose", "x", jnp.transpose, whole(torch.t)),
    Case("matrix_transpose", "x", jnp.transpose, whole(torch.t)),
    Case(
        "broadcast_to",
        "x",
        lambda x: jnp.broadcast_to(x, (2, *x.shape)),
        whole(lambda x: x.expand(2, -1, -1)),
        lambda op, x: op(x, (2, *x.shape)),
    ),
    Case("expand_dims", "x", lambda x: x[None], whole(lambda x: x[None]), lambda op, x: op(x, 0)),
    Case(
        "squeeze",
        "x",
        lambda x: x[:1].squeeze(),
        whole(lambda x: x[:1].squeeze()),
        lambda op, x: op(x[:1]),
    ),
    Case(
        "concat",
        "xx",
        lambda *xs: jnp.concat(xs, axis=1),
        lambda *xs: torch.cat(xs, 1),
        lambda op, *xs: op(list(xs), 1),
    ),
    Case(
        "stack",
        "xx",
        lambda *xs: jnp.stack(xs),
        lambda *xs: torch.stack(xs),
        lambda op, *xs: op(list(xs)),
    ),
    Case(
        "getitem", "x", lambda x: x[1:, ::2], whole(lambda x: x[1:, ::2]), lambda op, x: x[1:, ::2]
    ),
    Case("gather rows", "xi", lambda x, i: x[i], lambda x, i: x.index_select(0, i)),
    Case(
        "gather columns",
        "xi",
        lambda x, i: x[:, i],
        lambda x, i: x.index_select(1, i),
        lambda op, x, i: op(x, i, 1),
    ),
    Case(
        "one_hot",
        "i",
        lambda i: nn.one_hot(i, len(i), dtype="float32"),
        lambda i: F.one_hot(i, len(i)).float(),
        lambda op, i: op(i, i.size),
    ),
    Case(
        "unsorted_segment_sum",
        "xi",
        lambda x, i: jax.ops.segment_sum(x, i, len(x)),
        lambda x, i: torch.zeros_like(x).index_add_(0, i, x),
        lambda op, x, i: op(x, i, i.size),
    ),
    Case(
        "eye",
        "x",
        lambda x: jnp.eye(len(x), dtype="float32"),
        lambda x: torch.eye(len(x)),
        lambda op, x: op(x.shape[0]),
        (),
    ),
    *(
        Case(
            name,
            "x",
            lambda x, n=name: getattr(jnp, n)(x.shape, "float32"),
            lambda x, n=name: getattr(torch, n)(x.shape),
            lambda op, x: op(x.shape),
            (),
        )
        for name in ("zeros", "ones")
    ),
    Case(
        "arange",
        "x",
        lambda x: jnp.arange(x.size),
        lambda x: torch.arange(x.numel()),
        lambda op, x: op(x.size),
        (),
    ),
    *(
        Case(name, "x", getattr(jnp, name), getattr(torch, name), wrt=())
        for name in ("zeros_like", "ones_like")
    ),
    Case("cholesky", "d", jnp.linalg.cholesky, torch.linalg.cholesky),
    Case(
        "slogdet",
        "d",
        lambda a: jnp.linalg.slogdet(a)[1],
        lambda a: torch.slogdet(a)[1],
        lambda op, a: op(a)[1],
    ),
    Case(
        "triangular_solve",
        "dt",
        lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True),
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False),
    ),
    Case(
        "conv",
        "Ik",
        lambda x, w: lax.conv(x, w, (1, 1), "SAME"),
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda op, x, w: op(x, w, pads=1),
    ),
    Case(
        "max_pool",
        "I",
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
        lambda x: F.max_pool2d(x, 2),
        lambda op, x: op(x, 2, 2),
    ),
    Case(
        "avg_pool",
        "I",
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 1, 3, 3), (1, 1, 1, 1), "VALID") / 9,
        lambda x: F.avg_pool2d(x, 3, 1),
        lambda op, x: op(x, 3),
    ),
    Case("pad", "x", lambda x: jnp.pad(x, 2), lambda x: F.pad(x, [2] * 4), lambda op, x: op(x, 2)),
    Case("band_part", "x", jnp.tril, torch.tril, lambda op, x: op(x, -1, 0)),
    Case(
        "layer_norm", "xbb", jax_layer_norm, lambda x, *rest: F.layer_norm(x, x.shape[-1:], *rest)
    ),
    Case(
        "softmax_cross_entropy",
        "xi",
        jax_cross_entropy,
        lambda z, y: F.cross_entropy(z, y, reduction="none"),
    ),
    Case(
        "sigmoid_cross_entropy",
        "xq",
        lambda z, y: nn.softplus(z) - z * y,
        lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="none"),
    ),
    Case("huber", "xx", jax_huber, lambda x, y: F.huber_loss(x, y, reduction="none")),
]

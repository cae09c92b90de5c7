"""Families of programs, each written in the way that suits gradwire, JAX and PyTorch best."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import gradwire as gw

Function = Callable[..., Any]
Shape = tuple[int, ...]
RNG = np.random.default_rng(0)


class Program(NamedTuple):
    label: str
    arrays: list[np.ndarray]
    ours: Function
    jax: Function
    torch: Function


def normal(*shapes: Shape, dtype: str = "float32") -> list[np.ndarray]:
    return [RNG.standard_normal(shape).astype(dtype) for shape in shapes]


def spelled(*shape: int) -> str:
    return "x".join(map(str, shape))


def in_float64(program: Program) -> Program:
    arrays = [x.astype(float) if x.dtype.kind == "f" else x for x in program.arrays]
    return program._replace(label=f"{program.label}, float64", arrays=arrays)


def gradient(program: Program) -> Program:
    """Of the sum of the result's squares, by every float argument."""
    wrt = tuple(n for n, x in enumerate(program.arrays) if x.dtype.kind == "f")

    def in_torch(*xs: Any) -> Any:
        chosen = [xs[n].requires_grad_() for n in wrt]
        return torch.autograd.grad(program.torch(*xs).square().sum(), chosen)

    return Program(
        f"gradient of {program.label}",
        program.arrays,
        gw.grad(lambda *xs: gw.sum(gw.square(program.ours(*xs))), wrt),
        jax.grad(lambda *xs: jnp.square(program.jax(*xs)).sum(), wrt),
        in_torch,
    )


def dense(m: int, k: int, n: int, activation: str = "relu") -> Program:
    in_jax, in_torch = {
        "relu": (jax.nn.relu, torch.relu_),
        "tanh": (jnp.tanh, torch.tanh_),
        "gelu": (lambda x: jax.nn.gelu(x, approximate=False), F.gelu),
    }[activation]
    a, b, bias = normal((m, k), (k, n), (n,))
    return Program(
        f"dense {activation} {spelled(m, k, n)}",
        [a, b / k**0.5, bias],
        lambda *xs: gw.dense(*xs, activation),
        lambda a, b, bias: in_jax(a @ b + bias),
        lambda a, b, bias: in_torch(torch.addmm(bias, a, b)),
    )


def matmul(left: Shape, right: Shape, flips: str = "nn") -> Program:
    flip_a, flip_b = (flip == "t" for flip in flips)

    def product(a: Any, b: Any) -> Any:
        return (a.mT if flip_a else a) @ (b.mT if flip_b else b)

    return Program(
        f"matmul [{spelled(*left)}] [{spelled(*right)}] {flips}",
        normal(left, right),
        lambda a, b: gw.matmul(a, b, flip_a, flip_b),
        product,
        product,
    )


def reduction(name: str, shape: Shape, axis: int | None) -> Program:
    in_jax = jax.nn.logsumexp if name == "logsumexp" else getattr(jnp, name)
    in_torch = getattr(torch, "amax" if name == "max" else name)
    options = {"correction": 0} if name == "var" else {}
    axes = tuple(range(len(shape))) if axis is None and name != "argmax" else axis
    return Program(
        f"{name} of {spelled(*shape)}, {'all axes' if axis is None else f'axis {axis}'}",
        normal(shape),
        lambda x: getattr(gw, name)(x, axis),
        lambda x: in_jax(x, axis),
        lambda x: in_torch(x, axes, **options),
    )


def softmax(shape: Shape, axis: int) -> Program:
    return Program(
        f"softmax of {spelled(*shape)}, axis {axis}",
        normal(shape),
        lambda x: gw.softmax(x, axis),
        lambda x: jax.nn.softmax(x, axis),
        lambda x: torch.softmax(x, axis),
    )


def layer_norm(rows: int, width: int) -> Program:
    return Program(
        f"layer norm {spelled(rows, width)}",
        normal((rows, width), (width,), (width,)),
        gw.layer_norm,
        lambda x, scale, bias: jax.nn.standardize(x) * scale + bias,
        lambda x, scale, bias: F.layer_norm(x, (width,), scale, bias),
    )


def chain(rows: int, width: int) -> Program:
    def formula(library: Any) -> Function:
        return lambda x, y, row: library.tanh(x * row + y) * library.exp(-x * x) + y

    arrays = normal((rows, width), (rows, width), (width,))
    label = f"elementwise chain {spelled(rows, width)}"
    return Program(label, arrays, formula(gw), formula(jnp), formula(torch))


def transpose(shape: Shape, order: Shape) -> Program:
    return Program(
        f"transpose {spelled(*shape)} to {''.join(map(str, order))}",
        normal(shape),
        lambda x: gw.transpose(x, order),
        lambda x: jnp.transpose(x, order),
        lambda x: x.permute(order).clone(memory_format=torch.contiguous_format),
    )


def distances(m: int, n: int, width: int) -> Program:
    def formula(library: Any) -> Function:
        return lambda a, b: library.sum(a * a, 1)[:, None] + library.sum(b * b, 1) - 2 * (a @ b.T)

    label = f"squared distances {spelled(m, n, width)}"
    return Program(label, normal((m, width), (n, width)), *map(formula, (gw, jnp, torch)))


def attention(*shape: int) -> Program:
    scale = shape[-1] ** -0.5
    return Program(
        f"attention {spelled(*shape)}",
        normal(shape, shape, shape),
        lambda q, k, v: gw.softmax(gw.matmul(q, k, transpose_b=True) * scale) @ v,
        lambda q, k, v: jax.nn.softmax(q @ k.mT * scale) @ v,
        F.scaled_dot_product_attention,
    )


def conv(images: Shape, outs: int, taps: int) -> Program:
    return Program(
        f"conv {spelled(*images)} to {outs}, {spelled(taps, taps)}",
        normal(images, (outs, images[1], taps, taps)),
        lambda x, w: gw.conv(x, w, pads=taps // 2),
        lambda x, w: jax.lax.conv(x, w, (1, 1), "SAME"),
        lambda x, w: F.conv2d(x, w, padding=taps // 2),
    )


def _network(sizes: Shape, rows: int) -> Program:
    """The mean loss of a classifier. The arguments are its rows, labels and parameters."""

    def ours(h: Any, labels: Any, *p: Any) -> Any:
        for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
            h = gw.dense(h, w, b, "relu")
        return gw.mean(gw.softmax_cross_entropy(gw.dense(h, *p[-2:]), labels))

    def in_jax(h: Any, labels: Any, *p: Any) -> Any:
        for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
            h = jax.nn.relu(h @ w + b)
        logs = jax.nn.log_softmax(h @ p[-2] + p[-1])
        return -jnp.take_along_axis(logs, labels[:, None], 1).mean()

    def in_torch(h: Any, labels: Any, *p: Any) -> Any:
        for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
            h = torch.addmm(b, h, w).relu_()
        return F.cross_entropy(torch.addmm(p[-1], h, p[-2]), labels)

    arrays = [*normal((rows, sizes[0])), RNG.integers(0, sizes[-1], rows)]
    arrays += [x / k**0.5 for k, n in itertools.pairwise(sizes) for x in normal((k, n), (n,))]
    return Program(f"{'-'.join(map(str, sizes))}, {rows} rows", arrays, ours, in_jax, in_torch)


def sgd_step(sizes: Shape, rows: int) -> Program:
    loss = _network(sizes, rows)
    wrt = tuple(range(2, len(loss.arrays)))

    def stepping(slopes: Function) -> Function:
        return lambda *xs: [p - 0.5 * g for p, g in zip(xs[2:], slopes(*xs), strict=True)]

    def in_torch(*xs: Any) -> Any:
        p = [x.requires_grad_() for x in xs[2:]]
        slopes = torch.autograd.grad(loss.torch(*xs), p)
        with torch.no_grad():
            return torch._foreach_add(p, slopes, alpha=-0.5)

    ours, in_jax = stepping(gw.grad(loss.ours, wrt)), stepping(jax.grad(loss.jax, wrt))
    return Program(f"SGD step {loss.label}", loss.arrays, ours, in_jax, in_torch)


def per_example_gradients(sizes: Shape, rows: int) -> Program:
    loss = _network(sizes, rows)
    wrt = tuple(range(2, len(loss.arrays)))

    def each(library: Any, function: Function) -> Function:
        one = library.grad(lambda x, label, *p: function(x[None], label[None], *p), wrt)
        return library.vmap(one, (0, 0, *[None] * len(wrt)))

    functions = each(gw, loss.ours), each(jax, loss.jax), each(torch.func, loss.torch)
    return Program(f"per-example gradients {loss.label}", loss.arrays, *functions)

"""Times whole programs from Python: `python -m benchmarks.programs [WORD]`. Times are in µs."""

from benchmarks.contenders import Function, compare, row  # noqa: I001  (first, to pin the core)

import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import gradwire as gw

Program = tuple[str, Function, list[np.ndarray], dict[str, Function]]
RNG = np.random.default_rng(0)


def normal(*shapes: tuple[int, ...], dtype: str = "float32") -> list[np.ndarray]:
    return [RNG.standard_normal(shape).astype(dtype) for shape in shapes]


def numpy_dense(a: np.ndarray, b: np.ndarray, bias: np.ndarray) -> np.ndarray:
    y = a @ b
    y += bias
    return np.maximum(y, 0, out=y)


def dense_layers() -> Iterator[Program]:
    peers = {
        "jax": lambda a, b, bias: jax.nn.relu(a @ b + bias),
        "torch": lambda a, b, bias: torch.addmm(bias, a, b).relu_(),
        "numpy": numpy_dense,
    }
    sizes = [
        (1, 64, 64),
        (32, 64, 64),
        (1, 784, 256),
        (32, 784, 256),
        (67, 131, 35),
        (1024, 1024, 1024),
    ]
    sizes += [(513, 3001, 257), (4096, 16, 4096), (20000, 100, 10)]
    for (m, k, n), dtype in [*((size, "float32") for size in sizes), ((500, 500, 500), "float64")]:
        arrays = normal((m, k), (k, n), (n,), dtype=dtype)
        yield f"dense relu {m}x{k}x{n} {dtype}", lambda *xs: gw.dense(*xs, "relu"), arrays, peers


def products() -> Iterator[Program]:
    for left, right, flips in [
        ((1024, 1024), (1024, 1024), "tn"),
        ((1024, 1024), (1024, 1024), "nt"),
        ((5000, 300), (5000, 20), "tn"),
        ((5000, 20), (5000, 300), "tn"),
        ((8, 1000), (1000, 1000), "nt"),
        ((1000, 1000), (1000, 1), "nn"),
        ((1000, 1000), (1000, 1), "tn"),
        ((20000, 3, 3), (20000, 3, 3), "nn"),
        ((5000, 8, 8), (5000, 8, 8), "nt"),
        ((64, 100, 48), (48, 72), "nn"),
    ]:

        def product(a: Any, b: Any, flips: str = flips) -> Any:
            return (a.mT if flips[0] == "t" else a) @ (b.mT if flips[1] == "t" else b)

        def ours(a: Any, b: Any, flips: str = flips) -> Any:
            return gw.matmul(a, b, flips[0] == "t", flips[1] == "t")

        label = f"matmul {list(left)} {list(right)} {flips}".replace(", ", "x")
        yield label, ours, normal(left, right), dict.fromkeys(("jax", "torch", "numpy"), product)


def attention() -> Iterator[Program]:
    peers = {
        "jax": lambda q, k, v: jax.nn.softmax(q @ k.mT * 0.125) @ v,
        "torch": F.scaled_dot_product_attention,
    }
    for shape in ((1, 4, 16, 64), (4, 8, 256, 64)):
        yield (
            f"attention {'x'.join(map(str, shape))}",
            lambda q, k, v: gw.softmax(gw.matmul(q, k, transpose_b=True) * 0.125) @ v,
            normal(shape, shape, shape),
            peers,
        )


def per_example_gradients() -> Iterator[Program]:
    def our_loss(w1: Any, b1: Any, w2: Any, b2: Any, x: Any, label: Any) -> Any:
        return gw.softmax_cross_entropy(
            gw.dense(gw.dense(x[None], w1, b1, "relu"), w2, b2)[0], label
        )

    def jax_loss(w1: Any, b1: Any, w2: Any, b2: Any, x: Any, label: Any) -> Any:
        return -jax.nn.log_softmax(jnp.maximum(x @ w1 + b1, 0) @ w2 + b2)[label]

    def torch_loss(w1: Any, b1: Any, w2: Any, b2: Any, x: Any, label: Any) -> Any:
        return F.cross_entropy(torch.relu(x @ w1 + b1) @ w2 + b2, label)

    def each(library: Any, loss: Function) -> Function:
        return library.vmap(library.grad(loss, (0, 1, 2, 3)), (None, None, None, None, 0, 0))

    arrays = [x / 8 for x in normal((64, 64), (64,), (64, 10), (10,))]
    arrays += [*normal((256, 64)), RNG.integers(0, 10, 256)]
    peers = {"jax": each(jax, jax_loss), "torch": each(torch.func, torch_loss)}
    yield "per-example gradients 64-64-10, 256 rows", each(gw, our_loss), arrays, peers


def main() -> None:
    for group in (dense_layers, products, attention, per_example_gradients):
        for label, ours, arrays, peers in group():
            if all(word in label for word in sys.argv[1:]):
                print(row(label, compare(ours, arrays, seconds=0.05, **peers)), flush=True)


if __name__ == "__main__":
    main()

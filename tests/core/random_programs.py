"""Seeded random programs that stress fusion, views, tails and buffer reuse."""

import random

import numpy as np

import gradwire as gw

SIZES = [1, 2, 3, 4, 5, 7, 8, 16, 17, 31, 33, 64, 70, 130, 257, 600]
DTYPES = ["float64"] * 3 + ["float32"] * 4 + ["complex128", "int32", "int64", "uint8"]
SMOOTH = ["tanh", "sin", "sigmoid", "softsign", "erf", "gelu", "relu", "abs"]


class Builder:
    """Draws the same program every time that it is traced."""

    def __init__(self, seed, inputs):
        self.random, self.pool = random.Random(seed), list(inputs)
        self.is_float = inputs[0].dtype.kind == "f"

    def pick(self):
        return self.random.choice(self.pool[-3:] if self.random.random() < 0.7 else self.pool)

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def axes(self, x):
        return self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))

    def fitted(self, shape):
        """Some value of this shape, or of one that broadcasts to it."""
        alike = [y for y in self.pool if y.shape == tuple(shape)]
        if alike and self.random.random() < 0.7:
            return self.random.choice(alike)
        shape = [size if self.random.random() < 0.7 else 1 for size in shape]
        flat = gw.reshape(self.pick(), [-1])
        count = int(np.prod(shape))
        picked = (
            flat[:count] if count <= flat.size else gw.gather(flat, gw.arange(count) % flat.size)
        )
        return gw.reshape(picked, shape)

    def unary(self, x):
        return getattr(gw, self.random.choice(SMOOTH if self.is_float else ["negative", "square"]))(
            x
        )

    def binary(self, x):
        names = ["add", "subtract", "multiply"] + ["maximum"] * (x.dtype.kind in "iu")
        return getattr(gw, self.random.choice(names))(x, self.fitted(x.shape))

    def choose(self, x):
        return gw.where(gw.arange(x.shape[-1]) % 3 == 1, x, self.fitted(x.shape))

    def reduce(self, x):
        name = self.random.choice(["mean", "max", "min", "logsumexp"] if self.is_float else ["sum"])
        y = getattr(gw, name)(x, self.axes(x), self.random.random() < 0.6)
        return y if y.ndim else y[None]

    def normalise(self, x):
        if not self.is_float:
            return x - gw.sum(x, self.axis(x), True)
        return (
            gw.softmax(x, self.axis(x)) if self.random.random() < 0.6 else x - gw.mean(x, -1, True)
        )

    def scan(self, x):
        flags = (self.random.random() < 0.4 for _ in range(2))
        if self.is_float and self.random.random() < 0.4:
            return gw.cumprod(gw.cos(x * 0.1), self.axis(x), *flags)
        y = gw.cumsum(x, self.axis(x), *flags)
        return y * 0.1 if self.is_float else y

    def transpose(self, x):
        return gw.transpose(x, self.random.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        divisors = [n for n in SIZES if x.size % n == 0]
        return gw.reshape(x, self.random.sample([self.random.choice(divisors), -1], 2))

    def slice(self, x):
        steps = [1, 1, 1, -1, 2, -3, 5]
        return x[
            tuple(
                np.s_[self.random.choice([None, n // 2]) :: self.random.choice(steps)]
                for n in x.shape
            )
        ]

    def join(self, x):
        other = gw.broadcast_to(self.fitted(x.shape), x.shape)
        join = gw.stack if x.ndim < 4 and self.random.random() < 0.5 else gw.concat
        return join(
            [x, other, x][: self.random.randint(2, 3)], self.random.choice([-1, self.axis(x)])
        )

    def gather(self, x):
        axis = self.axis(x)
        return gw.gather(x, gw.arange(self.random.choice(SIZES[:12])) * 7 % x.shape[axis] - 1, axis)

    def product(self, x):
        x = x if x.ndim > 1 else x[None]
        inner, columns = x.shape[-1], self.random.choice(SIZES[:14])
        flipped = self.random.random() < 0.5
        batch = x.shape[:-2] if self.random.random() < 0.4 and x.size * columns < 1e6 else ()
        matrix = (columns, inner) if flipped else (inner, columns)
        y = gw.matmul(
            x, gw.broadcast_to(self.fitted(batch + matrix), batch + matrix), False, flipped
        )
        return y / inner if self.is_float else y

    def build(self, length):
        steps = [self.unary, self.binary] * 3 + [self.reduce, self.product] * 2
        steps += [self.choose, self.normalise, self.scan, self.transpose, self.reshape]
        steps += [self.slice, self.join, self.gather]
        for _ in range(length):
            y = self.random.choice(steps)(self.pick())
            if y.size <= 400_000:
                self.pool.append(y)
        return [self.pool[-1], self.pick()]


def random_program(seed):
    """Give a function, with gradients where its dtype has them, and its inputs."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    dtype = np.dtype(draw.choice(DTYPES))
    while np.prod(shape := draw.choices(SIZES, k=draw.randint(1, 4))) > 150_000:
        pass
    values = rng.normal(size=(2, *shape)) + 1j * rng.normal(size=(2, *shape))
    values = {"c": values, "f": values.real}.get(dtype.kind, (values.real * 20).astype(int))
    length = draw.randint(2, 9)

    def forward(*xs):
        return Builder(seed, xs).build(length)

    def loss(*xs):
        return gw.add_n([gw.sum(gw.real(y * y + y)) for y in forward(*xs)])

    def function(*xs):
        return forward(*xs), gw.grad(loss, [0, 1])(
            *xs
        ) if dtype.itemsize > 4 and dtype.kind in "fc" else ()

    return function, list(values.astype(dtype))

"""Times whole training runs from Python: `python -m benchmarks.training`. Times are µs a step.

Each is Adam on cross-entropy, with a fresh shuffle every epoch. Compile times are left out.
"""

from benchmarks.contenders import race, row  # noqa: I001  (first, to pin the core)

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from gradwire.models import Initial, Input, Model, create_model
from gradwire.training import train

Run = Callable[[], float]  # Trains from the start, and gives the last epoch's loss.
NETWORKS = [((32, 64, 64, 10), 32), ((784, 256, 10), 64), ((100, 300, 7), 50)]
BATCHES, EPOCHS = 128, 10


def network(sizes: tuple[int, ...]) -> Model:
    parameters, lines = {}, []
    for n, shape in enumerate(itertools.pairwise(sizes)):
        parameters |= {f"w{n}": Initial(shape, "he_normal"), f"b{n}": Initial(shape[1:], "zeros")}
        lines.append(
            f"h{n + 1} = dense(h{n}, w{n}, b{n}, '{'relu' if n + 2 < len(sizes) else 'linear'}')"
        )
    loss = f"mean(softmax_cross_entropy(h{len(lines)}, y))"
    return create_model(
        "\n".join(lines), {"h0": Input((-1, sizes[0]), np.dtype("float32"))}, parameters, loss=loss
    )


def orders(batch: int) -> list[np.ndarray]:
    """gradwire's own, so that every contender's loss can be compared."""
    rngs = (np.random.default_rng([0, 1, epoch]) for epoch in range(EPOCHS))
    return [rng.permutation(BATCHES * batch).reshape(BATCHES, batch) for rng in rngs]


def jax_runs(model: Model, x: np.ndarray, y: np.ndarray, batch: int) -> dict[str, Run]:
    """A jitted step called from Python, and a whole epoch as one jitted scan."""

    def loss(p: list[Any], h: Any, labels: Any) -> Any:
        for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
            h = jax.nn.relu(h @ w + b)
        return -jax.numpy.take_along_axis(
            jax.nn.log_softmax(h @ p[-2] + p[-1]), labels[:, None], 1
        ).mean()

    def step(state: Any, picks: Any, x: Any, y: Any) -> Any:
        (p, m, v, t), (value, g) = state, jax.value_and_grad(loss)(state[0], x[picks], y[picks])
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
        v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
        rate, correction = 1e-3 / (1 - 0.9 ** (t + 1)), jax.lax.rsqrt(1 - 0.999 ** (t + 1))
        p = jax.tree.map(lambda p, m, v: p - rate * m / (v**0.5 * correction + 1e-8), p, m, v)
        return (p, m, v, t + 1), value

    one = jax.jit(step, donate_argnums=0)
    scanned = jax.jit(
        lambda state, order, *data: jax.lax.scan(lambda s, i: step(s, i, *data), state, order),
        donate_argnums=0,
    )
    data = jax.device_put((x, y))

    def stepped(state: Any, order: Any, *data: Any) -> Any:
        losses = []
        for picks in order:
            state, value = one(state, picks, *data)
            losses.append(value)
        return state, losses

    def run(epoch: Callable[..., Any]) -> float:
        p = list(model.parameters.values())
        state = jax.tree.map(
            jax.numpy.array, (p, [w * 0 for w in p], [w * 0 for w in p], np.float32(0))
        )
        for order in orders(batch):
            state, losses = epoch(state, order, *data)
        return float(np.mean(losses))

    return {"jax": lambda: run(stepped), "jax scan": lambda: run(scanned)}


def torch_run(model: Model, x: torch.Tensor, y: torch.Tensor, batch: int) -> float:
    p = [torch.tensor(w, requires_grad=True) for w in model.parameters.values()]
    adam = torch.optim.Adam(p, fused=True)
    for order in orders(batch):
        losses = []
        for picks in torch.from_numpy(order):
            h = x[picks]
            for w, b in zip(p[:-2:2], p[1:-2:2], strict=True):
                h = torch.addmm(b, h, w).relu_()
            loss = torch.nn.functional.cross_entropy(torch.addmm(p[-1], h, p[-2]), y[picks])
            adam.zero_grad()
            loss.backward()
            adam.step()
            losses.append(loss.item())
    return float(np.mean(losses))


def compare(sizes: tuple[int, ...], batch: int) -> dict[str, float]:
    rng, model = np.random.default_rng(0), network(sizes)
    x = rng.standard_normal((BATCHES * batch, sizes[0]), np.float32)
    y = (x[:, : sizes[-1]] + rng.standard_normal((len(x), sizes[-1]))).argmax(1)
    runs = {
        "gradwire": lambda: train(model, {"h0": x, "y": y}, epochs=EPOCHS, batch_size=batch).loss,
        **jax_runs(model, x, y, batch),
        "torch": lambda: torch_run(model, torch.from_numpy(x), torch.from_numpy(y), batch),
    }
    losses = [run() for run in runs.values()]
    np.testing.assert_allclose(losses, losses[0], rtol=0.03)
    return {name: time / (BATCHES * EPOCHS) for name, time in race(runs).items()}


if __name__ == "__main__":
    for sizes, batch in NETWORKS:
        print(row(f"{'-'.join(map(str, sizes))}, batch {batch}", compare(sizes, batch)), flush=True)

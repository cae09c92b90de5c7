"""Times the GPU backend beside PyTorch and JAX on one card: `python -m benchmarks.gpu`.

Every call starts from NumPy arrays and ends in them. Nobody uses TF32, and compile times are left
out. In training, each batch is sent to the card, except that JAX has all the data there already.
"""

# ruff: noqa: E402  (the environment is set before the libraries load)
import os

_CORES = os.sched_getaffinity(0)
from benchmarks import timing

os.sched_setaffinity(0, _CORES)  # The driver and the peers have threads of their own.
del os.environ["JAX_PLATFORMS"]
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

import gradwire as gw
from benchmarks.training import BATCHES, EPOCHS, jax_runs, network, orders
from gradwire.backends import open_backend
from gradwire.dtypes import FLOAT32, INT64
from gradwire.limits import Limits
from gradwire.models import Input, create_model
from gradwire.models.prediction import Question, predict
from gradwire.programs.runner import Runner
from gradwire.training import Options, Training

Calls = dict[str, Callable[[], Any]]
DEVICE, SIZES, BATCH, PRODUCT = "cuda", (784, 256, 10), 64, 8192
MODEL, RNG = network(SIZES), np.random.default_rng(0)
WEIGHTS = list(MODEL.parameters.values())
X = RNG.standard_normal((BATCHES * BATCH, SIZES[0]), np.float32)
Y = X[:, : SIZES[-1]].argmax(1)


def sent(*arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.from_numpy(x).to(DEVICE, non_blocking=True) for x in arrays]


def torch_loss(x: Any, y: Any, w0: Any, b0: Any, w1: Any, b1: Any) -> Any:
    return torch.nn.functional.cross_entropy(torch.addmm(b1, torch.addmm(b0, x, w0).relu(), w1), y)


def jax_loss(x: Any, y: Any, w0: Any, b0: Any, w1: Any, b1: Any) -> Any:
    scores = jax.nn.log_softmax(jax.nn.relu(x @ w0 + b0) @ w1 + b1)
    return -jax.numpy.take_along_axis(scores, y[:, None], 1).mean()


def our_loss(x: Any, y: Any, w0: Any, b0: Any, w1: Any, b1: Any) -> Any:
    return gw.mean(gw.softmax_cross_entropy(gw.dense(gw.dense(x, w0, b0, "relu"), w1, b1), y))


def gradients(runner: Runner, are_resident: bool) -> Calls:
    """The loss and its gradients by every weight."""
    x, y, wrt = X[:BATCH], Y[:BATCH], (2, 3, 4, 5)
    jitted, in_jax = (
        gw.jit(gw.value_and_grad(our_loss, wrt), "gpu"),
        jax.jit(jax.value_and_grad(jax_loss, wrt)),
    )
    program = f"{MODEL.definition.program}\nloss = {MODEL.definition.loss}"
    inputs = {"h0": Input((-1, SIZES[0]), FLOAT32), "y": Input((-1,), INT64)}
    model, question = (
        create_model(program, inputs, MODEL.parameters),
        Question(wrt=tuple(MODEL.parameters)),
    )
    for_torch, for_jax = sent(*WEIGHTS), jax.device_put(WEIGHTS) if are_resident else WEIGHTS

    def served() -> Any:
        reply = predict(model, {"h0": x, "y": y}, question, runner=runner)
        return [*reply["outputs"].values(), *reply["gradients"].values()]

    def in_torch(loss: Callable[..., Any]) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        weights = [w.requires_grad_() for w in (for_torch if are_resident else sent(*WEIGHTS))]
        value = loss(*sent(x, y), *weights)
        return [one.detach().cpu().numpy() for one in (value, *torch.autograd.grad(value, weights))]

    compiled = torch.compile(torch_loss, mode="reduce-overhead")
    return {
        "gradwire": served if are_resident else lambda: jitted(x, y, *WEIGHTS),
        "torch": lambda: in_torch(torch_loss),
        "torch.compile": lambda: in_torch(compiled),
        "jax": lambda: jax.device_get(in_jax(x, y, *for_jax)),
    }


def training(runner: Runner) -> Calls:
    """Whole runs of Adam. Each gives its last epoch's loss."""

    def in_torch(loss: Callable[..., Any]) -> float:
        weights = [torch.tensor(w, device=DEVICE, requires_grad=True) for w in WEIGHTS]
        adam = torch.optim.Adam(weights, fused=True)
        for order in orders(BATCH):
            total = torch.zeros((), device=DEVICE)
            for picks in order:
                torch.compiler.cudagraph_mark_step_begin()
                adam.zero_grad()
                (value := loss(*sent(X[picks], Y[picks]), *weights)).backward()
                adam.step()
                total += value.detach()
        return total.item() / BATCHES

    compiled = torch.compile(torch_loss, mode="reduce-overhead")
    options = Options(epochs=EPOCHS, batch_size=BATCH)
    return {
        "gradwire": lambda: (
            Training(MODEL, {"h0": X, "y": Y}, options, runner=runner).finish().loss
        ),
        "torch": lambda: in_torch(torch_loss),
        "torch.compile": lambda: in_torch(compiled),
        **jax_runs(MODEL, X, Y, BATCH),
    }


def product() -> Calls:
    a, b = RNG.standard_normal((2, PRODUCT, PRODUCT), np.float32)
    ours, in_jax = gw.jit(gw.matmul, "gpu"), jax.jit(jax.numpy.matmul)
    compiled = torch.compile(lambda a, b: a @ b, mode="reduce-overhead")
    return {
        "gradwire": lambda: ours(a, b),
        "torch": lambda: torch.mm(*sent(a, b)).cpu().numpy(),
        "torch.compile": lambda: compiled(*sent(a, b)).cpu().numpy(),
        "jax": lambda: np.asarray(in_jax(a, b)),
    }


def report(label: str, target: float, calls: Calls, steps: int = 1) -> None:
    for _ in range(3):  # torch.compile records its graph at the second or third call.
        answers = [jax.tree.leaves(call()) for call in calls.values()]
    for answer in answers[1:]:
        for ours, theirs in zip(answers[0], answer, strict=True):
            error = np.abs(ours - theirs).max() / np.abs(theirs).max()
            assert error < (0.03 if steps > 1 else 1e-4), f"the answers differ in {label}"
    times = timing.race(calls, seconds=0.1)
    each = "  ".join(f"{name} {time / steps * 1e6:.0f} µs" for name, time in times.items())
    ratio = times["torch"] / times["gradwire"]
    print(f"{label}: {ratio:.2f}x eager PyTorch (target {target})\n    {each}", flush=True)


def main() -> None:
    runner = Runner(Limits(), open_backend("gpu"))
    jax.config.update("jax_default_matmul_precision", "highest")
    print(f"{runner.backend.device}; PyTorch {torch.__version__}; JAX on {jax.devices()[0]}")
    report("loss and gradients, weights sent", 2, gradients(runner, are_resident=False))
    report("loss and gradients, weights resident", 2, gradients(runner, are_resident=True))
    report("training step", 2, training(runner), BATCHES * EPOCHS)
    report(f"{PRODUCT}³ product", 0.95, product())


if __name__ == "__main__":
    main()
